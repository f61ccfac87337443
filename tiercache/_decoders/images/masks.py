"""Checking that a sample's mask lies over its image, before both are cropped to one size and nothing shows."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.decoder import checked_bytes
from tiercache._decoders.images.geometry import Form, Geometry, Pair
from tiercache._decoders.images.image import Image
from tiercache.errors import SampleError


def mask_names(decoders: Mapping[str, Callable[[Any], Any]]) -> list[str]:
    """Return the fields of class numbers: those with mode "P", and beside a picture, the others that keep them."""
    images = {name: decoder for name, decoder in decoders.items() if isinstance(decoder, Image)}
    keeping = [name for name, image in images.items() if image.mode != "RGB" and image.form.is_nearest]
    return [name for name in keeping if images[name].mode == "P" or len(keeping) < len(images)]


class MaskCheck:
    """Checks that each mask lines up with one of the images whose decoders crop as its own does."""

    def __init__(self, decoders: Mapping[str, Callable[[Any], Any]]) -> None:
        crops = {name: decoder.geometry for name, decoder in decoders.items() if isinstance(decoder, Image)}
        masks = mask_names(decoders)
        self._exif = {name: decoder.form.exif for name, decoder in decoders.items() if isinstance(decoder, Image)}
        self._pairs = [
            (mask, images, crops[mask])
            for mask in masks
            if (images := [name for name, crop in crops.items() if name not in masks and crop == crops[mask]])
        ]

    def misfit(self, sample: Mapping[str, Any]) -> MisfitError | None:
        """Return the error for a sample of files' bytes, if there is one. Only headers are read."""
        for mask, images, geometry in self._pairs:
            ours, theirs = self._sides(sample, mask), [self._sides(sample, image) for image in images]
            if ours and all(sides and not _line_up(ours, sides, geometry) for sides in theirs):
                return MisfitError(
                    f"the mask {mask!r} is {ours} where the image {images[0]!r} is {theirs[0]}, as (height, width), "
                    "so they would not line up: store both at one size and rotation. EXIF rotation needs exif=True"
                )
        return None

    def _sides(self, sample: Mapping[str, Any], name: str) -> Pair | None:
        from tiercache._decoders.images import pixels  # late, so that jobs without images never load the codecs

        with contextlib.suppress(SampleError):
            data = checked_bytes(sample.get(name), "an image")
            if stored := pixels.stored_as(data, Form(None, True, None, self._exif[name])):
                return stored.sides
        return None


def _line_up(mask: Pair, image: Pair, geometry: Geometry) -> bool:
    """A scaled copy does too, unless the crop is a random box, whose choice depends on the size."""
    if geometry.random and geometry.resize is None:
        return mask == image
    return abs(mask[0] * image[1] - mask[1] * image[0]) <= max(*mask, *image)
