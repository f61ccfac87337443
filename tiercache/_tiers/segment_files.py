"""Segment files: checksummed writes and verified reads. Everything here blocks.

An extent is stored as its bytes, then a 64-bit XXH3 for each 16 KiB page of them. The hashes are
seeded with the extent's key and the page's number, so the right bytes in the wrong place fail too.
Nothing is synced: what a crash loses fails its checksum and is fetched again.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from tiercache._base import linux
from tiercache._base.units import KIB
from tiercache._tiers.writing import Writer

PAGE_BYTES = 16 * KIB
_NAME = re.compile(r"([0-9a-f]{8})\.segment")
_hash = xxhash.xxh3_64_intdigest


def footprint(length: int) -> int:
    return length + 8 * -(-length // PAGE_BYTES)


class Location(NamedTuple):
    """Where an extent is stored."""

    generation: int
    position: int
    length: int
    key: bytes


Read = tuple[Location, int, memoryview]


def _pages(views: Sequence[memoryview]) -> Iterator[bytes | memoryview]:
    carried = b""
    for view in views:
        if carried:
            wanted = PAGE_BYTES - len(carried)
            carried, view = carried + view[:wanted], view[wanted:]
            if len(carried) < PAGE_BYTES:
                continue
            yield carried
        whole = len(view) - len(view) % PAGE_BYTES if view is not views[-1] else len(view)
        for start in range(0, whole, PAGE_BYTES):
            yield view[start : start + PAGE_BYTES]
        carried = bytes(view[whole:])
    if carried:
        yield carried


def page_checksums(key: bytes, first_page: int, views: Sequence[memoryview]) -> bytes:
    first_seed = (_hash(key) >> 1) + first_page
    if len(views) == 1:  # nearly always, and then no page spans two views
        starts = enumerate(range(0, len(view := views[0]), PAGE_BYTES), first_seed)
        sums = [_hash(view[start : start + PAGE_BYTES], seed) for seed, start in starts]
    else:
        sums = [_hash(page, seed) for seed, page in enumerate(_pages(views), first_seed)]
    return struct.pack(f"<{len(sums)}Q", *sums)


def checksums_of(key: bytes, views: Sequence[memoryview]) -> bytes:
    """What follows an extent's bytes."""
    return page_checksums(key, 0, views)


def open_segment(directory_fd: int, generation: int, flags: int) -> int:
    return os.open(f"{generation:08x}.segment", flags | os.O_NOFOLLOW, 0o600, dir_fd=directory_fd)


def _room_bytes(status: os.stat_result) -> int:
    return min(-(-status.st_size // 4096) * 4096, status.st_blocks * 512)


class SegmentFiles:
    """Paths are relative to the directory as it was opened, so a replaced one is never written."""

    def __init__(self, directory: Path) -> None:
        self._path, self._directory = directory, -1
        self._writer = Writer()

    def open(self) -> None:
        """Make the directory if need be, and use it from now on."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory, old = os.open(self._path, os.O_DIRECTORY), self._directory
        if old < 0:
            self._directory = directory
        else:  # in place, since other threads may be reading
            os.dup2(directory, old, inheritable=False)
            os.close(directory)

    def close(self) -> None:
        directory, self._directory = self._directory, -1
        if directory >= 0:
            os.close(directory)

    def is_missing(self) -> bool:
        return self._directory < 0 or not os.fstat(self._directory).st_nlink

    def sizes(self) -> dict[int, int]:
        """The room that each segment takes, by generation. Files of other names are not ours."""
        with os.scandir(self._directory) as entries:
            named = ((_NAME.fullmatch(entry.name), entry) for entry in entries)
            return {int(match[1], 16): _room_bytes(entry.stat()) for match, entry in named if match}

    def wipe(self, generation: int, gaps: Sequence[tuple[int, int]]) -> int:
        """Erase a segment's bytes at each position and length. Returns the room that it then takes."""
        fd = self._open(generation, os.O_WRONLY)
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
            os.unlink(f"{generation:08x}.segment", dir_fd=self._directory)

    def _open(self, generation: int, flags: int) -> int:
        return open_segment(self._directory, generation, flags)

    @property
    def directory_fd(self) -> int:
        return self._directory

    def write(
        self,
        generation: int,
        extents: Sequence[tuple[Location, Sequence[memoryview], bytes | None]],
        may_wait: bool = True,
    ) -> None:
        """Write one segment's extents, which are sorted by position; neighbours share a system call."""
        fd = self._open(generation, os.O_WRONLY | os.O_CREAT)
        try:
            buffers: list[bytes | memoryview] = []
            start = end = 0
            for where, views, sums in extents:
                if where.position != end:
                    self._writer.write(fd, buffers, start, may_wait)
                    buffers, start = [], where.position
                buffers += [*views, sums or checksums_of(where.key, views)]
                end = where.position + footprint(where.length)
            self._writer.write(fd, buffers, start, may_wait)
        finally:
            os.close(fd)

    def read(self, generation: int, reads: Sequence[Read], may_wait: bool = True) -> list[bool | None]:
        """Fill each read's buffer from so far into its extent, and say whether the bytes verified.

        Unless it `may_wait`, a read that the page cache cannot fill is only started, and gives None.
        So one thread keeps many in flight.
        """
        fd = self._open(generation, os.O_RDONLY)
        try:
            return [_read(fd, *read, may_wait) for read in reads]
        finally:
            os.close(fd)


def _read(fd: int, where: Location, skip: int, into: memoryview, may_wait: bool) -> bool | None:
    first_page, before = divmod(skip, PAGE_BYTES)
    end_page = -(-(skip + len(into)) // PAGE_BYTES)
    after = min(end_page * PAGE_BYTES, where.length) - skip - len(into)
    views = [into]
    if before:
        views.insert(0, memoryview(bytearray(before)))
    if after:
        views.append(memoryview(bytearray(after)))
    start, size_bytes = where.position + skip - before, before + len(into) + after
    sums_at = where.position + where.length
    if start + size_bytes == sums_at:  # the checksums follow, so one call reads them too
        stored = bytearray(8 * end_page)
        is_whole = _fill(fd, [*views, stored], start, size_bytes + len(stored), may_wait)
        del stored[: 8 * first_page]
    else:
        stored = bytearray(8 * (end_page - first_page))
        is_whole = _fill(fd, views, start, size_bytes, may_wait)
        is_whole &= _fill(fd, [stored], sums_at + 8 * first_page, len(stored), may_wait)
    if not is_whole:
        return False if may_wait else None
    return page_checksums(where.key, first_page, views) == stored


def _fill(fd: int, buffers: Sequence[memoryview | bytearray], position: int, size_bytes: int, may_wait: bool) -> bool:
    if may_wait:
        return os.preadv(fd, buffers, position) == size_bytes
    try:
        if linux.read_cached(fd, buffers, position) == size_bytes:
            return True
    except OSError:  # not cached, or the filesystem cannot tell; a read that waits will meet any real error
        pass
    os.posix_fadvise(fd, position, size_bytes, os.POSIX_FADV_WILLNEED)
    return False
