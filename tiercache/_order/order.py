"""Which samples make each step of each epoch, and which of them are one rank's.

A global batch depends only on the layout, the seed, the epoch, the kind of shuffle and its size.
The ranks only divide its slots. In an epoch's short last batch the filled slots are spread evenly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tiercache._base.ranges import Flags, Ints, ints, starts_of
from tiercache._base.units import MIB
from tiercache._order.hashing import hash_of, permute
from tiercache._order.lanes import Cursor, Lanes
from tiercache._order.layout import Layout
from tiercache._order.ranks import Ranks

VERSION = 1
_MAX_LANES = 64
_BLOCK_SAMPLES = 1 << 15

Shuffle = bool | Literal["full"]


@dataclass(slots=True)
class Block:
    """One rank's batches for consecutive steps of an epoch, a row for each.

    `runs` has three such tables: the first and last index of each sample's run, and the step by which
    the node has finished with it. It is None where whole runs are not worth fetching.
    """

    epoch: int
    step: int
    indices: Ints
    valid: Flags
    runs: Ints | None

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, first: int, count: int) -> "Block":
        rows = slice(first, first + count)
        runs = None if self.runs is None else self.runs[:, rows]
        return Block(self.epoch, self.step + first, self.indices[rows], self.valid[rows], runs)


class Order:
    def __init__(self, layout: Layout, batch_size: int, shuffle: Shuffle, seed: int, drop_last: bool, ranks: Ranks):
        self.layout, self.shuffle, self.seed, self.drop_last = layout, shuffle, seed, drop_last
        self.batch_size, self.ranks = batch_size, ranks
        self.global_batch = size = batch_size * ranks.world_size
        self._full_steps, self._left = divmod(layout.samples, size)
        self.steps = self._full_steps + (self._left > 0 and not drop_last)
        self._lane_count = min(_MAX_LANES, size) if shuffle is True else 1
        self.lane_slots = np.arange(self._lane_count + 1) * size // self._lane_count
        self._node_ends = ints([ranks.node.start, ranks.node.stop]) * batch_size
        first_lane, last_lane = self.lane_of(self._node_ends - ints([0, 1]))
        self._node_lanes = np.arange(first_lane, last_lane + 1)
        whole_world = len(ranks.node) == ranks.world_size
        self.has_runs = layout.dense and not layout.is_singles and (shuffle is True or whole_world)

    @property
    def samples(self) -> int:
        """How many samples a rank gets in an epoch, with padding."""
        last = 0 if self.drop_last else -(-self._left // self.ranks.world_size)
        return self._full_steps * self.batch_size + last

    @property
    def window_bytes(self) -> int:
        """The bytes of the runs that the node reads from at one time, which its cache should be able to hold."""
        layout = self.layout
        run_bytes = layout.size_bytes // max(1, layout.runs)
        if self.shuffle == "full" or not self.has_runs:
            return layout.size_bytes
        if self.shuffle:
            lanes = self._lane_count * len(self.ranks.node) // self.ranks.world_size
            return min(layout.size_bytes, max(1, lanes) * self.lanes.window_runs * run_bytes)
        return max(MIB, 4 * run_bytes)

    @cached_property
    def lanes(self) -> Lanes:
        filled = self._filled(self.lane_slots)
        return Lanes(self.layout, self.seed, self._full_steps * np.diff(self.lane_slots) + np.diff(filled))

    def lanes_of_node(self) -> dict[int, int]:
        """Map each lane that the node reads from to the number of slots that it has in a global batch."""
        numbers = self._node_lanes
        return dict(zip(numbers.tolist(), np.diff(self.lane_slots)[numbers].tolist(), strict=True))

    def _filled(self, slots: Ints) -> Ints:
        """Count the slots of the short last batch that are filled before each of these."""
        return slots * self._left // self.global_batch

    def lane_of(self, slots: Ints) -> Ints:
        return self.lane_slots.searchsorted(slots, "right") - 1

    def _dealt(self, slots: Ints, rank: int) -> Ints:
        """Return a rank's share of the node's slots, which is an equal part of each of the node's lanes."""
        lanes = self.lane_of(slots)
        depth = (slots - self.lane_slots[lanes] + 0.5) / np.diff(self.lane_slots)[lanes]
        number, count = self.ranks.node.index(rank), len(self.ranks.node)
        slots = slots[depth.argsort(kind="stable")]
        return np.sort(slots[number * len(slots) // count : (number + 1) * len(slots) // count])

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        """Yield this rank's batches from `step` to the end of the epoch, or those of all the node's ranks."""
        if step >= self.steps:
            return
        node_lanes = self._node_lanes
        widths = np.diff(self.lane_slots)[node_lanes]
        cursor = Cursor(self.lanes, epoch, node_lanes, step * widths) if self.shuffle is True else None

        def make(step: int, count: int, slots: Ints, edges: Ints) -> Block:
            """`slots` and the lanes' `edges` count only the slots that are filled in these steps."""
            rows = np.arange(count)[:, None]
            if cursor is None:
                return self._plain_block(epoch, step, (step + rows) * self.global_batch + slots)
            lanes, taken = edges.searchsorted(slots, "right") - 1, np.diff(edges)
            first = starts_of(count * taken[node_lanes])[lanes - node_lanes[0]] + slots - edges[lanes]
            table = cursor.take(count * taken[node_lanes])[:, first + rows * taken[lanes]]
            table[3] //= np.diff(self.lane_slots)[lanes]
            return self._block(epoch, step, table[0], table[1:] if self.has_runs else None)

        if step < self._full_steps:  # a batch_size far over the dataset's size must cost nothing
            slots = np.arange(*self._node_ends)
            mine = slots if whole_node else self._dealt(slots, self.ranks.rank)
            most = max(1, _BLOCK_SAMPLES // (int(widths.sum()) if cursor else len(mine)))
        while step < self._full_steps:
            count = min(most, self._full_steps - step)
            yield make(step, count, mine, self.lane_slots)
            step += count
        if step < self.steps:
            filled = ((np.arange(*self._filled(self._node_ends)) + 1) * self.global_batch - 1) // self._left
            mine = filled if whole_node else self._dealt(filled, self.ranks.rank)
            last = make(step, 1, self._filled(mine), self._filled(self.lane_slots))
            yield last if whole_node else self._padded(last)

    def _plain_block(self, epoch: int, step: int, positions: Ints) -> Block:
        layout, shape = self.layout, positions.shape
        indices = positions.reshape(-1)
        if self.shuffle:
            indices = permute(indices, layout.samples, hash_of(self.seed, 4, epoch))
        runs = None
        if self.has_runs:
            first, last = layout.run_ends(indices)
            until = np.full_like(last, self.steps) if self.shuffle else np.maximum(last, indices) // self.global_batch
            runs = np.stack([first, last, until]).reshape(3, *shape)
        return Block(epoch, step, indices.reshape(shape), np.ones(shape, bool), runs)

    def _block(self, epoch: int, step: int, places: Ints, runs: Ints | None) -> Block:
        def indices(table: Ints) -> Ints:
            return self.layout.index_at(table.reshape(-1)).reshape(table.shape)

        if runs is not None:
            runs[:2] = indices(runs[:2])
        return Block(epoch, step, indices(places), np.ones(places.shape, bool), runs)

    def _padded(self, block: Block) -> Block:
        """Pad this rank's last batch to the length of the longest rank's, by repeating a sample."""
        have, size = block.indices.shape[1], -(-self._left // self.ranks.world_size)
        if not have:
            if self._full_steps:  # one of its own, which its node has cached
                filler = next(self.blocks(block.epoch)).indices[:1, :1]
            else:
                filler = ints([[self.ranks.rank % self.layout.samples]])
            return Block(block.epoch, block.step, filler, np.zeros((1, 1), bool), None)
        columns = np.minimum(np.arange(size), have - 1)
        runs = None if block.runs is None else block.runs[:, :, columns]
        return Block(block.epoch, block.step, block.indices[:, columns], np.arange(size)[None] < have, runs)
