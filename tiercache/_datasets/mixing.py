"""Datasets blended by weight.

Each part is drawn a fixed number of times: whole passes over it, then a thinned one. The draws of all
parts are interleaved evenly, by arithmetic alone, so a mix holds nothing for each sample.
"""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns, scattered
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._datasets.base import UNPICKLERS, Dataset
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError

_MAX_BLOCKS = 1 << 22
_MAX_SAMPLES = 1 << 48


def _scaled(values: Ints, times: int, over: int, plus: int = 0) -> Ints:
    """`(values * times + plus) // over`, exact also where the product passes 64 bits."""
    if (int(values.max(initial=0)) + 1) * times + abs(plus) < 1 << 63:
        return (values * times + plus) // over
    return ints((values.astype(object) * times + plus) // over)


class Mix(Dataset):
    def __init__(self, parts: Sequence[Dataset], draws: Sequence[int]) -> None:
        self._datasets, self._draws = list(parts), list(draws)
        self._starts = starts_of(ints(draws))
        self.cache = parts[0].cache
        self.prefers_whole_objects = any(part.prefers_whole_objects for part in parts)
        self.fingerprint = manifest.digest("mix", [part.fingerprint for part in parts], self._draws)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("mix", self._datasets, self._draws)

    def __repr__(self) -> str:
        return f"<a mix of {len(self):,} samples from {', '.join(map(repr, self._datasets))}>"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def parts(self) -> list[Dataset]:
        return self._datasets

    def _split(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Each part that has any of these samples, with their positions here and their draws from it."""
        positions, left = np.arange(len(indices)), len(self)
        for number, draws in enumerate(self._draws):
            before = _scaled(indices, draws, left)
            ours = _scaled(indices + 1, draws, left) > before
            if ours.any():
                yield number, positions[ours], before[ours]
            positions, indices, left = positions[~ours], (indices - before)[~ours], left - draws

    def _index_of(self, number: int, draws: Ints) -> Ints:
        """The inverse of `_split`."""
        left = len(self) - self._starts[: number + 2]
        indices = _scaled(draws + 1, int(left[number]), self._draws[number], -1)
        for outer in reversed(range(number)):
            indices = _scaled(indices, int(left[outer]), int(left[outer + 1]))
        return indices

    @cached_property
    def _part_layouts(self) -> list[Layout]:
        return [part.layout(False) for part in self._datasets]

    def _drawn(self, number: int, draws: Ints) -> Ints:
        """The part's own index for each draw. Draws follow its storage, so that they form runs."""
        size = len(self._datasets[number])
        passes, extra = divmod(self._draws[number], size)
        places = draws % size
        thinned = draws >= passes * size
        if thinned.any():
            places[thinned] = _scaled(places[thinned], size, extra)
        return self._part_layouts[number].index_at(places)

    def layout(self, whole_objects: bool) -> Layout:
        layouts = []
        for part, draws in zip(self._datasets, self._draws, strict=True):
            layout = part.layout(whole_objects and part.prefers_whole_objects)
            passes, extra = divmod(draws, len(part))
            if layout.is_singles or passes * len(layout.block_runs) > _MAX_BLOCKS:
                layouts.append(Layout.of_singles(draws, layout.size_bytes * draws // len(part)))
                continue
            counts, runs = np.tile(layout.block_samples, passes), np.tile(layout.block_runs, passes)
            layouts.append(Layout(counts, runs, layout.size_bytes * passes, layout.dense))
            layouts.append(layout.thinned(_scaled(layout.sample_starts, extra, len(part), len(part) - 1)))
        return replace(Layout.join(layouts), index_at=self._index_at, place_of=self._place_of)

    def _index_at(self, places: Ints) -> Ints:
        indices, owners = np.empty_like(places), self._starts.searchsorted(places, "right") - 1
        for number in np.unique(owners).tolist():
            indices[owners == number] = self._index_of(number, places[owners == number] - self._starts[number])
        return indices

    def _place_of(self, indices: Ints) -> Ints:
        places = np.empty_like(indices)
        for number, positions, draws in self._split(indices):
            places[positions] = self._starts[number] + draws
        return places

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        end_places = None if run_ends is None else self._place_of(run_ends.reshape(-1)).reshape(2, -1)
        found = []
        for number, positions, draws in self._split(indices):
            ends = None
            if end_places is not None:
                ends = self._drawn(number, end_places[:, positions].reshape(-1) - self._starts[number]).reshape(2, -1)
            for located in self._datasets[number].locate(self._drawn(number, draws), ends, exact):
                located.wanted.ranges.tags = positions[located.wanted.ranges.tags]
                found.append(located)
        return found

    def load(self, indices: Ints, read: Read) -> Columns:
        parts = [
            (positions, self._datasets[number].load(self._drawn(number, draws), read))
            for number, positions, draws in self._split(indices)
        ]
        return scattered(parts, len(indices))

    def keys_at(self, indices: Ints) -> list[str]:
        parts: list[tuple[Ints, Columns]] = [
            (positions, {"": self._datasets[number].keys_at(self._drawn(number, draws))})
            for number, positions, draws in self._split(indices)
        ]
        return list(scattered(parts, len(indices)).get("", []))

    def to_file(self) -> ArrayFile:
        return manifest.composite("mix", [part.to_file() for part in self._datasets], {"draws": ints(self._draws)})


UNPICKLERS["mix"] = Mix


def _check_classes(parts: Iterable[Dataset]) -> None:
    """Raise unless each label means one class in all parts. A part may lack the last classes, or have none."""
    classed = [stored for part in parts for stored in part.stored_parts() if hasattr(stored, "classes")]
    if not classed:
        return
    fullest = max(classed, key=lambda part: len(part.classes))
    classes = fullest.classes
    for part in classed:
        for label, (ours, theirs) in enumerate(zip(classes, part.classes, strict=False)):
            if ours != theirs:
                raise ConfigError(
                    f"cannot mix datasets whose classes disagree: label {label} is {ours!r} in {fullest!r}, and "
                    f"{theirs!r} in {part!r}. Open each with the same classes=[...], a list of all their classes"
                )


def mix(parts: Iterable[tuple[Dataset, float]]) -> Dataset:
    """Blend `parts`, which are `(dataset, weight)` pairs, into one dataset whose samples follow those weights.

    An epoch is just long enough to hold every sample once. The other datasets repeat as their weights need.
    """
    weighted: list[tuple[Dataset, Fraction]] = []
    for pair in parts:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Dataset)):
            raise ConfigError(f"mix takes (dataset, weight) pairs, with datasets from tiercache.dataset, not {pair!r}")
        data, weight = pair
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf or (weight and not len(data)):
            raise ConfigError(
                f"the weight of {data!r} cannot be {weight!r}: use a positive number, or 0 to leave it out"
            )
        if weight:
            weighted.append((data, Fraction(repr(float(weight)))))
    if not weighted:
        raise ConfigError("mix needs at least one dataset with a positive weight")
    _check_classes(data for data, _ in weighted)
    scale = max(len(data) / weight for data, weight in weighted)
    draws = [round(scale * weight) for _, weight in weighted]
    if sum(draws) > _MAX_SAMPLES:
        raise ConfigError(f"these weights make an epoch of {sum(draws):.3g} samples: raise the smallest")
    return Mix([data for data, _ in weighted], draws)
