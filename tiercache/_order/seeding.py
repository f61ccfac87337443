"""Each sample's seed, and how it reaches the datasets whose byte ranges depend on it.

A loader sets the seeds around its calls to `locate` and `load`, and a dataset that passes some of the samples on to a
part narrows them. They are worked out only if somebody asks.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tiercache._base.ranges import Ints
from tiercache._order.hashing import Words, hash_of

_INDEX_BITS = 48

Seeds = Callable[[], Words]


class _Current(threading.local):
    seeds: Seeds | None = None
    is_any = False


_current = _Current()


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


def narrowed(positions: Ints) -> contextlib.AbstractContextManager[None]:
    """Keep the seeds of the samples at these positions."""
    seeds = _current.seeds
    return given(seeds and (lambda: seeds()[positions]), _current.is_any)


def is_any() -> bool:
    return _current.is_any


def seeds_of(indices: Ints) -> Words:
    """Return these samples' seeds. Outside a loader they are those of seed 0 and epoch 0."""
    if _current.seeds is None:
        return sample_seeds(0, 0, indices)
    seeds = _current.seeds()
    return seeds if len(seeds) == len(indices) else hash_of(seeds[:1], indices)  # a user's sample, made of several
