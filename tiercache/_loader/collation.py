"""From samples to a batch, in the arrays of whichever framework is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import ABSENT
from tiercache._decoders.decoder import Features
from tiercache._decoders.padding import Pad
from tiercache.errors import SampleError

_NUMBERS = (bool, int, float, complex, np.bool_, np.number)


class Framework(ABC):
    """How a batch's arrays are made and delivered. All but `receive` may run on the loader's own threads."""

    computes_in_delivery = False
    """Whether `deliver` does work of its own, whose time counts as decoding."""

    @abstractmethod
    def adopt_thread(self) -> None:
        """Prepare the calling thread, which is new, before it touches a batch."""

    def suits_this_thread(self) -> bool:
        """Whether the calling thread, which is the consumer's and is never adopted, may make batches too."""
        return False

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, NDArray[Any]]:
        """A new tensor, and an array through which to fill it."""

    @abstractmethod
    def tensor(self, array: NDArray[Any]) -> Any:
        """A tensor of an array that nothing else will change."""

    @abstractmethod
    def stack(self, values: Sequence[Any]) -> Any:
        """The framework's own tensors of one shape as one, or None if they are something else."""

    @abstractmethod
    def send(self, batch: Any) -> Any:
        """Start the batch on its way to the device. The result is given to `receive`."""

    def deliver(self, batch: Any, seeds: Callable[[], NDArray[np.uint64]]) -> Any:
        """Do what `send` does, in a framework that makes random choices. `seeds` gives a seed for each sample."""
        return self.send(batch)

    @abstractmethod
    def receive(self, sent: Any) -> Any:
        """The batch, safe for the calling thread to use."""


class Positional(list[Any]):
    """A batch of samples that were tuples. It unpacks like one, and has `batch["__valid__"]` too."""

    flags: Mapping[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        return self.flags[key] if isinstance(key, str) else super().__getitem__(key)


class Collator:
    """Makes batches. Arrays and numbers become tensors, and anything else a list, with None where a sample lacks it."""

    def __init__(self, framework: Framework, pads: Mapping[str, Pad]) -> None:
        self._framework, self.pads = framework, pads

    def samples(self, samples: Sequence[Any]) -> Any:
        if all(isinstance(sample, Mapping) for sample in samples):
            return self._mappings(samples)
        if all(isinstance(sample, tuple | list) and len(sample) == len(samples[0]) for sample in samples):
            columns = enumerate(zip(*samples, strict=True))
            return Positional(self._field(number, column) for number, column in columns)
        return self._field("sample", samples)

    def entries(self, name: str, values: Sequence[Any], names: Container[str]) -> dict[str, Any]:
        """What one of the fields `names` adds to a batch: itself, and its lengths if it is padded."""
        if name not in self.pads:
            return {name: self._field(name, values)}
        if (lengths_name := f"{name}_length") in names:
            raise SampleError(f"cannot pad {name!r}, since there is a {lengths_name!r} already: drop it in a transform")
        try:
            tensor, lengths = self.pads[name].padded(values, self._framework.empty)
        except SampleError as error:
            raise SampleError(f"cannot pad the field {name!r}: {error}") from None
        return {name: tensor, lengths_name: self._framework.tensor(lengths)}

    def _mappings(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        names = dict.fromkeys(name for sample in samples for name in sample)
        batch: dict[str, Any] = {}
        for name in names:
            values = [sample.get(name, ABSENT) for sample in samples]
            # Records often have features of any length that the job never uses, such as ImageNet's boxes.
            if isinstance(samples[0], Features) and name not in self.pads and _is_ragged(values):
                batch[name] = [np.atleast_1d(value) for value in values]
            else:
                batch |= self.entries(name, values, names)
        return batch

    def _field(self, name: object, values: Sequence[Any]) -> Any:
        first, framework = values[0], self._framework
        if isinstance(first, _NUMBERS) and all(isinstance(value, _NUMBERS) for value in values):
            array = np.array(values)
            if array.dtype.kind == "f" and all(isinstance(value, int | np.integer) for value in values):
                whole = list(map(int, values))  # NumPy rounds a mix of signed and unsigned 64-bit numbers
                array = np.array(whole, np.int64 if max(whole) < 1 << 63 else np.uint64 if min(whole) >= 0 else object)
            return list(values) if array.dtype == object else framework.tensor(array)
        if all(isinstance(value, Features) for value in values):
            return self._mappings(values)
        if hasattr(first, "shape") and all(hasattr(value, "shape") for value in values):
            if len(shapes := {tuple(value.shape) for value in values}) > 1:
                raise SampleError(
                    f"the field {name!r} has shapes {' and '.join(map(str, sorted(shapes)[:2]))} in one batch: "
                    "bring them to one size in decode or transform, pad them with decoders.Pad, or pass collate"
                )
            if all(isinstance(value, np.ndarray) and value.dtype.kind in "biufc" for value in values):
                dtype = np.result_type(*{value.dtype for value in values})
                tensor, array = framework.empty((len(values), *first.shape), dtype)
                np.stack(values, out=array)
                return tensor
            if (stacked := framework.stack(values)) is not None:
                return stacked
        return [None if value is ABSENT else value for value in values]


def _is_ragged(values: Sequence[Any]) -> bool:
    return all(isinstance(value, (np.ndarray, *_NUMBERS)) for value in values) and len(set(map(np.shape, values))) > 1
