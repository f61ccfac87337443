"""Where a read's bytes lie, so that they can be copied later, a part at a time and with no lease."""

import mmap
import os
import weakref

import numpy as np

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._client.arena import Arena
from tiercache._client.direct import DirectReads
from tiercache._client.sinks import Sink
from tiercache._tiers.disk_tables import TABLE_ROWS


class MovedError(Exception):
    """The bytes are no longer where they were found. What was copied must not be used."""


def _added(table: Ints, more: Ints) -> Ints:
    """Pieces are columns, in the order of the places in their first row."""
    table = np.hstack([table, more])
    ordered: Ints = table.take(table[0].argsort(kind="stable"), axis=1)
    return ordered


class Places:
    """A sink that copies nothing, and notes where `ranges` lie. Any thread may then copy some of them."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._starts = ranges, starts_of(ranges.lengths)

    def start(self, lengths: Ints) -> None:
        self._arena: Arena | None = None
        self._in_ram, self._on_disk = np.empty((4, 0), np.int64), np.empty((1 + TABLE_ROWS, 0), np.int64)
        self._directory_fd = -1

    def take(self, arena: mmap.mmap | bytes, places: Ints, addresses: Ints, lengths: Ints) -> None:
        assert isinstance(arena, Arena)
        pieces = np.stack([places, addresses, lengths, arena.serials_at(addresses)])
        self._arena, self._in_ram = arena, _added(self._in_ram, pieces)

    def read_disk(self, directory_fd: int, places: Ints, table: Ints) -> bool:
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
        places, addresses, lengths, serials = self._in_ram[:, start:stop]
        if self._arena is not None and len(places):
            direct.take(self._arena, places - bounds[0], addresses, lengths)
            if (self._arena.serials_at(addresses) != serials).any():
                raise MovedError
        direct.flush()
