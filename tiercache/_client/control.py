"""Asking a daemon that is already running. Nothing here starts one."""

import contextlib
import os
import select
import signal
from pathlib import Path
from typing import TypeVar

from tiercache._base import linux
from tiercache._client.channel import DisconnectedError
from tiercache._client.connector import Connector
from tiercache._protocol import messages, replies, sockets
from tiercache.errors import DaemonError

R = TypeVar("R", bound=messages.Message)

_STOP_SECONDS = 60


def ask(connector: Connector, request: messages.Message, kind: type[R]) -> R | None:
    """Return the daemon's reply, or None where there is no daemon."""
    try:
        if (channel := connector.find()) is None:
            return None
        with contextlib.closing(channel):
            return channel.call(request, kind)
    except (DisconnectedError, OSError) as error:
        raise DaemonError(f"cannot reach the daemon at {connector.settings.socket_path}: {error}") from None


def _is_tiercache(pid: int) -> bool:
    """Say whether a process is a daemon or has gone, since TIERCACHE_SOCKET may name another program's socket."""
    try:
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except FileNotFoundError:
        return True
    return not command or b"tiercache._daemon" in command or (b"tiercache\0" in command and b"\0serve" in command)


def stop(connector: Connector) -> bool:
    """End the daemon, and wait until it has flushed and gone. Returns False if there was none.

    A daemon that cannot be asked, being hung or of another version, gets a signal.
    """
    try:
        if (connection := connector.dial()) is None:
            return False
    except OSError as error:
        raise DaemonError(f"cannot reach the daemon at {connector.settings.socket_path}: {error}") from None
    with connection, contextlib.ExitStack() as stack:
        pid, uid, _ = sockets.peer(connection)
        if os.geteuid() not in (uid, 0):
            raise DaemonError(f"this daemon is user {uid}'s: only that user or root can stop it")
        try:
            process = linux.open_process(pid)
        except OSError:  # it is in another container, where it can be neither watched nor signalled
            ask(connector, messages.Stop(), replies.Done)
            return True
        stack.callback(os.close, process)
        try:
            ask(connector, messages.Stop(), replies.Done)
        except DaemonError:
            if not _is_tiercache(pid):
                raise
            with contextlib.suppress(OSError):
                linux.signal_process(process, signal.SIGTERM)
                linux.signal_process(process, signal.SIGCONT)
        poller = select.poll()
        poller.register(process, select.POLLIN)
        if not poller.poll(_STOP_SECONDS * 1000):
            raise DaemonError(f"the daemon (process {pid}) is still there after {_STOP_SECONDS} s: `kill -9` is safe")
    return True
