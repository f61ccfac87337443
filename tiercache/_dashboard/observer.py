"""Reads the ledger for the dashboard and the metrics, no more often than it can afford."""

import asyncio
import math
import time

from tiercache._cost.rollup import grouped
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Entry, Usage
from tiercache._dashboard.history import History
from tiercache._dashboard.holdings import Holdings
from tiercache._dashboard.stores import StoreWatch
from tiercache._engine.engine import Engine

_SAMPLE_SECONDS = 5.0
# An entry takes some 20 µs to add up, so a long ledger costs a percent of a core at most.
_REST_SECONDS_AN_ENTRY = 0.002
_FREE_ENTRIES = 100


class LedgerTotals:
    """The ledger, added up. The last uses are texts as `Timeline.last_uses` gives them."""

    def __init__(self, entries: list[Entry], timeline: Timeline) -> None:
        self.timeline = timeline
        self.by_job = grouped(entries, lambda _, account: account.job)
        self.by_dataset = grouped(entries, lambda _, account: account.dataset)
        self.by_day = grouped(entries, lambda day, _: day)
        self.all = Usage.sum(self.by_day.values())
        self.job_last_uses = timeline.last_uses(entries, lambda _, account: account.job)
        self.dataset_last_uses = timeline.last_uses(entries, lambda _, account: account.dataset)


class Observer:
    """The ledger as the dashboard shows it. `totals` and `history` are as of the last `refresh`."""

    def __init__(self, engine: Engine) -> None:
        self.totals, self.history = LedgerTotals([], Timeline()), History()
        self.has_earlier_reads = False
        """Whether the ledger had anything when this daemon started."""
        self.stores = StoreWatch(engine.fetchers.health)
        self._engine, self.holdings = engine, Holdings(engine)
        self._changed_at: dict[str, float] = {}
        self._highest_costs: dict[str, float] = {}
        self._reading: asyncio.Task[None] | None = None
        self._read_at = self._rests_until = -math.inf

    async def refresh(self) -> None:
        """Read the ledger again, unless it is too soon. Callers share one reading, which outlives a cancellation."""
        if self._reading and not self._reading.done():
            await asyncio.wait([self._reading])  # it began before this call, so it may lack the latest counts
        if self._reading is None or (self._reading.done() and time.monotonic() >= self._rests_until):
            self._reading = asyncio.create_task(self._read())
        await asyncio.shield(self._reading)

    async def _read(self) -> None:
        entries, timeline = await self._engine.books.entries(), await self._engine.books.timeline()
        rest_seconds = max(0, len(entries) - _FREE_ENTRIES) * _REST_SECONDS_AN_ENTRY
        totals = await asyncio.to_thread(LedgerTotals, entries, timeline)
        if self._read_at > -math.inf:
            self._changed_at = {
                job: self._changed_at.get(job, 0.0) if usage == self.totals.by_job.get(job) else time.time()
                for job, usage in totals.by_job.items()
            }
        else:
            self.has_earlier_reads = bool(entries)
        self.totals, self._read_at = totals, time.monotonic()
        self._rests_until = self._read_at + rest_seconds
        self.history.note(self._read_at, totals.all)

    async def keep_history(self) -> None:
        """Sample while data moves, so that a page opened late has a past. An idle daemon reads nothing."""
        sampled, changed_at = None, -math.inf
        while True:
            tiers = self._engine.tiers
            signs = sum(tenant.clock for tenant in tiers.tenants.all), [pool.used_bytes for pool in tiers.pools]
            now = time.monotonic()
            self.stores.views()
            if signs != sampled or tiers.flights.active:
                sampled, changed_at = signs, now
            if self._read_at >= changed_at:
                self.history.note(now, self.totals.all)
            else:
                try:
                    await self.refresh()
                except Exception as error:
                    self._engine.warn(f"the dashboard cannot read the ledger: {error}")
            await asyncio.sleep(_SAMPLE_SECONDS)

    def seen_at(self, job: str) -> float:
        """Return when the job last read or reported, or 0 if that was before this daemon."""
        noted = self._engine.activity.jobs.get(job)
        return max(self._changed_at.get(job, 0.0), noted.seen_at if noted else 0.0)

    def rising_cost_usd(self, job: str) -> float:
        """Return the job's cost as a counter that never falls.

        The ledger's figure falls when the cost of opening a dataset passes to a loader's job. This one then stands
        still until the ledger has caught up with it.
        """
        cost_usd = self.totals.by_job.get(job, Usage()).cost_usd
        self._highest_costs[job] = max(cost_usd, self._highest_costs.get(job, 0.0))
        return self._highest_costs[job]

    def jobs(self) -> list[str]:
        """Return every job, the most recently active first."""
        names = sorted(self.totals.by_job.keys() | self._engine.activity.jobs.keys())
        last_uses = self.totals.job_last_uses
        return sorted(names, key=lambda job: (self.seen_at(job), last_uses.get(job, "")), reverse=True)
