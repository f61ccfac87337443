"""Samples with objects attached to them, as `files=` gives.

The manifest is a table of those objects, with each sample's row in it for each field, and it holds the manifest of the
samples themselves. Where they are small rows of a table it holds their values too, so that a batch reads only files.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.column_arrays import StoredColumns
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, ints
from tiercache._base.strings import Strings
from tiercache._base.units import MIB
from tiercache._client.cache import Cache
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.stored import Reopener, Stored
from tiercache._formats.located import Located, Read
from tiercache._formats.templates import KEY
from tiercache._order.layout import Layout

# Samples that fit in one shuffle window, or that are small beside their files, do not constrain the order.
_SMALL_BYTES, _SMALL_SHARE = 512 * MIB, 1 / 16


class Attached(Stored):
    """The samples of `base`, each with an object of `manifest.objects` for each field, at its `file_rows`.

    `base` is given with all of its samples, and kept without those that lack a file.
    """

    def __init__(self, cache: Cache, file: ArrayFile, reopener: Reopener, base: Dataset) -> None:
        super().__init__(cache, file, reopener)
        self._kept: Ints | None = file.arrays.get("kept")
        self.base = base if self._kept is None else Selection(base, self._kept)
        self.file_rows: dict[str, Ints] = dict(zip(file.meta["fields"], file.arrays["file_rows"], strict=True))
        self._values = StoredColumns(file.arrays) if StoredColumns.are_in(file.arrays) else None
        self._key_field: str | None = file.meta["key_field"]
        self.reads_base = self._values is None and not base.is_in_memory
        self.loads_what_it_locates = not self.reads_base and len(self.file_rows) == 1
        self.whole_field = next(iter(self.file_rows)) if self.loads_what_it_locates else None
        self.prefers_whole_objects = base.prefers_whole_objects and self._follows_base

    def __repr__(self) -> str:
        return f"<{self.base!r} with the files {', '.join(self.file_rows)}>"

    def __len__(self) -> int:
        return len(self.base)

    def parts(self) -> list[Dataset]:
        return [self.base]

    def stored_parts(self) -> Iterator[Dataset]:
        yield self
        yield from self.base.stored_parts()

    @property
    def classes(self) -> list[str]:
        return self.base.classes

    @property
    def skipped(self) -> list[str]:
        return [*self.base.skipped, *Strings.load(self.manifest.arrays, "missing")]

    @cached_property
    def _base_layout(self) -> Layout:
        return self.base.layout(False)

    @cached_property
    def _follows_base(self) -> bool:
        """Whether the order keeps to the runs of the base. Otherwise each sample is shuffled by itself."""
        small_bytes = max(_SMALL_BYTES, self.manifest.table.size_bytes * _SMALL_SHARE)
        return self.reads_base and self._base_layout.size_bytes > small_bytes

    def layout(self, whole_objects: bool) -> Layout:
        size_bytes = self.manifest.table.size_bytes + (self._base_layout.size_bytes if self.reads_base else 0)
        if self._follows_base:
            return replace(self.base.layout(whole_objects), size_bytes=size_bytes)
        return Layout.of_singles(len(self), size_bytes)

    def loaded_bytes(self) -> int:
        return self.base.loaded_bytes()

    def shards(self) -> None:
        """Samples follow the rows, and not the files, so a state cannot be carried over to more of them."""

    def without(self, field: str) -> "Attached":
        """Return a view that neither locates nor loads this field's files."""
        view = object.__new__(Attached)
        vars(view).update(vars(self))
        view.file_rows = {name: rows for name, rows in self.file_rows.items() if name != field}
        view._key_field = None
        return view

    def _files(self, fields: list[str], indices: Ints) -> Wanted:
        rows = np.concatenate([ints([]), *(self.file_rows[field][indices] for field in fields)])
        return Wanted(self.manifest.table, self.manifest.objects.whole(rows))

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        files = self._files(list(self.file_rows), indices)
        files.ranges.tags %= max(1, len(indices))
        if not self.reads_base:
            return [Located(files)]
        if not self._follows_base:  # the order knows nothing of the base's runs, but they are still worth fetching
            layout = self._base_layout
            run_ends = np.stack(layout.run_ends(indices)) if layout.dense and not layout.is_singles else None
        return [Located(files), *self.base.locate(indices, run_ends, exact)]

    def _own_values(self, indices: Ints) -> Columns:
        assert self._values is not None
        return self._values.take(indices if self._kept is None else self._kept[indices])

    def _load_files(self, fields: list[str], indices: Ints, read: Read) -> Columns:
        if not fields:
            return {}
        read(self._files(fields, indices), sink := Slices())
        contents, count = sink.result(), len(indices)
        return {field: contents[number * count : (number + 1) * count] for number, field in enumerate(fields)}

    def load(self, indices: Ints, read: Read) -> Columns:
        columns = self._own_values(indices) if self._values else self.base.load(indices, read)
        if self._key_field:
            columns = {KEY: self.keys_at(indices), **columns}
        return columns | self._load_files(list(self.file_rows), indices, read)

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        if name in self.file_rows:
            return self._load_files([name], indices, read)
        if self._values and name in (columns := self._own_values(indices)):
            return columns
        return {KEY: self.keys_at(indices)} if name == KEY else self.base.load_field(name, indices, read)

    def field_names(self) -> list[str]:
        return list(dict.fromkeys([*[KEY] * bool(self._key_field), *self.base.field_names(), *self.file_rows]))

    def keys_at(self, indices: Ints) -> list[str]:
        if self._key_field is None:
            return self.base.keys_at(indices)
        urls = self.manifest.objects.urls.pick(self.file_rows[self._key_field][indices])
        return [url.removeprefix(self.manifest.root) for url in urls]
