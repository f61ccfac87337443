"""Parquet files, with Hive partitions as columns. A block is the chosen columns of one row group.

In a Delta table, the log says which files there are, and gives their schema and their partition values.
"""

import functools
import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.urls import split_url, without_query
from tiercache._client.finding import FoundObjects
from tiercache._formats import registry
from tiercache._formats.arrow.schema import Fields, signatures
from tiercache._formats.arrow.tables import ArrowTables, Decoded, Gathered, lossy
from tiercache._formats.arrow.types import pa, signature
from tiercache._formats.base import Indexing, fetched
from tiercache._formats.common import tabular
from tiercache._formats.manifest import Index
from tiercache._formats.parquet import delta, lakehouse, row_groups
from tiercache.errors import DatasetError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def _data_files(found: FoundObjects, tables: list[delta.Snapshot]) -> ObjectTable:
    """Return the Parquet files to read. In a Delta table's folder those are the live ones, and any that were named."""
    files = registry.objects_of(found, "parquet")
    if tables:
        folders, live = tuple(table.folder for table in tables), {url for table in tables for url in table.files}
        wanted = live | {url for url in files.urls if url in found.named or not url.startswith(folders)}
        files = found.objects.take(ints([row for row, url in enumerate(found.objects.urls) if url in wanted]))
        if not len(files):
            raise DatasetError(f"{found.description} has no rows in the present version of its Delta table")
    if not len(files):
        raise DatasetError(f"{found.description} has no .parquet files: check the prefix and the format")
    return files


def _partitions(url: str, root: str) -> dict[str, str | None]:
    """The `name=value` folders below `root`, or if that is empty, in all of the key."""
    url = without_query(url)
    folders = (url[len(root) :] if root else split_url(url)[1]).split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if folder.find("=") > 0)
    return {name: None if value == _NULL_PARTITION else value for name, value in pairs}


def _partition_types(files: ObjectTable, root: str) -> dict[str, Any]:
    """Infer the types of partition columns as pyarrow does: int32 if every value is one, and otherwise text."""
    types: dict[str, Any] = {}
    for url in files.urls:
        for name, value in _partitions(url, root).items():
            is_number = value is None or (_WHOLE_NUMBER.fullmatch(value) and -(2**31) <= int(value) < 2**31)
            types[name] = types.get(name, pa.int32()) if is_number else pa.string()
    return types


def _table_fields(table: delta.Snapshot, root: str, columns: list[str] | None) -> Fields:
    """Return a Delta table's fields, without a partition column that the prefix fixes, unless columns were chosen."""
    fixed = () if columns else _partitions(root, table.folder)
    return [(name, kind) for name, kind in table.fields if name not in fixed]


def _check_integers(job: Indexing, files: ObjectTable, gathered: Gathered) -> None:
    """Refuse now, where statistics show that reading would fail later: a 64-bit integer that its column cannot hold."""
    types, drifted = gathered.schema.types(), gathered.schema.drifted()
    risky = [name for name, own in drifted.items() if {"int64", "uint64"} & own.keys() - {signature(types[name])}]
    if risky:
        files = files.take(ints(gathered.rows))
        for row, found in tabular.walked(job, "parquet", files, functools.partial(row_groups.extremes, risky)):
            for name, values in found.items():
                try:
                    values.cast(types[name])
                except pa.ArrowInvalid as error:
                    raise lossy(name, types[name], files.urls[row], error, drifted[name]) from None


def _with_delta_partitions(
    index: Index,
    gathered: Gathered,
    table_of: dict[str, delta.Snapshot],
    first: dict[str, Any],
    columns: list[str] | None,
) -> Index:
    """Add each file's partition values to the index. `first` has the first file's fields, read as plain Parquet."""
    names = {name for table in table_of.values() for name in table.partition_columns}
    kind = pa.struct([(name, kind) for name, kind in gathered.schema.types().items() if name in names])
    values = pa.array([table_of[url].files[url] if url in table_of else None for url in index.objects.urls], kind)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), pa.schema([("values", kind)])) as output:
        output.write_table(pa.table({"values": values}))
    # The fingerprint is that of the same files without their log, which saved loader states may hold.
    identity = list(signatures({name: first.get(name, pa.null()) for name in columns or first}).items())
    arrays = index.arrays | {"delta_partitions": np.frombuffer(sink.getvalue(), np.uint8)}
    return replace(index, arrays=arrays, identity=identity)


class Parquet(ArrowTables):
    name = "parquet"

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        return lakehouse.delta_logs(job)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        tables, columns = delta.snapshots(job), job.options.get("columns")
        files, table_of = _data_files(job.found, tables), {url: table for table in tables for url in table.files}
        # A table's list of files keeps its partitions even where they all lie in one.
        root = "" if job.found.named else job.found.root
        types, gathered = _partition_types(files, root), Gathered(files, columns)
        footers, first_fields = [], dict[str, Any]()
        walk = functools.partial(row_groups.survey, columns)
        for row, (fields, parts, footer) in tabular.walked(job, cls.name, files, walk):
            if not parts:
                continue
            url, stored = files.urls[row], {name for name, _ in fields}
            fields += [(name, types[name]) for name in _partitions(url, root) if name not in stored]
            if table := table_of.get(url):
                absent = frozenset(dict(table.fields).keys() - stored - {*table.partition_columns})
                gathered.add(row, _table_fields(table, root, columns), parts, absent)
            else:
                gathered.add(row, fields, parts)
            first_fields = first_fields or dict(fields)
            footers.append(footer)
        _check_integers(job, files, gathered)
        index = gathered.index({"footers": ints(footers)}, {"partitions_below": root})
        return _with_delta_partitions(index, gathered, table_of, first_fields, columns) if tables else index

    @functools.cached_property
    def _delta_partitions(self) -> Any:
        """For each file, a struct of its partition values, or a null if it is in no Delta table."""
        return pa.ipc.open_stream(pa.py_buffer(self.manifest.arrays["delta_partitions"])).read_all().column(0)

    def _footers(self, rows: Ints) -> Ranges:
        return Ranges.of(rows, *self.manifest.arrays["footers"][rows].T)

    def stored_ranges(self) -> Ranges:
        return Ranges.join(super().stored_ranges(), self._footers(np.arange(len(self.manifest.objects)))).coalesced()

    def _footer(self, row: int, parts: list[tuple[int, bytes]]) -> bytes:
        span = self._footers(ints([row]))
        if parts and parts[-1][0] == span.offsets[0]:
            return parts[-1][1]
        return fetched(self._client, self.manifest.table, span)[0]

    def recipe(self) -> object:
        return [super().recipe(), self.manifest.meta["partitions_below"], "delta_partitions" in self.manifest.arrays]

    def _partition_values(self, row: int) -> dict[str, Any]:
        """A file's partition values, as pyarrow's scalars."""
        if "delta_partitions" in self.manifest.arrays and (stated := self._delta_partitions[row]).is_valid:
            return dict(stated.items())
        folders = _partitions(self.manifest.objects.urls[row], self.manifest.meta["partitions_below"])
        return {name: pa.scalar(value, pa.string()) for name, value in folders.items() if name in self._schema.names}

    def _decoded(self, block: int, parts: list[tuple[int, bytes]]) -> Decoded:
        row, count = int(self.blocks.rows[block]), int(self.blocks.samples[block])
        number, file_bytes = int(self.blocks.numbers[block]), int(self.manifest.objects.sizes[row])
        decoded = row_groups.RowGroup(self._footer(row, parts), number, file_bytes, parts).read(self._schema)
        for name, value in self._partition_values(row).items():
            if name not in decoded.columns:
                decoded.columns[name] = pa.chunked_array([pa.repeat(value.cast(self._schema.field(name).type), count)])
        return decoded
