"""Finding all of a WAV file's sound where its size fields are wrong.

libsndfile believes a size that is too small, and gives what is left of a cut file, both without complaint.
A file states two sizes: of the whole (RIFF) and of the sound (data). Either may be the one that is wrong.
"""

import re
from typing import Literal

from tiercache.errors import SampleError

_Order = Literal["little", "big"]

_ORDERS: dict[bytes, _Order] = {b"RIFF": "little", b"RF64": "little", b"RIFX": "big"}
_CHUNK_HEADER_BYTES = 8
# Programs that write a WAV file to a pipe cannot know its length, and state about 2 or 4 GiB.
_UNKNOWN_BYTES = 0x7FFF0000
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_METADATA = re.compile(rb"LIST|id3 |ID3 |cue |smpl|bext|iXML|PEAK")
_APPENDED_TAG = re.compile(rb"TAG.{125}\Z|ID3[\x02-\x04]\x00|APETAGEX", re.DOTALL)
_METADATA_SEARCH_BYTES = 1 << 16


def with_true_sizes(data: bytes) -> bytes:
    """Return the file with the true size of its sound, or raise if it is cut. Other files are returned as they are."""
    if (order := _ORDERS.get(data[:4])) is None or data[8:12] != b"WAVE":
        return data
    chunks, at = {}, 12
    while b"data" not in chunks and at + _CHUNK_HEADER_BYTES <= len(data):
        chunks[data[at : at + 4]] = at + _CHUNK_HEADER_BYTES
        at = _after_chunk(data, at, order)
    if b"data" not in chunks:
        if data.startswith(b"data", at):
            raise SampleError("the WAV file is cut short, in its header")
        return data
    start = chunks[b"data"]
    fields = slice(4, 8), slice(start - 4, start)
    if (sizes := chunks.get(b"ds64")) and data.startswith(b"RF64"):  # it keeps both in 64 bits
        fields = slice(sizes, sizes + 8), slice(sizes + 8, sizes + 16)
    riff_bytes, stated_bytes = (int.from_bytes(data[field], order) for field in fields)
    sound_bytes = _sound_bytes(data, start, riff_bytes + _CHUNK_HEADER_BYTES, stated_bytes, order)
    if sound_bytes == stated_bytes:
        return data
    if not sound_bytes:
        raise SampleError("the WAV file is cut short: it has a header and no sound")
    field = fields[1]
    return b"".join((data[: field.start], sound_bytes.to_bytes(len(data[field]), order), data[field.stop :]))


def _after_chunk(data: bytes, at: int, order: _Order) -> int:
    size_bytes = int.from_bytes(data[at + 4 : at + _CHUNK_HEADER_BYTES], order)
    return at + _CHUNK_HEADER_BYTES + size_bytes + size_bytes % 2


def _sound_bytes(data: bytes, start: int, riff_end: int, stated_bytes: int, order: _Order) -> int:
    end = start + stated_bytes
    if end == len(data) and stated_bytes:
        return stated_bytes
    is_whole = riff_end in (len(data), len(data) + _CHUNK_HEADER_BYTES)  # some count the RIFF header too
    if end <= len(data) and any(_starts_metadata(data, at, order) for at in {end, end + stated_bytes % 2}):
        return stated_bytes
    if end < len(data) and stated_bytes and riff_end - end in (0, 1):
        if len(data) - end < _CHUNK_HEADER_BYTES or not data[end:].strip(b"\0"):
            return stated_bytes
        raise SampleError(
            f"the WAV file is damaged: its header states {stated_bytes} bytes of sound, "
            f"and {len(data) - end} more follow that may or may not be sound"
        )
    counts_header = stated_bytes in (len(data), len(data) - _CHUNK_HEADER_BYTES) and riff_end < end
    if not (is_whole or counts_header):
        if end > len(data) and stated_bytes < _UNKNOWN_BYTES:
            raise SampleError(f"the WAV file is cut short: it has {len(data) - start} of {stated_bytes} bytes of sound")
        if len(data) < riff_end < _UNKNOWN_BYTES:
            raise SampleError(f"the WAV file is cut short: it has {len(data)} of {riff_end} bytes")
    return _end_of_sound(data, start, order) - start


def _starts_metadata(data: bytes, at: int, order: _Order) -> bool:
    if at == len(data) or _METADATA.match(data, at) or _APPENDED_TAG.match(data, at):
        return True
    return bool(_CHUNK_NAME.match(data, at)) and _after_chunk(data, at, order) <= len(data) + 1


def _end_of_sound(data: bytes, start: int, order: _Order) -> int:
    """Return where the chunks that end the file begin, or else its end."""
    for found in _METADATA.finditer(data, max(start, len(data) - _METADATA_SEARCH_BYTES)):
        at = found.start()
        while _CHUNK_NAME.match(data, at):
            at = _after_chunk(data, at, order)
        if at - len(data) in (0, 1):
            return found.start()
    return len(data)
