"""Batches as torch tensors: pinned, and copied on a side stream, when they are bound for a GPU."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tiercache._data.loading.collation import Framework, Positional
from tiercache.errors import ConfigError


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({name: _mapped(item, change) for name, item in value.items()})
        return changed
    if isinstance(value, Positional):
        fields = Positional(_mapped(item, change) for item in value)
        fields.flags = _mapped(value.flags, change)
        return fields
    if isinstance(value, tuple | list) and value and not isinstance(value[0], str | bytes):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class Tensors(Framework):
    """Tensors in ordinary memory, moved to `device` if one is given."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def adopt_thread(self) -> None:
        pass

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[torch.Tensor, NDArray[Any]]:
        array = np.empty(shape, dtype.newbyteorder("="))
        return torch.from_numpy(array), array

    def tensor(self, array: NDArray[Any]) -> torch.Tensor:
        if not (array.flags.carray and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)

    def stack(self, values: Sequence[Any]) -> torch.Tensor | None:
        return torch.stack(list(values)) if all(isinstance(value, torch.Tensor) for value in values) else None

    def send(self, batch: Any) -> Any:
        return batch if self._device is None else _mapped(batch, lambda tensor: tensor.to(self._device))

    def receive(self, sent: Any) -> Any:
        return sent


class CudaTensors(Tensors):
    """Every pinned buffer is new, and torch's host allocator reuses none until its copy has finished.

    Each thread is set to the device first, or it, or a transform on it, would make a context on GPU 0.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaTensors, (self._device,)

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[torch.Tensor, NDArray[Any]]:
        tensor = torch.empty(shape, dtype=super().empty((0,), dtype)[0].dtype, pin_memory=True)
        return tensor, tensor.numpy()

    def send(self, batch: Any) -> tuple[Any, torch.cuda.Event, list[torch.Tensor]]:
        copies, producer = [], torch.cuda.current_stream(self._device)

        def start(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:  # a transform made it, and its kernels may still be queued
                self._stream.wait_stream(producer)
            elif not tensor.is_pinned():
                tensor = tensor.pin_memory()
            copies.append(tensor.to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            return _mapped(batch, start), self._stream.record_event(), copies

    def receive(self, sent: tuple[Any, torch.cuda.Event, list[torch.Tensor]]) -> Any:
        batch, copied, copies = sent
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(copied)
        for tensor in copies:
            tensor.record_stream(consumer)  # or the side stream could reuse it while the consumer computes
        return batch


def tensors_for(device: torch.device | str | int | None, augment: Mapping[str, Any] | None = None) -> Tensors:
    """Call it in the thread that makes the loader: a bare "cuda" means that thread's current device."""
    if augment is not None:
        raise ConfigError("augment is not available yet: leave it out")
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type != "cuda":
            torch.empty(0, device=chosen)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ConfigError(f"device cannot be {device!r}: {str(error).splitlines()[0]}") from None
    if chosen.type != "cuda":
        return Tensors(None if chosen.type == "cpu" else chosen)
    if not torch.cuda.is_available() or (chosen.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"there is no CUDA device {device!r} here: leave device out to keep batches on the CPU")
    return CudaTensors(torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index))
