"""An open object, with what fsspec's users expect of a file."""

import io
from typing import Any

from tiercache import Cache, ObjectInfo
from tiercache._client.files import BUFFER_BYTES


class File(io.BufferedReader):
    """An open object. It keeps to the version that was opened, and so does its pickle."""

    def __init__(self, fs: Any, path: str, cache: Cache, info: ObjectInfo, position: int = 0) -> None:
        super().__init__(cache.client.open_file(info), BUFFER_BYTES)
        self.fs, self.path, self.full_name, self.size = fs, path, path, info.size
        self._cache, self._info = cache, info
        self.seek(position)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return File, (self.fs, self.path, self._cache, self._info, self.tell())

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < BUFFER_BYTES:
            return super().read(size)
        # The buffer would make two reads of it, which look like a scan, and a Parquet column would start read-ahead.
        size = min(size, max(0, self.size - self.tell()))
        data = self.read1(size)
        return data if len(data) == size else data + self.read1(size - len(data))
