"""A mix's order, since version 2: each slot's source is chosen by weight, and each source has its own passes.

The slots of all epochs form one stream. How many of its first slots go to each source is plain arithmetic, so a step
takes a known stretch of every source's draws. With `shuffle=True` the step's samples are then sorted by their lanes and
divided among the nodes, so each node reads nearly the same lanes in every step.
"""

import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints, expand, ints, scaled, starts_of
from tiercache._order.hashing import sort_within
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


def _interleaved(counts: Ints, width: int) -> Ints:
    """Return the rows of batches, given each source's `counts` in each. The draws are numbered source by source.

    The sources take turns within a batch, and each keeps the order of its draws.
    """
    rows, (cell, rank) = counts.shape[1], expand(counts.reshape(-1))
    spread = ((2 * rank + 1) * width / (2 * counts.reshape(-1))[cell]).astype(np.int64)
    keys = np.tile(np.arange(rows) * width, len(counts))[cell] + spread
    return sort_within(np.zeros_like(keys), keys.view(np.uint64), (rows * width).bit_length()).reshape(rows, width)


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
        counts, width = np.diff(self.draws_at(edges)), int(edges[1] - edges[0])
        totals = counts.sum(axis=1).tolist()
        table = np.concatenate([self._take(n, walks[n], count, step) for n, count in enumerate(totals) if count], 1)
        picks = _interleaved(counts, width)
        by_lane = self.shuffle is True and self.ranks.world_size > 1
        mine = self.ranks.share(picks, table[5, picks].astype(self._streams[1].dtype) if by_lane else None, whole_node)
        table = table[:5].take(mine if mine.size or whole_node else picks[:, :1], axis=1)
        places, index_at = table[0], self.indexer.index_at
        indices = index_at(places.reshape(-1)).reshape(places.shape)
        valid, runs = np.full(places.shape, mine.size > 0), table[1:4] if self.has_runs else None
        block = Block(epoch, step, indices, valid, runs, table[4], places, index_at)
        return block if whole_node else padded(block, -(-width // self.ranks.world_size))

    def _take(self, source: int, walk: Walk, count: int, step: int) -> Ints:
        """Return a source's next draws, from `step` on, as six rows.

        Those are the mix's places of each sample and of its run's ends, the step that ends the run, the pass, and where
        its lane comes among those of all sources.
        """
        first_draw, (starts, ranks, is_ours) = walk.draw, self._streams
        drawn, table = walk.take(count), np.empty((6, count), np.int64)
        lanes = starts[source] + drawn[4]
        table[3] = step + 1 + (drawn[3] - first_draw) * self.steps_a_draw[source]
        table[4], table[5] = np.arange(first_draw, first_draw + count) // self.sources[source].size, ranks[lanes]
        if self.shuffle is True and not is_ours.all():  # a stray from another node's lane is fetched alone
            drawn[1:3] = np.where(is_ours[lanes], drawn[1:3], drawn[0])
        table[:3] = self.indexer.place_in(source, drawn[:3].reshape(-1), np.tile(table[4], 3)).reshape(3, -1)
        return table

    @cached_property
    def steps_a_draw(self) -> NDArray[np.float64]:
        return self.layout.samples / self.global_batch / ints(self.draws)
