"""Descriptors of files that several processes map, with locks that show when the last process has closed them."""

import fcntl
import os
import weakref


class Descriptor:
    """An open file that is closed when nothing refers to it any more, so a thread may use it after a cancellation."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False  # threads and exit handlers may still use it

    def read_only(self) -> int:
        """Open the same file again, as `open_in_use` does."""
        return open_in_use(f"/proc/self/fd/{self.fd}")

    def try_write(self, data: bytes, offset: int) -> bool:
        """Write all of `data`, and say whether that worked."""
        try:
            write_at(self.fd, data, offset)
        except OSError:
            return False
        return True


def write_at(fd: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(fd, rest, offset)
        rest, offset = rest[count:], offset + count


def open_in_use(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Open a file with a shared lock, which lasts while any process has a copy of the descriptor or a mapping of it."""
    fd = os.open(path, flags, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
    except OSError:
        os.close(fd)
        raise
    return fd


def is_in_use(fd: int) -> bool:
    """Say whether any descriptor or mapping from `open_in_use` is left for this file. `fd` must not be one."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False
