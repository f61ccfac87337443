"""Files that PyAV must read whole to index: other containers, and MP4 files in fragments or with several edits.

Where such a file holds each packet in one piece, and starts with a header that describes its codecs, its clips are then
byte ranges like any others. Otherwise each clip has the whole file.
"""

import contextlib
import io
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.extras import require
from tiercache._base.ranges import ints
from tiercache._base.units import KIB, MIB
from tiercache._formats.video import matroska, mpegts
from tiercache._formats.video.tracks import MAX_PACKETS, MAX_PIXELS, Movie, Track, VideoError, check_sides

# FFmpeg also knows playlists, which would have it open whatever files and URLs they name.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,gif,aac",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
    "threads": "1",
}
# A container's stated duration may be rounded, or count a delay that its packets do not.
_SLACK_SECONDS = 0.5
# A small file costs little to read whole, and its header would swell the manifest.
_LEAST_RANGED_BYTES, _MOST_HEAD_BYTES = MIB, 64 * KIB
# How far a packet may lie from where the demuxer says: several can share one block, and one position.
_SEARCH_BYTES = 64 * KIB


def opened(data: bytes) -> Any:
    format = "mov" if data[4:8] in (b"ftyp", b"moov") else None
    return require("av", "video").open(io.BytesIO(data), format=format, options=_OPTIONS, metadata_errors="ignore")


class Demuxed(NamedTuple):
    """A whole file's index and packets. If `is_counted`, frames have no times, so they are counted from the start."""

    movie: Movie
    video: list[Any]
    sound: list[Any]
    is_counted: bool


def _is_shown(packet: Any, codec: str) -> bool:
    """VP8 has packets that only serve as references, and a bit that tells them."""
    return not packet.is_discard and (codec != "vp8" or bool(memoryview(packet)[0] & 0x10))


def _without_leading(packets: list[Any]) -> list[Any]:
    """Drop the frames with no time that follow the first keyframe, where Matroska was cut at an open group."""
    timed = (number for number, packet in enumerate(packets) if number and packet.pts is not None)
    return packets[:1] + packets[next(timed, 1) :] if packets and packets[0].pts is not None else packets


def _track(stream: Any, packets: list[Any], is_timed: bool) -> Track:
    ticks = [packet.pts if is_timed else packet.dts for packet in packets]
    rate = float(1 / stream.time_base)
    if None in ticks:
        period = packets[0].duration or rate / float(getattr(stream, "guessed_rate", None) or 25)
        ticks = [round((ticks[0] or 0) + number * period) for number in range(len(packets))]
    codec = stream.codec_context and stream.codec_context.name
    flags = np.array([(packet.is_keyframe, _is_shown(packet, codec)) for packet in packets], bool).reshape(-1, 2)
    nowhere = np.zeros(len(packets), np.int64)
    return Track(rate, ints(ticks), nowhere, nowhere, flags[:, 0], flags[:, 1])


def _check_end(container: Any, data: bytes, packets: list[Any], stream: Any) -> None:
    ends = ((p.pts + (p.duration or 0)) * float(p.time_base) for p in packets if p.pts is not None)
    stated, seconds = (container.duration or 0) / 1e6, max(ends, default=np.inf)
    is_short = container.format.name == "avi" and stream.frames * stream.time_base > seconds + _SLACK_SECONDS
    is_short |= container.format.name == "mpegts" and mpegts.ends_inside_a_packet(data, packets)
    if is_short or stated > seconds + _SLACK_SECONDS + 1 / float(stream.guessed_rate or 1):
        raise VideoError(f"it is cut short at {seconds:.2f} s")
    if broken := [packet for packet in packets if packet.is_corrupt]:
        raise VideoError(f"it is damaged or cut short at {float((broken[0].dts or 0) * broken[0].time_base):.2f} s")


def _check_matroska(data: bytes, packets: list[Any]) -> None:
    if flaw := matroska.first_flaw(data):
        times = (p.pts * float(p.time_base) for p in packets if p.pts is not None and (p.pos or 0) < flaw.position)
        raise VideoError(f"it is {'cut short' if flaw.is_cut else 'damaged'} at {max(times, default=0):.2f} s")


def demuxed(container: Any, data: bytes) -> Demuxed:
    """Read all of the packets of a container that was opened from `data`, and decode none."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise VideoError("it has no video track in a codec that PyAV decodes")
    stream, heard, packets = container.streams.video[0], container.streams.audio[:1], list[Any]()
    check_sides(stream.codec_context.width, stream.codec_context.height)
    for packet in container.demux():
        packets += [packet] if packet.size else []
        if len(packets) > MAX_PACKETS:
            raise VideoError(f"its packets are over the limit of {MAX_PACKETS:,}")
    _check_end(container, data, packets, stream)
    video = [packet for packet in packets if packet.stream_index == stream.index]
    if "matroska" in container.format.name:
        _check_matroska(data, packets)
        video = _without_leading(video)
    sound = [packet for packet in packets if heard and packet.stream_index == heard[0].index]
    is_timed = container.format.name != "avi" and all(packet.pts is not None for packet in video)
    movie = Movie(b"", _track(stream, video, is_timed), _track(heard[0], sound, True) if sound else None)
    if is_counted := bool(not is_timed and stream.codec_context.has_b_frames):
        movie.video.is_key[movie.video.is_key.argmax() + 1 :] = False
    return Demuxed(movie, video, sound, is_counted)


def _placed(track: Track, packets: list[Any], data: bytes) -> Track | None:
    """Return the track with its packets' places in `data`, or None if a packet is more than some bytes there."""
    offsets = [0]
    for packet in packets:
        near = offsets[-1] if packet.pos is None else packet.pos
        offsets.append(data.find(packet, near, near + packet.size + _SEARCH_BYTES))
        if offsets[-1] < 0 or packet.has_sidedata("new_extradata") or packet.has_sidedata("palette"):
            return None
    return replace(track, offsets=ints(offsets[1:]), sizes=ints([packet.size for packet in packets]))


def _codecs(container: Any) -> list[Any]:
    contexts = [stream.codec_context for stream in (*container.streams.video[:1], *container.streams.audio[:1])]
    return [context and (context.name, context.extradata) for context in contexts]


def _ranged(data: bytes, container: Any, found: Demuxed) -> Movie | None:
    """Return an index by which clips are byte ranges, if the file allows one."""
    if len(data) < _LEAST_RANGED_BYTES or found.is_counted or not found.video:
        return None
    video = _placed(found.movie.video, found.video, data)
    sound = found.movie.sound and _placed(found.movie.sound, found.sound, data)
    if not video or (found.sound and not sound):
        return None
    head_bytes = min(int(track.offsets.min()) for track in (video, sound) if track)
    if head_bytes > _MOST_HEAD_BYTES:
        return None
    with contextlib.suppress(require("av", "video").FFmpegError), opened(data[:head_bytes]) as head:
        return Movie(data[:head_bytes], video, sound) if _codecs(head) == _codecs(container) else None
    return None


def movie_in(data: bytes) -> Movie:
    try:
        with opened(data) as container:
            found, stream = demuxed(container, data), container.streams.video[0]
            is_unchecked = (container.format.name, stream.codec_context.name) == ("mpegts", "hevc")
            if is_unchecked and found.video and mpegts.ends_inside_a_frame(stream, found.video):
                raise VideoError(f"it is cut short at {found.movie.video.seconds[-1]:.2f} s, inside its last frame")
            return _ranged(data, container, found) or Movie(b"", found.movie.video, None)
    except require("av", "video").FFmpegError as error:
        raise VideoError(f"its {len(data):,} bytes are not a video, or are damaged ({error.strerror})") from None
