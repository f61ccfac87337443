"""What an estimate needs to know of a dataset, learned without fetching it."""

import contextlib
from dataclasses import dataclass, field

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.units import GIB, KIB, MIB, format_size
from tiercache._client.cache import Cache
from tiercache._client.channel import Wanted
from tiercache._cost.usage import Usage
from tiercache._daemon import protocol
from tiercache._data.base import Located, Source
from tiercache._data.finding import Found
from tiercache._data.formats import shard_counts, tar
from tiercache._data.formats.base import Indexing
from tiercache._data.formats.shard_index import grouped
from tiercache._data.formats.webdataset import WebDataset, shards_of
from tiercache._data.opening import Request, format_of, indexing_job, locate, open_dataset, stored_parts
from tiercache._data.order.layout import Layout
from tiercache.errors import DatasetError

_SAMPLED_SHARDS = 4
_SAMPLED_SHARE = 0.04
_SAMPLED_BYTES = (64 * KIB, 16 * MIB)
_FEWEST_SAMPLES = 3
# Between two samples lie a header, and the padding of the member before it.
_SAMPLE_GAP_BYTES = 2 * tar.BLOCK


@dataclass
class Survey:
    """`opening` is the listings and headers that each node asks for. `scanned` are the shards that it must
    index: all at once, or where `is_lazy`, each as it is first read.
    """

    source: Source
    objects: ObjectTable
    opening: Usage
    scanned: Ints = field(default_factory=lambda: ints([]))
    is_lazy: bool = False
    notes: list[str] = field(default_factory=list)


class _EvenShards(Source):
    """Shards that nobody has indexed, as if all samples of each were one size."""

    def __init__(self, shards: ObjectTable, counts: Ints, is_lazy: bool) -> None:
        self._shards, self._counts, self._starts, self._is_lazy = shards, counts, starts_of(counts), is_lazy
        self._prefers_whole_objects = is_lazy and int(shards.sizes.sum()) > GIB

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _layout(self, whole_objects: bool) -> Layout:
        return Layout.of_objects(self._counts, self._shards.sizes, whole_objects)

    def _spans(self, first: Ints, last: Ints) -> Ranges:
        rows = self._starts.searchsorted(first, "right") - 1
        stride = self._shards.sizes[rows] // self._counts[rows]
        lengths = (last - first + 1) * stride - np.minimum(_SAMPLE_GAP_BYTES, stride // 2)
        return Ranges.of(rows, (first - self._starts[rows]) * stride, lengths)

    def _locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        reads = self._spans(indices, indices)
        runs = None if run_ends is None else self._spans(*run_ends)
        if runs is not None and self._is_lazy:
            runs = Ranges.of(runs.rows, np.zeros_like(runs.rows), self._shards.sizes[runs.rows])
        return [Located(Wanted([], reads), runs)]

    def _keys(self, indices: Ints) -> list[str]:
        return list(map(str, indices.tolist()))


def _first_samples(job: Indexing, shard: ObjectInfo, head_bytes: int) -> tuple[int, int]:
    """How many samples start a shard, and the bytes that they take. Past the head only headers are read."""
    (head,) = job.read([(shard, 0, head_bytes)])

    def read(offset: int, length: int) -> bytes:
        inside = offset + length <= len(head)
        return head[offset : offset + length] if inside else job.read([(shard, offset, length)])[0]

    count = 0
    try:
        for count, (_, fields) in enumerate(grouped(tar.members(read, shard.size)), start=1):
            end = max(offset + size for offset, size in fields.values())
            if end >= head_bytes and count >= _FEWEST_SAMPLES:
                return count, -(-end // tar.BLOCK) * tar.BLOCK
    except tar.TarError as error:
        job.damaged(f"cannot read the shard {shard.url}: {error}")
        return 0, 0
    return count, shard.size


def _sample_bytes(job: Indexing, shards: ObjectTable, notes: list[str]) -> float:
    rows = np.unique(np.linspace(0, len(shards) - 1, _SAMPLED_SHARDS).astype(int)).tolist()
    head_bytes = int(np.clip(shards.sizes.sum() * _SAMPLED_SHARE, *_SAMPLED_BYTES)) // len(rows)
    count, size_bytes = map(sum, zip(*(_first_samples(job, shards[row], head_bytes) for row in rows), strict=True))
    if not count:
        raise DatasetError(f"the first shards of {job.found.description} have no samples: check the format")
    notes.append(
        f"The shards' counts are not stated, so they are judged from {count:,} samples ({format_size(size_bytes)}) "
        f"at the start of {len(rows)} of them. A manifest from `tiercache index` makes them exact, and saves the scan."
    )
    return float(size_bytes / count)


def _spent(cache: Cache) -> Usage:
    """What this cache's connections have asked of the store."""
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(cache._connector.borrowed()) for _ in list(cache._connector._idle)]
        return Usage.sum(channel.call(protocol.GetProgress(), protocol.Progress).usage for channel in channels)


def _of_shards(cache: Cache, request: Request, found: Found) -> Survey:
    job, shards, notes = indexing_job(cache, request, found, WebDataset), shards_of(found), list[str]()
    stated = shard_counts.stated_counts(job, shards)[0]
    opening, known = _spent(cache), np.array([count is not None for count in stated])
    if known.any():
        sample_bytes = shards.sizes[known].sum() / sum(filter(None, stated))
    else:
        sample_bytes = _sample_bytes(job, shards, notes)
    guesses = np.maximum(1, np.rint(shards.sizes / sample_bytes)).tolist()
    counts = ints([count or guess for count, guess in zip(stated, guesses, strict=True)])
    is_lazy = bool(known.any()) and not job.skips
    return Survey(_EvenShards(shards, counts, is_lazy), shards, opening, shards.sizes, is_lazy, notes)


def survey(cache: Cache, request: Request) -> Survey:
    """`cache` must be new, and have an engine of its own, so that opening costs what it does on a cold node."""
    found = locate(cache, request)
    if isinstance(found, Found) and format_of(cache, request, found) is WebDataset:
        return _of_shards(cache, request, found)
    data = open_dataset(cache, request, found)
    parts = list(stored_parts(data))
    objects = ObjectTable.join([part._manifest.objects for part in parts])
    is_lazy = any(part._format.is_lazy for part in parts)
    return Survey(data, objects, _spent(cache), objects.sizes[: len(objects) * is_lazy], is_lazy)
