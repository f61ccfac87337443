"""The public image decoder and its options."""

import functools
import logging
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import whole_number
from tiercache._base.extras import require
from tiercache._base.memory import out_of_memory
from tiercache._decoders.decoder import Decoder, checked_bytes
from tiercache._decoders.images.geometry import Cut, Draws, Form, Geometry, Pair
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")

_CHANNELS = {"RGB": 3, "L": 1, "P": 1}
_MOST_PIXELS = 1 << 27
_MOST_VIEWS = 1024


class Source(NamedTuple):
    """Pixels from the row `top` and the column `left` of an image on, the cuts to make of them, and where to."""

    pixels: NDArray[Any]
    top: int
    left: int
    cuts: list[Cut]
    out: NDArray[Any] | None


class Image(Decoder):
    """Decodes, crops and resizes an image file to `[C, H, W]`, as Pillow and torchvision would.

    A file that Pillow refuses raises `SampleError`. Decoders with the same `size`, `crop`, `resize`,
    `scale`, `flip` and `max_side` treat a sample's image and mask alike.

    Args:
        size: The result's side, or its (height, width). None keeps the whole image.
        crop: "center" resizes the image until it just covers `size`, and keeps the middle.
            "random" is torchvision's RandomResizedCrop.
        resize: First resize the shorter side to this, or stretch to this (height, width); then cut
            `size` from the middle or at random. A side that is still too short is padded with zeros.
        scale: The least and greatest share of the area in a random crop without `resize`.
        flip: Mirror half of the samples.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L" for grey, "P" for a mask's class numbers, or None for the channels as stored.
            "P" and None imply "nearest". "L" with "nearest" keeps palette indices too.
            "auto" is "RGB" for uint8, and otherwise every band, with the given interpolation.
        max_side: Before all else, shrink an image whose longer side is over this, with the bilinear filter
            or "nearest".
        views: Decode once, and make so many independent crops and flips. Several give `[views, C, H, W]`.
        exif: Turn the image upright, as its EXIF orientation says.
        dtype: "uint8" scales images of 16 bits, and floats from 0 to 1, to 8 bits. "uint16" and "float32" keep
            the stored numbers, and read TIFFs of any number of bands.
        cache: Have a loader keep the decoded pixels in the cache's unused room. It changes no result.
        output: What a call, or your own transform, gets: "numpy", a torch "tensor", or a "pil" image.
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        *,
        resize: int | tuple[int, int] | None = None,
        scale: tuple[float, float] = (0.08, 1.0),
        flip: bool = False,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        mode: Literal["auto", "RGB", "L", "P"] | None = "auto",
        max_side: int | None = None,
        views: int = 1,
        exif: bool = False,
        dtype: Literal["uint8", "uint16", "float32"] = "uint8",
        cache: bool = False,
        output: Literal["numpy", "tensor", "pil"] = "numpy",
    ) -> None:
        _check_choice("crop", crop, ("center", "random"))
        _check_choice("flip", flip, (False, True))
        _check_choice("cache", cache, (False, True))
        _check_choice("interpolation", interpolation, ("bilinear", "bicubic", "nearest"))
        _check_choice("mode", mode, ("auto", *_CHANNELS, None))
        _check_choice("exif", exif, (False, True))
        kind = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
        _check_choice("dtype", kind, ("uint8", "uint16", "float32"))
        _check_choice("output", output, ("numpy", "tensor", "pil"))
        if output == "pil" and kind != "uint8":
            raise ConfigError(f"output='pil' cannot hold the bands of dtype={kind!r}: use 'numpy' or 'tensor'")
        sides, resized = _sides("size", size), _sides("resize", resize)
        if sides is None and crop == "random":
            raise ConfigError("crop='random' needs a size: an int or (height, width)")
        if sides and resized and max(resized) < min(sides):
            raise ConfigError(f"resize={resize!r} is smaller than size={size!r}: use at least {min(sides)}")
        shorter_side = resized[0] if resized and isinstance(resize, Integral) else None
        self.geometry = Geometry(sides, crop == "random", shorter_side or resized, _shares(scale), bool(flip))
        self.interpolation = "nearest" if mode in ("P", None) else interpolation
        max_side = None if max_side is None else whole_number(max_side, "max_side", 1)
        self.mode = mode if mode != "auto" else "RGB" if kind == "uint8" else None
        self.form = Form(self.mode, self.interpolation == "nearest", max_side, bool(exif), kind)
        self.views = whole_number(views, "views", 1, _MOST_VIEWS)
        self.caches, self._output = bool(cache), output
        if output == "tensor":
            require("torch", "torch")

    def __call__(self, data: bytes) -> Any:
        if self.caches:
            say_uncached("when it is called outside a loader's decode")
        return super().__call__(data)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"geometry": vars(self.geometry), "form": self.form._asdict()}  # no private classes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, geometry=Geometry(**state["geometry"]), form=Form(**state["form"]))

    def __repr__(self) -> str:
        geometry = self.geometry
        return (
            f"Image({geometry.size}, crop={'random' if geometry.random else 'center'!r}, "
            f"resize={geometry.resize}, scale={geometry.scale}, flip={geometry.flip}, "
            f"interpolation={self.interpolation!r}, mode={self.mode!r}, max_side={self.form.max_side}, "
            f"views={self.views}, exif={self.form.exif}, dtype={self.form.dtype!r}, cache={self.caches}, "
            f"output={self._output!r})"
        )

    def _shape(self, channels: int, sides: Pair) -> tuple[int, ...]:
        return (channels, *sides) if self.views == 1 else (self.views, channels, *sides)

    def layout(self) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
        size = self.geometry.size or self.geometry.resize
        if self.mode is None or self._output == "pil" or not isinstance(size, tuple):
            return None
        return self._shape(_CHANNELS[self.mode], size), np.dtype(self.form.dtype)

    def least_bytes(self) -> int:
        size = self.geometry.size or self.geometry.resize or 0
        shape = self._shape(_CHANNELS[self.mode or "L"], size if isinstance(size, tuple) else (size, size))
        return math.prod(shape) * np.dtype(self.form.dtype).itemsize

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        from tiercache._decoders.images import pixels  # late, so that jobs without images never load the codecs

        data, form = checked_bytes(data, "an image"), self.form
        try:
            if stored := pixels.as_jpeg(data, form):
                shrink = pixels.shrink_of(data, stored, form, self.geometry, self.interpolation)
                cuts = self.cuts(form.sides(*stored.sides), seed, shrink)
                (result,) = self.render([Source(*pixels.part(data, stored, form, cuts, shrink), cuts, out)])
            else:
                result = self.views_of(pixels.whole(data, form), seed, out)
        except MemoryError as error:
            raise out_of_memory(repr(self)) from error
        return result if out is not None else self.as_output(result)

    def as_output(self, result: NDArray[Any]) -> Any:
        if self._output == "tensor":
            return require("torch", "torch").from_numpy(result)
        if self._output == "pil" and self.views > 1:
            return [pil_image(view, self.mode == "P") for view in result]
        return pil_image(result, self.mode == "P") if self._output == "pil" else result

    def cuts(self, sides: Pair, seed: int, shrink: int = 1) -> list[Cut]:
        """Return each view's cut of an image with these sides. The first is that of a decoder with one view."""
        seeds = [seed, *(Draws(~seed - view).bits() for view in range(1, self.views))] if self.views > 1 else [seed]
        return [self.geometry.view(*sides, seed).cut(self.interpolation, shrink) for seed in seeds]

    def views_of(self, whole: NDArray[Any], seed: int, out: NDArray[Any] | None) -> NDArray[Any]:
        return self.render([Source(whole, 0, 0, self.cuts((len(whole), whole.shape[1]), seed), out)])[0]

    def render(self, sources: Iterable[Source]) -> list[NDArray[Any]]:
        """Return each source's result, which shares no memory with its pixels."""
        from tiercache._decoders.images.resample import Part, resize

        parts, results = [], []
        for pixels, top, left, cuts, out in sources:
            rows, columns = cuts[0].view.rows.kept, cuts[0].view.columns.kept
            height, width = self.geometry.size or (rows, columns)
            if out is None:
                channels = _CHANNELS[self.mode] if self.mode else pixels.shape[2]
                out = np.empty(self._shape(channels, (height, width)), pixels.dtype)
            for cut, target in zip(cuts, out if self.views > 1 else [out], strict=True):
                if (rows, columns) != (height, width):
                    target.fill(0)
                    above, before = (height - rows) // 2, (width - columns + cut.view.mirrored) // 2
                    target = target[:, above : above + rows, before : before + columns]
                parts.append(Part(cut.of(pixels, top, left), cut, target))
            results.append(out)
        resize(parts, self.interpolation)
        return results


def pil_image(planes: NDArray[np.uint8], is_mask: bool) -> Any:
    """Return `[C, H, W]` as a Pillow image. A mask gets the mode "P", whose numbers Pillow never blends."""
    import PIL.Image

    image = PIL.Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
    return image.convert("P") if is_mask and len(planes) == 1 else image


@functools.cache
def say_uncached(where: str) -> None:
    log.warning("tiercache: Image(cache=True) keeps no pixels %s, so it decodes as usual", where)


def _check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name}={value!r} is not valid: use one of {', '.join(map(repr, allowed))}")


def _is_pair(value: object, kind: type) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(item, kind) and not isinstance(item, bool) for item in value)
    )


def _sides(name: str, value: Any) -> Pair | None:
    if value is None:
        return None
    pair: Any = (value, value) if isinstance(value, Integral) else value
    if not _is_pair(pair, Integral) or min(pair) < 1:
        raise ConfigError(f"{name}={value!r} is not valid: use a positive int, (height, width) or None")
    if int(pair[0]) * int(pair[1]) > _MOST_PIXELS:
        raise ConfigError(f"{name}={value!r} is too large: the limit is {_MOST_PIXELS:,} pixels, or 11,585 a side")
    return int(pair[0]), int(pair[1])


def _shares(scale: Any) -> tuple[float, float]:
    if not _is_pair(scale, Real) or not 0 < scale[0] <= scale[1] <= 1:
        raise ConfigError(f"scale={scale!r} is not valid: use (low, high) with 0 < low <= high <= 1")
    return float(scale[0]), float(scale[1])
