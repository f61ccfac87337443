"""Datasets that are only a layout, and whole jobs of schedules over them."""

import itertools
import json
from collections import defaultdict

import numpy as np

from tiercache._base.ranges import ints, starts_of
from tiercache._datasets.base import Dataset
from tiercache._loader.schedule import Schedule
from tiercache._order.hashing import hash_of
from tiercache._order.layout import Layout
from tiercache._order.ranks import Ranks
from tiercache._order.shards import Shards

_SHARD_SAMPLES = 10**9


class Sharded(Dataset):
    """`shards` maps each shard's number to its samples. A sample loads as the dataset's name and a lasting number."""

    cache = skipped = None

    def __init__(self, name, shards, sample_bytes=100_000, whole=False):
        self.name, self.counts, self._sample_bytes, self._whole = name, dict(shards), sample_bytes, whole
        self._numbers, counts = ints(sorted(self.counts.items())).T
        self._starts = starts_of(counts)
        self.fingerprint = repr([name, sorted(self.counts.items())])

    def with_shards(self, shards):
        return Sharded(self.name, shards, self._sample_bytes, self._whole)

    def __len__(self):
        return int(self._starts[-1])

    @property
    def classes(self):
        raise AttributeError

    def layout(self, whole_objects):
        counts = np.diff(self._starts)
        return Layout.of_objects(counts, counts * self._sample_bytes, self._whole)

    def shards(self):
        return Shards(hash_of(int.from_bytes(self.name.encode()), self._numbers), self._starts)

    def load(self, indices, read):
        rows = self._starts.searchsorted(indices, "right") - 1
        numbers = self._numbers[rows] * _SHARD_SAMPLES + indices - self._starts[rows]
        return {"id": [(self.name, number) for number in numbers.tolist()]}

    locate = keys_at = to_file = None


def random_dataset(rng, name):
    counts = rng.integers(0, rng.choice([3, 40, 900]), rng.integers(1, 7))
    counts[rng.integers(len(counts))] += 1
    numbers = rng.choice(1000, len(counts), replace=False).tolist()
    sample_bytes = int(rng.choice([100, 300_000, 300_000, 20_000_000]))
    return Sharded(name, zip(numbers, counts.tolist(), strict=True), sample_bytes, rng.random() < 0.2)


def ids(data, indices=None):
    indices = np.arange(len(data)) if indices is None else ints(indices)
    return data.load(indices, None)["id"] if len(indices) else []


def by_source(samples):
    found = defaultdict(list)
    for sample in samples:
        found[sample[0]].append(sample)
    return found


class Job:
    """The schedules of all ranks."""

    def __init__(self, data, size, shuffle=True, world_size=1, node_size=1, seed=0, drop_last=False, **options):
        self.data, self.schedules = data, []
        size = {key: n // world_size for key, n in size.items()} if isinstance(size, dict) else size // world_size
        for rank in range(world_size):
            node = range(first := rank - rank % node_size, min(first + node_size, world_size))
            self.schedules.append(
                Schedule(data, Ranks(rank, world_size, node), size, shuffle, seed, drop_last, **options)
            )
        self.order = self.schedules[0].order

    def load(self, state, strict=True):
        for schedule in self.schedules:
            schedule.load_state_dict(state, strict)
        return self

    def state(self):
        (text,) = {json.dumps(schedule.state_dict()) for schedule in self.schedules}
        return json.loads(text)

    def by_rank(self, steps=None):
        """Take so many steps, or the rest of the epoch, and return each rank's valid indices in each."""
        steps = self.order.steps - self.schedules[0].step if steps is None else steps
        taken = []
        for schedule in self.schedules:
            rows = (row for block in schedule.blocks() for row in zip(block.indices, block.valid, strict=True))
            taken.append(list(itertools.islice(rows, steps)))
            schedule.advance(steps)
        assert len({tuple(len(indices) for indices, _ in rank) for rank in taken}) == 1, "the ranks are uneven"
        return [[indices[valid].tolist() for indices, valid in rank] for rank in taken]

    def batches(self, steps=None):
        return [sorted(itertools.chain(*step)) for step in zip(*self.by_rank(steps), strict=True)]

    def samples(self, steps=None):
        """The samples of one rank, in the order in which it gets them."""
        (batches,) = self.by_rank(steps)
        return ids(self.data, list(itertools.chain(*batches)))
