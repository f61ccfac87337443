"""A file object for a library, of which some parts are at hand."""

import bisect
import io
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class SparseFile(io.RawIOBase):
    """A file that reads from `parts`, which are offsets and their bytes, and calls `fetch` for anything else."""

    def __init__(self, size: int, parts: Iterable[tuple[int, bytes]], fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._parts, self._fetch = size, sorted(parts), fetch
        self._position = self.last_offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self.last_offset = start
        end = min(start + len(view), self._size) if start >= 0 else start
        while self._position < end:
            piece = self._piece(self._position, end)
            view[self._position - start : self._position - start + len(piece)] = piece
            self._position += len(piece)
        return self._position - start

    def _piece(self, start: int, end: int) -> bytes | memoryview:
        after = bisect.bisect_right(self._parts, start, key=lambda part: part[0])
        offset, data = self._parts[after - 1] if after else (0, b"")
        if start < offset + len(data):
            return memoryview(data)[start - offset : end - offset]
        end = min(end, self._parts[after][0]) if after < len(self._parts) else end
        return self._fetch(start, end - start)
