"""The format of a disk segment, and the one routine that reads and verifies it, for the daemon and for clients.

An extent is stored as its bytes, then a 64-bit XXH3 for each 16 KiB page of them. The hashes are
seeded with the extent's key and the page's number, so the right bytes in the wrong place fail too.
`_native/batches.c` does the same work for a whole batch without the GIL, and tests hold the two to each other.
"""

import contextlib
import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache import _native
from tiercache._base import linux
from tiercache._base.ranges import Ints, ints
from tiercache._base.units import KIB

PAGE_BYTES = 16 * KIB
TABLE_ROWS = 11
_KEY_BYTES = 24
_PROBES = 4
_OPEN_FILES = 32
_STRETCH = 64
_NO_ADDRESSES = ints([])
_hash = xxhash.xxh3_64_intdigest


def _hash_address() -> int:
    """Return where the C function behind `_hash` is, or 0 for a build of xxhash that does not export it."""
    library = ctypes.CDLL(sys.modules[_hash.__module__].__file__)
    functions = (getattr(library, f"XXH3_64bits_withSeed{kind}", None) for kind in ("_dispatch", ""))
    return next((ctypes.cast(found, ctypes.c_void_p).value or 0 for found in functions if found), 0)


_HASH_ADDRESS = _hash_address()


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


def _checksums(key: bytes, views: Sequence[memoryview], first_page: int) -> bytes:
    sums = [_hash(page, seed) for seed, page in enumerate(_pages(views), (_hash(key) >> 1) + first_page)]
    return struct.pack(f"<{len(sums)}Q", *sums)


def checksums_of(keys: Sequence[bytes], extents: Sequence[Sequence[memoryview]]) -> bytes:
    """Return the checksums that are stored behind these extents, end to end. Each extent is given in parts."""
    if _native.compiled and _HASH_ADDRESS:
        counts, views = ints(list(map(len, extents))), list(itertools.chain.from_iterable(extents))
        return _native.compiled.checksums(_HASH_ADDRESS, b"".join(keys), counts, views)
    return b"".join([_checksums(key, views, 0) for key, views in zip(keys, extents, strict=True)])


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
    directory_fd: int, table: Ints, count: int, buffer: memoryview | None = None, addresses: Ints = _NO_ADDRESSES
) -> list[bytes | int]:
    """Read the first `count` pieces of a `table_of`, and start the disk on some that follow. It blocks.

    Returns each piece's bytes, or else its `errno`, which is 0 for a piece that was read and does not verify.
    With a `buffer`, each piece is read to its address there, and one that verifies is returned empty.
    """
    table = np.ascontiguousarray(table[:, : count + 2 * _STRETCH])
    if _native.compiled and _HASH_ADDRESS:
        return _native.compiled.read_pieces(_HASH_ADDRESS, directory_fd, table, count, buffer or bytearray(), addresses)
    values: list[bytes | int] = []
    rows, keys = table[:8].T.tolist(), table[8:, :count].T.tobytes()
    with contextlib.closing(_OpenSegments(directory_fd)) as files:
        _start_reading(files, rows[:_STRETCH])
        for number, row in enumerate(rows[:count]):
            if not number % _STRETCH:
                _start_reading(files, rows[number + _STRETCH : number + 2 * _STRETCH])
            key = keys[number * _KEY_BYTES : (number + 1) * _KEY_BYTES]
            try:
                values.append(_read(files[row[0]], row, key, buffer and buffer[addresses[number] :][: row[-1]]))
            except OSError as error:
                values.append(error.errno or 0)
    return values


def _read(fd: int, row: list[int], key: bytes, into: memoryview | None) -> bytes | int:
    _, pages_at, pages_bytes, sums_at, sums_bytes, first_page, skip, length = row
    if into is None:
        pages = os.pread(fd, pages_bytes, pages_at)
        views, read_bytes = [memoryview(pages)], len(pages)
    else:
        before, after = memoryview(bytearray(skip)), memoryview(bytearray(pages_bytes - skip - length))
        pages, views = b"", [view for view in (before, into, after) if view]
        read_bytes = os.preadv(fd, views, pages_at)
    if read_bytes < pages_bytes or _checksums(key, views, first_page) != os.pread(fd, sums_bytes, sums_at):
        return 0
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
