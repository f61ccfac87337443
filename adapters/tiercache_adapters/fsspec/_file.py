"""An open object, with what fsspec's users expect of a file."""

import dataclasses
import io
import sys
import threading
from types import SimpleNamespace
from typing import Any

from tiercache import Cache, ObjectInfo
from tiercache._client.files import BUFFER_BYTES


@dataclasses.dataclass
class _Seek:
    position: int
    is_displaced: bool = False


class File(io.BufferedReader):
    """An open object. It keeps to the version that was opened, and so does its pickle.

    DuckDB calls `seek` and then `read` from several threads at once, and trusts the GIL to keep each pair together.
    It doesn't, so a `read` goes back to its caller's seek if another caller's came between them. Each thread that
    Python did not start is a caller. Python's own threads are one caller, since they may take turns with a file.
    """

    def __init__(self, fs: Any, path: str, cache: Cache, info: ObjectInfo, position: int = 0) -> None:
        super().__init__(cache.client.open_file(info), BUFFER_BYTES)
        self.fs, self.path, self.full_name, self.size = fs, path, path, info.size
        self._cache, self._info = cache, info
        self._lock, self._python, self._native = threading.Lock(), SimpleNamespace(), threading.local()
        self._latest: _Seek | None = None
        super().seek(position)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return File, (self.fs, self.path, self._cache, self._info, self.tell())

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        caller = self._python if sys._getframe().f_back else self._native
        with self._lock:
            caller.seek = self._latest = _Seek(self._move(offset, whence))
            return self._latest.position

    def read(self, size: int | None = -1, /) -> bytes:
        caller = self._python if sys._getframe().f_back else self._native
        with self._lock:
            seek = vars(caller).pop("seek", None)
            if seek is None:  # the file is being read in turns
                vars(self._python).clear()
            elif seek.is_displaced:
                self._move(seek.position, io.SEEK_SET)
            self._latest = None
            return self._read(size)

    def _move(self, offset: int, whence: int) -> int:
        before, position = self.tell(), super().seek(offset, whence)
        if self._latest and self._latest.position == before:
            self._latest.is_displaced = True
        return position

    def _read(self, size: int | None) -> bytes:
        if size is None or size < BUFFER_BYTES:
            return super().read(size)
        # The buffer would make two reads of it, which look like a scan, and a Parquet column would start read-ahead.
        size = min(size, max(0, self.size - self.tell()))
        data = self.read1(size)
        return data if len(data) == size else data + self.read1(size - len(data))
