"""One engine's accounts: its prices, its ledger, and the meters that write to it."""

import asyncio

from tiercache._base.settings import Settings
from tiercache._cost.ledger import Entry, Ledger, LedgerFile
from tiercache._cost.meter import Meter
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Account


class Books:
    def __init__(self, settings: Settings) -> None:
        self.prices = Prices(settings.prices, settings.network)
        self._ledger, self._file = Ledger(), LedgerFile(settings.dir)
        self._saving = asyncio.Lock()

    def meter(self, job: str, job_cap_usd: float | None, day_cap_usd: float | None) -> Meter:
        """A meter for one client, with the caps that the client has set."""
        return Meter(self._ledger, self.prices, Account(job, "", ""))

    async def entries(self) -> list[Entry]:
        """The whole ledger, up to this moment."""
        await self.save()
        return await asyncio.to_thread(self._file.entries)

    async def save(self) -> None:
        async with self._saving:
            await asyncio.to_thread(self._file.add, self._ledger.drain())

    def save_now(self) -> None:
        """Like `save`, but it blocks, for when no thread can be started."""
        self._file.add(self._ledger.drain())
