"""The fast way to read an ordinary JPEG: libjpeg-turbo directly, and no further down than needed.

Nothing here judges a file. Whatever is unusual or suspect gives None, and Pillow then decides.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    import simplejpeg
except ModuleNotFoundError:  # it has no wheel for the newest Python
    simplejpeg = None

DECODER_VERSION = simplejpeg and simplejpeg.__version__

_SEQUENTIAL = (0xC0, 0xC1)
_PROGRESSIVE, _START_OF_SCAN, _END_OF_IMAGE = 0xC2, 0xDA, 0xD9
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
# Colour is stored at a lower resolution and blended with the next stored row, so the last rows of
# a shortened image are not quite right.
_EXTRA_ROWS = 4


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    sequential: bool
    height_at: int
    scan_at: int


def header(data: bytes) -> Header | None:
    """The header of an 8-bit JPEG with one or three channels."""
    if data[:2] != b"\xff\xd8":
        return None
    at, frame = 2, None
    try:
        while True:
            prefix, marker, length = _SEGMENT.unpack_from(data, at)
            if prefix != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _START_OF_SCAN:
                return Header(*frame, at + 2 + length) if frame else None
            if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
                bits, height, width, channels = _FRAME.unpack_from(data, at + 4)
                if frame or bits != 8 or channels not in (1, 3) or not height or not width:
                    return None
                frame = (height, width, channels, marker in _SEQUENTIAL, at + 5)
            at += 2 + length
    except struct.error:
        return None


def _is_one_whole_scan(data: bytes, scan_at: int) -> bool:
    """Whether the first marker in the scan, other than restarts, is the end of the image."""
    scan = np.frombuffer(data, np.uint8)[scan_at:]
    codes = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1].tobytes()
    return codes.lstrip(b"\x00\xd0\xd1\xd2\xd3\xd4\xd5\xd6\xd7")[:1] == bytes([_END_OF_IMAGE])


def top_rows(data: bytes, head: Header, rows: int) -> NDArray[np.uint8] | None:
    """Decode at least the first `rows` rows as [H, W, C], or return None to leave the file to Pillow."""
    if simplejpeg is None:
        return None
    colorspace = "RGB" if head.channels == 3 else "GRAY"
    rows += _EXTRA_ROWS
    shorten = head.sequential and rows < head.height and _is_one_whole_scan(data, head.scan_at)
    source: bytes | bytearray = data
    try:
        if shorten:
            # The rows left over draw a warning, so decoding cannot be strict. Check the header now.
            simplejpeg.decode_jpeg_header(data)
            source = bytearray(data)
            struct.pack_into(">H", source, head.height_at, rows)
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(source, colorspace, strict=not shorten)
    except (ValueError, KeyError):  # simplejpeg has no name for some kinds of subsampling
        return None
    return pixels
