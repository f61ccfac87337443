"""Which frames make a clip, and the bytes that stand for one until it is decoded. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tiercache._base.arguments import whole_number
from tiercache._base.ranges import Ints, starts_of
from tiercache._formats.video.tracks import Movie, Seconds, Track
from tiercache.errors import ConfigError

MAGIC = b"\x89tiercache clip\n"
MAX_FRAMES = 1 << 16
RANDOM = "random"
# Matroska rounds times to milliseconds, and so do people.
_ROUNDING_SECONDS = 0.001


class Clips(NamedTuple):
    """The clips of one stretch of a file. Each takes the `places` in `grid` from one of the `starts` on."""

    grid: Ints
    starts: Ints
    places: Ints
    repeating: int
    """How many more there would be, but for a frame that they would have twice."""

    def frames_of(self, number: int) -> Ints:
        frames: Ints = self.grid[self.starts[number] + self.places]
        return frames


@dataclass(frozen=True)
class Sampling:
    """The options of the video format that choose frames."""

    frames: int = 16
    step: int = 1
    stride: int | str | None = None
    fps: float | None = None

    @classmethod
    def checked(cls, options: dict[str, Any]) -> "Sampling":
        frames = whole_number(options.get("frames", cls.frames), "frames", 1, MAX_FRAMES)
        step = whole_number(options.get("step", 1), "step", 1, MAX_FRAMES)
        fps, stride = options.get("fps"), options.get("stride")
        if fps is not None and (isinstance(fps, bool) or not isinstance(fps, Real) or not 0.001 <= float(fps) <= 1000):
            raise ConfigError(f"fps cannot be {fps!r}: use a number of frames a second, from 0.001 to 1000")
        if fps is not None and step != 1:
            raise ConfigError("step and fps both say how far apart a clip's frames are: give only one")
        if isinstance(stride, str) and stride != RANDOM:
            raise ConfigError(f'stride cannot be {stride!r}: use a number of frames, or "random"')
        if stride != RANDOM:
            stride = frames * step if stride is None else whole_number(stride, "stride", 1, 1 << 40)
        return cls(frames, step, stride, None if fps is None else float(fps))

    def clips(self, seconds: Seconds, start: float = 0, end: float = math.inf) -> Clips:
        """Return the clips among the frames at `seconds`, from `start` to before `end`. For "random", all that fit."""
        first, last = seconds.searchsorted([start - _ROUNDING_SECONDS, end - _ROUNDING_SECONDS]).tolist()
        grid, places = np.arange(first, last), np.arange(self.frames) * self.step
        if self.fps and last > first:
            times = seconds[first:last] - seconds[first]
            # Where frames are far apart, nearly all of a longer grid would be repeats.
            count = min(int((times[-1] + _ROUNDING_SECONDS) * self.fps) + 1, 1024 * len(times), 1 << 26)
            halfway = (times[1:] + times[:-1]) / 2
            grid = first + halfway.searchsorted(np.arange(count) / self.fps - 1e-9)
        starts = np.arange(0, len(grid) - places[-1], self.stride if isinstance(self.stride, int) else 1)
        if not self.fps:
            return Clips(grid, starts, places, 0)
        repeats = starts_of(np.diff(grid) == 0)
        kept = starts[repeats[starts + places[-1]] == repeats[starts]]
        return Clips(grid, kept, places, len(starts) - len(kept))


class ClipFrames(msgspec.Struct):
    """A clip's frames, by their numbers in the file. `step` is 0 where they were chosen by time."""

    frames: list[int]
    step: int


class Clip(ClipFrames):
    """All that decoding a clip takes. `file` is the whole file, or else the `Movie.head` for the packets here.

    `wanted` has the place in `video` of each frame, `seconds` each packet's time, and `period` the clip's.
    """

    file: bytes
    video: list[Any] = []
    wanted: list[int] = []
    seconds: list[float] = []
    period: tuple[float, float] = (0.0, 0.0)
    is_in_order: bool = False
    sound: list[Any] = []
    sound_seconds: list[float] = []

    @classmethod
    def of(cls, movie: Movie, frames: Ints, step: int, packets: Callable[[Track, slice], list[Any]]) -> "Clip":
        """Make the clip of these frames, with a function that gives some of a track's packets."""
        video, needed = movie.video, movie.video.needed_for(frames)

        def times(track: Track, part: slice) -> list[float]:
            seconds: list[float] = (track.ticks[part] / track.rate - video.origin_seconds).tolist()
            return seconds

        clip = cls(frames.tolist(), step, movie.head, packets(video, needed), period=video.period_of(frames))
        clip.wanted, clip.seconds = (video.frames[frames] - needed.start).tolist(), times(video, needed)
        clip.is_in_order = video.is_in_order
        if movie.sound and (heard := movie.heard_with(frames)):
            clip.sound, clip.sound_seconds = packets(movie.sound, heard), times(movie.sound, heard)
        return clip

    def to_bytes(self) -> bytes:
        return MAGIC + msgspec.msgpack.encode(self)


def slicer(parts: list[tuple[int, bytes]]) -> Callable[[Track, slice], list[Any]]:
    """Return the function for `Clip.of` that cuts packets out of parts of a file, each of which has its offset."""

    def packets(track: Track, chosen: slice) -> list[Any]:
        first, end = track.extent(chosen)
        start, data = next(part for part in parts if part[0] <= first and end <= part[0] + len(part[1]))
        view, places = memoryview(data), zip(track.offsets[chosen].tolist(), track.sizes[chosen].tolist(), strict=True)
        return [view[offset - start : offset - start + size] for offset, size in places]

    return packets
