"""A video file's packets: where they lie, when they are shown, and which of them a frame needs. No I/O."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints

MAX_PACKETS = 1 << 24
MAX_PIXELS = 8192 * 8192
# A sound codec's packet depends on the ones before it. Opus takes the longest to settle.
_PRE_ROLL_SECONDS = 0.15

Seconds = NDArray[np.float64]


class VideoError(Exception):
    """The file is damaged, or over a limit. The message calls it "it"."""


def check_sides(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise VideoError(f"its frames of {width}x{height} are over the limit of 8192x8192 pixels")


@dataclass
class Track:
    """Packets in the order of decoding. `ticks` say when each is shown, and there are `rate` of them in a second."""

    rate: float
    ticks: Ints
    offsets: Ints
    sizes: Ints
    is_key: Flags
    is_shown: Flags

    @cached_property
    def _keys(self) -> Ints:
        return np.flatnonzero(self.is_key)

    def _key_of(self, packets: Ints) -> Ints:
        """Return the number of the keyframe that each packet is decoded from, or -1."""
        if not len(self._keys):
            return np.full_like(packets, -1)
        number = self._keys.searchsorted(packets, "right") - 1
        # In an open group, the frames that are shown before its keyframe refer to the group before.
        earlier: Ints = np.maximum(number - (self.ticks[packets] < self.ticks[self._keys[number]]), -1)
        return earlier

    @cached_property
    def frames(self) -> Ints:
        """The packet of each frame, in the order of showing."""
        shown = np.flatnonzero(self.is_shown)
        shown = shown[self._key_of(shown) >= 0]
        return shown[self.ticks[shown].argsort(kind="stable")]

    @cached_property
    def origin_seconds(self) -> float:
        """When the first frame is shown. All other times count from there."""
        return float(self.ticks[self.frames[0]] / self.rate) if len(self.frames) else 0.0

    @cached_property
    def seconds(self) -> Seconds:
        """When each frame is shown."""
        ticks = self.ticks[self.frames]
        return (ticks - ticks[:1]) / self.rate

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the times say that frames are shown as they are decoded. Some files with B-frames wrongly do."""
        return bool((np.diff(self.ticks) >= 0).all())

    def needed_for(self, frames: Ints) -> slice:
        """Return the packets to decode for these frames: from a keyframe to the last that is wanted.

        Where the track `is_in_order`, one more lets the decoder see whether that is true.
        """
        packets = self.frames[frames]
        end = int(packets.max()) + 1
        end += bool(self.is_in_order and end < len(self.is_key) and not self.is_key[end])
        return slice(int(self._keys[self._key_of(packets).min()]), end)

    def period_of(self, frames: Ints) -> tuple[float, float]:
        """Return when a clip of these frames starts and ends. Its last frame lasts as long as the mean of the rest."""
        times = self.seconds[frames]
        spaced = times if len(times) > 1 else self.seconds
        return float(times[0]), float(times[-1] + (spaced[-1] - spaced[0]) / max(1, len(spaced) - 1))

    def heard_in(self, start_seconds: float, end_seconds: float) -> slice:
        """Return the packets of a sound track to decode for this period, on the track's own clock."""
        first, end = self.ticks.searchsorted(
            [int((start_seconds - _PRE_ROLL_SECONDS) * self.rate), int(end_seconds * self.rate) + 1]
        )
        return slice(max(0, int(first) - 2), int(end))

    def extent(self, packets: slice) -> tuple[int, int]:
        """Return the first byte of these packets, and the one after their last."""
        offsets = self.offsets[packets]
        return int(offsets.min()), int((offsets + self.sizes[packets]).max())

    def packed(self) -> tuple[float, bytes]:
        """Differences, with their bytes sorted by weight, deflate to two or three bytes a packet."""
        gaps = self.offsets - np.append(0, (self.offsets + self.sizes)[:-1])
        table = np.stack([np.diff(self.ticks, prepend=0), gaps, self.sizes, self.is_key + 2 * self.is_shown])
        return self.rate, zlib.compress(table.astype("<i8").reshape(-1, 1).view(np.uint8).T.tobytes(), 1)

    @classmethod
    def unpacked(cls, rate: float, data: bytes) -> "Track":
        planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(8, -1)
        steps, gaps, sizes, flags = np.ascontiguousarray(planes.T).view("<i8").reshape(4, -1)
        return cls(rate, steps.cumsum(), (gaps + sizes).cumsum() - sizes, sizes.copy(), flags & 1 > 0, flags & 2 > 0)


@dataclass
class Movie:
    """A file's index. `head` is a header that describes its codecs, or is empty where each clip has the whole file."""

    head: bytes
    video: Track
    sound: Track | None

    def heard_with(self, frames: Ints) -> slice | None:
        """Return the packets of sound for a clip of these frames, if there are any."""
        if self.sound is None:
            return None
        start, end = (self.video.origin_seconds + time for time in self.video.period_of(frames))
        packets = self.sound.heard_in(start, end)
        return packets if packets.stop > packets.start else None

    def packed(self) -> bytes:
        return msgspec.msgpack.encode([self.head, self.video.packed(), self.sound and self.sound.packed()])

    @classmethod
    def unpacked(cls, data: memoryview) -> "Movie":
        head, video, sound = msgspec.msgpack.decode(data)
        return cls(head, Track.unpacked(*video), sound and Track.unpacked(*sound))
