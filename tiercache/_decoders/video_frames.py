"""Decoding a clip's packets to upright RGB frames, all of them or an error."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._decoders.images.geometry import Cut, Pair, Window
from tiercache._decoders.sound_tracks import numbered_packets
from tiercache._formats.video.clips import Clip
from tiercache._formats.video.tracks import MAX_PIXELS, VideoError

# FFmpeg converts these in blocks of 2x2 pixels, with no look at their neighbours, and a vector of blocks at a time.
_BLOCKWISE_FORMATS = ("yuv420p", "yuvj420p")
_VECTOR_PIXELS = 32
_OUT_OF_ORDER = (
    "a frame is missing or out of order. A stream with B-frames has wrong times once it is copied from an AVI or raw "
    "file: use that AVI file, or encode it again"
)
_FALSE_KEYFRAME = "its keyframe gives no picture. If it was encoded with intra refresh, encode it again without"


def _damage(seconds: float, cause: str) -> VideoError:
    return VideoError(f"it is damaged at {max(seconds, 0):.2f} s ({cause})")


def _may_restart(clip: Clip, number: int, packet: Any) -> bool:
    """Say whether a later packet is a keyframe, and no wanted frame needs both it and the packets before it."""
    if not (number and packet is not None and packet.is_keyframe):
        return False
    return all(clip.seconds[at] >= clip.seconds[number] for at in clip.wanted if at > number)


def _decoded(context: Any, clip: Clip, is_counted: bool) -> Iterator[tuple[int, Any]]:
    """Yield each frame with its packet's place in the clip."""
    av, wanted, counts, waiting = require("av", "video"), set(clip.wanted), itertools.count(), deque[int]()
    is_h264, checks_order = context.name == "h264", clip.is_in_order and not is_counted
    skips = is_h264 and not (is_counted or clip.is_in_order)
    # H.264 marks the frames that it had to mend, and would take the start of an open group for an error. Unless it is
    # strict, it guesses how far frames are reordered, and drops those that prove it wrong.
    checks = {"strict": "strict"} if is_h264 else {"err_detect": "crccheck+explode"}
    context.options, context.thread_count = {"max_pixels": str(MAX_PIXELS), **checks}, 1
    for number, packet in [*numbered_packets(clip.video), (len(clip.seconds) - 1, None)]:
        if skips:
            context.skip_frame = "DEFAULT" if number in wanted else "NONREF"
        if packet is not None and not packet.is_discard:
            waiting.append(number)
        try:
            frames = []
            # After a jump between two edits, HEVC's open group would refer to frames that are not here.
            if context.name == "hevc" and not is_counted and _may_restart(clip, number, packet):
                frames = context.decode(None)
                context.flush_buffers()
            frames += context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise _damage(clip.seconds[min(number, len(clip.seconds) - 1)], error.strerror) from None
        for frame in frames:
            if checks_order and context.has_b_frames and waiting and frame.pts != (due := waiting.popleft()):
                raise _damage(clip.seconds[due], _OUT_OF_ORDER)
            yield next(counts) if is_counted else frame.pts, frame


def frames_of(container: Any, clip: Clip, is_counted: bool) -> Iterator[Any]:
    """Yield each of the clip's frames, as PyAV decodes it."""
    if not container.streams.video or (context := container.streams.video[0].codec_context) is None:
        raise VideoError("it has no video track in a codec that PyAV decodes")
    done, has_keyframe = 0, False
    for number, frame in _decoded(context, clip, is_counted):
        if frame.is_corrupt:
            seconds = clip.seconds[number] if number in range(len(clip.seconds)) else clip.period[0]
            if seconds >= clip.seconds[0]:  # earlier ones lead an open group, and refer to frames that are not here
                raise _damage(seconds, "a frame has errors")
        has_keyframe |= number == 0
        if number == clip.wanted[done]:
            yield frame
            if (done := done + 1) == len(clip.wanted):
                return
    cause = "a frame is missing" if has_keyframe else _FALSE_KEYFRAME
    raise _damage(clip.seconds[clip.wanted[done]], cause)


def _stored(window: Window, length: int, is_reversed: bool) -> tuple[int, int]:
    return (length - window.end, length - window.first) if is_reversed else (window.first, window.end)


class Converter:
    """Makes upright RGB of a clip's frames, which are all turned and mirrored as the first one says."""

    def __init__(self, first: Any) -> None:
        self._av = require("av", "video")
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        stated = first.side_data.get("DISPLAYMATRIX")
        matrix = np.frombuffer(bytes(stated), np.int32).tolist() if stated else [1, 0, 0, 0, 1]
        self._is_swapped = abs(matrix[1]) > abs(matrix[0])
        # Whether the stored rows, and the stored columns, are shown in reverse.
        self._reverses = (matrix[3] < 0, matrix[1] < 0) if self._is_swapped else (matrix[4] < 0, matrix[0] < 0)

    def sides(self, frame: Any) -> Pair:
        """Return the frame's upright height and width."""
        return (frame.width, frame.height) if self._is_swapped else (frame.height, frame.width)

    def pixels(self, frame: Any, cut: Cut) -> NDArray[np.uint8]:
        """Return the cut's windows of the upright frame, as `[H, W, 3]` with packed rows."""
        rows, columns = (cut.columns, cut.rows) if self._is_swapped else (cut.rows, cut.columns)
        down, across = self._reverses
        pixels = self._rgb(frame, *_stored(rows, frame.height, down), *_stored(columns, frame.width, across))
        if not (down or across or self._is_swapped):
            return pixels
        pixels = pixels[:: -1 if down else 1, :: -1 if across else 1]
        return pixels.swapaxes(0, 1).copy() if self._is_swapped else pixels.copy()

    def _rgb(self, frame: Any, top: int, bottom: int, left: int, right: int) -> NDArray[np.uint8]:
        """Convert little more than this box, where that gives the same pixels as converting the whole frame."""
        name, height, width, y, x = frame.format.name, frame.height, frame.width, 0, 0
        is_plain = not (height % 2 or width % 2 or frame.interlaced_frame or frame.planes[0].line_size < 0)
        if name in _BLOCKWISE_FORMATS and is_plain:
            y, x = top - top % 2, left - left % _VECTOR_PIXELS
            y_end, x_end = bottom + bottom % 2, min(right + -right % _VECTOR_PIXELS, width)
            planes = [
                np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[y // n : y_end // n, x // n : x_end // n]
                for plane, n in zip(frame.planes, (1, 2, 2), strict=True)
            ]
            whole, frame = frame, self._av.VideoFrame.from_dlpack(planes, name)
            frame.colorspace, frame.color_range = whole.colorspace, whole.color_range
        pixels: NDArray[np.uint8] = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return pixels[top - y : bottom - y, left - x : right - x]
