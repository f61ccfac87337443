"""What the loader asks of a built-in decoder."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.sample_errors import MisfitError
from tiercache.errors import SampleError

Layout = tuple[tuple[int, ...], np.dtype[Any]]


class Features(dict[str, Any]):
    """A decoded record whose entries are collated each by itself. A plain dict in a field stays whole."""


class Decoder(ABC):
    """Turns a field's bytes into a value. Decoders pickle, and many threads may share one."""

    ragged_axis = 0
    """The axis of a result that `Pad` pads, unless it is told another."""
    added_fields: tuple[str, ...] = ()
    """Fields that it adds to a sample. If there are any, it returns a dict of those, after its own field's value."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __call__(self, data: bytes) -> Any:
        """Decode outside the loader. Random choices come from `random`, which DataLoader workers seed."""
        return self.decode(data, random.getrandbits(64))

    def layout(self) -> Layout | None:
        """The shape and dtype of every result, or None where they vary."""
        return None

    def layout_for(self, values: Sequence[Any] | NDArray[Any]) -> Layout | None:
        """Return the shape and dtype of the results for these values, if they are known and all alike."""
        return self.layout()

    def least_bytes(self) -> int:
        """How large every result is known to be."""
        return 0

    def paddings(self, name: str) -> dict[str, Any]:
        """The `Pad` of each field or feature that is to be padded, where this decodes the field `name`."""
        return {}

    @abstractmethod
    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        """The value of `data`, or `SampleError`.

        `seed` has 64 bits, and is the same for all fields of one sample. `out` is a C-contiguous array
        of `layout()`, which saves a copy if it is filled and returned. After an error its contents are undefined.
        """


def decoded(decoder: Callable[[Any], Any], data: Any, seed: int, out: NDArray[Any] | None = None) -> Any:
    """What a built-in decoder, or any callable, makes of `data`."""
    value = decoder.decode(data, seed, out) if isinstance(decoder, Decoder) else decoder(data)
    if out is not None and value is not out:
        out[...] = value
    return value


def checked_bytes(data: object, what: str) -> bytes:
    if isinstance(data, dict) and isinstance(data.get("bytes"), bytes):  # as Hugging Face keeps files
        data = data["bytes"]
    if isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1:  # as HDF5 keeps files
        return data.tobytes()
    if not isinstance(data, bytes | bytearray | memoryview):
        kind = SampleError if data is None else MisfitError  # a null stands where the file was lost
        raise kind(f"{what} must be a file's bytes, not {type(data).__name__}")
    return bytes(data)
