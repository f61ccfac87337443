"""Where a web server has redirected downloads to, so that further ranges of an object need not ask it again.

Hubs limit the rate of exactly those requests. Only a GET's target is kept, since a signed address may be good for one
method only, and only for the version that it was given for.
"""

import asyncio
from collections import OrderedDict
from typing import NamedTuple

from tiercache._base.objects import ObjectInfo
from tiercache._base.recent import put_last
from tiercache._origins.connection import Exchange

_MAX_TARGETS = 4096
_WAIT_SECONDS = 5.0


class RedirectTarget(NamedTuple):
    root: str
    path: str
    """With the query, and quoted."""


class Redirects:
    def __init__(self) -> None:
        self.are_usual = False
        """Whether the server has ever redirected a request."""
        self._targets: OrderedDict[str, tuple[str, RedirectTarget]] = OrderedDict()
        self._pending: dict[str, asyncio.Future[Exchange | None]] = {}

    def get(self, info: ObjectInfo) -> RedirectTarget | None:
        known = self._targets.get(info.url)
        if known is None or known[0] != info.version:
            return None
        self._targets.move_to_end(info.url)
        return known[1]

    def root_of(self, url: str) -> str | None:
        known = self._targets.get(url)
        return known[1].root if known else None

    def remember(self, info: ObjectInfo, target: RedirectTarget) -> None:
        put_last(self._targets, info.url, (info.version, target), _MAX_TARGETS)

    def forget(self, info: ObjectInfo, target: RedirectTarget) -> None:
        """Drop a target that was refused, unless another request has replaced it since."""
        if self.get(info) is target:
            del self._targets[info.url]

    def begin_lookup(self, url: str) -> bool:
        """Say whether the caller is now the one that asks the server about `url`. If so, it must call `end_lookup`."""
        if not self.are_usual or url in self._pending:
            return False
        self._pending[url] = asyncio.get_running_loop().create_future()
        return True

    def end_lookup(self, url: str, throttled: Exchange | None = None) -> None:
        self._pending.pop(url).set_result(throttled)

    async def wait_for_lookup(self, url: str) -> Exchange | None:
        """Wait a while for another request that asks about `url`. Returns its reply if that was throttled."""
        if (pending := self._pending.get(url)) is None:
            return None
        await asyncio.wait([pending], timeout=_WAIT_SECONDS)
        return pending.result() if pending.done() else None
