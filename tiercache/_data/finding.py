"""From what a user wrote (prefixes, objects, globs, brace patterns) to the objects that it means."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import braceexpand
import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import ints
from tiercache._base.urls import common_folder, shared_start, split_url
from tiercache._client import shelved
from tiercache._client.cache import Cache
from tiercache.errors import AccessError, ConfigError, NotFoundError

_MAGIC = re.compile(r"[*?\[{]")
_GLOB_PART = re.compile(r"\*\*/|\*\*|\*|\?|\[!?[^/\]]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_CLUTTER = re.compile(
    r"(?:^|/)(?:\.git|\.ipynb_checkpoints|__MACOSX|_temporary)/"
    r"|(?:^|/)(?:\._[^/]*|\.DS_Store|\.git\w+|\.keep|_SUCCESS|_committed_\d+|_started_\d+|Thumbs\.db|desktop\.ini"
    r"|(?i:readme(?:\.(?:md|txt|rst))?))$"
    r"|(?:\.crc|_\$folder\$|\.tiercache)$"
)
_LIST_INSTEAD_OF_HEADS = 32
_MAX_EXPANSIONS = 1_000_000


@dataclass
class Found:
    """`named` URLs were spelled out. `listings` are what was listed on the way, with the objects' neighbours."""

    description: str
    objects: ObjectTable
    root: str
    folders: list[str]
    named: set[str]
    listings: list[ObjectTable]

    def where(self, wanted: Callable[[str], object] = bool) -> ObjectTable:
        """The objects whose relative keys are wanted, less what tools leave in buckets."""
        skip, named = len(self.root), self.named
        keep = (wanted(url[skip:]) and (url in named or not _CLUTTER.search(url[skip:])) for url in self.objects.urls)
        return self.objects.take(np.flatnonzero(np.fromiter(map(bool, keep), bool, len(self.objects))))

    def neighbour(self, url: str) -> ObjectInfo | None:
        return next(filter(None, (table.find(url) for table in [self.objects, *self.listings])), None)


def _glob(pattern: str) -> re.Pattern[str]:
    """As in a shell. A match on a folder takes everything in it."""

    def translate(part: str) -> str:
        if len(part) > 2 and part[0] == "[":
            members = re.escape(part[1:-1].removeprefix("!")).replace("\\-", "-")
            return f"[{'^/' if part[1] == '!' else ''}{members}]"
        return _WILDCARDS.get(part) or re.escape(part)

    try:
        return re.compile("".join(map(translate, _GLOB_PART.findall(pattern.rstrip("/")))) + "(?:/.*)?", re.DOTALL)
    except re.error as error:
        raise ConfigError(f"{pattern} is not a valid pattern: {error.msg}") from None


def _expansions(pattern: str) -> list[str]:
    try:
        expanded = [
            url
            for url, _ in zip(braceexpand.braceexpand(pattern, escape=False), range(_MAX_EXPANSIONS + 1), strict=False)
        ]
    except ValueError:
        return [pattern]
    if len(expanded) > _MAX_EXPANSIONS:
        raise ConfigError(f"{pattern} names over a million objects: use a prefix or a glob")
    return expanded


def _has_extension(url: str) -> bool:
    return "." in split_url(url)[1].rpartition("/")[2]


class _Finder:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.tables: list[ObjectTable] = []
        self.named: list[ObjectInfo] = []
        self.roots: list[str] = []
        self.folders: list[str] = []
        self.listings: list[ObjectTable] = []

    def _list(self, prefix: str) -> ObjectTable:
        self.listings.append(shelved.listing(self._cache._connector, prefix))
        return self.listings[-1]

    def _add_object(self, info: ObjectInfo) -> None:
        self.named.append(info)
        self.roots.append(info.url[: info.url.rfind("/") + 1])

    def _add_folder(self, folder: str, listing: ObjectTable) -> bool:
        if rows := listing.under(folder):
            self.tables.append(listing.take(np.arange(rows.start, rows.stop)))
            self.roots.append(folder)
            self.folders.append(folder)
        return bool(rows)

    def _add_listed(self, url: str, listing: ObjectTable) -> bool:
        info = listing.find(url)
        if (info is None or not info.size) and self._add_folder(url.removesuffix("/") + "/", listing):
            return True
        if info:
            self._add_object(info)
        return info is not None

    def add_all(self, urls: Sequence[str]) -> None:
        by_folder = defaultdict(list)
        for url in urls:
            is_plain_object = _has_extension(url) and not _MAGIC.search(url)
            by_folder[url[: url.rfind("/") + 1] if is_plain_object else ""].append(url)
        rest, few = by_folder.pop("", []), []
        for group in by_folder.values():
            if len(group) < _LIST_INSTEAD_OF_HEADS:
                few += group
                continue
            try:
                listing = self._list(shared_start(min(group), max(group)))
                rest += [url for url in group if not self._add_listed(url, listing)]
            except AccessError:  # some may read objects, but not list them
                few += group
        try:
            for info in self._cache._stat(few) if few else []:
                self._add_object(info)
        except NotFoundError:
            rest += few
        for url in rest:
            self._add(url)

    def _add(self, url: str) -> None:
        root, key = split_url(url)
        if magic := _MAGIC.search(key):
            prefix = f"{root}/{key[: magic.start()]}"
            if not self._add_listed(url, listing := self._list(prefix)):
                self._add_pattern(url, listing)
                self.roots.append(prefix[: prefix.rfind("/") + 1])
            return
        folder = url.removesuffix("/") + "/"
        if self._add_folder(folder, self._list(folder)):
            return
        try:
            if key and url != folder:
                self._add_object(self._cache._stat([url])[0])
                return
        except NotFoundError:
            pass
        raise NotFoundError(f"there are no objects at {url}: check the prefix, whose case matters")

    def _add_pattern(self, pattern: str, listing: ObjectTable) -> None:
        for url in _expansions(pattern):
            if self._add_listed(url, listing):
                continue
            matches = _glob(url).fullmatch
            rows = ints([row for row, name in enumerate(listing.urls) if matches(name)])
            if not len(rows):
                within = "" if url == pattern else f", which {pattern} names"
                raise NotFoundError(f"no object matches {url}{within}: check the pattern against the bucket")
            self.tables.append(listing.take(rows))


def find(cache: Cache, urls: Sequence[str]) -> Found:
    finder = _Finder(cache)
    finder.add_all(urls)
    tables = finder.tables + ([ObjectTable.of(sorted(set(finder.named)))] if finder.named else [])
    objects = tables[0] if len(tables) == 1 else ObjectTable.join(tables).sorted()
    description = urls[0] if len(urls) == 1 else f"{urls[0]} and {len(urls) - 1} more"
    root = common_folder(min(finder.roots), max(finder.roots))
    return Found(description, objects, root, finder.folders, {info.url for info in finder.named}, finder.listings)
