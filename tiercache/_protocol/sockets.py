"""Unix sockets that carry descriptors, at paths of any length."""

import array
import contextlib
import grp
import os
import pwd
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tiercache.errors import ConfigError

_SO_PEERGROUPS = 59
_MAX_OPTION_BYTES = 1024  # Python's limit
_MAX_PATH_BYTES = 100
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * 4)


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """Give a name for `path` that fits a socket address, which is 108 bytes."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Peer(NamedTuple):
    pid: int
    uid: int
    groups: frozenset[int]


def peer(connection: socket.socket) -> Peer:
    """Return the process at the other end, as it was when it connected or began to listen."""
    pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    groups = {gid}
    try:
        groups.update(array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES)))
    except OSError:  # over 256 groups, or a sandbox's kernel
        with contextlib.suppress(KeyError):
            groups.update(os.getgrouplist(pwd.getpwuid(uid).pw_name, gid) if uid != os.geteuid() else ())
    return Peer(pid, uid, frozenset(groups))


def group_id(group: str | None) -> int | None:
    """Return a group's id, from its name or its number. A number needs no /etc/group, which containers often lack."""
    if group is None:
        return None
    if group.isdecimal() and int(group) < 2**32 - 1:
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise ConfigError(
            f"there is no group {group!r}: set TIERCACHE_GROUP to a Unix group's name or number"
        ) from None


def send(connection: socket.socket, data: bytes | memoryview, fd: int | None) -> int:
    """Send some of `data`, and with its first byte `fd`. Returns how much went."""
    if fd is None:
        return connection.send(data, socket.MSG_NOSIGNAL)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
    return connection.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, buffer: memoryview) -> tuple[memoryview, list[int]]:
    """Return the bytes that came, which are none at the end, and the descriptors, which the caller now owns."""
    count, ancillary, _, _ = connection.recvmsg_into([buffer], _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
    return buffer[:count], [fd for _, _, raw in ancillary for fd in array.array("i", raw)]
