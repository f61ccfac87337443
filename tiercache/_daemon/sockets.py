"""Unix sockets that carry descriptors, at paths of any length."""

import array
import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

_MAX_PATH_BYTES = 100
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * 4)


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, which is 108 bytes."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def peer(connection: socket.socket) -> tuple[int, int]:
    """The process and user at the other end."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def send(connection: socket.socket, data: bytes | memoryview, fd: int | None) -> int:
    """Send some of `data`, and with its first byte `fd`. Returns how much went."""
    if fd is None:
        return connection.send(data, socket.MSG_NOSIGNAL)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
    return connection.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, buffer: memoryview) -> tuple[memoryview, list[int]]:
    """The bytes that came, which are none at the end, and the descriptors, which the caller now owns."""
    count, ancillary, _, _ = connection.recvmsg_into([buffer], _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
    return buffer[:count], [fd for _, _, raw in ancillary for fd in array.array("i", raw)]
