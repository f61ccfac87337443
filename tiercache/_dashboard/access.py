"""Who may use the default port: the daemon's user, root, and the members of its group.

TCP carries no credentials, but on loopback the kernel knows which user owns the socket at the other end.
An ssh tunnel's socket belongs to the user who logged in, so tunnels need nothing more.
"""

import contextlib
import os
import pwd
import socket
import sys
from pathlib import Path

Endpoint = tuple[str, int]


def _as_listed(endpoint: Endpoint, family: socket.AddressFamily) -> str:
    """Return an IPv4 address and a port as /proc/net writes them. An IPv6 socket has the address in its mapped form."""
    host, port = endpoint
    packed = socket.inet_pton(family, host if family == socket.AF_INET else f"::ffff:{host}")
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def socket_owner(client: Endpoint, server: Endpoint) -> int | None:
    """Return the user whose socket is connected from `client` to `server`, or None if no process has it open."""
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        ends = f" {_as_listed(client, family)} {_as_listed(server, family)} "
        with contextlib.suppress(OSError), open(f"/proc/net/{name}") as table:
            for fields in (line.split() for line in table if ends in line):
                if fields[9] != "0":  # a socket that was closed has no inode, and is listed as root's
                    return int(fields[7])
    return None


def is_member(uid: int, gid: int) -> bool:
    """Say whether the user database, or a running process of this user, has the user in the group.

    Containers and batch systems give processes groups that no database lists.
    """
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(uid)
        if gid in os.getgrouplist(user.pw_name, user.pw_gid):
            return True
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
            status = {name: values.split() for name, _, values in (line.partition(b":") for line in lines)}
            # The real ids come first. The effective ones may be those of a setuid or setgid program.
            if int(status[b"Uid"][0]) == uid and gid in map(int, [status[b"Gid"][0], *status[b"Groups"]]):
                return True
    return False


def may_connect(client: Endpoint, server: Endpoint, gid: int | None) -> bool:
    """Say whether this connection is the daemon's user's, root's or a member's. It blocks while it reads /proc."""
    uid = socket_owner(client, server)
    return uid is not None and (uid in (os.geteuid(), 0) or (gid is not None and is_member(uid, gid)))
