"""A mix's order, since version 2: each slot's source is chosen by weight, and each source has its own passes.

The slots of all epochs form one stream. How many of its first slots go to each source is plain arithmetic, so a step
takes a known stretch of every source's draws. With `shuffle=True` the step's samples are then sorted by their lanes and
divided among the nodes, so each node reads nearly the same lanes in every step.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints, expand, ints, scaled, starts_of
from tiercache._order.order import Block, Order, padded
from tiercache._order.passes import Passes, Walk

_FIRST_BLOCK_SAMPLES, _BLOCK_SAMPLES = 1 << 12, 1 << 17


def draws_before(draws: Sequence[int], slots: Ints) -> Ints:
    """Count each source's draws before each slot, where every `sum(draws)` slots have these `draws`, evenly spread."""
    left, counts = sum(draws), np.empty((len(draws), len(slots)), np.int64)
    for number, share in enumerate(draws):
        counts[number] = scaled(slots, share, left)
        slots, left = slots - counts[number], left - share
    return counts


def last_position_with(draws: Sequence[int], needed: Sequence[int]) -> int:
    """Return the last position in an epoch after which each source still has as many draws as it needs."""

    def is_short(position: int) -> bool:
        return bool((ints(draws) - draws_before(draws, ints([position]))[:, 0] < needed).any())

    return max(0, bisect.bisect_left(range(sum(draws) + 1), True, key=is_short) - 1)


class Indexer(Protocol):
    """Translates a source's indices to the mix's, in two stages so that the costlier one runs once for all sources."""

    def place_in(self, source: int, indices: Ints, turns: Ints) -> Ints: ...

    def index_at(self, places: Ints) -> Ints: ...


class Origin(NamedTuple):
    """Where the sources' first draws fall: at `position` in `epoch`, which is the stream's slot number `slot`."""

    epoch: int = 0
    position: int = 0
    slot: int = 0


class MixedOrder(Order):
    def __init__(self, plain: Order, indexer: Indexer, draws: Sequence[int], sources: Sequence[Passes], origin: Origin):
        super().__init__(plain.layout, *plain.choices)
        self.indexer, self.draws, self.sources, self.origin = indexer, list(draws), list(sources), origin
        self._offsets = ints([one.first_draw for one in sources]) - draws_before(draws, ints([origin.slot]))[:, 0]
        reads_whole_runs = self.shuffle is True or len(self.ranks.node) == self.ranks.world_size
        self.has_runs = reads_whole_runs and any(one.has_runs for one in sources)
        self._walks: dict[int, list[Walk]] = {}
        """The walks that the last epoch ended with, by their slot. They save the next epoch from seeking."""

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_walks": {}}

    def first_position(self, epoch: int) -> int:
        return self.origin.position if epoch == self.origin.epoch else 0

    def slot_at(self, epoch: int, step: int) -> int:
        origin = self.origin
        if epoch == origin.epoch:
            return origin.slot + self.position_at(epoch, step) - origin.position
        passed = (epoch - origin.epoch - 1) * self.position_at(epoch, self.steps) + self.position_at(epoch, step)
        return self.slot_at(origin.epoch, self.steps) + passed

    def draws_at(self, slots: Ints) -> Ints:
        """Return each source's next draw at each of these slots."""
        return self._offsets[:, None] + draws_before(self.draws, slots)

    @cached_property
    def _streams(self) -> tuple[Ints, Ints, Flags]:
        """For all sources' lanes: where each source's start, their order among the slots, and which are this node's."""
        counts = ints([one.leg.lanes for one in self.sources])
        source, lane = expand(counts)
        order = ((lane + 0.5) / counts[source]).argsort(kind="stable")
        rates = (ints(self.draws) / counts)[source][order] * self.global_batch / self.layout.samples
        ends, ranks = rates.cumsum(), order.argsort()
        is_ours = (ends > self._node_ends[0] + 1e-6) & (ends - rates < self._node_ends[1] - 1e-6)
        return starts_of(counts), ranks.astype(np.min_scalar_type(len(ranks))), is_ours[ranks]

    def node_lanes(self, source: int) -> Ints:
        """Return the lanes of a source that this node reads, apart from stray samples."""
        starts, _, is_ours = self._streams
        return np.flatnonzero(is_ours[starts[source] : starts[source + 1]])

    def _node_share(self, source: int) -> float:
        return len(self.node_lanes(source)) / self.sources[source].leg.lanes if self.shuffle is True else 1.0

    @property
    def window_bytes(self) -> int:
        return int(sum(one.window_bytes * self._node_share(number) for number, one in enumerate(self.sources)))

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        step = max(step, self.first_step(epoch))
        slot, end, most = self.slot_at(epoch, step), self.slot_at(epoch, self.steps), _BLOCK_SAMPLES
        if not (walks := self._walks.pop(slot, None)):
            firsts, most = self.draws_at(ints([slot]))[:, 0].tolist(), _FIRST_BLOCK_SAMPLES
            walks = [Walk(one, draw) for one, draw in zip(self.sources, firsts, strict=True)]
        while step < self.steps:
            width = min(self.global_batch, end - slot)
            rows = max(1, min(most, end - slot) // width)
            block = self._block_at(walks, epoch, step, slot + width * np.arange(rows + 1), whole_node)
            slot, step, most = slot + rows * width, step + rows, min(_BLOCK_SAMPLES, 4 * most)
            if step == self.steps:
                self._walks = {slot: walks}
            yield block

    def _block_at(self, walks: list[Walk], epoch: int, step: int, edges: Ints, whole_node: bool) -> Block:
        """Return the batches whose slots lie between these edges."""
        marks, rows, width = self.draws_at(edges), len(edges) - 1, int(edges[1] - edges[0])
        counts = np.diff(marks)
        totals = counts.sum(axis=1)
        table = np.concatenate([walk.take(n) for walk, n in zip(walks, totals.tolist(), strict=True) if n], axis=1)
        source, offset = expand(totals)
        streams = self._streams[0][source] + table[4]
        cell, rank = expand(counts.reshape(-1))
        # The sources take turns within a batch, and each keeps the order of its draws.
        spread = ((2 * rank + 1) * width // (2 * counts.reshape(-1)[cell])).astype(np.min_scalar_type(width))
        picks = (cell % rows).astype(np.min_scalar_type(rows)).argsort(kind="stable").reshape(rows, width)
        picks = np.take_along_axis(picks, spread[picks].argsort(axis=1, kind="stable"), axis=1)
        by_lane = self.shuffle is True and self.ranks.world_size > 1
        mine = self.ranks.share(picks, self._streams[1][streams[picks]] if by_lane else None, whole_node)
        chosen = mine.reshape(-1) if mine.size or whole_node else picks[0, :1]
        is_chosen = np.zeros(len(source), bool)
        is_chosen[chosen] = True
        kept = np.flatnonzero(is_chosen)
        source, table, draws = source[kept], table.take(kept, axis=1), marks[source[kept], 0] + offset[kept]
        turns = draws // ints([one.size for one in self.sources])[source]
        if self.has_runs and self.shuffle is True:  # a stray from another node's lane is fetched alone
            table[1:3] = np.where(self._streams[2][streams[kept]], table[1:3], table[0])
        table[3] = step + (table[3] - marks[source, 0]) * self.steps_a_draw[source] + 1
        table[4] = turns
        self._translate(table[: 3 if self.has_runs else 1], source, turns)
        table = table.take(is_chosen.cumsum()[chosen] - 1, axis=1).reshape(5, rows, -1)
        valid = np.full(table[0].shape, mine.size > 0)
        block = Block(epoch, step, table[0], valid, table[1:4] if self.has_runs else None, table[4])
        return block if whole_node else padded(block, -(-width // self.ranks.world_size))

    @cached_property
    def steps_a_draw(self) -> NDArray[np.float64]:
        return self.layout.samples / self.global_batch / ints(self.draws)

    def _translate(self, table: Ints, source: Ints, turns: Ints) -> None:
        """Turn rows of the sources' own indices, which are sorted by source, into the mix's."""
        edges = source.searchsorted(np.arange(len(self.sources) + 1)).tolist()
        for number, (first, end) in enumerate(itertools.pairwise(edges)):
            if first < end:
                own, copies = table[:, first:end].reshape(-1), np.tile(turns[first:end], len(table))
                table[:, first:end] = self.indexer.place_in(number, own, copies).reshape(len(table), -1)
        table[:] = self.indexer.index_at(table.T.reshape(-1)).reshape(-1, len(table)).T
