"""Which objects exist, and in which version: listings and HEADs, shared by the whole node."""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from typing import NamedTuple, TypeVar

from tiercache._base.arrayfile import decode
from tiercache._base.descriptors import Descriptor
from tiercache._base.objects import ObjectInfo, ObjectTable, PageQuery
from tiercache._base.ranges import Flags
from tiercache._base.recent import put_last
from tiercache._base.settings import DEFAULT_METADATA_TTL
from tiercache._base.urls import split_url
from tiercache._cost.meter import Meter
from tiercache._engine.context import Caller
from tiercache._engine.fetchers import Fetchers
from tiercache._engine.listings import PAGE_OBJECTS, Listing, Section, Seen
from tiercache._engine.sharing import Key, SharedRequests
from tiercache._fetch.fetcher import FIRST_CONTACT_SECONDS
from tiercache._fetch.listing import list_prefix
from tiercache._origins.base import Origin, Page, TransientError
from tiercache._origins.local import LocalOrigin
from tiercache._tiers.metadata_store import MetadataStore
from tiercache.errors import AccessError, DatasetError, NotFoundError, TiercacheError

T = TypeVar("T")

_OPEN_LISTINGS = 16
_HEADS = 50_000
_PAGED_ENTRIES = 50_000
_PAGES = 1024
_PARALLEL_HEADS = 256
_LOCAL_BATCH = 64
_PARALLEL_CHECKS = 16
_PAGES_A_CHECK = 8
_CHECK_AHEAD_SECONDS = 10.0
_REST_SECONDS = 2.0
_RECHECK_SECONDS = 0.5


class SeenPage(NamedTuple):
    """A page as the store gave it, with the times at which that request began and ended."""

    page: Page
    asked_at: float
    answered_at: float


class _Freshness(NamedTuple):
    """Which of the store's answers a request accepts: those that are young enough, and were asked for late enough."""

    ttl_seconds: float
    asked_after: float = -math.inf

    @classmethod
    def of(cls, origin: Origin, caller: Caller, asked_after: float | None, now: float) -> "_Freshness":
        """Return the rule for a request. A TTL that the user set comes first. Only opens have `asked_after`."""
        if caller.metadata_ttl is not None:
            return cls(caller.metadata_ttl)
        if asked_after is None:
            asked_after = now if origin.endpoint == "file://" else -math.inf
        return cls(DEFAULT_METADATA_TTL, asked_after)

    def accepts(self, answer: Seen | SeenPage | Listing) -> bool:
        return answer.asked_at > self.asked_after and 0 <= time.time() - answer.answered_at < self.ttl_seconds

    @property
    def is_ttl_only(self) -> bool:
        return self.asked_after == -math.inf


def _metadata_name(endpoint: str, prefix: str) -> str:
    return f"listing 1 {endpoint} {prefix}"


def _listing_meter(caller: Caller, prefix: str) -> Meter:
    return caller.meter.about("listing", prefix[: prefix.rfind("/") + 1])


class Catalog:
    def __init__(self, fetchers: Fetchers, metadata_store: MetadataStore, warn: Callable[[str], None]) -> None:
        self._fetchers, self._metadata_store, self._warn = fetchers, metadata_store, warn
        self._listings: OrderedDict[tuple[str, str], Listing] = OrderedDict()
        self._heads: OrderedDict[tuple[str, str], Seen] = OrderedDict()
        self._pages: OrderedDict[tuple[str, PageQuery], SeenPage] = OrderedDict()
        self._requests = SharedRequests()
        self._loading: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._down_until: dict[str, float] = {}
        self._checking = asyncio.Semaphore(_PARALLEL_CHECKS)
        self._checks_ahead: dict[Section, asyncio.Task[float]] = {}

    async def listing(self, prefix: str, caller: Caller, asked_after: float | None = None) -> Listing:
        """Return the objects whose URLs start with `prefix`. An old listing serves while the store is down."""
        origin = await caller.stores.origin(split_url(prefix)[0])
        freshness = _Freshness.of(origin, caller, asked_after, time.time())
        known = await self._saved(origin.endpoint, prefix)
        if known and freshness.accepts(known):
            return known
        work = functools.partial(self._list, origin, prefix, caller)
        return await self._refresh(("list", origin.endpoint, prefix), caller, freshness, work, known)

    async def page(self, query: PageQuery, caller: Caller, asked_after: float | None = None) -> SeenPage:
        """Return one page of a listing. Where the store can give just that page, nothing more is listed."""
        origin = await caller.stores.origin(split_url(query.prefix)[0])
        if not origin.can_browse:
            if asked_after is None and (query.token or query.after):  # or a local folder is walked for each page
                asked_after = 0.0
            listing = await self.listing(query.prefix, caller, asked_after)
            return SeenPage(listing.page(query), listing.asked_at, listing.answered_at)
        freshness = _Freshness.of(origin, caller, asked_after, time.time())
        known = self._pages.get((origin.endpoint, query))
        if known and freshness.accepts(known):
            return known
        work = functools.partial(self._browse, origin, query, caller)
        return await self._refresh(("page", origin.endpoint, query), caller, freshness, work, known)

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
            freshness = _Freshness.of(origin, caller, asked_after, now)
            # No earlier answer will do for a plain read of a local file, so none is looked up.
            seen, listing = (None, None) if freshness.asked_after == now else self._latest(origin, url)
            if listing and freshness.is_ttl_only:
                listing.count_read()
            if seen and freshness.accepts(seen):
                found[url] = seen
                if listing and freshness.is_ttl_only:
                    self._check_ahead(origin, listing, seen, caller, freshness)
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
        for task in self._checks_ahead.values():
            task.cancel()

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
            if isinstance(origin, LocalOrigin) and origin.endpoint not in self._down_until:
                urls = [url for _, url in group]
                batches += [check(origin, urls[at : at + _LOCAL_BATCH]) for at in range(0, len(urls), _LOCAL_BATCH)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_CONTACT_SECONDS):
                await (batches[0] if len(batches) == 1 else asyncio.gather(*batches))
        return found

    async def _stat(self, origin: Origin, url: str, caller: Caller, freshness: _Freshness) -> Seen:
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
        return await self._refresh(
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
        if not (listing.is_in_demand and ttl_seconds):
            return None
        if (section := listing.section_to_check(url, origin.lists_from_key, time.time() - ttl_seconds)) is None:
            return None
        asked_at = await self._check(origin, listing, section, caller)
        return seen if (seen := listing.find(url)) and seen.asked_at >= asked_at else None

    def _check_ahead(self, origin: Origin, listing: Listing, seen: Seen, caller: Caller, freshness: _Freshness) -> None:
        """Check a busy listing's section in the background shortly before it expires, so that no reader waits."""
        due = time.time() - max(freshness.ttl_seconds / 2, freshness.ttl_seconds - _CHECK_AHEAD_SECONDS)
        if seen.answered_at > due or len(listing.table) <= PAGE_OBJECTS or not listing.is_in_demand:
            return
        if len(self._checks_ahead) >= _PARALLEL_CHECKS // 2 or origin.endpoint in self._down_until:
            return
        section = listing.section_to_check(seen.info.url, origin.lists_from_key, due)
        if section and section not in self._checks_ahead:
            self._checks_ahead[section] = task = asyncio.create_task(self._check(origin, listing, section, caller))
            task.add_done_callback(lambda _: self._checks_ahead.pop(section))

    async def _check(self, origin: Origin, listing: Listing, section: Section, caller: Caller) -> float:
        """List a section again, and return when that began. What it does not confirm is left to HEADs."""
        key, after = split_url(section.prefix)[1], section.after and split_url(section.after)[1]
        meter, last_url = _listing_meter(caller, listing.prefix), listing.table.urls[section.rows[-1]]

        async def work(timeout_seconds: float) -> float:
            async with self._checking:
                asked_at, current, token = time.time(), set[ObjectInfo](), None
                for _ in range(_PAGES_A_CHECK):
                    call = functools.partial(origin.list_page, key, after, token)
                    page = await self._fetchers[origin].ask(
                        origin, "list", section.prefix, call, meter, timeout_seconds
                    )
                    current.update(page.objects)
                    is_past = origin.lists_from_key and page.objects and page.objects[-1].url >= last_url
                    if (token := page.token) is None or is_past:
                        break
                else:
                    listing.can_be_checked = False
                listing.note_check(section.rows, current, asked_at)
                return asked_at

        try:
            name = "check", origin.endpoint, (listing, section)
            return await self._refresh(name, caller, _Freshness(math.inf), work, math.inf)
        except TiercacheError:  # this identity may not list, or the store does not list by such a prefix
            listing.note_check(section.rows, (), time.time())
            return math.inf

    async def _refresh(
        self,
        key: Key,
        caller: Caller,
        freshness: _Freshness,
        work: Callable[[float], Coroutine[None, None, T]],
        stale: T | None,
    ) -> T:
        """Ask the store, or while it is down give `stale`. Only the first to find it down waits for long."""
        endpoint, timeout_seconds, started = key[1], caller.timeout_seconds, time.monotonic()
        if stale is not None:
            if started < self._down_until.get(endpoint, 0):
                return stale
            timeout_seconds = min(
                timeout_seconds, _RECHECK_SECONDS if endpoint in self._down_until else FIRST_CONTACT_SECONDS
            )
        try:
            fresh = await self._requests.once(key, caller, freshness.asked_after, lambda: work(timeout_seconds))
        except TransientError as error:
            if stale is None:
                raise
            now = time.monotonic()
            self._down_until[endpoint] = now + max(_REST_SECONDS, now - started)
            self._warn(f"the store does not answer, so the listings and versions last seen are used: {error}")
            return stale
        self._down_until.pop(endpoint, None)
        return fresh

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
        shared = self._requests.running["list", origin.endpoint, prefix]

        def found(count: int, objects: list[ObjectInfo]) -> None:
            for waiter in shared.waiters:
                waiter.on_listed(count)
                if on_page := waiter.client.page_listeners.get(prefix):
                    on_page(prefix, objects)

        key, meter, scratch = split_url(prefix)[1], _listing_meter(caller, prefix), self._metadata_store.scratch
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
        meter, asked_at = _listing_meter(caller, query.prefix), time.time()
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
