"""The loader as a `tf.data.Dataset`."""

import ctypes

import numpy as np
import pytest

import tiercache
from tests.frameworks.examples import run_example
from tests.loader.helpers import fetched
from tiercache import decoders
from tiercache_adapters import numpy as neutral


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def make():
    from tiercache_adapters.tensorflow import Loader

    return Loader


def test_the_example(images_url, store):
    made = run_example("frameworks.md", "TensorFlow", {"s3://bucket/train/": images_url})
    assert np.isfinite(made["history"].history["loss"]).tolist() == [True] * 3
    assert int(made["model"].optimizer.iterations) == 12
    assert len(fetched(store, images_url)) == 26


@pytest.mark.parametrize(("drop_last", "rows", "count"), [(False, None, 4), (True, 8, 3)])
def test_the_element_spec_and_cardinality(tf, make, images, drop_last, rows, count):
    loader = make(images, 8, drop_last=drop_last, decode={"image": decoders.Image(16)})
    state = loader.state_dict()
    dataset = loader.to_dataset()
    assert loader.state_dict() == state
    assert dataset.element_spec == {
        "__key__": tf.TensorSpec([rows], tf.string),
        "image": tf.TensorSpec([rows, 3, 16, 16], tf.uint8),
        "label": tf.TensorSpec([rows], tf.int64),
        "__index__": tf.TensorSpec([rows], tf.int64),
        "__valid__": tf.TensorSpec([rows], tf.bool),
    }
    assert len(dataset) == len(list(dataset)) == count


def test_bytes_keep_their_trailing_zeros(make, node, store, prefix):
    files = {"a": b"\0\0", "b": b"x\0", "é": b""}
    store.put_many({prefix + key: data for key, data in files.items()})
    dataset = make(tiercache.dataset(prefix, format="files"), 3).to_dataset(["__key__", "data"])
    ((keys, data),) = dataset.as_numpy_iterator()
    assert dict(zip(map(bytes.decode, keys), data, strict=True)) == files


def fit(tf, loader, **options):
    """Returns the windows of each step that Keras took, and the loader's state after each."""
    import keras

    seen, states = [], []

    class Model(keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(lambda tokens: seen.append((tokens[:, 0] // 4).tolist()), [data[0]], [])
            return super().train_step(data)

    model = Model([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=False)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: states.append(loader.state_dict()))
    dataset = loader.to_dataset(("tokens", "__index__", "__valid__")).map(lambda *parts: parts)
    model.fit(dataset, shuffle=False, verbose=0, callbacks=[note], **options)
    return seen, states


def test_fit_sees_epochs_that_differ_and_resumes_within_one(tf, make, windows):
    reference = neutral.Loader(windows, 12, shuffle=True)
    whole = [batch["__index__"].tolist() for _ in range(4) for batch in reference]
    seen, states = fit(tf, make(windows, 12, shuffle=True), epochs=3)
    assert seen == whole[:15]
    assert seen[:5] != seen[5:10] != seen[10:]
    resumed = make(windows, 12, shuffle=True)
    resumed.load_state_dict(states[6])
    assert fit(tf, resumed, initial_epoch=1, epochs=4)[0] == whole[7:]


def test_repeat_goes_on_through_the_epochs_after_a_skip(make, windows):
    reference = neutral.Loader(windows, 12, shuffle=True)
    whole = [batch["__index__"].tolist() for _ in range(3) for batch in reference]
    loader = make(windows, 12, shuffle=True)
    loader.skip(3)
    assert [batch.numpy().tolist() for batch in loader.to_dataset("__index__").repeat(3)] == whole[3:]


def test_samples_that_are_tuples_give_tuples(make, windows):
    loader = make(windows, 2, transform=lambda sample: (sample["tokens"][:3], sample["tokens"][3]))
    inputs, targets = next(loader.to_dataset().as_numpy_iterator())
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1, 2], [4, 5, 6]], [3, 7])


def test_sizes_that_vary_need_a_spec(tf, make, windows):
    loader = make(windows.select(range(3)), 1, decode={"tokens": lambda row: row[: 1 + row[0] // 4]})
    with pytest.raises(tf.errors.OpError, match="None for the sizes that vary"):
        list(loader.to_dataset("tokens"))
    dataset = loader.to_dataset("tokens", spec=tf.TensorSpec([1, None], tf.int32))
    assert [batch.numpy().tolist() for batch in dataset] == [[[0]], [[4, 5]], [[8, 9, 10]]]


def test_padded_features_of_records_have_an_open_axis(tf, make, node, store, prefix, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for count in range(2, 6):
            example = tf.train.Example()
            example.features.feature["word/ids"].int64_list.value.extend([count] * count)
            writer.write(example.SerializeToString())
    store.put(f"{prefix}a.tfrecord", (tmp_path / "a.tfrecord").read_bytes())
    decode = {"data": decoders.Example({"word/ids": decoders.Pad()})}
    dataset = make(tiercache.dataset(prefix), 2, decode=decode).to_dataset("data/word/ids")
    assert dataset.element_spec == tf.TensorSpec([2, None], tf.int64)
    assert [batch.numpy().tolist() for batch in dataset] == [[[2, 2, 0], [3, 3, 3]], [[4, 4, 4, 4, 0], [5] * 5]]


def test_glibc_keeps_batches_though_tensorflow_tells_it_not_to(make, windows):
    libc, block_bytes = ctypes.CDLL(None), 30 << 20
    libc.malloc.restype = ctypes.c_void_p
    dataset = make(windows, 12).to_dataset("tokens")
    libc.mallopt(-3, 128 << 10)  # as tf.data does on Python 3.11, but only once in a process
    list(dataset)
    block = libc.malloc(block_bytes)
    is_mapped_anew = ctypes.c_size_t.from_address(block - 8).value & 2
    libc.free(ctypes.c_void_p(block))
    assert not is_mapped_anew


def test_a_bad_sample_is_named(tf, make, images_url, store):
    store.put(f"{images_url}class2/999.jpg", b"no image")
    dataset = make(tiercache.dataset(images_url), 8, decode={"image": decoders.Image(8)}).to_dataset()
    with pytest.raises(tf.errors.OpError, match=r"cannot load the sample class2/999\.jpg"):
        list(dataset)


def test_bad_arguments_are_named(make, windows):
    with pytest.raises(tiercache.ConfigError, match="no field 'image': choose from 'tokens'"):
        make(windows, 4).to_dataset("image")
    with pytest.raises(tiercache.ConfigError, match="spec cannot be"):
        make(windows, 4).to_dataset("tokens", spec=[4, 4])
    with pytest.raises(tiercache.ConfigError, match="50 samples make no batch"):
        make(windows, 64, drop_last=True).to_dataset()
    with pytest.raises(tiercache.SampleError, match="'note' makes no tensor, since it holds dict"):
        make(windows, 4, transform=lambda sample: {"note": {}}).to_dataset()
