"""One source of a mix, as an endless stream of draws: one shuffled pass over it after another.

The draws are numbered from the first pass's start. They do not depend on the global batch, so that may change freely.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from tiercache._base.ranges import Ints, starts_of
from tiercache._order.hashing import hash_of, permute
from tiercache._order.lanes import MAX_LANES, Cursor, Lanes, window_runs_of
from tiercache._order.layout import Layout
from tiercache._order.legs import MAX_SOURCE_LANES, Arranged, Leg, Shuffle, pool_after

_LEAST_LANE_SAMPLES = 16
_FEW_SAMPLES = 1024
_SPARE_TAKES, _MOST_SPARE_SAMPLES = 16, 1 << 14


def first_leg(layout: Layout, number: int, whole_objects: bool, draws: int, all_draws: int, sources: int) -> Leg:
    """Return how a source shuffles its passes. Half of the window is shared by weight, and half evenly."""
    runs = window_runs_of(layout, 1) * (draws * sources + all_draws) // (2 * sources * all_draws)
    wanted = MAX_SOURCE_LANES if layout.is_singles else max(runs, MAX_LANES * draws // all_draws)
    lanes = 1 << max(1, min(wanted, MAX_SOURCE_LANES, layout.samples // _LEAST_LANE_SAMPLES)).bit_length() - 1
    has_window = not layout.is_singles and layout.runs > max(runs, lanes) and layout.samples > _FEW_SAMPLES
    window_runs = max(1, (2 * runs + lanes) // (2 * lanes)) * has_window
    return Leg(number=number, lanes=lanes, window_runs=window_runs, whole_objects=whole_objects)


class Passes:
    """A source's passes. `leg` is the one at which it starts, and `earlier` are those before it in the same pass."""

    def __init__(self, data: Arranged, earlier: Sequence[Leg], leg: Leg, shuffle: Shuffle, seed: int) -> None:
        self.layout, self.leg, self.shuffle = data.layout(leg.whole_objects), leg, shuffle
        self._earlier, self._seed, self._lanes = list(earlier), seed, dict[bool, Lanes]()
        self.size = self.layout.samples
        self._rest = pool_after(data, earlier, leg.whole_objects, shuffle, seed) if earlier else self.layout
        if not 0 <= leg.taken <= self._rest.samples or not leg.lanes:
            raise ValueError(f"a pass of {self._rest.samples} samples has no position {leg.taken}")
        self.first_draw = (leg.turn + 1) * self.size - self._rest.samples + leg.taken
        self.has_runs = self.layout.dense and not self.layout.is_singles

    def is_rest(self, turn: int) -> bool:
        """Say whether this pass began in another order."""
        return bool(self._earlier) and turn == self.leg.turn

    def pool(self, turn: int) -> Layout:
        return self._rest if self.is_rest(turn) else self.layout

    def lanes(self, turn: int) -> Lanes:
        if (is_rest := self.is_rest(turn)) not in self._lanes:
            self._lanes[is_rest] = self.leg.lanes_of(self.pool(turn), self._seed)
        return self._lanes[is_rest]

    def legs_at(self, draw: int) -> list[Leg]:
        """Return the legs of the pass that this draw is in, as they stand just before it."""
        turn, position = divmod(draw, self.size)
        leg = msgspec.structs.replace(self.leg, turn=turn, taken=position - self.size + self.pool(turn).samples)
        return [*self._earlier, leg] if self.is_rest(turn) else [leg]

    @cached_property
    def seed(self) -> int:
        return self.leg.seed(self._seed)

    @property
    def window_bytes(self) -> int:
        """The bytes of the runs that all nodes together read from at one time."""
        layout, runs = self.layout, self.leg.lanes * self.leg.window_runs if self.shuffle else 4
        if self.shuffle == "full" or not (runs and self.has_runs):
            return layout.size_bytes
        return min(layout.size_bytes, layout.size_bytes * runs // layout.runs)


class Walk:
    """Walks a source's draws from one of them on.

    It gives five rows: each sample's index, its run's first and last index, the last draw that needs that run, and
    its lane.
    """

    def __init__(self, passes: Passes, draw: int) -> None:
        self._passes, self.draw = passes, draw
        self._cursor: Cursor | None = None

    def take(self, count: int) -> Ints:
        passes, parts = self._passes, []
        while count:
            turn, position = divmod(self.draw, passes.size)
            pool = passes.pool(turn)
            lanes = passes.lanes(turn) if passes.shuffle is True else None
            has_window = lanes is not None and not lanes.layout.is_singles
            # Passes without a window are computed together, since a tiny source has thousands in a block.
            some = min(count, passes.size - position) if has_window or passes.is_rest(turn) else count
            if lanes and has_window:
                parts.append(self._in_windows(lanes, turn, position - passes.size + pool.samples, some))
            else:
                parts.append(self._direct(pool, lanes, some))
            self.draw, count = self.draw + some, count - some
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _direct(self, pool: Layout, lanes: Lanes | None, count: int) -> Ints:
        passes, draws = self._passes, self.draw + np.arange(count)
        turns, positions = np.divmod(draws, passes.size)
        positions -= passes.size - pool.samples
        places, chosen = positions, np.zeros_like(positions)
        if lanes:
            depths, visits = np.divmod(positions, passes.leg.lanes)
            chosen = passes.leg.lane_turns()[visits]
            places = lanes.runs(turns, chosen, depths)[0]
        elif passes.shuffle:
            places = permute(positions, pool.samples, hash_of(passes.seed, 4, turns))
        indices = first = last = pool.index_at(places)
        if passes.has_runs:
            first, last = passes.layout.run_ends(indices)
        until = (turns + 1) * passes.size - 1
        if passes.has_runs and not passes.shuffle:
            until = draws + passes.layout.place_of(last) - passes.layout.place_of(indices)
        return np.stack([indices, first, last, until, chosen])

    def _in_windows(self, lanes: Lanes, turn: int, position: int, count: int) -> Ints:
        passes, leg, pool = self._passes, self._passes.leg, lanes.layout
        before, after = leg.lane_positions(position), leg.lane_positions(position + count)
        cursor = self._cursor or Cursor(lanes, turn, np.arange(leg.lanes), before)
        self._cursor = cursor if position + count < pool.samples else None
        positions = np.arange(position, position + count)
        depths, visits = positions // leg.lanes, positions & (leg.lanes - 1)
        chosen = passes.leg.lane_turns()[visits]
        table = cursor.take(after - before, min(_MOST_SPARE_SAMPLES, _SPARE_TAKES * count) // leg.lanes)
        table = table.take((starts_of(after - before)[:-1] - before)[chosen] + depths, axis=1)
        indices = pool.index_at(table[:3].reshape(-1) if passes.has_runs else np.tile(table[0], 3)).reshape(3, -1)
        return np.vstack([indices, self.draw - position + table[3] * leg.lanes + visits, chosen])
