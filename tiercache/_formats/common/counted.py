"""Shards whose counts are stated, so that each is scanned when it is first read and not when the dataset is opened."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Flags, Ints, Ranges, ints
from tiercache._base.strings import Strings
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._formats.base import Indexing, with_remedy
from tiercache._formats.common import shard_counts
from tiercache._formats.common.scanned import ScannedFormat, place_of
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.reading import compression
from tiercache._formats.reading.inflating import guessed_sizes
from tiercache._formats.reading.scanning import Scan, Scanning
from tiercache.errors import DatasetError

T = TypeVar("T")

_REMEMBERED_SAMPLES = 1 << 20
_REMEMBERED_SHARDS = (256, 4096)


def inflated_by_names(shards: ObjectTable) -> Ints:
    """Return `Index.inflated` for shards that nobody has read."""
    is_compressed = [compression.by_extension(without_query(url)) is not None for url in shards.urls]
    return np.where(is_compressed, guessed_sizes(shards.sizes), -1)


def check_inflation(manifest: Manifest, row: int, inflated_bytes: int, how: str = "compressed") -> None:
    """Raise if a shard had to be inflated for its scan, but the manifest takes it for a plain one."""
    stated = manifest.arrays.get("inflated")
    if inflated_bytes >= 0 and (stated is None or stated[row] < 0):
        raise DatasetError(
            f"{manifest.objects.urls[row]} is {how}, but its name does not say so: rename it, or open the manifest "
            "that `tiercache index` makes"
        )


class RecentShards(Generic[T]):
    """The indexes of the shards that were read lately: of about so many `samples`, within bounds on the `shards`."""

    def __init__(
        self, manifest: Manifest, samples: int = _REMEMBERED_SAMPLES, shards: tuple[int, int] = _REMEMBERED_SHARDS
    ) -> None:
        self._manifest, self.counts = manifest, np.diff(manifest.arrays["starts"])
        self._recent: OrderedDict[int, T] = OrderedDict()
        self._most = int(np.clip(samples // max(1, self.counts.mean()), *shards))

    def known(self, rows: Ints) -> dict[int, T]:
        """Return the indexes of those rows that need no reading."""
        found = {row: self._recent.get(row) for row in rows.tolist()}
        return {row: index for row, index in found.items() if index is not None}

    def knows(self, rows: Ints) -> Flags:
        return np.isin(rows, list(self.known(np.unique(rows))))

    def runs(self, first: Ints, last: Ints, exact: Callable[[Ints, Ints], Ranges]) -> Ranges:
        """Return the `exact` runs in known shards. In any other, a run is the whole shard, which must be read first."""
        runs = self._manifest.objects.whole(self._manifest.place(first)[0])
        if (known := self.knows(runs.rows)).any():
            true = exact(first[known], last[known])
            runs.offsets[known], runs.lengths[known] = true.offsets, true.lengths
        return runs

    def indexes(self, rows: Ints, read: Callable[[list[int]], Iterable[tuple[int, T]]]) -> dict[int, T]:
        """Return each row's index, from `read` if it is unknown. It takes no lock, which a fork could leave held."""
        shards = self.known(rows)
        if unknown := sorted(set(rows.tolist()) - shards.keys()):
            shards |= read(unknown)
        for row, index in shards.items():
            self._recent.pop(row, None)
            self._recent[row] = index
        while len(self._recent) > self._most:
            self._recent.popitem(last=False)
        return shards


class CountedFormat(ScannedFormat):
    """A scanned format that takes stated counts. Opening scans the first shard, and those that have no count."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.is_lazy = "offsets" not in manifest.arrays
        self.loads_what_it_locates &= not self.is_lazy
        self._scanning = Scanning(client, manifest.table, self.method)
        self._shards = RecentShards[Arrays](manifest) if self.is_lazy else None

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return shard_counts.checked_option(options)

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        if job.skips or job.thorough or "samples_per_shard" in job.options:
            return []
        return shard_counts.count_files(job, shards) if len(shards := cls.objects_of(job.found)) > 1 else []

    @classmethod
    def index(cls, job: Indexing) -> Index:
        shards = cls.objects_of(job.found)
        stated, source = shard_counts.stated_counts(job, shards)
        inflated = inflated_by_names(shards)
        # What is skipped must be known before samples can be numbered.
        at_once = [row for row, count in enumerate(stated) if not (row and count) or job.thorough or job.skips]
        scans = cls.scanned(job, shards, cls.method, at_once)
        if len(at_once) < len(shards) and any(inflated[row] < 0 <= scan.inflated_bytes for row, scan in scans.items()):
            at_once = list(range(len(shards)))  # the names do not tell which shards must be inflated
            scans = cls.scanned(job, shards, cls.method, at_once)
        for row, scan in scans.items():
            if not len(Strings.load(scan.arrays, "flaws")):
                shard_counts.check(job, shards.urls[row], len(scan.arrays["offsets"]), stated[row], source)
        learned = cls.learned(job, [scans[row].arrays for row in sorted(scans)], len(at_once) == len(shards))
        if len(at_once) == len(shards):
            index = cls.index_of(job, shards, scans)
            index.arrays |= learned
            return index
        counts = ints([count or 0 for count in stated])
        counts[list(scans)] = [len(scan.arrays["offsets"]) for scan in scans.values()]
        inflated[list(scans)] = [scan.inflated_bytes for scan in scans.values()]
        return Index(
            shards, counts, dict(learned), {"counted_by": source}, cls.identity(job.options), inflated=inflated
        )

    @classmethod
    def learned(cls, job: Indexing, scans: Sequence[Arrays], is_complete: bool) -> Arrays:
        """Return the arrays that a manifest keeps of the scans made at opening, besides the samples' ranges."""
        return {}

    def remembered(self, row: int, scan: Arrays) -> Arrays:
        """Return what this process keeps of the scan of a shard that is being read."""
        return {name: scan[name] for name in ("offsets", "lengths")}

    def _scans(self, rows: Ints) -> dict[int, Arrays]:
        assert self._shards is not None
        return self._shards.indexes(rows, self._scanned_now)

    def _scanned_now(self, rows: list[int]) -> Generator[tuple[int, Arrays]]:
        with contextlib.closing(self._scanning.results(rows)) as results:
            for row, result in results:
                yield row, self.remembered(row, self._checked(row, result))

    def _checked(self, row: int, scan: Scan | str) -> Arrays:
        assert self._shards is not None
        url, stated = self.manifest.objects.urls[row], int(self._shards.counts[row])
        if isinstance(scan, str):
            raise DatasetError(with_remedy(scan))
        check_inflation(self.manifest, row, scan.inflated_bytes, "compressed or in UTF-16")
        if len(flaws := Strings.load(scan.arrays, "flaws")):
            raise DatasetError(with_remedy(f"{place_of(url, scan.inflated_bytes)}, {flaws[0]}"))
        if len(scan.arrays["offsets"]) != stated:
            raise shard_counts.miscounted(url, len(scan.arrays["offsets"]), stated, self.manifest.meta["counted_by"])
        return scan.arrays

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        if self._shards is None:
            return super().spans(indices, exact)
        rows, numbers = self.manifest.place(indices)
        lengths = np.maximum(1, self.manifest.sizes[rows] // self._shards.counts[rows])
        spans = Ranges.of(rows, np.minimum(numbers * lengths, self.manifest.sizes[rows] - lengths), lengths)
        order = rows.argsort(kind="stable")
        distinct, firsts = np.unique(rows[order], return_index=True)
        scans = self._scans(distinct) if exact else self._shards.known(distinct)
        for row, at in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False):
            if scan := scans.get(row):
                spans.offsets[at], spans.lengths[at] = scan["offsets"][numbers[at]], scan["lengths"][numbers[at]]
        return spans

    def runs(self, first: Ints, last: Ints) -> Ranges:
        return self._shards.runs(first, last, super().runs) if self._shards else super().runs(first, last)
