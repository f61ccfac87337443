"""A user's own map-style dataset, as the loader sees it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tiercache._base.ranges import Ints, ints
from tiercache._base.units import KIB
from tiercache._client.cache import Cache, Read, wanted_of
from tiercache._data import manifest
from tiercache._data.base import Dataset, Located, Source
from tiercache._data.order.layout import Layout
from tiercache.errors import ConfigError

# A read to the end of an object does not say how long it is.
GUESSED_READ_BYTES = 128 * KIB
_PROBES = 16


def _subset_of(data: Any) -> tuple[Any, Any] | None:
    """The dataset and the indices of torch's `Subset`, which is known by name since no framework is imported."""
    is_subset = any(kind.__name__ == "Subset" and kind.__module__.startswith("torch.") for kind in type(data).__mro__)
    return (data.dataset, data.indices) if is_subset and len(data.indices) == len(data) else None


def _wrapped(data: Any) -> Dataset | None:
    """The dataset of ours that `data` reads sample for sample."""
    if isinstance(data, Dataset):
        return data
    if subset := _subset_of(data):
        base = _wrapped(subset[0])
        return None if base is None else base.select(subset[1])
    inner: Dataset | None = getattr(data, "_tiercache_dataset", None)
    return inner if inner is not None and len(inner) == len(data) else None


def _is_unchanged(data: Any) -> bool:
    """Whether its samples are those of a dataset of ours, with none of the user's code between."""
    subset = _subset_of(data)
    return isinstance(data, Dataset) or bool(subset and type(data).__name__ == "Subset" and _is_unchanged(subset[0]))


def _stated_reads(data: Any) -> tuple[Callable[[int], Iterable[Read]], Cache] | None:
    """What each sample reads, and the cache that it reads through."""
    if subset := _subset_of(data):
        indices = subset[1]
        if "reads" not in dir(data) and (stated := _stated_reads(subset[0])):
            return lambda index: stated[0](int(indices[index])), stated[1]
    if not callable(getattr(data, "reads", None)):
        return None
    held = [value for value in getattr(data, "__dict__", {}).values() if isinstance(value, Cache)]
    return data.reads, held[0] if held else Cache({})


class Foreign(Source):
    """Its samples come from `data[i]`. What they will read comes from `data.reads(i)`, or from the dataset
    of ours that it wraps sample for sample, or is not known.
    """

    def __init__(self, data: Any) -> None:
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, str | bytes):
            raise ConfigError(f"cannot load from {data!r}: pass a tiercache.dataset, or anything with len and [i]")
        self.data = data
        self._inner = None if "reads" in dir(data) else _wrapped(data)
        self._length = len(data)
        self.equal = self._inner if _is_unchanged(data) else None
        """The dataset of ours that has the very same samples."""
        if self._inner is not None:
            self._cache, self._fingerprint = self._inner._cache, self._inner._fingerprint
            return
        self._cache, self._probes = None, []
        if stated := _stated_reads(data):
            self._reads, self._cache = stated
            spread = np.linspace(0, self._length - 1, min(_PROBES, self._length)).astype(int).tolist()
            self._probes = [wanted_of(self._reads(index)) for index in spread]
        known = [part for wanted in self._probes for part in (wanted.of, wanted.ranges.offsets, wanted.ranges.lengths)]
        self._fingerprint = manifest.digest("foreign", self._length, *known)

    def __reduce__(self) -> tuple[Any, ...]:
        return Foreign, (self.data,)

    def __len__(self) -> int:
        return self._length

    def _layout(self, whole_objects: bool) -> Layout:
        if self._inner is not None:
            return self._inner._layout(whole_objects)
        lengths = [np.where(w.ranges.lengths < 0, GUESSED_READ_BYTES, w.ranges.lengths).sum() for w in self._probes]
        return Layout.of_singles(self._length, self._length * int(np.mean(lengths or [0])))

    def _locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        if self._inner is not None:
            return self._inner._locate(indices, run_ends, exact)
        if self._cache is None:
            return []
        reads = [self._reads_of(index, exact) for index in indices.tolist()]
        wanted = wanted_of(read for sample in reads for read in sample)
        wanted.ranges.tags = np.arange(len(reads)).repeat(ints([len(sample) for sample in reads]))
        return [Located(wanted)]

    def _reads_of(self, index: int, exact: bool) -> list[Read]:
        try:
            return list(self._reads(index))
        except Exception:
            if exact:
                raise
            return []  # a plan is only a hint: a bad sample fails, or is skipped, when its turn comes

    def _keys(self, indices: Ints) -> list[str]:
        return [str(index) for index in indices.tolist()] if self._inner is None else self._inner._keys(indices)


def source_of(data: object) -> Dataset | Foreign:
    return data if isinstance(data, Dataset) else Foreign(data)
