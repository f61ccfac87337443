"""Arrow columns as one record a row, and any choice of such records as columns again. No loop is over rows.

A column is taken apart into flat streams: at each level of its type, a validity byte for each element,
and then the lengths or the values. A record has the row's share of every stream. First come the streams
whose share has one size in all rows, then a u32 size for each of the others, and then those.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._data.columns import Columns
from tiercache.errors import DatasetError

pa = require("pyarrow", "parquet")
pc = require("pyarrow.compute", "parquet")

VERSION = 1
_Bytes = NDArray[np.uint8]
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_LISTS = (pa.ListType, pa.MapType, pa.LargeListType, *_LIST_VIEWS)


def _stored(kind: Any) -> Any:
    """The type of the values themselves, whatever wraps or encodes them."""
    if isinstance(kind, pa.BaseExtensionType):
        return _stored(kind.storage_type)
    return _stored(kind.value_type) if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType) else kind


def signature(kind: Any) -> str:
    """Equal for types that differ only in encoding, as different writers' do. Their records are alike too."""
    kind = _stored(kind)
    if kind in _TEXTS or kind in _BINARIES:
        return "string" if kind in _TEXTS else "binary"
    if isinstance(kind, pa.MapType):
        return f"map<{signature(kind.key_type)}, {signature(kind.item_type)}>"
    if isinstance(kind, _LISTS):
        return f"list<{signature(kind.value_type)}>"
    if isinstance(kind, pa.FixedSizeListType):
        return f"list<{signature(kind.value_type)}>[{kind.list_size}]"
    if isinstance(kind, pa.StructType):
        return f"struct<{', '.join(f'{field.name}: {signature(field.type)}' for field in kind)}>"
    return str(kind)


def has_union(kind: Any) -> bool:
    kind = _stored(kind)
    return isinstance(kind, pa.UnionType) or any(has_union(kind.field(at).type) for at in range(kind.num_fields))


def _decoded(array: Any) -> Any:
    if isinstance(array.type, pa.BaseExtensionType):
        return _decoded(array.storage)
    if isinstance(array.type, pa.DictionaryType):
        values = _decoded(array.dictionary)
        return values.take(array.indices)
    if isinstance(array.type, pa.RunEndEncodedType):
        return _decoded(pc.run_end_decode(array))
    # 64-bit offsets, since a dictionary's values may add up to more than 2 GiB.
    if array.type in _TEXTS or array.type in _BINARIES:
        return array.cast(pa.large_string() if array.type in _TEXTS else pa.large_binary())
    return array


def _buffer(array: Any, number: int) -> _Bytes:
    return np.frombuffer(array.buffers()[number] or b"", np.uint8)


def _binary(data: NDArray[Any], starts: Ints) -> Any:
    return pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(data)])


def _flags(array: Any) -> _Bytes:
    flags: _Bytes = array.to_numpy(zero_copy_only=False).view(np.uint8)
    return flags


def _streams(array: Any, rows: int | Ints) -> Iterator[tuple[_Bytes, int | Ints]]:
    """Each stream's bytes, and how rows share them: so many each, or from these starts. `rows` is that for elements."""
    array = _decoded(array)
    kind, count, first = array.type, len(array), array.offset
    yield _flags(array.is_valid()), rows
    if isinstance(kind, pa.StructType):
        for at in range(kind.num_fields):
            yield from _streams(array.field(at), rows)
    elif isinstance(kind, pa.FixedSizeListType):
        yield from _streams(array.values.slice(first * kind.list_size, count * kind.list_size), rows * kind.list_size)
    elif isinstance(kind, _LISTS) or kind in _TEXTS or kind in _BINARIES:
        values, starts = _members(array)
        yield np.diff(starts).astype(np.uint32).view(np.uint8), rows * 4
        inner = starts[::rows] if isinstance(rows, int) else starts[rows]
        yield from _streams(values, inner) if isinstance(kind, _LISTS) else [(values, inner)]
    elif kind == pa.bool_():
        yield _flags(array.fill_null(False)), rows
    elif kind != pa.null():
        width = kind.bit_width // 8
        yield _buffer(array, 1)[first * width : (first + count) * width], rows * width


def _members(array: Any) -> tuple[Any, Ints]:
    """The elements of some lists or the bytes of some strings, and where each one's start."""
    if isinstance(array.type, _LIST_VIEWS):
        return array.flatten(), starts_of(array.value_lengths().fill_null(0).to_numpy())
    offsets = _buffer(array, 1)
    dtype = np.dtype(np.int32 if isinstance(array.type, pa.ListType | pa.MapType) else np.int64)
    starts = ints(np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize) if len(array) else [0])
    values = array.values if isinstance(array.type, _LISTS) else _buffer(array, 2)
    return values[int(starts[0]) : int(starts[-1])], starts - starts[0]


def records(arrays: Sequence[Any]) -> tuple[_Bytes, Ints]:
    """The records of columns of one length, end to end, and where each starts and the last ends."""
    count, streams = len(arrays[0]), [stream for array in arrays for stream in _streams(array, 1)]
    ragged = [(data, rows) for data, rows in streams if not isinstance(rows, int)]
    even = [data.reshape(count, rows) for data, rows in streams if isinstance(rows, int)]
    heads = np.hstack(even + [np.diff(starts).astype(np.uint32)[:, None].view(np.uint8) for _, starts in ragged])
    starts = np.arange(count + 1) * heads.shape[1]
    if not ragged:
        return heads.reshape(-1), starts
    pieces = [_binary(heads.reshape(-1), starts), *(_binary(data, np.ascontiguousarray(at)) for data, at in ragged)]
    return _members(pc.binary_join_element_wise(*pieces, pa.scalar(b"", pa.large_binary())))


def _bits(flags: _Bytes) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _rebuilt(kind: Any, streams: Iterator[_Bytes]) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_rebuilt(kind.storage_type, streams).cast(kind.storage_type))
    kind, valid = _stored(kind), next(streams)
    buffers, children = [None if valid.all() else _bits(valid)], None
    if kind == pa.null():
        return pa.nulls(len(valid))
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
    elif isinstance(kind, _LISTS):
        buffers.append(pa.py_buffer(starts_of(next(streams).view(np.uint32))))
        children = [_rebuilt(kind.value_type, streams)]
        kind = pa.large_list(children[0].type)
    elif kind in _TEXTS or kind in _BINARIES:
        buffers += [pa.py_buffer(starts_of(next(streams).view(np.uint32))), pa.py_buffer(next(streams))]
        kind = pa.large_string() if kind in _TEXTS else pa.large_binary()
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


def _number_type(kind: Any) -> np.dtype[Any] | None:
    if isinstance(kind, pa.BaseExtensionType):
        return None
    kind = _stored(kind)
    if kind == pa.bool_():
        return np.dtype(bool)
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}") if letter == "f" or pa.types.is_integer(kind) else None


class Parser:
    """Turns the records of one schema into columns: arrays of plain numbers, and lists of anything else."""

    def __init__(self, schema: Any) -> None:
        self._fields = [(field.name, field.type, _number_type(field.type)) for field in schema]
        shares = [rows for field in schema for _, rows in _streams(pa.nulls(0, _stored(field.type)), 1)]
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
            if valid.all():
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
