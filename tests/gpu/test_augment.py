"""Augmentation and JPEG decoding on the GPU, against the CPU's."""

import pytest
import torch

from tests.adapters.augment.helpers import EVERYTHING, awkward_files, furthest, jpeg_files, one_batch, samples_of
from tiercache import decoders
from tiercache_adapters.torch import Augment, Loader


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({}, 2e-3),
        ({"interpolation": "bicubic", "crop": "center", "resize": 30}, 2e-3),
        ({"size": None, "crop": "center"}, 2e-3),
        ({"dtype": torch.bfloat16, "memory_format": torch.channels_last}, 2e-2),
        ({"dtype": torch.uint8, "mean": None, "std": None}, 1),
    ],
    ids=str,
)
def test_augmentation_equals_the_cpus(gpu, options, within):
    samples, augment = samples_of(16), Augment(**EVERYTHING | options)
    ours, cpus = one_batch(samples, augment, device=gpu), one_batch(samples, augment)
    assert (ours["image"].device, ours["image"].dtype) == (gpu, cpus["image"].dtype)
    assert ours["image"].stride() == cpus["image"].stride()
    assert furthest(ours["image"].float(), cpus["image"].float()) <= within
    assert ours["mask"].cpu().equal(cpus["mask"])


def test_results_are_the_same_on_any_batch_size_with_a_slow_consumer(gpu, lag):
    samples, augment = samples_of(120), Augment(**EVERYTHING)
    expected, copies = one_batch(samples, augment, device=gpu)["image"], []
    for batch in Loader(samples, 3, device=gpu, augment={"image": augment}):
        lag()
        copies.append(batch["image"].clone())
    assert torch.cat(copies).equal(expected)


def test_augmentation_never_makes_the_host_wait(cuda):
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = one_batch(samples_of(8), Augment(**EVERYTHING), device=cuda)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch["image"].isfinite().all()


def test_jpegs_are_decoded_on_the_gpu_and_stay_intact(cuda, lag, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    files, devices, decode = (jpeg_files() + awkward_files()) * 20, [], torchvision.io.decode_jpeg

    def noting(*arguments, **options):
        images = decode(*arguments, **options)
        devices.extend(image.device for image in (images if isinstance(images, list) else [images]))
        return images

    monkeypatch.setattr(torchvision.io, "decode_jpeg", noting)
    samples, augment = [{"image": file} for file in files], {"image": Augment(32, "random", dtype=torch.uint8)}
    ours = []
    for batch in Loader(samples, 6, device=cuda, augment=augment):
        lag()
        ours.append(batch["image"].clone())
    assert devices == [cuda] * 20 * len(jpeg_files())
    cpus = [batch["image"] for batch in Loader(samples, 1, decode={"image": decoders.Image()}, augment=augment)]
    errors = (torch.cat(ours).cpu().float() - torch.cat(cpus)).abs().mean((1, 2, 3))
    assert errors.max() < 4  # nvJPEG interpolates colour in its own way
