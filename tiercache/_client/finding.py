"""From what a user wrote (prefixes, objects, globs, brace patterns) to the objects that it means."""

import bisect
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tiercache._base import signatures
from tiercache._base.clutter import is_clutter
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Flags
from tiercache._base.urls import common_folder, is_web, shared_start, split_url, without_query
from tiercache._client import braces, spilling
from tiercache._client.cache import Cache
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError

_MAGIC = re.compile(r"[*?\[{]")
_BRACE = re.compile(r"\{")
_GLOB_PART = re.compile(r"\*\*/|\*\*|\*|\?|\[!?[^/\]]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_LIST_INSTEAD_OF_HEADS = 32
_MAPPED_LISTINGS = 4096


@dataclass
class FoundObjects:
    """The objects that some URLs mean. `named` were spelled out, and `listings` are the prefixes that were listed."""

    description: str
    objects: ObjectTable
    root: str
    folders: list[str]
    named: set[str]
    listings: dict[str, ObjectTable]
    sweeps: list[tuple[str, ObjectTable]] = field(default_factory=list)
    """The objects that each prefix or glob took without naming them, and the folder that it starts from."""
    empty_folders: list[str] = field(default_factory=list)
    """Folders with no object in them: empty directories, and folder markers in a store."""
    split: str | None = None
    """The split that the objects were narrowed to. The listings still have the other splits."""
    trees: list[str] = field(default_factory=list)
    """Where all splits were asked for and each is a folder, those folders."""

    def where(self, wanted: Callable[[str], object] | None = None) -> ObjectTable:
        """Return the objects whose relative keys are wanted, less what tools leave in buckets."""
        skip, objects = len(self.root), self.objects
        if wanted is None:
            return objects.take(self._is_data)
        chosen = np.fromiter((bool(wanted(url[skip:])) for url in objects.urls), bool, len(objects))
        return objects.take(chosen & self._is_data)

    @functools.cached_property
    def _is_data(self) -> Flags:
        skip, named, objects = len(self.root), self.named, self.objects
        keep = np.fromiter((url in named or not is_clutter(url[skip:]) for url in objects.urls), bool, len(objects))
        for row in np.flatnonzero(keep & (objects.sizes == 0)).tolist():  # some folder markers lack their slash
            keep[row] = not objects.under(objects.urls[row] + "/")
        return keep

    def subfolders(self, folder: str) -> list[str]:
        """Return the sorted names of the folders directly in `folder`, empty and hidden ones included."""
        marked = (url.removesuffix("_$folder$") + "/" for url in self._hadoop_markers(folder))
        empty = (
            url[len(folder) :].partition("/")[0] for url in (*self.empty_folders, *marked) if url.startswith(folder)
        )
        return sorted({*(name for name, _ in folders_in(self.objects, folder)), *filter(None, empty)})

    def _hadoop_markers(self, folder: str) -> Iterator[str]:
        rows = self.objects.under(folder)
        empty = np.flatnonzero(self.objects.sizes[rows.start : rows.stop] == 0) + rows.start
        return (url for url in map(self.objects.urls.__getitem__, map(int, empty)) if url.endswith("_$folder$"))

    def key(self, row: int) -> str:
        return self.objects.urls[row][len(self.root) :]

    def bare(self, key: str) -> str:
        """Return a relative key without the query that it has over HTTP."""
        return without_query(self.root + key)[len(self.root) :]

    def neighbour(self, url: str) -> ObjectInfo | None:
        return next(filter(None, (table.find(url) for table in [self.objects, *self.listings.values()])), None)


def folders_in(objects: ObjectTable, root: str) -> Iterator[tuple[str, range]]:
    """Yield each folder just under `root`, with its rows."""
    rows = objects.under(root)
    row = rows.start
    while row < rows.stop:
        name, nested, _ = objects.urls[row][len(root) :].partition("/")
        # The slash's successor ends the folder's keys, whatever characters those have.
        end = max(row + 1, objects.urls.search(f"{root}{name}0")) if nested else row + 1
        if nested:
            yield name, range(row, end)
        row = end


def local_path(url: str) -> str | None:
    return url.removeprefix("file://") if url.startswith("file:///") else None


def is_named_like_a_manifest(url: str) -> bool:
    name = without_query(url).rpartition("/")[2].lower()
    return name.endswith((".tiercache", ".manifest")) or ("manifest" in name and "." not in name)


def pattern_start(url: str) -> int | None:
    root, key = split_url(url)
    magic = (_BRACE if is_web(url) else _MAGIC).search(key)  # a glob needs a listing
    if magic is None or os.path.exists(local_path(url) or ""):  # avoids a walk of everything beside it
        return None
    return len(root) + 1 + magic.start()


def glob(pattern: str) -> re.Pattern[str]:
    """Compile a shell pattern. A pattern that matches a folder also matches everything in it."""

    def translate(part: str) -> str:
        if len(part) > 2 and part[0] == "[":
            members = re.escape(part[1:-1].removeprefix("!")).replace("\\-", "-")
            return f"[{'^/' if part[1] == '!' else ''}{members}]"
        return _WILDCARDS.get(part) or re.escape(part)

    inside = "/.*" if pattern.endswith("/") else "(?:/.*)?"
    try:
        return re.compile("".join(map(translate, _GLOB_PART.findall(pattern.rstrip("/")))) + inside, re.DOTALL)
    except re.error as error:
        raise ConfigError(f"{pattern} is not a valid pattern: {error.msg}") from None


def _is_likely_object(url: str) -> bool:
    """Guess whether a URL names one object. That only decides whether a HEAD or a listing comes first."""
    has_extension = "." in split_url(url)[1].rpartition("/")[2]
    return (has_extension or is_named_like_a_manifest(url)) and pattern_start(url) is None


class _Finder:
    def __init__(self, cache: Cache, missing: list[StoreError] | None) -> None:
        self._cache, self._missing = cache, missing
        self.sweeps: list[tuple[str, ObjectTable]] = []
        self.empty_folders: list[str] = []
        self._last_empty_folders: list[str] = []
        """Those of the latest listing, which is the one that objects are being taken from."""
        self.named: list[ObjectInfo] = []
        self.roots: list[str] = []
        self.folders: list[str] = []
        self.listings: dict[str, ObjectTable] = {}

    def _list(self, prefix: str) -> ObjectTable:
        file = self._cache.client.listing_file(prefix)
        self._last_empty_folders = sorted(file.meta.get("empty_folders", []))
        listing = ObjectTable.load(file.arrays)
        if len(self.listings) >= _MAPPED_LISTINGS:  # a process may have only so many mappings
            listing = ObjectTable.load({name: array.copy() for name, array in listing.store().items()})
        self.listings[prefix] = listing
        return listing

    def _lacks(self, error: StoreError) -> None:
        if self._missing is None:
            raise error
        self._missing.append(error)

    def _add_object(self, info: ObjectInfo) -> None:
        self.named.append(info)
        self.roots.append(info.url[: without_query(info.url).rfind("/") + 1])

    def _add_folder(self, folder: str, listing: ObjectTable) -> bool:
        if rows := listing.under(folder):
            self.sweeps.append((folder, listing.take(rows)))
            self.roots.append(folder)
            self.folders.append(folder)
            first, stop = (bisect.bisect(self._last_empty_folders, url) for url in (folder, folder + "\U0010ffff"))
            self.empty_folders += self._last_empty_folders[first:stop]
        return bool(rows)

    def _add_listed(self, url: str, listing: ObjectTable) -> bool:
        info = listing.find(url)
        if (info is None or not info.size) and self._add_folder(url.removesuffix("/") + "/", listing):
            return True
        if info is None and listing.find(url + ".idx"):  # Megatron names its two files by their common prefix
            info = listing.find(url + ".bin")
        if info:
            self._add_object(info)
        return info is not None

    def add_all(self, urls: Sequence[str], lists_first: bool) -> None:
        by_folder = defaultdict(list)
        for url in dict.fromkeys(urls):
            if "{" in url and pattern_start(url) is not None:
                braces.check_size(url)
            by_folder[url[: url.rfind("/") + 1] if _is_likely_object(url) else ""].append(url)
        rest, few = by_folder.pop("", []), []
        for group in by_folder.values():
            if len(group) < _LIST_INSTEAD_OF_HEADS and not lists_first:
                few += group
                continue
            try:
                listing = self._list(shared_start(min(group), max(group)))
                rest += [url for url in group if not self._add_listed(url, listing)]
            except AccessError:  # some may read objects, but not list them
                few += group
        self._add_stated(few, self._add_folder_instead)
        for url in rest:
            try:
                self._add(url)
            except (NotFoundError, AccessError) as error:
                self._lacks(error)

    def _add_stated(self, urls: list[str], failed: Callable[[str, StoreError], None]) -> None:
        """Ask for all at once. One failure fails the request, so halving finds which it was."""
        try:
            infos = self._cache.client.stat(urls) if urls else []
        except (NotFoundError, AccessError) as error:
            if len(urls) == 1:
                failed(urls[0], error)
            else:
                self._add_stated(urls[: len(urls) // 2], failed)
                self._add_stated(urls[len(urls) // 2 :], failed)
            return
        for info in infos:
            if info.size or not self._is_added_as_folder(info.url):
                self._add_object(info)

    def _is_added_as_folder(self, url: str) -> bool:
        try:
            return self._add_folder(url + "/", self._list(url + "/"))
        except (NotFoundError, AccessError):
            return False

    def _add_folder_instead(self, url: str, error: StoreError) -> None:
        if not (self._is_added_as_folder(url) or self._is_added_as_megatron_prefix(url)):
            self._lacks(error)

    def _add(self, url: str) -> None:
        start, folder = pattern_start(url), url.removesuffix("/") + "/"
        try:
            listing = self._list(folder if start is None else url[:start])
        except AccessError as refusal:
            self._add_unlisted(url, start, refusal)
            return
        if start is not None:
            if not self._add_listed(url, listing):
                self._add_pattern(url, listing)
                self.roots.append(url[: url.rfind("/", 0, start) + 1])
        elif not self._add_folder(folder, listing) and not self._is_added_as_object(url):
            raise NotFoundError(f"there are no objects at {url}: check the prefix, whose case matters")

    def _is_added_as_object(self, url: str) -> bool:
        if url.endswith("/") or not split_url(url)[1]:
            return False
        try:
            self._add_object(self._cache.client.stat([url])[0])
        except (NotFoundError, AccessError):  # one who may not list is refused what is absent
            return self._is_added_as_megatron_prefix(url)
        return True

    def _is_added_as_megatron_prefix(self, url: str) -> bool:
        """Add `corpus.bin` for the URL `corpus`, as in Megatron, if `corpus.idx` exists too. Say whether it did."""
        if url.endswith((".bin", ".idx")) or without_query(url) != url:
            return False
        try:
            self._cache.client.stat([url + ".idx"])
            self._add_object(self._cache.client.stat([url + ".bin"])[0])
        except (NotFoundError, AccessError):
            return False
        return True

    def _add_unlisted(self, url: str, start: int | None, refusal: AccessError) -> None:
        """Add a single object or a brace pattern where listing is not allowed. For anything else, raise `refusal`."""
        if self._is_added_as_object(url):
            return
        urls = braces.expansions(url)
        if start is None or urls == [url] or url.endswith("/") or "*" in url:
            raise refusal
        self._add_stated(urls, lambda _, error: self._lacks(error))
        self.roots.append(url[: url.rfind("/", 0, start) + 1])

    def _add_pattern(self, pattern: str, listing: ObjectTable) -> None:
        for url in braces.expansions(pattern):
            if self._add_listed(url, listing):
                continue
            matches = glob(url).fullmatch
            rows = np.fromiter((bool(matches(name)) for name in listing.urls), bool, len(listing))
            if not rows.any():
                within = "" if url == pattern else f", which {pattern} names"
                self._lacks(NotFoundError(f"no object matches {url}{within}: check the pattern against the bucket"))
            self.empty_folders += filter(matches, self._last_empty_folders)
            self.sweeps.append((url[: url.rfind("/", 0, pattern_start(url)) + 1], listing.take(rows)))


def find(
    cache: Cache, urls: Sequence[str], missing: list[StoreError] | None = None, lists_first: bool = False
) -> FoundObjects:
    """Find the objects of these URLs. One that matches nothing raises, or goes to `missing` unless all of them do.

    With `lists_first`, even a few named objects are looked up in a listing, if the store allows one.
    """
    with cache.client.opening():
        if any(signatures.hidden(url) != url for url in urls):
            spilling.keep_in_memory()
        finder = _Finder(cache, missing)
        finder.add_all(urls, lists_first)
        tables = [table for _, table in finder.sweeps]
        tables += [ObjectTable.of(sorted(set(finder.named)))] if finder.named else []
        objects = tables[0] if len(tables) == 1 else ObjectTable.union(tables)
    if missing and not len(objects):
        raise missing.pop()
    description = signatures.hidden(urls[0]) + (f" and {len(urls) - 1} more" if len(urls) > 1 else "")
    root = common_folder(min(finder.roots), max(finder.roots))
    named = {info.url for info in finder.named}
    return FoundObjects(
        description, objects, root, finder.folders, named, finder.listings, finder.sweeps, finder.empty_folders
    )
