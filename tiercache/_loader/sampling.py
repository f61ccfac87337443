"""A loader's `weights` and `buckets`: checking them, and making their order."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import whole_number
from tiercache._base.ranges import Ints, ints
from tiercache._formats.manifest import digest
from tiercache._loader.state import State
from tiercache._order.bucketed import BucketedOrder
from tiercache._order.lanes import MAX_LANES
from tiercache._order.order import Order
from tiercache._order.ranks import Ranks
from tiercache._order.weighted import Comb, WeightedOrder
from tiercache.errors import ConfigError

_MOST_BATCH_SIZE = 1 << 24
_MOST_BUCKETS = 4096


def _for_each_sample(values: Any, name: str, samples: int, dtype: type | None = None) -> NDArray[Any]:
    try:
        array = np.array(values.tolist() if getattr(values, "requires_grad", False) else np.asarray(values), dtype)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a sequence with one value for each sample: {error}") from None
    if not array.ndim:
        raise ConfigError(f"{name} cannot be a {type(values).__name__}: give a sequence with one for each sample")
    if len(array) != samples:
        raise ConfigError(f"{name} has length {len(array)}, but the dataset has {samples} samples: give one for each")
    return array


def _weights(values: Any, samples: int) -> NDArray[np.float64]:
    weights = _for_each_sample(values, "weights", samples, np.float64)
    if weights.ndim > 1:
        raise ConfigError(f"weights has the shape {weights.shape}: give one number for each sample")
    for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ConfigError(f"weights[{index}] cannot be {weights[index]}: use a positive number, or 0 to leave it out")
    if not weights.any():
        raise ConfigError("weights has no positive weight, so no sample could be drawn")
    return weights


def _buckets(values: Any, samples: int) -> tuple[list[Any], Ints]:
    """Return the buckets, and each sample's number among them."""
    array = _for_each_sample(values, "buckets", samples)
    if array.dtype == object:  # as pandas gives strings and tuples
        array = _for_each_sample(array.tolist(), "buckets", samples)
    if array.dtype.kind not in "biufSU" or array.ndim > 2 or (array != array).any():
        raise ConfigError("buckets must have a number, a string or a tuple for each sample, and no None or NaN")
    keys, numbers = np.unique(array, return_inverse=True, axis=0 if array.ndim == 2 else None)
    if len(keys) > _MOST_BUCKETS:
        raise ConfigError(
            f"buckets has {len(keys):,} different values, and the limit is {_MOST_BUCKETS:,}: "
            "group them, as with np.digitize(lengths, edges)"
        )
    return [tuple(key) if array.ndim == 2 else key for key in keys.tolist()], numbers.reshape(-1).astype(np.uint16)


class Sampling:
    """How a loader makes its batches of a dataset with so many `samples`. It is false for a plain shuffle."""

    def __init__(self, samples: int, batch_size: Any, weights: Any, buckets: Any, seed: int) -> None:
        self._samples, self._seed = samples, seed
        self.weights = None if weights is None else _weights(weights, samples)
        self._buckets: Ints | None
        keys, self._buckets = ([], None) if buckets is None else _buckets(buckets, samples)
        if not isinstance(batch_size, Mapping):
            self.batch_size = whole_number(batch_size, "batch_size", 1, _MOST_BATCH_SIZE)
            self.sizes = [self.batch_size] * len(keys)
        elif buckets is None:
            raise ConfigError("batch_size maps buckets to sizes, so pass buckets too, with each sample's bucket")
        elif missing := [key for key in keys if key not in batch_size]:
            raise ConfigError(f"batch_size has no size for the bucket {missing[0]!r}: give one for each of the buckets")
        else:
            self.sizes = [whole_number(batch_size[key], f"batch_size[{key!r}]", 1, _MOST_BATCH_SIZE) for key in keys]
            self.batch_size = max(self.sizes, default=1)
        self.digest = digest(self.weights, self._buckets)[:16] if self else ""

    def __bool__(self) -> bool:
        return self.weights is not None or bool(self.sizes)

    @cached_property
    def _comb(self) -> Comb | None:
        return None if self.weights is None else Comb(self.weights, self._buckets, self._seed)

    def order(self, plain: Order, origin: State | None) -> Order:
        if plain.layout.samples != self._samples:
            raise ConfigError(
                f"the dataset has {plain.layout.samples} samples now, and the loader's weights or buckets are for "
                f"{self._samples}: make a new loader"
            )
        comb, epoch = self._comb, origin.epoch if origin else 0
        if self._buckets is None:
            assert comb
            return WeightedOrder(plain, comb, epoch, origin.legs[:-1] if origin else [])
        base = Order(plain.layout, MAX_LANES, plain.shuffle, plain.seed, False, Ranks.given(0, 1))
        base, counts = (WeightedOrder(base, comb), comb.bucket_draws) if comb else (base, np.bincount(self._buckets))
        taken = origin.bucket_positions if origin else []
        return BucketedOrder(plain, base, self._buckets, counts, ints(self.sizes), epoch, taken)
