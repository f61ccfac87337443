"""Which samples make each step of each epoch, and which of them are one rank's.

A global batch depends only on the layout, the seed, the epoch, the kind of shuffle and its size.
The ranks only divide its slots. In an epoch's short last batch the filled slots are spread evenly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tiercache._base.ranges import Flags, Ints, ints, starts_of
from tiercache._base.units import MIB
from tiercache._order.hashing import hash_of, permute
from tiercache._order.lanes import Cursor, Lanes, lane_slots, window_runs_of
from tiercache._order.layout import Layout, same
from tiercache._order.legs import Shuffle as Shuffle
from tiercache._order.ranks import Ranks

VERSION = 2
"""A dataset that is read alone, in an unchanged run, still has the order of version 1."""
_BLOCK_SAMPLES = 1 << 15


@dataclass(slots=True)
class Block:
    """One rank's batches for consecutive steps of an epoch, a row for each.

    `runs` has three such tables: the first and last sample of each sample's run, and the step by which
    the node has finished with it. It is None where whole runs are not worth fetching. Where an epoch may have an
    index more than once, `repeats` tells its copies apart, so that each is augmented in its own way.
    """

    epoch: int
    step: int
    indices: Ints
    valid: Flags
    runs: Ints | None
    repeats: Ints | None = None
    places: Ints | None = None
    """The samples' places in a mix's layout, which take long to work out from their indices."""
    index_at: Callable[[Ints], Ints] = same
    """Translates the samples in `runs` to indices. A mix gives their places, since a cached one never needs more."""

    def run_ends(self) -> Ints | None:
        """Return two rows, with the first and the last index of each sample's run."""
        return None if self.runs is None else self.index_at(self.runs[:2].reshape(-1)).reshape(2, -1)

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, first: int, count: int) -> "Block":
        return self.at(slice(first, first + count), slice(None), self.step + first)

    def at(self, rows: slice, columns: slice | Ints, step: int) -> "Block":
        runs = None if self.runs is None else self.runs[:, rows, columns]
        repeats, places = (None if table is None else table[rows, columns] for table in (self.repeats, self.places))
        indices, valid = self.indices[rows, columns], self.valid[rows, columns]
        return Block(self.epoch, step, indices, valid, runs, repeats, places, self.index_at)


def joined(blocks: Sequence[Block]) -> Block:
    """Join consecutive blocks of one epoch and one width, without their runs."""

    def table(name: str) -> Any:
        return None if getattr(blocks[0], name) is None else np.concatenate([getattr(one, name) for one in blocks])

    indices, valid, repeats, places = map(table, ("indices", "valid", "repeats", "places"))
    return Block(blocks[0].epoch, blocks[0].step, indices, valid, None, repeats, places)


def padded(block: Block, size: int) -> Block:
    """Pad a rank's short batch to the length of the longest rank's, by repeating a sample."""
    if (have := block.indices.shape[1]) < size:
        block = block.at(slice(None), np.minimum(np.arange(size), have - 1), block.step)
        block.valid[:, have:] = False
    return block


class Order:
    def __init__(self, layout: Layout, batch_size: int, shuffle: Shuffle, seed: int, drop_last: bool, ranks: Ranks):
        self.layout, self.shuffle, self.seed, self.drop_last = layout, shuffle, seed, drop_last
        self.batch_size, self.ranks = batch_size, ranks
        self.global_batch = size = batch_size * ranks.world_size
        self._full_steps, self._left = divmod(layout.samples, size)
        self.steps = self._full_steps + (self._left > 0 and not drop_last)
        self.lane_slots = lane_slots(size) if shuffle is True else ints([0, size])
        self._lane_count = len(self.lane_slots) - 1
        self._node_ends = ints([ranks.node.start, ranks.node.stop]) * batch_size
        first_lane, last_lane = self.lane_of(self._node_ends - ints([0, 1]))
        self._node_lanes = np.arange(first_lane, last_lane + 1)
        whole_world = len(ranks.node) == ranks.world_size
        self.has_runs = layout.dense and not layout.is_singles and (shuffle is True or whole_world)

    @property
    def choices(self) -> tuple[int, Shuffle, int, bool, Ranks]:
        """What it was made with, after the layout."""
        return self.batch_size, self.shuffle, self.seed, self.drop_last, self.ranks

    @property
    def samples(self) -> int:
        """How many samples a rank gets in an epoch, with padding."""
        last = 0 if self.drop_last else -(-self._left // self.ranks.world_size)
        return self._full_steps * self.batch_size + last

    @property
    def batch_sizes(self) -> list[int]:
        """The sizes of a rank's whole batches, from the smallest."""
        return [self.batch_size]

    def is_even(self, epoch: int) -> bool:
        """Say whether all of a rank's batches have `batch_size` samples, in this epoch and all later ones."""
        lefts = (self._left, (self.layout.samples - self.first_position(epoch)) % self.global_batch)
        return self.drop_last or all(-(-left // self.ranks.world_size) % self.batch_size == 0 for left in lefts)

    def first_position(self, epoch: int) -> int:
        """Return how many of an epoch's samples were read before this order took over."""
        return 0

    def first_step(self, epoch: int) -> int:
        """Return the step at which this order begins an epoch. One that it took over still ends at `steps`."""
        full_steps, left = divmod(self.layout.samples - self.first_position(epoch), self.global_batch)
        return self.steps - full_steps - (left > 0 and not self.drop_last)

    def position_at(self, epoch: int, step: int) -> int:
        """Return how many of the epoch's samples all ranks together have had before this step."""
        position = self.first_position(epoch) + (step - self.first_step(epoch)) * self.global_batch
        return min(position, self.layout.samples)

    def step_at(self, epoch: int, position: int) -> int:
        """Return the first step that comes at or after a position."""
        return self.first_step(epoch) - (self.first_position(epoch) - position) // self.global_batch

    @cached_property
    def window_runs(self) -> int:
        return window_runs_of(self.layout, self._lane_count)

    @property
    def window_bytes(self) -> int:
        """The bytes of the runs that the node reads from at one time, which its cache should be able to hold."""
        layout = self.layout
        run_bytes = layout.size_bytes // max(1, layout.runs)
        if self.shuffle == "full" or not self.has_runs:
            return layout.size_bytes
        if self.shuffle:
            lanes = self._lane_count * len(self.ranks.node) // self.ranks.world_size
            return min(layout.size_bytes, max(1, lanes) * self.window_runs * run_bytes)
        return max(MIB, 4 * run_bytes)

    @cached_property
    def lanes(self) -> Lanes:
        filled = self._filled(self.lane_slots)
        lane_samples = self._full_steps * np.diff(self.lane_slots) + np.diff(filled)
        return Lanes(self.layout, self.seed, lane_samples, self.window_runs)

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
        indices = positions
        if self.shuffle:
            indices = permute(positions.reshape(-1), self.layout.samples, hash_of(self.seed, 4, epoch))
        indices = indices.reshape(positions.shape)
        return Block(epoch, step, indices, np.ones(indices.shape, bool), self.runs_of(indices, step))

    def runs_of(self, indices: Ints, step: int) -> Ints | None:
        """Return `Block.runs` for batches from `step` on, whose samples were chosen with no regard to their runs."""
        if not self.has_runs:
            return None
        first, last = (ends.reshape(indices.shape) for ends in self.layout.run_ends(indices.reshape(-1)))
        until = np.full_like(last, self.steps)
        if not self.shuffle:
            ahead = np.maximum(last, indices) // self.global_batch - indices // self.global_batch
            until = step + np.arange(len(indices))[:, None] + ahead
        return np.stack([first, last, until])

    def _block(self, epoch: int, step: int, places: Ints, runs: Ints | None) -> Block:
        def indices(table: Ints) -> Ints:
            return self.layout.index_at(table.reshape(-1)).reshape(table.shape)

        if runs is not None:
            runs[:2] = indices(runs[:2])
        return Block(epoch, step, indices(places), np.ones(places.shape, bool), runs)

    def _padded(self, block: Block) -> Block:
        if not block.indices.size:
            if self._full_steps:  # one of its own, which its node has cached
                filler = next(self.blocks(block.epoch)).indices[:1, :1]
            else:
                filler = ints([[self.ranks.rank % self.layout.samples]])
            return Block(block.epoch, block.step, filler, np.zeros((1, 1), bool), None)
        return padded(block, -(-self._left // self.ranks.world_size))
