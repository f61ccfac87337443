"""The daemon's side of its fetch workers: it hands them single attempts, watches them, and replaces them.

A job ends only when its worker has said that it is done, or has died. Until then the job's room may be written,
so not even cancelling ends it sooner. A worker that stays silent is killed, which bounds that wait.
"""

import asyncio
import contextlib
import functools
import mmap
import os
import signal
import socket
from collections.abc import Callable
from typing import cast

from tiercache import errors
from tiercache._base.mapping import address_of
from tiercache._base.units import GIB, KIB, MIB
from tiercache._fetch.channel import (
    Cancel,
    Fetched,
    Get,
    OpenRoute,
    Ping,
    Report,
    Spans,
    WorkerChannel,
)
from tiercache._fetch.fork_server import ForkServer
from tiercache._fetch.worker import Inheritance, work
from tiercache._origins.base import NoAnswerError, NoConnectionError, TransientError
from tiercache._origins.connection import Exchange
from tiercache._origins.registry import RANGE_CHECKS
from tiercache._origins.replies import RangeCheck
from tiercache._origins.transport import Route

_SENDABLE_CHECKS = cast(tuple[type[RangeCheck], ...], RANGE_CHECKS)
_MAX_JOBS = 8192
_MAX_ROUTES = 256
_TICK_SECONDS = 0.5
_SILENT_TICKS = 8
# A worker that dies younger than this is replaced only after it, so that one that cannot live is no busy loop.
_RESPAWN_SECONDS = 1.0
# A request costs a worker about as much as so many bytes of its body do.
_REQUEST_BYTES = 100 * KIB
_PROCESS_BYTES = 32 * MIB
_PAGE_TABLE_SHARE = 8 / mmap.PAGESIZE
_ERRORS: dict[str, type[Exception]] = {name: getattr(errors, name) for name in errors.__all__}
_ERRORS |= {kind.__name__: kind for kind in (NoAnswerError, NoConnectionError)}


def default_count(cores: int, ram_bytes: int) -> int:
    """Return the default number of fetch workers. A small machine gets none, since one event loop keeps up there."""
    return min(8, cores // 16, ram_bytes // (2 * GIB))


class _Job(asyncio.Future[None]):
    """A GET in a worker. As with a task, cancelling only asks: it is done when the worker has stopped."""

    __slots__ = ("channel", "exchange", "is_called_off", "number", "weight")
    channel: WorkerChannel[Report]
    exchange: Exchange
    is_called_off: bool
    number: int
    weight: int

    def cancel(self, msg: object = None) -> bool:
        if not (self.done() or self.is_called_off):
            self.is_called_off = True
            self.channel.post(Cancel(self.number))
        return not self.done()

    def end(self, report: Fetched) -> None:
        if self.is_called_off:
            super().cancel()
        elif report.error:
            self.set_exception(_ERRORS.get(report.error[0], TransientError)(report.error[1]))
        else:
            self.set_result(None)


class _Process:
    """One fetch worker. It gets no job until it has sent its pid, without which it could not be killed."""

    def __init__(self, on_fetched: Callable[[_Job, Fetched], None]) -> None:
        self._on_fetched = on_fetched
        self.channel: WorkerChannel[Report] = WorkerChannel(Report, self._hear, self._gone)
        self.pid = self.load = 0
        self.ended = asyncio.Event()
        self._routes: dict[Route, int] = {}
        self._jobs: dict[int, _Job] = {}
        self._silent_ticks = 0

    def number_of(self, route: Route) -> int:
        number = self._routes.get(route)
        if number is None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self.channel.post(OpenRoute(len(self._routes), route))
            number = self._routes[route] = len(self._routes)
        return number

    def start(self, order: Get, job: _Job) -> None:
        self.channel.post(order)
        job.channel, job.number, job.is_called_off = self.channel, order.number, False
        job.weight = order.wanted.length + _REQUEST_BYTES
        self._jobs[order.number] = job
        self.load += job.weight

    async def watch(self, end: socket.socket) -> None:
        """Return when the worker has died, and kill it if it hangs. A pause of the daemon itself does not count."""
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self.channel, end)
        while not self.ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), _TICK_SECONDS)
            self._silent_ticks = self._silent_ticks + 1 if self._jobs else 0
            if self._silent_ticks > _SILENT_TICKS:
                self.kill()
            elif self._silent_ticks:
                self.channel.post(Ping())

    def kill(self) -> None:
        pid, self.pid = self.pid, 0
        if pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _hear(self, report: Report) -> None:
        self._silent_ticks = 0
        if isinstance(report, Fetched):
            job = self._jobs.pop(report.number)
            self.load -= job.weight
            self._on_fetched(job, report)
        else:
            self.pid = report.pid

    def _gone(self) -> None:
        """Fail a dead worker's jobs. Its socket closes only after its memory is unmapped, so it writes no more."""
        self.pid = 0
        self.ended.set()
        for number in list(self._jobs):
            self._hear(Fetched(number, error=(TransientError.__name__, "a fetch worker died")))


class FetchWorkers:
    """A pool of fetch workers. Create it in the event loop, on the main thread, before any other thread has started."""

    def __init__(self, count: int, arena: memoryview, warn: Callable[[str], None]) -> None:
        self.memory_bytes = _PROCESS_BYTES + count * int(_PROCESS_BYTES + len(arena) * _PAGE_TABLE_SHARE)
        """What they may take beside the arena, with the process that forks them."""
        self._warn, self._base = warn, address_of(arena)
        self._sent = mmap.mmap(-1, _MAX_JOBS)
        self._fork_server = ForkServer(functools.partial(work, Inheritance(arena, self._sent)))
        self._loop = asyncio.get_running_loop()
        self._numbers = list(range(_MAX_JOBS))
        self._processes: list[_Process] = []
        self._supervisors = [asyncio.create_task(self._keep_one()) for _ in range(count)]

    def start(
        self, route: Route, target: str, headers: str, exchange: Exchange, spans: Spans
    ) -> "asyncio.Future[None] | None":
        """Have a worker complete an exchange into spans of the arena. None means that the caller must send it itself.

        So does a `ConfigError` from the result: the CA bundle has gone since the daemon loaded it.
        """
        process, wanted = self._least_busy(), exchange.accept
        if process is None or not isinstance(wanted, _SENDABLE_CHECKS):
            return None
        number, job = self._numbers[-1], _Job(loop=self._loop)
        self._sent[number], job.exchange = False, exchange
        try:
            process.start(Get(number, process.number_of(route), target, headers, wanted, spans), job)
        except UnicodeEncodeError:
            return None
        self._numbers.pop()
        return job

    def _fetched(self, job: _Job, report: Fetched) -> None:
        exchange = job.exchange
        exchange.sent, exchange.status = bool(self._sent[report.number]), report.status
        exchange.body_bytes = report.body_bytes
        if report.headers is not None:
            exchange.headers, exchange.body = report.headers, bytearray(report.body)
        self._numbers.append(report.number)
        job.end(report)

    async def get(self, route: Route, target: str, headers: str, exchange: Exchange) -> bool:
        """Complete an exchange whose buffers are in the arena. False means that the caller must send it itself."""
        spans = [(address_of(view) - self._base, len(view)) for view in exchange.into]
        if job := self.start(route, target, headers, exchange, spans):
            with contextlib.suppress(errors.ConfigError):
                await job
                return True
        return False

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        self._fork_server.close()

    def _least_busy(self) -> _Process | None:
        best = None
        for process in self._processes:
            if process.pid and (best is None or process.load < best.load):
                best = process
        return best if self._numbers else None

    async def _keep_one(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            process, born_at = _Process(self._fetched), loop.time()
            self._processes.append(process)
            try:
                await process.watch(self._fork_server.spawn())
                self._warn("a fetch worker died or hung; its requests are sent again")
            except ConnectionError:
                self._warn("no fetch worker can be started, so the daemon fetches by itself until it is restarted")
                return
            except OSError as error:
                self._warn(f"cannot start a fetch worker ({error}), so the daemon fetches by itself meanwhile")
            finally:
                process.kill()
                self._processes.remove(process)
            await asyncio.sleep(born_at + _RESPAWN_SECONDS - loop.time())
