"""A dataset of objects in a store: a manifest, read by its format."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._base.units import GIB
from tiercache._client.cache import Cache
from tiercache._datasets.base import Dataset
from tiercache._formats import registry
from tiercache._formats.base import Format
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Manifest
from tiercache._formats.narrowing import narrowed
from tiercache._order.layout import Layout
from tiercache._order.shards import Shards

# Up to here the whole of a lazily indexed dataset is about one shuffle window.
SMALL_DATASET_BYTES = GIB

Reopener = Callable[[], tuple[Any, ...]]


class Stored(Dataset):
    """A dataset that was opened from URLs. `reopener` returns what a pickle needs, beside the fingerprint."""

    def __init__(self, cache: Cache, file: ArrayFile, reopener: Reopener) -> None:
        self.cache, self._reopener = cache, reopener
        self.manifest = manifest = Manifest(file)
        self.format = registry.named(file.meta["format"])(manifest, cache.client)
        self.fingerprint = file.meta["fingerprint"]
        self.loads_what_it_locates, self.gathers = self.format.loads_what_it_locates, self.format.gathers
        self.whole_field, self.tokens_per_sample = self.format.whole_field, self.format.tokens_per_sample
        self.array_field = self.format.array_field
        self._narrowed: dict[str, Format | None] = {}
        # A shard that is fetched whole, for its scan or its scattered samples, should be used up while it is here.
        fetches_whole = self.format.is_lazy or self.format.is_scattered
        self.prefers_whole_objects = fetches_whole and manifest.table.size_bytes > SMALL_DATASET_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("stored", *self._reopener(), self.fingerprint)

    def __repr__(self) -> str:
        return f"<tiercache.Dataset of {len(self):,} {self.format.name} samples in {self.manifest.table.dataset}>"

    def __len__(self) -> int:
        return self.manifest.samples

    @property
    def classes(self) -> list[str]:
        if "classes" not in self.manifest.meta:
            raise AttributeError(f"a {self.format.name} dataset has no classes: only imagefolder does")
        return list(self.manifest.meta["classes"])

    @property
    def skipped(self) -> list[str]:
        return list(self.manifest.meta["skipped"])

    def loaded_bytes(self) -> int:
        return self.format.loaded_bytes

    def is_seeded(self) -> bool:
        return self.format.is_seeded or super().is_seeded()

    def decoded_sizes(self) -> dict[Dataset, int]:
        return super().decoded_sizes() | ({self: size} if (size := self.format.decoded_bytes()) else {})

    def layout(self, whole_objects: bool) -> Layout:
        return self.format.layout(whole_objects)

    def shards(self) -> Shards | None:
        return self._shards

    @cached_property
    def _shards(self) -> Shards:
        manifest = self.manifest
        return Shards(
            manifest.objects.portable_digests()[:, 0], manifest.starts, None, manifest.meta.get("classes", ())
        )

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return self.format.locate(indices, run_ends, exact)

    def load(self, indices: Ints, read: Read) -> Columns:
        return self.format.load(indices, self.format.inflating(read))

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        if name == "__key__" and not registry.is_table(self.format.name):
            return {name: self.keys_at(indices)}
        if self.whole_field:
            return super().load_field(name, indices, read)
        if name not in self._narrowed:
            self._narrowed[name] = narrowed(self.cache, self.format, name)
        format = self._narrowed[name]
        return format.load_field(name, indices, format.inflating(read)) if format else {}

    def source_state(self) -> object:
        manifest = self.manifest
        return None if manifest.is_signed else [self.cache.client.endpoints(manifest.objects), manifest.file.digest]

    def keys_at(self, indices: Ints) -> list[str]:
        return self.format.keys(indices)

    def to_file(self) -> ArrayFile:
        return self.manifest.file


def stored_parts(data: Dataset) -> Iterator[Stored]:
    return (part for part in data.stored_parts() if isinstance(part, Stored))
