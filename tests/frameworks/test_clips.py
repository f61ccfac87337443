"""Clips of videos, through the frameworks. Ray's are in `test_ray.py`."""

import importlib

import numpy as np
import pytest

import tiercache
from tests.video.helpers import frames, video
from tiercache import decoders
from tiercache_adapters import numpy as neutral


@pytest.fixture
def clips(node, store, prefix):
    store.put_many({f"{prefix}{number:02d}.mp4": video("h264-index-first.mp4") for number in range(20)})
    return tiercache.dataset(prefix, format="video", frames=4, stride="random")


def _through_dali(loader, names):
    from nvidia.dali import pipeline_def

    pipeline = pipeline_def(batch_size=4, num_threads=1, device_id=None)(
        lambda: tuple(loader.external_source(*names))
    )()
    return {name: np.array(tensors.as_array()) for name, tensors in zip(names, pipeline.run(), strict=True)}


@pytest.mark.parametrize("name", ["jax", "grain", "tensorflow", "dali"])
def test_a_batch_has_the_neutral_loaders_frames_and_sound(clips, name):
    names, options = ("video", "audio", "start_seconds"), {"shuffle": True, "seed": 5}
    options["decode"] = {"video": decoders.Video(16, "random", audio=True)}
    with (
        neutral.Loader(clips, 4, **options) as plain,
        importlib.import_module(f"tiercache_adapters.{name}").Loader(clips, 4, **options) as loader,
    ):
        expected = next(iter(plain))
        if name == "dali":
            batch = _through_dali(loader, names)
        else:
            batch = next(iter(loader if name == "jax" else loader.to_dataset()))
        for field in names:
            np.testing.assert_allclose(np.asarray(batch[field]), expected[field], rtol=1e-6)


def test_a_grain_source_has_new_clips_in_each_epoch(clips):
    from tiercache_adapters.grain import Source

    order = list(range(20)) * 3
    source = Source(clips, order)
    samples = [source[position] for position in range(60)]
    assert [Source(clips, order)[position] for position in (3, 39, 40)] == [samples[3], samples[39], samples[40]]
    starts = np.reshape([round(10 * sample["start_seconds"]) for sample in samples], (3, 20))
    assert samples[:20] == list(clips)
    assert len(set(map(tuple, starts))) == 3
    assert np.array_equal(decoders.Video()(samples[-1]["video"]), frames("h264-index-first.mp4")[starts[-1, -1] :][:4])
