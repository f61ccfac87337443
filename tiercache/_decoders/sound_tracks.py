"""Sound that PyAV decodes: M4A and AAC files, and the sound of a clip."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError
from tiercache._base.units import GIB
from tiercache._decoders import rates
from tiercache._formats.video.clips import Clip
from tiercache._formats.video.containers import opened
from tiercache.errors import SampleError

MAX_DECODED_BYTES = 4 * GIB
TOO_LONG = "the sound file states no length, or one over 4 GiB decoded: encode it again, in parts"
# Packets follow on from each other, unless their times say that there is a longer gap than this.
_DRIFT_SECONDS = 0.01

Sound = tuple[NDArray[np.float32], int]
"""`[frames, channels]`, and the frames a second."""


def planar(frames: NDArray[np.float32], rate: int) -> tuple[NDArray[np.float32], int]:
    """Return finished sound as `[channels, frames]`, and have the loader compare its rate with its batch's."""
    rates.note(rate)
    return np.ascontiguousarray(frames.T), rate


def numbered_packets(parts: list[Any]) -> Iterator[tuple[int, Any]]:
    """Yield each part that is not empty as a packet, with its place, which its frame will have as `pts`."""
    av = require("av", "video")
    for number, part in enumerate(parts):
        if size_bytes := len(memoryview(part)):
            packet = part
            if not isinstance(part, av.Packet):
                (packet := av.Packet(size_bytes)).update(part)  # a copy has the padding that decoders read into
            packet.pts = number
            yield number, packet


def _floats(frame: Any) -> NDArray[np.float32]:
    """Return a frame as `[frames, channels]`. PyAV's resampler would leave threads that hang a forked child."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    values: NDArray[np.float32] = stored.astype(np.float32)
    if stored.dtype.kind == "f":
        return values
    return values / np.float32(1 << 8 * stored.itemsize - 1) - np.float32(stored.dtype.kind == "u")


def _joined(frames: Iterable[Any]) -> Sound | None:
    parts, size_bytes, kinds = [], 0, set()
    for frame in frames:
        parts.append(_floats(frame))
        kinds.add((frame.sample_rate, parts[-1].shape[1]))
        if len(kinds) > 1:
            raise MisfitError("its sound changes its rate or its channels midway: encode it again")
        if (size_bytes := size_bytes + parts[-1].nbytes) > MAX_DECODED_BYTES:
            raise MisfitError(TOO_LONG)
    return (np.concatenate(parts), kinds.pop()[0]) if parts else None


def sound_of_file(data: bytes) -> Sound:
    def frames(container: Any) -> Iterator[Any]:
        stream = container.streams.audio[0]
        if any(entry.pos + entry.size > len(data) for entry in stream.index_entries):
            raise SampleError(f"the sound file is cut short, after {len(data)} bytes")
        yield from container.decode(stream)

    try:
        with opened(data) as container:
            if not container.streams.audio:
                raise MisfitError("it has no sound track: for its pictures, use decoders.Video()")
            sound = _joined(frames(container))
    except require("av", "video").FFmpegError as error:
        raise SampleError(f"the M4A or AAC file is cut short or damaged: {error.strerror}") from None
    if sound is None:
        raise SampleError(f"the M4A or AAC file of {len(data)} bytes has no sound, so it may be cut short")
    return sound


def sound_of_clip(container: Any, clip: Clip) -> Sound | None:
    """Return exactly the clip's period, with silence wherever the track has nothing."""
    if not clip.sound:
        return None
    if not container.streams.audio or (context := container.streams.audio[0].codec_context) is None:
        raise MisfitError("its sound is in a codec that PyAV does not decode: leave audio=True out")
    context.options = {"flags2": "+skip_manual"}  # or a codec's delay would be cut from wherever decoding starts
    packets = [packet for _, packet in numbered_packets(clip.sound)]
    frames = [frame for packet in (*packets, None) for frame in context.decode(packet)]
    if not frames:
        return None
    (start, end), rate, channels = clip.period, frames[0].sample_rate, frames[0].layout.nb_channels
    if 4 * (count := round((end - start) * rate)) * channels > MAX_DECODED_BYTES:
        raise MisfitError(TOO_LONG)
    places = [(round((clip.sound_seconds[frame.pts or 0] - start) * rate), frame.samples) for frame in frames]
    values, result, at = (_joined(frames) or (np.zeros(0), 0))[0], np.zeros((count, channels), np.float32), places[0][0]
    for stated, length in places:
        at = stated if abs(stated - at) > _DRIFT_SECONDS * rate else at
        heard = values[max(-at, 0) : max(min(length, count - at), 0)]
        result[max(at, 0) :][: len(heard)] = heard
        values, at = values[length:], at + length
    return result, rate
