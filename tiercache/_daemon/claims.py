"""Which client is making a stored file or a derived block, so that the others wait for it instead of making it too."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Holder = TypeVar("Holder")

_CHECK_SECONDS = 1.0


class Claims(Generic[Holder]):
    """The claims by name. A holder that `is_stalled` loses its claim, so a stopped process blocks nobody for long."""

    def __init__(self, is_stalled: Callable[[Holder], bool]) -> None:
        self._is_stalled = is_stalled
        self._held: dict[str, tuple[Holder, asyncio.Future[None]]] = {}

    async def take(self, name: str, holder: Holder) -> bool:
        """Take a claim and return True, or wait a while and return False. Then look for the file, and ask again."""
        if self.take_now(name, holder):
            return True
        await self.wait([name])
        return False

    async def wait(self, names: Iterable[str]) -> None:
        """Wait until one of these claims ends, or until it is time to check on their holders."""
        endings = [self._held[name][1] for name in names]
        await asyncio.wait(endings, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def take_now(self, name: str, holder: Holder) -> bool:
        if name in self._held:
            other = self._held[name][0]
            if other is not holder and not self._is_stalled(other):
                return False
            self.end(name, other)
        self._held[name] = holder, asyncio.get_running_loop().create_future()
        return True

    def end(self, name: str, holder: Holder) -> None:
        if name in self._held and self._held[name][0] is holder:
            self._held.pop(name)[1].set_result(None)

    def end_all(self, holder: Holder) -> None:
        for name in list(self._held):
            self.end(name, holder)
