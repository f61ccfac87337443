"""Augmentation as a part of the loader: what repeats, what it takes, and what it refuses."""

import pickle

import numpy as np
import pytest
import torch

from tests.adapters.augment.helpers import EVERYTHING, furthest, one_batch, pixels_of, samples_of
from tiercache import ConfigError, SampleError
from tiercache_adapters.torch import Augment, Loader, _augmenting

SAMPLES = samples_of(23)


def loader_of(batch_size, **options):
    return Loader(SAMPLES, batch_size, shuffle=True, augment={"image": Augment(**EVERYTHING)}, **options)


def by_index(*passes):
    return {
        int(index): (image.numpy().tobytes(), mask.numpy().tobytes())
        for batches in passes
        for batch in batches
        for index, image, mask in zip(batch["__index__"], batch["image"], batch["mask"], strict=True)
    }


def test_a_samples_result_is_the_same_on_any_batch_size_and_number_of_ranks(monkeypatch):
    expected = by_index(loader_of(23))
    assert len(expected) == 23
    assert by_index(loader_of(1)) == expected
    assert by_index(*(loader_of(5, rank=rank, world_size=3) for rank in range(3))) == expected
    monkeypatch.setattr(_augmenting, "_CPU_PART_VALUES", 4 * SAMPLES[0]["image"].size)
    assert by_index(loader_of(23)) == expected


def test_results_change_with_the_epoch_and_the_seed_and_repeat_after_a_resume():
    loader = loader_of(8)
    first, batches = by_index(loader), iter(loader)
    second = by_index([next(batches)])
    state = loader.state_dict()
    rest = by_index(batches)
    resumed = loader_of(8)
    resumed.load_state_dict(state)
    assert by_index(resumed) == rest
    assert by_index(pickle.loads(pickle.dumps(loader_of(8)))) == first
    for other in (second | rest, by_index(loader_of(8, seed=1))):
        assert all(other[index][0] != first[index][0] for index in range(23))


def test_torchs_generator_and_the_samples_are_left_alone():
    before = torch.get_rng_state()
    by_index(loader_of(23))
    assert torch.get_rng_state().equal(before)
    assert furthest(SAMPLES[0]["image"], pixels_of(0)) == 0


def test_images_of_several_sizes_come_out_as_they_would_alone():
    samples = [samples_of(1, *size)[0] for size in ((30, 200), (700, 600), (9, 11), (150, 20), (20, 24))]

    def collate(rows):
        return {name: [row[name] for row in rows] for name in ("image", "mask")}

    augment = {"image": Augment(**EVERYTHING)}
    assert by_index(Loader(samples, 5, collate=collate, augment=augment)) == by_index(
        Loader(samples, 1, augment=augment)
    )


def test_channels_may_come_last_or_be_many():
    pixels = pixels_of(0)
    assert (
        furthest(one_batch([{"image": pixels.transpose(1, 2, 0)}], Augment(dtype=torch.uint8))["image"][0], pixels) == 0
    )
    assert one_batch([{"image": pixels_of(0, channels=13)}], Augment(8, contrast=0.2))["image"].shape == (1, 13, 8, 8)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float32])
def test_masks_keep_their_dtype_and_values(dtype):
    mask = (pixels_of(1)[0].astype(np.int64) % 3 * 30_001).astype(dtype)
    sample = {"image": pixels_of(0), "a": mask, "b": mask[None]}
    batch = one_batch([sample], Augment(16, rotation=20, mask=["a", "b"]))
    assert batch["a"].numpy().dtype == dtype
    assert set(batch["a"].numpy().ravel()) == set(mask.ravel())
    assert furthest(batch["a"].numpy()[:, None], batch["b"].numpy()) == 0


@pytest.mark.parametrize("collate", [None, lambda rows: tuple(torch.utils.data.default_collate(rows))])
def test_the_fields_of_tuples_are_numbered(collate):
    ((images, labels),) = Loader([(pixels_of(n), n) for n in range(3)], 3, collate=collate, augment={0: Augment(8)})
    assert (images.shape, images.dtype, labels.tolist()) == ((3, 3, 8, 8), torch.float32, [0, 1, 2])


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"crop": "random"},
        {"scale": (0.5, 2)},
        {"interpolation": "nearest"},
        {"brightness": -0.1},
        {"contrast": (1.2, 0.8)},
        {"saturation": float("nan")},
        {"hue": 0.6},
        {"rotation": "30"},
        {"rotation": True},
        {"noise": 25},
        {"mean": "imagenet"},
        {"std": (0.2, 0, 0.2)},
        {"mean": (0.5, 0.5), "std": (1, 1, 1)},
        {"dtype": "float16"},
        {"dtype": torch.int32},
        {"mean": 0.5, "dtype": torch.uint8},
        {"memory_format": torch.preserve_format},
        {"mask": None},
        {"mask_fill": 0.5},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Augment(**options)


@pytest.mark.parametrize(
    "augment",
    [Augment(), {"image": Augment}, {"image": abs}, {None: Augment()}, {"image": Augment(mask="image")}],
)
def test_a_bad_mapping_is_refused_at_once(augment):
    with pytest.raises(ConfigError, match="augment"):
        Loader(SAMPLES, 4, augment=augment)


@pytest.mark.parametrize(
    ("sample", "options", "error", "message"),
    [
        ({"picture": pixels_of(0)}, {}, ConfigError, "'image', but the batch has 'picture'"),
        ({"image": pixels_of(0) / 255}, {}, ConfigError, "float64.*uint8"),
        ({"image": 3}, {}, ConfigError, r"\[C, H, W\]"),
        ({"image": "cat.jpg"}, {}, SampleError, "row 0.*not str"),
        ({"image": pixels_of(0)[0]}, {"mean": (0.1, 0.2, 0.3)}, ConfigError, "3 channels.*has 1"),
        ({"image": pixels_of(0, channels=4)}, {"hue": 0.1}, ConfigError, "RGB"),
        (SAMPLES[0], {"mask": "mask", "mask_fill": -100}, ConfigError, "mask_fill=-100.*uint8"),
        (SAMPLES[0] | {"mask": pixels_of(0, 8, 8)}, {"mask": "mask"}, SampleError, r"\(8, 8\).*\(45, 61\)"),
    ],
)
def test_a_field_that_does_not_fit_is_explained(sample, options, error, message):
    with pytest.raises(error, match=message):
        one_batch([sample], Augment(**options))
