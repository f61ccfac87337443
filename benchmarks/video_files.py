"""Generated videos, for the benchmarks and the tests."""

import io
import os
import tempfile
from fractions import Fraction

import av
import numpy as np

SOUND_RATE = 16000


def pictures(count, height, width, seed):
    """A smooth texture that drifts, under a square that moves the other way. No two frames are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(coarse).reformat(2 * width, 2 * height, threads=1).to_ndarray()
    for number in range(count):
        top, left, side = number % height, 2 * number % width, height // 4
        picture = texture[top : top + height, left : left + width].copy()
        picture[side : 2 * side, (width - side) - 3 * number % (width - side) :][:, :side] = 7 * number % 256
        yield picture


def _add_sound(file, stream, first, count):
    times = np.arange(first, first + count) / SOUND_RATE
    sweep = 0.5 * np.sin(2 * np.pi * (200 + 150 * times) * times)
    frame = av.AudioFrame.from_ndarray(np.stack([sweep, -sweep / 2]).astype(np.float32), "fltp", "stereo")
    frame.sample_rate, frame.pts = SOUND_RATE, first
    file.mux(stream.encode(frame))


def encoded(
    codec="libx264",
    options=(),
    *,
    count=40,
    sides=(48, 64),
    rate=10,
    group=8,
    seed=0,
    format="mp4",
    muxing=(),
    ticks=None,
    turn=None,
    sound=None,
    is_sound_last=False,
    pixels="yuv420p",
):
    """A video file's bytes. `ticks` are its frames' times in 1/`rate` s, and `turn` is as `set_display_rotation`'s."""
    os.environ.setdefault("SVT_LOG", "0")
    ticks = range(count) if ticks is None else ticks
    with tempfile.NamedTemporaryFile() as target:
        with av.open(target.name, "w", format, container_options=dict(muxing)) as file:
            stream = file.add_stream(codec, rate, dict(options))
            (stream.height, stream.width), stream.pix_fmt, stream.gop_size = sides, pixels, group
            stream.thread_count, stream.codec_context.time_base = 1, 1 / Fraction(rate)
            heard = sound and file.add_stream(sound, SOUND_RATE, layout="stereo")
            if turn:
                stream.set_display_rotation(*turn)
            for number, (tick, picture) in enumerate(zip(ticks, pictures(len(ticks), *sides, seed), strict=True)):
                frame = av.VideoFrame.from_ndarray(picture)
                frame.pts = tick
                file.mux(stream.encode(frame))
                if heard and not is_sound_last:
                    _add_sound(file, heard, number * SOUND_RATE // rate, SOUND_RATE // rate)
            file.mux(stream.encode())
            if heard and is_sound_last:
                _add_sound(file, heard, 0, len(ticks) * SOUND_RATE // rate)
            file.mux(heard.encode() if heard else [])
        return target.read()


def full_decode(data):
    """All of a file's frames as `[T, C, H, W]`, as they are stored, and their seconds from the first."""
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].thread_count = 1
        frames = [(frame.to_ndarray(format="rgb24", threads=1), frame.time or 0) for frame in file.decode(video=0)]
    pixels, seconds = map(np.array, zip(*frames, strict=True))
    return pixels.transpose(0, 3, 1, 2), seconds - seconds[0]


# With their vector code, the encoders' choices depend on what memory held before.
_H264 = "asm=0:bframes=3:b-adapt=0:scenecut=0"
_B_FRAMES = {"x264-params": _H264}
_HEVC = "asm=0:log-level=none:pools=none:frame-threads=1:scenecut=0:bframes=3:b-adapt=0:min-keyint=8"
LAYOUTS = {
    "h264.mp4": {"options": _B_FRAMES},
    "h264-index-first.mp4": {"options": _B_FRAMES, "muxing": {"movflags": "faststart"}, "sound": "aac"},
    "h264-open.mp4": {"options": {"x264-params": _H264 + ":open-gop=1"}, "group": 10},
    "h264-trimmed.mp4": {"options": _B_FRAMES, "ticks": range(-11, 29)},
    "h264-delayed.mp4": {"options": _B_FRAMES, "ticks": range(7, 47)},
    "h264-no-edits.mp4": {"options": _B_FRAMES, "muxing": {"use_editlist": "0"}},
    "h264-negative.mp4": {"options": _B_FRAMES, "muxing": {"movflags": "negative_cts_offsets"}},
    "h264-variable.mp4": {"options": _B_FRAMES, "rate": 100, "ticks": np.cumsum([3, 7, 4, 5] * 10).tolist()},
    "h264-fragments.mp4": {"options": _B_FRAMES, "muxing": {"movflags": "frag_keyframe+empty_moov"}, "sound": "aac"},
    "h264-10-bits.mov": {"format": "mov", "pixels": "yuv422p10le", "sound": "pcm_s16le"},
    "hevc-open.mp4": {"codec": "libx265", "options": {"x265-params": _HEVC}, "group": 10, "sides": (64, 96)},
    "hevc.mov": {"codec": "libx265", "options": {"x265-params": _HEVC + ":open-gop=0"}, "format": "mov"},
    "vp9.mp4": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}, "sound": "libopus"},
    "av1.mp4": {"codec": "libsvtav1", "options": {"preset": "11", "svtav1-params": "lp=1"}, "sides": (64, 64)},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}, "format": "webm", "sound": "libopus"},
    "h264.mkv": {"options": _B_FRAMES, "format": "matroska", "sound": "aac"},
    "h264.ts": {"options": _B_FRAMES, "format": "mpegts"},
    "h264.avi": {"options": _B_FRAMES, "format": "avi"},
    "h264-no-b-frames.mp4": {"options": {"bf": "0"}},
    "vp8.webm": {"codec": "libvpx", "format": "webm"},
    "prores.mov": {"codec": "prores", "format": "mov", "pixels": "yuv422p10le"},
    "mpeg4.avi": {"codec": "mpeg4", "format": "avi"},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
}
"""The arguments of `encoded` for each codec and layout."""
