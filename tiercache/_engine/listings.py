"""A listing that the daemon has open, and which of its objects the store has confirmed since. No I/O.

Listing millions of keys again would stall a reader, and a HEAD for each read would flood the store. So a listing
that is growing old is checked in sections of about one page, as readers come to them.
"""

import bisect
import functools
import heapq
import itertools
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.objects import ObjectInfo, ObjectTable, PageQuery, dated
from tiercache._origins.base import Page

PAGE_OBJECTS = 1000

_REMEMBERED_LOOKUPS = 4096
_DEMAND_SECONDS = 60.0


class Seen(NamedTuple):
    """An object as the store described it, with the times at which that request began and ended."""

    info: ObjectInfo
    asked_at: float
    answered_at: float


class SeenPage(NamedTuple):
    """A page as the store gave it, with the times at which that request began and ended."""

    page: Page
    asked_at: float
    answered_at: float


class Section(NamedTuple):
    """Rows of a listing, which are the first objects whose URLs start with `prefix` and come after `after`."""

    rows: range
    prefix: str
    after: str | None


class _Check(NamedTuple):
    rows: range
    asked_at: float
    is_confirmed: bytes
    """A flag for each row, or nothing where all of them were."""


def _dated(table: ObjectTable, arrays: Arrays, row: int) -> ObjectInfo:
    return dated(*table[row], float(arrays["modified"][row]) if "modified" in arrays else None)


def _locate(table: ObjectTable, arrays: Arrays, url: str) -> tuple[int, ObjectInfo] | None:
    row = table.urls.search(url)
    return (row, _dated(table, arrays, row)) if row < len(table) and table.urls[row] == url else None


class Listing:
    def __init__(self, prefix: str, file: ArrayFile) -> None:
        self.prefix, self.file, self.table = prefix, file, ObjectTable.load(file.arrays)
        self.answered_at: float = file.meta["listed_at"]
        self.asked_at: float = file.meta.get("asked_at", 0.0)
        # A search costs more than a cache hit does.
        self._locate = functools.lru_cache(_REMEMBERED_LOOKUPS)(functools.partial(_locate, self.table, file.arrays))
        self.can_be_checked = True
        """False once the store has shown that it cannot list one section in a few pages, as S3 Express cannot."""
        self._checks: list[_Check] = []
        self._check_starts: list[int] = []
        self._reads, self._counted_at = 0.0, time.monotonic()
        self._enough_reads = 4 + len(self.table) // PAGE_OBJECTS // 4

    def find(self, url: str) -> Seen | None:
        """Return the object, with the time of the listing or of the latest check that confirmed it."""
        if (located := self._locate(url)) is None:
            return None
        row, info = located
        if place := bisect.bisect_right(self._check_starts, row):
            rows, asked_at, is_confirmed = self._checks[place - 1]
            if row in rows and (not is_confirmed or is_confirmed[row - rows.start]):
                return Seen(info, asked_at, asked_at)
        return Seen(info, self.asked_at, self.answered_at)

    def page(self, query: PageQuery) -> Page:
        """Answer a query about this listing's prefix as S3 would. A token is the last entry of the page before."""
        after = self.prefix + query.token if query.token else query.after
        empty = [self._folder_of(url, query.delimiter) for url in self.file.meta.get("empty_folders", ())]
        merged = heapq.merge(self._entries(after, query.delimiter), [(url, -1) for url in empty if url])
        later = (entry for entry, _ in itertools.groupby(merged) if entry[0] > after)
        entries = list(itertools.islice(later, query.limit + 1))
        token = entries[-2][0][len(self.prefix) :] or "\0" if len(entries) > query.limit else None
        objects = [_dated(self.table, self.file.arrays, row) for _, row in entries[: query.limit] if row >= 0]
        return Page(objects, token, [url for url, row in entries[: query.limit] if row < 0])

    def _folder_of(self, url: str, delimiter: str) -> str | None:
        at = url.find(delimiter, len(self.prefix)) if delimiter else -1
        return url[: at + len(delimiter)] if at >= 0 else None

    def _entries(self, first_url: str, delimiter: str) -> Iterator[tuple[str, int]]:
        """Yield each object's URL with its row, or else its folder's with -1, and then skip the rest of that folder."""
        row = self.table.urls.search(first_url)
        while row < len(self.table):
            folder = self._folder_of(url := self.table.urls[row], delimiter)
            yield (folder, -1) if folder else (url, row)
            row = max(row + 1, self.table.under(folder).stop) if folder else row + 1

    def count_read(self) -> None:
        """Add one to a count of reads that drains within a minute or two."""
        now = time.monotonic()
        drained = (now - self._counted_at) * self._enough_reads / _DEMAND_SECONDS
        self._reads, self._counted_at = min(max(0.0, self._reads - drained) + 1, 2 * self._enough_reads), now

    @property
    def is_in_demand(self) -> bool:
        """Whether reads are frequent enough for checks of whole sections to pay, since a HEAD is cheaper than one."""
        return self._reads > self._enough_reads

    def section_to_check(self, url: str, lists_from_key: bool, checked_after: float) -> Section | None:
        """Return the section around a listed object, unless it was checked after that time.

        Where the store cannot list from a key, the section is that of the shortest prefix with few enough objects.
        """
        if not self.can_be_checked:
            return None
        row = self.table.urls.search(url)
        place = bisect.bisect_right(self._check_starts, row)
        if place and row in (check := self._checks[place - 1]).rows and check.asked_at > checked_after:
            return None
        if lists_from_key:
            start = row - row % PAGE_OBJECTS
            rows = range(start, min(start + PAGE_OBJECTS, len(self.table)))
            return Section(rows, self.prefix, self.table.urls[start - 1] if start else None)
        lengths = range(len(self.prefix), len(url) + 1)
        first = bisect.bisect_left(lengths, True, key=lambda end: len(self.table.under(url[:end])) <= 2 * PAGE_OBJECTS)
        if first == len(lengths):
            return None
        return Section(self.table.under(prefix := url[: lengths[first]]), prefix, None)

    def note_check(self, rows: range, current: Collection[ObjectInfo], asked_at: float) -> None:
        """Record which of these rows are among the objects that the store has just listed."""
        flags = bytes(info in current for info in self.table.take(rows).rows())
        replaced = slice(*(bisect.bisect_left(self._check_starts, row) for row in (rows.start, rows.stop)))
        self._check_starts[replaced] = [rows.start]
        self._checks[replaced] = [_Check(rows, asked_at, b"" if all(flags) else flags)]
