"""The Linux calls that some builds of Python leave out.

conda-forge's and uv's Pythons are built against an old C library, so they lack memory files, seals, process
descriptors and reads that never wait, although the kernel has them all. Every build goes through the C library here.
"""

import ctypes
import fcntl
import os
from collections.abc import Sequence

SEAL_SHRINK, SEAL_GROW, SEAL_WRITE, SEAL_FUTURE_WRITE = 0x2, 0x4, 0x8, 0x10

_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_RWF_NOWAIT = 0x8
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 0x1, 0x2
# The C library names these two only from glibc 2.36. Their numbers are the same on every processor.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.preadv2.restype = ctypes.c_ssize_t
_libc.preadv2.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int
_libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def checked(result: int) -> int:
    """Return the result of a C call, or raise its `errno` if that is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*numbers: int) -> int:
    return checked(_libc.syscall(*map(ctypes.c_long, numbers)))


def memory_file(name: str) -> int:
    """Create an empty file in memory (a memfd) that can be sealed, and return its descriptor."""
    return checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def add_seals(fd: int, seals: int) -> None:
    fcntl.fcntl(fd, _F_ADD_SEALS, seals)


def has_seals(fd: int, seals: int) -> bool:
    """Say whether the file has all of these seals. Only a memory file can have any."""
    try:
        return fcntl.fcntl(fd, _F_GET_SEALS) & seals == seals
    except OSError:
        return False


def open_process(pid: int) -> int:
    """Return a descriptor (a pidfd) that always means this process, and becomes readable when the process ends."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def signal_process(process_fd: int, number: int) -> None:
    """Send a signal to the process that `open_process` opened."""
    _syscall(_SYS_PIDFD_SEND_SIGNAL, process_fd, number, 0, 0)


def punch_hole(fd: int, position: int, length: int) -> None:
    """Turn a range of a file into zeros, and give its whole blocks back to the filesystem."""
    checked(_libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, position, length))


def read_cached(fd: int, buffers: Sequence[memoryview | bytearray], position: int) -> int:
    """Fill the buffers from the page cache alone, and return how many bytes it had.

    This raises `OSError` where the first page is not cached, or where the filesystem cannot tell.
    """
    starts = [(ctypes.c_char.from_buffer(buffer), len(buffer)) for buffer in buffers if len(buffer)]
    words = [word for start, length in starts for word in (ctypes.addressof(start), length)]
    return checked(_libc.preadv2(fd, (ctypes.c_size_t * len(words))(*words), len(starts), position, _RWF_NOWAIT))
