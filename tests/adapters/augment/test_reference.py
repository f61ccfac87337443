"""Each step against Pillow or NumPy, on the CPU."""

from statistics import NormalDist

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from tests.adapters.augment.helpers import furthest, hue_shifted, one_batch, pillow_of, pixels_of, planes_of, samples_of
from tiercache._order.hashing import hash_of
from tiercache_adapters.torch import Augment

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
NEAREST = Image.Resampling.NEAREST


def results(samples, *arguments, **options):
    """Unrounded, from 0 to 255."""
    return one_batch(samples, Augment(*arguments, **options))["image"].numpy() * 255


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(7, 9), (31, 100), (90, 20), (45, 61), (1, 1)])
def test_resizing_is_pillows(size, interpolation):
    samples = samples_of(2)
    batch = one_batch(samples, Augment(resize=size, interpolation=interpolation, mask="mask"))
    for sample, image, mask in zip(samples, batch["image"], batch["mask"], strict=True):
        # One axis at a time, since Pillow clips in between, and its order differs between versions.
        across = pillow_of(sample["image"]).resize((size[1], 45), FILTERS[interpolation])
        expected = across.resize(size[::-1], FILTERS[interpolation])
        assert furthest(image * 255, planes_of(expected)) <= 1.2  # Pillow rounds after each pass
        assert furthest(mask, pillow_of(sample["mask"]).resize(size[::-1], NEAREST)) == 0


def test_the_centre_crop_is_the_standard_recipes():
    samples = samples_of(1, 48, 72)
    expected = pillow_of(samples[0]["image"]).resize((48, 32), FILTERS["bilinear"]).crop((10, 2, 38, 30))
    assert furthest(results(samples, 28, resize=32)[0], planes_of(expected)) <= 1


def test_a_side_that_is_too_short_is_padded():
    samples = samples_of(1, 10, 30)
    batch = one_batch(samples, Augment((10, 34), resize=10, dtype=torch.uint8, mask="mask", mask_fill=99))
    assert furthest(batch["image"][0], np.pad(samples[0]["image"], [(0, 0), (0, 0), (2, 2)])) == 0
    assert furthest(batch["mask"][0], np.pad(samples[0]["mask"], [(0, 0), (2, 2)], constant_values=99)) == 0


def test_random_crops_and_flips_are_pillows_of_the_box_that_the_mask_shows():
    samples = [{"image": pixels_of(n), "mask": np.indices((45, 61))} for n in range(40)]
    batch = one_batch(samples, Augment(64, "random", scale=(0.2, 0.6), flip=True, mask="mask", dtype=torch.uint8))
    boxes, flips = set(), 0
    for sample, image, (rows, columns) in zip(samples, batch["image"], batch["mask"].numpy(), strict=True):
        left, top, right, bottom = box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        is_flipped = columns[0, 0] > columns[0, -1]
        expected = pillow_of(sample["image"]).crop(box).resize((64, 64), FILTERS["bilinear"])
        assert furthest(image, planes_of(ImageOps.mirror(expected) if is_flipped else expected)) <= 1
        assert 0.19 < (right - left) * (bottom - top) / (45 * 61) < 0.62
        assert 0.7 < (right - left) / (bottom - top) < 1.4
        boxes.add(box)
        flips += is_flipped
    assert len(boxes) == 40
    assert 10 <= flips <= 30


def test_flipping_alone_moves_pixels_and_changes_none():
    samples = samples_of(16)
    batch = one_batch(samples, Augment(flip=True, mask="mask", dtype=torch.uint8))
    steps = [1 if np.array_equal(mask, s["mask"]) else -1 for s, mask in zip(samples, batch["mask"], strict=True)]
    assert set(steps) == {1, -1}
    for name in ("image", "mask"):
        assert furthest(batch[name], [s[name][..., ::step] for s, step in zip(samples, steps, strict=True)]) == 0


@pytest.mark.parametrize("degrees", [17, -101, 180])
def test_rotation_is_pillows(degrees):
    (sample,) = samples = samples_of(1)
    batch = one_batch(samples, Augment(rotation=(degrees, degrees), mask="mask", mask_fill=255))
    assert (
        furthest(batch["image"][0] * 255, planes_of(pillow_of(sample["image"]).rotate(degrees, FILTERS["bilinear"])))
        <= 1.01
    )
    expected = np.array(pillow_of(sample["mask"]).rotate(degrees, NEAREST, fillcolor=255))
    assert (batch["mask"][0].numpy() != expected).mean() < 0.003  # Pillow steps in fixed point


def test_a_mask_turns_with_its_image():
    board = (np.indices((60, 60)) // 20).sum(0).astype(np.uint8) % 2
    samples = [{"image": 100 + 100 * board, "mask": board.astype(np.int64) + 1000}] * 12
    batch = one_batch(
        samples, Augment(48, "random", flip=True, rotation=180, mask="mask", mask_fill=-100, dtype=torch.uint8)
    )
    image, mask = batch["image"][:, 0], batch["mask"]
    assert mask.unique().tolist() == [-100, 1000, 1001]
    for level, number in ((0, -100), (100, 1000), (200, 1001)):
        assert (mask[image == level] == number).float().mean() > 0.99
    assert len(mask.unique(dim=0)) == 12


@pytest.mark.parametrize("factor", [0.0, 0.6, 1.5])
@pytest.mark.parametrize("is_grey", [False, True])
@pytest.mark.parametrize(
    ("name", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
def test_colour_jitter_is_pillows(name, enhancer, is_grey, factor):
    images = [pixels_of(1), pixels_of(2) // 3]
    images = [image[0] for image in images] if is_grey else images
    ours = results([{"image": image} for image in images], **{name: (factor, factor)})
    assert furthest(ours, [planes_of(enhancer(pillow_of(image)).enhance(factor)) for image in images]) <= 1.5


@pytest.mark.parametrize("turns", [-0.5, -0.07, 0.3])
def test_a_hue_shift_is_that_of_hsv(turns):
    pixels = pixels_of(0, 16, 16)
    pixels[:, 0], pixels[:, 1, 0], pixels[1, 2] = pixels[0, 0], 0, pixels[0, 2]  # greys, black and ties
    assert furthest(results([{"image": pixels}], hue=(turns, turns))[0], hue_shifted(pixels, turns)) < 0.01


def test_each_sample_draws_its_own_factor_from_the_whole_range():
    factors = results([{"image": np.full((1, 1), 100, np.uint8)}] * 400, brightness=0.5).ravel() / 100
    assert furthest(np.sort(factors), np.linspace(0.5, 1.5, 400)) < 0.08


def test_noise_is_the_projects_hash_as_gaussian_quantiles():
    ours = results([{"image": np.full((3, 21, 23), 128, np.uint8)}] * 2, noise=0.1)
    quantile = np.vectorize(NormalDist(128, 25.5).inv_cdf)
    for index, image in enumerate(ours):
        levels = hash_of(hash_of(0, 11, 0, index), 5, np.arange(400)).view(np.int16)[: image.size]
        assert furthest(image.ravel(), quantile((levels + 32768.5) / 65536)) < 0.01
    assert abs(np.corrcoef(ours.reshape(2, -1))[0, 1]) < 0.1


@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_normalisation_dtype_and_memory_format(dtype, within, memory_format):
    samples, mean, std = samples_of(3), np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    images = one_batch(samples, Augment(mean=mean, std=std, dtype=dtype, memory_format=memory_format))["image"]
    assert images.dtype == dtype
    assert images.is_contiguous(memory_format=memory_format)
    expected = (np.stack([sample["image"] for sample in samples]) / 255 - mean[:, None, None]) / std[:, None, None]
    assert furthest(images.double(), expected) < within
