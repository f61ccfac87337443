"""An external source, in DALI's CPU mode."""

import io

import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def
from PIL import Image

import tiercache
from tests.frameworks.examples import run_example
from tests.samples import payload, put_files
from tiercache_adapters.dali import Loader


def pipeline_of(define, batch_size=8, **options):
    return pipeline_def(batch_size=batch_size, num_threads=1, device_id=None, **options)(define)()


def test_the_example(images_url):
    made = run_example("frameworks.md", "DALI", {"s3://bucket/train/": images_url})
    assert made["images"].as_array().shape == (2, 32, 32, 3)
    assert (made["loader"].report()["epoch"], made["loader"].report()["samples"]) == (1, 26)


def test_dali_gets_the_stored_bytes_and_decodes_them_as_pillow_does(images):
    loader = Loader(images, 8, shuffle=True)

    def define():
        index, key, label, encoded = loader.external_source("__index__", "__key__", "label", "image")
        return index, key, label, encoded, fn.decoders.image(encoded, device="cpu", jpeg_fancy_upsampling=True)

    pipeline, seen = pipeline_of(define), []
    for _ in range(len(loader)):
        for index, key, label, encoded, pixels in zip(*(map(np.array, out) for out in pipeline.run()), strict=True):
            sample = images[int(index)]
            assert {"__key__": key.tobytes().decode(), "label": label, "image": encoded.tobytes()} == sample
            assert np.abs(pixels - np.array(Image.open(io.BytesIO(sample["image"])), int)).mean() < 2
            seen.append(int(index))
    assert sorted(seen) == list(range(26))


@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch_queue_depth": 5}, {"exec_dynamic": False, "prefetch_queue_depth": {"cpu_size": 3, "gpu_size": 2}}],
)
def test_lent_batches_stay_whole_however_deep_the_queue(windows, options):
    def transform(sample):
        return sample | {"data": payload(int(sample["tokens"][0]), 1000 * int(sample["tokens"][0]))}

    loader = Loader(windows, 2, transform=transform)
    pipeline = pipeline_of(lambda: tuple(loader.external_source("tokens", "data", no_copy=True)), 2, **options)
    for first in range(0, 200, 8):
        tokens, data = pipeline.run()
        assert tokens.as_array().ravel().tolist() == list(range(first, first + 8))
        assert [np.array(one).tobytes() for one in data] == [payload(n, 1000 * n) for n in (first, first + 4)]


def test_large_files_arrive_whole(node, store, prefix):
    files = put_files(store, prefix, 20, 50_000)
    loader = Loader(tiercache.dataset(prefix, format="files"), 2)
    pipeline = pipeline_of(lambda: loader.external_source("data")[0], 2)
    assert [np.array(one).tobytes() for _ in range(10) for one in pipeline.run()[0]] == list(files.values())


def test_dalis_torch_iterator_runs_epochs_that_differ(windows):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    loader = Loader(windows, 8, shuffle=True)
    iterator = DALIGenericIterator(
        pipeline_of(lambda: loader.external_source("tokens")[0]), ["tokens"], auto_reset=True
    )
    first, second = ([n for (batch,) in iterator for n in batch["tokens"][:, 0].tolist()] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(0, 200, 4))


@pytest.mark.parametrize("done", [0, 6])
def test_set_epoch_does_not_rewind_what_dali_has_prefetched(windows, done):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    loader, plain = Loader(windows, 8, shuffle=True), Loader(windows, 8, shuffle=True)
    for each in (loader, plain):
        each.skip(done)
    pipeline = pipeline_of(lambda: loader.external_source("tokens")[0])
    iterator = DALIGenericIterator(pipeline, ["tokens"], auto_reset=True)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert [batch["tokens"].tolist() for (batch,) in iterator] == [batch["tokens"].tolist() for batch in plain]


def test_the_loaders_errors_reach_the_training_loop(images, images_url, store):
    store.delete(images_url + images.keys[3])
    with pytest.raises(tiercache.TiercacheError, match=images.keys[3]):
        pipeline_of(lambda: Loader(images, 8).external_source("image")[0]).run()


@pytest.mark.parametrize(
    ("fields", "options", "batch_size", "message"),
    [
        ([], {}, 8, "with the fields"),
        (["image"], {}, 8, "no field 'image'"),
        (["note"], {}, 8, "'note', which holds NoneType"),
        (["tokens"], {}, 4, "batch_size is 4, and the loader's 8"),
        (["tokens"], {"parallel": True}, 8, "parallel=True"),
    ],
)
def test_bad_arguments_are_named(windows, fields, options, batch_size, message):
    loader = Loader(windows, 8, transform=lambda sample: sample | {"note": None})
    with pytest.raises(tiercache.TiercacheError, match=message):
        pipeline_of(lambda: tuple(loader.external_source(*fields, **options)), batch_size).run()
