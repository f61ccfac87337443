"""Getting a channel: to the daemon, to one that it starts, or else to an engine in this process."""

import contextlib
import copy
import functools
import os
import secrets
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tiercache._base import extras, machine
from tiercache._base.directories import is_anothers, prepare_directory
from tiercache._base.identity import Guest, Identity
from tiercache._base.settings import Settings
from tiercache._client import autostart, heartbeat, stages
from tiercache._client.channel import SILENCE_SECONDS, Channel, DisconnectedError, HungError, UnfitDaemonError
from tiercache._client.fallback import Fallback
from tiercache._protocol import messages, sockets
from tiercache.errors import ConfigError, DaemonError, TiercacheError

T = TypeVar("T")
R = TypeVar("R", bound=messages.Message)

_PROBE_EVERY_SECONDS = 3.0
_PROBE_SECONDS = 0.25
_RESTART_EVERY_SECONDS = 30.0
_HANDOVER_SECONDS = 10.0
_ATTEMPTS = 8
_IDLE_CHANNELS = 8
_CONNECTORS_WITH_IDLE_CHANNELS = 16

_recently_used: dict[int, "weakref.ref[Connector]"] = {}


def _default_job() -> str:
    return os.environ.get("SLURM_JOB_NAME") or Path(sys.argv[0] if sys.argv else "").name.lstrip("-") or "python"


class Connector:
    """Opens channels, and keeps the idle ones for the next caller. It is safe across threads and forks."""

    def __init__(self, settings: Settings, in_process: bool = False) -> None:
        self.settings = settings
        self.needs_daemon = False
        """Set for work that would be lost on an engine in this process, so that it fails instead."""
        self.identity = Identity.of_this_process(settings)
        self.job = self.default_job = (settings.job or _default_job()).encode(errors="replace").decode()
        """Its own channels charge `job`, and a loader with no name charges `default_job`."""
        self.opening = ""
        """For a dataset that has no job yet, the name under which the daemon remembers what it has cost."""
        self._parent: Connector | None = None
        self._for_loaders: dict[str, Connector] = {}
        self._has_connected = False
        self._idle: list[Channel] = []
        self._gid, self._was_guest = sockets.group_id(settings.group), False
        is_shared = (settings.socket or settings.group) and is_anothers(settings.dir)
        self.own_directory = machine.default_directory() if is_shared else settings.dir
        """Where this process keeps its ledger while it reads by itself."""
        own = settings.model_copy(update={"dir": self.own_directory, "socket": settings.socket_path})
        self._fallback = Fallback.of(own, is_permanent=in_process)

    def for_dataset(self, job: str | None) -> "Connector":
        """Return a connector with the same settings and credentials, whose costs can be told from this one's."""
        other = copy.copy(self)
        other._idle, other._parent, other._for_loaders = [], self, {}
        if job:
            other.settings, other.default_job = self.settings.model_copy(update={"job": job}), job
        other.job, other.opening = other.default_job, "" if other.settings.job else secrets.token_hex(8)
        return other

    def job_of_this_thread(self) -> str | None:
        """Return a loader's job, which is charged for its threads' reads unless this connector was given its own."""
        job = stages.current.job
        return job if job not in (None, self.job) and self.settings.job in (None, os.getenv("TIERCACHE_JOB")) else None

    def _of_this_thread(self) -> "Connector":
        if (job := self.job_of_this_thread()) is None:
            return self
        return self._for_loaders.get(job) or self._for_loaders.setdefault(job, self.for_dataset(job))

    def call(self, request: messages.Message, kind: type[R], fd: int | None = None) -> R:
        """Send a request that is safe to repeat, and return its reply."""
        return self.run(lambda channel: channel.call(request, kind, fd))

    def run(self, work: Callable[[Channel], T]) -> T:
        """Do `work`, which must be safe to repeat, on one channel after another until it is done."""

        def attempt() -> T:
            with self._of_this_thread().borrowed() as channel:
                return work(channel)

        return self.retry(attempt)

    def run_claiming(self, work: Callable[[Channel], T]) -> T:
        """Run `work` that claims something to make. The daemon gives the claim to others if it fails or freezes."""

        def beat() -> None:
            with contextlib.suppress(TiercacheError, DisconnectedError, OSError), self.borrowed() as channel:
                channel.send(messages.Alive())

        def work_or_close(channel: Channel) -> T:
            try:
                return work(channel)
            except BaseException:
                channel.close()  # which ends the claim
                raise

        with heartbeat.beating(beat):
            return self.run(work_or_close)

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` again each time that it loses its channel, so it must be able to get a new one.

        A daemon that hangs, or keeps failing, is left for an engine in this process.
        """
        left = _ATTEMPTS
        while True:
            left -= 1
            try:
                return attempt()
            except DisconnectedError as error:
                self.close()
                if not left:
                    raise DaemonError(f"lost the connection to the cache {_ATTEMPTS} times: {error}") from None
                if isinstance(error, HungError) or left < _ATTEMPTS // 2:
                    self._go_alone(error)
            except UnfitDaemonError as error:
                self.close()
                if not (left and extras.is_installed(error.reply.needs)):
                    raise extras.MissingExtraError(error.reply.text, error.reply.needs) from None
                self._get_rid_of(error)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Channel]:
        channel = self._take_idle() or self.open()
        try:
            yield channel
        finally:
            if channel.is_open and len(self._idle) < _IDLE_CHANNELS:
                self._idle.append(channel)
                self._note_use()
            else:
                channel.close()
            if channel.is_embedded:
                self._fallback.settle()

    def call_idle(self, request: messages.Message, kind: type[R]) -> list[R]:
        """Send a request on each channel that is not in use, and return the replies."""
        with contextlib.ExitStack() as stack:
            return [stack.enter_context(self.borrowed()).call(request, kind) for _ in range(len(self._idle))]

    def _note_use(self) -> None:
        """Close the idle channels of connectors that were used long ago, or a large mix would run out of sockets."""
        _recently_used.pop(id(self), None)
        _recently_used[id(self)] = weakref.ref(self)
        if len(_recently_used) > _CONNECTORS_WITH_IDLE_CHANNELS:
            for key in list(_recently_used)[:-_CONNECTORS_WITH_IDLE_CHANNELS]:
                if (reference := _recently_used.pop(key, None)) and (connector := reference()):
                    connector._close_idle()

    def _take_idle(self) -> Channel | None:
        with contextlib.suppress(IndexError):
            while not self.is_current(channel := self._idle.pop()):
                channel.close()
            return channel
        return None

    def is_current(self, channel: Channel) -> bool:
        """Say whether a channel is open, and leads to the engine now in use: the daemon's, or this process's own."""
        if self._fallback.is_active and time.monotonic() - self._fallback.probed_at > _PROBE_EVERY_SECONDS:
            self._probe()
        return channel.is_open and channel.is_embedded == (self._fallback.is_active and not self.needs_daemon)

    def open(self, job: str | None = None) -> Channel:
        """Return a new channel, which the caller closes."""
        fallback = self._fallback
        if fallback.is_active and (not self._has_connected or time.monotonic() - fallback.probed_at > 1):
            self._probe()
        while (connection := None if self.needs_daemon else fallback.connect()) is None:
            try:
                channel = self.find(job) or self.start(job)
                self._has_connected = True
                return channel
            except (ConfigError, DaemonError, DisconnectedError, OSError) as error:
                if isinstance(error, ConfigError) and not self._has_connected:
                    raise
                self._go_alone(error)
        self._has_connected = True
        channel = Channel(connection, self._hello(job), 6 * SILENCE_SECONDS)
        channel.is_embedded = True
        return channel

    def dial(self, timeout_seconds: float = SILENCE_SECONDS) -> socket.socket | None:
        """Return a socket that is connected to the daemon and has sent nothing, or None where no daemon listens."""
        connection, path = socket.socket(socket.AF_UNIX), self.settings.socket_path
        try:
            connection.settimeout(timeout_seconds)
            with sockets.address(path) as name:
                connection.connect(name)
            if not self._trusts(sockets.peer(connection)):
                raise DaemonError(
                    f"{path} belongs to another user: give TIERCACHE_DIR a directory of your own, "
                    "or set TIERCACHE_GROUP to a group that you share"
                )
        except BaseException as error:
            connection.close()
            if isinstance(error, (FileNotFoundError, NotADirectoryError, ConnectionError)):
                return None
            if isinstance(error, PermissionError):
                raise DaemonError(
                    f"{path} is closed to this user: join the daemon's TIERCACHE_GROUP, or use a daemon of your own"
                ) from None
            raise
        return connection

    def _trusts(self, daemon: sockets.Peer) -> bool:
        """Say whether the listener's user may be our daemon, which is given keys and decides what the job reads."""
        if daemon.uid in (os.geteuid(), 0):
            return True
        if self._gid is not None:
            return self._gid in daemon.groups
        if self.settings.socket is None:
            return False
        gid = self.settings.socket.stat().st_gid
        return gid in daemon.groups and (os.geteuid() == 0 or gid in (os.getegid(), *os.getgroups()))

    def find(self, job: str | None = None, timeout_seconds: float = SILENCE_SECONDS) -> Channel | None:
        """Return a new channel to the daemon, or None where none runs."""
        try:
            if (connection := self.dial(timeout_seconds)) is None:
                return None
            if sockets.peer(connection).uid == os.geteuid():
                return Channel(connection, self._hello(job), timeout_seconds)
            from tiercache._client import credential_provider  # it brings the origins, which other clients never load

            channel = Channel(connection, self._hello(job, as_guest=True), timeout_seconds)
            self._was_guest = True
            credential_provider.lend(self.settings.socket_path, self.identity, self._provider_channel)
            return channel
        except HungError:
            raise
        except DisconnectedError:
            return None

    def _provider_channel(self) -> Channel | None:
        if (connection := self.dial()) is None:
            return None
        return Channel(connection, self._hello(None, as_guest=True), SILENCE_SECONDS)

    @functools.cached_property
    def _introduction(self) -> tuple[Identity, Guest]:
        from tiercache._origins.guest_credentials import introduce

        return introduce(self.identity)

    def close(self) -> None:
        """Drop the idle channels, also those of the datasets that were opened with it."""
        for connector in (self, *(reference() for reference in list(_recently_used.values()))):
            if connector and self in (connector, connector._parent):
                connector._close_idle()

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _hello(self, job: str | None, as_guest: bool = False) -> messages.Hello:
        chosen = self.settings
        identity, guest = self._introduction if as_guest else (self.identity, None)
        return messages.Hello(
            messages.VERSION,
            identity,
            job or self.job,
            chosen.explicit_metadata_ttl,
            chosen.retry_seconds,
            chosen.job_cap,
            chosen.day_cap,
            guest,
            heartbeat.client_id(),
            chosen.ram_limit,
            chosen.disk_limit,
            opening="" if job else self.opening,
            has_peers=chosen.has_peers,
        )

    def start(self, job: str | None = None, in_place_of: UnfitDaemonError | None = None) -> Channel:
        if not self.settings.autostart:
            raise DaemonError(f"no daemon listens at {self.settings.socket_path}, and TIERCACHE_AUTOSTART is off")
        if self._is_anothers_place():
            raise DaemonError(f"no daemon listens at {self.settings.socket_path}, where another user's belongs")
        self._fallback.started_at = time.monotonic()
        prepare_directory(self.settings.dir)
        with autostart.turn_to_start(self.settings):
            deadline, tries = time.monotonic() + _HANDOVER_SECONDS, 0
            if in_place_of and (channel := self.find(job)):
                if channel.instance != in_place_of.instance:  # another client has replaced it already
                    return channel
                channel.stop_daemon()
            # A daemon that is leaving has closed its socket, and keeps the directory while it flushes.
            while (channel := self.find(job)) is None:
                if time.monotonic() > deadline and tries > 1:
                    raise DaemonError(
                        f"the daemon of {self.settings.dir} is not at {self.settings.socket_path}: "
                        "give every client the daemon's TIERCACHE_SOCKET"
                    )
                autostart.start_daemon(self.settings, in_place_of.reply.settings if in_place_of else None)
                tries += 1
            return channel

    def _get_rid_of(self, unfit: UnfitDaemonError) -> None:
        """Replace a daemon that lacks what this process has, or else do without it.

        A process replaces one daemon at most, so that two jobs with different extras cannot keep taking turns.
        """
        fallback, reply = self._fallback, unfit.reply
        if (
            reply.settings
            and reply.installation != autostart.installation()
            and fallback.replaced in ("", unfit.instance)
        ):
            fallback.replaced = unfit.instance
            with contextlib.suppress(ConfigError, DaemonError, DisconnectedError, OSError):
                self.start(in_place_of=unfit).close()
                return
        self._go_alone(unfit)
        fallback.unfit_instance = unfit.instance

    def _is_anothers_place(self) -> bool:
        """Say whether the socket is for another user's daemon, which could not come back if we started one there."""
        path = self.settings.socket
        if self._was_guest or self.own_directory != self.settings.dir:
            return True
        return path is not None and (is_anothers(path) or is_anothers(path.parent))

    def _go_alone(self, cause: Exception) -> None:
        if self.needs_daemon:
            raise DaemonError(f"cannot use the daemon at {self.settings.socket_path}: {cause}") from None
        self._fallback.begin(str(cause))

    def _probe(self) -> None:
        fallback = self._fallback
        if fallback.is_permanent:
            return
        fallback.probed_at = time.monotonic()
        with contextlib.suppress(ConfigError, DaemonError, DisconnectedError, OSError):
            channel = self.find(timeout_seconds=_PROBE_SECONDS)
            if channel is None and fallback.probed_at - fallback.started_at > _RESTART_EVERY_SECONDS:
                channel = self.start()
            if channel is not None:
                channel.close()
                if channel.instance != fallback.unfit_instance:
                    fallback.end()
