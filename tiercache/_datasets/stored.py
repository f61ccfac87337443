"""A dataset of objects in a store: a manifest, read by its format."""

from collections.abc import Callable
from typing import Any

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._base.units import GIB
from tiercache._client.cache import Cache
from tiercache._datasets.base import Dataset
from tiercache._formats import registry
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Manifest
from tiercache._order.layout import Layout

# Up to here the whole of a lazily indexed dataset is about one shuffle window.
SMALL_DATASET_BYTES = GIB

Reopener = tuple[Callable[..., Dataset], tuple[Any, ...]]


class Stored(Dataset):
    """`reopener` is a function and its arguments that, given the fingerprint too, open it again."""

    def __init__(self, cache: Cache, file: ArrayFile, reopener: Reopener) -> None:
        self._cache, self._reopener = cache, reopener
        self._manifest = manifest = Manifest(file)
        self._format = registry.named(file.meta["format"])(manifest, cache._connector)
        self._fingerprint = file.meta["fingerprint"]
        self._loads_what_it_locates, self._gathers = self._format.loads_what_it_locates, self._format.gathers
        self._whole_field = self._format.whole_field
        # A shard that is fetched whole, for its scan or its scattered samples, should be used up while it is here.
        fetches_whole = self._format.is_lazy or self._format.is_scattered
        self._prefers_whole_objects = fetches_whole and manifest.table.size_bytes > SMALL_DATASET_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopener[0], (*self._reopener[1], self._fingerprint)

    def __repr__(self) -> str:
        return f"<tiercache.Dataset of {len(self):,} {self._format.name} samples in {self._manifest.table.dataset}>"

    def __len__(self) -> int:
        return self._manifest.samples

    @property
    def classes(self) -> list[str]:
        if "classes" not in self._manifest.meta:
            raise AttributeError(f"a {self._format.name} dataset has no classes: only imagefolder does")
        return list(self._manifest.meta["classes"])

    @property
    def skipped(self) -> list[str]:
        return list(self._manifest.meta["skipped"])

    def _layout(self, whole_objects: bool) -> Layout:
        return self._format.layout(whole_objects)

    def _locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return self._format.locate(indices, run_ends, exact)

    def _load(self, indices: Ints, read: Read) -> Columns:
        return self._format.load(indices, self._format.inflating(read))

    def _keys(self, indices: Ints) -> list[str]:
        return self._format.keys(indices)

    def _to_file(self) -> ArrayFile:
        return self._manifest.file
