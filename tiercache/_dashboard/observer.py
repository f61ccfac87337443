"""Reads the ledger for the dashboard and the metrics, no more often than it can afford."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass

from tiercache._cost.ledger import Entry
from tiercache._cost.usage import Usage
from tiercache._dashboard.history import History
from tiercache._engine.engine import Engine

_SAMPLE_SECONDS = 5.0
# An entry takes some 10 µs to add up, so a long ledger costs half a percent of a core at most.
_REST_SECONDS_AN_ENTRY = 0.002
_FREE_ENTRIES = 100


@dataclass
class Totals:
    """The ledger, added up. The last day of each job puts those of earlier daemons in order."""

    all: Usage
    by_job: dict[str, Usage]
    by_dataset: dict[str, Usage]
    last_days: dict[str, str]

    @classmethod
    def of(cls, entries: list[Entry]) -> "Totals":
        jobs, datasets = defaultdict(list), defaultdict(list)
        last_days: dict[str, str] = {}
        for day, account, usage in entries:
            jobs[account.job].append(usage)
            datasets[account.dataset].append(usage)
            last_days[account.job] = max(day, last_days.get(account.job, ""))
        by_job, by_dataset = ({name: Usage.sum(rows) for name, rows in one.items()} for one in (jobs, datasets))
        return cls(Usage.sum(by_job.values()), by_job, by_dataset, last_days)


class Observer:
    """`totals` and `history` are as of the last `refresh`."""

    def __init__(self, engine: Engine) -> None:
        self.totals, self.history = Totals.of([]), History()
        self._engine = engine
        self._changed_at: dict[str, float] = {}
        self._reading: asyncio.Task[None] | None = None
        self._read_at = self._rests_until = -math.inf

    async def refresh(self) -> None:
        """Callers share one reading, which goes on if they are cancelled."""
        if self._reading and not self._reading.done():
            await asyncio.wait([self._reading])  # it began before this call, so it may lack the latest counts
        if self._reading is None or (self._reading.done() and time.monotonic() >= self._rests_until):
            self._reading = asyncio.create_task(self._read())
        await asyncio.shield(self._reading)

    async def _read(self) -> None:
        entries = await self._engine.books.entries()
        rest_seconds = max(0, len(entries) - _FREE_ENTRIES) * _REST_SECONDS_AN_ENTRY
        totals = await asyncio.to_thread(Totals.of, entries) if rest_seconds else Totals.of(entries)
        if self._read_at > -math.inf:
            self._changed_at = {
                job: self._changed_at.get(job, 0.0) if usage == self.totals.by_job.get(job) else time.time()
                for job, usage in totals.by_job.items()
            }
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
        """When the job last read or reported, or 0 if that was before this daemon."""
        noted = self._engine.activity.jobs.get(job)
        return max(self._changed_at.get(job, 0.0), noted.seen_at if noted else 0.0)

    def jobs(self) -> list[str]:
        """Every job, the most recently active first."""
        names = sorted(self.totals.by_job.keys() | self._engine.activity.jobs.keys())
        return sorted(names, key=lambda job: (self.seen_at(job), self.totals.last_days.get(job, "")), reverse=True)
