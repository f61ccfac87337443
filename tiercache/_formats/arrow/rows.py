"""Arrow columns as one record a row, and any choice of such records as columns again. No loop is over rows.

A column is taken apart into flat streams: at each level of its type, a validity byte for each element,
and then the lengths or the values. A record has the row's share of every stream. First come the streams
whose share has one size in all rows, then a u32 size for each of the others, and then those.

The streams follow the dataset's type for the column, which may be wider than the type that one file gave it.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import Columns, as_objects
from tiercache._base.extras import require
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._formats.arrow.types import BINARIES, LIST_VIEWS, LISTS, TEXTS, container, number_type, pa, stored
from tiercache.errors import DatasetError

pc = require("pyarrow.compute", "parquet")

VERSION = 2
_Bytes = NDArray[np.uint8]
Stream = tuple[NDArray[Any], int | Ints]
"""Some data, and either the number of bytes that each row has of it, or where each row's bytes start."""

# Nanoseconds reach only from 1677 to 2262. A timestamp that is farther away is kept in microseconds.
_MOMENT = np.dtype([("is_far", "?"), ("count", "<i8")])
_MAX_NEAR_MICROSECONDS = (1 << 63) // 1000 - 1


def _is_nanoseconds(kind: Any) -> bool:
    return isinstance(kind, pa.TimestampType) and kind.unit == "ns"


def _decoded(array: Any) -> Any:
    if isinstance(array.type, pa.BaseExtensionType):
        return _decoded(array.storage)
    if isinstance(array.type, pa.DictionaryType):
        values = _decoded(array.dictionary)
        return values.take(array.indices)
    if isinstance(array.type, pa.RunEndEncodedType):
        return _decoded(pc.run_end_decode(array))
    # 64-bit offsets, since a dictionary's values may add up to more than 2 GiB.
    if array.type in TEXTS or array.type in BINARIES:
        return array.cast(pa.large_string() if array.type in TEXTS else pa.large_binary())
    return array


def _buffer(array: Any, number: int) -> _Bytes:
    return np.frombuffer(array.buffers()[number] or b"", np.uint8)


def _binary(data: NDArray[Any], starts: Ints) -> Any:
    return pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(data)])


def _flags(array: Any) -> _Bytes:
    flags: _Bytes = array.to_numpy(zero_copy_only=False).view(np.uint8)
    return flags


def _converted(array: Any, kind: Any) -> Any:
    """The array with values of a stored type. Containers are converted level by level, so they stay as they are."""
    array = _decoded(array)
    if array.type == pa.null():
        array = _decoded(pa.nulls(len(array), kind))
    if container(kind) and container(kind) == container(array.type):
        return array
    if kind in TEXTS or kind in BINARIES:
        kind = pa.large_string() if kind in TEXTS else pa.large_binary()
    elif _is_nanoseconds(kind) and not _is_nanoseconds(array.type):
        kind = pa.timestamp("us", kind.tz)
    return array if array.type == kind else _decoded(array.cast(kind))


def _fields(array: Any, kind: Any) -> list[Any]:
    """The fields of some structs in the order of `kind`, with nulls for those that they lack."""
    names = [field.name for field in array.type]
    if names == [field.name for field in kind]:
        return [array.field(at) for at in range(len(names))]
    return [array.field(field.name) if field.name in names else pa.nulls(len(array)) for field in kind]


def _moments(array: Any) -> NDArray[Any]:
    counts, moments = array.view(pa.int64()).fill_null(0).to_numpy(), np.zeros(len(array), _MOMENT)
    if array.type.unit == "ns":
        moments["count"] = counts
    else:
        moments["is_far"] = is_far = np.abs(counts) > _MAX_NEAR_MICROSECONDS
        moments["count"] = counts * np.where(is_far, 1, 1000)
    return moments


def _streams(array: Any, kind: Any, rows: int | Ints, clears: bool = False) -> Iterator[Stream]:
    """The streams of an array as a `kind`. `rows` is how rows share the array's elements."""
    kind = stored(kind)
    array = _converted(array, kind)
    if clears and array.null_count:
        with contextlib.suppress(pa.ArrowNotImplementedError):  # for containers of views, whose own nulls are cleared
            array = array.take(pa.array(np.arange(len(array)), mask=_flags(array.is_null()).view(bool)))
    count, first = len(array), array.offset
    yield _flags(array.is_valid()), rows
    if isinstance(kind, pa.StructType):
        for field, values in zip(kind, _fields(array, kind), strict=True):
            yield from _streams(values, field.type, rows, clears)
    elif isinstance(kind, pa.FixedSizeListType):
        yield from _streams(_members(array)[0], kind.value_type, rows * kind.list_size, clears)
    elif isinstance(kind, LISTS) or kind in TEXTS or kind in BINARIES:
        values, starts = _members(array)
        yield np.diff(starts).astype(np.uint32).view(np.uint8), rows * 4
        inner = starts[::rows] if isinstance(rows, int) else starts[rows]
        if isinstance(kind, pa.MapType):  # writers give the key and the value names of their own
            yield np.ones(len(values), np.uint8), inner
            yield from _streams(values.field(0), kind.key_type, inner, clears)
            yield from _streams(values.field(1), kind.item_type, inner, clears)
        else:
            yield from (
                _streams(values, kind.value_type, inner, clears) if isinstance(kind, LISTS) else [(values, inner)]
            )
    elif kind == pa.bool_():
        yield _flags(array.fill_null(False)), rows
    elif _is_nanoseconds(kind):
        yield _moments(array), rows * _MOMENT.itemsize
    elif kind != pa.null():
        width = kind.bit_width // 8
        yield _buffer(array, 1)[first * width : (first + count) * width], rows * width


def streams_of(column: Any, kind: Any, in_microseconds: Any = None, clears: bool = False) -> list[Stream]:
    """Take a column apart as a `kind`. pyarrow raises where a value would change.

    `in_microseconds` is the same column read in that unit, if it has timestamps that may have wrapped in nanoseconds.
    With `clears`, whatever lies under nulls is left out, since it may differ between two copies of one table.
    """
    streams = list(_streams(column, kind, 1, clears))
    if in_microseconds is not None:
        for (data, _), (coarse, _) in zip(streams, _streams(in_microseconds, kind, 1), strict=True):
            if data.dtype == _MOMENT:
                np.copyto(data, coarse, where=coarse["is_far"])
    return [(data.view(np.uint8), rows) for data, rows in streams]


def _members(array: Any) -> tuple[Any, Ints]:
    """The elements of some lists or the bytes of some strings, and where each one's start."""
    if isinstance(array.type, LIST_VIEWS):
        return array.flatten(), starts_of(array.value_lengths().fill_null(0).to_numpy())
    if isinstance(array.type, pa.FixedSizeListType):
        size = array.type.list_size
        return array.values.slice(array.offset * size, len(array) * size), np.arange(len(array) + 1) * size
    offsets = _buffer(array, 1)
    dtype = np.dtype(np.int32 if isinstance(array.type, pa.ListType | pa.MapType) else np.int64)
    starts = ints(np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize) if len(array) else [0])
    values = array.values if isinstance(array.type, LISTS) else _buffer(array, 2)
    return values[int(starts[0]) : int(starts[-1])], starts - starts[0]


def records_of(streams: Sequence[Stream], count: int) -> tuple[_Bytes, Ints]:
    """The records of `count` rows, end to end, and where each starts and the last ends."""
    ragged = [(data, rows) for data, rows in streams if not isinstance(rows, int)]
    even = [data.reshape(count, rows) for data, rows in streams if isinstance(rows, int)]
    heads = np.hstack(even + [np.diff(starts).astype(np.uint32)[:, None].view(np.uint8) for _, starts in ragged])
    starts = np.arange(count + 1) * heads.shape[1]
    if not ragged:
        return heads.reshape(-1), starts
    pieces = [_binary(heads.reshape(-1), starts), *(_binary(data, np.ascontiguousarray(at)) for data, at in ragged)]
    return _members(pc.binary_join_element_wise(*pieces, pa.scalar(b"", pa.large_binary())))


def _timestamps(kind: Any, moments: NDArray[Any], valid: _Bytes) -> Any:
    counts, is_far = pa.array(moments["count"].copy(), mask=valid == 0), moments["is_far"]
    if not is_far.any():
        return counts.view(kind)
    choices = [counts.view(kind), counts.view(pa.timestamp("us", kind.tz))]
    return pa.UnionArray.from_sparse(pa.array(is_far.astype(np.int8)), choices)


def _bits(flags: _Bytes) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _rebuilt(kind: Any, streams: Iterator[_Bytes]) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_rebuilt(kind.storage_type, streams).cast(kind.storage_type))
    kind, valid = stored(kind), next(streams)
    buffers, children = [None if valid.all() else _bits(valid)], None
    if kind == pa.null():
        return pa.nulls(len(valid))
    if _is_nanoseconds(kind):
        return _timestamps(kind, next(streams).view(_MOMENT), valid)
    if isinstance(kind, pa.StructType):
        children = [_rebuilt(field.type, streams) for field in kind]
        kind = pa.struct([field.with_type(child.type) for field, child in zip(kind, children, strict=True)])
    elif isinstance(kind, pa.FixedSizeListType):
        children = [_rebuilt(kind.value_type, streams)]
        kind = pa.list_(children[0].type, kind.list_size)
    elif isinstance(kind, pa.MapType):
        buffers.append(pa.py_buffer(starts_of(next(streams).view(np.uint32)).astype(np.int32)))
        children = [_rebuilt(kind.field(0).type, streams)]
        kind = pa.map_(*children[0].type)
    elif isinstance(kind, LISTS):
        buffers.append(pa.py_buffer(starts_of(next(streams).view(np.uint32))))
        children = [_rebuilt(kind.value_type, streams)]
        kind = pa.large_list(children[0].type)
    elif kind in TEXTS or kind in BINARIES:
        buffers += [pa.py_buffer(starts_of(next(streams).view(np.uint32))), pa.py_buffer(next(streams))]
        kind = pa.large_string() if kind in TEXTS else pa.large_binary()
    else:
        buffers.append(_bits(next(streams)) if kind == pa.bool_() else pa.py_buffer(next(streams)))
    return pa.Array.from_buffers(kind, len(valid), buffers, children=children)


class _Gapped(list[Any]):
    """Numbers with nulls among them. A slice that has none is an array.

    Batches are read several at a time, and one's dtype must not depend on which others came with it.
    """

    dtype: np.dtype[Any]

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return np.array(part, self.dtype) if isinstance(key, slice) and None not in part else part


class RowParser:
    """Turns the records of one schema into columns: arrays of plain numbers, and lists of anything else.

    The numbers of the `partial` columns, which some files lack, are a list in every batch.
    """

    def __init__(self, schema: Any, partial: Collection[str]) -> None:
        self._fields, self._partial = [(field.name, field.type, number_type(field.type)) for field in schema], partial
        shares = [rows for field in schema for _, rows in _streams(pa.nulls(0), field.type, 1)]
        self._widths = [rows if isinstance(rows, int) else None for rows in shares]
        self._even_bytes, self._ragged = sum(filter(None, self._widths)), self._widths.count(None)
        self.record_bytes = None if self._ragged else self._even_bytes
        """The size of every record, where they have one."""

    def columns(self, data: _Bytes, starts: Ints) -> Columns:
        streams, columns = self._split(data, starts), Columns()
        for name, kind, dtype in self._fields:
            if dtype is None:
                array = _rebuilt(kind, streams)
                try:
                    columns[name] = array.to_pylist()
                except (ValueError, OverflowError, pa.ArrowException) as error:
                    raise DatasetError(
                        f"a value of the column {name!r} ({kind}) has no form in Python: {error}. "
                        "Leave the column out with columns="
                    ) from None
                continue
            valid, numbers = next(streams), next(streams).view(dtype)
            if name in self._partial:
                columns[name] = as_objects(np.ma.array(numbers, mask=valid == 0).tolist())
            elif valid.all():
                columns[name] = numbers
            else:
                columns[name] = gapped = _Gapped(np.ma.array(numbers, mask=valid == 0).tolist())
                gapped.dtype = dtype
        return columns

    def _split(self, data: _Bytes, starts: Ints) -> Iterator[_Bytes]:
        count, pieces = len(starts) - 1, 1 + self._ragged
        if self._ragged:
            head_bytes = self._even_bytes + 4 * self._ragged
            heads = np.lib.stride_tricks.sliding_window_view(data, head_bytes)[starts[:-1]]
            sizes = heads[:, self._even_bytes :].copy().view(np.uint32)
            whole = _binary(data, starts_of(np.column_stack([np.full(count, head_bytes), sizes]).reshape(-1)))
        else:
            heads = data.reshape(count, self._even_bytes)
        at = piece = 0
        for width in self._widths:
            if width is None:
                piece += 1
                yield _members(whole.take(np.arange(piece, count * pieces, pieces)))[0]
            else:
                yield heads[:, at : at + width].flatten()
                at += width
