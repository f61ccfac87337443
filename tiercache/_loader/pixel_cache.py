"""Rendering images from pixels that the cache keeps, and giving it the pixels that it lacks.

The file is always in hand. Its header gives the crop, so only the crop's rows are asked for, and its hash
names the pixels, so this works alike for every format. Whatever goes wrong here, the image is left to be
decoded as usual, which gives the same result or the same error.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, ints
from tiercache._base.units import MIB
from tiercache._client.derived import LowPriorityEntries
from tiercache._client.wanted import Table
from tiercache._datasets.base import Dataset
from tiercache._decoders.decoder import checked_bytes
from tiercache._decoders.images import pixels, resample
from tiercache._decoders.images.image import Image
from tiercache.errors import SampleError

_PUT_BYTES = 8 * MIB
# Asking costs about a twentieth of what a hit saves.
_WORTHWHILE_SHARE = 0.05
_TRIAL_IMAGES, _REST_IMAGES = 256, 2048


@dataclass(slots=True)
class _SourceFiles:
    """Images whose objects are in one table: their positions in the request, their bytes and their pixels' shapes."""

    positions: list[int]
    data: list[bytes]
    shapes: list[pixels.Shape]
    entries: LowPriorityEntries


@dataclass(slots=True)
class Rendered:
    """The results that were made, by position; how many came from the cache; and whether it lacked room for any."""

    results: dict[int, NDArray[np.uint8]]
    hits: int = 0
    lacks_room: bool = False


class Filled(NamedTuple):
    """How many values are images, how many of those have their pixels cached, and how many others do not decode."""

    images: int = 0
    cached_images: int = 0
    bad_images: int = 0


class LookupBackoff:
    """Spaces out lookups while the cache has next to none of the pixels and no room for more.

    Threads may race here, which only moves the next trial.
    """

    def __init__(self) -> None:
        self._asked = self._useful = self._resting = 0

    def allows(self, images: int) -> bool:
        resting, self._resting = self._resting, max(0, self._resting - images)
        return not resting

    def note(self, asked: int, useful: int) -> None:
        self._asked, self._useful = self._asked + asked, self._useful + useful
        if self._asked >= _TRIAL_IMAGES:
            self._resting = _REST_IMAGES if self._useful < _WORTHWHILE_SHARE * self._asked else 0
            self._asked = self._useful = 0


class CachedPixels:
    """One decoder's pixels of one dataset's images. Safe across threads and forks."""

    def __init__(self, source: Dataset, decoder: Image) -> None:
        self._source, self._decoder, self._form = source, decoder, decoder.form
        self._cache = source.cache.client.low_priority_cache(recipe := pixels.recipe(self._form))
        self._seed, self._backoff = xxhash.xxh3_64_intdigest(recipe.encode()), LookupBackoff()

    def render(
        self, indices: Ints, values: Sequence[Any], seeds: Sequence[int], outs: Sequence[NDArray[Any] | None]
    ) -> Rendered:
        """Render those of these samples' `values` whose pixels the cache has or wants, as the decoder would."""
        rendered = Rendered({})
        if self._backoff.allows(len(values)):
            for files in self._files(indices, values):
                self._render(files, seeds, outs, rendered)
            self._backoff.note(len(values), len(rendered.results))
        return rendered

    def fill(self, indices: Ints, values: Sequence[Any], only_check: bool) -> Filled:
        """Cache what fits of the pixels of these samples' `values`, or only look."""
        images = cached = 0
        for files in self._files(indices, values):
            found = self._cache.look(files.entries, 0 if only_check else sum(map(len, files.data)))
            images += len(files.data)
            if not only_check and len(found.wanted):
                images -= len(found.wanted) - sum(1 for _ in self._made(files, found.wanted))
                found = self._cache.look(files.entries, 0)
            cached += len(found.cached)
        return Filled(images, cached, sum(value is not None for value in values) - images)

    def _render(
        self, files: _SourceFiles, seeds: Sequence[int], outs: Sequence[NDArray[Any] | None], rendered: Rendered
    ) -> None:
        decoder, positions, shapes = self._decoder, files.positions, files.shapes
        views = [decoder.geometry.view(*shape[:2], seeds[at]) for shape, at in zip(shapes, positions, strict=True)]
        reaches = [resample.reach(view.rows, decoder.interpolation) for view in views]
        made: dict[int, NDArray[np.uint8]] = {}

        def use(at: int, span: NDArray[np.uint8]) -> None:
            rows = span.reshape(-1, *shapes[at][1:])
            made[at] = decoder.render(rows, views[at].from_row(reaches[at][0]), outs[positions[at]])

        firsts, ends = ints(reaches).T * ints([width * channels for _, width, channels in shapes])
        found = self._cache.read(files.entries, firsts, ends - firsts, sum(map(len, files.data)), use)
        rendered.results |= {positions[at]: made[at] for at in found.used.tolist()}
        rendered.hits += len(found.used)
        rendered.lacks_room |= len(found.unwanted) > 0
        for at, whole in self._made(files, found.wanted):
            rendered.results[positions[at]] = decoder.render(whole, views[at], outs[positions[at]])

    def _made(self, files: _SourceFiles, chosen: Ints) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield the pixels of the chosen images that decode, and hand them to the cache many at a time."""
        held: dict[int, memoryview] = {}
        for at in chosen.tolist():
            try:
                whole = pixels.whole(files.data[at], self._form)
            except SampleError:
                continue
            if whole.shape != files.shapes[at]:  # its header misled
                continue
            yield at, whole
            held[at] = np.ascontiguousarray(whole).reshape(-1).data
            if sum(map(len, held.values())) >= _PUT_BYTES:
                self._cache.put(files.entries, held)
                held = {}
        if held:
            self._cache.put(files.entries, held)

    def _files(self, indices: Ints, values: Sequence[Any]) -> Iterator[_SourceFiles]:
        images: dict[int, tuple[bytes, pixels.Shape]] = {}
        for position, value in enumerate(values):
            with contextlib.suppress(SampleError):
                if shape := pixels.shape_of(data := checked_bytes(value, "an image"), self._form):
                    images[position] = data, shape
        for located in self._source.locate(indices) if images else []:
            table, ranges = located.wanted.of, located.wanted.ranges
            assert isinstance(table, Table)
            # A sample that lies in several objects goes by the first.
            tags, firsts = np.unique(ranges.tags, return_index=True)
            ours = {tag: first for tag, first in zip(tags.tolist(), firsts.tolist(), strict=True) if tag in images}
            if ours:
                files, shapes = map(list, zip(*map(images.pop, ours), strict=True))
                names = np.array([xxhash.xxh3_64_intdigest(file, self._seed) for file in files], np.uint64)
                columns = ranges.rows[list(ours.values())], names.view(np.int64), ints(list(map(math.prod, shapes)))
                yield _SourceFiles(list(ours), files, shapes, LowPriorityEntries(table, *columns))
