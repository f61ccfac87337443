"""Each sample's seed, and how it reaches the datasets whose byte ranges depend on it.

A loader sets the seeds around its calls to `locate` and `load`, and a dataset that passes some of the samples on to a
part narrows them. They are worked out only if somebody asks.
"""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import numpy as np

from tiercache._base.ranges import Ints
from tiercache._order.hashing import Words, hash_of
from tiercache._order.order import Block

_INDEX_BITS = 48
_TORCH_DATA, _TORCH_FETCHER = "torch.utils.data.", "torch.utils.data._utils.fetch"

Seeds = Callable[[], Words]


class _Current(threading.local):
    seeds: Seeds | None = None
    is_any = False


_current = _Current()


class SeededIndex(int):
    """An index that a sampler yields, which carries its sample's seed to the process that reads the sample."""

    seed: int


def seeded(indices: list[int], seeds: Words) -> list[int]:
    result = list(map(SeededIndex, indices))
    for index, seed in zip(result, seeds.tolist(), strict=True):
        index.seed = seed
    return list(result)


def renumbered(index: int, number: int) -> int:
    """Return `number`, with the seed that `index` carries, if it does."""
    return seeded([number], _carried([index]))[0] if isinstance(index, SeededIndex) else number


def _are_seeded(indices: Sequence[object]) -> bool:
    return bool(indices) and all(isinstance(index, SeededIndex) for index in indices)


def _carried(indices: Sequence[object]) -> Words:
    return np.array([vars(index)["seed"] for index in indices], np.uint64)


def salted(indices: Ints, repeats: Ints | None) -> Ints:
    """Return numbers that also tell apart the copies of an index in one epoch."""
    return indices if repeats is None else indices + (repeats << _INDEX_BITS)


def sample_seeds(seed: int, epoch: int, indices: Ints, repeats: Ints | None = None) -> Words:
    """Return the seeds of these samples' decoders and transform, as a flat array."""
    return hash_of(seed, 5, epoch, salted(indices, repeats).reshape(-1))


@contextlib.contextmanager
def given(seeds: Seeds | None, is_any: bool = False) -> Iterator[None]:
    """Set this thread's seeds. With `is_any`, `locate` is to give all that a sample may read under any seed."""
    before = _current.seeds, _current.is_any
    _current.seeds, _current.is_any = seeds, is_any
    try:
        yield
    finally:
        _current.seeds, _current.is_any = before


def of_block(seed: int | None, block: Block) -> contextlib.AbstractContextManager[None]:
    """Set the seeds of a block's samples, for a loader with this seed."""
    seeds = None if seed is None else functools.partial(sample_seeds, seed, block.epoch, block.indices, block.repeats)
    return given(seeds)


def of_indices(indices: Sequence[object]) -> contextlib.AbstractContextManager[None]:
    """Set the seeds that these indices carry, if they do."""
    return given(lambda: _carried(indices)) if _are_seeded(indices) else contextlib.nullcontext()


def narrowed(positions: Ints) -> contextlib.AbstractContextManager[None]:
    """Keep the seeds of the samples at these positions."""
    seeds = _current.seeds
    return given(seeds and (lambda: seeds()[positions]), _current.is_any)


def is_any() -> bool:
    return _current.is_any


def are_given() -> bool:
    return _current.seeds is not None


def _from_dataloader(count: int) -> Words | None:
    """Return seeds for samples that a stock DataLoader is reading, or None if none is among the callers.

    A `Subset` replaces the indices of our samplers, so their seeds are taken from its own variables. With any other
    sampler they are drawn from `random`, which the DataLoader seeds in each worker.
    """
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if (module := str(frame.f_globals.get("__name__"))).startswith(_TORCH_DATA):
            for value in frame.f_locals.values():
                if len(indices := value if isinstance(value, list) else [value]) == count and _are_seeded(indices):
                    return _carried(indices)
        if module == _TORCH_FETCHER:
            return hash_of(random.getrandbits(63), np.arange(count))
    return None


def seeds_of(indices: Ints) -> Words:
    """Return these samples' seeds. Outside any loader they are those of seed 0 and epoch 0."""
    seeds = _current.seeds() if _current.seeds else _from_dataloader(len(indices))
    if seeds is None:
        return sample_seeds(0, 0, indices)
    return seeds if len(seeds) == len(indices) else hash_of(seeds[:1], indices)  # a user's sample, made of several
