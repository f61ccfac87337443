"""The shuffle of `shuffle=True`, in which neighbouring samples are read close together in time.

The seed permutes the runs, and that sequence is cut by sample count into lanes. Each epoch permutes
a lane's runs again, and takes them a window at a time. Within a window every run's samples are
shuffled and spread evenly, so that neighbours in the order come from different runs.
"""

import numpy as np

from tiercache._base.ranges import Ints, expand, ints, starts_of
from tiercache._base.units import MIB
from tiercache._order.hashing import hash_of, permute, sort_within
from tiercache._order.layout import Layout

MAX_LANES = 64
_WINDOW_BYTES = 512 * MIB
_WINDOW_RUNS = 512
_STAGGERS = 8
_SCAN_RUNS = 1 << 16
_PASS_SAMPLES = 1 << 16
_KEY_BITS = 24


def lane_slots(global_batch: int) -> Ints:
    """Return the first slot of each lane in a global batch, and then the batch's size."""
    count = min(MAX_LANES, global_batch)
    return np.arange(count + 1) * global_batch // count


def window_runs_of(layout: Layout, lanes: int) -> int:
    """Return how many runs each of so many lanes shuffles together."""
    return max(1, min(_WINDOW_RUNS, _WINDOW_BYTES * layout.runs // max(1, layout.size_bytes)) // lanes)


class Lanes:
    """The assignment of runs to lanes, which is the same in every epoch. Two lanes may share a run at their border."""

    def __init__(self, layout: Layout, seed: int, lane_samples: Ints, window_runs: int) -> None:
        self.layout, self.seed, self.lane_samples = layout, seed, lane_samples
        self._key = hash_of(seed, 1)
        count = len(lane_samples)
        self.window_runs = window_runs
        # Lanes that all changed windows together would need every run at the same moment.
        staggers = min(self.window_runs, count, _STAGGERS)
        self.first_window_runs = self.window_runs - np.arange(count) % staggers * self.window_runs // staggers
        self._first, self._cut = self._find(starts_of(lane_samples))
        self.lane_runs = np.where(lane_samples > 0, np.diff(self._first) + (self._cut[1:] > 0), 0)

    def _bounds(self, positions: Ints) -> tuple[Ints, Ints]:
        layout = self.layout
        return layout.bounds(positions if layout.is_dealt else permute(positions, layout.runs, self._key))

    def _find(self, places: Ints) -> tuple[Ints, Ints]:
        """Return the position of the run that holds each sample of the permuted sequence, and the offset in it."""
        layout = self.layout
        if layout.is_singles:
            return places, np.zeros_like(places)
        positions, cuts, passed = np.full_like(places, layout.runs), np.zeros_like(places), 0
        for first in range(0, layout.runs, _SCAN_RUNS):
            starts, ends = self._bounds(np.arange(first, min(first + _SCAN_RUNS, layout.runs)))
            edges = passed + starts_of(ends - starts)
            here = (places >= passed) & (places < edges[-1])
            at = edges.searchsorted(places[here], "right") - 1
            positions[here], cuts[here], passed = first + at, places[here] - edges[at], int(edges[-1])
        return positions, cuts

    def runs(self, epoch: int | Ints, lanes: Ints, turns: Ints) -> tuple[Ints, Ints]:
        """Return the bounds of the run that each lane takes at each turn. A single lane applies to all turns."""
        if isinstance(epoch, int):
            keys = hash_of(self.seed, 2, epoch, np.arange(len(self.lane_samples)))[lanes]
        else:
            keys = hash_of(self.seed, 2, epoch, lanes)
        positions = self._first[lanes] + permute(turns, self.lane_runs[lanes], keys)
        starts, ends = self._bounds(positions)
        ends = np.where(positions == self._first[lanes + 1], starts + self._cut[lanes + 1], ends)
        return np.where(positions == self._first[lanes], starts + self._cut[lanes], starts), ends


class Cursor:
    """Walks some lanes through one epoch, from a position in each.

    It gives four rows: each sample's place, its run's first and last place, and the position in the
    lane of its window's last sample.
    """

    def __init__(self, source: Lanes, epoch: int, lanes: Ints, positions: Ints) -> None:
        self._source, self._epoch, self._lanes = source, epoch, lanes
        self._turns, self._made = positions * source.layout.is_singles, np.zeros_like(positions)
        self._ready = [np.empty((4, 0), np.int64)] * len(lanes)
        if not source.layout.is_singles and positions.any():
            self._seek(positions)
            self.take(positions - self._made)

    def take(self, counts: Ints, spare: int = 0) -> Ints:
        """Return the next `counts` samples of each lane, one lane after another.

        A lane that runs out shuffles `spare` more, since that costs little more than a few do.
        """
        source = self._source
        if source.layout.is_singles:
            which, offset = expand(counts)
            turns = self._turns[which] + offset
            self._turns += counts
            places = source.runs(self._epoch, self._lanes[which], turns)[0]
            return np.stack([places, places, places, turns])
        mean_samples = source.window_runs * source.layout.samples // source.layout.runs
        while (lacking := counts - ints([ready.shape[1] for ready in self._ready])).max() > 0:
            numbers = np.flatnonzero(lacking > 0)
            windows = (lacking[numbers] + spare) // mean_samples + 1
            affordable = max(1, int((windows * mean_samples).cumsum().searchsorted(_PASS_SAMPLES)))
            self._make(numbers[:affordable], windows[:affordable])
        taken = [ready[:, :count] for ready, count in zip(self._ready, counts.tolist(), strict=True)]
        self._ready = [ready[:, count:] for ready, count in zip(self._ready, counts.tolist(), strict=True)]
        return np.concatenate(taken, axis=1)

    def rest(self) -> tuple[Ints, Ints, Ints]:
        """Return what the lanes have left, run by run and lane by lane.

        That is the first place and the length of each unbroken stretch, and then the samples of each run.
        """
        source, ready = self._source, np.concatenate(self._ready, axis=1)
        owner, offset = expand(source.lane_runs[self._lanes] - self._turns)
        starts, ends = source.runs(self._epoch, self._lanes[owner], self._turns[owner] + offset)
        lanes = np.concatenate([expand(ints([part.shape[1] for part in self._ready]))[0], owner])
        firsts, runs = np.concatenate([ready[0], starts]), np.concatenate([ready[1], starts])
        order = np.lexsort((firsts, lanes))
        lengths = np.concatenate([np.ones_like(ready[0]), ends - starts])[order]
        edges = np.flatnonzero(np.diff(runs[order], prepend=-1, append=-1))
        return firsts[order], lengths, np.diff(starts_of(lengths)[edges])

    def _windows(self, numbers: Ints, windows: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the runs of these lanes' next windows: their bounds, their windows, and how many each lane has."""
        source, lanes, turns = self._source, self._lanes[numbers], self._turns[numbers]
        width = source.window_runs
        short = np.where(turns == 0, width - source.first_window_runs[lanes], 0)
        run_counts = np.minimum(windows * width - short, source.lane_runs[lanes] - turns)
        owner, offset = expand(run_counts)
        starts, ends = source.runs(self._epoch, lanes[owner], turns[owner] + offset)
        return starts, ends, starts_of(windows)[owner] + (offset + short[owner]) // width, run_counts

    def _seek(self, positions: Ints) -> None:
        """Pass over the windows that end by each lane's position."""
        numbers = np.flatnonzero(positions)
        while len(numbers):
            windows = np.full_like(numbers, max(1, _SCAN_RUNS // (len(numbers) * self._source.window_runs)))
            starts, ends, window, run_counts = self._windows(numbers, windows)
            edges, firsts, left = starts_of(ends - starts), starts_of(run_counts), (positions - self._made)[numbers]
            stops = np.minimum(edges.searchsorted(edges[firsts[:-1]] + left, "right") - 1, firsts[1:])
            is_found = stops < firsts[1:]
            stops[is_found] = window.searchsorted(window[stops[is_found]])
            self._turns[numbers] += stops - firsts[:-1]
            self._made[numbers] += edges[stops] - edges[firsts[:-1]]
            numbers = numbers[~is_found & (self._made < positions)[numbers] & (run_counts > 0)]

    def _make(self, numbers: Ints, windows: Ints) -> None:
        """Shuffle the next `windows` windows of each of these lanes, and append them to its ready samples."""
        starts, ends, run_window, run_counts = self._windows(numbers, windows)
        source, owner, sizes = self._source, expand(run_counts)[0], ends - starts

        run, rank = expand(sizes)
        places = starts[run] + rank
        noise = hash_of(source.seed, 3, self._epoch, places)
        places = places[sort_within(run, noise >> np.uint64(64 - _KEY_BITS), _KEY_BITS)]
        spread = (rank.view(np.uint64) << _KEY_BITS | noise & ((1 << _KEY_BITS) - 1)) // sizes[run].view(np.uint64)
        window = run_window[run]
        order = sort_within(window, spread.view(np.uint64), _KEY_BITS)
        run = run[order]

        edges = starts_of(sizes)[starts_of(run_counts)]
        window_ends = np.bincount(window).cumsum()[window] - 1 + (self._made[numbers] - edges[:-1])[owner[run]]
        made = np.stack([places[order], starts[run], ends[run] - 1, window_ends])
        for number, first, last in zip(numbers.tolist(), edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            self._ready[number] = np.concatenate([self._ready[number], made[:, first:last]], axis=1)
        self._turns[numbers] += run_counts
        self._made[numbers] += np.diff(edges)
