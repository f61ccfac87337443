"""These tests need a GPU, and skip without one."""

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    """The current device of torch's accelerator."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not hasattr(torch, "accelerator") or not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    return torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())


@pytest.fixture
def cuda(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA")
    return gpu


@pytest.fixture
def lag(gpu):
    """Queues some milliseconds of work on the current stream, so that the host runs ahead of it."""
    square = torch.ones((4096, 4096), device=gpu)
    getattr(torch, gpu.type).synchronize()
    return lambda: square @ square
