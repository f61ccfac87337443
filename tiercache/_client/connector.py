"""Getting a channel: to the daemon, to one that it starts, or else to an engine in this process."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tiercache._base.identity import Identity
from tiercache._base.settings import Settings
from tiercache._client import autostart
from tiercache._client.channel import SILENCE_SECONDS, Channel, DisconnectedError, HungError
from tiercache._daemon import protocol, sockets
from tiercache._daemon.home import prepare_directory
from tiercache.errors import ConfigError, DaemonError

if TYPE_CHECKING:
    from tiercache._daemon.embedded import Embedded

log = logging.getLogger("tiercache")

T = TypeVar("T")

_PROBE_EVERY_SECONDS = 3.0
_PROBE_SECONDS = 0.25
_RESTART_EVERY_SECONDS = 30.0
_HANDOVER_SECONDS = 10.0
_ATTEMPTS = 8
_IDLE_CHANNELS = 8

_connectors: "weakref.WeakSet[Connector]" = weakref.WeakSet()
_engines: dict[tuple[int, Path], "Embedded"] = {}


def _default_job() -> str:
    return os.environ.get("SLURM_JOB_NAME") or Path(sys.argv[0] if sys.argv else "").name.lstrip("-") or "python"


class Connector:
    """Safe across threads and forks. It keeps channels that are not in use for the next caller."""

    def __init__(self, settings: Settings, in_process: bool = False) -> None:
        self.settings, self._in_process = settings, in_process
        self._identity = Identity.of_this_process(settings)
        self.job = (settings.job or _default_job()).encode(errors="replace").decode()
        self._has_connected = False
        self._reset()
        _connectors.add(self)

    def _reset(self) -> None:
        self._idle: list[Channel] = []
        self._lock = threading.RLock()
        self._alone = False
        self._probed_at = self._started_at = 0.0

    def run(self, work: Callable[[Channel], T]) -> T:
        """Do `work`, which must be safe to repeat, on one channel after another until it is done."""
        for attempt in self.attempts():
            with attempt, self.borrowed() as channel:
                return work(channel)
        raise AssertionError("the last attempt raises")

    def attempts(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        """Contexts that each absorb one lost connection, but for the last."""

        @contextlib.contextmanager
        def attempt(left: int) -> Iterator[None]:
            try:
                yield
            except DisconnectedError as error:
                self.close()
                if not left:
                    raise DaemonError(f"lost the connection to the cache {_ATTEMPTS} times: {error}") from None
                if isinstance(error, HungError) or left < _ATTEMPTS // 2:
                    self._go_alone(str(error))

        return map(attempt, reversed(range(_ATTEMPTS)))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Channel]:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self.open()
        if not self.is_current(channel):
            channel.close()
            channel = self.open()
        try:
            yield channel
        finally:
            if channel.is_open and len(self._idle) < _IDLE_CHANNELS:
                self._idle.append(channel)
            else:
                channel.close()

    def is_current(self, channel: Channel) -> bool:
        """False for a closed channel, and for one to this process's own engine once a daemon is back."""
        if channel.is_embedded and self._alone and time.monotonic() - self._probed_at > _PROBE_EVERY_SECONDS:
            self._probe()
        return channel.is_open and (not channel.is_embedded or self._alone or self._in_process)

    def open(self, job: str | None = None) -> Channel:
        """A channel of the caller's own."""
        if not (self._in_process or self._alone):
            try:
                channel = self.find(job) or self.start(job)
                self._has_connected = True
                return channel
            except ConfigError as error:
                if not self._has_connected:
                    raise
                self._go_alone(str(error))
            except (DaemonError, DisconnectedError, OSError) as error:
                self._go_alone(str(error))
        channel = Channel(self._engine().connect(), self._hello(job), 6 * SILENCE_SECONDS)
        channel.is_embedded = True
        return channel

    def find(self, job: str | None = None, patience_seconds: float = SILENCE_SECONDS) -> Channel | None:
        """A channel to the daemon, or None where none runs."""
        connection, path = socket.socket(socket.AF_UNIX), self.settings.socket_path
        try:
            connection.settimeout(patience_seconds)
            with sockets.address(path) as name:
                connection.connect(name)
            # The greeting holds credentials, so it goes to no other user's process.
            if sockets.peer(connection)[1] not in (os.geteuid(), 0) and not self.settings.socket:
                raise DaemonError(f"{path} belongs to another user: give TIERCACHE_DIR a directory of your own")
            return Channel(connection, self._hello(job), patience_seconds)
        except BaseException as error:
            connection.close()
            gone = (FileNotFoundError, NotADirectoryError, ConnectionError, DisconnectedError)
            if isinstance(error, gone) and not isinstance(error, HungError):
                return None
            raise

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _hello(self, job: str | None) -> protocol.Hello:
        chosen = self.settings
        return protocol.Hello(
            protocol.VERSION,
            self._identity,
            job or self.job,
            chosen.metadata_ttl,
            chosen.retry_seconds,
            chosen.job_cap,
            chosen.day_cap,
        )

    def start(self, job: str | None = None) -> Channel:
        if not self.settings.autostart:
            raise DaemonError(f"no daemon listens at {self.settings.socket_path}, and TIERCACHE_AUTOSTART is off")
        prepare_directory(self.settings.dir)
        self._started_at = time.monotonic()
        with autostart.turn_to_start(self.settings.dir):
            # A daemon that is leaving has closed its socket, and keeps the directory while it flushes.
            while (channel := self.find(job)) is None:
                if time.monotonic() - self._started_at > _HANDOVER_SECONDS:
                    raise DaemonError(f"the daemon of {self.settings.dir} is not at {self.settings.socket_path}")
                autostart.start_daemon(self.settings)
            return channel

    def _go_alone(self, reason: str) -> None:
        with self._lock:
            if not self._alone and not self._in_process:
                log.warning("tiercache: %s; this process reads the store by itself until a daemon is back", reason)
                self._alone, self._probed_at = True, time.monotonic()

    def _probe(self) -> None:
        self._probed_at = time.monotonic()
        with contextlib.suppress(ConfigError, DaemonError, DisconnectedError, OSError):
            channel = self.find(patience_seconds=_PROBE_SECONDS)
            if channel is None and self._probed_at - self._started_at > _RESTART_EVERY_SECONDS:
                channel = self.start()
            if channel is not None:
                channel.close()
                self._alone = False

    def _engine(self) -> "Embedded":
        from tiercache._daemon.embedded import Embedded

        with self._lock:
            key = os.getpid(), self.settings.dir
            if key not in _engines:
                _engines[key] = Embedded(self.settings)
            return _engines[key]


def _start_afresh() -> None:
    for connector in list(_connectors):
        connector._reset()


os.register_at_fork(after_in_child=_start_afresh)
