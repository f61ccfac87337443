"""Samples by position, with the daemon's prefetch while they are read in order."""

import contextlib
import math
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from tiercache._base import allocator
from tiercache._base.columns import samples_of
from tiercache._base.ranges import ints
from tiercache._base.units import MIB
from tiercache._datasets.base import Dataset, checked_indices
from tiercache._loader.lookups import Lookup
from tiercache._loader.prefetching import Prefetcher
from tiercache._order import seeding
from tiercache._order.order import Block
from tiercache.errors import ConfigError, TiercacheError

_BLOCK_SAMPLES = 64
_BLOCK_BYTES = 8 * MIB
_PLANNED_BLOCKS = _LOOKUP_BLOCKS = 16
# Grain's threads read up to 500 elements out of turn, and each worker takes only its share of the positions.
_NEAR = 4096
_STREAK = 16
_NEVER = 1 << 40


class Source:
    """A Grain `RandomAccessDataSource` over the dataset `data`, whose element `i` is `data[order[i]]`.

    `order` is a sequence of indices, such as a shuffled `grain.MapDataset.range`. By default it is the dataset's own.
    """

    def __init__(self, data: Dataset, order: Sequence[int] | None = None) -> None:
        if not isinstance(data, Dataset):
            raise ConfigError(f"cannot make a Grain source of {data!r}: pass a tiercache.dataset")
        if order is not None and not (hasattr(order, "__len__") and hasattr(order, "__getitem__")):
            raise ConfigError(f"order cannot be {order!r}: pass indices with len and [i], such as a grain.MapDataset")
        self._data, self._order = data, range(len(data)) if order is None else order
        self._lock, self._is_seeded = threading.Lock(), data.is_seeded()
        self._size_bytes, self._length, self._last = data.layout(False).size_bytes, len(self._order), 0
        self._block_samples = max(1, min(_BLOCK_SAMPLES, _BLOCK_BYTES * len(data) // max(1, self._size_bytes)))
        self._forget()

    def _forget(self) -> None:
        self._prefetcher: Prefetcher | None = None
        self._ready: dict[int, dict[str, Any]] = {}
        self._indices: list[int] = []
        """The order from `_first` on, as far as the prefetcher has handed it out."""
        self._lookup: tuple[range, Lookup] | None = None
        self._streak = self._stride = self._first = self._next = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self._data, self._order)

    def __repr__(self) -> str:
        """Return a stable text, since Grain's `DataLoader` refuses a checkpoint whose source had another repr."""
        return f"tiercache.Source({self._data.fingerprint}, {len(self)})"

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: SupportsIndex) -> dict[str, Any]:
        position = operator.index(position)
        if (sample := self._ready.pop(position, None)) is not None:
            return sample
        with self._lock:
            if self._is_in_order(position):
                # A thread that is a little ahead of the others reads for them too.
                behind, stride = position - self._next, self._stride or 1
                is_near = self._prefetcher and not behind % stride and behind < self._block_samples * stride
                if behind >= 0:
                    self._read_ahead(self._next if is_near else position)
            sample = self._ready.pop(position, None)
        return self._data[self._seeded(self._order[position], position)] if sample is None else sample

    def _seeded(self, index: int, position: int) -> int:
        """Give an index the seed of its epoch, where ranges are random. An epoch is `len(data)` positions."""
        if not self._is_seeded:
            return index
        indices, epoch = checked_indices([index], len(self._data)), position % self._length // len(self._data)
        return seeding.seeded(indices.tolist(), seeding.sample_seeds(0, epoch, indices))[0]

    def _is_in_order(self, position: int) -> bool:
        """Whether the reader has proved to move along the order. A worker takes every `_stride`th position."""
        jump, self._last = abs(position - self._last), position
        is_used_up = not self._ready and self._next >= self._length
        if jump > _NEAR + self._block_samples * self._stride or is_used_up or not 0 <= position < self._length:
            self._forget()
        else:
            self._stride = math.gcd(self._stride, jump) if self._streak else 0
            self._streak += 1
        return self._streak >= _STREAK

    def _read_ahead(self, position: int) -> None:
        """Keep the daemon's plan ahead, and read the next samples in one round trip, which costs as much as many."""
        count = self._block_samples
        if self._prefetcher is None:
            allocator.keep_batches_of(_BLOCK_BYTES)
            blocks, size_bytes = _blocks(self._data, self._order, position, count), self._size_bytes
            self._prefetcher = Prefetcher(self._data, blocks, 0, size_bytes, size_bytes, None, seed=0)
            self._first = position
        positions = range(position, self._length, self._stride or 1)[:count]
        self._next = positions[-1] + positions.step
        self._ready = dict(list(self._ready.copy().items())[-count:])  # other threads take from it meanwhile
        with contextlib.suppress(TiercacheError):  # a bad sample fails when its own turn comes
            samples = self._copied(self._prefetcher, positions)
            if samples is None and (indices := self._indices_at(self._prefetcher, positions)):
                samples = self._data.__getitems__(list(map(self._seeded, indices, positions)))
            if samples is not None:
                self._ready.update(zip(positions, samples, strict=True))

    def _copied(self, prefetcher: Prefetcher, positions: range) -> list[dict[str, Any]] | None:
        """Where all of the data is cached, one round trip finds the samples of many blocks."""
        if not (self._lookup and positions[0] in self._lookup[0] and positions.step == self._lookup[0].step):
            self._lookup, ahead = None, range(positions[0], self._length, positions.step)
            ahead = ahead[: _LOOKUP_BLOCKS * self._block_samples]
            if not (prefetcher.is_idle and self._data.loads_what_it_locates):
                return None
            if not (indices := self._indices_at(prefetcher, ahead)):
                return None
            lookup = Lookup(self._data, ints(indices))
            self._data.read_now(lookup.wanted, lookup.locations)
            self._lookup = ahead, lookup
        found, lookup = self._lookup
        if positions[-1] not in found:
            return None
        # Another lookup for each evicted block would read and count the blocks after it again and again.
        part = found.index(positions[0]), len(positions)
        return samples_of(lookup.load(*part) or lookup.load_again(*part, self._data.read_now), len(positions))

    def _indices_at(self, prefetcher: Prefetcher, positions: range) -> list[int]:
        """Return the indices at these positions, or none if a bad index in the order has ended the plan."""
        while self._first + len(self._indices) <= positions[-1]:
            if (block := next(prefetcher, None)) is None:
                return []
            self._indices += block.indices.reshape(-1).tolist()
        self._indices, self._first = self._indices[positions[0] - self._first :], positions[0]
        return self._indices[:: positions.step][: len(positions)]


def _blocks(data: Dataset, order: Sequence[int], start: int, width: int) -> Iterator[Block]:
    layout, step = data.layout(False), 0
    while left := len(order) - start:
        left = min(left, len(data) - start % len(data)) if data.is_seeded() else left  # a block has one epoch's seeds
        shape = max(1, min(_PLANNED_BLOCKS, left // width)), min(width, left)
        indices = checked_indices([order[start + at] for at in range(math.prod(shape))], len(data))
        runs = None
        if layout.dense and not layout.is_singles:  # fetched whole only where the whole dataset fits
            runs = np.stack([*layout.run_ends(indices), np.full(len(indices), _NEVER)]).reshape(3, *shape)
        # A plan goes no further than the next epoch, which bounds it where the order repeats for ever.
        yield Block(start // len(data), step, indices.reshape(shape), np.ones(shape, bool), runs)
        start, step = start + len(indices), step + shape[0]
