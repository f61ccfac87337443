"""A bilinear resize at half the exact one's cost, for the crops on which it is close enough.

A three-tap blur and then linear sampling imitate Pillow's triangle filter well on most photographs,
and badly on sharp, noisy ones. So both filters are first tried on pixels spread all over the crop.
Where it fails, imitating along one axis only is mostly still close enough.
"""

import functools
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tiercache._data.images.geometry import View

# Up to this ratio, both filters read the same four pixels along an axis.
_MAX_RATIO = 2
# The limit, in 255ths, on the probes' mean error plus three standard errors. Whole crops then stay under 1.4.
_MAX_ERROR = 1.4
# Two neighbouring Fibonacci numbers make a lattice that covers rows, columns and area evenly.
_PROBES, _PROBE_STRIDE = 377, 233
_PROBE_NUMBERS = np.arange(_PROBES)


class _Axis(NamedTuple):
    """The blur along an axis; for each probe, four `inputs` and their exact and imitated `weights`."""

    blur: NDArray[np.float32]
    inputs: NDArray[np.intp]
    weights: NDArray[np.float32]


def resize(pixels: NDArray[np.uint8], view: View) -> NDArray[Any] | None:
    """The view of `pixels`, [H, W, C], not yet mirrored; None where that needs the exact filter.

    Where only the imitation across is close enough, the result still has all the rows of the crop.
    """
    rows, columns = view.rows, view.columns
    if any(span.kept != span.resized or span.length > span.kept * _MAX_RATIO for span in (rows, columns)):
        return None
    crop: NDArray[Any] = pixels[rows.start :, columns.start :][: rows.length, : columns.length]
    height = rows.kept
    # For enlarging, linear sampling is the triangle filter.
    if rows.length > rows.kept or columns.length > columns.kept:
        down, across = _axis(rows.length, rows.kept, 1), _axis(columns.length, columns.kept, _PROBE_STRIDE)
        lines = _probed_lines(pixels, view, down, across)
        exact, imitated = np.einsum("fxp,fxp->fp", lines, across.weights)
        if _is_close(exact, imitated):
            crop = cv2.sepFilter2D(crop, -1, across.blur, down.blur, borderType=cv2.BORDER_REPLICATE)
        elif _is_close(exact, np.einsum("xp,xp->p", lines[0], across.weights[1])):
            height, (side, middle, _) = rows.length, across.blur.tolist()
            if side > 0:  # along one axis, OpenCV blurs several times faster when it is given a Gaussian
                sigma = (2 * math.log(middle / side)) ** -0.5
                crop = cv2.GaussianBlur(crop, (3, 1), sigma, borderType=cv2.BORDER_REPLICATE)
        else:
            return None
    return cv2.resize(crop, (columns.kept, height), interpolation=cv2.INTER_LINEAR)


def _probed_lines(pixels: NDArray[np.uint8], view: View, down: _Axis, across: _Axis) -> NDArray[np.float32]:
    """Each probe's four columns, filtered downwards both exactly and by the imitation."""
    _, width, channels = pixels.shape
    corner = (view.rows.start * width + view.columns.start) * channels
    offsets = across.inputs * channels + _PROBE_NUMBERS % channels
    patches = pixels.reshape(-1)[corner:].take(down.inputs[:, None] * (width * channels) + offsets)
    lines: NDArray[np.float32] = np.einsum("yxp,fyp->fxp", patches.astype(np.float32), down.weights)
    return lines


def _is_close(exact: NDArray[np.float32], imitated: NDArray[np.float32]) -> bool:
    """By a high estimate of the mean absolute error. OpenCV's statistics would let go of the GIL."""
    errors = np.abs(exact - imitated)
    mean = float(errors.sum()) / _PROBES
    variance = max(float(np.square(errors).sum()) / _PROBES - mean * mean, 0)
    return mean + 3 * math.sqrt(variance / _PROBES) <= _MAX_ERROR


@functools.lru_cache(maxsize=1024)
def _axis(length: int, resized: int, stride: int) -> _Axis:
    ratio = length / resized
    outputs = _PROBE_NUMBERS * stride % _PROBES * resized // _PROBES
    centres = (outputs + 0.5) * ratio - 0.5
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
        inputs.clip(0, length - 1),
        np.array([exact, linear + share * moved], np.float32),
    )
