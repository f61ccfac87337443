"""Pinned memory, copies that overlap the consumer's work, and contexts."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tiercache
from tests.samples import image_of
from tiercache import decoders
from tiercache_adapters.torch import Loader
from tiercache_adapters.torch._devices import Accelerator


@pytest.fixture
def images(node, store, prefix):
    store.put_many({f"{prefix}class{n % 3}/{n:03d}.jpg": image_of(n) for n in range(26)})
    return tiercache.dataset(prefix, format="imagefolder")


def test_images_are_decoded_straight_into_pinned_memory(gpu, images, monkeypatch):
    pinned, put = [], Accelerator.put

    def noting(device, tensor):
        if tensor.ndim == 4:
            pinned.append(tensor.is_pinned())
        return put(device, tensor)

    monkeypatch.setattr(Accelerator, "put", noting)
    assert len(list(Loader(images, 13, device=gpu, decode={"image": decoders.Image(32)}))) == 2
    assert pinned == [True, True]


def test_batches_equal_the_cpus(gpu, images):
    options = {"shuffle": True, "decode": {"image": decoders.Image(32, crop="random")}}
    kept = list(Loader(images, 4, device=gpu.type, **options))
    for ours, cpus in zip(kept, Loader(images, 4, **options), strict=True):
        for name in ("image", "label", "__index__", "__valid__"):
            assert ours[name].device == gpu
            assert ours[name].cpu().equal(cpus[name])


@pytest.mark.parametrize("lagging", ["consumer", "copies"])
@pytest.mark.parametrize("on_device", [False, True], ids=["arrays", "tensors made on the GPU"])
def test_batches_stay_intact_when_one_stream_lags(gpu, lag, on_device, lagging, monkeypatch):
    """A late consumer reads batches that it has freed. Late copies read pinned buffers that the loader has freed."""
    module, size, put = getattr(torch, gpu.type), 1 << 18, Accelerator.put

    def transform(number):
        return {"number": number, "x": torch.full((size,), number, device=gpu) if on_device else np.full(size, number)}

    def late_put(device, tensor):
        lag()
        return put(device, tensor)

    if lagging == "copies":
        monkeypatch.setattr(Accelerator, "put", late_put)
    with module.stream(module.Stream()):
        wrong = torch.zeros((), dtype=torch.int64, device=gpu)
        for step, batch in enumerate(Loader(range(400), 4, transform=transform, device=gpu)):
            if lagging == "consumer":
                lag()
            expected = torch.arange(4 * step, 4 * step + 4, device=gpu)
            wrong += (batch["x"] != expected[:, None]).sum() + (batch["number"] != expected).sum()
        assert step == 99
        assert wrong.item() == 0


@pytest.mark.parametrize(("before", "device"), [("torch.cuda.set_device(1)", "cuda"), ("", "cuda:1")])
def test_no_context_is_made_on_another_ranks_gpu(cuda, before, device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    program = f"""
import gc, numpy, torch
from tiercache_adapters.torch import Augment, Loader
{before}
def transform(number):
    return {{"image": numpy.ones((3, 9, 9), "uint8"), "y": torch.ones(1).cuda()}}
with Loader(range(64), 8, device={device!r}, transform=transform, augment={{"image": Augment(4, noise=0.1)}}) as loader:
    for batch in loader:
        assert batch["image"].device.index == batch["y"].device.index == 1
del batch, loader
gc.collect()
assert torch._C._cuda_hasPrimaryContext(1)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=150)
