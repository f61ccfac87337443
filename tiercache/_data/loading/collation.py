"""From samples to a batch, in the arrays of whichever framework is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._data.columns import ABSENT
from tiercache.errors import SampleError

_NUMBERS = (bool, int, float, complex, np.bool_, np.number)


class Framework(ABC):
    """How a batch's arrays are made and delivered. All but `receive` run on the loader's own threads."""

    @abstractmethod
    def adopt_thread(self) -> None:
        """Prepare the calling thread, which is new, before it touches a batch."""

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

    @abstractmethod
    def receive(self, sent: Any) -> Any:
        """The batch, safe for the calling thread to use."""


class Positional(list[Any]):
    """A batch of samples that were tuples. It unpacks like one, and has `batch["__valid__"]` too."""

    flags: Mapping[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        return self.flags[key] if isinstance(key, str) else super().__getitem__(key)


def collate_field(name: object, values: Sequence[Any], framework: Framework) -> Any:
    """Arrays and numbers become a tensor, and anything else a list, with None where a sample lacks it."""
    first = values[0]
    if isinstance(first, _NUMBERS) and all(isinstance(value, _NUMBERS) for value in values):
        array = np.array(values)
        return list(values) if array.dtype == object else framework.tensor(array)
    if hasattr(first, "shape") and all(hasattr(value, "shape") for value in values):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise SampleError(
                f"the field {name!r} has shapes {' and '.join(map(str, sorted(shapes)[:2]))} in one batch: "
                "bring them to one size in decode or transform, or pass collate"
            )
        if all(isinstance(value, np.ndarray) and value.dtype.kind in "biufc" for value in values):
            dtype = np.result_type(*{value.dtype for value in values})
            tensor, array = framework.empty((len(values), *first.shape), dtype)
            np.stack(values, out=array)
            return tensor
        if (stacked := framework.stack(values)) is not None:
            return stacked
    return [None if value is ABSENT else value for value in values]


def collate(samples: Sequence[Any], framework: Framework) -> Any:
    if all(isinstance(sample, Mapping) for sample in samples):
        names = dict.fromkeys(name for sample in samples for name in sample)
        return {
            name: collate_field(name, [sample.get(name, ABSENT) for sample in samples], framework) for name in names
        }
    if all(isinstance(sample, tuple | list) and len(sample) == len(samples[0]) for sample in samples):
        columns = enumerate(zip(*samples, strict=True))
        return Positional(collate_field(number, column, framework) for number, column in columns)
    return collate_field("sample", samples, framework)
