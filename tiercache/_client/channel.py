"""The client's end of one connection. One thread uses it at a time."""

import contextlib
import itertools
import logging
import os
import select
import socket
import struct
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from tiercache._base.units import KIB
from tiercache._client import stages
from tiercache._client.arena import Arena
from tiercache._client.locations import Copier, InRam, OnDisk
from tiercache._client.metering import ReadMeter, Spent, attached_meter
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Table, Wanted
from tiercache._protocol import framing, messages, replies, segments, sockets
from tiercache.errors import DaemonError

log = logging.getLogger("tiercache")

R = TypeVar("R", bound=messages.Message)

SILENCE_SECONDS = 10.0
# A connection keeps this many tables open, and more while they are in use, since a mix reads all of its parts at once.
_OPEN_TABLES, _MOST_TABLES = 16, 1024
_IDLE_TABLE_SECONDS = 60.0
_BILLED = (messages.Stat, messages.List, messages.Browse, messages.Write, messages.Warm)

_numbers = itertools.count(1)
_channels: "weakref.WeakValueDictionary[int, Channel]" = weakref.WeakValueDictionary()
_arenas: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()
_last_notices: deque[str] = deque(maxlen=16)


class DisconnectedError(Exception):
    """The daemon has gone, hung, or cut this connection off. Nothing read on it can be trusted."""


class UnfitDaemonError(Exception):
    """The daemon's Python installation cannot serve a request."""

    def __init__(self, reply: replies.Unfit, instance: str) -> None:
        super().__init__(f"the daemon's Python installation lacks {reply.needs}, which this process has")
        self.reply, self.instance = reply, instance


def spent_of(progress: replies.Progress) -> Spent:
    return Spent(progress.usage, progress.store_seconds, progress.disk_seconds)


class Channel:
    """One connection to an engine. Any failure but an error reply closes it, since it may be in mid-message."""

    def __init__(self, connection: socket.socket, hello: messages.Hello, timeout_seconds: float) -> None:
        self._socket = connection
        self._finalizer = weakref.finalize(self, connection.close)
        self._finalizer.atexit = False  # threads and exit handlers may still use it
        _channels[next(_numbers)] = self
        self._frames = framing.Frames(replies.REPLIES)
        self._buffer = memoryview(bytearray(128 * KIB))
        self._inbox: deque[tuple[replies.Reply, bool]] = deque()
        self._fds: deque[int] = deque()
        self._posted: list[bytes] = []
        self._tables: OrderedDict[int, float] = OrderedDict()
        """When each open table was last used."""
        self._live_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
        self._arena: Arena | None = None
        self._spent: Spent | None = Spent()
        """What this connection has used so far, or None after a request whose reply did not say."""
        self.is_embedded, self.daemon_pid = False, sockets.peer(connection)[0]
        self.on_progress: Callable[[int], None] | None = None
        self._stage = stages.current.stage  # nothing may come before the greeting
        try:
            self._set_timeout(timeout_seconds)
            welcome, fd = self.call_for_file(hello, replies.Welcome)
            self._stage = "job"
            if fd is None:
                raise messages.ProtocolError("the daemon sent no arena")
            with open(fd, "rb", buffering=0):
                if welcome.protocol != hello.protocol:
                    raise messages.mismatch(welcome.protocol, hello.protocol)
                if welcome.instance not in _arenas:
                    unmap_abandoned()
                self._arena = _arenas.get(welcome.instance) or Arena.of(fd, welcome.arena_bytes, welcome.segment_bytes)
            self.instance, _arenas[welcome.instance] = welcome.instance, self._arena
            self._set_timeout(SILENCE_SECONDS)
        except BaseException:
            self.close()
            raise

    def _set_timeout(self, seconds: float) -> None:
        """Use the kernel's own timeouts, which cost no extra call, and start again after a suspension."""
        self._socket.settimeout(None)
        interval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, interval)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def close(self) -> None:
        self._finalizer()
        self._arena = None
        while self._fds:
            os.close(self._fds.pop())

    def unmap_if_abandoned(self) -> None:
        """From any thread: let go of the arena if the other end has closed."""
        with contextlib.suppress(ValueError):  # closed meanwhile
            poller = select.poll()
            poller.register(self._socket, select.POLLHUP)
            if poller.poll(0):
                self._arena = None

    def interrupt(self) -> None:
        """From any thread: make a wait on this channel fail now."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def post(self, message: messages.Message) -> None:
        """Have a message go out with the next one. Waking the daemon costs more than most messages do."""
        self._posted.append(framing.frame(message))

    def flush(self) -> None:
        self._write(b"", None)

    def send(self, message: messages.Message, fd: int | None = None) -> None:
        if (stage := stages.current.stage) != self._stage:
            self._stage = stage
            self.post(messages.SetStage(stage))
        self._write(framing.frame(message, fd is not None), fd)

    def _write(self, frame: bytes, fd: int | None) -> None:
        data, self._posted = memoryview(b"".join([*self._posted, frame])), []
        try:
            while data:
                data, fd = data[sockets.send(self._socket, data, fd) :], None
        except BaseException as error:
            raise self._broken(error) from None

    def call(self, request: messages.Message, kind: type[R], fd: int | None = None) -> R:
        return self.call_for_file(request, kind, fd)[0]

    def call_for_file(self, request: messages.Message, kind: type[R], fd: int | None = None) -> tuple[R, int | None]:
        with self._metered(attached_meter()) if isinstance(request, _BILLED) else contextlib.nullcontext():
            self.send(request, fd=fd)
            return self.receive(kind)

    @contextlib.contextmanager
    def _metered(self, meter: ReadMeter | None) -> Iterator[None]:
        """Surround a request that may reach the store, and add what it uses to `meter`."""
        before, started = (self._spent or self._ask_spent()) if meter else None, time.monotonic()
        self._spent = None
        try:
            yield
        finally:
            if meter and before and self.is_open:  # the store's refusals are requests too
                spent = (self._spent or self._ask_spent()).since(before)
                if spent.usage.head or spent.usage.list:  # the daemon times only the wait for bytes
                    spent.store_seconds = time.monotonic() - started - spent.disk_seconds
                meter.add(spent)

    def _ask_spent(self) -> Spent:
        self._spent = spent_of(self.call(messages.GetProgress(), replies.Progress))
        return self._spent

    def meter_prefetches(self) -> None:
        """Add what this connection's plan has fetched since its last read to the calling thread's meter."""
        if (meter := attached_meter()) and (before := self._spent) and self.is_open:
            with contextlib.suppress(DisconnectedError):
                meter.add(self._ask_spent().since(before))

    def stop_daemon(self) -> None:
        """Ask the daemon to leave, and wait until it has closed this channel. By then it accepts no other."""
        with contextlib.suppress(DisconnectedError):
            self.call(messages.Stop(), replies.Done)
            self.receive(replies.Done)

    def table_number(self, table: Table) -> int:
        if table.number not in self._tables:
            for number in self._tables.keys() - self._live_tables.keys():  # this process has dropped their datasets
                del self._tables[number]
                self.post(messages.Close(number))
            self._live_tables[table.number] = table
            with table.file.descriptor() as fd:
                self.call(messages.Open(table.number, table.dataset, table.size_bytes), replies.Done, fd)
            while len(self._tables) >= _MOST_TABLES or self._has_idle_table():
                self.send(messages.Close(self._tables.popitem(last=False)[0]))
        self._tables[table.number] = time.monotonic()
        self._tables.move_to_end(table.number)
        return table.number

    def _has_idle_table(self) -> bool:
        idle_seconds = time.monotonic() - next(iter(self._tables.values()), 0)
        return len(self._tables) >= _OPEN_TABLES and idle_seconds > _IDLE_TABLE_SECONDS

    def target(self, wanted: Wanted) -> messages.Target:
        packed = messages.pack_ranges(wanted.ranges)
        if isinstance(wanted.of, Table):
            return messages.Target(packed, table=self.table_number(wanted.of))
        if wanted.of and isinstance(wanted.of[0], str):
            return messages.Target(packed, urls=list(wanted.of))  # type: ignore[arg-type]
        return messages.Target(packed, objects=list(wanted.of))  # type: ignore[arg-type]

    def read(
        self, wanted: Wanted, sink: Sink, indexing: bool = False, epoch: int = 0, step: int = -1
    ) -> replies.Progress | None:
        """Copy the ranges into `sink`. The daemon takes a lease back only by closing the connection,
        so a `Release` that could be sent proves that the copy was made from the right bytes.
        """
        target, meter = self.target(wanted), attached_meter()
        with self._metered(meter):
            self.send(messages.Read(target, indexing, epoch, step, wanted.is_exact, wanted.counting, meter is not None))
            progress = self.finish_read(wanted, sink)
            if meter and progress:
                self._spent = spent_of(progress)
        return progress

    def finish_read(self, wanted: Wanted, sink: Sink) -> replies.Progress | None:
        """Copy each reply's locations into `sink`, and tell the daemon whether they held."""
        reply, fd = self.receive(replies.Pieces)
        copier = Copier(sink)
        try:
            if (arena := self._arena) is None:
                raise DisconnectedError("the daemon closed the connection")
            sink.start(messages.unpack(reply.lengths, 1)[0] if reply.lengths else wanted.ranges.lengths)
            while True:
                has_held = not reply.on_disk  # the directory does not arrive where descriptors have run out
                if fd is not None:
                    table = messages.unpack(reply.pieces, 1 + segments.TABLE_ROWS)
                    has_held = copier.copy(OnDisk(fd, table[0], table[1:]))
                    lent, fd = fd, None
                    os.close(lent)
                elif reply.pieces and has_held:
                    copier.copy(InRam(arena, *messages.unpack(reply.pieces, 3)))
                self.send(messages.Release(has_failed=not has_held))
                if reply.last:
                    copier.flush()
                    return reply.progress
                reply, fd = self.receive(replies.Pieces)
        except BaseException:
            if fd is not None:
                os.close(fd)
            self.close()
            raise

    def receive(self, kind: type[R]) -> tuple[R, int | None]:
        """Return the reply to the oldest request that has none yet, and its descriptor."""
        try:
            while True:
                while not self._inbox:
                    data, fds = sockets.receive(self._socket, self._buffer)
                    if not data:
                        raise DisconnectedError("the daemon closed the connection")
                    self._fds += fds
                    self._inbox += self._frames.feed(data)
                reply, has_fd = self._inbox.popleft()
                if isinstance(reply, kind):
                    if has_fd and not self._fds and kind is not replies.Pieces:  # which can come another way
                        raise DaemonError("this process has run out of descriptors: raise its `ulimit -n`")
                    return reply, self._fds.popleft() if has_fd and self._fds else None
                if isinstance(reply, replies.Broken):
                    raise DisconnectedError(reply.text)
                if isinstance(reply, replies.Unfit):
                    raise UnfitDaemonError(reply, self.instance)
                if isinstance(reply, replies.Failed):
                    break
                self._note(reply)
        except BaseException as error:
            raise self._broken(error) from None
        raise replies.raised(reply)

    def _note(self, reply: replies.Reply) -> None:
        if isinstance(reply, replies.Working):
            if self.on_progress and reply.count:
                self.on_progress(reply.count)
        elif not isinstance(reply, replies.Notice):
            raise messages.ProtocolError(f"the daemon sent {type(reply).__name__} out of turn")
        elif reply.text not in _last_notices:  # every connection of the process is told
            _last_notices.append(reply.text)
            log.warning("tiercache: %s", reply.text)

    def _broken(self, error: BaseException) -> BaseException:
        self.close()
        if isinstance(error, BlockingIOError):
            return HungError(f"the daemon{f' (process {self.daemon_pid})' if self.daemon_pid else ''} does not answer")
        return DisconnectedError(str(error)) if isinstance(error, OSError) else error


class HungError(DisconnectedError):
    """The daemon is there, but silent."""


def _all_channels() -> list[Channel]:
    """Return the channels that exist now. It is safe while other threads make more."""
    return [channel for reference in _channels.valuerefs() if (channel := reference())]


def unmap_abandoned() -> None:
    """Unmap the arenas of engines that have gone, which take memory for as long as any idle channel maps them."""
    for channel in _all_channels():
        channel.unmap_if_abandoned()


def _drop_inherited() -> None:
    """Close a forked child's channels, or it would keep its parent's leases alive, and mix their replies."""
    for channel in _all_channels():
        channel.close()


os.register_at_fork(before=unmap_abandoned, after_in_child=_drop_inherited)
