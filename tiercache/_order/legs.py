"""What is left of a pass over a dataset, after the order of that pass has been changed.

A pass is read in legs. Each leg shuffles a pool of samples and takes some, and the rest is the next leg's pool,
with any shards that were added. A state saves only the legs' numbers, and `pool_after` works the pool out again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal, Protocol

import msgspec
import numpy as np

from tiercache._base.ranges import Flags, Ints, ints, scaled, starts_of
from tiercache._order.hashing import hash_of, permute
from tiercache._order.lanes import Cursor, Lanes, lane_slots
from tiercache._order.layout import Layout, same
from tiercache._order.shards import Shards

MAX_SOURCE_LANES = 128

Shuffle = bool | Literal["full"]


class Arranged(Protocol):
    """What an order needs of a dataset."""

    def layout(self, whole_objects: bool) -> Layout: ...

    def shards(self) -> Shards | None: ...


class Leg(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stretch of the pass numbered `turn`, in which `taken` samples were read in one order.

    A dataset that is read alone has the global `batch`. A mix's source has `lanes`, and a `number` for its seed. With
    no `window_runs`, each lane is shuffled whole. `thinned` is how many samples the pass has, where a mix in its own
    order cuts it short. `shards` is their summary, if some were added after this leg.
    """

    turn: int = 0
    taken: int = 0
    batch: int = 0
    number: int = 0
    lanes: int = 0
    window_runs: int = 0
    thinned: int = 0
    whole_objects: bool = False
    shards: str = ""

    def __post_init__(self) -> None:
        numbers = self.turn, self.taken, self.batch, self.number, self.lanes, self.window_runs, self.thinned
        if min(numbers) < 0 or max(numbers) >> 62 or self.lanes.bit_count() > 1 or self.lanes > MAX_SOURCE_LANES:
            raise ValueError(f"there is no such leg as {self}")

    def seed(self, seed: int) -> int:
        """Return this dataset's own seed, given the loader's."""
        return int(hash_of(seed, 6, self.number)[0]) if self.number else seed

    def lane_turns(self) -> Ints:
        """Return the order in which a source's draws visit its lanes. Any few in a row lie far apart."""
        return _lane_turns(self.lanes, self.number)

    def lane_positions(self, taken: int) -> Ints:
        """Return how many of the first `taken` samples come from each lane."""
        rounds, left = divmod(taken, self.batch or self.lanes)
        if self.batch:
            slots = lane_slots(self.batch)
            return ints(rounds * np.diff(slots) + np.diff(slots * left // self.batch))
        return rounds + ints(self.lane_turns().argsort() < left)

    def lanes_of(self, pool: Layout, seed: int) -> Lanes:
        if not (self.batch or self.lanes):
            raise ValueError("a shuffled leg has no lanes")
        if not self.window_runs:  # neighbours still share a lane, and so a node
            singles = Layout.of_singles(pool.samples, pool.size_bytes)
            pool = replace(singles, index_at=pool.index_at, is_dealt=pool.is_dealt or not pool.is_singles)
        return Lanes(pool, self.seed(seed), self.lane_positions(pool.samples), max(1, self.window_runs))


@lru_cache(4096)
def _lane_turns(lanes: int, number: int) -> Ints:
    turns = np.zeros(1, np.int64)
    while len(turns) < lanes:
        turns = np.concatenate([2 * turns, 2 * turns + 1])
    return turns ^ int(hash_of(number)[0]) % lanes


def _through(outer: Callable[[Ints], Ints], inner: Callable[[Ints], Ints], places: Ints) -> Ints:
    return outer(inner(places))


def _in_ranges(firsts: Ints, starts: Ints, places: Ints) -> Ints:
    which = starts.searchsorted(places, "right") - 1
    return firsts[which] + places - starts[which]


def _either(first: Layout, second: Layout, places: Ints) -> Ints:
    indices, is_first = np.empty_like(places), places < first.samples
    indices[is_first] = first.index_at(places[is_first])
    indices[~is_first] = second.index_at(places[~is_first] - first.samples)
    return indices


def _narrowed(pool: Layout, counts: Ints, runs: Ints, place_at: Callable[[Ints], Ints]) -> Layout:
    """Return a layout of some of the pool's samples. `place_at` gives each one's place in the pool."""
    size_bytes = pool.size_bytes * int(counts.sum()) // pool.samples
    return Layout(counts, runs, size_bytes, pool.dense, partial(_through, pool.index_at, place_at))


def _of_shards(layout: Layout, shards: Shards, flags: Flags) -> Layout:
    """Return the layout that a dataset of only the flagged shards has."""
    firsts, ends = shards.samples_before(np.flatnonzero(np.diff(flags, prepend=False, append=False))).reshape(-1, 2).T
    counts = runs = ints([(ends - firsts).sum()])
    if not layout.is_singles:
        block_starts = layout.sample_starts[:-1]
        is_kept = firsts.searchsorted(block_starts, "right") > ends.searchsorted(block_starts, "right")
        counts, runs = layout.block_samples[is_kept], layout.block_runs[is_kept]
    return _narrowed(layout, counts, runs, partial(_in_ranges, firsts, starts_of(ends - firsts)))


def _in_lanes(lanes: Lanes, turn: int, positions: Ints, starts: Ints, places: Ints) -> Ints:
    which = starts.searchsorted(places, "right") - 1
    return lanes.runs(turn, which, positions[which] + places - starts[which])[0]


def _permuted(taken: int, size: int, key: int, places: Ints) -> Ints:
    return permute(places + taken, size, np.array([key], np.uint64))


def _not_drawn(taken: int, thinned: int, size: int, places: Ints) -> Ints:
    """Return the places that the first `taken` of a thinned pass have left, which takes `draw * size // thinned`."""
    return places + np.minimum(taken, scaled(places + 1, thinned, size - thinned, size - thinned - 1))


def _rest(pool: Layout, leg: Leg, shuffle: Shuffle, seed: int) -> Layout:
    """Return the samples that a leg left in its pool. With lanes, they stay in the lanes' order."""
    if not 0 <= leg.taken <= pool.samples or not 0 <= leg.thinned < pool.samples:
        raise ValueError(f"a pass of {pool.samples} samples has no position {leg.taken}")
    left = ints([pool.samples - leg.taken])
    if shuffle == "full":
        key = int(hash_of(leg.seed(seed), 4, leg.turn)[0])
        return _narrowed(pool, left, left, partial(_permuted, leg.taken, pool.samples, key))
    if not shuffle:
        thinned = partial(_not_drawn, leg.taken, leg.thinned, pool.samples)
        return _narrowed(pool, left, left, thinned if leg.thinned else partial(np.add, leg.taken))
    lanes, positions = leg.lanes_of(pool, seed), leg.lane_positions(leg.taken)
    if lanes.layout.is_singles:
        starts = starts_of(lanes.lane_samples - positions)
        rest = _narrowed(pool, left, left, partial(_in_lanes, lanes, leg.turn, positions, starts))
    else:
        firsts, lengths, counts = Cursor(lanes, leg.turn, np.arange(len(positions)), positions).rest()
        rest = _narrowed(pool, counts, np.ones_like(counts), partial(_in_ranges, firsts, starts_of(lengths)))
    return replace(rest, is_dealt=True)


def pool_after(data: Arranged, legs: Sequence[Leg], whole_objects: bool, shuffle: Shuffle, seed: int) -> Layout:
    """Return the samples that these legs have left of a pass, as a layout whose `index_at` gives the dataset's indices.

    `whole_objects` is for the shards added after the last leg. It raises `ValueError` if the legs are damaged.
    """
    shards = data.shards() if any(leg.shards for leg in legs) else None
    present: list[Flags | None] = [None]
    for leg in reversed(legs):
        flags, is_whole = shards.find(leg.shards, present[0]) if shards and leg.shards else (present[0], not leg.shards)
        if not is_whole:
            raise ValueError("the dataset lacks shards that were read")
        present.insert(0, flags)
    wholes = [*(leg.whole_objects for leg in legs), whole_objects]
    pool = data.layout(wholes[0])
    if legs and legs[0].batch and shuffle is not True:  # alone, a dataset follows its indices, and not its storage
        pool = replace(pool, index_at=same)
    if shards and present[0] is not None:
        pool = _of_shards(pool, shards, present[0])
    for leg, before, after, whole in zip(legs, present, present[1:], wholes[1:], strict=False):
        pool = _rest(pool, leg, shuffle, seed)
        if shards and before is not None and leg.shards:
            added = _of_shards(data.layout(whole), shards, ~before if after is None else after & ~before)
            pool = replace(Layout.join([pool, added]), index_at=partial(_either, pool, added))
    return pool
