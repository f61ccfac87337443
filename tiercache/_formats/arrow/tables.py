"""What Parquet and Arrow files share: one schema for all files, and blocks that pyarrow decodes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.units import GIB, format_size
from tiercache._client.client import Client
from tiercache._client.sinks import Sink, Slices
from tiercache._client.wanted import Wanted
from tiercache._formats.arrow.rows import VERSION, RowParser, records_of, streams_of
from tiercache._formats.arrow.schema import CONFLICT_REMEDY, CommonSchema, Fields, signatures
from tiercache._formats.arrow.sizes import MAX_BLOCK_BYTES, check_block_size, decoded_bytes
from tiercache._formats.arrow.types import pa, signature
from tiercache._formats.base import Format
from tiercache._formats.blocks import Blocks, DerivedBlock
from tiercache._formats.common import tabular
from tiercache._formats.common.blocked import BlockRecords
from tiercache._formats.common.tabular import DamageError, Span, UnsupportedError
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._order.layout import Layout
from tiercache.errors import DatasetError, TiercacheError

_LAYOUT_VERSION = 1
MAX_METADATA_BYTES = GIB // 4
# pyarrow reports damage as any of these.
FAILURES = (pa.ArrowException, OSError, ValueError)

Part = tuple[int, int, list[Span]]
"""A block of one file: its rows, an estimate of its decoded size, and its spans."""


class Decoded(NamedTuple):
    """Those of the chosen columns that a block has, in its file's types, as chunked arrays.

    `in_microseconds` has a second reading of the columns whose timestamps may have wrapped in nanoseconds.
    """

    columns: dict[str, Any]
    in_microseconds: dict[str, Any]


class Gathered:
    """Collects files into an index, under their common schema."""

    def __init__(self, objects: ObjectTable, columns: list[str] | None) -> None:
        self._objects, self.schema = objects, CommonSchema(columns)
        self.rows: list[int] = []
        self._blocks: list[DerivedBlock] = []

    def add(self, row: int, fields: Fields, parts: Iterable[Part], absent: frozenset[str] = frozenset()) -> None:
        blocks = [DerivedBlock(len(self.rows), *part) for part in parts]
        if blocks:  # Spark leaves files with no rows, whose schema may be anything
            self.schema.add(self._objects.urls[row], fields, absent)
            self.rows.append(row)
            self._blocks += blocks

    def index(self, arrays: Arrays, meta: dict[str, Any]) -> Index:
        blocks, objects, types = Blocks.of(self._blocks), self._objects.take(ints(self.rows)), self.schema.types()
        arrays = {**blocks.store(), **arrays, "schema": np.frombuffer(pa.schema(types.items()).serialize(), np.uint8)}
        meta = meta | {"partial_columns": self.schema.partial(), "drifted_columns": self.schema.drifted()}
        return Index(objects, blocks.counts(len(objects)), arrays, meta, list(signatures(types).items()))


def lossy(name: str, kind: Any, url: str, cause: object, variants: dict[str, str]) -> DatasetError:
    """A value would change in its column's common type. `variants` has a file for each type that the column has."""
    others = "".join(f"; it is {own} in {other}" for own, other in variants.items())
    return DatasetError(
        f"the schemas disagree: the column {name!r} is read as {signature(kind)}, which cannot hold its values in "
        f"{url} exactly ({cause}){others}. {CONFLICT_REMEDY}"
    )


class ArrowTables(Format):
    """The base of formats whose index is `Gathered`."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self._schema = pa.ipc.read_schema(pa.py_buffer(manifest.arrays["schema"]))
        self._parser = RowParser(self._schema, set(manifest.meta.get("partial_columns", [])))
        self.blocks = Blocks.load(manifest.arrays)
        if record_bytes := self._parser.record_bytes:  # then the index's estimates can be made exact
            self.blocks = replace(self.blocks, sizes=self.blocks.samples * record_bytes)
        recipe = [_LAYOUT_VERSION, self.name, self.recipe()]
        self._derived = BlockRecords(client, manifest.table, self.blocks, recipe, self.decode)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return tabular.checked_columns(options)

    def column_types(self) -> dict[str, str]:
        return signatures({field.name: field.type for field in self._schema})

    def recipe(self) -> object:
        """Return everything that decides what `decode` gives, as a JSON value."""
        types = {field.name: field.type for field in self._schema}
        return [VERSION, pa.__version__, list(signatures(types).items())]

    @abstractmethod
    def _decoded(self, block: int, parts: list[tuple[int, bytes]]) -> Decoded:
        """Read a block from the offset and bytes of each of its spans."""

    def _offset(self, parts: list[tuple[int, bytes]]) -> int:
        """Return where a block starts, as an error should say it."""
        return parts[0][0] if parts else 0

    def decode(self, block: int, parts: list[bytes]) -> bytes:
        """Return a block's records, from the bytes of its spans. Several threads call it at once."""
        placed = list(zip(self.blocks.sources(ints([block])).offsets.tolist(), parts, strict=True))
        count, url = int(self.blocks.samples[block]), self.manifest.objects.urls[int(self.blocks.rows[block])]
        try:
            pieces, starts = zip(*self._records(self._decoded(block, placed), count, url), strict=True)
            if self._parser.record_bytes is not None:
                return b"".join(pieces)
            return self._derived.with_offsets(block, np.concatenate(list(map(np.diff, starts))), pieces)
        except TiercacheError:
            raise
        except MemoryError:
            problem = (
                f"they take more memory than this process can get (the limit for a block is "
                f"{format_size(MAX_BLOCK_BYTES)}). Write the file again with smaller row groups or batches"
            )
        except UnsupportedError as error:
            problem = str(error)
        except (DamageError, *FAILURES) as error:
            problem = f"{str(error).strip()}. Mend the file, or leave it out"
        raise DatasetError(f"cannot decode the {count:,} rows at byte {self._offset(placed)} of {url}: {problem}")

    def _records(self, decoded: Decoded, count: int, url: str) -> Iterator[tuple[Any, Ints]]:
        columns = [decoded.columns.get(name, pa.chunked_array([pa.nulls(count)])) for name in self._schema.names]
        for column in columns:
            column.validate(full=True)
            if len(column) != count:
                raise DamageError(f"it has {len(column)} rows, but the file's metadata says {count}")
        check_block_size(sum(decoded_bytes(chunk) for column in columns for chunk in column.chunks), "it")
        columns += decoded.in_microseconds.values()
        table = pa.table(columns, names=list(map(str, range(len(columns)))))
        for batch in filter(len, table.to_batches()):
            coarse = dict(zip(decoded.in_microseconds, batch.columns[len(self._schema) :], strict=True))
            streams = []
            for field, array in zip(self._schema, batch.columns, strict=False):
                try:
                    streams += streams_of(array, field.type, coarse.get(field.name))
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    variants = self.manifest.meta.get("drifted_columns", {}).get(field.name, {})
                    raise lossy(field.name, field.type, url, error, variants) from None
            yield records_of(streams, len(batch))

    def layout(self, whole_objects: bool) -> Layout:
        """Make each block one run, so that the order uses it up while it is decoded."""
        return Layout(self.blocks.samples, np.minimum(self.blocks.samples, 1), self.stored_ranges().total_bytes)

    def stored_ranges(self) -> Ranges:
        sources = self.blocks.sources(np.flatnonzero(self.blocks.samples))
        return Ranges.of(sources.rows, sources.offsets, sources.lengths)

    def decoded_bytes(self) -> int:
        return int(self.blocks.sizes.sum())

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        return [self._derived.locate(self._derived.ranges(indices, self._parser.record_bytes))]

    def load_once(self, indices: Ints, parts: list[bytes], read: Read) -> Columns:
        """Decode the block here, so that it takes no room in the cache."""
        block = self.blocks.place(indices[:1])[0]
        if len(parts) != len(sources := self.blocks.sources(block)):
            read(Wanted(self.manifest.table, sources, is_exact=True), stored := Slices())
            parts = stored.result()
        decoded = self.decode(int(block[0]), parts)

        def read_decoded(wanted: Wanted, sink: Sink) -> None:
            sink.start((ranges := wanted.ranges).lengths)
            sink.take(decoded, starts_of(ranges.lengths)[:-1], ranges.offsets, ranges.lengths)

        return self.load(indices, read_decoded)

    def load(self, indices: Ints, read: Read) -> Columns:
        if (width := self._parser.record_bytes) is not None:
            data = self._derived.read_even(indices, read, width)
            return self._parser.columns(data, np.arange(len(indices) + 1) * width)
        records = self._derived.read_ragged(indices, read)
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        return self._parser.columns(np.frombuffer(b"".join(records), np.uint8), starts_of(lengths))
