"""The fields of a loader whose pixels are cached. They are rendered for many samples at once, ahead of other work."""

import contextlib
import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tiercache._base.ranges import Ints
from tiercache._datasets.base import Dataset
from tiercache._decoders.example import Example
from tiercache._decoders.images.image import Image, say_uncached
from tiercache._decoders.images.masks import MaskCheck
from tiercache._decoders.padding import Pad
from tiercache.errors import SampleError

log = logging.getLogger("tiercache")

Decoders = Mapping[str, Callable[[Any], Any]]


def _caching(decoders: Decoders) -> dict[str, Image]:
    if any(isinstance(decoder, Pad) and getattr(decoder.decoder, "caches", False) for decoder in decoders.values()):
        say_uncached("inside Pad")
    return {name: decoder for name, decoder in decoders.items() if isinstance(decoder, Image) and decoder.caches}


def features_of(record: Any) -> Mapping[str, Any]:
    """The features of a `tf.train.Example`, and none for anything else."""
    with contextlib.suppress(SampleError):
        return Example().decode(record, 0)
    return {}


class Prepared(NamedTuple):
    """A field whose `images` are already rendered: its own, under None, or those in features of its `record`."""

    images: dict[str | None, NDArray[Any]]
    record: bytes | None

    def finished(self, decoder: Any, seed: int) -> Any:
        if self.record is None:
            return decoder.as_output(self.images[None])
        example = copy.copy(decoder)
        given = {name: _giving(decoder.decoders[name].as_output(image)) for name, image in self.images.items()}
        example.decoders = decoder.decoders | given
        return example.decode(self.record, seed)


def _giving(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


class CachedFields:
    """The fields whose pixels are cached. Its length counts them. `source` is None for a user's own dataset."""

    def __init__(self, source: Dataset | None, decode: Decoders) -> None:
        examples = {name: decoder for name, decoder in decode.items() if isinstance(decoder, Example)}
        places: dict[tuple[str, str | None], Image] = {(name, None): image for name, image in _caching(decode).items()}
        for name, example in examples.items():
            places |= {(name, feature): image for feature, image in _caching(example.decoders).items()}
        self._pixels, self._has_warned, self._masks = {}, False, MaskCheck(decode)
        if places and source is None:
            say_uncached("for a dataset of your own")
        elif places and source is not None:
            from tiercache._loader.pixel_cache import CachedPixels  # it loads the codecs

            self._pixels = {place: CachedPixels(source, image) for place, image in places.items()}

    def __len__(self) -> int:
        return len(self._pixels)

    def prepare(
        self,
        samples: Sequence[dict[str, Any]],
        indices: Ints,
        seeds: Sequence[int],
        outs: Sequence[Mapping[str, NDArray[Any]]],
    ) -> int:
        """Put `Prepared` in each field whose images could be rendered. Returns how many came from the cache."""
        names = {name for name, feature in self._pixels if feature is not None}
        records = {name: [features_of(sample.get(name)) for sample in samples] for name in names}
        fitting = [{} if self._masks.misfit(sample) else sample for sample in samples]  # the others fail in their turn
        hits = 0
        for (name, feature), pixels in self._pixels.items():
            if feature is None:
                values = [sample.get(name) for sample in fitting]
            else:
                values = [record.get(feature) for record in records[name]]
            rendered = pixels.render(indices, values, seeds, [out.get(name) for out in outs])
            for at, result in rendered.results.items():
                if not isinstance(value := samples[at][name], Prepared):
                    samples[at][name] = Prepared({}, None if feature is None else value)
                samples[at][name].images[feature] = result
            hits += rendered.hits
            if rendered.refused:
                self._warn(feature or name)
        return hits

    def _warn(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "tiercache: the cache has no room to spare for all the pixels of %r, so the rest are decoded in every "
                "epoch. Give Image a max_side, raise TIERCACHE_DISK_LIMIT or TIERCACHE_RAM_LIMIT, or evict other data",
                name,
            )
