"""Descriptors of files that several processes map, with locks that show when the last process has closed them."""

import contextlib
import fcntl
import os
import resource
import weakref

_MAX_DESCRIPTORS = 65536


def raise_limit() -> None:
    """Let this process open as many files as it may. The usual limit of 1,024 is too low for a server."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_DESCRIPTORS)), hard))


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
