"""Telling whether an MPEG-TS file, which states no length, was cut short. No I/O."""

import contextlib
from typing import Any

from tiercache._base.extras import require
from tiercache._formats.video.tracks import MAX_PIXELS

# Packets have one size: plain, with a time code, or with error correction.
# With each size go the place of a packet's mark in it, and how far before a packet FFmpeg says that it starts.
_PACKETS, _MARK = ((188, 0, 0), (192, 4, 0), (204, 0, 16)), b"G"


def ends_inside_a_packet(data: bytes, packets: list[Any]) -> bool:
    """Say whether MPEG-TS ends in a part of a packet. Other bytes there are padding."""
    starts = [packet.pos for packet in packets if packet.pos is not None]
    for size, mark_at, early in _PACKETS if starts else ():
        first_mark = starts[0] + early + mark_at
        if data[first_mark : first_mark + 3 * size : size] == 3 * _MARK:
            rest = data[len(data) - (len(data) - starts[-1] - early) % size :]
            return rest[mark_at : mark_at + 1] == _MARK
    return False


def ends_inside_a_frame(stream: Any, packets: list[Any]) -> bool:
    """Say whether the last frame of an HEVC stream was cut short.

    FFmpeg's decoder reads past the end of a frame without a word. A whole one is the same whatever follows it.
    """
    av, keyframes = require("av", "video"), [at for at, packet in enumerate(packets) if packet.is_keyframe]
    first = min(keyframes[-2:], default=0)  # a frame that leads an open group needs the group before it too

    def pictures(tail: bytes) -> list[int]:
        context, found = av.CodecContext.create("hevc", "r"), list[int]()
        context.extradata, context.thread_count = stream.codec_context.extradata, 1
        context.options = {"max_pixels": str(MAX_PIXELS)}
        for packet in (*packets[first:-1], av.Packet(bytes(packets[-1]) + tail), None):
            with contextlib.suppress(av.InvalidDataError):
                found += [hash(frame.to_ndarray(format="rgb24").tobytes()) for frame in context.decode(packet)]
        return found

    return pictures(b"") != pictures(b"\xa7" * 64)
