"""Requests to one store: queued by priority, retried with jittered backoff, and hedged."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._fetch.gate import Gate, Priority, Ticket
from tiercache._fetch.races import Races
from tiercache._fetch.workers import Workers
from tiercache._origins.base import Origin, TransientError
from tiercache._origins.transport import SharedBuffers
from tiercache.errors import StoreError

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_WARN_SECONDS = 5.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_SECONDS = 4.0


async def _within_cap(
    call: Callable[[Meter], Awaitable[T]], price: tuple[str | None, str, str, int], meter: Meter
) -> T:
    reserved_usd = meter.reserve(*price)
    try:
        return await call(meter)
    finally:
        meter.release(reserved_usd)


class Fetcher:
    def __init__(self, max_requests: int, warn: Callable[[str], None], workers: Workers | None) -> None:
        self.gate = Gate(max_requests)
        self._warn, self._workers = warn, workers
        self._races = Races()
        self._has_answered = False
        self._warned_at = 0.0

    async def ask(
        self,
        origin: Origin,
        operation: str,
        url: str,
        call: Callable[[Meter], Awaitable[T]],
        meter: Meter,
        patience: float,
    ) -> T:
        """Make a request that reads no object, retrying for up to `patience` seconds."""
        patience = patience if self._has_answered else min(patience, FIRST_CONTACT_SECONDS)
        attempt = functools.partial(_within_cap, call, (origin.price_profile, "STANDARD", operation, 0))
        return await self._retry(url, attempt, Ticket(Priority.DEMAND, 0), meter, patience)

    async def read(
        self,
        origin: Origin,
        info: ObjectInfo,
        offset: int,
        into: Sequence[memoryview],
        ticket: Ticket,
        meter: Meter,
        patience: float,
    ) -> None:
        """Fill `into`, which is in the arena. Nothing writes to it once this has returned or raised."""
        if self._workers:
            into = SharedBuffers(into, self._workers.get)
        get = functools.partial(origin.read, info, offset, into)
        if meter.caps:
            get = functools.partial(
                _within_cap, get, (origin.price_profile, info.storage_class, "get", ticket.size_bytes)
            )
        await self._retry(info.url, functools.partial(self._races.run, get, ticket.size_bytes), ticket, meter, patience)

    async def _retry(
        self, url: str, call: Callable[[Meter], Awaitable[T]], ticket: Ticket, meter: Meter, patience: float
    ) -> T:
        backoff_seconds, failing_since = _FIRST_BACKOFF_SECONDS, None
        while True:
            try:
                await self.gate.enter(ticket)
                result = await call(meter)
            except TransientError as error:
                now = time.monotonic()
                failing_since = failing_since or now
                if now - failing_since >= patience:
                    raise TransientError(
                        f"gave up on {url} after {now - failing_since:.0f} s: {error}. "
                        "Check the endpoint and the network; TIERCACHE_RETRY_SECONDS sets how long to try"
                    ) from None
                if now - failing_since > _WARN_SECONDS and now - self._warned_at > 6 * _WARN_SECONDS:
                    self._warned_at = now
                    self._warn(f"cannot read {url}: {error}; retrying for up to {patience:.0f} s")
            except StoreError:
                self._has_answered = True
                raise
            else:
                self._has_answered = True
                return result
            finally:
                self.gate.leave(ticket)
            await asyncio.sleep(random.uniform(0, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            meter = meter.about("retry")
