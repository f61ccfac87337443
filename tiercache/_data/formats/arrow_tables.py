"""What Parquet and Arrow files share: one schema for all files, and blocks that pyarrow decodes."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.units import GIB, format_size
from tiercache._client.connector import Connector
from tiercache._client.sinks import Flat
from tiercache._data.base import Located, Read
from tiercache._data.blocks import Block, Blocks, Records
from tiercache._data.columns import Columns
from tiercache._data.formats import arrow_rows, tabular
from tiercache._data.formats.arrow_rows import pa
from tiercache._data.formats.blocked import BlockFormat
from tiercache._data.formats.tabular import DamageError, Span
from tiercache._data.manifest import Index, Manifest
from tiercache.errors import ConfigError, DatasetError, TiercacheError

MAX_METADATA_BYTES = GIB // 4
MAX_BLOCK_BYTES = 8 * GIB
# pyarrow reports damage as any of these.
FAILURES = (pa.ArrowException, OSError, ValueError)

Fields = list[tuple[str, Any]]
"""The name and pyarrow type of each column of one file."""
Part = tuple[int, int, list[Span]]
"""A block of one file: its rows, an estimate of its decoded size, and its spans."""


def check_block_size(size_bytes: int, what: str) -> None:
    if not 0 <= size_bytes <= MAX_BLOCK_BYTES:
        raise DamageError(f"{what} takes {size_bytes:,} bytes decoded, and the limit is {format_size(MAX_BLOCK_BYTES)}")


class Gathered:
    """Collects files into an index, and checks that their chosen columns agree."""

    def __init__(self, objects: ObjectTable, columns: list[str] | None) -> None:
        self._objects, self._columns = objects, columns
        self._types: dict[str, Any] = {}
        self._rows: list[int] = []
        self._blocks: list[Block] = []
        self._last: Fields | None = None

    def add(self, row: int, fields: Fields, parts: Iterable[Part]) -> None:
        blocks = [Block(len(self._rows), *part) for part in parts]
        if not blocks:  # Spark leaves files with no rows, whose schema may be anything
            return
        if fields != self._last:
            self._agree(fields, self._objects.urls[row])
        self._rows.append(row)
        self._blocks += blocks
        self._last = fields

    def _agree(self, fields: Fields, url: str) -> None:
        types, names = dict(fields), [name for name, _ in fields]
        if not self._rows:
            tabular.check_known(self._columns or [], types, url)
        types = {name: types[name] for name in self._columns or types if name in types}
        for name, kind in types.items():
            if names.count(name) > 1 or arrow_rows.has_union(kind):
                cause = "is there twice" if names.count(name) > 1 else f"is a union, {kind}"
                raise ConfigError(f"the column {name!r} of {url} {cause}: leave it out with columns=")
        if not types:
            tabular.check_known(self._columns or [], names, url)
            raise DatasetError(f"{url} has no columns: leave it out")
        if not self._rows:
            self._types = types
        for name in types.keys() & self._types.keys():
            if (known := _told(self._types[name], types[name])) is not None:
                self._types[name] = types[name] = known
        if self._rows:
            tabular.check_alike(_signatures(types), url, _signatures(self._types), self._objects.urls[self._rows[0]])

    def index(self, arrays: Arrays, meta: dict[str, Any]) -> Index:
        blocks, objects = Blocks.of(self._blocks), self._objects.take(ints(self._rows))
        schema = np.frombuffer(pa.schema(self._types.items()).serialize(), np.uint8)
        identity = list(_signatures(self._types).items())
        return Index(
            objects, blocks.counts(len(objects)), {**blocks.store(), **arrays, "schema": schema}, meta, identity
        )


def _told(kind: Any, other: Any) -> Any:
    """A writer that saw only nulls or empty lists could not tell their type. The other may, or else this is None."""
    if any("null" in arrow_rows.signature(each) for each in (kind, other)):
        with contextlib.suppress(pa.ArrowException):
            return pa.unify_schemas([pa.schema([("", each)]) for each in (kind, other)]).types[0]
    return None


def _signatures(types: Mapping[str, Any]) -> dict[str, str]:
    return {name: arrow_rows.signature(kind) for name, kind in types.items()}


class ArrowTables(BlockFormat):
    option_names = ("columns",)

    def __init__(self, manifest: Manifest, connector: Connector) -> None:
        super().__init__(manifest, connector)
        self._schema = pa.ipc.read_schema(pa.py_buffer(manifest.arrays["schema"]))
        self._parser = arrow_rows.Parser(self._schema)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return tabular.checked_columns(options)

    def recipe(self) -> object:
        types = {field.name: field.type for field in self._schema}
        return [arrow_rows.VERSION, pa.__version__, list(_signatures(types).items())]

    @abstractmethod
    def _table(self, block: int, parts: list[tuple[int, bytes]]) -> Any:
        """A pyarrow table with the chosen columns of a block, from the offset and bytes of each of its spans."""

    def decode(self, block: int, parts: list[bytes]) -> Records:
        placed = list(zip(self.blocks.sources(ints([block])).offsets.tolist(), parts, strict=True))
        count = int(self.blocks.starts[block + 1] - self.blocks.starts[block])
        try:
            table = self._table(block, placed).select(self._schema.names)
            table.validate(full=True)
            if table.num_rows != count:
                raise DamageError(f"it has {table.num_rows} rows, but the file's metadata says {count}")
            check_block_size(table.nbytes, "it")
            pieces = [arrow_rows.records(self._typed(batch)) for batch in table.to_batches() if len(batch)]
        except TiercacheError:
            raise
        except (DamageError, *FAILURES) as error:
            url, at = self.manifest.objects.urls[int(self.blocks.rows[block])], self._offset(placed)
            raise DatasetError(
                f"cannot decode the {count:,} rows at byte {at} of {url}: {str(error).strip()}. "
                "Mend the file, or leave it out"
            ) from None
        if len(pieces) == 1:
            return Records(*pieces[0])
        lengths = np.concatenate([np.diff(starts) for _, starts in pieces])
        return Records(np.concatenate([data for data, _ in pieces]), starts_of(lengths))

    @abstractmethod
    def _offset(self, parts: list[tuple[int, bytes]]) -> int:
        """Where a block starts, as an error should say it."""

    def _typed(self, batch: Any) -> list[Any]:
        arrays = batch.columns
        for at, (array, kind) in enumerate(zip(arrays, self._schema.types, strict=True)):
            if arrow_rows.signature(array.type) != arrow_rows.signature(kind):
                arrays[at] = pa.nulls(len(array), kind) if array.type == pa.null() else array.cast(kind)
        return list(arrays)

    def parse(self, records: list[bytes], indices: Ints) -> Columns:
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        return self._parser.columns(np.frombuffer(b"".join(records), np.uint8), starts_of(lengths))

    def _payload(self, block: int, parts: list[bytes]) -> bytes:
        """Records of one size need no offsets, and are read in one round trip with no loop over them."""
        if self._parser.record_bytes is None:
            return super()._payload(block, parts)
        return bytes(self.decode(block, parts).data)

    def _even_records(self, indices: Ints, record_bytes: int) -> Ranges:
        blocks, numbers = self.blocks.place(indices)
        return Ranges.of(blocks, numbers * record_bytes, np.full_like(numbers, record_bytes))

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        if (record_bytes := self._parser.record_bytes) is None:
            return super().locate(indices, run_ends, exact)
        return [self._derived.locate(self._even_records(indices, record_bytes))]

    def load(self, indices: Ints, read: Read) -> Columns:
        if (record_bytes := self._parser.record_bytes) is None:
            return super().load(indices, read)
        self._derived.read(self._even_records(indices, record_bytes), sink := Flat(), read)
        return self._parser.columns(sink.result(), np.arange(len(indices) + 1) * record_bytes)
