"""LMDB environments. The manifest has every key and the range of its value, so no local copy is ever made."""

import functools
from dataclasses import replace

import numpy as np

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.strings import Strings
from tiercache._client.client import Client
from tiercache._formats import registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.common import tabular
from tiercache._formats.lmdb import pages
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._order.layout import Layout
from tiercache.errors import DatasetError


class Lmdb(Format):
    name = "lmdb"
    loads_what_it_locates = True
    whole_field = "data"

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self._keys = Strings.load(manifest.arrays, "keys")

    @classmethod
    def index(cls, job: Indexing) -> Index:
        files = registry.objects_of(job.found, cls.name)
        files = files.take(np.flatnonzero([url.rpartition("/")[2] != "lock.mdb" for url in files.urls]))
        if not len(files):
            raise DatasetError(f"{job.found.description} has no data.mdb: name the environment's folder or its file")
        found = dict(tabular.walked(job, cls.name, files, functools.partial(pages.entries, len(files))))
        counts = ints([len(entries.keys) for entries in found.values()])
        keys, offsets, lengths = pages.join(list(found.values()))
        stored = np.lexsort((offsets, np.arange(len(counts)).repeat(counts)))
        arrays = {"offsets": offsets, "lengths": lengths, "stored": stored, "places": stored.argsort()}
        return Index(files.take(ints(list(found))), counts, keys.store("keys") | arrays)

    def layout(self, whole_objects: bool) -> Layout:
        """Return runs that follow the order in which the values lie in the file, which is not that of their keys."""
        arrays = self.manifest.arrays
        return replace(super().layout(whole_objects), index_at=arrays["stored"].take, place_of=arrays["places"].take)

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        arrays = self.manifest.arrays
        return Ranges.of(self.manifest.place(indices)[0], arrays["offsets"][indices], arrays["lengths"][indices])

    def stored_ranges(self) -> Ranges:
        starts, stored = self.manifest.arrays["starts"], self.manifest.arrays["stored"]
        rows = np.flatnonzero(np.diff(starts))
        return self.runs(stored[starts[rows]], stored[starts[rows + 1] - 1])

    def load(self, indices: Ints, read: Read) -> Columns:
        return {"__key__": self.keys(indices), "data": self.records(indices, read)}

    def keys(self, indices: Ints) -> list[str]:
        return self._keys.pick(indices)
