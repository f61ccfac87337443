"""Where a read's bytes lie, so that they can be copied later, a part at a time and with no lease."""

import itertools
import mmap
import os
import weakref

import numpy as np

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._client.arena import Arena
from tiercache._client.direct import DirectReads
from tiercache._client.sinks import Sink, Slices
from tiercache._tiers.disk_tables import TABLE_ROWS


class MovedError(Exception):
    """The bytes are no longer where they were found. What was copied must not be used."""


def _added(table: Ints, more: Ints) -> Ints:
    """Pieces are columns, in the order of the places in their first row."""
    table = np.hstack([table, more])
    ordered: Ints = table.take(table[0].argsort(kind="stable"), axis=1)
    return ordered


class Places:
    """A sink that copies nothing, and notes where `ranges` lie. Any thread may then copy some of them.

    It does not keep the arena mapped, or a loader that waits would hold all the RAM of a daemon that has gone.
    """

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._starts = ranges, starts_of(ranges.lengths)

    def start(self, lengths: Ints) -> None:
        self._arena: weakref.ref[Arena] | None = None
        self._listed: tuple[list[int], list[int], list[int]] | None = None
        self._in_ram, self._on_disk = np.empty((4, 0), np.int64), np.empty((1 + TABLE_ROWS, 0), np.int64)
        self._directory_fd = -1

    def take(self, arena: mmap.mmap | bytes, places: Ints, addresses: Ints, lengths: Ints) -> None:
        assert isinstance(arena, Arena)
        pieces = np.stack([places, addresses, lengths, arena.generations_at(addresses)])
        self._arena, self._in_ram = weakref.ref(arena), _added(self._in_ram, pieces)

    def read_disk(self, directory_fd: int, places: Ints, table: Ints) -> bool:
        if not self.is_partly_on_disk:
            try:
                self._directory_fd = os.dup(directory_fd)
            except OSError:
                return False
            weakref.finalize(self, os.close, self._directory_fd).atexit = False
        self._on_disk = _added(self._on_disk, np.vstack([places, table]))
        return True

    def flush(self) -> None:
        """It holds nothing back."""

    @property
    def is_partly_on_disk(self) -> bool:
        return self._directory_fd >= 0

    def copy(self, first: int, ranges: Ranges, sink: Sink) -> None:
        """Give `sink` the ranges that start with number `first`, or raise `MovedError`."""
        end = first + len(ranges)
        if not ranges.equals(self._ranges[first:end]):
            raise MovedError
        bounds, direct = self._starts[[first, end]], DirectReads(sink)
        sink.start(ranges.lengths)
        if self.is_partly_on_disk:
            start, stop = self._on_disk[0].searchsorted(bounds).tolist()
            places, table = self._on_disk[0, start:stop] - bounds[0], self._on_disk[1:, start:]
            if not direct.read_disk(self._directory_fd, places, table):
                raise MovedError
        start, stop = self._in_ram[0].searchsorted(bounds).tolist()
        places, addresses, lengths, _ = self._in_ram[:, start:stop]
        if len(places):
            direct.take(arena := self._mapped(), places - bounds[0], addresses, lengths)
            self._check(arena, start, stop)
        direct.flush()

    def values(self, first: int, count: int) -> list[bytes]:
        """As `copy` into `Slices`. After a large copy the processor's caches are cold, and each NumPy call is slow."""
        end = first + count
        if self.is_partly_on_disk or self._arena is None:
            self.copy(first, self._ranges[first:end], sink := Slices())
            return sink.result()
        self._listed = self._listed or self._as_lists()  # `cached_property` takes a lock, which a fork could leave held
        arena, (firsts, starts, stops) = self._mapped(), self._listed
        values = [
            arena[starts[at] : stops[at]]
            if after == at + 1
            else b"".join([arena[starts[piece] : stops[piece]] for piece in range(at, after)])
            for at, after in itertools.pairwise(firsts[first : end + 1])
        ]
        self._check(arena, firsts[first], firsts[end])
        return values

    def _mapped(self) -> Arena:
        if self._arena is None or (arena := self._arena()) is None:
            raise MovedError
        return arena

    def _as_lists(self) -> tuple[list[int], list[int], list[int]]:
        """Each range's first piece, and where each piece starts and stops."""
        places, addresses, lengths, _ = self._in_ram
        return places.searchsorted(self._starts).tolist(), addresses.tolist(), (addresses + lengths).tolist()

    def _check(self, arena: Arena, start: int, stop: int) -> None:
        if (arena.generations_at(self._in_ram[1, start:stop]) != self._in_ram[3, start:stop]).any():
            raise MovedError
