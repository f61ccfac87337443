"""Datasets one after another, as torch's `ConcatDataset` has them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns, as_objects, scattered
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.units import MIB
from tiercache._client.cache import Cache
from tiercache._datasets.base import UNPICKLERS, Dataset, SampleSource, Selection
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order import seeding
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError


def _is_same_cache(cache: Cache, other: Cache | None) -> bool:
    """Whether a connection of one reaches the other's stores, with the same credentials."""
    if other is None:
        return False
    ours, theirs = (each.client.settings.model_copy(update={"job": None}) for each in (cache, other))
    return ours == theirs and cache.client.identity == other.client.identity


class Concatenation(Dataset):
    """Locates the samples of the parts that read through `cache`, and loads them where `can_load`.

    Its order is a uniform shuffle whatever the parts are, since saved states depend on that. So the order says
    nothing of runs, and with `has_runs` it gives each sample's run when it locates the sample.
    """

    def __init__(self, parts: Sequence[SampleSource], cache: Cache, has_runs: bool = True) -> None:
        self._sources, self.cache, self._has_runs = list(parts), cache, has_runs
        self._starts = starts_of(ints([len(part) for part in parts]))
        self._is_located = [_is_same_cache(cache, part.cache) for part in parts]
        self.can_load = all(self._is_located) and len(self.parts()) == len(parts)
        self.fingerprint = manifest.digest("concatenation", [part.fingerprint for part in parts])

    def __reduce__(self) -> tuple[object, ...]:
        return Dataset.from_pickle, ("concatenation", self._sources, self.cache, self._has_runs)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _selected(self, indices: Ints) -> Dataset:
        return Selection(Concatenation(self._sources, self.cache, 2 * len(indices) >= len(self)), indices)

    def parts(self) -> list[Dataset]:
        return [part for part in self._sources if isinstance(part, Dataset)]

    def _split(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each part that has any of these samples, with their positions here and their indices in it."""
        owners = self._starts.searchsorted(indices, "right") - 1
        for number in np.unique(owners).tolist():
            positions = np.flatnonzero(owners == number)
            yield number, positions, indices[positions] - self._starts[number]

    @cached_property
    def _part_layouts(self) -> list[Layout]:
        return [part.layout(False) for part in self._sources]

    def layout(self, whole_objects: bool) -> Layout:
        size_bytes = sum(layout.size_bytes for layout in self._part_layouts)
        return Layout.of_singles(len(self), min(size_bytes, MIB * len(self)))  # larger samples would change the order

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        found = []
        for number, positions, own in self._split(indices):
            layout = self._part_layouts[number]
            ends = np.stack(layout.run_ends(own)) if self._has_runs and layout.dense and not layout.is_singles else None
            with seeding.narrowed(positions):
                theirs = self._sources[number].locate(own, ends, exact) if self._is_located[number] else []
            for located in theirs:
                located.wanted.ranges.tags = positions[located.wanted.ranges.tags]
                found.append(located)
        return found

    def load(self, indices: Ints, read: Read) -> Columns:
        assert self.can_load
        parts, loaded = self.parts(), []
        for number, positions, own in self._split(indices):
            with seeding.narrowed(positions):
                loaded.append((positions, parts[number].load(own, read)))
        return scattered(loaded, len(indices))

    def keys_at(self, indices: Ints) -> list[str]:
        keys = np.empty(len(indices), object)
        for number, positions, own in self._split(indices):
            keys[positions] = as_objects(self._sources[number].keys_at(own))
        return list(keys)

    def to_file(self) -> ArrayFile:
        raise ConfigError("a ConcatDataset has no manifest: save each of its datasets")


UNPICKLERS["concatenation"] = Concatenation
