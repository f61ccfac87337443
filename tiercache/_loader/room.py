"""Refusing an order that needs more room than the cache has, before anything is fetched.

A row group or a compressed shard can only be fetched whole. A shuffle reads from many such blocks at once, and each
one that cannot be kept is fetched again for every few batches. The order may not depend on the cache, so there the
only remedy is more room. The model here is optimistic, so it refuses only what could not have run well.
"""

import logging
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiercache._base.ranges import Ints, ints
from tiercache._base.rules import HELD_SHARE, MIN_WINDOWS, WINDOW_SHARE, whole_run_share
from tiercache._base.units import GIB, MIB, format_size
from tiercache._datasets.base import Dataset, SampleSource
from tiercache._datasets.stored import stored_parts
from tiercache._formats.reading import derived
from tiercache._loader.planner import CHUNK_BYTES, CHUNK_SAMPLES
from tiercache._loader.user_dataset import UserDataset
from tiercache._order.order import Order
from tiercache._order.spans import RunSpans, run_spans
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")

MAX_FETCH_RATIO = 1.5
_MAX_QUIET_REQUEST_RATIO = 2
_MOMENTS = 32
# The disk limit also covers indexes, checksums and segments that are partly filled.
_SEGMENT_SHARE = 0.96
_MARGIN = 1.15
# Blocks in use may take twice `OWN_BYTES`. Some of that goes to those that are just starting or ending.
_OWN_SHARE = 1.6

_checked: weakref.WeakSet[Order] = weakref.WeakSet()


def _setting(size_bytes: float) -> str:
    return f"{math.ceil(10 * size_bytes / GIB) / 10}GiB" if size_bytes > GIB else f"{math.ceil(size_bytes / MIB)}MiB"


@dataclass
class _Uses:
    """For each use of a block of one table: its run, the block's number, and its stored and decoded bytes."""

    runs: Ints
    blocks: Ints
    stored: Ints
    decoded: Ints

    def distinct(self, chosen: Ints) -> Ints:
        """One of the chosen uses for each block."""
        return chosen[np.unique(self.blocks[chosen], return_index=True)[1]]


class _Moment(NamedTuple):
    """The blocks in use at one step, their decoded bytes, and the bytes that are fetched again in that step."""

    blocks: int
    decoded_bytes: int
    refetched_bytes: float


def _uses(source: SampleSource, spans: RunSpans) -> list[_Uses]:
    tables = defaultdict(list)
    for located in source.locate(spans.indices):
        if reads := located.blocks:
            runs = located.wanted.ranges.tags[reads.every_anchor]
            sizes = reads.index.stored_sizes[reads.every_block], reads.index.sizes[reads.every_block]
            tables[id(reads.index)].append(np.stack([runs, reads.every_block, *sizes]))
    return [_Uses(*np.concatenate(parts, axis=1)) for parts in tables.values()]


class _Model:
    """Models the blocks that an order uses at once. With `is_guessed`, only their stored sizes are relied on."""

    def __init__(self, source: SampleSource, order: Order, held_bytes: float, is_guessed: bool) -> None:
        self.spans = spans = run_spans(order)
        self.tables, self._held_bytes, self._is_guessed = _uses(source, spans), held_bytes, is_guessed
        # Ranks with small batches read from different lanes, so their own memories add up.
        self._owners = max(1.0, len(order.lanes_of_node()) / order.batch_size)
        sample_bytes = max(1, order.layout.size_bytes // order.layout.samples)
        chunk_steps = max(1, min(CHUNK_SAMPLES, CHUNK_BYTES // sample_bytes) // order.batch_size)
        steps = np.maximum(1, spans.last_steps - spans.first_steps)
        self._rereads_per_step = np.minimum(spans.samples - 1, steps // chunk_steps) / steps

    def at(self, step: int) -> _Moment:
        is_live = (self.spans.first_steps <= step) & (step < self.spans.last_steps)
        count = decoded_bytes = 0
        homeless_bytes = refetched_bytes = 0.0
        for table in self.tables:
            if not len(live := table.distinct(np.flatnonzero(is_live[table.runs]))):
                continue
            stored, decoded = table.stored[live], table.decoded[live]
            count, decoded_bytes = count + len(live), decoded_bytes + int(decoded.sum())
            decoded = np.minimum(stored, decoded) if self._is_guessed else decoded
            smallest = np.where(derived.is_worth_keeping_stored(stored, decoded), stored, decoded)
            own_bytes = max(_OWN_SHARE * derived.OWN_BYTES, smallest.max()) * self._owners
            homeless = max(0.0, 1 - own_bytes / max(1, smallest.sum()))
            homeless_bytes += homeless * decoded.sum()
            refetched_bytes += homeless * (stored * self._rereads_per_step[table.runs[live]]).sum()
        return _Moment(count, decoded_bytes, refetched_bytes * max(0.0, 1 - self._held_bytes / max(1, homeless_bytes)))


def check_room(source: SampleSource, order: Order) -> None:
    """Raise `ConfigError` if the order's blocks would be fetched over and over, in any epoch alike."""
    data = source.inner if isinstance(source, UserDataset) else source
    if order in _checked or not isinstance(data, Dataset) or order.layout.is_singles or not order.steps:
        return
    sizes = data.decoded_sizes()
    parts, all_decoded_bytes = [part for part in stored_parts(data) if part in sizes], sum(sizes.values())
    if all_decoded_bytes > derived.OWN_BYTES and (limits := data.cache.client.limits()):
        ram_bytes, disk_bytes = limits
        held_bytes = HELD_SHARE * (ram_bytes + _SEGMENT_SHARE * disk_bytes)
        if all_decoded_bytes > held_bytes:
            is_guessed = any(part.format.is_lazy or part.format.guesses_decoded_sizes for part in parts)
            model = _Model(source, order, held_bytes, is_guessed)
            _judge(model, order, limits, parts[0].manifest.table.dataset, all_decoded_bytes)
    if not parts:
        _warn_of_single_samples(data, order)
    _checked.add(order)


def _warn_of_single_samples(data: Dataset, order: Order) -> None:
    """Warn if the shuffle window does not fit, so that fetching samples singly takes many more requests."""
    layout, window_bytes = order.layout, order.window_bytes
    node_bytes = layout.size_bytes * len(order.ranks.node) / order.ranks.world_size
    if node_bytes < MIN_WINDOWS * window_bytes or not (limits := data.cache.client.limits()):
        return
    single_share = 1 - whole_run_share(window_bytes, node_bytes, *limits)
    if (times := 1 + single_share * (layout.samples / layout.runs - 1)) > _MAX_QUIET_REQUEST_RATIO:
        log.warning(
            "tiercache: the shuffle reads from %s of the data at a time, and the cache has %s of RAM and %s of disk. "
            "So %.0f%% of the samples are fetched singly, in about %.0f times the requests. To avoid that, run "
            "`tiercache stop`, and start again with TIERCACHE_DISK_LIMIT=%s or more",
            *(format_size(window_bytes), *map(format_size, limits), 100 * single_share, times),
            _setting(window_bytes / WINDOW_SHARE / _SEGMENT_SHARE),
        )


def _judge(model: _Model, order: Order, limits: tuple[int, int], name: str, all_decoded_bytes: int) -> None:
    used_bytes = sum(int(table.stored[table.distinct(np.arange(len(table.runs)))].sum()) for table in model.tables)
    if used_bytes <= (1 - HELD_SHARE) * sum(limits):  # decoded blocks never push these out
        return
    steps = int(model.spans.last_steps.max())
    moments = [model.at(step) for step in ints(np.linspace(0, steps, _MOMENTS, endpoint=False)).tolist()]
    ratio = 1 + steps * float(np.mean([moment.refetched_bytes for moment in moments])) / used_bytes
    if ratio > MAX_FETCH_RATIO:
        peak = max(moments, key=lambda moment: moment.decoded_bytes)
        peak_bytes = min(all_decoded_bytes, peak.decoded_bytes * model.spans.scale)
        room, (ram, disk) = _setting(_MARGIN * peak_bytes / HELD_SHARE), map(format_size, limits)
        other_order = {"full": "use shuffle=True", True: "use shuffle=False", False: "select samples in rising order"}
        raise ConfigError(
            f"with shuffle={order.shuffle!r}, {name} is read from {round(peak.blocks * model.spans.scale):,} "
            f"row groups or compressed shards at a time, which take {format_size(peak_bytes)} decoded. The cache has "
            f"{ram} of RAM and {disk} of disk, so an epoch would fetch about {ratio:,.1f} times the data. It needs "
            f"{room} of room: run `tiercache stop`, and start again with TIERCACHE_DISK_LIMIT={room} or more. "
            f"Or write smaller row groups or shards, or {other_order[order.shuffle]}"
        )
