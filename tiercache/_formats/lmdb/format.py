"""LMDB environments. The manifest has every key and the range of its value, so no local copy is ever made."""

import functools
from dataclasses import replace

import numpy as np

from tiercache._base.ranges import Ranges, ints
from tiercache._formats import registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.common import tabular
from tiercache._formats.lmdb import pages
from tiercache._formats.manifest import Index
from tiercache._order.layout import Layout
from tiercache.errors import DatasetError


class Lmdb(Format):
    name = "lmdb"
    loads_what_it_locates = True
    whole_field = "data"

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

    def stored_ranges(self) -> Ranges:
        starts, stored = self.manifest.arrays["starts"], self.manifest.arrays["stored"]
        rows = np.flatnonzero(np.diff(starts))
        return self.runs(stored[starts[rows]], stored[starts[rows + 1] - 1])
