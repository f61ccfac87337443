"""Keeping a large listing fresh while it is read, by listing its sections again as they expire."""

import asyncio
import functools
import math
import time

from tiercache._base.objects import ObjectInfo
from tiercache._base.urls import split_url
from tiercache._engine.context import Caller
from tiercache._engine.fetchers import Fetchers
from tiercache._engine.listings import PAGE_OBJECTS, Listing, Section, Seen
from tiercache._engine.refreshing import Freshness, Refresher, listing_meter
from tiercache._origins.base import Origin
from tiercache.errors import TiercacheError

_PARALLEL_CHECKS = 16
_PAGES_A_CHECK = 8
_CHECK_AHEAD_SECONDS = 10.0


class SectionChecks:
    def __init__(self, fetchers: Fetchers, refresher: Refresher) -> None:
        self._fetchers, self._refresher = fetchers, refresher
        self._checking = asyncio.Semaphore(_PARALLEL_CHECKS)
        self._ahead: dict[Section, asyncio.Task[float]] = {}

    async def confirmed(
        self, origin: Origin, listing: Listing, url: str, caller: Caller, ttl_seconds: float
    ) -> Seen | None:
        """Check an expired object's section, if the listing is busy. Return the object if it has not changed."""
        if not (listing.is_in_demand and ttl_seconds):
            return None
        if (section := listing.section_to_check(url, origin.lists_from_key, time.time() - ttl_seconds)) is None:
            return None
        asked_at = await self._check(origin, listing, section, caller)
        return seen if (seen := listing.find(url)) and seen.asked_at >= asked_at else None

    def check_ahead(self, origin: Origin, listing: Listing, seen: Seen, caller: Caller, ttl_seconds: float) -> None:
        """Check a busy listing's section in the background shortly before it expires, so that no reader waits."""
        due = time.time() - max(ttl_seconds / 2, ttl_seconds - _CHECK_AHEAD_SECONDS)
        if seen.answered_at > due or len(listing.table) <= PAGE_OBJECTS or not listing.is_in_demand:
            return
        if len(self._ahead) >= _PARALLEL_CHECKS // 2 or self._refresher.is_down(origin):
            return
        section = listing.section_to_check(seen.info.url, origin.lists_from_key, due)
        if section and section not in self._ahead:
            self._ahead[section] = task = asyncio.create_task(self._check(origin, listing, section, caller))
            task.add_done_callback(lambda _: self._ahead.pop(section))

    def cancel(self) -> None:
        """End the checks that run in the background."""
        for task in self._ahead.values():
            task.cancel()

    async def _check(self, origin: Origin, listing: Listing, section: Section, caller: Caller) -> float:
        """List a section again, and return when that began. What it does not confirm is left to HEADs."""
        key, after = split_url(section.prefix)[1], section.after and split_url(section.after)[1]
        meter, last_url = listing_meter(caller, listing.prefix), listing.table.urls[section.rows[-1]]

        async def work(timeout_seconds: float) -> float:
            async with self._checking:
                asked_at, current, token = time.time(), set[ObjectInfo](), None
                for _ in range(_PAGES_A_CHECK):
                    call = functools.partial(origin.list_page, key, after, token)
                    page = await self._fetchers[origin].ask(
                        origin, "list", section.prefix, call, meter, timeout_seconds
                    )
                    current.update(page.objects)
                    is_past = origin.lists_from_key and page.objects and page.objects[-1].url >= last_url
                    if (token := page.token) is None or is_past:
                        break
                else:
                    listing.can_be_checked = False
                listing.note_check(section.rows, current, asked_at)
                return asked_at

        try:
            name = "check", origin.endpoint, (listing, section)
            return await self._refresher.refresh(name, caller, Freshness(math.inf), work, math.inf)
        except TiercacheError:  # this identity may not list, or the store does not list by such a prefix
            listing.note_check(section.rows, (), time.time())
            return math.inf
