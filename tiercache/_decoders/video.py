"""The decoder for clips, and for whole video files."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.extras import require
from tiercache._base.memory import out_of_memory
from tiercache._base.ranges import Ints, ints
from tiercache._base.sample_errors import MisfitError, RecipeError
from tiercache._base.units import GIB
from tiercache._decoders.audio import Audio
from tiercache._decoders.decoder import Decoder, Layout, checked_bytes
from tiercache._decoders.images.geometry import Draws
from tiercache._decoders.images.image import Image, Source
from tiercache._decoders.kinds import refusal
from tiercache._decoders.padding import Pad
from tiercache._decoders.sound_tracks import planar, sound_of_clip
from tiercache._decoders.video_frames import Converter, frames_of
from tiercache._formats.video import containers, mp4
from tiercache._formats.video.clips import MAGIC, MAX_FRAMES, Clip, ClipFrames, slicer
from tiercache._formats.video.tracks import Movie, VideoError
from tiercache.errors import SampleError

_MAX_DECODED_BYTES = 4 * GIB


class Video(Decoder):
    """Decodes a clip of the `video` format, or a whole file, to upright RGB as uint8 `[T, C, H, W]`.

    All of a clip's frames get the same crop and flip. It needs the `video` extra.

    Args:
        size, crop, resize, scale, flip: As for `Image`. `size=None` keeps the frame.
        frames: How many frames to take from a whole file: its first, or with `crop="random"` those from a random
            start. None takes all. A clip has the frames that its dataset chose.
        step: How far apart those frames are.
        audio: Add the fields `audio`, which is the clip's sound as float32 `[channels, frames]`, and `sample_rate`.
            Pass an `Audio` to choose the rate and the channels. A direct call then returns a dict, with `video` too.
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        *,
        resize: int | tuple[int, int] | None = None,
        scale: tuple[float, float] = (0.08, 1.0),
        flip: bool = False,
        frames: int | None = None,
        step: int = 1,
        audio: bool | Audio = False,
    ) -> None:
        self._image = Image(size, crop, resize=resize, scale=scale, flip=flip)
        self._frames = None if frames is None else whole_number(frames, "frames", 1, MAX_FRAMES)
        self._step = whole_number(step, "step", 1, MAX_FRAMES)
        self._audio = audio if isinstance(audio, Audio) else one_of(audio, "audio", (False, True))
        self.added_fields = ("audio", "sample_rate") if audio else ()
        require("av", "video")

    def __repr__(self) -> str:
        geometry = self._image.geometry
        return (
            f"Video({geometry.size}, crop={'random' if geometry.random else 'center'!r}, resize={geometry.resize}, "
            f"scale={geometry.scale}, flip={geometry.flip}, frames={self._frames}, step={self._step}, "
            f"audio={self._audio})"
        )

    def _layout(self, frames: int | None) -> Layout | None:
        each = self._image.layout()
        return ((frames, *each[0]), each[1]) if each and frames and not self._audio else None

    def layout(self) -> Layout | None:
        return self._layout(self._frames)

    def layout_for(self, values: Sequence[Any] | NDArray[Any]) -> Layout | None:
        if self._frames or not all(isinstance(value, bytes) and value.startswith(MAGIC) for value in values):
            return self.layout()
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            (count,) = {len(_parsed(value, ClipFrames).frames) for value in values}
            return self._layout(count) if count * self._image.least_bytes() <= _MAX_DECODED_BYTES else None
        return None

    def least_bytes(self) -> int:
        return (self._frames or 1) * self._image.least_bytes()

    def paddings(self, name: str) -> dict[str, Any]:
        return {"audio": Pad(axis=-1)} if self._audio else {}

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        av, data = require("av", "video"), checked_bytes(data, "a video")
        try:
            with self._opened(data, seed) as (container, clip, is_counted):
                video = self._rendered(frames_of(container, clip, is_counted), len(clip.wanted), seed, out)
                return {"video": video, **self._sound(container, clip)} if self._audio else video
        except MemoryError as error:
            raise out_of_memory(repr(self)) from error
        except VideoError as error:
            raise refusal(data, "Video", f"cannot decode the video: {error}") from None
        except (av.FFmpegError, msgspec.DecodeError) as error:
            cause = getattr(error, "strerror", error)
            raise refusal(data, "Video", f"these {len(data)} bytes are not a video, or are damaged: {cause}") from None

    @contextlib.contextmanager
    def _opened(self, data: bytes, seed: int) -> Iterator[tuple[Any, Clip, bool]]:
        """Give a container with the codecs, the clip with its packets, and whether its frames must be counted."""
        clip = self._checked(_parsed(data, Clip)) if data.startswith(MAGIC) else None
        if clip is None and (movie := mp4.movie_in(data)):
            clip = Clip.of(movie, self._frames_in(movie, seed), self._step, slicer([(0, data)]))
        if clip and clip.video:
            with containers.opened(clip.file) as container:
                yield container, clip, False
            return
        with containers.opened(file := clip.file if clip else data) as container:
            movie, video, sound, is_counted = containers.demuxed(container, file)
            frames = ints(clip.frames) if clip else self._frames_in(movie, seed)
            if frames[-1] >= len(movie.video.frames):
                raise VideoError("it has fewer frames than when it was indexed")
            clip = Clip.of(movie, frames, 0, lambda track, part: (video if track is movie.video else sound)[part])
            if is_counted:  # the last frames that are shown may be decoded later
                clip.video = video[movie.video.needed_for(frames).start :]
            yield container, clip, is_counted

    def _checked(self, clip: Clip) -> Clip:
        if self._frames not in (None, len(clip.frames)) or self._step not in (1, clip.step):
            raise RecipeError(
                f"it is a clip whose {len(clip.frames)} frames its dataset chose: "
                "give frames and step to tiercache.dataset, and not to decoders.Video"
            )
        return clip

    def _frames_in(self, movie: Movie, seed: int) -> Ints:
        """Choose the frames of a whole file."""
        count = len(movie.video.frames)
        frames = np.arange(self._frames or max(1, math.ceil(count / self._step))) * self._step
        if frames[-1] >= count:
            raise SampleError(f"the video is too short: it has {count} frames, and a clip spans {frames[-1] + 1}")
        is_random = self._frames and self._image.geometry.random
        return frames + (Draws(~seed).below(count - int(frames[-1])) if is_random else 0)

    def _rendered(self, frames: Iterator[Any], count: int, seed: int, out: NDArray[Any] | None) -> Any:
        image, converter, sides = self._image, None, None
        for number, frame in enumerate(frames):
            converter = converter or Converter(frame)
            if sides != converter.sides(frame):
                (cut,) = image.cuts(sides := converter.sides(frame), seed)
                shape = (count, 3, *(image.geometry.size or (cut.view.rows.kept, cut.view.columns.kept)))
                if math.prod(shape) > _MAX_DECODED_BYTES:
                    raise MisfitError(f"its frames, {list(shape)}, are over 4 GiB: give decoders.Video size or frames")
                if out is not None and out.shape != shape:
                    raise MisfitError("its frames change their size midway: give decoders.Video a size")
                out = np.empty(shape, np.uint8) if out is None else out
            assert out is not None
            image.render([Source(converter.pixels(frame, cut), cut.rows.first, cut.columns.first, [cut], out[number])])
        return out

    def _sound(self, container: Any, clip: Clip) -> dict[str, Any]:
        try:
            sound = sound_of_clip(container, clip)
        except require("av", "video").FFmpegError as error:
            raise SampleError(f"the video's sound is damaged near {clip.period[0]:.2f} s ({error.strerror})") from None
        if sound is None:
            return {"audio": np.zeros((1, 0), np.float32), "sample_rate": 0}
        values, rate = self._audio._converted(*sound) if isinstance(self._audio, Audio) else planar(*sound)
        return {"audio": values, "sample_rate": rate}


def _parsed(data: bytes, kind: type[ClipFrames]) -> Any:
    return msgspec.msgpack.decode(memoryview(data)[len(MAGIC) :], type=kind)
