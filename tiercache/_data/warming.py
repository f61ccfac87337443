"""What to fetch before a job, and asking the daemon to fetch it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ranges
from tiercache._base.units import MIB
from tiercache._client.channel import Channel, Table, Wanted
from tiercache._client.connector import Connector
from tiercache._daemon import protocol
from tiercache._data.base import Dataset
from tiercache._data.loading.schedule import Schedule
from tiercache._data.order.order import Block
from tiercache._data.stored import Stored

_MESSAGE_BYTES = 512 * MIB
_MESSAGE_RANGES = 4096

Work = list[tuple[Table, Ranges]]
"""Ranges in the order in which they will be read."""


def whole_objects(objects: ObjectTable) -> Work:
    table = Table.of(ArrayFile.build({}, objects.store()), objects)
    return [(table, Ranges.of(np.arange(len(objects)), np.zeros_like(objects.sizes), objects.sizes))]


def all_samples(data: Stored) -> Work:
    return [(data._manifest.table, data._format.stored_ranges())]


def _merged(ranges: Ranges) -> Ranges:
    """Neighbours as one range, which is due when the first of them is."""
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


def scheduled(data: Dataset, schedule: Schedule, limit_bytes: int | None) -> Work:
    """What the node's ranks will fetch for the `upcoming` samples."""
    parts: dict[Table, list[Ranges]] = {}
    passed = total_bytes = 0
    for block in upcoming(schedule):
        indices = block.indices.reshape(-1)
        ends = np.stack([indices, indices]) if block.runs is None else block.runs[:2].reshape(2, -1)
        for located in data._locate(indices, ends) if len(indices) else []:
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
    turns = np.flatnonzero(np.diff(ends // _MESSAGE_BYTES)) + 1
    return [
        (work[owner][0], joined[turn[owners[turn] == owner]].nonempty())
        for turn in np.split(np.arange(len(joined)), turns)
        for owner in np.unique(owners[turn]).tolist()
    ]


@dataclass
class Outcome:
    """How much of some work is absent from the cache, and what fetching that would take."""

    total_bytes: int = 0
    absent_bytes: int = 0
    requests: int = 0
    cost_usd: float = 0.0
    capacity_bytes: int = 0
    errors: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.capacity_bytes


def _messages(work: Sequence[tuple[Table, Ranges]]) -> Iterator[Wanted]:
    for table, ranges in work:
        rest = ranges.cut(_MESSAGE_BYTES)
        while len(rest):
            now = rest[:_MESSAGE_RANGES].split_at(_MESSAGE_BYTES)[0]
            rest = rest[len(now) :]
            yield Wanted(table, now)


def _send(wanted: Wanted, fields: tuple[bool, float, int, int], channel: Channel) -> protocol.Warmed:
    return channel.call(protocol.Warm(channel.target(wanted), *fields), protocol.Warmed)


def warm(
    connector: Connector,
    work: Work,
    only_check: bool,
    pin_seconds: float = 0,
    done: Callable[[int], object] = lambda size_bytes: None,
) -> Outcome:
    """Fetch what is absent, or only look. `done` is told of the bytes dealt with."""
    outcome = Outcome()
    total_bytes = 0 if only_check else sum(ranges.total_bytes for _, ranges in work)
    done_bytes = 0
    for wanted in _messages(work):
        done_bytes += wanted.ranges.total_bytes
        reply = connector.run(functools.partial(_send, wanted, (only_check, pin_seconds, done_bytes, total_bytes)))
        size_bytes = wanted.ranges.coalesced().total_bytes
        outcome.total_bytes += size_bytes
        outcome.absent_bytes += reply.absent_bytes
        outcome.requests += reply.requests
        outcome.cost_usd += reply.cost_usd
        outcome.capacity_bytes = reply.capacity_bytes
        outcome.errors += reply.errors
        done(size_bytes)
    return outcome
