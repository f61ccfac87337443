"""HDF5 files. Columns are the datasets that share a first dimension, and a sample is a row of each.

The rows of a contiguous dataset are plain ranges of the file. Any other dataset is cut into blocks of whole
chunks, which h5py decodes once for the node.
"""

import ast
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import Columns, as_objects, scattered
from tiercache._base.objects import ObjectTable
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.units import format_size
from tiercache._client.client import Client
from tiercache._client.sinks import Flat
from tiercache._client.wanted import Wanted
from tiercache._formats import registry
from tiercache._formats.base import Format, Indexing, fetched
from tiercache._formats.blocks import Blocks, DerivedBlock
from tiercache._formats.common import tabular
from tiercache._formats.common.blocked import BlockRecords
from tiercache._formats.common.tabular import DamageError, OtherFormatError, Span
from tiercache._formats.hdf5 import datasets
from tiercache._formats.hdf5.datasets import Column, Hdf5Reader, Kind
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._order.layout import Layout
from tiercache.errors import DatasetError

_VERSION = 1
_FILES_AT_ONCE = 256
_Values = list[Any] | NDArray[Any]


def _surveyed(job: Indexing, files: ObjectTable) -> Iterator[tuple[int, dict[str, Column], list[Span]]]:
    """Each sound file's row, its columns, and the spans of its metadata."""
    infos, is_first = files.rows(), True
    has_signature = False
    with progress("reading metadata", len(infos), " files") as bar:
        for row, info in enumerate(infos):
            if not row % _FILES_AT_ONCE:  # h5py reads one file at a time, even from several threads
                starts = [(it, 0, datasets.HEAD_BYTES) for it in infos[row : row + _FILES_AT_ONCE]]
                has_signature |= any(datasets.SIGNATURE in head for head in job.read(starts, exact=True))
            reader = Hdf5Reader(info, lambda spans, info=info: job.read([(info, *span) for span in spans], exact=True))  # type: ignore[misc]
            try:
                columns = datasets.survey(reader, job.options.get("columns"), is_first)
            except DamageError as error:
                if is_first and info.size and not has_signature:
                    tabular.check_format("hdf5", {info.url: OtherFormatError(error)})
                job.damaged(f"cannot read {info.url}: {error}")
            else:
                is_first = False
                yield row, columns, tabular.joined(reader.spans)
            bar.update(1)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("=")


class _Column:
    """Reads one column of all the files."""

    def __init__(self, manifest: Manifest, client: Client, number: int) -> None:
        self._manifest, self._client = manifest, client
        self.name, shape, dtype, ragged = manifest.meta["columns"][number]
        self._kind = Kind(tuple(shape), np.lib.format.descr_to_dtype(ast.literal_eval(dtype)), ragged)
        own = f"column{number}."
        arrays = {name.removeprefix(own): array for name, array in manifest.arrays.items() if name.startswith(own)}
        self._blocks, self._offsets = Blocks.load(arrays), arrays["offsets"]
        self.size_bytes = int(self._blocks.sizes.sum())
        self.decoded_bytes = int(self._blocks.sizes[self._offsets[self._blocks.rows] < 0].sum())
        recipe = ["hdf5", _VERSION, datasets.h5py.version.hdf5_version, manifest.meta["columns"][number]]
        self._derived = BlockRecords(client, manifest.table, self._blocks, recipe, self._decode)

    def _fetch(self, row: int, spans: list[Span]) -> list[bytes]:
        return fetched(self._client, self._manifest.table, Ranges.of([row] * len(spans), *ints(spans).T))

    def _decode(self, block: int, parts: list[bytes]) -> bytes:
        row, offsets = int(self._blocks.rows[block]), self._blocks.sources(ints([block])).offsets.tolist()
        first, end = (self._blocks.starts[block : block + 2] - self._manifest.arrays["starts"][row]).tolist()
        reader = Hdf5Reader(
            self._manifest.objects[row], functools.partial(self._fetch, row), zip(offsets, parts, strict=True)
        )
        try:
            records = datasets.records(reader, self.name, self._kind, slice(first, end))
            if not self._kind.ragged:
                return b"".join(records)
            return self._derived.with_offsets(block, ints(list(map(len, records))), records, self._kind.cells)
        except DamageError as error:
            problem = f"{error}. Mend the file, or leave it out"
        except MemoryError:
            problem = (
                "they take more memory than this process can get (the limit for a block is "
                f"{format_size(datasets.MAX_BLOCK_BYTES)}). Write the file again with smaller chunks"
            )
        raise DatasetError(f"cannot decode rows {first} to {end - 1} of {self.name!r} in {reader.info.url}: {problem}")

    def _by_storage(self, indices: Ints) -> tuple[Ints, Ints]:
        """The positions of the samples that are plain ranges, and of those that are decoded."""
        is_plain = self._offsets[self._manifest.place(indices)[0]] >= 0
        return np.flatnonzero(is_plain), np.flatnonzero(~is_plain)

    def _plain(self, first: Ints, last: Ints) -> Ranges:
        (rows, numbers), width = self._manifest.place(first), self._kind.row_bytes
        return Ranges.of(rows, self._offsets[rows] + numbers * width, (last - first + 1) * width)

    def locate(self, indices: Ints, run_ends: Ints | None) -> Iterator[Located]:
        plain, decoded = self._by_storage(indices)
        if len(plain):
            reads = self._plain(indices[plain], indices[plain]).tagged(plain)
            runs = None if run_ends is None else self._plain(*run_ends[:, plain])
            yield Located(Wanted(self._manifest.table, reads), runs)
        if len(decoded):
            reads = self._derived.ranges(indices[decoded], None if self._kind.ragged else self._kind.row_bytes)
            yield self._derived.locate(reads.tagged(decoded))

    def stored_ranges(self) -> Ranges:
        rows, starts = np.flatnonzero(self._offsets >= 0), self._manifest.arrays["starts"]
        plain = self._plain(starts[rows], starts[rows + 1] - 1)
        return Ranges.join(plain, self._blocks.sources(np.arange(len(self._blocks))))

    def layout(self, size_bytes: int) -> Layout:
        """A decoded block is one run. A contiguous dataset is cut into runs like any other file."""
        counts = self._blocks.samples
        runs = Layout.of_objects(counts, self._blocks.sizes, False).block_runs
        return Layout(counts, np.where(self._offsets[self._blocks.rows] >= 0, runs, 1), size_bytes)

    def load(self, indices: Ints, read: Read) -> _Values:
        if self._kind.ragged:
            return self._ragged(indices, read)
        parts, (plain, decoded) = [], self._by_storage(indices)
        if len(plain):
            ranges = self._plain(indices[plain], indices[plain])
            read(Wanted(self._manifest.table, ranges, is_exact=True), sink := Flat())
            parts.append((plain, self._rows(sink.result(), len(plain))))
        if len(decoded):
            data = self._derived.read_even(indices[decoded], read, self._kind.row_bytes)
            parts.append((decoded, self._rows(data, len(decoded))))
        return (parts[0][1] if len(parts) == 1 else scattered(parts, len(indices)))[self.name]

    def _rows(self, data: NDArray[np.uint8], count: int) -> Columns:
        rows = data.view(self._kind.dtype).reshape(count, *self._kind.shape)
        return {self.name: rows.astype(_native(rows.dtype), copy=False)}

    def _ragged(self, indices: Ints, read: Read) -> list[Any]:
        kind = self._kind
        values: list[Any] = self._derived.read_ragged(indices, read, kind.cells)
        if kind.ragged == "array":
            values = [np.frombuffer(value, kind.dtype).astype(_native(kind.dtype)) for value in values]
        if not kind.shape:
            return values
        return list(as_objects(values).reshape(len(indices), *kind.shape).tolist())


class Hdf5(Format):
    name = "hdf5"

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self._columns = [_Column(manifest, client, number) for number in range(len(manifest.meta["columns"]))]
        self._widest = max(self._columns, key=lambda column: column.size_bytes)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = tabular.checked_columns(options)
        return {"columns": list(dict.fromkeys(name.lstrip("/") for name in options["columns"]))} if options else {}

    @classmethod
    def index(cls, job: Indexing) -> Index:
        files = registry.objects_of(job.found, cls.name)
        kinds: dict[str, Kind] = {}
        rows, found, metadata = list[int](), list[dict[str, Column]](), list[tuple[int, int, int]]()
        for row, columns, spans in _surveyed(job, files):
            if not any(block[0] for column in columns.values() for block in column.blocks):
                continue
            if rows:
                ours = {name: str(column.kind) for name, column in columns.items()}
                theirs = {name: str(kind) for name, kind in kinds.items()}
                tabular.check_alike(ours, files.urls[row], theirs, files.urls[rows[0]])
            kinds = kinds or {name: column.kind for name, column in columns.items()}
            if any(column.offset < 0 for column in columns.values()):  # decoding reads it again
                metadata += [(len(rows), *span) for span in spans]
            rows.append(row)
            found.append(columns)
        arrays, counts = {"metadata": ints(metadata).reshape(-1, 3)}, ints([])
        for number, name in enumerate(kinds):
            blocks = Blocks.of(
                DerivedBlock(row, *block) for row, file in enumerate(found) for block in file[name].blocks
            )
            own = blocks.store() | {"offsets": ints([file[name].offset for file in found])}
            arrays |= {f"column{number}.{key}": array for key, array in own.items()}
            counts = blocks.counts(len(rows))
        described = [
            [name, kind.shape, repr(np.lib.format.dtype_to_descr(kind.dtype)), kind.ragged]
            for name, kind in kinds.items()
        ]
        return Index(files.take(ints(rows)), counts, arrays, {"columns": described}, described)

    def layout(self, whole_objects: bool) -> Layout:
        return self._widest.layout(self.stored_ranges().total_bytes)

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        return [located for column in self._columns for located in column.locate(indices, run_ends)]

    def stored_ranges(self) -> Ranges:
        metadata = Ranges.of(*self.manifest.arrays["metadata"].T)
        ranges = Ranges.join(metadata, *(column.stored_ranges() for column in self._columns)).nonempty().coalesced()
        order = np.lexsort((ranges.offsets, ranges.rows))
        return Ranges.of(ranges.rows[order], ranges.offsets[order], ranges.lengths[order])

    def decoded_bytes(self) -> int:
        return sum(column.decoded_bytes for column in self._columns)

    def column_types(self) -> dict[str, str]:
        return {name: repr(kind) for name, *kind in self.manifest.meta["columns"]}

    def load(self, indices: Ints, read: Read) -> Columns:
        return {column.name: column.load(indices, read) for column in self._columns}
