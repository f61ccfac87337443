"""Reads of the disk tier as a table of numbers, which the daemon makes and a client carries out.

Each column is a piece. Its rows: the segment's generation; where the whole pages around the piece start, and their
length; the same for their checksums; the first page's number; the piece's start in those pages, and its length;
and its extent's key, in three words.
"""

import contextlib
import os

import numpy as np

from tiercache._base import linux
from tiercache._base.ranges import Ints
from tiercache._tiers.disk_reads import STRIDE
from tiercache._tiers.extents import KEY, Digests, Found, make_keys
from tiercache._tiers.segment_files import PAGE_BYTES, open_segment, page_checksums

TABLE_ROWS = 11
_PROBES = 4
_OPEN_FILES = 32
_STRETCH = 64


def table_of(found: Found, digests: Digests) -> Ints:
    extents, skipped, lengths = found.extents, found.skipped, found.pieces.lengths
    position, extent_bytes = extents["address"] % STRIDE, extents["length"].astype(np.int64)
    first, end = skipped // PAGE_BYTES, -(-(skipped + lengths) // PAGE_BYTES)
    start = first * PAGE_BYTES
    pages = position + start, np.minimum(end * PAGE_BYTES, extent_bytes) - start
    sums = position + extent_bytes + 8 * first, 8 * (end - first)
    keys = make_keys(digests, found.pieces.offsets - skipped).view(np.int64).reshape(-1, 3).T
    return np.vstack([extents["generation"], *pages, *sums, first, skipped - start, lengths, keys], dtype=np.int64)


class _Files(dict[int, int]):
    """Descriptors by generation, of which it keeps only a few open."""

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


def values_of(directory_fd: int, table: Ints, count: int) -> list[bytes] | None:
    """The first `count` pieces' bytes, or None unless all of them can be read, and verify. It blocks.

    The pieces after those will be read next, and some are started on.
    """
    values, rows, keys = [], table[:8, : count + 2 * _STRETCH].T.tolist(), table[8:, :count].T.tobytes()
    with contextlib.suppress(OSError), contextlib.closing(_Files(directory_fd)) as files:
        _start_reading(files, rows[:_STRETCH])
        for number, (generation, pages_at, pages_bytes, sums_at, sums_bytes, page, skip, length) in enumerate(
            rows[:count]
        ):
            if not number % _STRETCH:
                _start_reading(files, rows[number + _STRETCH : number + 2 * _STRETCH])
            fd, key = files[generation], keys[number * KEY.itemsize : (number + 1) * KEY.itemsize]
            pages, stored = os.pread(fd, pages_bytes, pages_at), os.pread(fd, sums_bytes, sums_at)
            if len(pages) < pages_bytes or page_checksums(key, page, [memoryview(pages)]) != stored:
                return None
            values.append(pages[skip : skip + length])
        return values
    return None


def _start_reading(files: _Files, rows: list[list[int]]) -> None:
    """Put all of the reads in flight at once, unless a few of them show that the page cache has them."""
    with contextlib.suppress(OSError):  # not cached, or the filesystem cannot tell
        for generation, pages_at, pages_bytes, *_ in rows[:: len(rows) // _PROBES + 1]:
            linux.read_cached(files[generation], [bytearray(1)], pages_at + pages_bytes // 2)
        return
    for generation, pages_at, pages_bytes, sums_at, sums_bytes, *_ in rows:
        if sums_at < pages_at + pages_bytes + PAGE_BYTES:
            pages_bytes = sums_at + sums_bytes - pages_at
        else:
            os.posix_fadvise(files[generation], sums_at, sums_bytes, os.POSIX_FADV_WILLNEED)
        os.posix_fadvise(files[generation], pages_at, pages_bytes, os.POSIX_FADV_WILLNEED)
