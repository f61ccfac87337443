"""Decoding a clip's packets to upright RGB frames, all of them or an error."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._decoders.sound_tracks import as_packet
from tiercache._formats.video.clips import Clip
from tiercache._formats.video.tracks import MAX_PIXELS, VideoError


def _damage(seconds: float, cause: str) -> VideoError:
    return VideoError(f"it is damaged at {max(seconds, 0):.2f} s ({cause})")


def _decoded(context: Any, clip: Clip, is_counted: bool) -> Iterator[tuple[int, Any]]:
    """Yield each frame with its packet's place in the clip."""
    av, wanted, counts = require("av", "video"), set(clip.wanted), itertools.count()
    is_h264 = context.name == "h264"
    # H.264 marks the frames that it had to mend, and would take the start of an open group for an error. Unless it is
    # strict, it guesses how far frames are reordered, and drops those that prove it wrong.
    checks = {"strict": "strict"} if is_h264 else {"err_detect": "crccheck+explode"}
    context.options, context.thread_count = {"max_pixels": str(MAX_PIXELS), **checks}, 1
    for number, data in enumerate([*clip.video, None]):
        if data is not None and not len(memoryview(data)):
            continue
        if is_h264 and not is_counted:
            context.skip_frame = "DEFAULT" if number in wanted else "NONREF"
        try:
            frames = context.decode(None if data is None else as_packet(data, number))
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise _damage(clip.seconds[min(number, len(clip.seconds) - 1)], error.strerror) from None
        yield from ((next(counts) if is_counted else frame.pts, frame) for frame in frames)


def _upright(pixels: NDArray[np.uint8], matrix: list[int]) -> NDArray[np.uint8]:
    """Return a view that is turned and mirrored as a display matrix says, to the nearest quarter turn."""
    across, down = matrix[0], matrix[4]
    if abs(matrix[1]) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), matrix[3], matrix[1]
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def frames_of(container: Any, clip: Clip, is_counted: bool) -> Iterator[NDArray[np.uint8]]:
    """Yield each of the clip's frames as `[H, W, 3]`."""
    if not container.streams.video or (context := container.streams.video[0].codec_context) is None:
        raise VideoError("it has no video track in a codec that PyAV decodes")
    converter, done = require("av.video.reformatter", "video").VideoReformatter(), 0
    matrix: list[int] | None = None
    for number, frame in _decoded(context, clip, is_counted):
        seconds = clip.seconds[number] if number in range(len(clip.seconds)) else clip.period[0]
        if frame.is_corrupt and seconds >= clip.seconds[0]:
            raise _damage(seconds, "a frame has errors")
        if number != clip.wanted[done]:
            continue
        if matrix is None:
            stated = frame.side_data.get("DISPLAYMATRIX")
            matrix = np.frombuffer(bytes(stated), np.int32).tolist() if stated else [1, 0, 0, 0, 1]
        yield _upright(converter.reformat(frame, format="rgb24", threads=1).to_ndarray(), matrix)
        if (done := done + 1) == len(clip.wanted):
            return
    raise _damage(clip.seconds[clip.wanted[done]], "a frame is missing")
