"""Where a read's bytes lie, and the one routine that copies them from there into a sink.

The daemon answers a read with locations, in the RAM arena or in disk segments. A `Copier` copies them at once, under
the daemon's lease, or later without one, from the `SavedLocations` of a deferred copy.
A piece's position is where it belongs in the read's ranges laid end to end.
"""

import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._client.arena import Arena
from tiercache._client.sinks import Sink, Slices
from tiercache._protocol import segments


class InRam(NamedTuple):
    """Pieces of the arena. Without a lease, they hold only while their segments have these `generations`."""

    arena: Arena
    positions: Ints
    addresses: Ints
    lengths: Ints
    generations: Ints | None = None


class OnDisk(NamedTuple):
    """Pieces of segment files, which hold if they verify. `table` may go on to the pieces that will be read next."""

    directory_fd: int
    positions: Ints
    table: Ints


class Copier:
    """Copies one read into a sink that has started. Call `flush` after the last locations.

    Most sinks work fastest on a whole read, so pieces from disk are held back, and joined with the next ones from RAM.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._positions: list[int] = []
        self._values: list[bytes | memoryview] = []

    def copy(self, locations: InRam | OnDisk) -> bool:
        """Copy the pieces, and say whether they still held. Pieces on disk reach the sink only if all of them did."""
        if isinstance(locations, OnDisk):
            return self._read(locations)
        arena, positions, addresses, lengths, generations = locations
        if self._values:
            memory, bounds = memoryview(arena), np.stack([addresses, addresses + lengths], 1).tolist()
            self._positions += positions.tolist()
            self._values += [memory[start:stop] for start, stop in bounds]
            self.flush()
        else:
            self._sink.take(arena, positions, addresses, lengths)
        return generations is None or not (arena.generations_at(addresses) != generations).any()

    def _read(self, locations: OnDisk) -> bool:
        if isinstance(self._sink, SavedLocations):
            return self._sink.save_on_disk(locations)
        self.flush()
        directory_fd, positions, table = locations
        outcomes = segments.read_verified(directory_fd, table, len(positions))
        if len(values := [value for value in outcomes if isinstance(value, bytes)]) < len(positions):
            return False
        if isinstance(self._sink, Slices) and self._sink.is_uncut:
            self._sink.put(positions, ints(list(map(len, values))), values)
        else:
            self._positions, self._values = positions.tolist(), list(values)
        return True

    def flush(self) -> None:
        """Give the sink the pieces that were held back."""
        if self._values:
            positions, lengths = ints(self._positions), ints(list(map(len, self._values)))
            joined, self._positions, self._values = b"".join(self._values), [], []
            self._sink.take(joined, positions, starts_of(lengths)[:-1], lengths)


def _sorted(table: Ints) -> Ints:
    """Sort a table whose columns are pieces by the positions in its first row."""
    ordered: Ints = table.take(table[0].argsort(kind="stable"), axis=1)
    return ordered


class SavedLocations:
    """A sink that copies nothing, and saves where `ranges` lie. Any thread may then copy some of them.

    It does not keep the arena mapped, or a loader that waits would hold all the RAM of a daemon that has gone.
    """

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._starts = ranges, starts_of(ranges.lengths)
        self._parts: list[SavedLocations] = []
        """The reads that it was joined from, which keep their directory open."""

    def start(self, lengths: Ints) -> None:
        self._arena: weakref.ref[Arena] | None = None
        self._in_ram, self._on_disk = np.empty((4, 0), np.int64), np.empty((1 + segments.TABLE_ROWS, 0), np.int64)
        self._directory_fd = -1

    @classmethod
    def interleaved(cls, parts: list["SavedLocations"], width: int) -> "SavedLocations":
        """Join reads whose ranges all have `width` bytes, and are tagged with their numbers in the whole."""

        def joined(tables: list[Ints]) -> Ints:
            table = np.hstack(tables)
            firsts = starts_of(ints([len(part._ranges) for part in parts]))[:-1]
            rows = table[0] // width
            table[0] += (tags[rows + firsts.repeat([one.shape[1] for one in tables])] - rows) * width
            return _sorted(table)

        tags = np.concatenate([part._ranges.tags for part in parts])
        whole = cls(Ranges.of(0 * tags, 0 * tags, np.full_like(tags, width)))
        whole._in_ram, whole._on_disk = joined([p._in_ram for p in parts]), joined([p._on_disk for p in parts])
        whole._parts, whole._directory_fd = parts, max(part._directory_fd for part in parts)
        # Addresses in the arenas of two daemons cannot be told apart, so neither is used.
        arenas = [part._arena for part in parts if part._arena]
        whole._arena = arenas[0] if arenas and all(arena() is arenas[0]() for arena in arenas) else None
        return whole

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        assert isinstance(arena, Arena)
        pieces = np.stack([positions, addresses, lengths, arena.generations_at(addresses)])
        self._arena, self._in_ram = weakref.ref(arena), _sorted(np.hstack([self._in_ram, pieces]))

    def save_on_disk(self, locations: OnDisk) -> bool:
        """Save locations on disk, or return False where this process has no descriptor left for their directory."""
        if not self.is_partly_on_disk:
            try:
                self._directory_fd = os.dup(locations.directory_fd)
            except OSError:
                return False
            weakref.finalize(self, os.close, self._directory_fd).atexit = False
        self._on_disk = _sorted(np.hstack([self._on_disk, np.vstack([locations.positions, locations.table])]))
        return True

    @property
    def is_partly_on_disk(self) -> bool:
        return self._directory_fd >= 0

    def copy(self, first: int, end: int, sink: Sink) -> bool:
        """Give `sink` the ranges from number `first` until `end`. If it returns False, do not use what was copied."""
        bounds, copier = (int(self._starts[first]), int(self._starts[end])), Copier(sink)
        sink.start(self._ranges.lengths[first:end])
        if self.is_partly_on_disk:
            start, stop = self._on_disk[0].searchsorted(bounds).tolist()
            positions = self._on_disk[0, start:stop] - bounds[0]
            if not copier.copy(OnDisk(self._directory_fd, positions, self._on_disk[1:, start:])):
                return False
        start, stop = self._in_ram[0].searchsorted(bounds).tolist()
        if start == stop:
            copier.flush()
            return True
        positions, addresses, lengths, generations = self._in_ram[:, start:stop]
        return self._copy_from_ram(copier, positions - bounds[0], addresses, lengths, generations)

    def copy_bytes(self, start: int, end: int, sink: Sink) -> bool:
        """Like `copy`, for the bytes between two positions, as one range. Nothing may lie on disk."""
        assert not self.is_partly_on_disk
        first, after = self._in_ram[0].searchsorted((start + 1, end)).tolist()
        positions, addresses, lengths, generations = self._in_ram[:, first - 1 : after]
        starts, ends = np.maximum(positions, start), np.minimum(positions + lengths, end)
        sink.start(ints([end - start]))
        return self._copy_from_ram(
            Copier(sink), starts - start, addresses + starts - positions, ends - starts, generations
        )

    def _copy_from_ram(self, copier: Copier, *columns: Ints) -> bool:
        arena = self._arena() if self._arena else None
        return arena is not None and copier.copy(InRam(arena, *columns))
