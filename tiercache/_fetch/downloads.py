"""The first attempt at each GET. Nearly all of them succeed, so they are sent and counted in batches, with no task.

A download that fails, is slow, or cannot be signed at once gets a task, in which the fetcher retries and hedges it.
That task takes over an attempt that is under way, so nothing is sent twice.
"""

import asyncio
import functools
import itertools
import operator
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass

from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._fetch.channel import GATHER_SECONDS, MANY_REQUESTS, Spans
from tiercache._fetch.health import Outcomes
from tiercache._fetch.hedging import TICK_SECONDS, Hedging
from tiercache._fetch.limiter import Limiter, Ticket
from tiercache._fetch.workers import FetchWorkers
from tiercache._origins.base import Origin
from tiercache._origins.connection import Exchange
from tiercache._origins.signed_reads import SignedReads, SigningOrigin
from tiercache.errors import ConfigError


@dataclass(slots=True, eq=False)
class Batch:
    """What downloads that start together share. `on_end` gets each of them once, when nothing writes its spans."""

    origin: Origin
    meter: Meter
    timeout_seconds: float
    arena: memoryview
    on_end: Callable[[list["Download"]], None]


@dataclass(slots=True, eq=False, kw_only=True)
class Download(Ticket):
    """One range of an object, on its way into `spans` of the arena. `number` is the caller's own."""

    batch: Batch
    number: int
    info: ObjectInfo
    offset: int
    spans: Spans
    succeeded: bool = False
    error: BaseException | None = None
    task: "asyncio.Task[None] | None" = None
    # The rest is for its first attempt.
    sending: "asyncio.Future[None] | None" = None
    reads: SignedReads | None = None
    reply: Exchange | None = None
    ticks: int = 0

    def views(self) -> list[memoryview]:
        return [self.batch.arena[address : address + length] for address, length in self.spans]

    async def finish_first(self, get: Callable[[Meter], Coroutine[None, None, None]], meter: Meter) -> None:
        """Wait for the first attempt, and raise as `get` would have. `get` is called where the store asks for that."""
        assert self.sending
        assert self.reads
        assert self.reply
        try:
            await self.sending
        except ConfigError:  # a worker could not load the CA bundle, and so sent nothing
            pass
        else:
            if self.reply.status in (200, 206):
                return
            await self.reads.recover(self.info, self.reply)
        await get(meter)


_batch_of = operator.attrgetter("batch")


class Downloads:
    """Sends the downloads that `limiter` admits. `persist` finishes one in a task, whatever its state."""

    def __init__(
        self,
        limiter: Limiter,
        hedging: Hedging,
        outcomes: Outcomes,
        workers: FetchWorkers | None,
        persist: Callable[[Download], Coroutine[None, None, None]],
    ) -> None:
        self._limiter, self._hedging, self._outcomes = limiter, hedging, outcomes
        self._workers, self._persist = workers, persist
        self._sent: dict[asyncio.Future[None], Download] = {}
        self._ended: list[Download] = []
        self._is_ticking = False

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()  # asking for it is a system call

    def send(self, downloads: Sequence[Download]) -> None:
        """Make the first attempts of downloads that have been admitted."""
        for batch, some in itertools.groupby(downloads, _batch_of):
            origin = batch.origin
            reads = origin.signed_reads(batch.meter) if isinstance(origin, SigningOrigin) else None
            for download in some:
                if not (reads and self._send(download, reads)):
                    self.give_task(download)
        if self._sent and not self._is_ticking:
            self._is_ticking = True
            self._loop.call_later(TICK_SECONDS, self._tick)

    def _send(self, download: Download, reads: SignedReads) -> bool:
        transport, workers = reads.transport, self._workers
        try:
            target, headers, check = reads.sign(download.info, download.offset, download.size_bytes)
            reply = Exchange((), check)
            sending = workers.start(transport.route, target, headers, reply, download.spans) if workers else None
            if sending is None:
                reply.into = download.views()
                sending = transport.start(target, headers, reply)
        except Exception:  # such as a damaged version; its task meets the same error, and reports it
            return False
        download.sending, download.reads, download.reply = sending, reads, reply
        self._sent[sending] = download
        sending.add_done_callback(self._answered)
        self._hedging.began()
        return True

    def give_task(self, download: Download) -> None:
        if download.sending:  # its race counts it from now on
            self._hedging.ended(download.admitted_at, 0.0, False)
        download.task = self._loop.create_task(self._persist(download))
        # A callback, not `finally`: a task cancelled before its first step runs none of its code.
        download.task.add_done_callback(functools.partial(self._task_ended, download))

    def cancel(self, download: Download) -> None:
        """End a download soon, unless it has ended."""
        if running := download.task or download.sending:
            running.cancel()
        elif self._limiter.withdraw(download):
            self._end(download)

    def _tick(self) -> None:
        """Give a task to each download that may soon deserve a hedge."""
        slow_ticks = self._hedging.soonest_late_seconds / TICK_SECONDS
        for download in self._sent.values():
            if not download.task:
                download.ticks += 1
                if download.ticks >= slow_ticks:
                    self.give_task(download)
        self._is_ticking = bool(self._sent)
        if self._is_ticking:
            self._loop.call_later(TICK_SECONDS, self._tick)

    def _answered(self, sending: "asyncio.Future[None]") -> None:
        download = self._sent.pop(sending)
        reply, is_cancelled = download.reply, sending.cancelled()
        assert reply is not None
        has_failed = not is_cancelled and (sending.exception() is not None or reply.status not in (200, 206))
        if reply.sent and (has_failed or is_cancelled or download.task):  # the others are counted together
            batch, kind = download.batch, download.info.storage_class
            batch.meter.request(batch.origin.price_profile, kind, "get", reply.status, reply.body_bytes)
        if download.task:
            if download.task.done():
                self._task_ended(download, download.task)
        elif has_failed:
            self.give_task(download)
        else:
            download.succeeded = not is_cancelled
            self._end(download)

    def _task_ended(self, download: Download, task: "asyncio.Task[None]") -> None:
        if download.sending in self._sent:  # the task was cancelled before it took that over
            download.sending.cancel()
        elif download.task:
            download.error = None if task.cancelled() else task.exception()
            download.succeeded = not (task.cancelled() or download.error)
            download.task = download.sending = None
            self._end(download)

    def _end(self, download: Download) -> None:
        if not self._ended:
            # Workers gather their answers themselves.
            if len(self._sent) > MANY_REQUESTS and not self._workers:
                self._loop.call_later(GATHER_SECONDS, self._settle)
            else:
                self._loop.call_soon(self._settle)
        self._ended.append(download)

    def _settle(self) -> None:
        ended, self._ended, now = self._ended, [], time.monotonic()
        taskless = [download for download in ended if download.sending]
        for download in taskless:
            self._hedging.ended(download.admitted_at, now, download.succeeded)
        answered = [download for download in taskless if download.succeeded]
        for (batch, kind), some in itertools.groupby(answered, lambda one: (one.batch, one.info.storage_class)):
            count = size_bytes = 0
            for download in some:
                assert download.reply is not None
                count, size_bytes = count + 1, size_bytes + download.reply.body_bytes
                self._outcomes.answered(now - download.admitted_at)
            batch.meter.request(batch.origin.price_profile, kind, "get", 200, size_bytes, count)
        self._limiter.leave(*ended)
        for batch, some in itertools.groupby(ended, _batch_of):
            batch.on_end(list(some))
