"""What pyarrow tells of one Parquet file: its columns, where its row groups lie, and the columns of one of them."""

import contextlib
import functools
import struct
from collections.abc import Collection
from typing import Any

from tiercache._base.extras import require
from tiercache._base.objects import ObjectInfo
from tiercache._base.units import KIB
from tiercache._formats.arrow.schema import Fields
from tiercache._formats.arrow.sizes import MAX_BLOCK_BYTES, check_block_size, decoded_bytes, longest_value
from tiercache._formats.arrow.tables import FAILURES, MAX_METADATA_BYTES, Decoded, Part
from tiercache._formats.arrow.types import pa, signature
from tiercache._formats.common import tabular
from tiercache._formats.common.tabular import DamageError, OtherFormatError, Span, UnsupportedError, Walk
from tiercache._formats.reading.sparse_file import SparseFile

pq = require("pyarrow.parquet", "parquet")

_MAGIC = b"PAR1"
_TAIL = struct.Struct("<I4s")
_LIGHT_FOOTER_BYTES = 32 * KIB
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
# Rows are measured so many at a time: many where their values stay in the dictionary, and few where they are built.
_DICTIONARY_ROWS, _BUILT_ROWS = 1 << 16, 256


def _opened(source: Any, metadata: Any = None, **options: Any) -> Any:
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True, **options)


def _of_footer(footer: bytes) -> Any:
    return _opened(pa.BufferReader(_MAGIC + footer + _TAIL.pack(len(footer), _MAGIC)))


def _leaves(file: Any, columns: Collection[str] | None) -> list[int]:
    """Return the numbers of the chosen leaf columns. A name such as "a.b" could also mean a field of a struct."""
    return [number for number, path in enumerate(file.reader.column_paths) if columns is None or path[0] in columns]


class _WouldReadError(Exception):
    """pyarrow has got as far as the data."""


def _stop_reading(offset: int, length: int) -> bytes:
    raise _WouldReadError


def _rehearse(metadata: Any, leaves: list[int], file_bytes: int) -> None:
    """Start to read each row group, and stop at its first byte.

    `RowGroupMetaData.column` aborts the process where a column's metadata is damaged or encrypted.
    A reader looks at the same metadata first, and raises.
    """
    file = pq.ParquetFile(
        SparseFile(file_bytes, [], _stop_reading), metadata=metadata, pre_buffer=False, buffer_size=64
    )
    for number in range(metadata.num_row_groups if leaves else 0):
        if metadata.row_group(number).num_rows:
            with contextlib.suppress(_WouldReadError):
                next(file.reader.iter_batches(1, [number], leaves, use_threads=False), None)


def _value_bytes(column: Any) -> int:
    """The least that a value takes once it is decoded, with its validity byte."""
    if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return 1 + int(column.length)
    return 1 + _VALUE_BYTES.get(column.converted_type, _VALUE_BYTES.get(column.physical_type, 4))


def _part(group: Any, value_bytes: dict[int, int], footer: Span) -> Part:
    """Describe where a row group's chosen columns lie. The keys of `value_bytes` are the chosen leaves."""
    spans, size_bytes, page_bytes = [], 0, 0
    for leaf, width in value_bytes.items():
        chunk = group.column(leaf)
        start = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:  # some writers leave a 0 there
            start = chunk.dictionary_page_offset
        if chunk.file_path:
            raise DamageError(f"its footer at byte {footer[0]} only describes other files, such as {chunk.file_path}")
        if not 0 < start <= start + chunk.total_compressed_size <= footer[0]:
            raise DamageError(
                f"its footer puts {chunk.path_in_schema} at byte {start}, but the data ends at {footer[0]}"
            )
        spans.append((start, chunk.total_compressed_size))
        is_ragged = chunk.physical_type == "BYTE_ARRAY"
        size_bytes += max(is_ragged * chunk.total_uncompressed_size, width * chunk.num_values)
        page_bytes += chunk.total_uncompressed_size
        check_block_size(max(size_bytes, page_bytes), f"the row group at byte {spans[0][0]}")
    # Decoding needs the footer. One that would outweigh each of its blocks is read apart from them.
    is_light = footer[1] <= max(_LIGHT_FOOTER_BYTES, sum(length for _, length in spans))
    return group.num_rows, size_bytes + 8 * group.num_rows, tabular.joined(spans) + [footer] * is_light


def _footer(info: ObjectInfo) -> Walk[tuple[Span, bytes]]:
    end = info.size - _TAIL.size
    if end < len(_MAGIC):
        raise DamageError(f"it ends at byte {info.size}, too soon for a Parquet file")
    length, magic = _TAIL.unpack((yield [(end, _TAIL.size)])[0])
    if magic == b"PARE":
        raise UnsupportedError(f"its footer, before byte {end}, is encrypted. To read it, write a decrypted copy")
    if magic != _MAGIC:
        if (head := (yield [(0, len(_MAGIC))])[0]) != _MAGIC:
            raise OtherFormatError(f"it has {head!r} at byte 0, where a Parquet file has {_MAGIC!r}")
        raise DamageError(f"it is cut short: it has {magic!r} at byte {end + 4}, not {_MAGIC!r}")
    if length > min(end - len(_MAGIC), MAX_METADATA_BYTES):
        raise DamageError(f"the length of its footer, at byte {end}, cannot be {length:,}")
    span = end - length, length
    return span, (yield [span])[0]


def survey(columns: list[str] | None, info: ObjectInfo) -> Walk[tuple[Fields, list[Part], Span]]:
    """A file's fields, its row groups that have rows, and the span of its footer."""
    span, footer = yield from _footer(info)
    try:
        file = _of_footer(footer)
        metadata, leaves = file.metadata, _leaves(file, columns)
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        counts = [group.num_rows for group in groups]
        if sum(counts) != metadata.num_rows or min(counts, default=0) < 0:
            raise ValueError(f"it counts {metadata.num_rows} rows, but {sum(counts)} in the row groups")
        if any(group.num_columns != metadata.num_columns for group in groups):
            raise ValueError("a row group's columns are not those of the schema")
        _rehearse(metadata, leaves, info.size)
        fields = [(field.name, field.type) for field in file.schema_arrow]
        value_bytes = {leaf: _value_bytes(metadata.schema.column(leaf)) for leaf in leaves}
        return fields, [_part(group, value_bytes, span) for group in groups if group.num_rows], span
    except FAILURES as error:
        raise DamageError(f"its footer at byte {span[0]} is damaged or unsupported ({str(error).strip()})") from None


def extremes(columns: list[str], info: ObjectInfo) -> Walk[dict[str, Any]]:
    """The least and greatest values that a surveyed file's statistics state for these columns, if they are integers."""
    file, found = _of_footer((yield from _footer(info))[1]), {}
    groups = [group for group in map(file.metadata.row_group, range(file.num_row_groups)) if group.num_rows]
    for leaf in _leaves(file, columns):
        name = file.reader.column_paths[leaf][0]
        if pa.types.is_integer(kind := file.schema_arrow.field(name).type):
            stated = [it for group in groups if (it := group.column(leaf).statistics) is not None and it.has_min_max]
            found[name] = pa.array([value for it in stated for value in (it.min, it.max)], kind)
    return found


@functools.lru_cache(16)
def _metadata(footer: bytes) -> tuple[Any, list[int]]:
    """A footer parsed, and which of its row groups are blocks."""
    metadata = _of_footer(footer).metadata
    return metadata, [number for number in range(metadata.num_row_groups) if metadata.row_group(number).num_rows]


class RowGroup:
    """A file's row group, by its `number` among those that have rows. `parts` are its spans' offsets and bytes."""

    def __init__(self, footer: bytes, number: int, file_bytes: int, parts: list[tuple[int, bytes]]) -> None:
        self._metadata, groups = _metadata(footer)
        self._group, self._file_bytes, self._parts = groups[number], file_bytes, parts

    def _file(self, **options: Any) -> Any:
        # pyarrow reads a little past each column of a file from an old parquet-mr, and ignores what it finds.
        source = SparseFile(self._file_bytes, self._parts, lambda _, length: bytes(length))
        return _opened(source, self._metadata, **options)

    def _columns(self, file: Any, names: Collection[str]) -> dict[str, Any]:
        if not (leaves := _leaves(file, names)):
            return {}
        table = file.reader.read_row_group(self._group, leaves, use_threads=False)
        return dict(zip(table.column_names, table.columns, strict=True))

    def read(self, schema: Any) -> Decoded:
        """The columns of `schema` that the file has.

        Spark's INT96 timestamps have both nanoseconds and any year, and Arrow's only one of the two. So where the
        schema asks for nanoseconds, such a column is read in both ways.
        """
        file = self._file(coerce_int96_timestamp_unit="us")
        leaves, paths = _leaves(file, schema.names), file.reader.column_paths
        physical = {leaf: self._metadata.schema.column(leaf).physical_type for leaf in leaves}
        self._check_size([leaf for leaf in leaves if physical[leaf] == "BYTE_ARRAY"])
        columns = self._columns(file, schema.names)
        int96 = {paths[leaf][0] for leaf in leaves if physical[leaf] == "INT96"}
        fine = [name for name in int96 if "timestamp[ns" in signature(schema.field(name).type)]
        return Decoded(columns | (self._columns(self._file(), fine) if fine else {}), {it: columns[it] for it in fine})

    def _check_size(self, leaves: list[int]) -> None:
        """Refuse strings that repeat to more than the limit, which no footer tells, before they are built."""
        chunks = {leaf: self._metadata.row_group(self._group).column(leaf) for leaf in leaves}
        # Each step is slower than the one before, and gives a closer bound on the bytes of a leaf.
        bounds = {
            leaf: chunk.total_uncompressed_size * chunk.num_values
            for leaf, chunk in chunks.items()
            if chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
        }
        if sum(bounds.values()) <= MAX_BLOCK_BYTES:
            return
        in_dictionary = [leaf for leaf in bounds if "DELTA_BYTE_ARRAY" not in chunks[leaf].encodings]
        reader = self._file(read_dictionary=in_dictionary, buffer_size=64 * KIB).reader
        for leaf in in_dictionary:
            first = next(reader.iter_batches(1, [self._group], [leaf], use_threads=False))
            if (longest := longest_value(first.column(0))) is not None:
                bounds[leaf] = longest * chunks[leaf].num_values + chunks[leaf].total_uncompressed_size
        size_bytes = 0
        while size_bytes + sum(bounds.values()) > MAX_BLOCK_BYTES:
            del bounds[leaf := max(bounds, key=bounds.__getitem__)]
            rows = _DICTIONARY_ROWS if leaf in in_dictionary else _BUILT_ROWS
            for batch in reader.iter_batches(rows, [self._group], [leaf], use_threads=False):
                size_bytes += decoded_bytes(batch.column(0))
                check_block_size(size_bytes, "it")
