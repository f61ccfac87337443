"""Loopback ports that no other server has had or will have while this process lives."""

import socket

_held = []


def own_port():
    """A port for one server, which must bind it with SO_REUSEADDR, as nearly all do.

    Daemons remember what they learned of an address, and go on retrying one that has closed, so no later server
    may get it. A socket that is bound and never listens keeps the kernel from giving it to any process.
    """
    _held.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
