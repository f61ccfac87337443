"""How a dataset is divided into runs, which are consecutive samples that are worth fetching together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.units import MIB

RUN_BYTES = MIB
_MAX_RUN_SAMPLES = 1024


def same(values: Ints) -> Ints:
    return values


@dataclass(frozen=True)
class Layout:
    """Blocks of samples, such as shards, each cut into runs of nearly equal length.

    A sample's place is its number in the order of storage. `index_at` and `place_of` translate between places and the
    dataset's indices. A layout that is not `dense` has large gaps in its runs, so its samples are fetched singly.
    One that `is_dealt` has its runs in the order in which the lanes are to have them.
    """

    block_samples: Ints
    block_runs: Ints
    size_bytes: int
    dense: bool = True
    index_at: Callable[[Ints], Ints] = same
    place_of: Callable[[Ints], Ints] = same
    is_dealt: bool = False

    @classmethod
    def of_singles(cls, count: int, size_bytes: int) -> "Layout":
        return cls(ints([count]), ints([count]), size_bytes)

    @classmethod
    def of_objects(cls, counts: Ints, sizes: Ints, whole: bool) -> "Layout":
        """Cut each object into runs. That needs no offsets, so the order does not depend on when shards are indexed."""
        runs = np.maximum(sizes // RUN_BYTES, -(-counts // _MAX_RUN_SAMPLES))
        return cls(counts, np.minimum(counts, 1 if whole else runs), int(sizes.sum()))

    @classmethod
    def join(cls, parts: Sequence["Layout"]) -> "Layout":
        return cls(
            np.concatenate([part.block_samples for part in parts]),
            np.concatenate([part.block_runs for part in parts]),
            sum(part.size_bytes for part in parts),
            all(part.dense for part in parts),
        )

    @cached_property
    def sample_starts(self) -> Ints:
        return starts_of(self.block_samples)

    @cached_property
    def _run_starts(self) -> Ints:
        return starts_of(self.block_runs)

    @property
    def samples(self) -> int:
        return int(self.sample_starts[-1])

    @property
    def runs(self) -> int:
        return int(self._run_starts[-1])

    @property
    def is_singles(self) -> bool:
        return self.runs == self.samples

    def bounds(self, runs: Ints) -> tuple[Ints, Ints]:
        """Return the first place of each run, and the place after its last."""
        if self.is_singles:
            return runs, runs + 1
        block = self._run_starts.searchsorted(runs, "right") - 1
        number, start = runs - self._run_starts[block], self.sample_starts[block]
        size, longer = np.divmod(self.block_samples[block], self.block_runs[block])
        first = start + number * size + np.minimum(number, longer)
        return first, first + size + (number < longer)

    def run_at(self, places: Ints) -> Ints:
        block = self.sample_starts.searchsorted(places, "right") - 1
        within = places - self.sample_starts[block]
        size, longer = np.divmod(self.block_samples[block], self.block_runs[block])
        runs: Ints = self._run_starts[block] + np.maximum(within // (size + 1), (within - longer) // size)
        return runs

    def run_ends(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the first and last index of the run that each of these indices is in."""
        starts, ends = self.bounds(self.run_at(self.place_of(indices)))
        return self.index_at(starts), self.index_at(ends - 1)

    def thinned(self, sample_starts: Ints) -> "Layout":
        """Return a layout of the same blocks with fewer samples in each, as for a selection."""
        counts = np.diff(sample_starts)
        size_bytes = self.size_bytes * int(sample_starts[-1]) // self.samples
        return replace(
            self, block_samples=counts, block_runs=np.minimum(self.block_runs, counts), size_bytes=size_bytes
        )
