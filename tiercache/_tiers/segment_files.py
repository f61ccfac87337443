"""Writing and deleting segment files, whose format `_protocol.segments` has. Everything here blocks.

Nothing is synced: what a crash loses fails its checksum and is fetched again.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tiercache._base import linux
from tiercache._protocol.segments import PAGE_BYTES, checksums_of, open_segment
from tiercache._tiers.writing import Writer

_NAME = re.compile(r"([0-9a-f]{8})\.segment")


def footprint(length: int) -> int:
    """Return the room that so many bytes take, with their checksums."""
    return length + 8 * -(-length // PAGE_BYTES)


class StoredExtent(NamedTuple):
    """Where an extent is stored."""

    generation: int
    position: int
    length: int
    key: bytes


def _room_bytes(status: os.stat_result) -> int:
    return min(-(-status.st_size // 4096) * 4096, status.st_blocks * 512)


class SegmentFiles:
    """The segment files of one directory. It keeps that directory open, so it never writes into a replacement."""

    def __init__(self, directory: Path) -> None:
        self._path, self.directory_fd = directory, -1
        self._writer = Writer()

    def open(self) -> None:
        """Make the directory if need be, and use it from now on."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory, old = os.open(self._path, os.O_DIRECTORY), self.directory_fd
        if old < 0:
            self.directory_fd = directory
        else:  # in place, since other threads may be reading
            os.dup2(directory, old, inheritable=False)
            os.close(directory)

    def close(self) -> None:
        directory, self.directory_fd = self.directory_fd, -1
        if directory >= 0:
            os.close(directory)

    def is_missing(self) -> bool:
        return self.directory_fd < 0 or not os.fstat(self.directory_fd).st_nlink

    def sizes(self) -> dict[int, int]:
        """The room that each segment takes, by generation. Files of other names are not ours."""
        with os.scandir(self.directory_fd) as entries:
            named = ((_NAME.fullmatch(entry.name), entry) for entry in entries)
            return {int(match[1], 16): _room_bytes(entry.stat()) for match, entry in named if match}

    def wipe(self, generation: int, gaps: Sequence[tuple[int, int]]) -> int:
        """Erase a segment's bytes at each position and length. Returns the room that it then takes."""
        fd = open_segment(self.directory_fd, generation, os.O_WRONLY)
        try:
            end = os.fstat(fd).st_size
            for position, length in gaps:
                if position < end:
                    linux.punch_hole(fd, position, min(length, end - position))
            return _room_bytes(os.fstat(fd))
        finally:
            os.close(fd)

    def delete(self, generation: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{generation:08x}.segment", dir_fd=self.directory_fd)

    def write(
        self,
        generation: int,
        extents: Sequence[tuple[StoredExtent, Sequence[memoryview]]],
        may_wait: bool = True,
    ) -> None:
        """Write one segment's extents, which are sorted by position; neighbours share a system call."""
        fd = open_segment(self.directory_fd, generation, os.O_WRONLY | os.O_CREAT)
        try:
            buffers: list[bytes | memoryview] = []
            start = end = 0
            sums = memoryview(checksums_of([where.key for where, _ in extents], [views for _, views in extents]))
            for where, views in extents:
                if where.position != end:
                    self._writer.write(fd, buffers, start, may_wait)
                    buffers, start = [], where.position
                end, sums_bytes = where.position + footprint(where.length), footprint(where.length) - where.length
                buffers += [*views, sums[:sums_bytes]]
                sums = sums[sums_bytes:]
            self._writer.write(fd, buffers, start, may_wait)
        finally:
            os.close(fd)
