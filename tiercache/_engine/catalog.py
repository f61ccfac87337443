"""Which objects exist, and in which version: listings and HEADs, shared by the whole node."""

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.urls import split_url
from tiercache._engine.context import Caller
from tiercache._engine.fetchers import Fetchers
from tiercache._fetch.fetcher import FIRST_CONTACT_SECONDS
from tiercache._fetch.listing import list_prefix
from tiercache._origins.base import Origin, TransientError
from tiercache._tiers.shelf import Shelf
from tiercache.errors import AccessError, DatasetError, NotFoundError, SpendingCapError, StoreError

T = TypeVar("T")

_OPEN_LISTINGS = 16
_HEADS = 50_000
_REMEMBERED_LOOKUPS = 4096
_CHEAP_LISTING_OBJECTS = 10_000
_PAGE_OBJECTS = 1000
_REST_SECONDS = 2.0
_RECHECK_SECONDS = 0.5


@dataclass(slots=True)
class Listing:
    file: ArrayFile
    table: ObjectTable
    stale_lookups: int = 0
    find: Callable[[str], ObjectInfo | None] = field(init=False)

    def __post_init__(self) -> None:
        self.find = functools.lru_cache(_REMEMBERED_LOOKUPS)(self.table.find)  # a search costs more than a hit does

    def is_fresh(self, ttl_seconds: float) -> bool:
        return bool(0 <= time.time() - self.file.meta["listed_at"] < ttl_seconds)


@dataclass(slots=True)
class _Shared:
    """Work that others may wait for."""

    caller: Caller
    task: "asyncio.Task[Any]"
    waiters: list[Caller]


def _shelf_name(endpoint: str, prefix: str) -> str:
    return f"listing 1 {endpoint} {prefix}"


class Catalog:
    def __init__(self, fetchers: Fetchers, shelf: Shelf, warn: Callable[[str], None]) -> None:
        self._fetchers, self._shelf, self._warn = fetchers, shelf, warn
        self._listings: OrderedDict[tuple[str, str], Listing] = OrderedDict()
        self._heads: OrderedDict[tuple[str, str], tuple[ObjectInfo, float]] = OrderedDict()
        self._running: dict[tuple[str, str, str], _Shared] = {}
        self._down_until: dict[str, float] = {}

    async def listing(self, prefix: str, caller: Caller) -> Listing:
        """The objects whose URLs start with `prefix`. An old listing serves while the store is down."""
        origin = await caller.stores.origin(split_url(prefix)[0])
        known = self._saved(origin.endpoint, prefix)
        if known and known.is_fresh(caller.metadata_ttl):
            return known
        work = functools.partial(self._list, origin, prefix, caller)
        return await self._refresh(("list", origin.endpoint, prefix), caller, work, known)

    def known(self, origin: Origin, url: str, ttl_seconds: float) -> ObjectInfo | None:
        """The object, if it was seen recently enough."""
        head = self._heads.get((origin.endpoint, url))
        if head and time.monotonic() - head[1] < ttl_seconds:
            return head[0]
        covering = (listing for _, listing in self._covering(origin, url) if listing.is_fresh(ttl_seconds))
        return next(filter(None, (listing.find(url) for listing in covering)), None)

    async def stat(self, origin: Origin, url: str, caller: Caller) -> ObjectInfo:
        if not self._covering(origin, url):
            self._open_saved(origin, url)
        if info := self.known(origin, url, caller.metadata_ttl):
            return info
        for prefix, listing in self._covering(origin, url):
            if listing.table.find(url):
                # One read is no reason to list millions of keys again, but many reads are.
                listing.stale_lookups += 1
                # With no time to live, a new listing serves only this read.
                most = _CHEAP_LISTING_OBJECTS + 100 * listing.stale_lookups if caller.metadata_ttl else _PAGE_OBJECTS
                if len(listing.table) <= most:
                    with contextlib.suppress(AccessError):  # the listing may be another identity's
                        if info := (await self.listing(prefix, caller)).table.find(url):
                            return info
                    break
        work = functools.partial(self._head, origin, url, caller)
        return await self._refresh(("head", origin.endpoint, url), caller, work, self.known(origin, url, float("inf")))

    async def _refresh(
        self,
        key: tuple[str, str, str],
        caller: Caller,
        work: Callable[[float], Coroutine[None, None, T]],
        stale: T | None,
    ) -> T:
        """Ask the store, or while it is down give `stale`. Only the first to find it down waits for long."""
        endpoint, patience, started = key[1], caller.patience_seconds, time.monotonic()
        if stale is not None:
            if started < self._down_until.get(endpoint, 0):
                return stale
            patience = min(patience, _RECHECK_SECONDS if endpoint in self._down_until else FIRST_CONTACT_SECONDS)
        try:
            fresh = await self._once(key, caller, lambda: work(patience))
        except TransientError as error:
            if stale is None:
                raise
            now = time.monotonic()
            self._down_until[endpoint] = now + max(_REST_SECONDS, now - started)
            self._warn(f"the store does not answer, so the listings and versions last seen are used: {error}")
            return stale
        self._down_until.pop(endpoint, None)
        return fresh

    def forget(self, origin: Origin, url: str) -> None:
        """The object has changed or gone, so nothing that describes it can be trusted."""
        self._heads.pop((origin.endpoint, url), None)
        for prefix, _ in self._covering(origin, url):
            del self._listings[origin.endpoint, prefix]
            self._shelf.discard(_shelf_name(origin.endpoint, prefix))

    def clear(self) -> None:
        self._listings.clear()
        self._heads.clear()

    def _covering(self, origin: Origin, url: str) -> list[tuple[str, Listing]]:
        """The open listings that would include this URL, newest first."""
        found = [
            (prefix, listing)
            for (endpoint, prefix), listing in self._listings.items()
            if url.startswith(prefix) and endpoint == origin.endpoint
        ]
        return sorted(found, key=lambda entry: -entry[1].file.meta["listed_at"])

    def _open_saved(self, origin: Origin, url: str) -> None:
        """Open the listing of the nearest folder that has one on the shelf, as after a restart."""
        end = len(url)
        while (end := url.rfind("/", len(origin.root), end)) >= 0:
            if self._saved(origin.endpoint, url[: end + 1]) or self._saved(origin.endpoint, url[:end]):
                return

    def _saved(self, endpoint: str, prefix: str) -> Listing | None:
        listing = self._listings.get((endpoint, prefix))
        if listing is None and (fd := self._shelf.get(_shelf_name(endpoint, prefix))) is not None:
            try:
                file = ArrayFile(fd, prefix)
            except DatasetError:
                return None
            listing = Listing(file, ObjectTable.load(file.arrays))
        if listing is not None:
            self._keep(endpoint, prefix, listing)
        return listing

    def _keep(self, endpoint: str, prefix: str, listing: Listing) -> None:
        self._listings[endpoint, prefix] = listing
        self._listings.move_to_end((endpoint, prefix))
        if len(self._listings) > _OPEN_LISTINGS:
            self._listings.popitem(last=False)

    async def _list(self, origin: Origin, prefix: str, caller: Caller, patience: float) -> Listing:
        shared, count = self._running["list", origin.endpoint, prefix], 0

        def found(more: int) -> None:
            nonlocal count
            count += more
            for waiter in shared.waiters:
                waiter.on_listed(count)

        meter = caller.meter.about("listing", prefix[: prefix.rfind("/") + 1])
        spool = await list_prefix(self._fetchers[origin], origin, split_url(prefix)[1], meter, patience, found)
        file = await asyncio.to_thread(spool.joined, {"listed_at": time.time()})
        table = ObjectTable.load(file.arrays)
        del spool
        name = _shelf_name(origin.endpoint, prefix)
        self._listings.pop((origin.endpoint, prefix), None)
        if not len(table):  # not kept: the user's next step is to put something there
            self._shelf.discard(name)
            return Listing(file, table)
        await self._shelf.put(name, file.fd)
        for key in [key for key in self._heads if key[1].startswith(prefix)]:
            del self._heads[key]
        listing = self._saved(origin.endpoint, prefix) or Listing(file, table)
        self._keep(origin.endpoint, prefix, listing)
        return listing

    async def _head(self, origin: Origin, url: str, caller: Caller, patience: float) -> ObjectInfo:
        meter = caller.meter.about("listing", origin.root + "/")
        try:
            info = await self._fetchers[origin].ask(
                origin, "head", url, lambda meter: origin.stat(split_url(url)[1], meter), meter, patience
            )
        except NotFoundError:
            self._heads.pop((origin.endpoint, url), None)
            raise
        self._heads[origin.endpoint, url] = info, time.monotonic()
        self._heads.move_to_end((origin.endpoint, url))
        if len(self._heads) > _HEADS:
            self._heads.popitem(last=False)
        return info

    async def _once(self, key: tuple[str, str, str], caller: Caller, work: Callable[[], Coroutine[None, None, T]]) -> T:
        """Share `work` with everyone who asks meanwhile, but let no identity fail for another's sake."""
        while True:
            shared = self._running.get(key)
            if shared is None or shared.task.done() or shared.task.cancelling():
                shared = self._running[key] = _Shared(caller, asyncio.create_task(work()), [])
            shared.waiters.append(caller)
            try:
                result: T = await asyncio.shield(shared.task)
                return result
            except (StoreError, SpendingCapError) as error:
                if caller.shares(error, shared.caller):
                    raise
            finally:
                shared.waiters.remove(caller)
                if not shared.waiters:
                    shared.task.cancel()
                    if self._running.get(key) is shared:
                        del self._running[key]
