"""Pillow's resize filters, computed as matrix products.

Resizing one axis multiplies by a banded matrix. Cut into small dense blocks along the band, that
runs several times faster than Pillow's loops, without the GIL, and differs only in rounding.
Cheaper filters, such as a blur and then linear sampling, are visibly off on sharp, noisy images.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._data.images.fork_gate import ForkGate
from tiercache._data.images.geometry import Span, View

_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}
_BLOCK_PIXELS = 16
# OpenBLAS hands larger products to its own threads, which would fight the loader's.
_MAX_MULTIPLICATIONS = 2**18
# Small images repeat their sizes, and only for them do the weights cost much beside decoding.
_MAX_CACHED_PIXELS = 1024

# BLAS takes a process-wide lock for its buffers, which a forked child must not inherit held.
_blas = ForkGate()


class _Band(NamedTuple):
    """Block i of the result is `weights[i]`, [inputs, outputs], applied to the inputs from `i * step`."""

    weights: NDArray[np.float32]
    step: int


def reach(span: Span, interpolation: str) -> tuple[int, int]:
    """The first source pixel that the result depends on, and the end of them."""
    ratio = span.length / span.resized
    radius = _RADIUS[interpolation] * max(ratio, 1)
    first = math.floor((span.offset + 0.5) * ratio - radius)
    end = math.ceil((span.offset + span.kept - 0.5) * ratio + radius)
    return span.start + max(first, 0), span.start + min(end, span.length)


def render(pixels: NDArray[np.uint8], view: View, interpolation: str, out: NDArray[np.uint8]) -> None:
    """Write the view of `pixels`, [H, W, C], into `out`, [C, H, W], unmirrored. One channel fills all."""
    rows, columns = view.rows, view.columns
    if rows.length == rows.resized and columns.length == columns.resized:
        top, left = rows.start + rows.offset, columns.start + columns.offset
        out[...] = pixels[top : top + rows.kept, left : left + columns.kept].transpose(2, 0, 1)
    elif interpolation == "nearest":
        out[...] = pixels.take(_nearest(rows), 0).take(_nearest(columns), 1).transpose(2, 0, 1)
    else:
        source = pixels[slice(*reach(rows, interpolation)), slice(*reach(columns, interpolation))]
        _filter(source, rows, columns, interpolation, out)


def _nearest(span: Span) -> NDArray[np.intp]:
    # Pillow adds up its steps, and the rounding errors of that decide ties.
    steps = np.full(span.offset + span.kept, span.length / span.resized)
    steps[0] /= 2
    return span.start + np.minimum(steps.cumsum()[span.offset :].astype(np.intp), span.length - 1)


def _filter(
    source: NDArray[np.uint8], rows: Span, columns: Span, interpolation: str, out: NDArray[np.uint8]
) -> None:
    overshoots = interpolation == "bicubic"
    if overshoots:
        # Pillow clips between its passes, so their order matters: it resizes the width first.
        source, out = source.transpose(1, 0, 2), out.transpose(0, 2, 1)
        rows, columns = columns, rows
    height, width, channels = source.shape
    # Each pass moves its axis to the end: [H, W, C] becomes [W, C, h], and then [C, h, w].
    half = _multiply(source.reshape(height, width * channels), _band(rows, interpolation))
    if overshoots:
        half.clip(0, 255, out=half)
    full = _multiply(half.reshape(width, -1), _band(columns, interpolation))
    if overshoots:
        full.clip(0, 255, out=full)
    full += 0.5
    out[...] = full.reshape(channels, half.shape[1], -1)[:, : rows.kept, : columns.kept].astype(np.uint8)


def _multiply(source: NDArray[Any], band: _Band) -> NDArray[np.float32]:
    """Resize the first axis of [inputs, lines], giving [lines, outputs], padded to whole blocks."""
    blocks, inputs, outputs = band.weights.shape
    lines = source.shape[1]
    result = np.empty((lines, blocks, outputs), np.float32)
    values = np.ascontiguousarray(source, np.float32)
    strides = (band.step * lines * 4, 4, lines * 4)
    windows = np.ndarray((blocks, lines, inputs), np.float32, values, strides=strides)
    targets = result.transpose(1, 0, 2)
    most = max(_MAX_MULTIPLICATIONS // (inputs * outputs), 1)
    with _blas:
        for at in range(0, lines, most):
            np.matmul(windows[:, at : at + most], band.weights, out=targets[:, at : at + most])
    return result.reshape(lines, -1)


def _band(span: Span, interpolation: str) -> _Band:
    build = _cached_band if span.length + span.kept <= _MAX_CACHED_PIXELS else _build_band
    return build(span._replace(start=0), interpolation)


def _build_band(span: Span, interpolation: str) -> _Band:
    first, end = reach(span, interpolation)
    length = end - first
    ratio = span.length / span.resized
    stretch = max(ratio, 1)
    radius = _RADIUS[interpolation] * stretch
    blocks = -(-span.kept // _BLOCK_PIXELS)
    outputs = np.minimum(np.arange(blocks * _BLOCK_PIXELS), span.kept - 1).reshape(blocks, -1)
    centres = (outputs + (span.offset + 0.5)) * ratio - (first + 0.5)

    # Evenly spaced windows let one call multiply all blocks. The first starts at the first input and
    # the last ends at the last; this is the widest spacing at which each holds its block's inputs.
    counts = np.arange(1, blocks)
    before = (centres[1:, 0] - radius + 1) / counts
    after = (length - centres[:-1, -1] - radius) / counts[::-1]
    step = max(int(min(before.min(), after.min())), 0) if blocks > 1 else 0

    inputs = np.arange(length - (blocks - 1) * step, dtype=np.float32)
    centres -= step * np.arange(blocks)[:, None]
    distance = np.abs(inputs[:, None] - centres.astype(np.float32)[:, None, :]) / np.float32(stretch)
    weights = _cubic(distance) if interpolation == "bicubic" else np.maximum(1 - distance, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    return _Band(weights, step)


_cached_band = functools.lru_cache(maxsize=512)(_build_band)


def _cubic(distance: NDArray[np.float32]) -> NDArray[np.float32]:
    """Keys' kernel with a = -0.5."""
    x = np.minimum(distance, 2)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
