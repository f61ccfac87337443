"""What an estimate needs to know of a dataset, learned without fetching it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.units import KIB, format_size
from tiercache._base.urls import without_query
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Usage
from tiercache._datasets.base import Dataset
from tiercache._datasets.indexing import format_of, indexing_job
from tiercache._datasets.locating import locate
from tiercache._datasets.mixing import Mix
from tiercache._datasets.opening import has_files, open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import SMALL_DATASET_BYTES, stored_parts
from tiercache._formats.base import Indexing, NotIndexedError
from tiercache._formats.common.scanned import ShardedFormat
from tiercache._formats.common.shard_counts import stated_counts
from tiercache._formats.located import Located
from tiercache._formats.reading import compression
from tiercache._formats.reading.inflating import GUESSED_RATIO
from tiercache._formats.reading.scanning import Method
from tiercache._order.layout import Layout
from tiercache._tools.shard_sampling import sampled
from tiercache.errors import DatasetError

_ASSUMED_SAMPLE_BYTES = 64 * KIB
_SEEDED_NOTE = (
    'This counts the clips of one epoch. With stride="random" each later epoch fetches up to as much again, '
    "until the cache has the whole files."
)


@dataclass
class Survey:
    """What an estimate goes by. `layout` and `locate` are as a loader would have them from the dataset.

    `opening` is the listings and headers that each node asks for. `scanned` are the sizes of the shards that it must
    index: all at once, or where `is_lazy`, each as it is first read. `inflation` is the decoded bytes that the cache
    keeps for each stored byte.
    """

    layout: Layout
    locate: Callable[[Ints, Ints | None], list[Located]]
    prefers_whole_objects: bool
    objects: ObjectTable
    opening: Usage
    scanned: Ints = field(default_factory=lambda: ints([]))
    is_lazy: bool = False
    notes: list[str] = field(default_factory=list)
    inflation: float = 0.0
    mix: Mix | None = None
    overlaps: bool = False
    """As `Format.overlaps`."""
    block_share: float = 1.0
    """The share of the stored bytes that is decoded in blocks, if any is. It is less than 1 only in a mix."""

    def __post_init__(self) -> None:
        if self.inflation:
            size_bytes = int(self.inflation * self.layout.size_bytes)
            self.notes.append(
                f"Decoded, the data takes about {format_size(size_bytes)} more. A cache without room for that decodes "
                "it again in each epoch. If the loader warns that it cannot hold the blocks, it may fetch much more."
            )


class _EvenShards:
    """Shards that nobody has indexed, as if all samples of each were one size."""

    def __init__(self, shards: ObjectTable, counts: Ints, is_fetched_whole: bool, gap_bytes: int) -> None:
        self._shards, self._counts, self._starts = shards, counts, starts_of(counts)
        self._is_fetched_whole, self._gap_bytes = is_fetched_whole, gap_bytes

    def _spans(self, first: Ints, last: Ints) -> Ranges:
        rows = self._starts.searchsorted(first, "right") - 1
        stride = self._shards.sizes[rows] // self._counts[rows]
        lengths = (last - first + 1) * stride - np.minimum(self._gap_bytes, stride // 2)
        return Ranges.of(rows, (first - self._starts[rows]) * stride, lengths)

    def locate(self, indices: Ints, run_ends: Ints | None) -> list[Located]:
        reads = self._spans(indices, indices)
        runs = None if run_ends is None else self._spans(*run_ends)
        if runs is not None and self._is_fetched_whole:
            runs = Ranges.of(runs.rows, np.zeros_like(runs.rows), self._shards.sizes[runs.rows])
        return [Located(Wanted([], reads), runs)]


def _shared(located: Located, sample_bytes: float) -> Located:
    """Have the samples of a derived block share its bytes, since it is fetched once for them all."""
    reads = located.wanted.ranges
    share = min(1.0, sample_bytes * len(np.unique(reads.tags)) / max(1, reads.total_bytes))
    shares = replace(reads, lengths=ints(np.ceil(reads.lengths * share)))
    return Located(Wanted(located.wanted.of, shares), located.runs)


def _judged(job: Indexing, shards: ObjectTable, method: Method, notes: list[str]) -> tuple[float, float]:
    """The stored bytes of a sample, and the shards' `Survey.inflation`."""
    found = sampled(job, shards, method)
    notes.append(
        f"The shards' counts are not stated, so they are judged from {found.samples:,} samples "
        f"({format_size(int(found.stored_bytes))}) at the start of {found.shards} of them. "
        "A manifest from `tiercache index` makes them exact, and saves the scan."
    )
    is_packed = found.inflated_bytes != found.stored_bytes
    return found.stored_bytes / found.samples, is_packed * found.inflated_bytes / found.stored_bytes


def _counts(shards: ObjectTable, sample_bytes: float) -> Ints:
    return ints(np.maximum(1, np.rint(shards.sizes / sample_bytes)))


def _of_shards(job: Indexing, kind: type[ShardedFormat]) -> Survey:
    shards, notes = kind.objects_of(job.found), list[str]()
    stated = stated_counts(job, shards)[0]
    opening, known = job.cache.client.usage(), np.array([count is not None for count in stated])
    if known.any():
        sample_bytes = shards.sizes[known].sum() / sum(filter(None, stated))
        inflation: float = GUESSED_RATIO if compression.by_extension(without_query(shards.urls[0])) else 0
    else:
        sample_bytes, inflation = _judged(job, shards, kind.method, notes)
    counts = ints([count or guess for count, guess in zip(stated, _counts(shards, sample_bytes), strict=True)])
    is_lazy = bool(known.any()) and not job.skips
    is_packed, is_whole = inflation > 0, is_lazy and int(shards.sizes.sum()) > SMALL_DATASET_BYTES
    even = _EvenShards(shards, counts, is_lazy or is_packed, 0 if is_packed else kind.sample_gap_bytes)
    layout = Layout.of_objects(counts, shards.sizes, is_whole or is_packed)
    return Survey(layout, even.locate, is_whole, shards, opening, shards.sizes, is_lazy, notes, inflation)


def _of_uncounted(job: Indexing, objects: ObjectTable) -> Survey:
    note = (
        f"Only reading all of the data would count its samples, so each is taken to have "
        f"{format_size(_ASSUMED_SAMPLE_BYTES)}. A manifest from `tiercache index` makes them exact."
    )
    counts = _counts(objects, _ASSUMED_SAMPLE_BYTES)
    layout, even = Layout.of_objects(counts, objects.sizes, False), _EvenShards(objects, counts, False, 0)
    return Survey(layout, even.locate, False, objects, job.client.usage(), objects.sizes, notes=[note])


def survey(cache: Cache, request: OpenRequest) -> Survey:
    """`cache` must be new, and have an engine of its own, so that opening costs what it does on a cold node."""
    request, found = replace(request, may_scan=False), locate(cache, request)
    if not isinstance(found, FoundObjects) or has_files(cache, request, found):
        return _of_dataset(cache, open_dataset(cache, request, found))
    kind = format_of(cache, request, found)
    job = indexing_job(cache, request, found, kind)
    if not issubclass(kind, ShardedFormat) or kind.is_estimated_by_opening(job):
        with contextlib.suppress(NotIndexedError):
            return _of_dataset(cache, open_dataset(cache, replace(request, format=kind.name), found))
    return _of_shards(job, kind) if issubclass(kind, ShardedFormat) else _of_uncounted(job, kind.objects_of(found))


def _of_dataset(cache: Cache, data: Dataset) -> Survey:
    if not (parts := list(stored_parts(data))):
        raise DatasetError("this manifest holds all of its rows, so a job makes no request to estimate")
    objects = ObjectTable.join([part.manifest.objects for part in parts])
    is_lazy = any(part.format.is_lazy for part in parts)
    stored_bytes = sum(part.layout(False).size_bytes for part in parts)
    inflation = sum(data.decoded_sizes().values()) / max(1, stored_bytes)
    scanned = objects.sizes[: len(objects) * is_lazy]
    layout = data.layout(is_whole := data.prefers_whole_objects)
    in_blocks = [part for part in parts if part.format.decoded_bytes()] or parts
    share = sum(part.layout(False).size_bytes for part in data.decoded_sizes()) / max(1, stored_bytes)
    sample_bytes = sum(part.layout(False).size_bytes for part in in_blocks) / sum(map(len, in_blocks))

    def located(indices: Ints, run_ends: Ints | None) -> list[Located]:
        found = data.locate(indices, run_ends)
        return [_shared(part, sample_bytes) if part.blocks else part for part in found]

    mix = data if isinstance(data, Mix) else None
    notes = [_SEEDED_NOTE] * data.is_seeded()
    usage, overlaps = cache.client.usage(), any(part.format.overlaps for part in parts)
    return Survey(
        layout,
        located,
        is_whole,
        objects,
        usage,
        scanned,
        is_lazy,
        notes,
        inflation,
        mix,
        overlaps,
        share if mix else 1.0,
    )
