"""The format of a disk segment, and the one routine that reads and verifies it, for the daemon and for clients.

An extent is stored as its bytes, then a 64-bit XXH3 for each 16 KiB page of them. The hashes are
seeded with the extent's key and the page's number, so the right bytes in the wrong place fail too.
"""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base import linux
from tiercache._base.ranges import Ints
from tiercache._base.units import KIB

PAGE_BYTES = 16 * KIB
TABLE_ROWS = 11
_KEY_BYTES = 24
_PROBES = 4
_OPEN_FILES = 32
_STRETCH = 64
_hash = xxhash.xxh3_64_intdigest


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


def checksums_of(key: bytes, views: Sequence[memoryview], first_page: int = 0) -> bytes:
    """Return the stored checksums of an extent's pages from `first_page` on, whose bytes are `views`."""
    first_seed = (_hash(key) >> 1) + first_page
    if len(views) == 1:  # nearly always, and then no page spans two views
        starts = enumerate(range(0, len(view := views[0]), PAGE_BYTES), first_seed)
        sums = [_hash(view[start : start + PAGE_BYTES], seed) for seed, start in starts]
    else:
        sums = [_hash(page, seed) for seed, page in enumerate(_pages(views), first_seed)]
    return struct.pack(f"<{len(sums)}Q", *sums)


def open_segment(directory_fd: int, generation: int, flags: int) -> int:
    return os.open(f"{generation:08x}.segment", flags | os.O_NOFOLLOW, 0o600, dir_fd=directory_fd)


def table_of(
    keys: NDArray[np.bytes_], generations: Ints, positions: Ints, extent_bytes: Ints, skipped: Ints, lengths: Ints
) -> Ints:
    """Return the locations of pieces that start `skipped` bytes into the extents at `positions` of their segments.

    Each column is a piece. Its rows: the segment's generation; where the whole pages around the piece start, and their
    length; the same for their checksums; the first page's number; the piece's start in those pages, and its length;
    and its extent's key, in three words.
    """
    first, end = skipped // PAGE_BYTES, -(-(skipped + lengths) // PAGE_BYTES)
    start = first * PAGE_BYTES
    pages = positions + start, np.minimum(end * PAGE_BYTES, extent_bytes) - start
    sums = positions + extent_bytes + 8 * first, 8 * (end - first)
    words = keys.view(np.int64).reshape(-1, 3).T
    return np.array([generations, *pages, *sums, first, skipped - start, lengths, *words], np.int64)


class _OpenSegments(dict[int, int]):
    """Descriptors by generation, of which only a few stay open."""

    def __init__(self, directory_fd: int) -> None:
        self._directory_fd = directory_fd

    def __missing__(self, generation: int) -> int:
        if len(self) >= _OPEN_FILES:
            os.close(self.popitem()[1])
        self[generation] = fd = open_segment(self._directory_fd, generation, os.O_RDONLY)
        return fd

    def close(self) -> None:
        while self:
            os.close(self.popitem()[1])


def read_verified(
    directory_fd: int, table: Ints, count: int, buffers: Sequence[memoryview] = ()
) -> tuple[list[bytes | None], dict[int, OSError]]:
    """Read the first `count` pieces of a `table_of`, and start the disk on some that follow. It blocks.

    Returns each piece's bytes, or None where it does not verify, and the errors of segments by generation.
    With `buffers`, each piece is read into its own, and one that verifies is returned empty.
    """
    values: list[bytes | None] = [None] * count
    rows, keys, errors = table[:8, : count + 2 * _STRETCH].T.tolist(), table[8:, :count].T.tobytes(), {}
    with contextlib.closing(_OpenSegments(directory_fd)) as files:
        _start_reading(files, rows[:_STRETCH])
        for number, row in enumerate(rows[:count]):
            if not number % _STRETCH:
                _start_reading(files, rows[number + _STRETCH : number + 2 * _STRETCH])
            key = keys[number * _KEY_BYTES : (number + 1) * _KEY_BYTES]
            try:
                values[number] = _read(files[row[0]], row, key, buffers[number] if buffers else None)
            except OSError as error:
                errors[row[0]] = error.with_traceback(None)
    return values, errors


def _read(fd: int, row: list[int], key: bytes, into: memoryview | None) -> bytes | None:
    _, pages_at, pages_bytes, sums_at, sums_bytes, first_page, skip, length = row
    if into is None:
        pages = os.pread(fd, pages_bytes, pages_at)
        views, read_bytes = [memoryview(pages)], len(pages)
    else:
        before, after = memoryview(bytearray(skip)), memoryview(bytearray(pages_bytes - skip - length))
        pages, views = b"", [view for view in (before, into, after) if view]
        read_bytes = os.preadv(fd, views, pages_at)
    if read_bytes < pages_bytes or checksums_of(key, views, first_page) != os.pread(fd, sums_bytes, sums_at):
        return None
    return pages[skip : skip + length]


def _start_reading(files: _OpenSegments, rows: list[list[int]]) -> None:
    """Put all of the reads in flight at once, unless a few of them show that the page cache has them."""
    with contextlib.suppress(OSError):  # not cached, or the filesystem cannot tell
        for generation, pages_at, pages_bytes, *_ in rows[:: len(rows) // _PROBES + 1]:
            linux.read_cached(files[generation], [bytearray(1)], pages_at + pages_bytes // 2)
        return
    with contextlib.suppress(OSError):  # the read itself meets any real error
        for generation, pages_at, pages_bytes, sums_at, sums_bytes, *_ in rows:
            if sums_at < pages_at + pages_bytes + PAGE_BYTES:
                pages_bytes = sums_at + sums_bytes - pages_at
            else:
                os.posix_fadvise(files[generation], sums_at, sums_bytes, os.POSIX_FADV_WILLNEED)
            os.posix_fadvise(files[generation], pages_at, pages_bytes, os.POSIX_FADV_WILLNEED)
