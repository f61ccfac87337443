"""Files that PyAV reads whole: other containers than MP4, and MP4 files in fragments or with several edits."""

import io
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.extras import require
from tiercache._base.ranges import ints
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


def opened(data: bytes, format: str | None = None) -> Any:
    return require("av", "video").open(io.BytesIO(data), format=format, options=_OPTIONS, metadata_errors="ignore")


class Demuxed(NamedTuple):
    """A whole file's index and packets. If `is_counted`, frames have no times, so they are counted from the start."""

    movie: Movie
    video: list[Any]
    sound: list[Any]
    is_counted: bool


def _track(stream: Any, packets: list[Any], is_timed: bool) -> Track:
    ticks = [packet.pts if is_timed else packet.dts for packet in packets]
    rate = float(1 / stream.time_base)
    if None in ticks:
        period = packets[0].duration or rate / float(getattr(stream, "guessed_rate", None) or 25)
        ticks = [round((ticks[0] or 0) + number * period) for number in range(len(packets))]
    flags = np.array([(packet.is_keyframe, not packet.is_discard) for packet in packets], bool).reshape(-1, 2)
    nowhere = np.zeros(len(packets), np.int64)
    return Track(rate, ints(ticks), nowhere, nowhere, flags[:, 0], flags[:, 1])


def _check_end(container: Any, packets: list[Any], stream: Any) -> None:
    ends = ((p.pts + (p.duration or 0)) * float(p.time_base) for p in packets if p.pts is not None)
    stated, seconds = (container.duration or 0) / 1e6, max(ends, default=np.inf)
    is_short = container.format.name == "avi" and stream.frames * stream.time_base > seconds + _SLACK_SECONDS
    if is_short or stated > seconds + _SLACK_SECONDS + 1 / float(stream.guessed_rate or 1):
        raise VideoError(f"it is cut short at {seconds:.2f} s")
    if broken := [packet for packet in packets if packet.is_corrupt]:
        raise VideoError(f"it is damaged or cut short at {float((broken[0].dts or 0) * broken[0].time_base):.2f} s")


def demuxed(container: Any) -> Demuxed:
    """Read all of an open container's packets, and decode none."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise VideoError("it has no video track in a codec that PyAV decodes")
    stream, heard, packets = container.streams.video[0], container.streams.audio[:1], list[Any]()
    check_sides(stream.codec_context.width, stream.codec_context.height)
    for packet in container.demux():
        packets += [packet] if packet.size else []
        if len(packets) > MAX_PACKETS:
            raise VideoError(f"its packets are over the limit of {MAX_PACKETS:,}")
    _check_end(container, packets, stream)
    video = [packet for packet in packets if packet.stream_index == stream.index]
    sound = [packet for packet in packets if heard and packet.stream_index == heard[0].index]
    is_timed = container.format.name != "avi" and all(packet.pts is not None for packet in video)
    movie = Movie(b"", _track(stream, video, is_timed), _track(heard[0], sound, True) if sound else None)
    if is_counted := bool(not is_timed and stream.codec_context.has_b_frames):
        movie.video.is_key[movie.video.is_key.argmax() + 1 :] = False
    return Demuxed(movie, video, sound, is_counted)


def movie_in(data: bytes) -> Movie:
    try:
        with opened(data) as container:
            return Movie(b"", demuxed(container).movie.video, None)
    except require("av", "video").FFmpegError as error:
        raise VideoError(f"its {len(data):,} bytes are not a video, or are damaged ({error.strerror})") from None
