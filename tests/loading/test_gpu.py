"""These need a GPU, and skip without one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tiercache import decoders
from tiercache_adapters.torch import Loader
from tiercache_adapters.torch._tensors import tensors_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_batches_are_made_in_pinned_memory():
    tensor, array = tensors_for("cuda").empty((2, 3), np.dtype(np.uint8))
    array[:] = 7
    assert tensor.is_pinned()
    assert tensor.sum() == 42


def test_batches_equal_the_cpus(images):
    options = {"shuffle": True, "decode": {"image": decoders.Image(32, crop="random")}}
    for gpu, cpu in zip(list(Loader(images, 4, device="cuda", **options)), Loader(images, 4, **options), strict=True):
        for name in ("image", "label", "__index__", "__valid__"):
            assert gpu[name].is_cuda
            assert gpu[name].cpu().equal(cpu[name])


@pytest.mark.parametrize("on_device", [False, True], ids=["arrays", "tensors made on the GPU"])
def test_batches_stay_intact_while_the_consumer_lags_behind_the_copies(on_device):
    def transform(number):
        size = 1 << 18
        return {"x": torch.full((size,), number, device="cuda") if on_device else np.full(size, number)}

    with torch.cuda.stream(torch.cuda.Stream()):
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for batch in Loader(range(400), 4, transform=transform, device="cuda"):
            torch.cuda._sleep(5_000_000)  # the batch is freed long before its kernels run
            wrong += (batch["x"] != batch["__index__"][:, None]).sum()
        assert wrong.item() == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_is_made_on_another_gpu():
    program = """
import numpy, torch
from tiercache_adapters.torch import Loader
torch.cuda.set_device(1)
for batch in Loader(range(64), 8, device="cuda", transform=lambda n: {"x": numpy.ones(9), "y": torch.ones(1).cuda()}):
    assert batch["x"].device.index == batch["y"].device.index == 1
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ, check=True, timeout=150)
