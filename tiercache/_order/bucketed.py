"""Epochs in which every global batch comes from one bucket.

The samples come in a base order that ignores batch sizes and ranks. Each joins its bucket's open batch, and the batches
follow one another as they fill. So samples are still read soon after their runs are fetched, and what a bucket has
given so far is a single number.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tiercache._base.ranges import Ints, expand, ints, starts_of
from tiercache._order.lanes import MAX_LANES
from tiercache._order.order import Block, Order, padded

_BLOCK_SAMPLES = 1 << 15
_KEPT_EPOCHS = 2
_WAITING_WINDOWS = 0.5
"""How long a run is kept for samples that wait for their batches to fill."""


class _Epoch(NamedTuple):
    """An epoch's samples by bucket, and then its batches in order.

    Samples have their index, position in the base order, repeat, and the base step that ends their run, or -1.
    Batches have their bucket, first sample, size, and the position at which they are full.
    """

    samples: Ints
    batches: Ints
    positions: Ints


class BucketedOrder(Order):
    """`base` is an order for one rank with batches of `MAX_LANES`, in which bucket `n` has `counts[n]` samples.

    `sizes` are a rank's batch sizes. In `epoch`, each bucket goes on after the samples that were `taken` from it.
    """

    def __init__(
        self, plain: Order, base: Order, buckets: Ints, counts: Ints, sizes: Ints, epoch: int, taken: Sequence[int]
    ) -> None:
        super().__init__(plain.layout, *plain.choices)
        self._base, self._buckets, self._counts, self._sizes = base, buckets, counts, sizes * self.ranks.world_size
        self._epoch, self._taken = epoch, ints(taken if len(taken) else 0 * counts)
        if self._taken.shape != counts.shape or (self._taken > counts).any():
            raise ValueError("its buckets are not this loader's")
        self.steps, self._epochs = int(self._batch_counts(counts).sum()), dict[int, _Epoch]()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_epochs": {}}

    def _batch_counts(self, samples: Ints) -> Ints:
        return samples // self._sizes if self.drop_last else -(-samples // self._sizes)

    def _taken_before(self, epoch: int) -> Ints:
        return self._taken * (epoch == self._epoch)

    @property
    def samples(self) -> int:
        world, left = self.ranks.world_size, self._counts % self._sizes
        return int(((self._counts - left) // world + -(-left // world) * (not self.drop_last)).sum())

    @property
    def batch_sizes(self) -> list[int]:
        return sorted(set((self._sizes // self.ranks.world_size).tolist()))

    def is_even(self, epoch: int) -> bool:
        return self.drop_last and len(self.batch_sizes) == 1

    @property
    def window_bytes(self) -> int:
        return min(self.layout.size_bytes, int(super().window_bytes * (1 + _WAITING_WINDOWS)))

    def first_position(self, epoch: int) -> int:
        return int(self._taken_before(epoch).sum())

    def first_step(self, epoch: int) -> int:
        return self.steps - int(self._batch_counts(self._counts - self._taken_before(epoch)).sum())

    def position_at(self, epoch: int, step: int) -> int:
        """Return how many samples have been given before this step. Those that are dropped count at the end."""
        if (done := step - self.first_step(epoch)) and step == self.steps:
            return self.layout.samples
        return self.first_position(epoch) + (int(self._made(epoch).positions[done]) if done else 0)

    def step_at(self, epoch: int, position: int) -> int:
        if position == self.layout.samples:
            return self.steps
        done = position - self.first_position(epoch)
        return self.first_step(epoch) + (int(self._made(epoch).positions.searchsorted(done)) if done else 0)

    def taken_at(self, epoch: int, step: int) -> list[int]:
        """Return how many samples each bucket has given before this step."""
        taken = self._taken_before(epoch)
        if done := step - self.first_step(epoch):
            buckets, _, sizes, _ = self._made(epoch).batches[:, :done]
            taken += ints(np.bincount(buckets, sizes, len(taken)))
        return list(taken.tolist())

    def _made(self, epoch: int) -> _Epoch:
        if made := (epochs := self._epochs).get(epoch):
            return made
        table, end = np.zeros((4, self.layout.samples), np.int64), 0
        for block in self._base.blocks(epoch):
            part, end = table[:, end : end + block.indices.size], end + block.indices.size
            part[0], part[2] = block.indices.reshape(-1), 0 if block.repeats is None else block.repeats.reshape(-1)
            part[3] = -1 if (runs := block.runs) is None else np.where(runs[0] == runs[1], -1, runs[2]).reshape(-1)
        table[1] = order = self._buckets[table[0]].argsort(kind="stable")
        for row in (0, 2, 3):
            table[row] = table[row, order]
        taken, starts = self._taken_before(epoch), starts_of(self._counts)
        bucket, number = expand(self._batch_counts(self._counts - taken))
        firsts = (starts[:-1] + taken)[bucket] + number * self._sizes[bucket]
        sizes = np.minimum(self._sizes[bucket], starts[bucket + 1] - firsts)
        batches = np.stack([bucket, firsts, sizes, table[1, firsts + sizes - 1]])
        batches = batches[:, batches[3].argsort()]
        made = _Epoch(table, batches, starts_of(batches[2]))
        self._epochs = dict([*epochs.items(), (epoch, made)][-_KEPT_EPOCHS:])
        return made

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        first = self.first_step(epoch)
        step = max(step, first)
        while step < self.steps:
            made = self._made(epoch)
            width = int(made.batches[2, step - first])
            _, firsts, sizes, _ = made.batches[:, step - first : step - first + max(1, _BLOCK_SAMPLES // width)]
            rows = int(np.argmax(np.append(sizes, 0) != width))
            yield self._block_at(made, epoch, step, firsts[:rows, None] + np.arange(width), whole_node)
            step += rows

    def _block_at(self, made: _Epoch, epoch: int, step: int, picks: Ints, whole_node: bool) -> Block:
        ranks, by_lane = self.ranks, self.shuffle is True
        mine = ranks.share(picks, made.samples[1, picks] % MAX_LANES if by_lane else None, whole_node)
        indices, positions, repeats, base_steps = made.samples[:, mine if mine.size or whole_node else picks[:, :1]]
        runs = None
        if self.has_runs:
            waiting = _WAITING_WINDOWS * self._base.window_bytes * self.layout.samples / max(1, self.layout.size_bytes)
            until = self.first_step(epoch) + made.batches[3].searchsorted((base_steps + 1) * MAX_LANES + int(waiting))
            lanes = positions % MAX_LANES * ranks.world_size
            is_ours = (lanes + ranks.world_size > ranks.node.start * MAX_LANES) & (lanes < ranks.node.stop * MAX_LANES)
            is_in_time = (base_steps >= 0) & (until >= step + np.arange(len(picks))[:, None])
            ends = np.stack(self.layout.run_ends(indices.reshape(-1))).reshape(2, *indices.shape)
            runs = np.stack([*np.where(is_ours & is_in_time, ends, indices), until])
        block = Block(epoch, step, indices, np.full(indices.shape, mine.size > 0), runs, repeats)
        return block if whole_node else padded(block, -(-picks.shape[1] // ranks.world_size))
