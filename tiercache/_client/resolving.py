"""From many URLs, in any order and with repeats, to the present versions of their objects.

Versions come from listings. A page of a thousand keys costs as much as a dozen HEADs, so a listing is given up once it
has far more objects than are wanted. Its folders are then tried one by one, and what is left costs a HEAD each.
"""

import contextlib
import contextvars
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from tiercache._base.objects import ObjectTable, digests_of
from tiercache._base.ranges import Ints
from tiercache._base.strings import Strings
from tiercache._base.urls import is_web, shared_start, split_url
from tiercache._client.client import Client
from tiercache.errors import AccessError, NotFoundError, TiercacheError

_PAGE_OBJECTS = 1000
# How many objects may be listed for each that is wanted. On a filesystem, each costs as much as a HEAD.
_LISTED_PER_WANTED, _LISTED_PER_WANTED_FILE = 64, 4
_FEWEST_TO_LIST_AGAIN = 32
_BLOCK_URLS = 8192


def _blocks(urls: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(urls)
    while block := list(itertools.islice(rest, _BLOCK_URLS)):
        yield block


def prefixes_of(urls: Iterable[str]) -> dict[str, int]:
    """Return the prefix that the URLs of each bucket share, with their count. Empty strings are passed over."""
    ends: dict[str, tuple[str, str, int]] = {}
    for block in map(sorted, _blocks(filter(None, urls))):
        root = split_url(block[0])[0]
        is_one_bucket = block[-1].startswith(root + "/")
        groups = [(root, block)] if is_one_bucket else itertools.groupby(block, lambda url: split_url(url)[0])
        for root, group in groups:
            members = list(group)
            first, last, count = ends.get(root, (members[0], members[0], 0))
            ends[root] = min(first, members[0]), max(last, members[-1]), count + len(members)
    return {max(shared_start(first, last), root + "/", key=len): count for root, (first, last, count) in ends.items()}


class Resolver:
    """Finds objects in two steps, so that the ranks of a node can share the second. Use it within `Client.opening`.

    `listings` are those that are at hand, by prefix.
    """

    def __init__(self, client: Client, listings: Mapping[str, ObjectTable]) -> None:
        self._client, self._at_hand = client, dict(listings)
        self._listed: dict[str, ObjectTable] = {}
        self._stated: list[ObjectTable] = []

    @property
    def tables(self) -> list[ObjectTable]:
        """What the store has said. Each is sorted, and may have other objects than the wanted ones."""
        return [table for table in (*self._listed.values(), *self._stated) if len(table)]

    def start_listing(self, folder: str, count: int) -> Callable[[dict[str, int]], dict[str, int]]:
        """List a folder in the background, while the caller works out about `count` URLs that probably fill it.

        Return a function that waits for that, and turns their `prefixes_of` into those to `look_for`.
        """

        def work() -> None:
            with contextlib.suppress(TiercacheError):  # `look_for` meets it again, if it matters
                if listing := self._client.listing_below(folder, 2 * count):
                    self._at_hand[folder] = listing

        def finish(prefixes: dict[str, int]) -> dict[str, int]:
            thread.join()
            is_enough = folder in self._at_hand and all(prefix.startswith(folder) for prefix in prefixes)
            return {folder: count} if is_enough else prefixes

        if is_web(folder) or self.has_listed(folder):
            return dict
        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        thread.start()
        return finish

    def look_for(self, urls: Strings, prefixes: Mapping[str, int]) -> None:
        """Ask the store about these URLs, whose `prefixes_of` are given."""
        if unlisted := {split_url(prefix)[0] for prefix, count in prefixes.items() if not self._list(prefix, count)}:
            singles = self._list_folders([url for url in urls if url and split_url(url)[0] in unlisted], prefixes)
            for block in _blocks(sorted(set(singles))):
                self._stated.append(ObjectTable.of(self._client.stat(block, skips_absent=True)))

    def _list(self, prefix: str, count: int) -> bool:
        """Say whether a listing has every object under the prefix."""
        if is_web(prefix):
            return False
        if not self.has_listed(prefix):
            per_wanted = _LISTED_PER_WANTED_FILE if prefix.startswith("file://") else _LISTED_PER_WANTED
            try:
                listing = self._client.listing_below(prefix, max(_PAGE_OBJECTS, per_wanted * count))
            except AccessError:  # some may read objects, but not list them
                return False
            except NotFoundError:
                return True
            if listing is None:
                return False
            self._at_hand[prefix] = listing
        covering = next(listed for listed in self._at_hand if prefix.startswith(listed))
        self._listed[covering] = self._at_hand[covering]
        return True

    def _list_folders(self, urls: list[str], tried: Iterable[str]) -> list[str]:
        """List the folders just inside the prefixes that were tried, where that is worth it. Return the other URLs."""
        depths = {split_url(prefix)[0]: len(prefix) for prefix in tried}
        folders = defaultdict(list)
        for url in urls:
            folders[url[: url.find("/", depths[split_url(url)[0]]) + 1]].append(url)
        singles = folders.pop("", [])
        for members in folders.values():
            prefix = shared_start(min(members), max(members))
            if len(members) < _FEWEST_TO_LIST_AGAIN:
                singles += members
            elif not self._list(prefix, len(members)):
                singles += self._list_folders(members, [prefix])
        return singles

    def matched(self, *wanted: Strings) -> tuple[ObjectTable, list[Ints]]:
        """Return the objects of these URLs, sorted and each once, and the row of each URL, or -1 where it is absent."""
        objects = ObjectTable.union(self.tables)
        find = _finder(objects.urls)
        rows = [np.concatenate([np.empty(0, np.int64), *map(find, _blocks(urls))]) for urls in wanted]
        return only_used(objects, rows)

    def has_listed(self, url: str) -> bool:
        return url.startswith(tuple(self._at_hand))

    def nearest(self, url: str) -> str | None:
        """Return the object that was seen whose URL starts most like this one, if it is in the same folder."""
        near = [
            table.urls[row]
            for table in self.tables
            for after in [table.urls.search(url)]
            for row in range(max(0, after - 1), min(after + 1, len(table)))
        ]
        best = max(near, key=lambda other: len(shared_start(url, other)), default=None)
        return best if best and best.startswith(url[: url.rfind("/") + 1]) else None


def _finder(urls: Strings) -> Callable[[list[str]], Ints]:
    """Return a function that gives the rows of some URLs among these, or -1. It goes by their 128-bit digests."""
    high, low = np.zeros((2, len(urls) + 1), np.uint64)
    for number, block in enumerate(_blocks(urls)):
        rows = slice(number * _BLOCK_URLS, number * _BLOCK_URLS + len(block))
        high[rows], low[rows] = digests_of(block).T
    high[-1] = np.iinfo(np.uint64).max  # so that every search ends at some row
    order = high.argsort()
    high.sort()

    def find(block: list[str]) -> Ints:
        digests = digests_of(block)
        places = high.searchsorted(digests[:, 0])
        while (is_other := (high[places] == digests[:, 0]) & (low[order[places]] != digests[:, 1])).any():
            places[is_other] += 1
        return np.where(high[places] == digests[:, 0], order[places], -1)

    return find


def only_used(objects: ObjectTable, rows: list[Ints]) -> tuple[ObjectTable, list[Ints]]:
    """Return the objects that these rows use, and the rows among those. A row of -1 stays."""
    is_used = np.zeros(len(objects) + 1, bool)
    for some in rows:
        is_used[some] = True
    numbers = np.append(is_used[:-1].cumsum() - 1, -1)
    return objects.take(is_used[:-1]), [numbers[some] for some in rows]
