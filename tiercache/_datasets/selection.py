"""Some of another dataset's samples."""

from collections.abc import Iterable
from operator import methodcaller
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._datasets.base import Dataset, checked_indices
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order.layout import Layout


class Selection(Dataset):
    def __init__(self, base: Dataset, indices: Ints) -> None:
        self._base, self._indices = base, indices
        self.cache, self.prefers_whole_objects = base.cache, base.prefers_whole_objects
        self.loads_what_it_locates, self.gathers = base.loads_what_it_locates, base.gathers
        self.whole_field = base.whole_field
        self.fingerprint = manifest.digest("selection", base.fingerprint, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        indices, steps = self._indices, np.unique(np.diff(self._indices))
        if len(steps) == 1 and steps[0]:
            return methodcaller("select", range(indices[0], indices[-1] + steps[0], steps[0])), (self._base,)
        return methodcaller("select", indices.astype(np.min_scalar_type(len(self._base)))), (self._base,)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self._base!r}>"

    def __len__(self) -> int:
        return len(self._indices)

    def select(self, indices: Iterable[int] | slice) -> Dataset:
        return Selection(self._base, self._indices[checked_indices(indices, len(self))])

    def parts(self) -> list[Dataset]:
        return [self._base]

    def layout(self, whole_objects: bool) -> Layout:
        """Samples that share a run of the base share one here, whatever order they were selected in."""
        base = self._base.layout(whole_objects)
        size_bytes = base.size_bytes * len(self) // max(1, base.samples)
        if base.is_singles or not len(self):
            return Layout.of_singles(len(self), size_bytes)
        places = base.place_of(self._indices)
        order = places.argsort(kind="stable")
        runs, counts = np.unique(base.run_at(places), return_counts=True)
        starts, ends = base.bounds(runs)
        dense = base.dense and 2 * len(self) >= (ends - starts).sum()
        return Layout(counts, np.ones_like(counts), size_bytes, bool(dense), order.take, order.argsort().take)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return self._base.locate(self._indices[indices], None if run_ends is None else self._indices[run_ends], exact)

    def load(self, indices: Ints, read: Read) -> Columns:
        return self._base.load(self._indices[indices], read)

    def keys_at(self, indices: Ints) -> list[str]:
        return self._base.keys_at(self._indices[indices])

    def to_file(self) -> ArrayFile:
        return manifest.composite("selection", [self._base.to_file()], {"indices": self._indices})
