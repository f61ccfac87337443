"""When the store's word on its objects is too old, and asking for it again. While the store is down, the old serves."""

import math
import time
from collections.abc import Callable, Coroutine
from typing import NamedTuple, TypeVar

from tiercache._base.settings import DEFAULT_METADATA_TTL
from tiercache._cost.meter import Meter
from tiercache._engine.context import Caller
from tiercache._engine.listings import Listing, Seen, SeenPage
from tiercache._engine.sharing import Key, SharedRequests
from tiercache._fetch.fetcher import FIRST_CONTACT_SECONDS
from tiercache._origins.base import Origin, TransientError

T = TypeVar("T")

_REST_SECONDS = 2.0
_RECHECK_SECONDS = 0.5


class Freshness(NamedTuple):
    """Which of the store's answers a request accepts: those that are young enough, and were asked for late enough."""

    ttl_seconds: float
    asked_after: float = -math.inf

    @classmethod
    def of(cls, origin: Origin, caller: Caller, asked_after: float | None, now: float) -> "Freshness":
        """Return the rule for a request. A TTL that the user set comes first. Only opens have `asked_after`."""
        if caller.metadata_ttl is not None:
            return cls(caller.metadata_ttl)
        if asked_after is None:
            asked_after = now if origin.endpoint == "file://" else -math.inf
        return cls(DEFAULT_METADATA_TTL, asked_after)

    def accepts(self, answer: Seen | SeenPage | Listing) -> bool:
        return answer.asked_at > self.asked_after and 0 <= time.time() - answer.answered_at < self.ttl_seconds

    @property
    def is_ttl_only(self) -> bool:
        return self.asked_after == -math.inf


def listing_meter(caller: Caller, prefix: str) -> Meter:
    return caller.meter.about("listing", prefix[: prefix.rfind("/") + 1])


class Refresher:
    """Sends the node's listings and HEADs, and remembers which stores did not answer."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.requests, self._warn = SharedRequests(), warn
        self._down_until: dict[str, float] = {}

    def is_down(self, origin: Origin) -> bool:
        return origin.endpoint in self._down_until

    async def refresh(
        self,
        key: Key,
        caller: Caller,
        freshness: Freshness,
        work: Callable[[float], Coroutine[None, None, T]],
        stale: T | None,
    ) -> T:
        """Ask the store, or while it is down give `stale`. Only the first to find it down waits for long."""
        endpoint, timeout_seconds, started = key[1], caller.timeout_seconds, time.monotonic()
        if stale is not None:
            if started < self._down_until.get(endpoint, 0):
                return stale
            timeout_seconds = min(
                timeout_seconds, _RECHECK_SECONDS if endpoint in self._down_until else FIRST_CONTACT_SECONDS
            )
        try:
            fresh = await self.requests.once(key, caller, freshness.asked_after, lambda: work(timeout_seconds))
        except TransientError as error:
            if stale is None:
                raise
            now = time.monotonic()
            self._down_until[endpoint] = now + max(_REST_SECONDS, now - started)
            self._warn(f"the store does not answer, so the listings and versions last seen are used: {error}")
            return stale
        self._down_until.pop(endpoint, None)
        return fresh
