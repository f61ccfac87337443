"""Padding for fields whose lengths vary."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import whole_number
from tiercache._base.columns import ABSENT
from tiercache._base.memory import check_memory
from tiercache._base.ranges import Ints, ints
from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.decoder import Decoder, decoded
from tiercache.errors import ConfigError, SampleError

_MOST_LENGTH = 1 << 28

Empty = Callable[[tuple[int, ...], np.dtype[Any]], tuple[Any, NDArray[Any]]]


def _numbers(value: Any) -> NDArray[Any]:
    """Return a value as an array of numbers. A missing value is empty, and a lone number has one element."""
    try:
        array = np.atleast_1d([] if value is None or value is ABSENT else value)
    except ValueError:
        raise MisfitError("cannot pad lists of several lengths within one sample: flatten them first") from None
    if array.dtype.kind not in "biufc":
        raise MisfitError(f"cannot pad a {type(value).__name__}: give Pad a decoder that makes numbers of it")
    return array


class Pad(Decoder):
    """Pads a field to the longest sample of its batch, and adds the true lengths as `<field>_length`.

    The loader pads when it collates, so `transform` and a direct call get each sample's unpadded array.

    Args:
        decoder: A decoder or any callable that gives an array or a list of numbers. None for a field that is one.
        value: What to pad with.
        length: Pad every batch to this, and cut what is longer.
        axis: A sample's axis whose length varies. By default the frames of `Audio`, and otherwise the first.
    """

    def __init__(
        self,
        decoder: Callable[[Any], Any] | None = None,
        *,
        value: float = 0,
        length: int | None = None,
        axis: int | None = None,
    ) -> None:
        if isinstance(decoder, type) or not (decoder is None or callable(decoder)):
            raise ConfigError(f"Pad cannot take {decoder!r}: pass a decoder, like Pad(Npy()), and options by name")
        if not isinstance(value, int | float | np.integer | np.floating):
            raise ConfigError(f"value cannot be {value!r}: Pad pads with a number")
        self.decoder, self._value = decoder, value
        self.length = None if length is None else whole_number(length, "length", 1, _MOST_LENGTH)
        usual_axis = decoder.ragged_axis if isinstance(decoder, Decoder) else 0
        self.axis = usual_axis if axis is None else whole_number(axis, "axis")

    def __repr__(self) -> str:
        return f"Pad({self.decoder!r}, value={self._value}, length={self.length}, axis={self.axis})"

    def paddings(self, name: str) -> dict[str, "Pad"]:
        return {name: self}

    def decode(self, data: Any, seed: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        return _numbers(data if self.decoder is None else decoded(self.decoder, data, seed))

    def padded(self, values: Sequence[Any], empty: Empty) -> tuple[Any, Ints]:
        """The values in one tensor from `empty`, and their lengths in it."""
        arrays = list(map(_numbers, values))
        # An empty list says nothing of its dtype or its other axes.
        telling = [array for array in arrays if array.size] or [max(arrays, key=np.ndim)]
        if not all(-array.ndim <= self.axis < array.ndim for array in telling):
            raise SampleError(f"its samples have no axis {self.axis}: give Pad another")
        if len({np.moveaxis(array, self.axis, 0).shape[1:] for array in telling}) > 1:
            shapes = ", ".join(map(str, sorted({array.shape for array in telling})[:4]))
            raise SampleError(
                f"its shapes ({shapes}) differ in more than axis {self.axis}: "
                "give Pad the axis that varies, and make the others agree, as Audio's mono=True does"
            )
        lengths = ints([array.shape[self.axis] if array.size else 0 for array in arrays])
        shape = list(telling[0].shape)
        shape[self.axis] = self.length or int(lengths.max())
        lengths = lengths.clip(max=shape[self.axis])
        dtype = np.result_type(*{array.dtype for array in telling})
        check_memory(len(arrays) * math.prod(shape) * dtype.itemsize, f"a batch of {len(arrays)} from {self!r}")
        tensor, batch = empty((len(arrays), *shape), dtype)
        batch[...] = self._filler(dtype)
        for row, array, length in zip(batch, arrays, lengths.tolist(), strict=True):
            if length:
                row.swapaxes(self.axis, 0)[:length] = array.swapaxes(self.axis, 0)[:length]
        return tensor, lengths

    def _filler(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        with np.errstate(invalid="ignore"):
            filler = np.array(self._value).astype(dtype)
        if dtype.kind in "biu" and filler.item() != self._value:
            raise SampleError(f"{dtype} cannot hold the value {self._value}: pad with another, or convert the field")
        return filler


def paddings(decode: Mapping[str, Callable[[Any], Any]]) -> dict[str, Pad]:
    """The fields and features that these decoders ask to have padded."""
    built_in = (decoder.paddings(name) for name, decoder in decode.items() if isinstance(decoder, Decoder))
    return {name: pad for found in built_in for name, pad in found.items()}
