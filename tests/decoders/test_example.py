"""`tf.train.Example` records, written here byte by byte and by TensorFlow in the corpus."""

import struct

import numpy as np
import pytest
import torch

from tests.formats.records import tfrecord_of
from tests.samples import corpus, image_of
from tiercache import SampleError, decoders
from tiercache_adapters.torch import Loader


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature_of(values):
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def example_of(**features):
    entries = (field(1, name.encode()) + field(2, feature_of(values)) for name, values in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def records_of(path):
    data, at = path.read_bytes(), 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        yield data[at + 12 : at + 12 + length]
        at += length + 16


def test_one_value_stands_alone():
    data = example_of(n=[-3], x=[0.5], s=[b"a"], ns=[1, 1 << 62], xs=[1.0, 2.0], ss=[b"a", b""], none=[])
    features = decoders.Example()(data)
    assert [features[name] for name in ("n", "x", "s", "ss")] == [-3, 0.5, b"a", [b"a", b""]]
    arrays = [(features[name].dtype, features[name].tolist()) for name in ("ns", "xs", "none")]
    assert arrays == [(np.int64, [1, 1 << 62]), (np.float32, [1.0, 2.0]), (np.int64, [])]


def test_the_corpus():
    examples = list(map(decoders.Example(), records_of(corpus("tfrecord") / "example.tfrecord")))
    sequences = list(map(decoders.Example(), records_of(corpus("tfrecord") / "sequence_example.tfrecord")))
    assert len(examples) == len(sequences) == 4
    for number, (example, sequence) in enumerate(zip(examples, sequences, strict=True)):
        floats, steps = list(range(10 * number, 10 * number + 10)), 2 * number + 3
        context = {"x_byte": b"test str", "x_float": floats, "x_int": [10 * value for value in floats]}
        lists = {f"{name}_seq": [value] * steps for name, value in context.items()}
        for features, expected in ((example, context), (sequence, context | lists)):
            assert {name: np.asarray(value).tolist() for name, value in features.items()} == expected


def test_damage_and_other_messages_are_refused():
    data = example_of(image=[b"x" * 50], label=[1])
    for bad in (data[:-1], data[:20], image_of(1), field(7, b"other"), b"\x08\x01"):
        with pytest.raises(SampleError, match=r"not a tf\.train\.Example"):
            decoders.Example()(bad)
    with pytest.raises(SampleError, match="no feature 'jpeg' to decode, only image, label"):
        decoders.Example({"jpeg": decoders.Image(8)})(data)
    with pytest.raises(SampleError, match=r"feature 'image'.*not an image"):
        decoders.Example({"image": decoders.Image(8)})(data)


@pytest.mark.parametrize("flattens", [False, True])
def test_features_collate_into_tensors(node, store, prefix, flattens):
    records = [
        example_of(image=[image_of(n)], label=[n], score=[n / 2], name=[b"n%d" % n], ids=[7] * n, boxes=[0.5] * (n + 1))
        for n in range(3)
    ]
    store.put(f"{prefix}a.tfrecord", tfrecord_of(records))
    decoder = decoders.Example({"image": decoders.Image(16), "name": decoders.Text(), "ids": decoders.Pad(value=-1)})
    transform = (lambda sample: {**sample["data"], "boxes": None}) if flattens else None
    with Loader(node.dataset(prefix), 3, decode={"data": decoder}, transform=transform) as loader:
        (batch,) = loader
    features = batch if flattens else batch["data"]
    assert np.array_equal(features["image"], [decoders.Image(16)(image_of(n)) for n in range(3)])
    assert (features["label"].dtype, features["label"].tolist()) == (torch.int64, [0, 1, 2])
    assert (features["score"].dtype, features["score"].tolist()) == (torch.float32, [0, 0.5, 1])
    assert features["name"] == ["n0", "n1", "n2"]
    assert (features["ids"].tolist(), features["ids_length"].tolist()) == ([[-1, -1], [7, -1], [7, 7]], [0, 1, 2])
    if not flattens:
        assert [boxes.tolist() for boxes in features["boxes"]] == [[0.5], [0.5] * 2, [0.5] * 3]
