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

_WINDOW_BYTES = 512 * MIB
_WINDOW_RUNS = 512
_STAGGERS = 8
_SCAN_RUNS = 1 << 16
_PASS_SAMPLES = 1 << 16
_KEY_BITS = 24


class Lanes:
    """The assignment of runs to lanes, which is the same in every epoch. Two lanes may share a run at their border."""

    def __init__(self, layout: Layout, seed: int, lane_samples: Ints) -> None:
        self.layout, self.seed, self.lane_samples = layout, seed, lane_samples
        self._key = hash_of(seed, 1)
        count = len(lane_samples)
        self.window_runs = max(1, min(_WINDOW_RUNS, _WINDOW_BYTES * layout.runs // max(1, layout.size_bytes)) // count)
        # Lanes that all changed windows together would need every run at the same moment.
        staggers = min(self.window_runs, count, _STAGGERS)
        self.first_window_runs = self.window_runs - np.arange(count) % staggers * self.window_runs // staggers
        self._first, self._cut = self._find(starts_of(lane_samples))
        self.lane_runs = np.where(lane_samples > 0, np.diff(self._first) + (self._cut[1:] > 0), 0)

    def _find(self, places: Ints) -> tuple[Ints, Ints]:
        """Return the position of the run that holds each sample of the permuted sequence, and the offset in it."""
        layout = self.layout
        if layout.is_singles:
            return places, np.zeros_like(places)
        positions, cuts, passed = np.full_like(places, layout.runs), np.zeros_like(places), 0
        for first in range(0, layout.runs, _SCAN_RUNS):
            runs = permute(np.arange(first, min(first + _SCAN_RUNS, layout.runs)), layout.runs, self._key)
            starts, ends = layout.bounds(runs)
            edges = passed + starts_of(ends - starts)
            here = (places >= passed) & (places < edges[-1])
            at = edges.searchsorted(places[here], "right") - 1
            positions[here], cuts[here], passed = first + at, places[here] - edges[at], int(edges[-1])
        return positions, cuts

    def runs(self, epoch: int, lanes: Ints, turns: Ints) -> tuple[Ints, Ints]:
        """Return the bounds of the run that each lane takes at each turn. A single lane applies to all turns."""
        keys = hash_of(self.seed, 2, epoch, np.arange(len(self.lane_samples)))[lanes]
        positions = self._first[lanes] + permute(turns, self.lane_runs[lanes], keys)
        starts, ends = self.layout.bounds(permute(positions, self.layout.runs, self._key))
        ends = np.where(positions == self._first[lanes + 1], starts + self._cut[lanes + 1], ends)
        return np.where(positions == self._first[lanes], starts + self._cut[lanes], starts), ends


class Cursor:
    """Walks some lanes through one epoch, from a position in each.

    It gives four rows: each sample's place, its run's first and last place, and the position in the
    lane of its window's last sample.
    """

    def __init__(self, source: Lanes, epoch: int, lanes: Ints, positions: Ints) -> None:
        self._source, self._epoch, self._lanes = source, epoch, lanes
        self._turns, self._made = positions.copy(), positions.copy()
        self._ready = [np.empty((4, 0), np.int64)] * len(lanes)
        if not source.layout.is_singles:
            for number in np.flatnonzero(positions).tolist():
                self._turns[number], self._made[number] = self._seek(number, int(positions[number]))
            self.take(positions - self._made)

    def take(self, counts: Ints) -> Ints:
        """Return the next `counts` samples of each lane, one lane after another."""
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
            windows = lacking[numbers] // mean_samples + 1
            affordable = max(1, int((windows * mean_samples).cumsum().searchsorted(_PASS_SAMPLES)))
            self._make(numbers[:affordable], windows[:affordable])
        taken = [ready[:, :count] for ready, count in zip(self._ready, counts.tolist(), strict=True)]
        self._ready = [ready[:, count:] for ready, count in zip(self._ready, counts.tolist(), strict=True)]
        return np.concatenate(taken, axis=1)

    def _seek(self, number: int, position: int) -> tuple[int, int]:
        """Return the turn and the position at which the window that holds `position` starts."""
        source, lane = self._source, self._lanes[number : number + 1]
        total, width = int(source.lane_runs[lane[0]]), source.window_runs
        turn, passed, stop = 0, 0, int(source.first_window_runs[lane[0]])
        while turn < total:
            starts, ends = source.runs(self._epoch, lane, np.arange(turn, min(stop, total)))
            edges = passed + starts_of(ends - starts)
            if edges[-1] > position:
                skipped = (int(edges.searchsorted(position, "right")) - 1) // width * width
                return turn + skipped, int(edges[skipped])
            turn, passed, stop = min(stop, total), int(edges[-1]), stop + _SCAN_RUNS // width * width
        return turn, passed

    def _make(self, numbers: Ints, windows: Ints) -> None:
        """Shuffle the next `windows` windows of each of these lanes, and append them to its ready samples."""
        source, lanes, turns = self._source, self._lanes[numbers], self._turns[numbers]
        width = source.window_runs
        short = np.where(turns == 0, width - source.first_window_runs[lanes], 0)
        run_counts = np.minimum(windows * width - short, source.lane_runs[lanes] - turns)
        owner, offset = expand(run_counts)
        starts, ends = source.runs(self._epoch, lanes[owner], turns[owner] + offset)
        run_window = starts_of(windows)[owner] + (offset + short[owner]) // width
        sizes = ends - starts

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
