"""Epochs whose samples are drawn by weight.

An epoch has as many draws as the dataset has samples. They are systematic: the weights are laid end to end, and a comb
is put on them, which shifts in each epoch. So a sample comes its expected number of times, rounded up or down.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, expand, ints, starts_of
from tiercache._order.hashing import GOLDEN_GAMMA, hash_of
from tiercache._order.layout import Layout
from tiercache._order.legs import Leg, pool_after
from tiercache._order.order import Block, Order
from tiercache._order.rest import RestOrder

_TICK_BITS = 20
_LEAST_RUN_FILL = 0.25


class Comb:
    """Draws samples by `weights`. Each of the `buckets` gets the same number of draws in every epoch."""

    def __init__(self, weights: NDArray[np.float64], buckets: Ints | None, seed: int) -> None:
        count = len(weights)
        buckets = np.zeros(count, np.uint8) if buckets is None else buckets
        # Equal weights lie together, so that a class gets exactly its share.
        self._order, self._seed = np.lexsort((hash_of(seed, 7, np.arange(count)), weights, buckets)), seed
        sums, edges = np.append(0.0, (weights[self._order] / weights.max()).cumsum()), starts_of(np.bincount(buckets))
        firsts = ints(np.rint(sums[edges] / sums[-1] * count))
        self.bucket_draws, self._ticks = np.diff(firsts), np.zeros(count + 1, np.int64)
        for start, end, first, draws in zip(edges, edges[1:], firsts, self.bucket_draws, strict=False):
            shares = (sums[start : end + 1] - sums[start]) / (sums[end] - sums[start] or 1)
            self._ticks[start : end + 1] = ints(np.rint(shares * (draws << _TICK_BITS))) + (first << _TICK_BITS)

    def counts(self, epoch: int) -> Ints:
        """Return how often each sample comes in an epoch. The shifts are spread evenly, so that all get their turns."""
        shift = (int(hash_of(self._seed, 8)[0]) + epoch * int(GOLDEN_GAMMA)) % (1 << 64) >> (64 - _TICK_BITS)
        counts = np.empty(len(self._order), np.int64)
        counts[self._order] = np.diff((self._ticks + shift) >> _TICK_BITS)
        return counts


class _Draws:
    """One epoch's draws, as a dataset of their own. Each copy of a run is a run, so that copies come far apart."""

    def __init__(self, base: Layout, dealt: Ints, counts: Ints) -> None:
        which, repeats = expand(counts[base.index_at(dealt)])
        places, blocks, runs = dealt[which], ints([len(which)]), ints([len(which)])
        if not base.is_singles:
            pieces = (np.diff(base.run_at(places), prepend=-1) != 0).cumsum() * (int(repeats.max()) + 1) + repeats
            order = pieces.argsort(kind="stable")
            places, repeats = places[order], repeats[order]
            blocks = np.diff(np.flatnonzero(np.diff(pieces[order], prepend=-1, append=-1)))
            runs = np.ones_like(blocks)
        self.places, self.repeats = places, repeats
        self._layout = Layout(blocks, runs, base.size_bytes, base.dense, is_dealt=True)

    def layout(self, whole_objects: bool) -> Layout:
        return self._layout

    def shards(self) -> None:
        return None


class WeightedOrder(Order):
    """In `epoch`, it goes on after the `legs` that were read with another global batch."""

    def __init__(self, plain: Order, comb: Comb, epoch: int = 0, legs: Sequence[Leg] = ()) -> None:
        super().__init__(plain.layout, *plain.choices)
        self._comb, self._epoch, self._legs = comb, epoch, list(legs)

    def first_position(self, epoch: int) -> int:
        return sum(leg.taken for leg in self._legs) if epoch == self._epoch else 0

    @cached_property
    def _dealt_places(self) -> Ints:
        """The places, with their runs in an order that every epoch has, so that a node keeps nearly the same share."""
        layout = self.layout
        starts, ends = layout.bounds(hash_of(self.seed, 9, np.arange(layout.runs)).argsort(kind="stable"))
        run, offset = expand(ends - starts)
        return starts[run] + offset

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        if step >= self.steps:
            return
        draws = _Draws(self.layout, self._dealt_places, self._comb.counts(epoch))
        order = inner = Order(draws.layout(False), *self.choices)
        if self._legs and epoch == self._epoch:
            order = RestOrder(order, epoch, pool_after(draws, self._legs, False, self.shuffle, self.seed))
            inner = order.rest
        inner.window_runs = self.window_runs
        for block in order.blocks(epoch, step, whole_node):
            drawn, runs = block.indices, block.runs
            indices = self._indices(draws.places[drawn])
            if self.shuffle == "full":
                runs = self.runs_of(indices, block.step)
            elif runs is not None:
                ends = draws.places[runs[:2]]
                is_dense = runs[1] - runs[0] + 1 >= _LEAST_RUN_FILL * (ends[1] - ends[0] + 1)
                runs[:2] = np.where(is_dense, self._indices(ends), indices)
            yield Block(epoch, block.step, indices, block.valid, runs, draws.repeats[drawn])

    def _indices(self, places: Ints) -> Ints:
        return self.layout.index_at(places.reshape(-1)).reshape(places.shape)
