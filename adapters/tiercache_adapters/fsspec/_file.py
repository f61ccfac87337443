"""An open object, with what fsspec's users expect of a file."""

import dataclasses
import io
import sys
import threading
from typing import Any

from tiercache import Cache, ObjectInfo
from tiercache._client.files import BUFFER_BYTES


@dataclasses.dataclass
class _Seek:
    position: int
    is_native: bool
    """Whether it came from a thread that Python did not start, which has no frame above the call."""
    is_displaced: bool = False


class File(io.BufferedReader):
    """An open object. It keeps to the version that was opened, and so does its pickle.

    DuckDB calls `seek(position)` and then `read` from several threads at once, and trusts the GIL to keep each pair
    together. It does not, so a `read` goes back to its thread's seek if such a pair has come between them. All other
    threads share one position as usual: Python's own, and those of pyarrow, which pass `whence`.
    """

    def __init__(self, fs: Any, path: str, cache: Cache, info: ObjectInfo, position: int = 0) -> None:
        super().__init__(cache.client.open_file(info), BUFFER_BYTES)
        self.fs, self.path, self.full_name, self.size = fs, path, path, info.size
        self._cache, self._info, self._lock = cache, info, threading.Lock()
        self._unread: dict[int, _Seek] = {}
        """Each thread's seek that it has not read from yet."""
        super().seek(position)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return File, (self.fs, self.path, self._cache, self._info, self.tell())

    def seek(self, offset: int, whence: int | None = None, /) -> int:
        is_native = sys._getframe().f_back is None
        with self._lock:
            if whence is not None:
                self._unread.clear()
                return super().seek(offset, whence)
            self._unread[threading.get_ident()] = _Seek(position := self._move(offset, is_native), is_native)
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            if (seek := self._unread.pop(threading.get_ident(), None)) is None:  # threads take turns with the file
                self._unread.clear()
            elif seek.is_displaced:
                self._move(seek.position, seek.is_native)
            return self._read(size)

    def _move(self, offset: int, is_native: bool) -> int:
        before, position = self.tell(), super().seek(offset)
        for seek in self._unread.values():
            seek.is_displaced |= seek.position == before and (is_native or seek.is_native)
        return position

    def _read(self, size: int | None) -> bytes:
        if size is None or size < BUFFER_BYTES:
            return super().read(size)
        # The buffer would make two reads of it, which look like a scan, and a Parquet column would start read-ahead.
        size = min(size, max(0, self.size - self.tell()))
        data = self.read1(size)
        return data if len(data) == size else data + self.read1(size - len(data))
