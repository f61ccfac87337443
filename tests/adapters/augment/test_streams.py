"""The order of calls on a GPU's streams, checked without one.

Torch's meta device stands in for the GPU. It has no values, so reading one back, which would make the host wait,
raises. The streams only keep notes: whether a real GPU then behaves is for tests/gpu.
"""

import contextlib
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.adapters.augment.helpers import EVERYTHING, jpeg_files, samples_of
from tiercache import ConfigError
from tiercache_adapters.torch import Augment
from tiercache_adapters.torch._augmenting import Augmenter
from tiercache_adapters.torch._devices import Accelerator
from tiercache_adapters.torch._tensors import StreamedTensors, tensors_for

META = torch.device("meta")


class Stream:
    def __init__(self, device=None):
        self.queue, self.lent = [], []

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.queue.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.queue.append("drained")


class Gpu(TorchFunctionMode):
    """A device's module, like `torch.cuda`, that notes on which stream each call is made."""

    Stream = Stream

    def __init__(self):
        super().__init__()
        self.current = self.default = Stream()
        self.pinned, self.copies = [], []

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.Tensor.pin_memory:
            self.pinned.append(arguments[0].clone())
            return self.pinned[-1]
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.current.queue.append(function.__name__)
            if function is torch.Tensor.to and arguments[0].is_cpu:
                assert options["non_blocking"]
                assert arguments[0] is self.pinned[-1]
                self.copies.append(arguments[0])
            else:  # a GPU would fetch any other operand with a blocking copy
                assert not any(isinstance(value, torch.Tensor) and value.is_cpu for value in arguments)
        return result


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch, "meta", gpu := Gpu(), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: stream.lent.append(tensor))
    return gpu


def tensors_with(**options):
    return StreamedTensors(Accelerator(META), Augmenter({"image": Augment(**options)}))


def seeds():
    return np.arange(4, dtype=np.uint64)


def test_all_work_is_on_the_side_stream_and_the_consumer_waits_for_its_end(gpu):
    tensors = pickle.loads(pickle.dumps(tensors_with(**EVERYTHING)))
    batch = torch.utils.data.default_collate(samples_of(4)) | {"extra": ("name", [torch.ones(1)])}
    consumer = Stream()
    with gpu:
        sent = tensors.deliver(batch, seeds)
        with gpu.stream(consumer):
            received = tensors.receive(sent)
    ((side, place),) = consumer.queue
    assert place == len(side.queue)
    assert {"embedding_bag", "grid_sample"} <= set(side.queue)
    assert all(isinstance(step, str) and step != "drained" for step in side.queue)
    assert gpu.default.queue == []
    assert (gpu.copies[0].dtype, gpu.copies[0].shape) == (torch.uint8, (4, 3, 45, 61))
    assert list(map(id, consumer.lent)) == [id(received["image"]), id(received["mask"]), id(received["extra"][1][0])]


def test_a_tensor_that_a_transform_made_on_the_device_is_waited_for_and_kept(gpu):
    with gpu:
        made = torch.zeros((4, 3, 8, 8), dtype=torch.uint8, device=META)
        _, (side, _) = tensors_with().deliver({"image": made}, seeds)
    assert side.queue[0] == (gpu.default, 1)
    assert list(map(id, side.lent)) == [id(made)]


def test_the_side_stream_is_drained_before_jpegs_are_decoded(gpu, monkeypatch):
    def decode_jpeg(files, mode, device):
        assert gpu.current.queue[-1] == "drained"
        return [torch.empty((3, 30 + number, 40), dtype=torch.uint8, device=META) for number in range(len(files))]

    module = types.SimpleNamespace(decode_jpeg=decode_jpeg, ImageReadMode=types.SimpleNamespace(RGB=3))
    monkeypatch.setitem(sys.modules, "torchvision.io", module)
    with gpu:
        batch, (side, _) = tensors_with(size=8).deliver({"label": torch.ones(4), "image": jpeg_files()}, seeds)
    assert batch["image"].shape == (4, 3, 8, 8)
    assert [step for step in side.queue if step == "drained" or not isinstance(step, str)] == ["drained"]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    assert [part.device.type for part in tensors_for(META).send(packed)] == ["meta", "cpu", "meta", "meta"]


def test_an_error_gives_the_side_stream_back(gpu):
    tensors = tensors_with()
    for _ in range(2):
        with pytest.raises(ConfigError, match="no fields"):
            tensors.deliver({}, seeds)
        assert gpu.current is gpu.default


@pytest.mark.parametrize("is_neutral", [True, False], ids=["torch.accelerator", "before torch 2.6"])
def test_threads_are_set_to_the_device_that_was_current_when_the_loader_was_made(is_neutral, monkeypatch):
    chosen, calls = [], {"is_available": lambda: True, "device_count": lambda: 4}
    if is_neutral:
        calls |= {"current_accelerator": lambda: torch.device("cuda")}
        calls |= {"current_device_index": lambda: 2, "set_device_index": chosen.append}
    else:
        calls |= {"current_device": lambda: 2, "set_device": chosen.append}
    with monkeypatch.context() as patch:
        if not is_neutral:
            patch.delattr(torch, "accelerator")
        for name, call in calls.items():
            patch.setattr(torch.accelerator if is_neutral else torch.cuda, name, call)
        for device in ("cuda", "cuda:3"):
            tensors_for(device).adopt_thread()
        with pytest.raises(ConfigError, match="no CUDA device 'cuda:4'"):
            tensors_for("cuda:4")
    assert chosen == [2, 3]
