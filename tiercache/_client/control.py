"""Asking a daemon that is already running. Nothing here starts one, unless it says so."""

import contextlib
import os
import select
from typing import TypeVar

from tiercache._client.channel import DisconnectedError
from tiercache._client.connector import Connector
from tiercache._cost.ledger import Entry, LedgerFile
from tiercache._daemon import protocol
from tiercache.errors import DaemonError

R = TypeVar("R", bound=protocol.Message)

_STOP_SECONDS = 60


def ask(connector: Connector, request: protocol.Message, kind: type[R]) -> R | None:
    """The daemon's reply, or None where there is no daemon."""
    try:
        if (channel := connector.find()) is None:
            return None
        with contextlib.closing(channel):
            return channel.call(request, kind)
    except (DisconnectedError, OSError) as error:
        raise DaemonError(f"cannot reach the daemon at {connector.settings.socket_path}: {error}") from None


def require_daemon(connector: Connector) -> None:
    """Start the daemon if need be, for work that would be lost on an engine in this process."""
    try:
        (connector.find() or connector.start()).close()
    except (DisconnectedError, OSError) as error:
        raise DaemonError(f"cannot reach the daemon at {connector.settings.socket_path}: {error}") from None


def entries(connector: Connector) -> list[Entry]:
    """The whole ledger: from the daemon, which knows the last second too, or else from its file."""
    reply = ask(connector, protocol.GetLedger(), protocol.Entries)
    return reply.entries if reply else LedgerFile(connector.settings.dir).entries()


def stop(connector: Connector) -> bool:
    """End the daemon, and wait until it has flushed and gone. False if there was none."""
    try:
        if (channel := connector.find()) is None:
            return False
    except (DisconnectedError, OSError) as error:
        raise DaemonError(f"cannot reach the daemon at {connector.settings.socket_path}: {error}") from None
    with contextlib.closing(channel), contextlib.ExitStack() as stack:
        watched = []
        with contextlib.suppress(OSError):  # it may be in another container, where it cannot be watched
            watched.append(os.pidfd_open(channel.daemon_pid))
            stack.callback(os.close, watched[0])
        with contextlib.suppress(DisconnectedError):
            channel.call(protocol.Stop(), protocol.Done)
        if watched and not select.select(watched, [], [], _STOP_SECONDS)[0]:
            raise DaemonError(f"the daemon (process {channel.daemon_pid}) is still flushing after {_STOP_SECONDS} s")
    return True
