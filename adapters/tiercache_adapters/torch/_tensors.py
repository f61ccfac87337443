"""Batches as torch tensors: pinned, and copied and augmented on a side stream, when they are bound for a GPU."""

import copy
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

from tiercache._loader.collation import Framework, Positional
from tiercache._order.hashing import Words
from tiercache_adapters.torch._augmenting import Augmenter
from tiercache_adapters.torch._devices import Accelerator, Device, device_for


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
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        return PackedSequence(change(value.data), value.batch_sizes, *_mapped(value[2:], change))
    if isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], str | bytes)):
        items = [_mapped(item, change) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class Tensors(Framework):
    """Tensors in ordinary memory, moved to `device` if one is given."""

    def __init__(self, device: Device | None, augmenter: Augmenter | None, stays_on_cpu: bool = False) -> None:
        self._device, self._augmenter, self.stays_on_cpu = device, augmenter, stays_on_cpu
        self.computes_in_delivery = augmenter is not None

    def with_default_device(self, device: torch.device) -> "Tensors":
        """Return tensors that are delivered to `device`, unless these were given a device of their own."""
        return self if self._device or self.stays_on_cpu or device.type == "cpu" else _on(device, self._augmenter)

    def with_screens(self, decode: Any) -> Any:
        """`decode`, and for each augmented field that it leaves as it is, a decoder that finds bad files."""
        if self._augmenter is None or not isinstance(decode, Mapping | None):
            return decode
        return self._augmenter.screens | dict(decode or {})

    def adopt_thread(self) -> None:
        pass

    def suits_this_thread(self) -> bool:
        return self._device is None and self._augmenter is None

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
        return batch if self._device is None else _mapped(batch, self._device.put)

    def deliver(self, batch: Any, seeds: Callable[[], Words]) -> Any:
        batch = self.send(batch)
        if self._augmenter is None:
            return batch
        return self._augmenter.apply(batch, seeds(), self._device or Device(torch.device("cpu")))

    def receive(self, sent: Any) -> Any:
        return sent


class StreamedTensors(Tensors):
    """Copies batches on a side stream. Torch's host allocator reuses no pinned buffer until its copy has finished."""

    _device: Accelerator

    def adopt_thread(self) -> None:
        self._device.adopt_thread()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[torch.Tensor, NDArray[Any]]:
        tensor = torch.empty(shape, dtype=super().empty((0,), dtype)[0].dtype, device="cpu", pin_memory=True)
        return tensor, tensor.numpy()

    def deliver(self, batch: Any, seeds: Callable[[], Words]) -> tuple[Any, Any]:
        with self._device.side_stream() as stream:
            return super().deliver(batch, seeds), stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, done = sent
        consumer = self._device.current_stream()
        consumer.wait_event(done)

        def lend(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(consumer)  # or the side stream could reuse it while the consumer computes
            return tensor

        return _mapped(batch, lend)


def tensors_for(device: torch.device | str | int | None, augment: Mapping[Any, Any] | None = None) -> Tensors:
    """Call it in the thread that makes the loader: a bare "cuda" means that thread's current device."""
    return _on(device, None if augment is None or augment == {} else Augmenter(augment))


def _on(device: torch.device | str | int | None, augmenter: Augmenter | None) -> Tensors:
    chosen = None if device is None else device_for(device)
    if isinstance(chosen, Accelerator):
        return StreamedTensors(chosen, augmenter)
    is_cpu = chosen is not None and chosen.device.type == "cpu"
    return Tensors(None if is_cpu else chosen, augmenter, stays_on_cpu=is_cpu)
