"""Writing runs of bytes to a file: long ones straight to the device, where the filesystem allows. It blocks.

What is written has just entered the RAM tier, so the page cache would only hold it twice, and take several times
the CPU to do so. But the page cache does ride out a disk that is slower than the store for a while.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Sequence

import numpy as np

from tiercache import _native
from tiercache._base.mapping import huge_buffer
from tiercache._base.units import KIB, MIB

_MAX_BUFFERS = 1024
_LEAST_DIRECT_BYTES = 256 * KIB
_STAGE_BYTES = 4 * MIB

Buffer = bytes | memoryview


def _split(buffers: Sequence[Buffer], size_bytes: int) -> tuple[list[Buffer], list[Buffer]]:
    """Split buffers into their first `size_bytes` bytes and the rest."""
    for count, buffer in enumerate(buffers):
        if size_bytes < len(buffer):
            return [*buffers[:count], buffer[:size_bytes]], [buffer[size_bytes:], *buffers[count + 1 :]]
        size_bytes -= len(buffer)
    return list(buffers), []


def _write_all(fd: int, buffers: Sequence[Buffer], position: int) -> None:
    while any(buffers):
        written = os.pwritev(fd, buffers[:_MAX_BUFFERS], position)
        position, buffers = position + written, _split(buffers, written)[1]


class Writer:
    """Writes to files, with `O_DIRECT` for long writes. Only one thread may use it."""

    def __init__(self) -> None:
        self._stage: memoryview | None = None
        self._is_refused = False

    def write(self, fd: int, buffers: Sequence[Buffer], position: int, may_wait: bool) -> None:
        """Write the buffers at `position`. With `may_wait`, the whole pages of a long write bypass the page cache."""
        size_bytes = sum(map(len, buffers))
        if may_wait and size_bytes >= _LEAST_DIRECT_BYTES:
            end, head_bytes = position + size_bytes, -position % mmap.PAGESIZE
            head, buffers = _split(buffers, head_bytes)
            _write_all(fd, head, position)
            position += head_bytes
            while not self._is_refused and (step := min(_STAGE_BYTES, end - end % mmap.PAGESIZE - position)):
                pages, buffers = _split(buffers, step)
                if not self._write_direct(fd, pages, position):
                    _write_all(fd, pages, position)
                position += step
        _write_all(fd, buffers, position)

    def _write_direct(self, fd: int, pages: list[Buffer], position: int) -> bool:
        """The device takes only aligned memory, so they are copied there first."""
        self._stage = stage = self._stage or huge_buffer(_STAGE_BYTES)
        filled = 0
        if _native.compiled:
            filled = _native.compiled.join_into(stage, pages)
        else:
            for buffer in pages:
                np.asarray(stage)[filled : filled + len(buffer)] = np.frombuffer(buffer, np.uint8)  # without the GIL
                filled += len(buffer)
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            return os.pwritev(fd, [stage[:filled]], position) == filled
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            self._is_refused = True
            return False
        finally:
            fcntl.fcntl(fd, fcntl.F_SETFL, flags)
