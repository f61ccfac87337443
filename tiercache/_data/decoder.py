"""What the loader asks of a built-in decoder."""

import random
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Decoder(ABC):
    """Turns a field's bytes into a value. Decoders pickle, and many threads may share one."""

    def __call__(self, data: bytes) -> Any:
        """Decode outside the loader. Random choices come from `random`, which DataLoader workers seed."""
        return self._decode(data, random.getrandbits(64))

    @abstractmethod
    def _layout(self) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
        """The shape and dtype of every result, or None where they vary."""

    @abstractmethod
    def _decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        """The value of `data`, or `SampleError`.

        `seed` has 64 bits, and is the same for all fields of one sample. `out` is a C-contiguous array
        of `_layout()`, which is filled and returned; after an error its contents are undefined.
        """
