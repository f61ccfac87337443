"""Which objects exist, and in which version: listings and HEADs, shared by the whole node."""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from tiercache._base.arrayfile import decode
from tiercache._base.descriptors import Descriptor
from tiercache._base.objects import ObjectInfo, ObjectTable, PageQuery
from tiercache._base.ranges import Flags
from tiercache._base.recent import put_last
from tiercache._base.urls import split_url
from tiercache._engine.context import Caller
from tiercache._engine.fetchers import Fetchers
from tiercache._engine.listings import PAGE_OBJECTS, Listing, Seen, SeenPage
from tiercache._engine.refreshing import Freshness, Refresher, listing_meter
from tiercache._engine.section_checks import SectionChecks
from tiercache._fetch.fetcher import FIRST_CONTACT_SECONDS
from tiercache._fetch.listing import list_prefix
from tiercache._origins.base import Origin
from tiercache._origins.local import LocalOrigin
from tiercache._tiers.metadata_store import MetadataStore
from tiercache.errors import AccessError, DatasetError, NotFoundError, TiercacheError

_OPEN_LISTINGS = 16
_HEADS = 50_000
_PAGED_ENTRIES = 50_000
_PAGES = 1024
_PARALLEL_HEADS = 256
_LOCAL_BATCH = 64


def _metadata_name(endpoint: str, prefix: str) -> str:
    return f"listing 1 {endpoint} {prefix}"


class Catalog:
    def __init__(self, fetchers: Fetchers, metadata_store: MetadataStore, warn: Callable[[str], None]) -> None:
        self._fetchers, self._metadata_store = fetchers, metadata_store
        self._listings: OrderedDict[tuple[str, str], Listing] = OrderedDict()
        self._heads: OrderedDict[tuple[str, str], Seen] = OrderedDict()
        self._pages: OrderedDict[tuple[str, PageQuery], SeenPage] = OrderedDict()
        self._loading: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._refresher = Refresher(warn)
        self._section_checks = SectionChecks(fetchers, self._refresher)

    async def listing(self, prefix: str, caller: Caller, asked_after: float | None = None) -> Listing:
        """Return the objects whose URLs start with `prefix`. An old listing serves while the store is down."""
        origin = await caller.stores.origin(split_url(prefix)[0])
        freshness = Freshness.of(origin, caller, asked_after, time.time())
        known = await self._saved(origin.endpoint, prefix)
        if known and freshness.accepts(known):
            return known
        work = functools.partial(self._list, origin, prefix, caller)
        return await self._refresher.refresh(("list", origin.endpoint, prefix), caller, freshness, work, known)

    async def page(self, query: PageQuery, caller: Caller, asked_after: float | None = None) -> SeenPage:
        """Return one page of a listing. Where the store can give just that page, nothing more is listed."""
        origin = await caller.stores.origin(split_url(query.prefix)[0])
        if not origin.can_browse:
            if asked_after is None and (query.token or query.after):  # or a local folder is walked for each page
                asked_after = 0.0
            listing = await self.listing(query.prefix, caller, asked_after)
            return SeenPage(listing.page(query), listing.asked_at, listing.answered_at)
        freshness = Freshness.of(origin, caller, asked_after, time.time())
        known = self._pages.get((origin.endpoint, query))
        if known and freshness.accepts(known):
            return known
        work = functools.partial(self._browse, origin, query, caller)
        return await self._refresher.refresh(("page", origin.endpoint, query), caller, freshness, work, known)

    async def describe(
        self, urls: Sequence[str], caller: Caller, asked_after: float | None = None, skips_absent: bool = False
    ) -> list[Seen]:
        """Return the current version of each URL. Those that no fresh listing has are asked for together.

        With `skips_absent`, those that are absent or refused are left out, since a store may answer alike for both.
        """
        found: dict[str, Seen] = {}
        unknown, now = [], time.time()
        for url in dict.fromkeys(urls):
            origin = await caller.stores.origin(split_url(url)[0])
            freshness = Freshness.of(origin, caller, asked_after, now)
            # No earlier answer will do for a plain read of a local file, so none is looked up.
            seen, listing = (None, None) if freshness.asked_after == now else self._latest(origin, url)
            if listing and freshness.is_ttl_only:
                listing.count_read()
            if seen and freshness.accepts(seen):
                found[url] = seen
                if listing and freshness.is_ttl_only:
                    self._section_checks.check_ahead(origin, listing, seen, caller, freshness.ttl_seconds)
            else:
                unknown.append((origin, url, freshness))
        if len(unknown) > 1 or any(freshness.asked_after == now for *_, freshness in unknown):
            found |= await self._stat_local_files([(origin, url) for origin, url, _ in unknown], caller)
        unknown = [entry for entry in reversed(unknown) if entry[1] not in found]

        async def work() -> None:
            while unknown:
                origin, url, freshness = unknown.pop()
                with contextlib.suppress(*(NotFoundError, AccessError) if skips_absent else ()):
                    found[url] = await self._stat(origin, url, caller, freshness)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(unknown), _PARALLEL_HEADS)):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [found[url] for url in urls if url in found]

    def forget(self, origin: Origin, url: str) -> None:
        """Forget the HEAD and the listings that describe an object, because it has changed or gone."""
        self._heads.pop((origin.endpoint, url), None)
        for key in [key for key in self._pages if url.startswith(key[1].prefix)]:
            del self._pages[key]
        for listing in self._covering(origin, url):
            del self._listings[origin.endpoint, listing.prefix]
            self._metadata_store.discard(_metadata_name(origin.endpoint, listing.prefix))

    def erase(self, touches: Callable[[ObjectTable], bool], matches: Callable[[list[str]], Flags]) -> None:
        """Forget the open listings whose tables are touched, the HEADs whose URLs match, and all pages."""
        self._pages.clear()
        for key in [key for key, listing in self._listings.items() if touches(listing.table)]:
            del self._listings[key]
        if heads := list(self._heads):
            for key in itertools.compress(heads, matches([url for _, url in heads])):
                del self._heads[key]

    def clear(self) -> None:
        self._listings.clear()
        self._heads.clear()
        self._pages.clear()
        self._section_checks.cancel()

    def _latest(self, origin: Origin, url: str) -> tuple[Seen | None, Listing | None]:
        """Return the store's latest word on an object, and the newest open listing that has the object."""
        head = self._heads.get((origin.endpoint, url))
        for listing in self._covering(origin, url):
            if seen := listing.find(url):
                return head if head and head.asked_at > seen.asked_at else seen, listing
            if not head or head.asked_at < listing.asked_at:  # it had gone by then, whatever was seen before
                return None, None
        return head, None

    async def _stat_local_files(self, wanted: list[tuple[Origin, str]], caller: Caller) -> dict[str, Seen]:
        """Check the local files among these in batches. Those that fail or hang are left to `_stat`."""
        found: dict[str, Seen] = {}

        async def check(origin: LocalOrigin, urls: list[str]) -> None:
            asked_at = time.time()
            with contextlib.suppress(TiercacheError):
                for info in await origin.stat_many(urls, caller.meter.about("listing", origin.root + "/")):
                    found[info.url] = self._remember(origin, info.url, info, asked_at)

        batches = []
        for origin, group in itertools.groupby(wanted, lambda pair: pair[0]):
            if isinstance(origin, LocalOrigin) and not self._refresher.is_down(origin):
                urls = [url for _, url in group]
                batches += [check(origin, urls[at : at + _LOCAL_BATCH]) for at in range(0, len(urls), _LOCAL_BATCH)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_CONTACT_SECONDS):
                await (batches[0] if len(batches) == 1 else asyncio.gather(*batches))
        return found

    async def _stat(self, origin: Origin, url: str, caller: Caller, freshness: Freshness) -> Seen:
        if not self._covering(origin, url):
            await self._open_saved(origin, url)
        seen, listing = self._latest(origin, url)
        if seen and freshness.accepts(seen):
            return seen
        if (
            listing
            and freshness.is_ttl_only
            and (seen := await self._listed_again(origin, listing, url, caller, freshness.ttl_seconds))
        ):
            return seen
        work = functools.partial(self._head, origin, url, caller)
        return await self._refresher.refresh(
            ("head", origin.endpoint, url), caller, freshness, work, self._latest(origin, url)[0]
        )

    async def _listed_again(
        self, origin: Origin, listing: Listing, url: str, caller: Caller, ttl_seconds: float
    ) -> Seen | None:
        """Bring an expired part of a listing up to date, where that is better than a HEAD for this one object."""
        if len(listing.table) <= PAGE_OBJECTS:
            with contextlib.suppress(AccessError):  # the listing may be another identity's
                return (await self.listing(listing.prefix, caller)).find(url)
            return None
        return await self._section_checks.confirmed(origin, listing, url, caller, ttl_seconds)

    def _covering(self, origin: Origin, url: str) -> list[Listing]:
        """Return the open listings that would include this URL, newest first."""
        found = [
            listing
            for (endpoint, prefix), listing in self._listings.items()
            if url.startswith(prefix) and endpoint == origin.endpoint
        ]
        return sorted(found, key=lambda listing: -listing.asked_at)

    async def _open_saved(self, origin: Origin, url: str) -> None:
        """Open the listing of the nearest folder that has one in the metadata store, as after a restart."""
        end = len(url)
        while (end := url.rfind("/", len(origin.root), end)) >= 0:
            if await self._saved(origin.endpoint, url[: end + 1]) or await self._saved(origin.endpoint, url[:end]):
                return

    async def _saved(self, endpoint: str, prefix: str) -> Listing | None:
        key = endpoint, prefix
        if key not in self._listings:
            if key not in self._loading and (saved := self._metadata_store.get(_metadata_name(*key))):
                self._loading[key] = task = asyncio.create_task(self._load(endpoint, prefix, saved))
                task.add_done_callback(lambda _: self._loading.pop(key))
            if key in self._loading:
                await asyncio.shield(self._loading[key])
        if listing := self._listings.get(key):
            self._keep(endpoint, listing)
        return listing

    async def _load(self, endpoint: str, prefix: str, saved: Descriptor) -> None:
        """Open a saved listing. A thread verifies it, since it may have gigabytes."""
        with contextlib.suppress(DatasetError):
            file = self._metadata_store.scratch.mapped(saved.fd, prefix)
            await asyncio.to_thread(decode, file.data, prefix, True)
            # It may have been erased, or found to be outdated, meanwhile.
            current = self._metadata_store.get(_metadata_name(endpoint, prefix))
            if current and os.path.sameopenfile(saved.fd, current.fd) and (endpoint, prefix) not in self._listings:
                self._keep(endpoint, Listing(prefix, file))

    def _keep(self, endpoint: str, listing: Listing) -> None:
        put_last(self._listings, (endpoint, listing.prefix), listing, _OPEN_LISTINGS)

    async def _list(self, origin: Origin, prefix: str, caller: Caller, timeout_seconds: float) -> Listing:
        shared = self._refresher.requests.running["list", origin.endpoint, prefix]

        def found(count: int, objects: list[ObjectInfo]) -> None:
            for waiter in shared.waiters:
                waiter.on_listed(count)
                if on_page := waiter.client.page_listeners.get(prefix):
                    on_page(prefix, objects)

        key, meter, scratch = split_url(prefix)[1], listing_meter(caller, prefix), self._metadata_store.scratch
        spool = await list_prefix(self._fetchers[origin], origin, key, meter, timeout_seconds, found, scratch.create)
        made = Descriptor(await spool.finish(lambda: {"asked_at": shared.began_at, "listed_at": time.time()}))
        listing = Listing(prefix, scratch.mapped(made.fd, prefix))
        for old in [old for old in self._heads if old[1].startswith(prefix)]:
            if self._heads[old].asked_at < shared.began_at:
                del self._heads[old]
        name = _metadata_name(origin.endpoint, prefix)
        self._listings.pop((origin.endpoint, prefix), None)
        if not len(listing.table):  # not kept: the user's next step is to put something there
            self._metadata_store.discard(name)
            return listing
        await self._metadata_store.put(name, made.fd)
        if stored := self._metadata_store.get(name):  # this may be on the disk, where the first is in memory
            listing = Listing(prefix, scratch.mapped(stored.fd, prefix))
        self._keep(origin.endpoint, listing)
        return listing

    async def _browse(self, origin: Origin, query: PageQuery, caller: Caller, timeout_seconds: float) -> SeenPage:
        meter, asked_at = listing_meter(caller, query.prefix), time.time()
        call = functools.partial(origin.browse, query)
        page = await self._fetchers[origin].ask(origin, "list", query.prefix, call, meter, timeout_seconds)
        for info in page.objects:  # reading them then takes no HEAD
            self._remember(origin, info.url, info, asked_at)
        seen = put_last(self._pages, (origin.endpoint, query), SeenPage(page, asked_at, time.time()), _PAGES)
        entries = sum(len(kept.objects) + len(kept.folders) for kept, *_ in self._pages.values())
        while entries > _PAGED_ENTRIES:
            oldest = self._pages.popitem(last=False)[1].page
            entries -= len(oldest.objects) + len(oldest.folders)
        return seen

    async def _head(self, origin: Origin, url: str, caller: Caller, timeout_seconds: float) -> Seen:
        meter, asked_at = caller.meter.about("listing", origin.root + "/"), time.time()
        try:
            info = await self._fetchers[origin].ask(
                origin, "head", url, lambda meter: origin.stat(split_url(url)[1], meter), meter, timeout_seconds
            )
        except NotFoundError:
            self._heads.pop((origin.endpoint, url), None)
            raise
        return self._remember(origin, url, info, asked_at)

    def _remember(self, origin: Origin, url: str, info: ObjectInfo, asked_at: float) -> Seen:
        return put_last(self._heads, (origin.endpoint, url), Seen(info, asked_at, time.time()), _HEADS)
