"""Datasets blended by weight.

Each part is drawn a fixed number of times: whole passes over it, then a thinned one. The draws of all
parts are interleaved evenly, by arithmetic alone, so a mix holds nothing for each sample. That numbers
its samples. A shuffle chooses among those numbers in its own way: see `_order/mixed.py`.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns, as_objects, scattered
from tiercache._base.ranges import Ints, ints, scaled, starts_of
from tiercache._base.strings import Strings
from tiercache._datasets.base import UNPICKLERS, Dataset, SampleSource
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order import seeding
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError

_MAX_BLOCKS = 1 << 22
_MAX_SAMPLES = 1 << 48


class Source(NamedTuple):
    """A dataset in a mix, with its draws in an epoch. `name` is its path through named mixes, and `label` the first."""

    name: str
    label: str
    data: SampleSource
    draws: int
    path: tuple[tuple["Mix", int], ...] = ()
    """Each mix that it is in, from the innermost, and the number that it has there."""


class _Named(dict[str, Dataset]):
    def __missing__(self, name: str) -> Dataset:
        known = (
            f"its sources are {', '.join(self)}" if self else "its sources have no names, since it was given no dict"
        )
        raise _UnknownSourceError(f"this mix has no source {name!r}: {known}")


class _UnknownSourceError(ConfigError, KeyError):
    __str__ = ConfigError.__str__  # without the quotes that a KeyError adds


class Mix(Dataset):
    def __init__(self, parts: Sequence[Dataset], draws: Sequence[int], names: Sequence[str] = ()) -> None:
        self._datasets, self._draws, self._names = list(parts), list(draws), list(names)
        self._starts = starts_of(ints(draws))
        self.cache = parts[0].cache
        self.prefers_whole_objects = any(part.prefers_whole_objects for part in parts)
        self.fingerprint = manifest.digest("mix", [part.fingerprint for part in parts], self._draws)
        self.array_field = parts[0].array_field if len({part.array_field for part in parts}) == 1 else None
        if all(tokens := [part.tokens_per_sample or 0 for part in parts]):
            self.tokens_per_sample = float(np.average(tokens, weights=draws))

    @classmethod
    def from_file(cls, file: ArrayFile, parts: Sequence[Dataset]) -> "Mix":
        names = Strings.load(file.arrays, "names") if "names.starts" in file.arrays else ()
        return cls(parts, file.arrays["draws"].tolist(), list(names))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("mix", self._datasets, self._draws, self._names)

    def __repr__(self) -> str:
        lines = (
            f"\n  {name}: {draws / len(self):.2%} of the samples, {draws / len(part):,.2f}x in an epoch"
            for name, part, draws in zip(self._names or self._datasets, self._datasets, self._draws, strict=True)
        )
        return f"<a mix of {len(self):,} samples from{''.join(lines)}>"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def parts(self) -> list[Dataset]:
        return self._datasets

    @property
    def sources(self) -> Mapping[str, Dataset]:
        return _Named(zip(self._names, self._datasets, strict=False))

    def all_sources(self, is_flat: bool) -> list[Source]:
        """Return its parts. With `is_flat`, a part that is a mix gives way to that mix's own sources."""
        found = []
        for number, (part, draws) in enumerate(zip(self._datasets, self._draws, strict=True)):
            name, step = self._names[number] if self._names else "", (self, number)
            if not (is_flat and isinstance(part, Mix)):
                found.append(Source(name, name, part, draws, (step,)))
                continue
            inner = part.all_sources(True)
            shares = np.diff(scaled(starts_of(ints([one.draws for one in inner])), draws, len(part))).tolist()
            for one, share in zip(inner, shares, strict=True):
                path = "/".join(filter(None, (name, one.name)))
                found.append(Source(path, name or one.label, one.data, share, (*one.path, step)))
        return found

    def place_in(self, number: int, indices: Ints, turns: Ints) -> Ints:
        """Return the places here of a part's samples. The passes take turns among an epoch's whole copies of it."""
        size = len(self._datasets[number])
        places: Ints = self._starts[number] + self._part_layouts[number].place_of(indices)
        return places + turns % copies * size if (copies := self._draws[number] // size) > 1 else places

    def _split(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each part that has any of these samples, with their positions here and their draws from it."""
        positions, left = np.arange(len(indices)), len(self)
        for number, draws in enumerate(self._draws):
            before = scaled(indices, draws, left)
            ours = indices * draws - before * left >= left - draws  # the products may wrap, but not their difference
            if len(chosen := np.flatnonzero(ours)):
                yield number, positions[chosen], before[chosen]
            positions, indices, left = positions[others := ~ours], (indices - before)[others], left - draws

    def _split_places(self, places: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield what `_split` does, from the samples' places, which takes less arithmetic."""
        owners = (self._starts.searchsorted(places, "right") - 1).astype(np.min_scalar_type(len(self._draws)))
        order, edges = owners.argsort(kind="stable"), starts_of(np.bincount(owners)).tolist()
        for number, (first, end) in enumerate(itertools.pairwise(edges)):
            if first < end:
                yield number, order[first:end], places[order[first:end]] - self._starts[number]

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
            places[thinned] = scaled(places[thinned], size, extra)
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
            layouts.append(layout.thinned(scaled(layout.sample_starts, extra, len(part), len(part) - 1)))
        return replace(Layout.join(layouts), index_at=self.index_at, place_of=self._place_of)

    def index_at(self, places: Ints) -> Ints:
        """Return the index of each place, which is the inverse of `_split`."""
        parts = {number: (positions, draws) for number, positions, draws in self._split_places(places)}
        values, order, later = np.empty_like(places), np.empty_like(places), len(places)
        for number in reversed(range(max(parts, default=-1) + 1)):
            left, share = len(self) - int(self._starts[number]), self._draws[number]
            if left * left < 1 << 63 and later < len(values):  # in place, it takes a third of the time
                values[later:] *= left
                values[later:] //= left - share
            elif later < len(values):
                values[later:] = scaled(values[later:], left, left - share)
            if number in parts:
                own = slice(later - len(parts[number][0]), later)
                order[own], values[own] = parts[number][0], scaled(parts[number][1] + 1, left, share, -1)
                later = own.start
        indices = np.empty_like(values)
        indices[order] = values
        return indices

    def _place_of(self, indices: Ints) -> Ints:
        places = np.empty_like(indices)
        for number, positions, draws in self._split(indices):
            places[positions] = self._starts[number] + draws
        return places

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        end_places = None if run_ends is None else self._place_of(run_ends.reshape(-1)).reshape(2, -1)
        return self._located(self._split(indices), end_places, exact)

    def look_up(self, indices: Ints, places: Ints | None) -> tuple[list[Located], Columns]:
        """Return where exactly samples are stored, and their `labels`. Knowing their `places` saves time."""
        parts = list(self._split(indices) if places is None else self._split_places(places))
        return self._located(parts, None, True), self._labels(parts, len(indices))

    def _located(self, parts: Iterable[tuple[int, Ints, Ints]], end_places: Ints | None, exact: bool) -> list[Located]:
        found = []
        for number, positions, draws in parts:
            ends = None
            if end_places is not None:
                ends = self._drawn(number, end_places[:, positions].reshape(-1) - self._starts[number]).reshape(2, -1)
            with seeding.narrowed(positions):
                theirs = self._datasets[number].locate(self._drawn(number, draws), ends, exact)
            for located in theirs:
                located.wanted.ranges.tags = positions[located.wanted.ranges.tags]
                found.append(located)
        return found

    def load(self, indices: Ints, read: Read) -> Columns:
        parts = list(self._split(indices))
        columns = self._gathered(parts, len(indices), lambda part, own: part.load(own, read))
        return columns | self._labels(parts, len(indices)) if self._names else columns

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        if name == "__source__":
            return self.labels(indices)
        return self._gathered(self._split(indices), len(indices), lambda part, own: part.load_field(name, own, read))

    def keys_at(self, indices: Ints) -> list[str]:
        keys = self._gathered(self._split(indices), len(indices), lambda part, own: {"": part.keys_at(own)})
        return list(keys.get("", []))

    def labels(self, indices: Ints) -> Columns:
        return self._labels(self._split(indices), len(indices))

    def source_names(self) -> list[str]:
        return self._names + super().source_names()

    def _gathered(
        self, parts: Iterable[tuple[int, Ints, Ints]], count: int, load: Callable[[Dataset, Ints], Columns]
    ) -> Columns:
        loaded = []
        for number, positions, draws in parts:
            with seeding.narrowed(positions):
                loaded.append((positions, load(self._datasets[number], self._drawn(number, draws))))
        return scattered(loaded, count)

    def _labels(self, parts: Iterable[tuple[int, Ints, Ints]], count: int) -> Columns:
        if not self._names:
            return self._gathered(parts, count, lambda part, own: part.labels(own)) if self.source_names() else {}
        owners = np.empty(count, np.int64)
        for number, positions, _ in parts:
            owners[positions] = number
        return {"__source__": as_objects(self._names)[owners].tolist()}

    def to_file(self) -> ArrayFile:
        arrays = {"draws": ints(self._draws)} | (Strings.of(self._names).store("names") if self._names else {})
        return manifest.composite("mix", [part.to_file() for part in self._datasets], arrays)


class Indexer:
    """Translates the indices of a mix's `sources`, at any depth, to the mix's own."""

    def __init__(self, data: Mix, sources: Sequence[Source]) -> None:
        self._sources, self.index_at = sources, data.index_at

    def place_in(self, source: int, indices: Ints, turns: Ints) -> Ints:
        *inner, (outer, number) = self._sources[source].path
        for data, at in inner:
            indices = data.index_at(data.place_in(at, indices, turns))
        return outer.place_in(number, indices, turns)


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


def _tokenizers(data: Dataset) -> Iterator[Any]:
    """Yield the tokenizers that counted its documents, through any selections and mixes."""
    if tokenizer := getattr(getattr(data, "encoder", None), "tokenizer", None):
        yield tokenizer
    for part in data.parts():
        yield from _tokenizers(part)


def _check_tokenizers(names: Sequence[str], parts: Sequence[Dataset]) -> None:
    """Raise unless an id means one token in all packed parts. Files of ids do not say what made them."""
    users: dict[str, str] = {}
    for name, part in zip(names, parts, strict=True):
        for tokenizer in _tokenizers(part) if part.tokens_per_sample else ():
            users.setdefault(tokenizer.facts.digest, f"the source {name or part!r} has {tokenizer}")
    if len(users) > 1:
        raise ConfigError(
            f"cannot mix sequences that different tokenizers made: {', and '.join(users.values())}. "
            "Pack all sources with the model's tokenizer"
        )


def _weighted(parts: Any) -> Iterator[tuple[str, Dataset, Fraction]]:
    """Check what `mix` was given, and yield the name, dataset and weight of each source that it has a weight for."""
    is_named = isinstance(parts, Mapping)
    if isinstance(parts, Dataset | str) or not isinstance(parts, Iterable):
        raise ConfigError(f"mix takes a list or a dict of (dataset, weight) pairs, not {parts!r}")
    for name, pair in parts.items() if isinstance(parts, Mapping) else (("", pair) for pair in parts):
        if is_named and not (isinstance(name, str) and name):
            raise ConfigError(f'a source cannot be named {name!r}: write mix({{"web": (web, 0.7), ...}})')
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Dataset)):
            raise ConfigError(
                f"mix takes (dataset, weight) pairs, with datasets from tiercache.dataset, not {pair!r}"
                + f" for the source {name!r}" * is_named
            )
        data, weight = pair
        called = f"the source {name!r}" if is_named else repr(data)
        is_number = (
            isinstance(weight, numbers.Real | Decimal) and not isinstance(weight, bool) and not math.isnan(weight)
        )
        if not is_number or not 0 <= weight < math.inf:
            fault = "not a number" if not is_number else "negative" if weight < 0 else "infinite"
            raise ConfigError(
                f"the weight of {called} cannot be {weight!r}, which is {fault}: "
                "use a positive number, or 0 to leave it out"
            )
        if weight and not len(data):
            raise ConfigError(f"{called} has no samples, so its weight cannot be {weight!r}: use 0 to leave it out")
        if weight:
            yield name, data, Fraction(repr(float(weight)))


def mix(parts: Iterable[tuple[Dataset, float]] | Mapping[str, tuple[Dataset, float]]) -> Dataset:
    """Blend `parts`, which are `(dataset, weight)` pairs, into one dataset whose samples follow those weights.

    With a dict of pairs the sources have names, and each sample has its `__source__`. Packed sequences weigh by tokens.
    An epoch has as many samples as it takes to hold every source once. The other sources repeat as their weights need.
    """
    if not (weighted := list(_weighted(parts))):
        raise ConfigError("mix needs at least one dataset with a positive weight")
    names, datasets, weights = (list(column) for column in zip(*weighted, strict=True))
    _check_classes(datasets)
    _check_tokenizers(names, datasets)
    if all(tokens := [data.tokens_per_sample or 0 for data in datasets]):
        weights = [weight / Fraction(count) for weight, count in zip(weights, tokens, strict=True)]
    scale = max(len(data) / weight for data, weight in zip(datasets, weights, strict=True))
    draws = [round(scale * weight) for weight in weights]
    if sum(draws) > _MAX_SAMPLES:
        raise ConfigError(f"these weights make an epoch of over {_MAX_SAMPLES:.3g} samples: raise the smallest")
    return Mix(datasets, draws, names if any(names) else ())
