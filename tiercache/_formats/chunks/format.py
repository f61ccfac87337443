"""Reading shards of items.

A small dataset's tables are in its manifest. A large one's are read as they are needed. If any shard is packed
(compressed, say), each is unpacked once for the node into a plain shard, which is cached as derived data.
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import Columns, scattered
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._client.client import Client
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._formats.base import Format, Indexing, with_remedy
from tiercache._formats.chunks import indexing, listing
from tiercache._formats.chunks.items import ItemError, Items, Parser, Schema
from tiercache._formats.chunks.listing import Listed
from tiercache._formats.chunks.tables import ShardError, offsets_of, table_bytes
from tiercache._formats.chunks.values import Decode
from tiercache._formats.common.counted import RecentShards
from tiercache._formats.common.tabular import checked_columns
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.reading.compression import CompressionError, within_memory
from tiercache._formats.reading.derived import Derived
from tiercache._formats.reading.inflating import Inflated, whole_blocks
from tiercache.errors import ConfigError, DatasetError

_RECIPE_VERSION = 1
_REMEMBERED_ITEMS = 1 << 22
_REMEMBERED_SHARDS = (256, 8192)


class _OffsetTable(NamedTuple):
    offsets: NDArray[np.uint32]
    parser: Parser


def _groups(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each value, with its positions."""
    order = values.argsort(kind="stable")
    for start, end in pairwise([*np.flatnonzero(np.diff(values[order], prepend=-1)).tolist(), len(order)]):
        yield int(values[order[start]]), order[start:end]


class Chunked(Format):
    @staticmethod
    @abstractmethod
    def parse(text: bytes, url: str) -> list[Listed]:
        """The shards that an `index.json` lists. A damaged one raises `ValueError` or `msgspec.DecodeError`."""

    @staticmethod
    @abstractmethod
    def decoder(encoding: str) -> Decode | None:
        """Return the function that decodes a field with this encoding. See `Parser`."""

    @staticmethod
    @abstractmethod
    def described(listed: Schema, description: bytes) -> Schema:
        """A plain shard's schema, given its index's and the bytes after its table. Raises `ShardError`."""

    @staticmethod
    @abstractmethod
    def unpack(data: bytes, packing: str, plain_bytes: int) -> bytes:
        """A stored shard as a plain one. Raises `ShardError` or `CompressionError`."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self._options = manifest.meta["options"]
        self._kinds = msgspec.json.decode(manifest.meta["kinds"], type=list[tuple[Schema, str]])
        self._items, self._plain_bytes = manifest.arrays["items"], manifest.arrays["plain_bytes"]
        self._parsers: dict[Schema, Parser] = {}
        self._recent = RecentShards[_OffsetTable](manifest, _REMEMBERED_ITEMS, _REMEMBERED_SHARDS)
        if any(packing for _, packing in self._kinds):
            blocks = whole_blocks(manifest.objects, np.arange(len(manifest.objects)), self._plain_bytes)
            derived = Derived(client, manifest.table, blocks, [self.name, _RECIPE_VERSION], self._payload)
            self._inflated = Inflated(manifest.table, np.ones(len(blocks), bool), derived)
        self._read_now = self.inflating(client.read)
        self._reads_tables = "offsets" not in manifest.arrays and not self.window_bytes()
        self.is_lazy = self._reads_tables and not self._inflated
        self.loads_what_it_locates = len(self._kinds) == 1 and not (self._inflated or self._reads_tables)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        checked = checked_columns(options)
        if "allow_pickle" in options:
            if not isinstance(options["allow_pickle"], bool):
                raise ConfigError(f"allow_pickle cannot be {options['allow_pickle']!r}: use True or False")
            checked["allow_pickle"] = options["allow_pickle"]
        return checked

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        return listing.side_files(job, cls.parse, cls.name)

    @classmethod
    def shards(cls, job: Indexing) -> list[tuple[ObjectInfo, Listed]]:
        return listing.shards(job, cls.parse, cls.name)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        shards = cls.shards(job)
        indexing.check_columns(job, shards)
        for schema, url in {shard.schema: info.url for info, shard in reversed(shards) if shard.has_items}.items():
            Parser(schema, cls.decoder, job.options, url)  # which refuses what cannot be loaded
        return indexing.index_of(job, shards, cls.described, cls._unpacked)

    @classmethod
    def _unpacked(cls, data: bytes, packing: str, items: int, plain_bytes: int) -> bytes:
        try:
            plain = cls.unpack(data, packing, plain_bytes) if packing else data
        except CompressionError as error:
            raise ShardError(f"cannot be inflated: {error}") from error
        offsets_of(plain, items, len(plain))
        return plain

    def _payload(self, row: int, parts: list[bytes]) -> bytes:
        try:
            with within_memory(self.manifest.objects.urls[row]):
                return self._unpacked(parts[0], self._kind(row)[1], int(self._items[row]), int(self._plain_bytes[row]))
        except ShardError as error:
            raise self._damaged(row, error) from error

    def window_bytes(self) -> int:
        """The size of a sample, if samples are windows of a shard's items laid end to end, and otherwise 0."""
        return 0

    def _kind(self, row: int) -> tuple[Schema, str]:
        return self._kinds[int(self.manifest.arrays["kinds"][row])]

    def _damaged(self, row: int, error: ShardError) -> DatasetError:
        return DatasetError(with_remedy(f"{self.manifest.objects.urls[row]} {error}"))

    def _parser(self, schema: Schema, row: int) -> Parser:
        if schema not in self._parsers:
            self._parsers[schema] = Parser(schema, self.decoder, self._options, self.manifest.objects.urls[row])
        return self._parsers[schema]

    def _slices(self, rows: list[int], starts: list[int], ends: list[int], read: Read) -> list[bytes]:
        ranges, sink = Ranges.of(rows, starts, ints(ends) - starts), Slices()
        if not ranges.total_bytes:
            return [b""] * len(rows)
        read(Wanted(self.manifest.table, ranges, counting=Counting.UNCOUNTED), sink)
        return sink.result()

    def _read_tables(self, rows: list[int], read: Read) -> Iterator[tuple[int, _OffsetTable]]:
        ends = [table_bytes(items) for items in self._items[rows].tolist()]
        # An unpacked shard's size is not known here, but its table has been checked.
        sizes = [None] * len(rows) if self._inflated else self.manifest.objects.sizes[rows].tolist()
        heads = self._slices(rows, [0] * len(rows), [min(e, s or e) for e, s in zip(ends, sizes, strict=True)], read)
        tables = []
        try:
            for row, head, size in zip(rows, heads, sizes, strict=True):
                tables.append(offsets_of(head, int(self._items[row]), size))
            descriptions = self._slices(rows, ends, [int(table[0]) for table in tables], read)
            for row, table, description in zip(rows, tables, descriptions, strict=True):
                yield row, _OffsetTable(table, self._parser(self.described(self._kind(row)[0], description), row))
        except ShardError as error:
            raise self._damaged(row, error) from error

    def _find(self, indices: Ints, read: Read) -> tuple[Ranges, dict[Parser, list[Ints]]]:
        """Samples' ranges in their plain shards, and the positions of those that each parser is for."""
        rows, numbers = self.manifest.place(indices)
        parsers: dict[Parser, list[Ints]] = {}
        if width := self.window_bytes():
            starts = 8 + 4 * self._items[rows] + numbers * width
            ends = starts + width
        elif (offsets := self.manifest.arrays.get("offsets")) is not None:
            starts, ends = ints(offsets[indices + rows]), ints(offsets[indices + rows + 1])
        else:
            starts, ends, groups = np.empty_like(rows), np.empty_like(rows), dict(_groups(rows))
            tables = self._recent.indexes(ints(list(groups)), lambda unknown: self._read_tables(unknown, read))
            for row, (offsets, parser) in tables.items():
                within = numbers[groups[row]]
                starts[groups[row]], ends[groups[row]] = offsets[within], offsets[within + 1]
                parsers.setdefault(parser, []).append(groups[row])
        for kind, positions in () if parsers else _groups(self.manifest.arrays["kinds"][rows]):
            parsers.setdefault(self._parser(self._kinds[kind][0], int(rows[positions[0]])), []).append(positions)
        return Ranges.of(rows, starts, ends - starts), parsers

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        """Return the samples' ranges, which for a packed dataset lie in its unpacked shards."""
        if exact or not self._reads_tables:
            return self._find(indices, self._read_now)[0]
        rows, numbers = self.manifest.place(indices)
        lengths = self._plain_bytes[rows] // self._recent.counts[rows]
        spans = Ranges.of(rows, numbers * lengths, lengths)
        if len(known := np.flatnonzero(self._recent.knows(rows))):
            true = self._find(indices[known], self._read_now)[0]
            spans.offsets[known], spans.lengths[known] = true.offsets, true.lengths
        return spans

    def runs(self, first: Ints, last: Ints) -> Ranges:
        return self._recent.runs(first, last, super().runs) if self.is_lazy else super().runs(first, last)

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        if self._inflated:  # a packed shard is fetched whole, wherever its samples lie
            return super().locate(indices, None, exact=False)
        return super().locate(indices, run_ends, exact)

    def stored_ranges(self) -> Ranges:
        return self.manifest.objects.whole(np.flatnonzero(self._recent.counts))

    def load(self, indices: Ints, read: Read) -> Columns:
        spans, parsers = self._find(indices, read)
        if len(parsers) == 1:
            return self._parsed(spans, next(iter(parsers)), read)
        groups = {parser: np.concatenate(positions) for parser, positions in parsers.items()}
        parts = [
            (at, self._parsed(spans[at].tagged(np.arange(len(at))), parser, read)) for parser, at in groups.items()
        ]
        return scattered(parts, len(indices))

    def _parsed(self, spans: Ranges, parser: Parser, read: Read) -> Columns:
        read(Wanted(self.manifest.table, spans), sink := Items(parser))
        try:
            return sink.result()
        except ItemError as error:
            url, offset = self.manifest.objects.urls[int(spans.rows[error.position])], spans.offsets[error.position]
            place = f"byte {offset}{' once unpacked' if self._inflated else ''}"
            raise DatasetError(f"the sample of {url} at {place} is damaged: {error}. Mend the shard") from error
