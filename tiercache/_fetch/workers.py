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
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tiercache import errors
from tiercache._base.mapping import address_of
from tiercache._base.units import GIB, KIB, MIB
from tiercache._fetch.channel import (
    AnyRangeCheck,
    Cancel,
    Fetched,
    Get,
    OpenRoute,
    Ping,
    Report,
    Spans,
    Sum,
    WorkerChannel,
)
from tiercache._fetch.fork_server import ForkServer
from tiercache._fetch.worker import Checksums, Inheritance, work
from tiercache._origins.base import NoAnswerError, NoConnectionError, TransientError
from tiercache._origins.connection import Exchange
from tiercache._origins.transport import Route

_MAX_JOBS = 8192
_MAX_ROUTES = 256
_TICK_SECONDS = 0.5
_SILENT_TICKS = 8
# A worker that dies younger than this is replaced only after it, so that one that cannot live is no busy loop.
_RESPAWN_SECONDS = 1.0
# A request costs a worker about as much as so many bytes of its body do.
_REQUEST_BYTES = 100 * KIB
_SUM_BYTES = 8 * MIB
_PROCESS_BYTES = 32 * MIB
_PAGE_TABLE_SHARE = 8 / mmap.PAGESIZE
_ERRORS: dict[str, type[Exception]] = {name: getattr(errors, name) for name in errors.__all__}
_ERRORS |= {kind.__name__: kind for kind in (NoAnswerError, NoConnectionError)}


def default_count(cores: int, ram_bytes: int) -> int:
    """Return the default number of fetch workers. A small machine gets none, since one event loop keeps up there."""
    return min(8, cores // 16, ram_bytes // (2 * GIB))


@dataclass(slots=True)
class _Job:
    weight: int
    ended: "asyncio.Future[None]"
    done: Fetched | None = None


class _Process:
    """One fetch worker. It gets no job until it has sent its pid, without which it could not be killed."""

    def __init__(self) -> None:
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

    def start(self, order: Get | Sum, weight: int) -> _Job:
        self.channel.post(order)
        job = self._jobs[order.number] = _Job(weight, asyncio.get_running_loop().create_future())
        self.load += weight
        return job

    async def call_off(self, number: int, job: _Job) -> None:
        """Cancel a job and wait until the worker has ended it, even if this task is cancelled meanwhile."""
        self.channel.post(Cancel(number))
        while job.done is None:
            job.ended = asyncio.get_running_loop().create_future()
            with contextlib.suppress(asyncio.CancelledError):
                await job.ended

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
            job.done = report
            if not job.ended.done():
                job.ended.set_result(None)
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

    def __init__(self, count: int, arena: memoryview, checksums: Checksums, warn: Callable[[str], None]) -> None:
        self.memory_bytes = _PROCESS_BYTES + count * int(_PROCESS_BYTES + len(arena) * _PAGE_TABLE_SHARE)
        """What they may take beside the arena, with the process that forks them."""
        self._warn, self._arena, self._base = warn, arena, address_of(arena)
        self._sent = mmap.mmap(-1, _MAX_JOBS)
        self._fork_server = ForkServer(functools.partial(work, Inheritance(arena, self._sent, checksums)))
        self._numbers = list(range(_MAX_JOBS))
        self._processes: list[_Process] = []
        self._supervisors = [asyncio.create_task(self._keep_one()) for _ in range(count)]

    async def get(self, route: Route, target: str, headers: str, exchange: Exchange) -> bool:
        """Complete an exchange whose buffers are in the arena. False means that the caller must send it itself."""
        process, wanted = self._least_busy(), exchange.accept
        if process is None or not isinstance(wanted, AnyRangeCheck):
            return False
        number = self._numbers[-1]
        self._sent[number] = False
        try:
            order = Get(number, process.number_of(route), target, headers, wanted, self._spans(exchange.into))
            job = process.start(order, wanted.length + _REQUEST_BYTES)
        except UnicodeEncodeError:
            return False
        try:
            done = await self._finish(process, job)
        finally:
            assert job.done is not None
            exchange.sent = bool(self._sent[number])
            exchange.status, exchange.body_bytes = job.done.status, job.done.body_bytes
        if done.error:
            name, message = done.error
            if name == errors.ConfigError.__name__:  # the CA bundle has gone since the daemon loaded it
                return False
            raise _ERRORS.get(name, TransientError)(message)
        if done.headers is not None:
            exchange.headers, exchange.body = done.headers, bytearray(done.body)
        return True

    async def checksums(self, extents: Sequence[tuple[bytes, Sequence[memoryview]]]) -> list[bytes | None]:
        """Have workers checksum each extent. None means that the caller must, as for bytes outside the arena."""
        found: list[bytes | None] = [None] * len(extents)

        async def ask(rows: list[int]) -> None:
            if process := self._least_busy():
                order = Sum(self._numbers[-1], [(extents[row][0], self._spans(extents[row][1])) for row in rows])
                done = await self._finish(process, process.start(order, _REQUEST_BYTES))
                for row, sums in zip(rows, done.sums, strict=False):  # a dead worker gives none
                    found[row] = sums

        groups: defaultdict[int, list[int]] = defaultdict(list)
        size_bytes = 0
        for row, (_, views) in enumerate(extents):
            if all(view.obj is self._arena.obj for view in views):
                groups[size_bytes // _SUM_BYTES].append(row)
                size_bytes += sum(map(len, views))
        await asyncio.gather(*map(ask, groups.values()))
        return found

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

    def _spans(self, views: Sequence[memoryview]) -> Spans:
        return [(address_of(view) - self._base, len(view)) for view in views]

    async def _finish(self, process: _Process, job: _Job) -> Fetched:
        """Wait for the job that has just been started under the last free number."""
        number = self._numbers.pop()
        try:
            await job.ended
        except asyncio.CancelledError:
            await process.call_off(number, job)
            raise
        finally:
            self._numbers.append(number)
        assert job.done is not None
        return job.done

    async def _keep_one(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            process, born_at = _Process(), loop.time()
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
