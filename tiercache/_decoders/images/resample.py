"""Pillow's resize filters, from [H, W, C] into planes: in C where that is built, and otherwise by Pillow itself."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tiercache import _native
from tiercache._decoders.images.geometry import Cut, Pair, Span, View

# The C filters span at most 64 pixels.
_MOST_RATIOS = {"bilinear": 32, "bicubic": 16}


class Part(NamedTuple):
    """The pixels of a cut's windows, and the planes to fill from them. One channel fills all the planes."""

    source: NDArray[Any]
    cut: Cut
    target: NDArray[Any]


def resize(parts: Iterable[Part], interpolation: str) -> None:
    """Fill the parts' targets. Those that C can do take one call, without the GIL."""
    resizes, cubic = list[_native.Resize](), interpolation == "bicubic"
    for source, cut, target in parts:
        view, rows, columns = cut
        if interpolation == "nearest":
            lines = source.take(_nearest(view.rows) - rows.first, 0)
            chosen = _nearest(view.columns)[:: -1 if view.mirrored else 1] - columns.first
            target[...] = lines.take(chosen, 1).transpose(2, 0, 1)
        elif _native.compiled and source.dtype == np.uint8 and _suits_c(cut, interpolation):
            resizes.append((source, target, rows.edge, rows.ratio, columns.edge, columns.ratio, view.mirrored, cubic))
        else:
            _with_pillow(source, cut, target[..., :: -1 if view.mirrored else 1], interpolation)
    if _native.compiled and resizes:
        _native.compiled.resize(resizes)


def reduced(pixels: NDArray[Any], stored: Pair, shrink: int, sides: Pair, is_nearest: bool) -> NDArray[Any]:
    """Resize a whole image to `sides`, as [H, W, C]. `pixels` has the `stored` sides, divided by `shrink`."""
    if stored == sides:
        return pixels
    rows, columns = (Span(0, length, side, 0, side) for length, side in zip(stored, sides, strict=True))
    result, interpolation = np.empty((*sides, pixels.shape[2]), pixels.dtype), "nearest" if is_nearest else "bilinear"
    cut = View(rows, columns, False).cut(interpolation, shrink)
    resize([Part(cut.of(pixels, 0, 0), cut, result.transpose(2, 0, 1))], interpolation)
    return result


def _suits_c(cut: Cut, interpolation: str) -> bool:
    # The cubic filter overshoots, and is clipped between the two passes, so their order shows on sharp images.
    # C goes across first. So does Pillow, but for its newer versions where mostly the rows shrink.
    rows, columns, _ = cut.view
    if interpolation == "bicubic" and rows.length - rows.resized > max(2 * (columns.length - columns.resized), 0):
        return False
    return max(cut.rows.ratio, cut.columns.ratio) <= _MOST_RATIOS[interpolation]


def _with_pillow(source: NDArray[Any], cut: Cut, target: NDArray[Any], interpolation: str) -> None:
    (_, rows, columns), (_, height, width) = cut, target.shape
    right, bottom = columns.edge + width * columns.ratio, rows.edge + height * rows.ratio
    box = columns.edge, rows.edge, min(right, source.shape[1]), min(bottom, len(source))

    def resized(values: NDArray[Any]) -> NDArray[Any]:
        image = PIL.Image.fromarray(np.ascontiguousarray(values))
        return np.asarray(image.resize((width, height), PIL.Image.Resampling[interpolation.upper()], box))

    if source.dtype != np.uint8:
        planes = np.stack([resized(plane.astype(np.float32)) for plane in source.transpose(2, 0, 1)])
        target[...] = planes if source.dtype.kind == "f" else planes.round().clip(0, np.iinfo(source.dtype).max)
    else:
        target[...] = resized(source[..., 0]) if source.shape[2] == 1 else resized(source).transpose(2, 0, 1)


def _nearest(span: Span) -> NDArray[np.intp]:
    # Pillow adds up its steps, and the rounding errors of that decide ties.
    steps = np.full(span.offset + span.kept, span.length / span.resized)
    steps[0] /= 2
    return span.start + np.minimum(steps.cumsum()[span.offset :].astype(np.intp), span.length - 1)
