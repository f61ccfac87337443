"""How large a block of Arrow or Parquet data is once decoded, found without decoding it.

A dictionary, a run or a view stores a value once and repeats it, so a small file can stand for any amount of data.
"""

from typing import Any

import numpy as np

from tiercache._base.extras import require
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.units import GIB, format_size
from tiercache._formats.arrow.types import BINARIES, LIST_VIEWS, TEXTS, container, pa
from tiercache._formats.common.tabular import UnsupportedError

pc = require("pyarrow.compute", "parquet")

MAX_BLOCK_BYTES = 8 * GIB
_VIEWS = (pa.string_view(), pa.binary_view())


def check_block_size(size_bytes: int, what: str) -> None:
    if not 0 <= size_bytes <= MAX_BLOCK_BYTES:
        raise UnsupportedError(
            f"{what} takes at least {size_bytes:,} bytes decoded, and the limit is {format_size(MAX_BLOCK_BYTES)}. "
            "To read it, write the file again with smaller row groups or batches"
        )


def decoded_bytes(array: Any) -> int:
    if not _repeats_values(array.type):
        return int(array.nbytes)
    sizes = _sizes(array)
    return sizes * len(array) if isinstance(sizes, int) else int(sizes.sum())


def longest_value(array: Any) -> int | None:
    """The bytes of the longest entry in the dictionary of an array with one leaf, or None if it has no entries."""
    if isinstance(array.type, pa.DictionaryType):
        return int(np.max(_sizes(array.dictionary))) if len(array.dictionary) else None
    if kind := container(array.type):
        return longest_value(array.field(0) if kind == "struct" else array.values)
    return None


def _repeats_values(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _repeats_values(kind.storage_type)
    if kind in _VIEWS or isinstance(kind, (pa.DictionaryType, pa.RunEndEncodedType, *LIST_VIEWS)):
        return True
    return any(_repeats_values(kind.field(at).type) for at in range(kind.num_fields))


def _each(array: Any) -> Ints:
    return np.broadcast_to(ints(_sizes(array)), len(array))


def _sizes(array: Any) -> int | Ints:
    """The bytes of each element, or the one size that all of them have."""
    kind, count, first = array.type, len(array), array.offset
    if not count or kind == pa.null():
        return 1
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return ints(pa.array(_each(array.dictionary).copy()).take(array.indices).fill_null(0).to_numpy())
    if isinstance(kind, pa.RunEndEncodedType):
        runs = array.run_ends.to_numpy().searchsorted(np.arange(first, first + count), "right")
        return ints(_each(array.values)[runs])
    if kind in _VIEWS:  # each view has 16 bytes, and starts with its length
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * count, 16 * first)[::4]
        return ints(lengths * array.is_valid().to_numpy(zero_copy_only=False))
    if kind in TEXTS or kind in BINARIES:
        return ints(pc.binary_length(array).fill_null(0).to_numpy())
    if isinstance(kind, pa.StructType):
        return sum(_sizes(array.field(at)) for at in range(kind.num_fields))
    if container(kind):
        return _list_sizes(array)
    return max(1, int(kind.bit_width) // 8)


def _list_sizes(array: Any) -> Ints:
    if isinstance(array.type, pa.FixedSizeListType):
        starts = (array.offset + np.arange(len(array))) * array.type.list_size
        ends = starts + array.type.list_size
    else:
        offsets = ints(array.offsets.to_numpy())
        starts = offsets[: len(array)]
        ends = starts + array.sizes.to_numpy() if isinstance(array.type, LIST_VIEWS) else offsets[1:]
    if isinstance(sizes := _sizes(array.values), int):
        return ints((ends - starts) * sizes)
    before = starts_of(sizes)
    return ints(before[ends] - before[starts])
