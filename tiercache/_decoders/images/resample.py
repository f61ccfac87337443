"""Pillow's resize filters, with the bilinear one computed as matrix products.

Resizing one axis multiplies by a banded matrix. Cut into small dense blocks along the band, that
is faster than Pillow's loops, releases the GIL, and differs from them only in rounding.
"""

import functools
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tiercache._decoders.images import shortcut
from tiercache._decoders.images.fork_lock import ForkLock
from tiercache._decoders.images.geometry import Pair, Span, View
from tiercache._decoders.images.scratch import scratch

_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}
_BLOCK_PIXELS = (4, 8, 12)
# As floats, a strip of this many values stays in the processor's cache.
_STRIP_VALUES = 2**18
# OpenBLAS hands larger products to its own threads, which would fight the loader's.
_MAX_MULTIPLICATIONS = 2**18
# Small images repeat their sizes, and only for them do the weights cost much beside decoding.
_MAX_CACHED_PIXELS = 1024

# BLAS and OpenCV take process-wide locks, which a forked child must not inherit held.
_native = ForkLock()


class _Band(NamedTuple):
    """The matrix that resizes `inputs` pixels to `outputs`.

    Block i of the result is `weights[i]` times the window of inputs that starts at `i * step - lead`.
    The windows are evenly spaced so that one call multiplies them all; some overhang the inputs.
    """

    weights: NDArray[np.float32]
    step: int
    lead: int
    inputs: int
    outputs: int

    def buffer(self, use: str, lines: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """An array of [inputs, lines] for the caller to fill, and the windows over it."""
        blocks, _, window = self.weights.shape
        end = self.lead + self.inputs
        padded = scratch(use, np.float32, max((blocks - 1) * self.step + window, end), lines)
        padded[: self.lead] = padded[end:] = 0
        line, value = padded.strides
        windows = np.ndarray((blocks, window, lines), np.float32, padded, 0, (self.step * line, line, value))
        return padded[self.lead : end], windows

    def apply(self, windows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the result, [outputs, lines], which this thread's next call overwrites."""
        blocks, block, window = self.weights.shape
        lines = windows.shape[2]
        result = scratch("product", np.float32, blocks, block, lines)
        most = max(_MAX_MULTIPLICATIONS // (block * window), 1)
        for at in range(0, lines, most):
            np.matmul(self.weights, windows[..., at : at + most], out=result[..., at : at + most])
        return result.reshape(-1, lines)[: self.outputs]


def reach(span: Span, interpolation: str) -> tuple[int, int]:
    """The first source pixel that the result depends on, and the end of them."""
    ratio = span.length / span.resized
    radius = _RADIUS[interpolation] * max(ratio, 1)
    first = math.floor((span.offset + 0.5) * ratio - radius)
    end = math.ceil((span.offset + span.kept - 0.5) * ratio + radius)
    return span.start + max(first, 0), span.start + min(end, span.length)


def reduced(pixels: NDArray[np.uint8], sides: Pair, is_nearest: bool) -> NDArray[np.uint8]:
    """Resize all of `pixels`, [H, W, C], with the exact filter, since a shortcut's error would add to a crop's."""
    if pixels.shape[:2] == sides:
        return pixels
    rows, columns = (Span(0, length, side, 0, side) for length, side in zip(pixels.shape, sides, strict=False))
    if is_nearest:
        return pixels.take(_nearest(rows), 0).take(_nearest(columns), 1)
    with _native:
        return np.ascontiguousarray(_bilinear(pixels, View(rows, columns, False)).transpose(1, 2, 0))


def render(
    pixels: NDArray[np.uint8], view: View, interpolation: str, out: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    """The view of `pixels`, [H, W, C], as [C, H, W] with any strides. It may share their memory, or be `out`."""
    rows, columns = view.rows, view.columns
    direction = -1 if view.mirrored else 1
    if rows.length == rows.resized and columns.length == columns.resized:
        top, left = rows.start + rows.offset, columns.start + columns.offset
        return pixels[top : top + rows.kept, left : left + columns.kept][:, ::direction].transpose(2, 0, 1)
    if interpolation == "nearest":
        return pixels.take(_nearest(rows), 0).take(_nearest(columns)[::direction], 1).transpose(2, 0, 1)
    if interpolation == "bicubic":
        return _bicubic(_within_reach(pixels, view, interpolation), view)
    with _native:
        if (resized := shortcut.resize(pixels, view)) is None:
            return _bilinear(_within_reach(pixels, view, interpolation), view)
        if len(resized) != rows.kept:
            resized = _downwards(resized, rows)
        shape = pixels.shape[2], rows.kept, columns.kept
        result = out if out is not None and out.shape == shape else np.empty(shape, np.uint8)
        cv2.split(resized, list(result))
        if view.mirrored:
            lines = result.reshape(-1, columns.kept)
            cv2.flip(lines, 1, lines)
        return result


def _within_reach(pixels: NDArray[np.uint8], view: View, interpolation: str) -> NDArray[np.uint8]:
    return pixels[slice(*reach(view.rows, interpolation)), slice(*reach(view.columns, interpolation))]


def _downwards(source: NDArray[Any], rows: Span) -> NDArray[Any]:
    """The bilinear filter along the first axis alone."""
    band = _band(rows)
    lines, windows = band.buffer("down", source[0].size)
    lines[...] = source.reshape(lines.shape)
    return cv2.convertScaleAbs(band.apply(windows)).reshape(-1, *source.shape[1:])


def _bicubic(source: NDArray[np.uint8], view: View) -> NDArray[np.uint8]:
    # This filter overshoots and Pillow clips between its two passes, so on sharp images the result
    # depends on their order, which differs between versions of Pillow.
    def edges(span: Span) -> tuple[float, float]:
        cut = reach(span, "bicubic")[0] - span.start
        first, end = (at * span.length / span.resized - cut for at in (span.offset, span.offset + span.kept))
        return first, end

    (top, bottom), (left, right) = edges(view.rows), edges(view.columns)
    image = PIL.Image.fromarray(np.ascontiguousarray(source[..., 0] if source.shape[2] == 1 else source))
    size = (view.columns.kept, view.rows.kept)
    image = image.resize(size, PIL.Image.Resampling.BICUBIC, (left, top, right, bottom))
    return np.atleast_3d(np.asarray(image))[:, :: -1 if view.mirrored else 1].transpose(2, 0, 1)


def _nearest(span: Span) -> NDArray[np.intp]:
    # Pillow adds up its steps, and the rounding errors of that decide ties.
    steps = np.full(span.offset + span.kept, span.length / span.resized)
    steps[0] /= 2
    return span.start + np.minimum(steps.cumsum()[span.offset :].astype(np.intp), span.length - 1)


def _bilinear(source: NDArray[np.uint8], view: View) -> NDArray[np.uint8]:
    # Products are fastest along the first axis. The two transposes also turn [H, W, C] into [H, C, W].
    height, width, channels = source.shape
    across, down = _band(view.columns), _band(view.rows)
    half, half_windows = down.buffer("down", channels * across.outputs)
    strip_rows = max(_STRIP_VALUES // (width * channels), 16)
    for top in range(0, height, strip_rows):
        turned = cv2.transpose(source[top : top + strip_rows]).reshape(width, -1)
        strip, windows = across.buffer("across", turned.shape[1])
        strip[...] = turned
        target = half[top : top + strip_rows].reshape(-1, across.outputs)
        cv2.transpose(across.apply(windows), target)
    full = down.apply(half_windows).reshape(-1, across.outputs)
    result: NDArray[Any] = cv2.convertScaleAbs(full)
    if view.mirrored:
        result = cv2.flip(result, 1)
    return result.reshape(down.outputs, channels, across.outputs).transpose(1, 0, 2)


def _band(span: Span) -> _Band:
    build = _cached_band if span.length + span.kept <= _MAX_CACHED_PIXELS else _build_band
    return build(span._replace(start=0))


def _build_band(span: Span) -> _Band:
    first, end = reach(span, "bilinear")
    length = end - first
    ratio = span.length / span.resized
    radius = max(ratio, 1)
    # Windows advance by whole pixels, so they drift from their blocks and must be wider by as much.
    block = min(_BLOCK_PIXELS, key=lambda n: n * ratio + abs(math.remainder(n * ratio, 1)) * span.kept / n)
    blocks, step = -(-span.kept // block), round(block * ratio)
    outputs = np.minimum(np.arange(blocks * block), span.kept - 1).reshape(blocks, block)
    starts = step * np.arange(blocks)[:, None]
    centres = (outputs + (span.offset + 0.5)) * ratio - (first + 0.5) - starts
    lead = max(math.ceil(radius - centres.min()) - 1, 0)
    window = np.arange(-lead, math.ceil(centres.max() + radius))

    distance = np.abs(window.astype(np.float32) - centres.astype(np.float32)[..., None])
    weights = np.maximum(np.float32(radius) - distance, 0)
    weights *= ((window >= -starts) & (window < length - starts))[:, None]
    weights /= np.einsum("bow->bo", weights)[..., None]
    return _Band(weights, step, lead, length, span.kept)


_cached_band = functools.lru_cache(maxsize=1024)(_build_band)
