"""Joining many small tables of objects into one array file, with only one of them in memory at a time."""

import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base import linux
from tiercache._base.arrayfile import ArrayFile, Column
from tiercache._base.objects import ObjectTable


@dataclass(slots=True)
class _Part:
    first_url: str
    last_url: str
    places: dict[str, tuple[int, int]]
    """Where each array lies in the spool, and how many rows it has."""


class Spool:
    def __init__(self) -> None:
        self._fd, self._size_bytes = linux.memory_file("tiercache-spool"), 0
        weakref.finalize(self, os.close, self._fd).atexit = False  # threads and exit handlers may still use it
        self._parts: list[_Part] = []
        self._empty = ObjectTable.of([]).store()

    def add(self, table: ObjectTable) -> None:
        """Take a sorted table that is not empty."""
        places = {}
        for name, array in table.store().items():
            places[name] = self._size_bytes, len(array)
            self._size_bytes += os.pwrite(self._fd, array.tobytes(), self._size_bytes)
        self._parts.append(_Part(table.urls[0], table.urls[len(table) - 1], places))

    def joined(self, meta: Mapping[str, Any]) -> ArrayFile:
        """All the objects, sorted. It blocks."""
        self._parts.sort(key=lambda part: part.first_url)
        if any(low.last_url >= high.first_url for low, high in pairwise(self._parts)):  # a store that lists in no order
            tables = [ObjectTable.load({name: self._read(part, name) for name in self._empty}) for part in self._parts]
            return ArrayFile.build(meta, ObjectTable.join(tables).sorted().store())
        return ArrayFile.stream(meta, {name: self._column(name) for name in self._empty})

    def _read(self, part: _Part, name: str) -> NDArray[Any]:
        (offset, rows), like = part.places[name], self._empty[name]
        array = np.empty((rows, *like.shape[1:]), like.dtype)
        os.preadv(self._fd, [array.reshape(-1).view(np.uint8).data], offset)
        return array

    def _column(self, name: str) -> Column:
        like, rows = self._empty[name], sum(part.places[name][1] for part in self._parts)
        if name.endswith(".starts"):
            return Column(like.dtype, (rows - len(self._parts) + 1,), self._starts(name))
        return Column(like.dtype, (rows, *like.shape[1:]), (self._read(part, name) for part in self._parts))

    def _starts(self, name: str) -> Iterator[NDArray[Any]]:
        """Each part counts its strings' starts from zero."""
        yield self._empty[name]
        passed = 0
        for part in self._parts:
            starts = self._read(part, name)[1:] + passed
            passed = int(starts[-1])
            yield starts
