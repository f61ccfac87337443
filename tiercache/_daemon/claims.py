"""Which client is making a stored file or a derived block, so that the others wait for it instead of making it too."""

import asyncio
import time
from collections.abc import Iterable

from tiercache._base.rules import FROZEN_SECONDS
from tiercache._daemon.sampling import ServedConnection

_CHECK_SECONDS = 1.0


class Claims:
    """The claims by name. A holder that falls silent loses its claim, so a stopped process blocks nobody for long."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[ServedConnection, asyncio.Future[None]]] = {}

    async def wait(self, names: Iterable[str]) -> None:
        """Wait until one of these claims ends, or until it is time to check on their holders."""
        endings = [self._held[name][1] for name in names]
        await asyncio.wait(endings, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def take(self, name: str, holder: ServedConnection) -> bool:
        """Take a claim and return True, or return False if another connection has it."""
        if name in self._held:
            other = self._held[name][0]
            if other is not holder and time.monotonic() - other.client.heard_at <= FROZEN_SECONDS:
                return False
            self.end(name, other)
        self._held[name] = holder, asyncio.get_running_loop().create_future()
        return True

    def end(self, name: str, holder: ServedConnection) -> None:
        if name in self._held and self._held[name][0] is holder:
            self._held.pop(name)[1].set_result(None)

    def end_all(self, holder: ServedConnection) -> None:
        for name in list(self._held):
            self.end(name, holder)
