"""What every dataset offers to users, and to the loader."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns, samples_of
from tiercache._base.ranges import Ints, ints
from tiercache._base.version import __version__
from tiercache._client.cache import Cache
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._datasets import fields
from tiercache._datasets.saving import write_manifest
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order import seeding
from tiercache._order.layout import Layout
from tiercache._order.shards import Shards
from tiercache.errors import ConfigError

_KEY_BLOCK = 4096

UNPICKLERS: dict[str, Callable[..., "Dataset"]] = {}
"""The function that rebuilds each kind of dataset from its pickle. The module of each kind adds its own."""


class OutOfRangeError(ConfigError, IndexError):
    """Also an IndexError, which is how Python knows where a sequence ends."""


class NotAnIndexError(ConfigError, TypeError):
    """Also a TypeError, as a list raises."""


def checked_indices(indices: Any, length: int) -> Ints:
    """Indices within a dataset, with negative ones counted from its end."""
    if isinstance(indices, slice):
        indices = range(length)[indices]
    if isinstance(indices, range):
        array = np.arange(indices.start, indices.stop, indices.step)
    elif not isinstance(indices, Iterable):
        raise ConfigError(f"indices must be a sequence of whole numbers, not {indices!r}")
    else:
        array = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if array.dtype == bool and array.ndim == 1:
        if len(array) != length:
            raise ConfigError(
                f"the mask has length {len(array)}, but the dataset has {length} samples: give one flag each"
            )
        return np.flatnonzero(array)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise ConfigError(f"indices must be a flat sequence of whole numbers, not {array.dtype} of shape {array.shape}")
    if len(array) and not -length <= int(array.min()) <= int(array.max()) < length:
        worst = array.max() if int(array.max()) >= length else array.min()
        raise OutOfRangeError(f"there is no sample {worst}: the dataset has {length}")
    array = ints(array)
    return np.where(array < 0, array + length, array)


def _read_nothing(wanted: Wanted, sink: Sink) -> None:
    sink.start(wanted.ranges.lengths)


class SampleSource(ABC):
    """What the loader needs of a dataset, ours or a user's."""

    cache: Cache | None
    """None for a source that does not say what it reads."""
    fingerprint: str
    """Equal for sources with the same samples in the same order."""
    prefers_whole_objects = False
    loads_what_it_locates = False
    """Whether loading samples is one read, of the very ranges that `locate` gives."""
    gathers = False
    """Whether it copies many samples in one call, without the GIL."""
    whole_field: str | None = None
    """The field whose value is a sample's one range as it is, where the others need no reading."""
    tokens_per_sample: float | None = None
    """The mean of the tokens in a sample that are not padding, where samples are rows of tokens."""
    array_field: tuple[str, np.dtype[Any]] | None = None
    """The name and type of a sample's only field, apart from `labels`, where that is its one range as an array."""

    @abstractmethod
    def __len__(self) -> int: ...

    def loaded_bytes(self) -> int:
        """Return the size of a loaded sample where that is far more than what is read for it, and otherwise 0."""
        return 0

    def is_seeded(self) -> bool:
        """Say whether some samples' ranges depend on their seeds. See `seeding`."""
        return False

    @abstractmethod
    def layout(self, whole_objects: bool) -> Layout: ...

    def shards(self) -> Shards | None:
        """Return its objects, if the samples and the runs of each stay the same when others are added."""
        return None

    @abstractmethod
    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        """Where samples are stored. `run_ends` has two rows: the first and last index of each one's run.

        Unless it must be `exact`, it does no I/O, and guesses what only reading would tell.
        """

    @abstractmethod
    def keys_at(self, indices: Ints) -> list[str]: ...


class Keys(Sequence[str]):
    """The samples' keys, made when they are asked for. It may also be called, like a dict's."""

    def __init__(self, data: "Dataset") -> None:
        self._data = data

    def __call__(self) -> "Keys":
        return self

    def __len__(self) -> int:
        return len(self._data)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._data.keys_at(checked_indices(index, len(self)))
        return self._data.keys_at(checked_indices([operator.index(index)], len(self)))[0]

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _KEY_BLOCK):
            yield from self[first : first + _KEY_BLOCK]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{len(self)} keys: {', '.join(map(repr, self[:3]))}{', ...' if len(self) > 3 else ''}>"


class Dataset(SampleSource):
    """A sequence of samples, each a dict, with `len` and `[i]`. Get one from `tiercache.dataset` or `tiercache.mix`.

    It is safe across threads and forks, and its pickle is small and holds no credentials.
    """

    cache: Cache
    is_in_memory = False

    @abstractmethod
    def load(self, indices: Ints, read: Read) -> Columns: ...

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        """Load as little as gives this field. The result lacks it if all of these samples do."""
        return self.load(indices, read if self.whole_field in (None, name) else _read_nothing)

    def labels(self, indices: Ints) -> Columns:
        """Return the `__source__` of these samples, if a mix names it."""
        return {}

    def source_names(self) -> list[str]:
        """Return the names in all the mixes that it is made of, which its fingerprint leaves out."""
        return [name for part in self.parts() for name in part.source_names()]

    def field_names(self) -> list[str]:
        """Return the fields of the first sample."""
        return list(self.load(ints([0]), _read_nothing if self.whole_field else self.read_now))

    def source_state(self) -> object:
        """Return what else than the fingerprint decides an opened dataset's values, or None if they are secret."""
        return ""

    def kept(self, recipe: object, make: Callable[[], ArrayFile]) -> tuple[str, ArrayFile]:
        """Return a file that one process of the node makes from these samples, and its name in the metadata store."""
        states = [part.source_state() for part in self.stored_parts()] + [*self.source_names()]
        name = f"computed {__version__} {manifest.digest(self.fingerprint, states, recipe)}"
        return name, make() if None in states else self.cache.client.get_or_make_metadata(name, make)

    @abstractmethod
    def to_file(self) -> ArrayFile: ...

    @classmethod
    def from_pickle(cls, kind: str, *arguments: Any) -> "Dataset":
        """Rebuild a dataset. Pickles call this, so that they name no private module. Use `pickle.loads` yourself."""
        return UNPICKLERS[kind](*arguments)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            number = operator.index(index)
        except TypeError:
            raise NotAnIndexError(f"{index!r} is not a whole number: for several samples, use select()") from None
        return self.__getitems__([index if isinstance(index, seeding.SeededIndex) else number])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """Several samples, in one round trip."""
        chosen = checked_indices(indices, len(self))
        with seeding.of_indices(indices if isinstance(indices, list) else ()):
            return samples_of(self.load(chosen, self.read_now), len(chosen)) if len(chosen) else []

    def read_now(self, wanted: Wanted, sink: Sink) -> None:
        self.cache.client.read(wanted, sink)

    def parts(self) -> list["Dataset"]:
        """The datasets that it is made of."""
        return []

    def loaded_bytes(self) -> int:
        return max((part.loaded_bytes() for part in self.parts()), default=0)

    def is_seeded(self) -> bool:
        return any(part.is_seeded() for part in self.parts())

    def decoded_sizes(self) -> dict["Dataset", int]:
        """Return about how much derived data the samples are read from, for each of `stored_parts` that has any."""
        return {stored: size for part in self.parts() for stored, size in part.decoded_sizes().items()}

    def walk(self) -> Iterator["Dataset"]:
        """Yield it, and the datasets that it is made of, at any depth."""
        yield self
        for part in self.parts():
            yield from part.walk()

    def stored_parts(self) -> Iterator["Dataset"]:
        """The opened datasets that its samples come from, through any selections and mixes."""
        if not self.parts():
            yield self
        for part in self.parts():
            yield from part.stored_parts()

    @property
    def keys(self) -> Keys:
        """The samples' keys, as a sequence of strings that are made when they are asked for."""
        return Keys(self)

    @property
    def classes(self) -> list[str]:
        """The class names of images or videos in class folders, by label."""
        lists = [part.classes for part in self.parts()]
        longest = max(lists, key=len)
        if any(classes != longest[: len(classes)] for classes in lists):
            raise AttributeError("the datasets of this mix have different classes")
        return longest

    @property
    def sources(self) -> Mapping[str, "Dataset"]:
        """The datasets of a mix, by their names."""
        raise AttributeError("only a mix has sources")

    @property
    def skipped(self) -> list[str]:
        """A sentence for each object or sample that was left out, as by `on_error="skip"`, with the reason."""
        return [problem for part in self.parts() for problem in part.skipped]

    def column(self, name: str, decode: Callable[[Any], Any] | None = None) -> NDArray[Any]:
        """Return the field `name` of every sample as a NumPy array, with `decode` applied to each value.

        It fetches only that field where the format and the price allow, and the node keeps it. Numbers give a numeric
        array, with NaN where a sample has none. Anything else gives an array of objects.
        """
        return fields.column(self, name, decode)

    def select(self, indices: Iterable[int] | Iterable[str] | slice) -> "Dataset":
        """Return a dataset of the samples at `indices`, in that order. A slice, a boolean mask or keys work too."""
        return self._selected(checked_indices(self._without_keys(indices), len(self)))

    def _without_keys(self, chosen: Any) -> Any:
        """Return the indices of the samples if `chosen` are their keys, and otherwise what was chosen."""
        if isinstance(chosen, str):
            raise ConfigError(f"select takes several keys or indices, not one: write [{chosen!r}]")
        if isinstance(chosen, range) or not isinstance(chosen, Iterable):
            return chosen
        values = np.asarray(chosen) if hasattr(chosen, "__array__") else list(chosen)
        if not (getattr(values, "ndim", 1) == 1 and len(values) and all(isinstance(value, str) for value in values)):
            return values
        indices = fields.indices_of(list(map(str, values)), self.keys)
        return np.sort(indices) if isinstance(chosen, set | frozenset) else indices  # a set's order varies by process

    def _selected(self, indices: Ints) -> "Dataset":
        return Selection(self, indices)

    def save(self, url: str | os.PathLike[str]) -> None:
        """Write a manifest to the path or URL `url`, from which `tiercache.dataset` opens exactly these samples."""
        write_manifest(self.cache, self.to_file(), os.fspath(url))


class Selection(Dataset):
    """Some of another dataset's samples, as `Dataset.select` returns them."""

    def __init__(self, base: Dataset, indices: Ints) -> None:
        self.base, self.indices = base, indices
        self.cache, self.prefers_whole_objects = base.cache, base.prefers_whole_objects
        self.loads_what_it_locates, self.gathers = base.loads_what_it_locates, base.gathers
        self.whole_field, self.tokens_per_sample = base.whole_field, base.tokens_per_sample
        self.array_field = base.array_field
        self.fingerprint = manifest.digest("selection", base.fingerprint, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        indices, steps = self.indices, np.unique(np.diff(self.indices))
        if len(steps) == 1 and steps[0]:
            return operator.methodcaller("select", range(indices[0], indices[-1] + steps[0], steps[0])), (self.base,)
        return operator.methodcaller("select", indices.astype(np.min_scalar_type(len(self.base)))), (self.base,)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self.base!r}>"

    def __len__(self) -> int:
        return len(self.indices)

    def _selected(self, indices: Ints) -> Dataset:
        return Selection(self.base, self.indices[indices])

    def parts(self) -> list[Dataset]:
        return [self.base]

    def layout(self, whole_objects: bool) -> Layout:
        """Samples that share a run of the base share one here, whatever order they were selected in."""
        base = self.base.layout(whole_objects)
        size_bytes = base.size_bytes * len(self) // max(1, base.samples)
        if base.is_singles or not len(self):
            return Layout.of_singles(len(self), size_bytes)
        positions = base.place_of(self.indices)
        order = positions.argsort(kind="stable")
        runs, counts = np.unique(base.run_at(positions), return_counts=True)
        starts, ends = base.bounds(runs)
        dense = base.dense and 2 * len(self) >= (ends - starts).sum()
        return Layout(counts, np.ones_like(counts), size_bytes, bool(dense), order.take, order.argsort().take)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return self.base.locate(self.indices[indices], None if run_ends is None else self.indices[run_ends], exact)

    def load(self, indices: Ints, read: Read) -> Columns:
        return self.base.load(self.indices[indices], read)

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        return self.base.load_field(name, self.indices[indices], read)

    def labels(self, indices: Ints) -> Columns:
        return self.base.labels(self.indices[indices])

    def keys_at(self, indices: Ints) -> list[str]:
        return self.base.keys_at(self.indices[indices])

    def to_file(self) -> ArrayFile:
        return manifest.composite("selection", [self.base.to_file()], {"indices": self.indices})
