"""Parquet files, with Hive partitions as columns. A block is the chosen columns of one row group."""

import contextlib
import functools
import logging
import re
import struct
from typing import Any
from urllib.parse import unquote

import numpy as np

from tiercache._base.extras import require
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.units import KIB
from tiercache._base.urls import split_url
from tiercache._data.finding import Found, without_query
from tiercache._data.formats import registry, tabular
from tiercache._data.formats.arrow_rows import pa
from tiercache._data.formats.arrow_tables import (
    FAILURES,
    MAX_METADATA_BYTES,
    ArrowTables,
    Fields,
    Gathered,
    Part,
    check_block_size,
)
from tiercache._data.formats.base import Indexing, fetched
from tiercache._data.formats.sparse_file import SparseFile
from tiercache._data.formats.tabular import DamageError, Span, Walk
from tiercache._data.manifest import Index
from tiercache.errors import DatasetError

pq = require("pyarrow.parquet", "parquet")
log = logging.getLogger("tiercache")

_MAGIC = b"PAR1"
_TAIL = struct.Struct("<I4s")
_LIGHT_FOOTER_BYTES = 32 * KIB
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def _data_files(found: Found) -> ObjectTable:
    files = registry.objects_of(found, "parquet")
    if not len(files):
        raise DatasetError(f"{found.description} has no .parquet files: check the prefix and the format")
    if found.objects.under(found.root + "_delta_log/"):
        log.warning(
            "tiercache: %s is a Delta table, and its folder may hold files that were deleted from it. "
            "Pass DeltaTable(url).file_uris() to read only the present ones",
            found.description,
        )
    return files


def _partitions(url: str, root: str) -> dict[str, str | None]:
    """The `name=value` folders below `root`, or if that is empty, in all of the key."""
    url = without_query(url)
    folders = (url[len(root) :] if root else split_url(url)[1]).split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if folder.find("=") > 0)
    return {name: None if value == _NULL_PARTITION else value for name, value in pairs}


def _partition_types(files: ObjectTable, root: str) -> dict[str, Any]:
    """As pyarrow infers them: int32 where every value is one, and otherwise text."""
    types: dict[str, Any] = {}
    for url in files.urls:
        for name, value in _partitions(url, root).items():
            is_number = value is None or (_WHOLE_NUMBER.fullmatch(value) and -(2**31) <= int(value) < 2**31)
            types[name] = types.get(name, pa.int32()) if is_number else pa.string()
    return types


def _opened(source: Any, metadata: Any = None) -> Any:
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)


def _of_footer(footer: bytes) -> Any:
    return _opened(pa.BufferReader(_MAGIC + footer + _TAIL.pack(len(footer), _MAGIC)))


@functools.lru_cache(16)
def _metadata(footer: bytes) -> tuple[Any, list[int]]:
    """A footer parsed, and which of its row groups are blocks."""
    metadata = _of_footer(footer).metadata
    return metadata, [number for number in range(metadata.num_row_groups) if metadata.row_group(number).num_rows]


def _leaves(file: Any, columns: list[str] | None) -> list[int]:
    """By number, since the name "a.b" could also mean a field of the struct "a"."""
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


def _part(group: Any, leaves: list[int], footer: Span) -> Part:
    spans, size_bytes = [], 0
    for chunk in map(group.column, leaves):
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
        size_bytes += max(chunk.total_uncompressed_size, 5 * chunk.num_values)
        check_block_size(size_bytes, f"the row group at byte {spans[0][0]}")
    # Decoding needs the footer. One that would outweigh each of its blocks is read apart from them.
    is_light = footer[1] <= max(_LIGHT_FOOTER_BYTES, sum(length for _, length in spans))
    return group.num_rows, size_bytes + 8 * group.num_rows, tabular.joined(spans) + [footer] * is_light


def _read_footer(columns: list[str] | None, info: ObjectInfo) -> Walk[tuple[Fields, list[Part], Span]]:
    end = info.size - _TAIL.size
    if end < len(_MAGIC):
        raise DamageError(f"it ends at byte {info.size}, too soon for a Parquet file")
    length, magic = _TAIL.unpack((yield [(end, _TAIL.size)])[0])
    if magic != _MAGIC:
        cause = "is encrypted" if magic == b"PARE" else "is cut short or is not Parquet"
        raise DamageError(f"it {cause}: it has {magic!r} at byte {end + 4}, not {_MAGIC!r}")
    if length > min(end - len(_MAGIC), MAX_METADATA_BYTES):
        raise DamageError(f"the length of its footer, at byte {end}, cannot be {length:,}")
    span = end - length, length
    (footer,) = yield [span]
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
        return fields, [_part(group, leaves, span) for group in groups if group.num_rows], span
    except FAILURES as error:
        raise DamageError(f"its footer at byte {span[0]} is damaged or unsupported ({str(error).strip()})") from None


class Parquet(ArrowTables):
    name = "parquet"

    @classmethod
    def index(cls, job: Indexing) -> Index:
        files, columns = _data_files(job.found), job.options.get("columns")
        # A table's list of files keeps its partitions even where they all lie in one.
        root = "" if job.found.named else job.found.root
        types, gathered = _partition_types(files, root), Gathered(files, columns)
        footers = []
        for row, (fields, parts, footer) in tabular.walked(job, files, functools.partial(_read_footer, columns)):
            stored = {name for name, _ in fields}
            fields += [(name, types[name]) for name in _partitions(files.urls[row], root) if name not in stored]
            gathered.add(row, fields, parts)
            footers += [footer] if parts else []
        return gathered.index({"footers": ints(footers)}, {"partitions_below": root})

    def _footers(self, rows: Ints) -> Ranges:
        return Ranges.of(rows, *self.manifest.arrays["footers"][rows].T)

    def stored_ranges(self) -> Ranges:
        return Ranges.join(super().stored_ranges(), self._footers(np.arange(len(self.manifest.objects)))).coalesced()

    def _footer(self, row: int, parts: list[tuple[int, bytes]]) -> bytes:
        span = self._footers(ints([row]))
        if parts and parts[-1][0] == span.offsets[0]:
            return parts[-1][1]
        return fetched(self._connector, self.manifest.table, span)[0]

    def recipe(self) -> object:
        return [super().recipe(), self.manifest.meta["partitions_below"]]

    def _table(self, block: int, parts: list[tuple[int, bytes]]) -> Any:
        row = int(self.blocks.rows[block])
        info, (metadata, groups) = self.manifest.objects[row], _metadata(self._footer(row, parts))
        group = groups[self.blocks.numbers[block]]
        # pyarrow reads a little past each column of a file from an old parquet-mr, and ignores what it finds.
        file = _opened(SparseFile(info.size, parts, lambda _, length: bytes(length)), metadata)
        table = file.reader.read_row_group(group, _leaves(file, self._schema.names), use_threads=False)
        count = table.num_rows if table.num_columns else metadata.row_group(group).num_rows
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, value in _partitions(info.url, self.manifest.meta["partitions_below"]).items():
            if name in self._schema.names and name not in columns:
                columns[name] = pa.repeat(pa.scalar(value, pa.string()).cast(self._schema.field(name).type), count)
        return pa.table(columns)

    def _offset(self, parts: list[tuple[int, bytes]]) -> int:
        return parts[0][0] if parts else 0
