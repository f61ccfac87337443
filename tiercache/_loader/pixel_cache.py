"""Rendering images from pixels that the cache keeps, and giving it the pixels that it lacks.

A file's header gives the size of its pixels and the crop, so only the crop's rows are asked for.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tiercache._base.ranges import Ints, ints
from tiercache._base.rules import REUSED_FILE_BYTES
from tiercache._datasets.base import Dataset
from tiercache._decoders.decoder import checked_bytes
from tiercache._decoders.images import jpeg, pixels
from tiercache._decoders.images.image import Image, Source
from tiercache._loader.derived_entries import Derived, DerivedEntries, Group
from tiercache._loader.result_cache import CachedResults
from tiercache.errors import ConfigError, SampleError


class _File(NamedTuple):
    """An image's bytes, its upright sides after `max_side`, and the factor and shape of its cached pixels."""

    data: bytes
    sides: tuple[int, int]
    shrink: int
    shape: pixels.Shape


class Filled(NamedTuple):
    """How many values are images, how many of those have their pixels cached, and how many others do not decode."""

    images: int = 0
    cached_images: int = 0
    bad_images: int = 0


class CachedBands:
    """One decoder's pixels of more than 8 bits. No one reader knows all their headers, so they are kept as results."""

    def __init__(self, source: Dataset, decoder: Image, on_refusal: Callable[[], None]) -> None:
        def whole(value: Any) -> NDArray[Any]:
            return pixels.whole(checked_bytes(value, "an image"), decoder.form)

        self._decoder, self._wholes = decoder, CachedResults(source, pixels.recipe(decoder.form), whole, on_refusal)

    def render(
        self, indices: Ints, values: Sequence[Any], seeds: Sequence[int], outs: Sequence[NDArray[Any] | None]
    ) -> Derived:
        found = self._wholes.find(indices, values)
        derived = Derived(hits=found.hits)
        for at in sorted(found.results):
            with contextlib.suppress(SampleError, ConfigError):
                whole = found.results.pop(at)(values[at])
                derived.results[at] = self._decoder.views_of(whole, seeds[at], outs[at])
        return derived


class CachedPixels(DerivedEntries):
    """One decoder's 8-bit pixels of one dataset's images."""

    def __init__(self, source: Dataset, decoder: Image, on_refusal: Callable[[], None] = lambda: None) -> None:
        super().__init__(source, pixels.recipe(decoder.form), on_refusal)
        self._decoder, self._form = decoder, decoder.form

    def render(
        self, indices: Ints, values: Sequence[Any], seeds: Sequence[int], outs: Sequence[NDArray[Any] | None]
    ) -> Derived:
        """Render those of these samples' `values` whose pixels the cache has or wants, as the decoder would."""
        derived, decoder = Derived(), self._decoder

        def shrink_of(data: bytes, stored: pixels.Stored) -> int:
            return pixels.shrink_of(data, stored, self._form, decoder.geometry, decoder.interpolation)

        if self._backoff.allows(len(values)):
            for group, files in self._files(indices, values, shrink_of):
                self._render(group, files, seeds, outs, derived)
            self._backoff.note(len(values), len(derived.results))
        return derived

    def fill(self, indices: Ints, values: Sequence[Any], only_check: bool) -> Filled:
        """Cache what fits of the pixels of these samples' `values`, or only look.

        A large photograph is cached in every size that a decoder may ask for, since the job's crops are not known.
        """
        images, absent = set[int](), set[int]()
        for shrink in (1, *jpeg.SHRINKS):

            def shrink_of(_: bytes, stored: pixels.Stored, shrink: int = shrink) -> int:
                return shrink if shrink == 1 or stored.crops_may_shrink(self._form) else 0

            for (positions, entries), files in self._files(indices, values, shrink_of):
                found, bad = self._cache.look(entries, 0 if only_check else sum(len(f.data) for f in files)), set[int]()
                if not only_check and len(found.wanted):
                    made = self._made(Group(positions, entries), files, found.wanted)
                    bad = set(found.wanted.tolist()) - {at for at, _ in made}
                    found = self._cache.look(entries, 0)
                good = {position for at, position in enumerate(positions) if at not in bad}
                images |= good
                absent |= good - {positions[at] for at in found.cached.tolist()}
        return Filled(len(images), len(images - absent), sum(value is not None for value in values) - len(images))

    def _render(
        self,
        group: Group,
        files: list[_File],
        seeds: Sequence[int],
        outs: Sequence[NDArray[Any] | None],
        derived: Derived,
    ) -> None:
        decoder, positions = self._decoder, group.positions
        cuts = [decoder.cuts(file.sides, seeds[at], file.shrink) for file, at in zip(files, positions, strict=True)]
        tops = [min([cut.rows.first for cut in some]) for some in cuts]
        bottoms = [max([cut.rows.end for cut in some]) for some in cuts]
        made: dict[int, NDArray[Any]] = {}

        def use(spans: dict[int, NDArray[Any]]) -> None:
            sources = [
                Source(span.reshape(-1, *files[at].shape[1:]), tops[at], 0, cuts[at], outs[positions[at]])
                for at, span in spans.items()
            ]
            made.update(zip(spans, decoder.render(sources), strict=True))

        firsts, ends = ints([tops, bottoms]) * ints([file.shape[1] * file.shape[2] for file in files])
        found = self._cache.read(group.entries, firsts, ends - firsts, sum(len(file.data) for file in files), use)
        derived.results |= {positions[at]: made[at] for at in found.used.tolist()}
        derived.hits += len(found.used)
        if len(found.unwanted):
            self._on_refusal()
        for at, whole in self._made(group, files, found.wanted):
            (derived.results[positions[at]],) = decoder.render([Source(whole, 0, 0, cuts[at], outs[positions[at]])])

    def _made(self, group: Group, files: list[_File], chosen: Ints) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the pixels of the chosen images that decode, and hand them to the cache many at a time."""
        held: dict[int, memoryview] = {}
        for at in chosen.tolist():
            try:
                whole = pixels.whole(files[at].data, self._form, files[at].shrink)
            except SampleError:
                continue
            if whole.shape != files[at].shape:  # its header misled
                continue
            yield at, whole
            if held and sum(map(len, held.values())) + whole.size > REUSED_FILE_BYTES:
                self._cache.put(group.entries, held)
                held = {}
            held[at] = whole.reshape(-1).data
        if held:
            self._cache.put(group.entries, held)
        self._cache.settle()

    def _files(
        self, indices: Ints, values: Sequence[Any], shrink_of: Callable[[bytes, pixels.Stored], int]
    ) -> Iterator[tuple[Group, list[_File]]]:
        """Yield the values that have an image's header, but for those whose factor is 0."""
        files: dict[int, _File] = {}
        for position, value in enumerate(values):
            with contextlib.suppress(SampleError):
                stored = pixels.stored_as(data := checked_bytes(value, "an image"), self._form)
                if stored and (shrink := shrink_of(data, stored)):
                    height, width = sides = self._form.sides(*stored.sides)
                    shape = -(-height // shrink), -(-width // shrink), stored.channels
                    files[position] = _File(data, sides, shrink, shape)
        wanted = {at: (self._name(file.data, file.shrink), math.prod(file.shape)) for at, file in files.items()}
        for group in self._groups(indices, wanted):
            yield group, [files[position] for position in group.positions]
