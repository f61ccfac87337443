"""A client's map of the RAM tier, and copying from it after the lease has ended.

A segment's bytes never change while it keeps its serial, and the arena ends with each segment's present one.
So a copy is right if, once it is made, its segments still have the serials that they had under the lease.
"""

import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._client.sinks import Sink


class MovedError(Exception):
    """The bytes are no longer where they were found. What was copied must not be used."""


class Arena(mmap.mmap):
    _segment_bytes: int
    _serials: NDArray[np.uint32]

    @classmethod
    def of(cls, fd: int, size_bytes: int, segment_bytes: int) -> "Arena":
        arena, slots = cls(fd, size_bytes, prot=mmap.PROT_READ), size_bytes // segment_bytes
        table = mmap.mmap(fd, 4 * slots, prot=mmap.PROT_READ, offset=size_bytes + -size_bytes % mmap.PAGESIZE)
        arena._segment_bytes, arena._serials = segment_bytes, np.frombuffer(table, np.uint32)
        return arena

    def serials_at(self, addresses: Ints) -> NDArray[np.uint32]:
        fence = threading.Lock()
        for _ in range(2):  # releasing and then acquiring keeps any processor from looking before it has copied
            with fence:
                pass
        return self._serials[addresses // self._segment_bytes]


class Places:
    """A sink that copies nothing, and notes where `ranges` lie. Any thread may then copy some of them."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._starts = ranges, starts_of(ranges.lengths)

    def start(self, lengths: Ints) -> None:
        self._arena: Arena | None = None
        self._pieces = np.empty((4, 0), np.int64)

    def take(self, arena: mmap.mmap | bytes, places: Ints, addresses: Ints, lengths: Ints) -> None:
        assert isinstance(arena, Arena)
        pieces = np.hstack([self._pieces, np.stack([places, addresses, lengths, arena.serials_at(addresses)])])
        self._arena, self._pieces = arena, pieces.take(pieces[0].argsort(kind="stable"), axis=1)

    def copy(self, first: int, ranges: Ranges, sink: Sink) -> None:
        """Give `sink` the ranges that start with number `first`, or raise `MovedError`."""
        end = first + len(ranges)
        if not ranges.equals(self._ranges[first:end]):
            raise MovedError
        start, stop = self._pieces[0].searchsorted(self._starts[[first, end]]).tolist()
        sink.start(ranges.lengths)
        if self._arena is not None and start < stop:
            places, addresses, lengths, serials = self._pieces[:, start:stop]
            sink.take(self._arena, places - self._starts[first], addresses, lengths)
            if (self._arena.serials_at(addresses) != serials).any():
                raise MovedError
