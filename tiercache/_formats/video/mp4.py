"""The index of an MP4 or MOV file, from the sample tables of ISO/IEC 14496-12. No I/O.

PyAV tells when a packet is shown only once it has read that packet, so the tables are read here. What describes the
codecs stays as it is, for PyAV.
"""

import struct
from collections.abc import Generator, Iterator

import numpy as np

from tiercache._base.ranges import Ints, expand, ints, starts_of
from tiercache._base.units import KIB, MIB
from tiercache._formats.video.tracks import MAX_PACKETS, Movie, Track, VideoError, check_sides

MAX_INDEX_BYTES = 128 * MIB
_HEAD_BYTES, _TAIL_BYTES = 512, 4 * KIB
_MAX_TOP_BOXES = 64
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")
_PRORES = (b"apco", b"apcs", b"apcn", b"apch", b"ap4h", b"ap4x")
_CODECS = (b"avc1", b"avc3", b"hvc1", b"hev1", b"vp09", b"av01", b"mp4v", b"jpeg", *_PRORES)
_DESCRIPTIONS = (b"tkhd", b"mdhd", b"hdlr", b"stsd")
_NESTS = (b"mdia", b"minf", b"stbl")

Boxes = dict[bytes, memoryview]


class _IrregularError(Exception):
    """The file may be sound, but only a demuxer that has all of it can tell its frames."""


def _header(data: bytes | memoryview, rest_bytes: int) -> tuple[bytes, int, int]:
    """Return a box's kind, the size of its header, and its whole size."""
    size, kind = struct.unpack_from(">I4s", data)
    header, size = (16, struct.unpack_from(">Q", data, 8)[0]) if size == 1 else (8, size or rest_bytes)
    if size < header:
        raise ValueError(f"a box has {size} bytes")
    return kind, header, size


def _children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        kind, header, size = _header(data, len(data))
        yield kind, data[header:size]
        data = data[size:]


def _box(kind: bytes, body: bytes | memoryview) -> bytes:
    return struct.pack(">I4s", 8 + len(body), kind) + body


def _flat(data: memoryview, nests: tuple[bytes, ...] = (b"edts", *_NESTS)) -> Boxes:
    """Return a track's boxes by kind. The first counts, since QuickTime has a second `hdlr` further in."""
    boxes = Boxes()
    for kind, body in _children(data):
        boxes = (_flat(body, nests[nests.index(kind) + 1 :]) if kind in nests else {kind: body}) | boxes
    return boxes


def _described(data: memoryview, nests: tuple[bytes, ...] = _NESTS) -> bytes:
    """Return a track without its samples."""
    return b"".join(
        _box(kind, body if kind in _DESCRIPTIONS else _described(body, nests[1:]))
        for kind, body in _children(data)
        if kind in (*_DESCRIPTIONS, *nests[:1])
    )


def _table(box: memoryview, columns: int, dtype: str = ">u4", at: int = 4) -> Ints:
    (count,) = struct.unpack_from(">I", box, at)
    table: Ints = ints(np.frombuffer(box, dtype, count * columns, at + 4)).reshape(count, columns).T
    return table


def _rate(header: memoryview) -> int:
    rate: int = struct.unpack_from(">I", header, 20 if header[0] else 12)[0]
    if not rate:
        raise ValueError("a clock has no rate")
    return rate


def _spread(box: memoryview, count: int) -> Ints:
    """Return a value for each of `count` samples, from a table of runs."""
    lengths, values = _table(box, 2, ">i4")
    if lengths.sum() < count:
        raise ValueError(f"it has times for {lengths.sum()} of {count} packets")
    spread: Ints = values.repeat(np.diff(np.minimum(starts_of(lengths), count)))
    return spread


def _edit(boxes: Boxes, movie_rate: int, rate: int) -> tuple[int, int, float]:
    """Return the track's delay, and the first tick that is shown and the end of those."""
    box = boxes.get(b"elst", memoryview(bytes(8)))
    layout = struct.Struct(">QqI" if box[0] else ">IiI")
    edits = list(layout.iter_unpack(box[8 : 8 + layout.size * struct.unpack_from(">I", box, 4)[0]]))
    delay = round(edits.pop(0)[0] * rate / movie_rate) if edits and edits[0][1] == -1 else 0
    if not edits:
        return delay, 0, np.inf
    length, first, speed = edits[0]
    if len(edits) > 1 or speed != 1 << 16 or first < 0 or not length:
        raise _IrregularError
    return delay, first, first + (length * rate + movie_rate // 2) // movie_rate


def _track(boxes: Boxes, movie_rate: int, is_sound: bool) -> Track:
    if b"stsz" not in boxes or struct.unpack_from(">I", boxes[b"stsd"], 4)[0] != 1:
        raise _IrregularError
    rate, (size, count) = _rate(boxes[b"mdhd"]), struct.unpack_from(">II", boxes[b"stsz"], 4)
    (chunks,) = _table(boxes[b"stco"], 1) if b"stco" in boxes else _table(boxes[b"co64"], 1, ">i8")
    firsts, lengths, _ = _table(boxes[b"stsc"], 3)
    if len(firsts) and (firsts[0] != 1 or (np.diff(firsts) < 0).any()):
        raise ValueError("its chunks are out of order")
    lengths = lengths.repeat(np.diff(np.minimum(firsts - 1, len(chunks)), append=len(chunks)))
    if lengths.sum() < count:
        raise ValueError(f"it has places for {lengths.sum()} of {count} packets")
    lengths = np.diff(np.minimum(starts_of(lengths), count))
    if is_sound and size and (_table(boxes[b"stts"], 2)[1] == 1).all():  # PCM, where a chunk serves as a packet
        channels, bits = struct.unpack_from(">HH", boxes[b"stsd"], 32)
        offsets, sizes = chunks, lengths * (size if size > 1 else channels * bits // 8)
        ticks = starts_of(lengths)[:-1]
    else:
        if count > MAX_PACKETS:
            raise VideoError(f"its {count:,} packets are over the limit of {MAX_PACKETS:,}")
        sizes = np.full(count, size) if size else _table(boxes[b"stsz"], 1, at=8)[0]
        chunk, before = expand(lengths)[0], starts_of(sizes)
        offsets = chunks[chunk] + before[:-1] - before[starts_of(lengths)[chunk]]
        ticks = starts_of(_spread(boxes[b"stts"], count))[:-1]
        ticks += _spread(boxes[b"ctts"], count) if b"ctts" in boxes else 0
    is_key = np.full(len(ticks), b"stss" not in boxes)
    if b"stss" in boxes and len(ticks):
        keys = _table(boxes[b"stss"], 1)[0]
        is_key[keys - 1 if len(keys) else 0] = True
    delay, first, end = _edit(boxes, movie_rate, rate)
    is_shown = (sizes > 0) & (end == np.inf or (first <= ticks) & (ticks < end))
    return Track(rate, ticks - first + delay, offsets, sizes, is_key, is_shown)


def _movie(moov: memoryview, size_bytes: int) -> Movie:
    top, found = dict(_children(moov)), dict[bytes, memoryview]()
    if b"mvex" in top or b"cmov" in top:
        raise _IrregularError
    for kind, body in _children(moov):
        if kind == b"trak":
            found.setdefault(bytes(_flat(body)[b"hdlr"][8:12]), body)
    if b"vide" not in found:
        raise VideoError("it has no video track")
    boxes, movie_rate = _flat(found[b"vide"]), _rate(top[b"mvhd"])
    check_sides(*struct.unpack_from(">HH", boxes[b"stsd"], 40))
    if boxes[b"stsd"][12:16] not in _CODECS:
        raise _IrregularError
    video = _track(boxes, movie_rate, False)
    sound = _track(_flat(found[b"soun"]), movie_rate, True) if b"soun" in found else None
    for track in filter(None, (video, sound)):
        if (is_lost := (track.offsets < 0) | (track.offsets > size_bytes - track.sizes)).any():
            seconds = max(0.0, track.ticks[is_lost].min() / track.rate - video.origin_seconds)
            raise VideoError(f"it is cut short at {seconds:.2f} s, after {size_bytes:,} bytes")
    tracks = (_box(b"trak", _described(found[kind])) for kind in (b"vide", b"soun") if kind in found)
    return Movie(_box(b"moov", _box(b"mvhd", top[b"mvhd"]) + b"".join(tracks)), video, sound)


def search(size_bytes: int) -> Generator[tuple[int, int], bytes, Movie | None]:
    """Yield each offset and length to read, and return the index, or None for a file that must be read whole."""
    at, brands, data = 0, b"", (yield 0, _HEAD_BYTES)
    if data[4:8] not in _FIRST_BOXES:
        return None
    try:
        for _ in range(_MAX_TOP_BOXES):
            if at + 16 > size_bytes:
                raise VideoError(f"it ends after {size_bytes:,} bytes with no index, so it is cut short from 0.00 s on")
            if len(data) < 16:  # what follows the media is nearly always the index, and little else
                data = yield at, min(max(_TAIL_BYTES, size_bytes // 100), MAX_INDEX_BYTES)
            kind, header, size = _header(data, size_bytes - at)
            if kind == b"ftyp":
                brands = data[:size] if size <= len(data) else b""
            if kind == b"moov":
                if size > MAX_INDEX_BYTES:
                    raise VideoError(f"its index of {size:,} bytes is over the limit of 128 MiB")
                if at + size > size_bytes:
                    raise VideoError(f"it is cut short inside its index, after {size_bytes:,} bytes, from 0.00 s on")
                data += (yield at + len(data), size - len(data)) if size > len(data) else b""
                movie = _movie(memoryview(data)[header:size], size_bytes)
                movie.head = brands + movie.head
                return movie
            at, data = at + size, data[size:]
    except _IrregularError:
        pass
    except (struct.error, ValueError, KeyError, IndexError, OverflowError) as error:
        cause = f"it lacks the box {error.args[0].decode()}" if isinstance(error, KeyError) else error
        raise VideoError(f"its index is damaged ({cause})") from None
    return None


def movie_in(data: bytes) -> Movie | None:
    """Return what `search` does, for a file that is at hand."""
    steps = search(len(data))
    offset, length = next(steps)
    try:
        while True:
            offset, length = steps.send(data[offset : offset + length])
    except StopIteration as end:
        movie: Movie | None = end.value
        return movie
