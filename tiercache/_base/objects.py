"""Objects as a store describes them, singly and in tables."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base.arrayfile import LARGE_BYTES, ArrayFile, Arrays, StreamedArray, decode, spill
from tiercache._base.ranges import Flags, Ints, Ranges, ints
from tiercache._base.strings import Strings
from tiercache._base.urls import split_url

CHANGE_TIME_MARK = "+"
_BLOCK_ROWS = 8192

Rows = Ints | Flags | range
"""Some rows of a table: their numbers, a flag for every row, or a range."""


def without_change_time(version: str) -> str:
    """Return the part of a local file's version that a faithful copy of the file shares."""
    return version.partition(CHANGE_TIME_MARK)[0]


class ObjectInfo(NamedTuple):
    """One version of an object: its `url`, `size` in bytes, `storage_class`, and opaque `version`, such as an ETag."""

    url: str
    size: int
    version: str
    storage_class: str = "STANDARD"

    @property
    def key(self) -> str:
        """The object's name in its bucket."""
        return split_url(self.url)[1]


class _DatedInfo(ObjectInfo):
    modified_at = 0.0


def dated(url: str, size: int, version: str, storage_class: str, modified_at: float | None) -> ObjectInfo:
    """Return an `ObjectInfo` that also knows when it was written. The time is no field, since it names no version."""
    info = _DatedInfo(url, size, version, storage_class)
    info.modified_at = modified_at or 0.0
    return info


def modified_at(info: ObjectInfo) -> float:
    """Return the Unix time that `dated` was given, or 0 where it is not known."""
    return info.modified_at if isinstance(info, _DatedInfo) else 0.0


class PageQuery(NamedTuple):
    """Asks for at most `limit` entries under a URL prefix: those past the URL `after`, or those that `token` leads to.

    Keys that have the `delimiter` after the prefix are rolled up into folders.
    """

    prefix: str
    delimiter: str = ""
    after: str = ""
    token: str = ""
    limit: int = 1000


def digests_of(names: Sequence[str]) -> NDArray[np.uint64]:
    """Return a 128-bit digest for each name, as two columns."""
    raw = b"".join([xxhash.xxh3_128_digest(name.encode("utf-8", "surrogateescape")) for name in names])
    return np.frombuffer(raw, "<u8").reshape(-1, 2)


def _digests(objects: Sequence[ObjectInfo]) -> NDArray[np.uint64]:
    return digests_of([f"{info.size} {len(info.version)} {info.version} {info.url}" for info in objects])


def _count(rows: Rows) -> int:
    return len(rows) if isinstance(rows, range) or rows.dtype != bool else int(np.count_nonzero(rows))


def _blocks(rows: Rows) -> Iterator[Ints]:
    """Give the numbers of the rows, in blocks that are small but not empty."""
    for first in range(0, len(rows), _BLOCK_ROWS):
        part = rows[first : first + _BLOCK_ROWS]
        if isinstance(part, range):
            yield np.arange(part.start, part.stop, part.step)
        elif part.dtype != bool:
            yield ints(part)
        elif part.any():
            yield np.flatnonzero(part) + first


@dataclass(frozen=True)
class ObjectTable:
    """Many objects, stored as columns. A digest identifies an object's URL and version, but not its endpoint."""

    urls: Strings
    versions: Strings
    classes: Strings
    sizes: Ints
    digests: NDArray[np.uint64]

    @classmethod
    def of(cls, objects: Sequence[ObjectInfo]) -> "ObjectTable":
        return cls(
            Strings.of([info.url for info in objects]),
            Strings.of([info.version for info in objects]),
            Strings.of(["" if info.storage_class == "STANDARD" else info.storage_class for info in objects]),
            ints([info.size for info in objects]),
            _digests(objects),
        )

    @classmethod
    def join(cls, tables: Sequence["ObjectTable"]) -> "ObjectTable":
        if len(tables) < 2:
            return tables[0] if tables else cls.of([])
        if spill.get() and sum(table.memory_bytes for table in tables) > LARGE_BYTES:
            return cls._in_file([(table, range(len(table))) for table in tables])
        return cls(
            Strings.join([table.urls for table in tables]),
            Strings.join([table.versions for table in tables]),
            Strings.join([table.classes for table in tables]),
            np.concatenate([table.sizes for table in tables]),
            np.concatenate([table.digests for table in tables]),
        )

    @classmethod
    def union(cls, tables: Sequence["ObjectTable"]) -> "ObjectTable":
        """Join tables that are each sorted by URL into one that is, and has each URL once."""
        tables = sorted(filter(len, tables), key=lambda table: table.urls[0])
        joined = cls.join(tables)
        if all(low.urls[len(low) - 1] < high.urls[0] for low, high in itertools.pairwise(tables)):
            return joined
        firsts = itertools.accumulate(map(len, tables), initial=0)
        merged = heapq.merge(
            *(zip(table.urls, itertools.count(first)) for table, first in zip(tables, firsts, strict=False))
        )
        return joined.take(
            np.fromiter((next(same)[1] for _, same in itertools.groupby(merged, lambda pair: pair[0])), np.int64)
        )

    @classmethod
    def _in_file(cls, parts: Sequence[tuple["ObjectTable", Rows]]) -> "ObjectTable":
        """Copy rows of tables into a mapped file, with only a block of them in memory at a time."""

        def blocks(name: str) -> Iterator[tuple[Any, Ints]]:
            return ((getattr(table, name), block) for table, rows in parts for block in _blocks(rows))

        def numbers(name: str) -> StreamedArray:
            like, count = getattr(parts[0][0], name), sum(_count(rows) for _, rows in parts)
            return StreamedArray(
                like.dtype, (count, *like.shape[1:]), lambda: (array[rows] for array, rows in blocks(name))
            )

        columns = {name: numbers(name) for name in ("sizes", "digests")}
        for name in ("urls", "versions", "classes"):
            columns |= Strings.columns(name, functools.partial(blocks, name))
        return cls.load(ArrayFile.stream({}, columns).arrays)

    @classmethod
    def load(cls, arrays: Arrays) -> "ObjectTable":
        urls, versions, classes = (Strings.load(arrays, name) for name in ("urls", "versions", "classes"))
        return cls(urls, versions, classes, arrays["sizes"], arrays["digests"])

    def store(self) -> dict[str, NDArray[Any]]:
        return {
            **self.urls.store("urls"),
            **self.versions.store("versions"),
            **self.classes.store("classes"),
            "sizes": self.sizes,
            "digests": self.digests,
        }

    @property
    def memory_bytes(self) -> int:
        return sum(array.nbytes for array in self.store().values())

    def portable_digests(self) -> NDArray[np.uint64]:
        """Return digests that a `chmod` of local files, or a faithful copy of them on another node, leaves the same."""
        digests, local = self.digests, self.under("file://")
        for rows in _blocks(local):
            versions = self.versions.pick(rows)
            if any(CHANGE_TIME_MARK in version for version in versions):
                digests = digests.copy() if digests is self.digests else digests
                columns = self.urls.pick(rows), self.sizes[rows].tolist(), map(without_change_time, versions)
                digests[rows] = _digests(list(map(ObjectInfo, *columns)))
        return digests

    def __len__(self) -> int:
        return len(self.sizes)

    def whole(self, rows: Ints | None = None) -> Ranges:
        """Return a range for all the stored bytes of each of these objects, or of every object."""
        rows = np.arange(len(self)) if rows is None else rows
        return Ranges.of(rows, np.zeros_like(rows), self.sizes[rows])

    def __getitem__(self, row: int) -> ObjectInfo:
        storage_class = self.classes[row] or "STANDARD"
        return ObjectInfo(self.urls[row], int(self.sizes[row]), self.versions[row], storage_class)

    def rows(self) -> list[ObjectInfo]:
        classes = (name or "STANDARD" for name in self.classes)
        return list(map(ObjectInfo, self.urls, self.sizes.tolist(), self.versions, classes))

    def take(self, chosen: Rows) -> "ObjectTable":
        """Return these rows. While a dataset is being opened, a large result lies in a file on the disk tier."""
        count = _count(chosen)
        if count == len(self) and all(
            (a == b).all() for a, b in zip(_blocks(chosen), _blocks(range(count)), strict=True)
        ):
            return self
        if spill.get() and count * self.memory_bytes > LARGE_BYTES * len(self):
            return self._in_file([(self, chosen)])
        rows = np.concatenate([ints([]), *_blocks(chosen)])
        strings = (self.urls.take(rows), self.versions.take(rows), self.classes.take(rows))
        return ObjectTable(*strings, self.sizes[rows], self.digests[rows])

    def find(self, url: str) -> ObjectInfo | None:
        """Return the object with this URL, or None. The table must be sorted by URL."""
        row = self.urls.search(url)
        return self[row] if row < len(self) and self.urls[row] == url else None

    def under(self, prefix: str) -> range:
        """Return the rows whose URLs start with `prefix`. The table must be sorted by URL."""
        return range(self.urls.search(prefix), self.urls.search(prefix + "\U0010ffff"))

    def roots(self) -> list[tuple[str, int]]:
        """Return each bucket with its first row. The table must be sorted by URL."""
        found, row = [], 0
        while row < len(self):
            root = split_url(self.urls[row])[0]
            found.append((root, row))
            row = max(row + 1, self.under(root + "/").stop)
        return found


def tables_in(arrays: Arrays) -> Iterator[ObjectTable]:
    """Yield the table of a listing or a manifest, or those of the parts of a selection or a mix."""
    if "digests" in arrays and "urls.text" in arrays:
        yield ObjectTable.load(arrays)
    if "part0" in arrays:
        for name in filter(lambda name: name.startswith("part"), arrays):
            yield from tables_in(decode(arrays[name].data, name, verify=False)[2])
