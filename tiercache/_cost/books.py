"""One engine's accounts: its prices, its ledger, and the meters that write to it."""

import asyncio
import math

from tiercache._base.settings import Settings
from tiercache._cost.caps import Budget, Cap
from tiercache._cost.ledger import WHOLE_DAY, Entry, Ledger, LedgerFile
from tiercache._cost.meter import Meter
from tiercache._cost.prices import Prices
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Account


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

    def meter(self, job: str, job_cap_usd: float | None, day_cap_usd: float | None) -> Meter:
        """A meter for one client. Where both the client and the engine have a cap, the lower holds."""
        caps = []
        for scope, clients, ours in (
            (f"job {job}", job_cap_usd, self._settings.job_cap),
            (WHOLE_DAY, day_cap_usd, self._settings.day_cap),
        ):
            usd = min(cap for cap in (math.inf, ours, clients) if cap is not None)
            if usd < math.inf:
                caps.append(Cap(self._budget.scope(scope), usd, is_daemons=usd != clients))
        return Meter(self._ledger, self.prices, Account(job, "", ""), budget=self._budget, caps=tuple(caps))

    async def entries(self) -> list[Entry]:
        """The whole ledger, up to this moment. The rows are shared, and must not be changed."""
        await self.save()
        return await asyncio.to_thread(self._file.entries)

    async def timeline(self) -> Timeline:
        """When the ledger's counts were made, as of the last save."""
        return await asyncio.to_thread(self._file.timeline)

    async def save(self) -> None:
        async with self._saving:
            await self._budget.save()

    def save_now(self) -> None:
        """Like `save`, but it blocks, for when no thread can be started."""
        self._budget.save_now()
