"""`tiercache warm`, as the engine sees it: whether it fits, fetching it, and how far it has come.

A client first has every part checked. The engine then decides whether the whole fits, and sets that room aside, so a
warm that is let in can finish. Its data then waits for its job, as `tiers.tenants` explains.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tiercache._base.findings import Fit, WarmingOutcome
from tiercache._base.ranges import Flags, Ranges
from tiercache._base.rules import TIGHT_GAP_BYTES
from tiercache._engine import sizing
from tiercache._engine.context import ObjectSource
from tiercache._engine.datasets import Datasets
from tiercache._engine.flights import Flight
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.reads import Reads
from tiercache._engine.reasons import Reason
from tiercache._fetch.limiter import Priority
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds, Pool
from tiercache._tiers.tenants import WAIT_SECONDS, Tenant
from tiercache.errors import TiercacheError

MAX_ENDED_WARMINGS = 16

_RATE_SECONDS = 10.0
# How long a warm that can start no fetch waits: beside other loads, which go first, and with nothing under way.
_YIELDING_SECONDS, _STUCK_SECONDS = 120.0, 3.0


def absent(tiers: Hierarchy, source: ObjectSource, ranges: Ranges) -> Ranges:
    """The GETs that it would take to have all of `ranges` in the cache. What is on its way may yet fail."""
    ranges = ranges.nonempty().coalesced()
    found = source.find(tiers.ram.pool, source.find(tiers.disk.pool, ranges).holes if tiers.disk else ranges)
    pending = tiers.flights.pending(found.extents)
    holes = found.holes if pending is None else Ranges.join(found.holes, found.pieces[pending]).coalesced()
    return holes.cut(tiers.flights.max_bytes)


def _add(needs: dict[Tenant, sizing.Need], tenant: Tenant, ranges: Ranges, url_bytes: float) -> None:
    need = needs.get(tenant, sizing.Need(0))
    needs[tenant] = sizing.Need(need.stored_bytes + ranges.total_bytes, need.objects + len(ranges), url_bytes)


@dataclass
class Warmings:
    """An engine's warms that are running or have lately ended, and the parts of the engine that they work with."""

    tiers: Hierarchy
    datasets: Datasets
    reads: Reads
    advise: Callable[[Sequence[sizing.Need]], sizing.Advice]
    all: list["Warming"] = field(default_factory=list)


class Warming:
    """One run of `warm`. A check or a dry run is one too, which ends after `fit`."""

    def __init__(self, warmings: Warmings, urls: list[str]) -> None:
        self._warmings, self._tiers = warmings, warmings.tiers
        self.urls, self.detail, self.total_bytes = urls, "", 0
        self.state: Literal["listing", "running"] | WarmingOutcome = "listing"
        self.goal_bytes = 0
        """What will be cached in the end, which is less than the total where only a part fits."""
        self.ended_at: float | None = None
        # What each dataset amounts to, and what each tier lacks of that.
        self._wholes: dict[Tenant, sizing.Need] = {}
        self._lacks: dict[Pool, dict[Tenant, sizing.Need]] = {pool: {} for pool in self._tiers.pools}
        # For each slot, the dataset that has found some of its bytes there, and the segment's generation at that time.
        self._found = {pool: np.zeros((2, len(pool.segments.generations)), np.int64) for pool in self._tiers.pools}
        self._holds: dict[Pool, Holds] = {}
        self._pool, self._owed_bytes, self._budget_bytes = self._tiers.pools[-1], 0.0, math.inf
        self._absent_at_check: deque[int] = deque()
        self._settled_bytes = self._part_bytes = self._first_bytes = 0
        self._reason: Reason | None = None
        self._samples: deque[tuple[float, int]] = deque()

    @property
    def cached_bytes(self) -> int:
        """Of those asked for, the bytes that have arrived, now or earlier."""
        return self._settled_bytes + min(self._part_bytes, self._reason.fetched_bytes if self._reason else 0)

    def bytes_a_second(self) -> float:
        """Its recent rate. Each call takes a sample."""
        now, samples = time.monotonic(), self._samples
        samples.append((now, self.cached_bytes))
        while len(samples) > 2 and now - samples[1][0] > _RATE_SECONDS:
            samples.popleft()
        return max(0.0, (samples[-1][1] - samples[0][1]) / max(1e-3, now - samples[0][0]))

    def note_checked(self, source: ObjectSource, ranges: Ranges, gets: Ranges) -> None:
        """Add a part to the whole, with the GETs that it lacks."""
        tiers, tenant, url_bytes = self._tiers, source.tenant, sizing.mean_url_bytes(source.table)
        ranges = ranges.nonempty().coalesced()
        self.total_bytes += ranges.total_bytes
        self._settled_bytes += ranges.total_bytes - gets.total_bytes
        self._absent_at_check.append(gets.total_bytes)
        _add(self._wholes, tenant, ranges, url_bytes)
        for pool in reversed(tiers.pools):
            found = source.find(pool, ranges)
            slots, ranges = found.extents["address"] // pool.stride, found.holes
            self._found[pool][0, slots], self._found[pool][1, slots] = tenant.id, found.extents["generation"]
            _add(self._lacks[pool], tenant, ranges.coalesced(TIGHT_GAP_BYTES), url_bytes)

    def _tier(self, pool: Pool) -> str:
        return "ram" if pool is self._tiers.ram.pool else "disk"

    def _needed_bytes(self, pool: Pool) -> int:
        """Return the room that the warm needs in a tier, with whole segments for each dataset."""
        rooms = (lack.room_bytes(self._tier(pool)) for lack in self._lacks[pool].values())
        return sum(-(-room // pool.segment_bytes) * pool.segment_bytes for room in rooms)

    def _own(self, pool: Pool) -> Flags:
        """The segments with its bytes, and the others of its datasets where those are pinned or being read."""
        segments, now = pool.segments, time.time()
        kept = [tenant.id for tenant in self._wholes if tenant.is_running or tenant.pinned_until > now]
        own: Flags = (self._found[pool][1] == segments.generations) | np.isin(segments.tenants, kept) & ~segments.copies
        return own & (segments.generations > 0)

    def _others(self) -> list[Tenant]:
        """The datasets that it must leave room for."""
        now = time.time()
        return [
            tenant
            for tenant in self._tiers.tenants.all
            if (tenant.is_running or tenant.warmings or tenant.pinned_until > now) and tenant not in self._wholes
        ]

    def room_bytes(self, pool: Pool) -> float:
        """Return the room that pins, other warms and running jobs leave. Jobs larger than the tier keep half of it."""
        segments, others, now = pool.segments, self._others(), time.time()
        pinned = [tenant.id for tenant in others if tenant.pinned_until > now]
        in_use = [tenant.id for tenant in (*others, *self._wholes) if tenant.is_running or tenant.warmings]
        is_taken = self._own(pool) | np.isin(segments.tenants, pinned) & ~segments.copies
        is_taken |= pool.held() & np.isin(segments.tenants, in_use)
        taken = np.bincount(segments.tenants[is_taken], segments.sizes[is_taken], len(self._tiers.tenants.all))
        room_bytes = pool.capacity_bytes - float(taken.sum())
        room_bytes -= sum(other._still_owed_bytes for other in self._warmings.all if other._pool is pool)
        running = [tenant for tenant in others if tenant.is_running]
        needs = self._warmings.datasets.needs([*self._wholes, *running])
        rooms = {tenant: needs[tenant].room_bytes(self._tier(pool)) + pool.segment_bytes for tenant in running}
        too_large = sum(room > pool.capacity_bytes for room in rooms.values())
        for tenant, room in rooms.items():
            kept_bytes = pool.capacity_bytes / 2 / too_large if room > pool.capacity_bytes else room
            room_bytes -= max(0, kept_bytes - taken[tenant.id])
        return room_bytes

    @property
    def _still_owed_bytes(self) -> float:
        """The room that was set aside for it, and that it has not filled yet."""
        lacking = (self.total_bytes - self.cached_bytes) / max(1, self.total_bytes - self._first_bytes)
        return self._owed_bytes * lacking if self.state == "running" else 0.0

    def _repeats(self, other: "Warming") -> bool:
        """Whether another warm has been given the room for the same data, as when every rank runs the command."""
        is_same = (
            other.total_bytes == other.goal_bytes == self.total_bytes and other._wholes.keys() == self._wholes.keys()
        )
        return is_same and other.state == "running"

    def fit(self, derived_share: float) -> Fit:
        """Decide whether all that was checked fits, and in which tier: the disk where it can."""
        tiers, warmings = self._tiers, self._warmings
        warmings.datasets.expected_shares |= dict.fromkeys(self._wholes, derived_share)
        rooms = {pool: self.room_bytes(pool) for pool in reversed(tiers.pools)}
        fitting = [pool for pool, room in rooms.items() if self._needed_bytes(pool) <= max(0, room)]
        fitting = fitting or [other._pool for other in warmings.all if self._repeats(other)]
        self._pool = fitting[0] if fitting else max(rooms, key=rooms.__getitem__)
        needed_bytes, absent_bytes = self._needed_bytes(self._pool), self.total_bytes - self._settled_bytes
        self._owed_bytes = min(needed_bytes, max(0, rooms[self._pool]))
        if not fitting:
            usable_bytes = max(0, self._owed_bytes - len(self._wholes) * self._pool.segment_bytes)
            self._budget_bytes = absent_bytes * usable_bytes / needed_bytes
        self.goal_bytes = self._settled_bytes + int(min(absent_bytes, self._budget_bytes))
        wholes = [
            whole._replace(derived_bytes=whole.stored_bytes * warmings.datasets.derived_share(tenant))
            for tenant, whole in self._wholes.items()
        ]
        kept = [*self._others(), *(one for one in self._wholes if one.is_running or one.pinned_until > time.time())]
        advice = warmings.advise([*wholes, *warmings.datasets.needs(kept).values()])
        alone = {pool: sum(one.room_bytes(self._tier(pool)) for one in self._wholes.values()) for pool in rooms}
        fits_alone = any(room <= pool.capacity_bytes for pool, room in alone.items())
        fits = bool(fitting) or not absent_bytes
        return Fit(fits, not fits and fits_alone and bool(kept), str(advice))

    def note_refused(self) -> None:
        """Have the size advice count its datasets."""
        for tenant in self._wholes:
            self._tiers.tenants.note_use(tenant, 0, time.time())

    def start(self, pin_seconds: float) -> None:
        """Set aside the room that `fit` found. What it has found in the cache becomes its datasets' own."""
        tiers, now = self._tiers, time.time()
        for pool in tiers.pools:
            segments, (finders, generations) = pool.segments, self._found[pool]
            pinned = [tenant.id for tenant in tiers.tenants.kept if tenant.pinned_until > now]
            if pool is self._pool or pool is not tiers.ram.pool:
                self._holds[pool] = holds = Holds(len(generations))
                holds.until[self._own(pool)] = 0
                pool.holds.add(holds)
            is_taken = (segments.tenants != finders) & ~np.isin(segments.tenants, pinned)
            if pool is not tiers.ram.pool:  # copies of what peers own are now to stay
                is_taken |= segments.copies & (segments.tenants == finders)
            is_taken &= (generations == segments.generations) & (generations > 0)
            for number in set(finders[is_taken].tolist()):
                owner = tiers.disk if tiers.disk and pool is tiers.disk.pool else pool
                owner.hand_over(np.flatnonzero(is_taken & (finders == number)), tiers.tenants.all[number])
        for tenant in self._wholes:
            tenant.warmings += 1
            if pin_seconds > 0:
                tiers.tenants.pin(tenant, now + pin_seconds)
        self.state, self._first_bytes = "running", self._settled_bytes
        self._samples.append((time.monotonic(), self._settled_bytes))
        self._wait_for_job()

    def _wait_for_job(self) -> None:
        now = time.time()
        share = (self.goal_bytes if self.state == "running" else self.cached_bytes) / max(1, self.total_bytes)
        for tenant, whole in self._wholes.items():
            self._tiers.tenants.note_use(tenant, 0, now)
            self._tiers.tenants.wait_for_job(tenant, now + WAIT_SECONDS, int(share * whole.stored_bytes / 2))
        self._tiers.save_datasets()

    def end(self, outcome: WarmingOutcome, detail: str = "", cached_bytes: int | None = None) -> None:
        """Give up its room. Fetches that have been sent still arrive, and are counted."""
        if self.ended_at is not None:
            return
        if cached_bytes is not None:
            self._settled_bytes, self._reason = min(max(0, cached_bytes), self.total_bytes), None
        was_running, self.state, self.detail, self.ended_at = self.state == "running", outcome, detail, time.time()
        for pool, holds in self._holds.items():
            pool.holds.discard(holds)
        if was_running:
            for tenant in self._wholes:
                tenant.warmings -= 1
            self._wait_for_job()
        self._found.clear()
        ended = [warming for warming in self._warmings.all if warming.ended_at is not None]
        for warming in sorted(ended, key=lambda warming: warming.ended_at or 0.0)[:-MAX_ENDED_WARMINGS]:
            self._warmings.all.remove(warming)

    async def fetch(self, source: ObjectSource, ranges: Ranges) -> list[TiercacheError]:
        """Fetch what is absent of a part, and return the errors met. Parts come in the order of their checks."""
        tiers, ranges = self._tiers, ranges.nonempty().coalesced().tagged(0)
        self._part_bytes = absent(tiers, source, ranges).total_bytes
        if self._absent_at_check:  # a job may have fetched some of it since
            self._settled_bytes += self._absent_at_check.popleft() - self._part_bytes
        ram_precedence, disk_precedence = (
            (Precedence.WARM, Precedence.KEEP) if self._pool is tiers.ram.pool else (Precedence.KEEP, Precedence.WARM)
        )
        holds = self._holds.get(tiers.ram.pool), self._holds[tiers.disk.pool] if tiers.disk else None
        self._reason = reason = Reason(
            Priority.WARM, "warm", tiers.new_token(), ram_precedence, disk_precedence, *holds
        )
        tiers.tenants.note_use(source.tenant, ranges.total_bytes, time.time())
        for pool in tiers.pools:
            pool.touch(source.find(pool, ranges).extents["address"] // pool.stride, source.tenant)
        todo = tiers.flights.as_gets(source, tiers.missing(source, ranges).coalesced(TIGHT_GAP_BYTES), reason)
        try:
            started, is_stuck = await start_fetches(
                self._warmings, source, todo[todo.lengths.cumsum() <= self._budget_bytes], reason
            )
            if is_stuck:
                self._budget_bytes = 0
            on_the_way = set(source.find(tiers.ram.pool, ranges).extents["flight"].tolist())
            await tiers.flights.wait(filter(None, map(tiers.flights.active.get, on_the_way)))
        finally:
            tiers.flights.cancel([reason])
        if tiers.disk:
            await tiers.disk.flushed()
        self._budget_bytes -= reason.fetched_bytes
        self._settled_bytes += self._part_bytes - absent(tiers, source, ranges).total_bytes
        self._reason = None
        return [flight.error for flight in started if isinstance(flight.error, TiercacheError)]


async def start_fetches(
    warmings: Warmings, source: ObjectSource, gets: Ranges, reason: Reason
) -> tuple[list[Flight], bool]:
    """Start the GETs as there is room for them. Return their flights, and whether it gave up waiting for room."""
    tiers, flights = warmings.tiers, warmings.tiers.flights
    started: list[Flight] = []
    progress_at = time.monotonic()
    while len(gets := tiers.missing(source, gets)):
        count = flights.from_store(source, gets, reason)
        gets = gets[count:]
        started += list(flights.active.values())[-count:] if count else []
        if not len(gets):
            break
        if busy := [flight for flight in flights.active.values() if flight.reason.priority is Priority.WARM]:
            await flights.wait(busy, 1)
            await asyncio.sleep(0.005)
            progress_at = time.monotonic()
        elif time.monotonic() - progress_at > (_YIELDING_SECONDS if tiers.is_loading else _STUCK_SECONDS):
            return started, True
        else:
            await warmings.reads.wait_for_room()
    return started, False
