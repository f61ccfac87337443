"""Fetching a folder's objects while it is still being listed, for a warm that takes all that fits of it.

Nobody knows yet what the warm wants, so this takes only free room: whatever it evicted might be wanted too. The warm
then finds the objects in the cache, fetches the rest, and reports the errors.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from tiercache._base.clutter import is_clutter
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.units import MIB
from tiercache._engine.context import Caller
from tiercache._engine.engine import Engine
from tiercache._engine.flights import Flight
from tiercache._engine.reasons import Reason
from tiercache._engine.warming import Warming, start_fetches
from tiercache._fetch.limiter import Priority
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds
from tiercache._tiers.tenants import Tenant
from tiercache.errors import TiercacheError

# A listing can be far faster than fetching. The pages that find the queue full are left to the warm.
_QUEUED_PAGES = 16
# The warm shows no progress until the fetches under way have ended. Those are of two pages, and so much of each.
_PAGE_BYTES = 128 * MIB
# Half leaves room for the listing itself, and for segments that are partly filled.
_ROOM_SHARE = 0.5


class EarlyFetching:
    """Fetches the pages of the caller's listings of these folders until `finish`, and holds them until `close`."""

    def __init__(self, engine: Engine, warming: Warming, folders: Sequence[str], caller: Caller) -> None:
        self._engine, self._tiers, self._caller, self._folders = engine, engine.tiers, caller, folders
        self._pool = pool = engine.tiers.pools[-1]
        self._budget_bytes = _ROOM_SHARE * warming.room_bytes(pool)
        self._holds, self._tenants = Holds(len(pool.segments.generations)), set[Tenant]()
        pool.holds.add(self._holds)
        holds = (None, self._holds) if engine.tiers.disk else (self._holds, None)
        token = engine.tiers.new_token()
        self._reason = Reason(Priority.WARM, "warm", token, Precedence.SPARE, Precedence.SPARE, *holds)
        self._latest: dict[str, list[ObjectInfo]] = {}
        self._pages: asyncio.Queue[tuple[str, list[ObjectInfo]]] = asyncio.Queue(_QUEUED_PAGES)
        self._is_finished = False
        self._task = asyncio.create_task(self._run())
        caller.client.page_listeners |= dict.fromkeys(folders, self._add)

    def _add(self, folder: str, objects: list[ObjectInfo]) -> None:
        """Queue the page before this one. The last page gains nothing here, and most listings have no other."""
        earlier, self._latest[folder] = self._latest.get(folder), objects
        if earlier and not self._pages.full():
            self._pages.put_nowait((folder, earlier))

    async def _run(self) -> None:
        """Fetch until the room runs out or something fails, since the warm would pay for each failure again."""
        earlier, latest = list[Flight](), list[Flight]()
        with contextlib.suppress(TiercacheError):
            while self._budget_bytes > 0:
                folder, objects = await self._pages.get()
                await self._tiers.flights.wait(earlier)
                if any(flight.error for flight in (*earlier, *latest)):
                    break
                if data := [info for info in objects if info.size and not is_clutter(info.url[len(folder) :])]:
                    earlier, latest = latest, await self._start(folder, ObjectTable.of(data))

    async def _start(self, folder: str, objects: ObjectTable) -> list[Flight]:
        tiers, source = self._tiers, await self._engine.source(objects, folder, self._caller)
        gets = tiers.flights.as_gets(source, tiers.missing(source, objects.whole()), self._reason)
        free_bytes = self._pool.capacity_bytes - self._pool.used_bytes
        gets = gets[gets.lengths.cumsum() <= min(self._budget_bytes, _ROOM_SHARE * free_bytes, _PAGE_BYTES)].tagged(0)
        self._budget_bytes -= gets.total_bytes
        if len(gets) and source.tenant not in self._tenants:
            self._tenants.add(source.tenant)
            source.tenant.warmings += 1
        return (await start_fetches(self._engine.warmings, source, gets, self._reason))[0]

    def _stop(self) -> None:
        for folder in self._folders:
            self._caller.client.page_listeners.pop(folder, None)
        self._task.cancel()

    async def finish(self) -> None:
        """Wait until all that has been given room is in its tiers, so that the warm does not count that room twice."""
        if self._is_finished:
            return
        self._is_finished = True
        self._stop()
        flights = self._tiers.flights
        await flights.wait([flight for flight in flights.active.values() if flight.reason is self._reason])
        if self._tiers.disk and self._tenants:
            await self._tiers.disk.flushed()

    def close(self) -> None:
        """Send no more GETs, and let go of what was fetched. GETs that have been sent still arrive."""
        self._stop()
        self._tiers.flights.cancel([self._reason])
        self._pool.holds.discard(self._holds)
        while self._tenants:
            self._tenants.pop().warmings -= 1
