"""Requests to one store: queued by priority, retried with jittered backoff, slowed when throttled, and hedged."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tiercache._cost.meter import Meter
from tiercache._fetch.concurrency import Concurrency
from tiercache._fetch.downloads import Download, Downloads
from tiercache._fetch.health import Outcomes, StoreHealth, without_secrets
from tiercache._fetch.limiter import Limiter, Priority, Ticket
from tiercache._fetch.races import HeadStart, Races
from tiercache._fetch.throttle import Throttle
from tiercache._fetch.workers import FetchWorkers
from tiercache._origins.base import Origin, ServerError, ThrottledError, TransientError
from tiercache._origins.transport import SharedBuffers
from tiercache.errors import StoreError

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_WARN_SECONDS = 5.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_SECONDS = 4.0
# A Retry-After is cut to the retry time. Those who waited for it get this much longer, to make one more attempt.
_LAST_ATTEMPT_SECONDS = 1.0


class _OutOfTimeError(TransientError):
    """A request's retry time ended while a throttle held it back."""


@dataclass(slots=True)
class _Throttled:
    """A bucket or host that has asked for fewer requests. With its own limiter, it slows no other."""

    throttle: Throttle
    limiter: Limiter
    reason: str = ""


@dataclass(slots=True)
class _Request:
    """One request, across its attempts. With `is_probe`, it gives up early if the store has never answered."""

    origin: Origin
    url: str
    ticket: Ticket
    timeout_seconds: float
    is_probe: bool = False
    is_sent: bool = False
    """Whether its first attempt is under way already."""
    failing_since: float | None = None
    throttled: _Throttled | None = None
    throttle_ticket: Ticket | None = None

    @property
    def scope(self) -> tuple[Origin, str]:
        return self.origin, self.origin.throttled_as(self.url)

    async def enter_throttle(self, entry: _Throttled) -> None:
        self.throttled, self.throttle_ticket = entry, Ticket(self.ticket.priority, 0)
        self.ticket.on_promotion = functools.partial(entry.limiter.promote, self.throttle_ticket)
        await entry.limiter.enter(self.throttle_ticket)
        while (seconds := entry.throttle.held_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def leave_throttle(self) -> None:
        if self.throttled and self.throttle_ticket:
            self.throttled.limiter.leave(self.throttle_ticket)
            self.throttled = self.throttle_ticket = self.ticket.on_promotion = None


async def _within_cap(
    call: Callable[[Meter], Awaitable[T]], price: tuple[str | None, str, str, int], meter: Meter
) -> T:
    reserved_usd = meter.reserve(*price)
    try:
        return await call(meter)
    finally:
        meter.release(reserved_usd)


class Fetcher:
    def __init__(self, max_requests: int, warn: Callable[[str], None], workers: FetchWorkers | None) -> None:
        self._concurrency = Concurrency(max(1, max_requests * 4 // 5))
        self.limiter = Limiter(self._concurrency, self._send)
        self._warn, self._workers = warn, workers
        self._outcomes = Outcomes()
        self._races = Races(self._outcomes.failed)
        self._downloads = Downloads(self.limiter, self._races.hedging, self._outcomes, workers, self._persist)
        self._throttled: dict[tuple[Origin, str], _Throttled] = {}
        self._queued = self._retrying = 0
        self._has_answered = False
        self._warned_at = 0.0

    async def ask(
        self,
        origin: Origin,
        operation: str,
        url: str,
        call: Callable[[Meter], Awaitable[T]],
        meter: Meter,
        timeout_seconds: float,
    ) -> T:
        """Make a request that reads no object, retrying for up to `timeout_seconds`."""

        async def prepared(meter: Meter) -> T:
            await origin.prepare(meter)
            return await call(meter)

        attempt = functools.partial(_within_cap, prepared, (origin.price_profile, origin.storage_class, operation, 0))
        return await self._retry(
            _Request(origin, url, Ticket(Priority.DEMAND, 0), timeout_seconds, True), attempt, meter
        )

    def start(self, downloads: Sequence[Download]) -> None:
        """Start the downloads of one batch. None of them ends before this returns."""
        if self._throttled:
            self._forget_throttles()
        if self._throttled or downloads[0].batch.meter.caps:  # each then needs a decision of its own
            for download in downloads:
                self._downloads.give_task(download)
        else:
            self.limiter.queue(downloads)

    def cancel(self, download: Download) -> None:
        self._downloads.cancel(download)

    def _send(self, downloads: list[Download]) -> None:
        if self._throttled:  # since they were queued
            for download in downloads:
                self._downloads.give_task(download)
        else:
            self._downloads.send(downloads)

    async def _persist(self, download: Download) -> None:
        """Finish a download, with retries and hedges. Nothing writes to its spans after this returns or raises."""
        batch, info, into, size_bytes = download.batch, download.info, download.views(), download.size_bytes
        if self._workers:
            into = SharedBuffers(into, self._workers.get)
        get = functools.partial(batch.origin.read, info, download.offset, into)
        if batch.meter.caps:
            price = batch.origin.price_profile, info.storage_class, "get", size_bytes
            get = functools.partial(_within_cap, get, price)
        firsts = []
        if download.sending:
            firsts.append(
                HeadStart(functools.partial(download.finish_first, get), download.admitted_at, download.ticks)
            )

        def attempt(meter: Meter) -> Awaitable[None]:
            return self._races.run(get, size_bytes, meter, firsts.pop() if firsts else None)

        request = _Request(batch.origin, info.url, download, batch.timeout_seconds, is_sent=bool(firsts))
        await self._retry(request, attempt, batch.meter)

    def health(self, endpoint: str) -> StoreHealth:
        outcomes, now, usual_limit = self._outcomes, time.monotonic(), self._concurrency.limit
        throttles = [entry.throttle for entry in self._throttled.values() if not self._is_over(entry, now)]
        return StoreHealth(
            endpoint=without_secrets(endpoint),
            in_flight=self.limiter.in_flight,
            queued=self._queued + self.limiter.taskless,
            retrying=self._retrying,
            is_throttled=any(throttle.is_felt(now, usual_limit) for throttle in throttles),
            failures=dict(outcomes.failures),
            last_error=outcomes.last_error,
            last_error_at=outcomes.last_error_at,
            latency_counts=tuple(outcomes.latency_counts),
            latency_sum_seconds=outcomes.latency_sum_seconds,
        )

    async def _retry(self, request: _Request, call: Callable[[Meter], Awaitable[T]], meter: Meter) -> T:
        ticket, backoff_seconds = request.ticket, _FIRST_BACKOFF_SECONDS
        try:
            while True:
                try:
                    if not request.is_sent:
                        await self._enter(request)
                    result = await self._attempt(request, call, meter)
                except TransientError as error:
                    self.limiter.leave(ticket)
                    backoff_until = time.monotonic() + random.uniform(0, backoff_seconds)
                    await self._after_failure(request, error)
                else:
                    return result
                finally:
                    self.limiter.leave(ticket)
                    request.leave_throttle()
                await asyncio.sleep(backoff_until - time.monotonic())
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                meter = meter.about("retry")
        finally:
            self._retrying -= request.failing_since is not None

    async def _attempt(self, request: _Request, call: Callable[[Meter], Awaitable[T]], meter: Meter) -> T:
        began, request.is_sent = request.ticket.admitted_at, False
        try:
            result = await call(meter)
        except StoreError as error:
            self._outcomes.failed(error, time.monotonic() - began)
            self._has_answered |= isinstance(error, ServerError) or not isinstance(error, TransientError)
            raise
        now = time.monotonic()
        self._outcomes.answered(now - began)
        if self._throttled and (entry := request.throttled or self._throttled.get(request.scope)):
            entry.throttle.served(now)
        return result

    async def _enter(self, request: _Request) -> None:
        """Wait for a slot in the endpoint's limiter, and before that in a throttled bucket's or host's own."""
        self._queued += 1
        try:
            while True:
                if not request.ticket.admitted:
                    if self._throttled and (entry := self._throttle_of(request)):
                        await self._wait_out(request, entry)
                    await self.limiter.enter(request.ticket)
                entry = self._throttle_of(request) if self._throttled else None
                if entry is None or (entry is request.throttled and entry.throttle.held_until <= time.monotonic()):
                    return
                self.limiter.leave(request.ticket)  # the store began to throttle while this request was queued
                request.leave_throttle()
        finally:
            self._queued -= 1

    async def _wait_out(self, request: _Request, entry: _Throttled) -> None:
        """Wait for a slot under a throttle. Only time in which the store serves nobody counts toward the timeout."""
        throttle, began = entry.throttle, time.monotonic()

        def seconds_left() -> float:
            served_seconds = max(0.0, throttle.served_at - began)
            return (request.failing_since or began) + served_seconds + request.timeout_seconds - time.monotonic()

        turn = asyncio.ensure_future(request.enter_throttle(entry))
        try:
            while not turn.done():
                if seconds_left() + _LAST_ATTEMPT_SECONDS <= 0:
                    raise _OutOfTimeError(entry.reason)
                await asyncio.wait([turn], timeout=seconds_left() + _LAST_ATTEMPT_SECONDS)
        except _OutOfTimeError:
            self._note_failing(request, began)
            raise
        finally:
            turn.cancel()
        if request.failing_since:
            request.failing_since += max(0.0, throttle.served_at - began)

    async def _after_failure(self, request: _Request, error: TransientError) -> None:
        """Slow down if the store asked for that, and give up if the retry time is over."""
        now = time.monotonic()
        failing_seconds = now - self._note_failing(request, now)
        timeout_seconds = request.timeout_seconds
        if request.is_probe and not (self._has_answered or any(self._outcomes.latency_counts)):
            timeout_seconds = min(timeout_seconds, FIRST_CONTACT_SECONDS)
        if isinstance(error, ThrottledError):
            hold_seconds = min(error.retry_after_seconds, timeout_seconds - failing_seconds)
            throttle = self._slow_down(request, str(error), hold_seconds)
        url = without_secrets(request.url)
        if failing_seconds >= timeout_seconds or isinstance(error, _OutOfTimeError):
            is_busy = isinstance(error, ThrottledError | _OutOfTimeError)
            raise TransientError(
                f"gave up on {url} after {failing_seconds:.0f} s: {error}. "
                f"{'The store is overloaded or limits its rate' if is_busy else 'Check the endpoint and the network'}; "
                "TIERCACHE_RETRY_SECONDS sets how long to try"
            ) from None
        waits_long = isinstance(error, ThrottledError) and hold_seconds > _WARN_SECONDS
        if (failing_seconds > _WARN_SECONDS or waits_long) and now - self._warned_at > 6 * _WARN_SECONDS:
            self._warned_at = now
            self._warn(f"cannot read {url}: {error}; retrying for up to {timeout_seconds:.0f} s")
        if isinstance(error, ThrottledError) and request.throttled and hold_seconds <= 0:
            await asyncio.sleep(random.uniform(0, min(throttle.pause_seconds(now), timeout_seconds - failing_seconds)))

    def _note_failing(self, request: _Request, since: float) -> float:
        if request.failing_since is None:
            request.failing_since = since
            self._retrying += 1
        return request.failing_since

    def _slow_down(self, request: _Request, reason: str, hold_seconds: float) -> Throttle:
        now, entry = time.monotonic(), self._throttle_of(request)
        if entry is None:
            self._forget_throttles()
            throttle = Throttle(self.limiter.in_flight + 1, now)
            entry = self._throttled[request.scope] = _Throttled(throttle, Limiter(throttle))
        entry.reason = reason
        entry.throttle.refused(now, hold_seconds)
        self._races.paused_until = max(self._races.paused_until, entry.throttle.held_until)
        return entry.throttle

    def _forget_throttles(self) -> None:
        now = time.monotonic()
        self._throttled = {scope: old for scope, old in self._throttled.items() if not self._is_over(old, now)}

    def _throttle_of(self, request: _Request) -> _Throttled | None:
        entry = self._throttled.get(scope := request.scope)
        if entry and self._is_over(entry, time.monotonic()):
            del self._throttled[scope]
            return None
        return entry

    def _is_over(self, entry: _Throttled, now: float) -> bool:
        return entry.throttle.is_over(now, self._concurrency.limit)
