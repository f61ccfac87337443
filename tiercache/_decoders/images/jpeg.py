"""The fast way to read an ordinary JPEG: libjpeg-turbo directly, and only the part and the size that a crop needs.

Nothing here judges a file. Whatever is unusual or suspect gives None, and Pillow then decides.
"""

import functools
import math
import os
import struct
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tiercache import _native

SHRINKS = (4, 2)
"""The factors by which libjpeg-turbo may shrink an image."""

_SEQUENTIAL = (0xC0, 0xC1)
_PROGRESSIVE, _START_OF_SCAN, _QUANTISATION = 0xC2, 0xDA, 0xDB
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_LARGE_PIXELS = 1_000_000
_MOST_BITS_A_PIXEL, _MOST_ERROR = 4.5, 1.45
# The sum of the standard's table for brightness, which is quality 50.
_USUAL_STEPS = 3688


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    sequential: bool
    table_at: int
    scan_at: int


def header(data: bytes) -> Header | None:
    """Return the header of an 8-bit JPEG with one or three channels."""
    if data[:2] != b"\xff\xd8":
        return None
    at, frame, table_at = 2, None, 0
    try:
        while True:
            prefix, marker, length = _SEGMENT.unpack_from(data, at)
            if prefix != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _START_OF_SCAN:
                return Header(*frame, table_at, at + 2 + length) if frame else None
            if marker == _QUANTISATION:
                table_at = table_at or at + 4
            elif marker in _SEQUENTIAL or marker == _PROGRESSIVE:
                bits, height, width, channels = _FRAME.unpack_from(data, at + 4)
                if frame or bits != 8 or channels not in (1, 3) or not height or not width:
                    return None
                frame = (height, width, channels, marker in _SEQUENTIAL)
            at += 2 + length
    except struct.error:
        return None


@functools.cache
def has_library() -> bool:
    """Say whether the C module has found libjpeg-turbo in Pillow."""
    path = getattr(PIL.Image.core, "__file__", "")  # type: ignore[attr-defined]
    return _native.compiled is not None and _native.compiled.find_libjpeg(os.fsencode(path))


def part(data: bytes, head: Header, rows: range, columns: range, shrink: int = 1) -> NDArray[np.uint8] | None:
    """Decode these rows and columns of the shrunk image as [H, W, C], or return None to leave the file to Pillow."""
    if not (_native.compiled and has_library()):
        return None
    pixels = np.empty((len(rows), len(columns), head.channels), np.uint8)
    return pixels if _native.compiled.decode_jpeg(data, pixels, rows.start, columns.start, shrink) else None


def is_large(head: Header) -> bool:
    return head.sequential and head.height * head.width >= _LARGE_PIXELS


def shrink_for(data: bytes, head: Header, ratio: float, caution: float) -> int:
    """Return the factor by which a large image may be shrunk, where it is to be resized by `ratio` at least.

    Shrinking folds the finest detail into coarser patterns. So the error grows with the detail, and falls with what is
    left of the ratio. The estimate is fitted to pages of text, which are the worst of many kinds of image.
    """
    bits = 8 * (len(data) - head.scan_at) / (head.height * head.width)
    if bits > _MOST_BITS_A_PIXEL or data[head.table_at] or ratio < 2 * min(SHRINKS):
        return 1
    coarseness = sum(data[head.table_at + 1 : head.table_at + 65]) / _USUAL_STEPS
    allowed = {shrink: _MOST_ERROR / caution / (0.4 + 0.85 * shrink**2 / ratio) for shrink in SHRINKS}
    detail = bits * max(coarseness**0.7, 0.3)  # as bits a pixel at quality 50
    if detail <= max(allowed.values()):
        detail = max(detail, _pattern(data, head))
    return next((shrink for shrink in SHRINKS if ratio >= 2 * shrink and detail <= allowed[shrink]), 1)


def _pattern(data: bytes, head: Header) -> float:
    """Return the detail in the top rows. A regular pattern, as in cloth or on a screen, has much in few bits."""
    if (top := part(data, head, range(8), range(head.width))) is None:
        return math.inf
    grey = top[..., head.channels // 2].astype(np.int16)
    return 0.045 * float(max(np.abs(np.diff(grey, 2, axis=axis)).mean() for axis in (0, 1)))
