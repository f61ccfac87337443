"""A process that does nothing but fork workers.

The arena is sealed against new writable mappings, so only a fork can write it. The daemon soon has threads,
which make forking unsafe. It therefore forks once, at its start, and that process makes all workers, then and later.
"""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from tiercache._base.forking import die_with_parent

_PR_SET_NAME = 15


def _fork(name: bytes, live: Callable[[], object]) -> int:
    """Run `live` in a child that the kernel kills when the calling thread ends, however that ends."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name)
        if die_with_parent(parent):
            live()
    finally:
        os._exit(1)


def _disown(kept_fd: int) -> None:
    """Detach a forked child from the daemon's lock, sockets, log and signals."""
    logging.disable()
    gc.freeze()  # a collection would copy every page that is now shared
    signal.set_wakeup_fd(-1)
    # Ctrl-C and service managers signal the whole group, and the daemon needs its workers to wind down.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    # Inherited objects still know these numbers, which must therefore not come to mean something else.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {kept_fd, nowhere}:
        os.dup2(nowhere, fd)


class ForkServer:
    """Forks workers, each of which runs `work` on its end of a socket. Create it before any thread has started."""

    def __init__(self, work: Callable[[socket.socket], object]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid = _fork(b"tiercache-fork", lambda: self._serve(theirs, work))
        self._socket.setblocking(False)

    @staticmethod
    def _serve(orders: socket.socket, work: Callable[[socket.socket], object]) -> NoReturn:
        def begin(end: socket.socket) -> None:
            orders.close()
            work(end)

        _disown(orders.fileno())
        while fds := socket.recv_fds(orders, 1, 1)[1]:
            with socket.socket(fileno=fds[0]) as end, contextlib.suppress(OSError):  # the daemon sees the end close
                _fork(b"tiercache-fetch", lambda: begin(end))
        os._exit(0)

    def spawn(self) -> socket.socket:
        """Start a worker, and return a socket to it. Raise ConnectionError if the fork server has died."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def close(self) -> None:
        """Kill the fork server, and with it every worker."""
        self._socket.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
