"""One engine's accounts: its prices, its ledger, and the meters that write to it."""

import asyncio
import math
from collections import OrderedDict

from tiercache._base.recent import put_last
from tiercache._base.settings import Settings
from tiercache._cost.caps import Budget, Cap
from tiercache._cost.ledger import WHOLE_DAY, Ledger, LedgerFile
from tiercache._cost.meter import Meter
from tiercache._cost.openings import Opening
from tiercache._cost.prices import Prices
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Account, Entry, Usage
from tiercache.errors import SpendingCapError

_MAX_OPENINGS = 1024


class Books:
    def __init__(self, settings: Settings) -> None:
        self.prices = Prices(settings.prices, settings.network)
        self._settings = settings
        source = f"the prices {settings.prices!r}" if settings.prices else "list prices"
        self.pricing = f"{source} of {self.prices.date}, on the {settings.network} network"
        """The present prices, in words."""
        self._ledger, self._file = Ledger(), LedgerFile(settings.dir, self.pricing)
        self._budget = Budget(self._ledger, self._file)
        self._saving = asyncio.Lock()
        self._openings: OrderedDict[str, Opening] = OrderedDict()

    def meter(self, job: str, job_cap_usd: float | None, day_cap_usd: float | None, opening: str = "") -> Meter:
        """Return a meter for one client. Where both the client and the engine have a cap, the lower holds.

        What is counted under an `opening` can be moved to another job later, with `assign`.
        """
        caps = []
        for scope, clients, ours in (
            (f"job {job}", job_cap_usd, self._settings.job_cap),
            (WHOLE_DAY, day_cap_usd, self._settings.day_cap),
        ):
            usd = min(cap for cap in (math.inf, ours, clients) if cap is not None)
            if usd < math.inf:
                caps.append(Cap(self._budget.scope(scope), usd, is_daemons=usd != clients))
        ledger = self._ledger
        if opening:
            ledger = put_last(self._openings, opening, self._openings.get(opening) or Opening(ledger), _MAX_OPENINGS)
        return Meter(ledger, self.prices, Account(job, "", ""), budget=self._budget, caps=tuple(caps))

    async def assign(self, name: str, meter: Meter) -> None:
        """Move an opening's counts to the meter's job.

        They stay where they are if they would take that job past its cap. They then go on counting toward the cap
        of the program's name, so a capped job cannot spend without end by starting again.
        """
        async with self._saving:
            if (opening := self._openings.pop(name, None)) is None:
                return
            self._file.queue(self._ledger.drain())
            rows = [(day, *row) for day, counts in opening.by_day.items() for row in counts.items()]
            rows = [row for row in rows if row[1].job != meter.account.job]
            caps = tuple(cap for cap in meter.caps if cap.scope.name != WHOLE_DAY)
            if usd := sum(usage.cost_usd for _, _, usage in rows):
                try:
                    self._budget.reserve(caps, usd)
                except SpendingCapError:
                    return
                self._budget.release(caps, usd)
            opening.job = meter.account.job
            for day, account, usage in rows:
                self._file.queue({account: Usage().since(usage), account._replace(job=opening.job): usage}, day)
                self._budget.charge(account.job, -usage.cost_usd)
                self._budget.charge(opening.job, usage.cost_usd)

    async def entries(self) -> list[Entry]:
        """Save the ledger, and return all of its rows. They are shared, and must not be changed."""
        await self.save()
        return await asyncio.to_thread(self._file.entries)

    async def timeline(self) -> Timeline:
        """Return when the ledger's counts were made, as of the last save."""
        return await asyncio.to_thread(self._file.timeline)

    async def save(self) -> None:
        async with self._saving:
            await self._budget.save()

    def save_now(self) -> None:
        """Save the ledger on the calling thread. Use it where no other thread can be started."""
        self._budget.save_now()
