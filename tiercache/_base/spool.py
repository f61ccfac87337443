"""Joining the pages of a listing into one sorted array file, in memory that does not grow with the listing.

Pages go to scratch files as they arrive. Where they overlap, because the store lists in no order, an external merge
sort follows.
"""

import asyncio
import functools
import heapq
import itertools
import operator
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import LARGE_BYTES, StreamedArray, encode, written
from tiercache._base.descriptors import Descriptor, write_at
from tiercache._base.objects import ObjectInfo, ObjectTable, dated, modified_at
from tiercache._base.units import MIB

CreateFile = Callable[[int, Callable[[int], None]], Awaitable[Descriptor]]
"""Makes a scratch file of a size, and has a blocking function write to its descriptor."""

_BUFFER_BYTES = 2 * MIB
_LARGEST_FILE_BYTES = 128 * MIB
_MERGE_BYTES = 16 * MIB
_MERGE_RUNS = 256
_DECODED_ROWS = 64
_PAGE_ROWS = 1000
_EMPTY_FOLDERS = 100_000


def _arrays(objects: Sequence[ObjectInfo]) -> dict[str, NDArray[Any]]:
    return ObjectTable.of(objects).store() | {"modified": np.fromiter(map(modified_at, objects), np.float64)}


_EMPTY = _arrays([])
_URL = operator.itemgetter(0)


@dataclass(slots=True)
class _Page:
    """A sorted table. Its arrays lie end to end in `place` from `offset`, and `ends` has where each of them ends."""

    first_url: str
    last_url: str
    ends: tuple[int, ...]
    place: bytes | Descriptor
    offset: int = 0

    def bounds(self, name: str) -> tuple[int, int]:
        number = list(_EMPTY).index(name)
        return self.ends[number - 1] if number else 0, self.ends[number]

    def read(self, name: str) -> NDArray[Any]:
        (start, end), place, like = self.bounds(name), self.place, _EMPTY[name]
        raw = place[start:end] if isinstance(place, bytes) else os.pread(place.fd, end - start, self.offset + start)
        return np.frombuffer(raw, like.dtype).reshape(-1, *like.shape[1:])


def _objects(run: Sequence[_Page]) -> Iterator[ObjectInfo]:
    for page in run:
        table = ObjectTable.load(arrays := {name: page.read(name) for name in _EMPTY})
        for first in range(0, len(table), _DECODED_ROWS):
            infos = table.take(range(first, min(first + _DECODED_ROWS, len(table)))).rows()
            yield from (dated(*info, float(arrays["modified"][row])) for row, info in enumerate(infos, first))


def _merged(runs: Sequence[Sequence[_Page]]) -> Iterator[list[ObjectInfo]]:
    """Give the objects of sorted runs in order, and each URL once."""
    objects = (next(same) for _, same in itertools.groupby(heapq.merge(*map(_objects, runs)), _URL))
    while page := list(itertools.islice(objects, _PAGE_ROWS)):
        yield page


def _runs(pages: Sequence[_Page]) -> list[list[_Page]]:
    """Chain the pages into as few sorted runs as possible."""
    runs: list[list[_Page]] = []
    ends: list[tuple[str, int]] = []
    for page in sorted(pages, key=lambda page: page.first_url):
        number = heapq.heappop(ends)[1] if ends and ends[0][0] < page.first_url else len(runs)
        if number == len(runs):
            runs.append([])
        runs[number].append(page)
        heapq.heappush(ends, (page.last_url, number))
    return runs


def _starts(run: Sequence[_Page], name: str) -> Iterator[NDArray[Any]]:
    """Yield the pages' string offsets as one sequence, since each page counts its own from zero."""
    yield (starts := _EMPTY[name])
    for page in run:
        yield (starts := page.read(name)[1:] + starts[-1])


def _column(run: Sequence[_Page], name: str) -> StreamedArray:
    like = _EMPTY[name]
    values = sum(end - start for start, end in (page.bounds(name) for page in run)) // like.itemsize
    if name.endswith(".starts"):
        return StreamedArray(like.dtype, (values - len(run) + 1,), functools.partial(_starts, run, name))
    shape = (values // int(np.prod(like.shape[1:])), *like.shape[1:])
    return StreamedArray(like.dtype, shape, lambda: (page.read(name) for page in run))


class Spool:
    def __init__(self, create_file: CreateFile) -> None:
        self._create_file = create_file
        self._pages: list[_Page] = []
        self._buffered: list[tuple[_Page, bytes]] = []
        self._buffered_bytes = 0
        self._file: Descriptor | None = None
        self._file_bytes = self._used_bytes = 0
        self._flushing = asyncio.Lock()
        self._empty_folders: set[str] = set()

    def add_empty_folder(self, url: str) -> None:
        """Note a folder marker that has nothing under it on its page. The file's metadata lists these."""
        if len(self._empty_folders) < _EMPTY_FOLDERS:
            self._empty_folders.add(url)

    async def add(self, objects: Sequence[ObjectInfo]) -> None:
        """Take a sorted page that is not empty. Pages may overlap, and repeat each other's objects."""
        arrays = _arrays(objects).values()
        raw, ends = (
            b"".join(array.tobytes() for array in arrays),
            itertools.accumulate(array.nbytes for array in arrays),
        )
        self._pages.append(page := _Page(objects[0].url, objects[-1].url, tuple(ends), raw))
        self._buffered.append((page, raw))
        self._buffered_bytes += len(raw)
        if self._buffered_bytes >= _BUFFER_BYTES:
            async with self._flushing:
                if self._buffered_bytes >= _BUFFER_BYTES:
                    await self._flush()

    async def finish(self, meta: Callable[[], Mapping[str, Any]]) -> int:
        """Return a read-only descriptor of an array file with all of the objects, sorted. This empties the spool."""
        runs = _runs(self._take_pages())
        while len(runs) > 1:
            width = max(2, min(_MERGE_RUNS, _MERGE_BYTES // max(page.ends[-1] for run in runs for page in run)))
            runs = [await self._merge(runs[first : first + width]) for first in range(0, len(runs), width)]
        columns = {name: _column(runs[0] if runs else [], name) for name in _EMPTY}
        contents = encode({**meta(), "empty_folders": sorted(self._empty_folders)}, columns)
        self._file, self._buffered = None, []
        if contents.size_bytes <= LARGE_BYTES:
            return written(contents)
        return (await self._create_file(contents.size_bytes, contents.write)).read_only()

    def _take_pages(self) -> list[_Page]:
        pages, self._pages = self._pages, []
        return pages

    async def _merge(self, runs: Sequence[Sequence[_Page]]) -> list[_Page]:
        pages = _merged(runs)
        while (objects := await asyncio.to_thread(next, pages, None)) is not None:
            await self.add(objects)
        return self._take_pages()

    async def _flush(self) -> None:
        buffered, self._buffered, self._buffered_bytes = self._buffered, [], 0
        data = b"".join(raw for _, raw in buffered)
        file = self._file if self._used_bytes + len(data) <= self._file_bytes else None
        if file is None or not await asyncio.to_thread(file.try_write, data, self._used_bytes):
            self._file_bytes = max(len(data), min(2 * self._file_bytes, _LARGEST_FILE_BYTES))
            self._file = await self._create_file(self._file_bytes, lambda fd: write_at(fd, data, 0))
            self._used_bytes = 0
        assert self._file is not None
        for page, raw in buffered:
            page.offset, page.place = self._used_bytes, self._file
            self._used_bytes += len(raw)
