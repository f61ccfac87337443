"""What to fetch before a job."""

from collections.abc import Iterator, Sequence

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ranges
from tiercache._base.urls import without_query
from tiercache._client.wanted import Table
from tiercache._client.warming import MESSAGE_BYTES, Work
from tiercache._datasets.base import Dataset
from tiercache._datasets.stored import Stored
from tiercache._formats.reading import compression
from tiercache._formats.reading.inflating import GUESSED_RATIO
from tiercache._loader.schedule import Schedule
from tiercache._order import seeding
from tiercache._order.order import Block

_JUDGED_OBJECTS = 256


def whole_objects(objects: ObjectTable) -> Work:
    return [(Table.of(objects), objects.whole())]


def all_samples(data: Stored) -> Work:
    return [(data.manifest.table, data.format.stored_ranges())]


def _merged(ranges: Ranges) -> Ranges:
    """Merge neighbouring ranges. A merged range is due when the first of its parts is."""
    merged = ranges.tagged(-ranges.tags).coalesced()
    return merged.tagged(-merged.tags)


def _distinct(ranges: Ranges) -> Ranges:
    order = np.lexsort((ranges.lengths, ranges.offsets, ranges.rows))
    columns = (column[order] for column in (ranges.rows, ranges.offsets, ranges.lengths))
    is_new = np.any([np.diff(column, prepend=-1) != 0 for column in columns], axis=0)
    return ranges[np.sort(order[is_new])]


def upcoming(schedule: Schedule) -> Iterator[Block]:
    """What the node's ranks will read in the schedule's steps, or else in the rest of its epoch."""
    schedule.begin_pass()
    for block in schedule.blocks(whole_node=True):
        if schedule.limit is None and block.epoch > schedule.epoch:
            break
        yield block


def scheduled(data: Dataset, schedule: Schedule, limit_bytes: int | None, any_seed: bool = False) -> Work:
    """What the node's ranks will fetch for the `upcoming` samples, or with `any_seed`, whatever they might."""
    parts: dict[Table, list[Ranges]] = {}
    passed = total_bytes = 0
    for block in upcoming(schedule):
        indices = block.indices.reshape(-1)
        ends = np.stack([indices, indices]) if block.runs is None else block.run_ends()
        with seeding.given(None, is_any=True) if any_seed else seeding.of_block(schedule.order.seed, block):
            found = data.locate(indices, ends) if len(indices) else []
        for located in found:
            table, reads = located.wanted.of, located.wanted.ranges
            assert isinstance(table, Table)
            ranges = _distinct((reads if located.runs is None else located.runs).tagged(reads.tags + passed))
            parts.setdefault(table, []).append(ranges)
            total_bytes += ranges.total_bytes
        passed += len(indices)
        if limit_bytes is not None and total_bytes > 2 * limit_bytes:
            parts = {table: [_distinct(Ranges.join(*ranges))] for table, ranges in parts.items()}
            if (total_bytes := sum(ranges.total_bytes for (ranges,) in parts.values())) >= limit_bytes:
                break
    # Under a limit, merging would let a late sample take the place of an early one.
    tidy = _merged if limit_bytes is None else _distinct
    return in_order([(table, tidy(Ranges.join(*ranges))) for table, ranges in parts.items()], limit_bytes)


def in_order(work: Work, limit_bytes: int | None) -> Work:
    """Interleave several tables' ranges by their tags, a message's worth at a time, up to a limit."""
    if not work:
        return []
    joined = Ranges.join(*(ranges for _, ranges in work))
    owners = np.arange(len(work)).repeat([len(ranges) for _, ranges in work])
    order = joined.tags.argsort(kind="stable")
    joined, owners = joined[order], owners[order]
    ends = joined.lengths.cumsum()
    if limit_bytes is not None:  # the range that crosses the limit is cut short
        joined.lengths = np.clip(limit_bytes - (ends - joined.lengths), 0, joined.lengths)
    turns = np.flatnonzero(np.diff(ends // MESSAGE_BYTES)) + 1
    return [
        (work[owner][0], joined[turn[owners[turn] == owner]].nonempty())
        for turn in np.split(np.arange(len(joined)), turns)
        for owner in np.unique(owners[turn]).tolist()
    ]


def without_repeats(work: Work) -> Work:
    """Leave out the ranges that an earlier table has too, as with `imgs/` and `imgs/train/`."""
    if len(work) < 2:
        return work
    joined = Ranges.join(*(ranges for _, ranges in work))
    ids = np.concatenate([table.file.arrays["digests"][ranges.rows, 0] for table, ranges in work]).view(np.int64)
    is_first = np.zeros(len(joined), bool)
    is_first[_distinct(Ranges.of(ids, joined.offsets, joined.lengths)).tags] = True
    kept = np.split(is_first, np.cumsum([len(ranges) for _, ranges in work])[:-1])
    return [(table, ranges[is_kept]) for (table, ranges), is_kept in zip(work, kept, strict=True)]


def _guessed_share(objects: ObjectTable) -> float:
    rows = range(0, len(objects), len(objects) // _JUDGED_OBJECTS + 1)
    urls = [without_query(objects.urls[row]) for row in rows]
    is_compressed = [bool(compression.by_extension(url)) or url.endswith(".parquet") for url in urls]
    return GUESSED_RATIO * float(np.average(is_compressed, weights=objects.sizes[rows] + 1))


def derived_share(work: Work, opened: Sequence[Dataset]) -> float:
    """Return the bytes of decoded blocks that a job will make from each byte of the work.

    The datasets that were opened know that. For other objects it is guessed from their names, with no request.
    """
    known = {
        part.manifest.table: size_bytes / max(1, part.layout(False).size_bytes)
        for data in opened
        for part, size_bytes in data.decoded_sizes().items()
        if isinstance(part, Stored)
    }
    shares = {table: known.get(table) or _guessed_share(table.objects) for table in dict(work)}
    derived_bytes = sum(shares[table] * ranges.total_bytes for table, ranges in work)
    return derived_bytes / max(1, sum(ranges.total_bytes for _, ranges in work))
