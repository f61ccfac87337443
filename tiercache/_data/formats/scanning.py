"""Indexing tar shards through the cache. Each version of a shard is scanned once on a node."""

import contextlib
import functools
import logging
from collections.abc import Generator, Sequence

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._base.progress import progress
from tiercache._base.ranges import Ranges, ints
from tiercache._base.units import MIB, format_size, format_usd
from tiercache._client import shelved
from tiercache._client.channel import Table, Wanted
from tiercache._client.connector import Connector
from tiercache._client.sinks import Flat
from tiercache._client.stream import Expected, Stream
from tiercache._daemon import protocol
from tiercache._data.formats import tar
from tiercache._data.formats.shard_index import ShardIndex, grouped
from tiercache._data.manifest import digest

log = logging.getLogger("tiercache")

_PIECE_BYTES = 8 * MIB
_AHEAD_BYTES = 256 * MIB
_AHEAD_PIECES = 512


class _Pieces:
    """Reads shards from start to end, one after another, with the daemon fetching ahead."""

    def __init__(self, connector: Connector, table: Table, shards: Ranges) -> None:
        self._table, self._pieces = table, shards.cut(_PIECE_BYTES)
        self._ends = self._pieces.lengths.cumsum()
        self.stream = Stream(connector, indexing=True)
        self.stream.begin(fixed_lookahead_bytes=_AHEAD_BYTES)
        self._buffer = memoryview(bytearray(int(self._pieces.lengths.max(initial=0))))
        self._step, self._planned = -1, 0
        self._row, self._start, self._end = -1, 0, 0

    def read(self, row: int, offset: int, length: int) -> bytes:
        while self._row != row or offset >= self._end:
            self._advance()
        data = bytes(self._buffer[offset - self._start : min(offset + length, self._end) - self._start])
        return data + self.read(row, self._end, length - len(data)) if len(data) < length else data

    def _advance(self) -> None:
        self._step = step = self._step + 1
        horizon = min(int(self._ends.searchsorted(self._ends[step] + _AHEAD_BYTES, "right")), step + _AHEAD_PIECES)
        for later in range(self._planned, horizon):
            self.stream.expect(Expected(Wanted(self._table, self._pieces[later : later + 1]), 0, later))
        self._planned, piece = max(self._planned, horizon), self._pieces[step : step + 1]
        self.stream.read(Wanted(self._table, piece), Flat(self._buffer), step=step)
        self.stream.passed(0, step)
        self._row, self._start, self._end = int(piece.rows[0]), int(piece.offsets[0]), int(piece.ends[0])


class Scanner:
    def __init__(self, connector: Connector, table: Table, objects: ObjectTable) -> None:
        self._connector, self._table, self._objects = connector, table, objects
        self._endpoints: str | None = None

    def _name(self, row: int) -> str:
        self._endpoints = self._endpoints or shelved.endpoints(self._connector, self._objects)
        return "tar 1 " + digest(self._endpoints, self._objects.digests[row])

    def _saved(self, row: int) -> ShardIndex | str | None:
        if (file := shelved.look(self._connector, self._name(row))) is None:
            return None
        # Copies, since thousands of mapped files would use up the process's descriptors.
        return file.meta.get("problem") or ShardIndex.load({name: array.copy() for name, array in file.arrays.items()})

    def has_scanned(self, row: int) -> bool:
        return shelved.look(self._connector, self._name(row)) is not None

    def indexes(self, rows: Sequence[int], announces: bool = False) -> Generator[tuple[int, ShardIndex | str]]:
        """Each shard's row with its index, or with what is wrong with it, in any order."""
        unknown = []
        for row in rows:
            if (saved := self._saved(row)) is None:
                unknown.append(row)
            else:
                yield row, saved
        if not unknown:
            return
        shards = Ranges.of(unknown, [0] * len(unknown), self._objects.sizes[ints(unknown)]).nonempty()
        if announces:
            self._announce(shards)
        pieces = _Pieces(self._connector, self._table, shards)
        bar = progress("indexing shards", shards.total_bytes, "B", delay_seconds=1.0 if announces else 10.0)
        with contextlib.closing(pieces.stream), bar:
            for row in unknown:
                yield row, self._scan(pieces, row)
                bar.update(int(self._objects.sizes[row]))

    def _scan(self, pieces: _Pieces, row: int) -> ShardIndex | str:
        members = tar.members(functools.partial(pieces.read, row), int(self._objects.sizes[row]))
        try:
            index = ShardIndex.of(grouped(members))
        except tar.TarError as error:
            problem = f"cannot read the shard {self._objects.urls[row]}: {error}"
            shelved.put(self._connector, self._name(row), ArrayFile.build({"problem": problem}, {}))
            return problem
        shelved.put(self._connector, self._name(row), ArrayFile.build({}, index.store()))
        return index

    def _announce(self, shards: Ranges) -> None:
        wanted = Wanted(self._table, shards)
        forecast = self._connector.run(
            lambda channel: channel.call(protocol.Warm(channel.target(wanted), only_check=True), protocol.Warmed)
        )
        if shards.total_bytes > forecast.capacity_bytes:
            log.warning(
                "tiercache: indexing %s reads %s in about %d requests (%s). The cache holds %s, so the first epoch "
                "fetches the rest again. Pay this once with `tiercache index`, or give samples_per_shard",
                *(self._table.dataset, format_size(forecast.absent_bytes), forecast.requests),
                *(format_usd(forecast.cost_usd), format_size(forecast.capacity_bytes)),
            )
