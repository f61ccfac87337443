"""An object as a seekable file. It stays with the version that was opened."""

import io
import operator
from typing import TYPE_CHECKING

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ranges
from tiercache._base.units import KIB, MIB
from tiercache._client.connector import Connector
from tiercache._client.sinks import Flat, Sink, Slices
from tiercache._client.stream import Expected, Stream
from tiercache._client.wanted import Wanted
from tiercache.errors import ConfigError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BUFFER_BYTES = 64 * KIB
_PROOF_BYTES = 256 * KIB
_STEP_BYTES = 2 * MIB
_MAX_BLOCK_BYTES = 8 * MIB
_MAX_AHEAD_BYTES = 256 * MIB


class ObjectFile(io.RawIOBase):
    """A raw file over one object. Once reads are sequential, it reads ahead a few times as much as they covered.

    Read-ahead is a plan whose steps are the file's own offsets. A call to the daemon costs as much as copying
    megabytes, so small sequential reads then come from a block, which grows in the same way.
    """

    mode = "rb"
    reads_ahead = True

    def __init__(self, connector: Connector, info: ObjectInfo) -> None:
        self.name, self._connector, self._info = info.url, connector, info
        self._position = self._last_end = self._streak_bytes = self._planned_end = 0
        self._stream: Stream | None = None
        self._block, self._block_start, self._room = memoryview(b""), 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        bases = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._info.size}
        if whence not in bases or bases[whence] + operator.index(offset) < 0:
            raise SeekError(f"cannot seek to {offset} (whence {whence}) in {self.name}")
        self._position = bases[whence] + operator.index(offset)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Fill the buffer, and return the count of bytes, which is short only at the end of the object."""
        view = memoryview(buffer).cast("B")
        count = self._read_some(view)
        return count + self._read_some(view[count:]) if 0 < count < len(view) else count

    def _read_some(self, view: memoryview) -> int:
        if not 0 <= self._position - self._block_start < len(self._block):
            block_bytes = min(self._streak_bytes // 4, _MAX_BLOCK_BYTES) if self._follows_on() else 0
            if 2 * len(view) > block_bytes:
                return self._read(len(view), Flat(view))
            self._read_block(block_bytes)
        part = self._block[self._position - self._block_start :][: len(view)]
        view[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _read_block(self, size_bytes: int) -> None:
        self._block, self._block_start = self._block[:0], self._position
        if len(self._room) < size_bytes:
            self._room = memoryview(bytearray(min(4 * size_bytes, _MAX_BLOCK_BYTES)))
        self._block = self._room[: self._read(size_bytes, Flat(self._room))]
        self._position = self._block_start

    def _follows_on(self) -> bool:
        return self._last_end <= self._position <= self._last_end + BUFFER_BYTES

    def readall(self) -> bytes:
        sink = Slices()
        return sink.result()[0] if self._read(self._info.size, sink) else b""

    def close(self) -> None:
        self._stop_reading_ahead()
        self._block = self._room = memoryview(b"")
        super().close()

    def _range(self, offset: int, length: int) -> Wanted:
        return Wanted([self._info], Ranges.of([0], [offset], [length]))

    def _read(self, length: int, sink: Sink) -> int:
        start = self._position
        length = min(length, self._info.size - start)
        if length <= 0:
            return 0
        if not self._follows_on():
            self._stop_reading_ahead()
        wanted, end = self._range(start, length), start + length
        if self._streak_bytes < _PROOF_BYTES:
            self._connector.run(lambda channel: channel.read(wanted, sink))
        else:
            self._stream = stream = self._stream or Stream(self._connector, self._connector.job_of_this_thread())
            self._plan_ahead(stream, start, end)
            stream.read(wanted, sink, step=start)
            stream.passed(0, end - 1)
        self._position = self._last_end = end
        self._streak_bytes += length if self.reads_ahead else 0
        return length

    def _plan_ahead(self, stream: Stream, start: int, end: int) -> None:
        ahead_bytes = min((2 if self._streak_bytes < 4 * MIB else 8) * self._streak_bytes, _MAX_AHEAD_BYTES)
        self._planned_end = max(self._planned_end, start)
        step_bytes = _STEP_BYTES if ahead_bytes < _MAX_AHEAD_BYTES else _MAX_BLOCK_BYTES
        while self._planned_end < min(end + ahead_bytes, self._info.size):
            length = min(step_bytes, self._info.size - self._planned_end)
            stream.expect(Expected(self._range(self._planned_end, length), 0, self._planned_end + length - 1))
            self._planned_end += length

    def _stop_reading_ahead(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._streak_bytes, self._planned_end = None, 0, 0


class SeekError(ConfigError, OSError):
    """A seek to an invalid position. It is an OSError too, as libraries expect of a file."""
