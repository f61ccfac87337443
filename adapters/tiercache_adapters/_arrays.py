"""What the adapters that work in NumPy arrays share."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._loader.collation import Framework, Positional
from tiercache._loader.loader import BaseLoader
from tiercache.errors import ConfigError, StateError


class NumpyArrays(Framework):
    """Arrays that are contiguous, writable and in the machine's byte order."""

    def adopt_thread(self) -> None:
        pass

    def suits_this_thread(self) -> bool:
        return True

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        array = np.empty(shape, dtype.newbyteorder("="))
        return array, array

    def tensor(self, array: NDArray[Any]) -> NDArray[Any]:
        is_plain = array.flags.carray and array.dtype.isnative
        return array if is_plain else array.astype(array.dtype.newbyteorder("="), order="C")

    def stack(self, values: Sequence[Any]) -> NDArray[Any] | None:
        arrays = [np.asarray(value) for value in values if hasattr(value, "__array__")]
        return np.stack(arrays) if len(arrays) == len(values) and all(map(is_numeric, arrays)) else None

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return sent


def is_numeric(value: Any) -> bool:
    """Whether it is an array of numbers. NumPy takes bfloat16 and its like for raw bytes."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufcV" and value.dtype.names is None


def fields_of(batch: Any) -> Mapping[Any, Any]:
    """A batch's fields by name, or by position where samples are tuples."""
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, Positional | tuple):
        return {**dict(enumerate(batch)), **getattr(batch, "flags", {})}
    return {0: batch}


def field_of(fields: Mapping[Any, Any], name: object) -> Any:
    """A name like `data/label` reaches into a field that is itself a dict."""
    if name in fields:
        return fields[name]
    outer, _, inner = str(name).partition("/")
    if isinstance(fields.get(outer), Mapping):
        return field_of(fields[outer], inner)
    raise ConfigError(f"the batch has no field {name!r}: choose from {', '.join(map(repr, fields))}")


class PipelineFeeder(BaseLoader):
    """A loader under a pipeline that may hold batches which the training loop has not seen."""

    def state_dict(self, step: int | None = None, epoch: int = 0) -> dict[str, Any]:
        """Return the position `step` batches into `epoch`, or else after the last batch that the pipeline took."""
        if step is None:
            return super().state_dict()
        now = copy.copy(self.settled_schedule())  # the pipeline's thread moves the original
        then = now.at(step, epoch)
        if then.place > now.place:
            raise StateError(
                f"the loader has not come to step {step} of epoch {epoch}, only to step {now.step} of epoch "
                f"{now.epoch}: give the number of batches that the training loop has used"
            )
        done = now.steps_done - (now.place - then.place)
        then.steps_done = done % now.limit if done < 0 and now.limit else max(0, done)
        return then.state_dict()
