"""A user's own map-style dataset, as the loader sees it."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tiercache._base.ranges import Ints, ints
from tiercache._base.units import KIB
from tiercache._client.cache import Cache
from tiercache._client.wanted import Read, wanted_of
from tiercache._datasets.base import Dataset, SampleSource
from tiercache._datasets.concatenation import Concatenation
from tiercache._formats import manifest
from tiercache._formats.located import Located
from tiercache._order import seeding
from tiercache._order.layout import Layout
from tiercache._order.shards import Shards
from tiercache.errors import ConfigError

# A read to the end of an object does not say how long it is.
GUESSED_READ_BYTES = 128 * KIB
_PROBES = 16
_WRAPPERS = 4
_HELD_DATASETS = 64


def _is_torchs(data: Any, name: str) -> bool:
    """Say whether `data` is an instance of the torch class with this name, without importing torch."""
    return any(kind.__name__ == name and kind.__module__.startswith("torch.") for kind in type(data).__mro__)


def _subset_of(data: Any) -> tuple[Any, Any] | None:
    """The dataset and the indices of torch's `Subset`."""
    return (data.dataset, data.indices) if _is_torchs(data, "Subset") and len(data.indices) == len(data) else None


def _concatenated(data: Any) -> list[Any]:
    """The datasets of torch's `ConcatDataset`, and none for anything else."""
    is_concat = _is_torchs(data, "ConcatDataset") and sum(map(len, data.datasets)) == len(data)
    return list(data.datasets) if is_concat else []


def _wrapped(data: Any) -> Dataset | None:
    """The dataset of ours that `data` reads sample for sample."""
    if isinstance(data, Dataset):
        return data
    if subset := _subset_of(data):
        base = _wrapped(subset[0])
        return None if base is None else base.select(subset[1])
    if parts := [source_of(unwrapped(part)) for part in _concatenated(data)]:
        cache = next((part.cache for part in parts if part.cache), None)
        return Concatenation(parts, cache) if cache else None
    inner: Dataset | None = getattr(data, "_tiercache_dataset", None)
    return inner if inner is not None and len(inner) == len(data) else None


def unwrapped(data: Any) -> Any:
    """Return a `Subset` or `ConcatDataset` of our datasets as one of ours, and anything else as it is."""
    if not type(data).__module__.startswith("torch."):  # a subclass may have its own idea of a sample
        return data
    if (subset := _subset_of(data)) and isinstance(base := unwrapped(subset[0]), Dataset):
        return base.select(subset[1])
    whole = _wrapped(data) if _concatenated(data) else None
    return whole if isinstance(whole, Concatenation) and whole.can_load else data


def _folders_in(data: Any, depth: int = _WRAPPERS) -> Iterator[Any]:
    """Yield the torch adapter's folder datasets in `data`, which may be any wrapper that keeps them as attributes."""
    if hasattr(type(data), "_tiercache_is_reordered"):
        yield data
    elif parts := _concatenated(data) or (_subset_of(data) or ())[:1]:
        for part in parts:
            yield from _folders_in(part, depth)
    elif depth and not isinstance(data, Dataset):
        for value in getattr(data, "__dict__", {}).values():
            values = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            for inner in itertools.islice(values, _HELD_DATASETS):
                if hasattr(type(inner), "__getitem__"):
                    yield from _folders_in(inner, depth - 1)


def has_reordered_folder(data: Any) -> bool:
    """Return whether `data` holds an `ImageFolder` whose samples tiercache 0.1.0 numbered in another way."""
    return any(folder._tiercache_is_reordered for folder in _folders_in(data))


def _has_concatenation(data: Dataset | None) -> bool:
    return isinstance(data, Concatenation) or (data is not None and any(map(_has_concatenation, data.parts())))


def fingerprint_in_first_release(source: SampleSource) -> str:
    """Return the fingerprint in the states that tiercache 0.1.0 saved for these samples.

    It knew a `ConcatDataset` by its length alone.
    """
    data, inner = (source.data, source.inner) if isinstance(source, UserDataset) else (None, source)
    if isinstance(inner, Dataset) and _has_concatenation(inner) and not has_reordered_folder(data):
        return manifest.digest("foreign", len(source))
    return source.fingerprint


def with_rng(transform: Callable[..., Any]) -> Callable[[Any, np.random.Generator], Any] | None:
    """Return a transform, or a `reads`, as a function of a value and a generator, or None if it takes none."""
    try:
        parameters = inspect.signature(getattr(transform, "forward", transform)).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(p.name == "rng" and p.kind != p.POSITIONAL_ONLY for p in list(parameters)[1:]):
        return lambda sample, rng: transform(sample, rng=rng)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return transform if len(positional) > 1 and positional[1].default is positional[1].empty else None


def _stated_reads(data: Any) -> tuple[Callable[..., Iterable[Read]], Cache] | None:
    """What each sample reads, and the cache that it reads through."""
    if subset := _subset_of(data):
        indices = subset[1]
        if "reads" not in dir(data) and (stated := _stated_reads(subset[0])):
            if seeded := with_rng(stated[0]):
                return lambda index, rng: seeded(int(indices[index]), rng), stated[1]
            return lambda index: stated[0](int(indices[index])), stated[1]
    if not callable(getattr(data, "reads", None)):
        is_folder = hasattr(type(data), "_tiercache_reads") and len(data) == len(data.samples)
        return data._tiercache_reads if is_folder else None
    held = [value for value in getattr(data, "__dict__", {}).values() if isinstance(value, Cache)]
    return data.reads, held[0] if held else Cache({})


class UserDataset(SampleSource):
    """Adapts a user's dataset, whose samples come from `data[i]`. They are prefetched if it has `reads(i)`, or if it
    wraps a tiercache dataset sample for sample.
    """

    def __init__(self, data: Any) -> None:
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, str | bytes):
            raise ConfigError(f"cannot load from {data!r}: pass a tiercache.dataset, or anything with len and [i]")
        self.data = data
        self._is_editable = any(True for _ in _folders_in(data))
        self.update()

    def has_length(self, length: int) -> bool:
        """Return false where an edit of a folder dataset in it has given it another length."""
        return not self._is_editable or len(self.data) == length

    @property
    def is_outdated(self) -> bool:
        """Whether the samples of a folder dataset in it have been edited since the last `update`."""
        return self._is_editable and UserDataset(self.data).fingerprint != self.fingerprint

    def update(self) -> None:
        """Find out what the dataset reads, as it is now. No other thread may be using it."""
        data = self.data
        self.inner = None if "reads" in dir(data) else _wrapped(data)
        self._length = len(data)
        self.equal = ours if self.inner is not None and isinstance(ours := unwrapped(data), Dataset) else None
        """The dataset of ours that has the very same samples."""
        if self.inner is not None:
            self.cache, self.fingerprint = self.inner.cache, self.inner.fingerprint
            return
        self.cache, self._probes = None, []
        if stated := _stated_reads(data):
            self._reads, self.cache = stated
            self._seeded_reads = with_rng(self._reads)
            spread = np.linspace(0, self._length - 1, min(_PROBES, self._length)).astype(int).tolist()
            self._probes = [wanted_of(self._reads_under(index, index)) for index in spread]
        known = [part for wanted in self._probes for part in (wanted.of, wanted.ranges.offsets, wanted.ranges.lengths)]
        reordered = ["reordered"] * has_reordered_folder(data)  # so that a state of the earlier order is refused
        self.fingerprint = manifest.digest("foreign", self._length, *known, *reordered)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserDataset, (self.data,)

    def __len__(self) -> int:
        return self._length

    def layout(self, whole_objects: bool) -> Layout:
        if self.inner is not None:
            return self.inner.layout(whole_objects)
        lengths = [np.where(w.ranges.lengths < 0, GUESSED_READ_BYTES, w.ranges.lengths).sum() for w in self._probes]
        return Layout.of_singles(self._length, self._length * int(np.mean(lengths or [0])))

    def is_seeded(self) -> bool:
        return self.inner is not None and self.inner.is_seeded()

    def shards(self) -> Shards | None:
        return None if self.inner is None else self.inner.shards()

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        if self.inner is not None:
            return self.inner.locate(indices, run_ends, exact)
        if self.cache is None or (self._seeded_reads and not seeding.are_given()):
            return []
        seeds = seeding.seeds_of(indices) if self._seeded_reads else indices
        reads = [self._reads_of(*sample, exact) for sample in zip(indices.tolist(), seeds.tolist(), strict=True)]
        wanted = wanted_of(read for sample in reads for read in sample)
        wanted.ranges.tags = np.arange(len(reads)).repeat(ints([len(sample) for sample in reads]))
        return [Located(wanted)]

    def _reads_under(self, index: int, seed: int) -> list[Read]:
        if self._seeded_reads:
            return list(self._seeded_reads(index, np.random.Generator(np.random.PCG64(seed))))
        return list(self._reads(index))

    def _reads_of(self, index: int, seed: int, exact: bool) -> list[Read]:
        try:
            return self._reads_under(index, seed)
        except Exception:
            if exact:
                raise
            return []  # a plan is only a hint: a bad sample fails, or is skipped, when its turn comes

    def keys_at(self, indices: Ints) -> list[str]:
        return [str(index) for index in indices.tolist()] if self.inner is None else self.inner.keys_at(indices)


def source_of(data: object) -> Dataset | UserDataset:
    return data if isinstance(data, Dataset) else UserDataset(data)
