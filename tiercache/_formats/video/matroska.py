"""Finding damage in the structure of a Matroska or WebM file. No I/O.

FFmpeg passes over what it cannot parse, up to the next cluster, and only logs that. Clips would jump over those frames.
"""

from typing import NamedTuple

_SEGMENT, _CLUSTER = bytes.fromhex("18538067"), bytes.fromhex("1f43b675")
_BLOCK_GROUP, _BLOCKS = b"\xa0", (b"\xa1", b"\xa3")
_MOST_ID_BYTES, _MOST_SIZE_BYTES = 4, 8


class Flaw(NamedTuple):
    position: int
    is_cut: bool


def _width(data: bytes, at: int) -> int:
    """An EBML number has one byte more than it has leading zero bits."""
    return 9 - data[at].bit_length() if at < len(data) else 1


def first_flaw(data: bytes) -> Flaw | None:
    """Return the first element that does not start where the one before it ends, or that the file does not hold."""
    at, end = 0, len(data.rstrip(b"\0\r\n"))  # where it states no length, it may be padded
    while at < end:
        size_at = at + _width(data, at)
        body_at = size_at + (width := _width(data, size_at))
        if size_at - at > _MOST_ID_BYTES or width > _MOST_SIZE_BYTES:
            return Flaw(at, False)
        name, unknown = data[at:size_at], (1 << 7 * width) - 1
        size = int.from_bytes(data[size_at:body_at]) & unknown
        if name in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            end = body_at + size if name == _SEGMENT and size != unknown else end
            size = 0  # go on with the elements inside it
        if body_at + size > len(data):
            return Flaw(at, end > len(data) or name in _BLOCKS)
        if name in _BLOCKS and not any(data[body_at : body_at + 1]):  # the number of its track
            return Flaw(at, False)
        at = body_at + size
    return None
