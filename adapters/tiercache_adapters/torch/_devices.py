"""Where a batch goes, and how work is ordered there."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tiercache.errors import ConfigError


class Device:
    """A device whose work is done by the time that a call returns, as the CPU's is."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def put_array(self, array: NDArray[Any], dtype: type[np.generic] | None = None) -> torch.Tensor:
        return self.put(torch.from_numpy(np.array(array, dtype, order="C")))

    def drain(self) -> None:
        """Wait for the work that the loader has queued."""


class Accelerator(Device):
    """A GPU, with a side stream for the loader's work. Call `put` and `drain` inside `side_stream`.

    Streams and events are those of the device's own module. A plain `torch.Event` will not do: dropped on a thread
    that has chosen no device, it makes a context on GPU 0.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module = getattr(torch, device.type)
        self._lock = threading.Lock()
        self._stream: Any = None  # made at first use, so that a copy in another process makes no context
        self._producer: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, (self.device,)

    def adopt_thread(self) -> None:
        """Select the device for this thread, which would otherwise make a context on GPU 0."""
        choose = torch.accelerator.set_device_index if _is_the_accelerator(self.device) else self._module.set_device
        choose(self.device.index)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[Any]:
        """One thread has it at a time, so nothing is queued between a `drain` and what follows it."""
        with self._lock:
            if self._stream is None:
                self._stream = self._module.Stream(self.device)
            self._producer = self.current_stream()
            with self._module.stream(self._stream):
                yield self._stream

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self.device:  # a transform made it, and its kernels may still be queued
            self._stream.wait_stream(self._producer)
            tensor.record_stream(self._stream)
        elif tensor.is_cpu and not tensor.is_pinned():  # a copy from ordinary memory would block
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def drain(self) -> None:
        self._stream.synchronize()


def _is_the_accelerator(device: torch.device) -> bool:
    """Whether `torch.accelerator`, which torch has from 2.6, serves it."""
    if not hasattr(torch, "accelerator") or not torch.accelerator.is_available():
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def device_for(device: torch.device | str | int) -> Device:
    """A GPU without an index is the calling thread's current one."""
    try:
        chosen = torch.device(device)
        is_neutral = chosen.type not in ("cpu", "mps") and _is_the_accelerator(chosen)  # mps has no side streams
        if not is_neutral and chosen.type != "cuda":
            torch.empty(0, device=chosen)
            return Device(chosen)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ConfigError(f"device cannot be {device!r}: {str(error).splitlines()[0]}") from None
    calls = torch.accelerator if is_neutral else torch.cuda
    if not calls.is_available() or (chosen.index or 0) >= calls.device_count():
        raise ConfigError(
            f"there is no {chosen.type.upper()} device {device!r} here: leave device out to keep batches on the CPU"
        )
    current = torch.accelerator.current_device_index if is_neutral else torch.cuda.current_device
    return Accelerator(torch.device(chosen.type, current() if chosen.index is None else chosen.index))
