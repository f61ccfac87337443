"""A bilinear resize at half the exact one's cost or less, for the crops on which it is close enough.

A three-tap blur and then linear sampling imitate Pillow's triangle filter well on most photographs,
and badly on sharp, noisy ones. Smooth ones need no blur at all. So the filters are first tried on
pixels spread all over the crop: on a few, and where those leave doubt, on many. Where the imitation
fails, imitating along one axis only is mostly still close enough.

No call here may reach OpenCV's thread pool, which would compete with the loader's threads and can hang after a fork.
The pool's size is the user's to set, so each call is shaped to run on the calling thread instead.
"""

import functools
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tiercache._decoders.images.geometry import View
from tiercache._decoders.images.scratch import scratch

# Up to this ratio, the filters read the same four pixels along an axis.
_MAX_RATIO = 2
# OpenCV divides a resize, and a separable filter, among its threads from this many output pixels on.
_PARALLEL_PIXELS, _PARALLEL_FILTER_PIXELS = 3 * 2**15, 2**20
_EXACT, _BLURRED, _PLAIN = range(3)


class _Lattice(NamedTuple):
    """Two neighbouring Fibonacci numbers make a lattice that covers rows, columns and area evenly.

    `max_error` limits the probes' mean error plus three standard errors, in 255ths. Whole crops then stay under 1.5.
    """

    probes: int
    stride: int
    filters: int
    max_error: float


_FEW, _MANY = _Lattice(144, 89, 3, 1.2), _Lattice(377, 233, 2, 1.4)
# Without the blur, errors gather at edges, which few probes may miss.
_PLAIN_SHARE = 0.75


class _Axis(NamedTuple):
    """The blur along an axis; for each probe, four `inputs` and each filter's `weights` for them."""

    blur: NDArray[np.float32]
    inputs: NDArray[np.intp]
    weights: NDArray[np.float32]


class _Trial:
    """The filters' values at the probes of a lattice."""

    def __init__(self, pixels: NDArray[np.uint8], view: View, lattice: _Lattice) -> None:
        rows, columns, (_, width, channels) = view.rows, view.columns, pixels.shape
        self._lattice = lattice
        self.down = _axis(rows.length, rows.kept, lattice.probes, 1, 1, lattice.filters)
        self.across = _axis(columns.length, columns.kept, lattice.probes, lattice.stride, channels, lattice.filters)
        values = pixels.reshape(-1)[(rows.start * width + columns.start) * channels :]
        patches = values.take((self.down.inputs * (width * channels))[:, None] + self.across.inputs)
        self._lines = np.einsum("yxp,fyp->fxp", patches.astype(np.float32), self.down.weights)
        self._results = np.einsum("fxp,fxp->fp", self._lines, self.across.weights)

    def allows(self, which: int) -> bool:
        return self._is_close(self._results[which], _PLAIN_SHARE if which == _PLAIN else 1)

    def allows_across(self) -> bool:
        return self._is_close(np.einsum("xp,xp->p", self._lines[_EXACT], self.across.weights[_BLURRED]), 1)

    def _is_close(self, imitated: NDArray[np.float32], share: float) -> bool:
        errors = np.abs(self._results[_EXACT] - imitated)
        probes, max_error = self._lattice.probes, share * self._lattice.max_error
        if (mean := float(errors.sum()) / probes) > max_error:
            return False
        variance = max(float(np.square(errors).sum()) / probes - mean * mean, 0)
        return mean + 3 * math.sqrt(variance / probes) <= max_error


def resize(pixels: NDArray[np.uint8], view: View) -> NDArray[Any] | None:
    """The view of `pixels`, [H, W, C], not yet mirrored; None where that needs the exact filter.

    Where only the imitation across is close enough, the result still has all the rows of the crop.
    This thread's next call may overwrite the result.
    """
    rows, columns = view.rows, view.columns
    if any(span.kept != span.resized or span.length > span.kept * _MAX_RATIO for span in (rows, columns)):
        return None
    crop: NDArray[Any] = pixels[rows.start :, columns.start :][: rows.length, : columns.length]
    height = rows.kept
    # For enlarging, linear sampling is the triangle filter.
    is_shrunk = rows.length > rows.kept or columns.length > columns.kept
    if is_shrunk and not (trial := _Trial(pixels, view, _FEW)).allows(_PLAIN):
        if trial.allows(_BLURRED) or (trial := _Trial(pixels, view, _MANY)).allows(_BLURRED):
            crop = _blurred(crop, trial.across.blur, trial.down.blur)
        elif trial.allows_across():
            height, (side, middle, _) = rows.length, trial.across.blur.tolist()
            if side > 0:  # along one axis, OpenCV blurs several times faster when it is given a Gaussian
                crop = _blurred_across(crop, sigma=(2 * math.log(middle / side)) ** -0.5)
        else:
            return None
    return _sampled(crop, height, columns.kept)


def _blurred(pixels: NDArray[Any], across: NDArray[np.float32], down: NDArray[np.float32]) -> NDArray[Any]:
    """Blur with three taps along each axis. A large crop is done in strips that overlap by a row on each side."""
    strips = []
    for top in range(0, len(pixels), step := max(1, _PARALLEL_FILTER_PIXELS // pixels.shape[1] - 3)):
        source = pixels[max(top - 1, 0) : top + step + 1]
        strips.append(cv2.sepFilter2D(source, -1, across, down, borderType=cv2.BORDER_REPLICATE)[min(top, 1) :][:step])
    return strips[0] if len(strips) == 1 else np.concatenate(strips)


def _blurred_across(pixels: NDArray[Any], sigma: float) -> NDArray[Any]:
    """Blur each row. OpenCV gives its threads whole rows, so they are padded and passed as one long row."""
    padded = cv2.copyMakeBorder(pixels, 0, 0, 1, 1, cv2.BORDER_REPLICATE)
    return cv2.GaussianBlur(padded.reshape(1, -1, pixels.shape[2]), (3, 1), sigma).reshape(padded.shape)[:, 1:-1]


def _sampled(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Resize by linear sampling. A large result is made in strips, first across and then down."""
    if height * width < _PARALLEL_PIXELS:
        return cv2.resize(pixels, (width, height))
    across = scratch("sampled across", np.uint8, len(pixels), width, *pixels.shape[2:])
    for top in range(0, len(pixels), step := max(1, (_PARALLEL_PIXELS - 1) // width)):
        strip = across[top : top + step]
        cv2.resize(pixels[top : top + step], (width, len(strip)), strip)
    if len(across) == height:
        return across
    result = scratch("sampled", np.uint8, height, *across.shape[1:])
    for left in range(0, width, step := max(1, (_PARALLEL_PIXELS - 1) // height)):
        strip = result[:, left : left + step]
        cv2.resize(across[:, left : left + step], (strip.shape[1], height), strip)
    return result


@functools.lru_cache(maxsize=2048)
def _axis(length: int, resized: int, probes: int, stride: int, channels: int, filters: int) -> _Axis:
    """Inputs count values, of which a pixel has `channels`. The probes take turns at those."""
    ratio, numbers = length / resized, np.arange(probes)
    centres = (numbers * stride % probes * resized // probes + 0.5) * ratio - 0.5
    inputs = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
    distance = (inputs - centres).astype(np.float32)
    exact = np.maximum(max(ratio, 1) - np.abs(distance), 0) * ((inputs >= 0) & (inputs < length))
    exact /= exact.sum(axis=0)
    before, linear, after = (np.maximum(1 - np.abs(distance + shift), 0) for shift in (-1, 0, 1))
    # The blur moves a share of each pixel to its neighbours: the best share, by least squares.
    moved = before + after - 2 * linear
    share = ((exact - linear) * moved).sum() / (moved * moved).sum() if ratio > 1 else 0
    return _Axis(
        np.array([share, 1 - 2 * share, share], np.float32),
        inputs.clip(0, length - 1) * channels + numbers % channels,
        np.array([exact, linear + share * moved, linear][:filters], np.float32),
    )
