"""The fields of a loader whose pixels or results are cached. They are looked up for many samples at once."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tiercache._base.ranges import Ints
from tiercache._datasets.base import Dataset
from tiercache._decoders.caching.cached import Cached, say_unkept
from tiercache._decoders.decoder import decoded
from tiercache._decoders.example import Example
from tiercache._decoders.images.image import Image, say_uncached
from tiercache._decoders.images.masks import MaskCheck
from tiercache._decoders.padding import Pad
from tiercache._loader.result_cache import CachedResults, Miss
from tiercache.errors import SampleError

log = logging.getLogger("tiercache")

Decode = Callable[[Any], Any]
Place = tuple[str, str | None]
"""A field, and a feature if the field is an `Example`."""


def _caching(decoders: Mapping[str, Decode]) -> Iterator[tuple[Place, Image | Cached]]:
    for name, decoder in decoders.items():
        inner = decoder.decoder if isinstance(decoder, Pad) else decoder
        if isinstance(decoder, Example):
            yield from (((name, feature), found) for (feature, _), found in _caching(decoder.decoders))
        elif isinstance(inner, Image) and inner.caches and inner is not decoder:
            say_uncached("inside Pad")
        elif isinstance(inner, Cached) or (isinstance(inner, Image) and inner.caches):
            yield (name, None), inner


def features_of(record: Any) -> Mapping[str, Any]:
    """Return the features of a `tf.train.Example`, and none for anything else."""
    with contextlib.suppress(SampleError):
        return Example().decode(record, 0)
    return {}


class Prepared(NamedTuple):
    """A field's value with what the cache found: for the field itself, under None, or for features of its record.

    That is an image which is already rendered, or a function that stands in for `Cached`.
    """

    found: dict[str | None, Any]
    value: Any

    def finished(self, decoder: Any, seed: int) -> Any:
        if None in self.found:
            return decoded(_replaced(decoder, self.found[None]), self.value, seed)
        example = copy.copy(decoder)
        replaced = {name: _replaced(decoder.decoders[name], found) for name, found in self.found.items()}
        example.decoders = decoder.decoders | replaced
        return example.decode(self.value, seed)


def _replaced(decoder: Any, found: Any) -> Any:
    if isinstance(decoder, Image):
        return lambda _: decoder.as_output(found)
    if not isinstance(decoder, Pad):
        return found
    padding = copy.copy(decoder)
    padding.decoder = found
    return padding


class CachedFields:
    """The fields that use the cache. Its length counts those of pixels. `source` is None for a user's own dataset."""

    def __init__(self, source: Dataset | None, decode: Mapping[str, Decode]) -> None:
        self._pixels: dict[Place, Any] = {}
        self._results: dict[Place, CachedResults] = {}
        self._masks = MaskCheck(decode)
        for place, decoder in _caching(decode):
            is_image = isinstance(decoder, Image)
            warn = functools.cache(functools.partial(_warn_of_room, place[1] or place[0], is_image))
            if source is None or all(part.is_in_memory for part in source.stored_parts()):
                where = "for a dataset of your own" if source is None else "for a table in memory without files"
                (say_uncached if is_image else say_unkept)(where)
            elif isinstance(decoder, Cached):
                self._results[place] = CachedResults(source, decoder.recipe(), decoder.fn, warn)
            else:
                from tiercache._loader.pixel_cache import CachedBands, CachedPixels  # it loads the codecs

                kind = CachedPixels if decoder.form.dtype == "uint8" else CachedBands
                self._pixels[place] = kind(source, decoder, warn)

    def __len__(self) -> int:
        return len(self._pixels)

    def __bool__(self) -> bool:
        return bool(self._pixels or self._results)

    def prepare(
        self,
        samples: Sequence[dict[str, Any]],
        indices: Ints,
        seeds: Sequence[int],
        outs: Sequence[Mapping[str, NDArray[Any]]],
    ) -> int:
        """Put `Prepared` in each field for which something was found. Return how many images came from the cache."""
        places, hits = [*self._pixels, *self._results], 0
        names = {name for name, feature in places if feature is not None}
        records = {name: [features_of(sample.get(name)) for sample in samples] for name in names}
        fitting = [{} if self._masks.misfit(sample) else sample for sample in samples]  # the others fail in their turn
        for name, feature in places:
            holders, key = (fitting, name) if feature is None else (records[name], feature)
            values = [holder.get(key) for holder in holders]
            if pixels := self._pixels.get((name, feature)):
                derived = pixels.render(indices, values, seeds, [out.get(name) for out in outs])
                hits += derived.hits
            else:
                derived = self._results[name, feature].find(indices, values)
            for at, found in derived.results.items():
                if not isinstance(value := samples[at][name], Prepared):
                    is_needed = feature is not None or isinstance(found, Miss)
                    samples[at][name] = Prepared({}, value if is_needed else None)
                samples[at][name].found[feature] = found
        return hits


def _warn_of_room(name: str, is_image: bool) -> None:
    log.warning(
        "tiercache: the cache has no room to spare for all the %s of %r, so the rest are decoded in every epoch. "
        "%s, raise TIERCACHE_DISK_LIMIT or TIERCACHE_RAM_LIMIT, or evict other data",
        "pixels" if is_image else "results",
        name,
        "Give Image a max_side" if is_image else "Return a smaller dtype",
    )
