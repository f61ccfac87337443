"""Inflating a whole buffer, within a limit. No I/O. Every codec releases the GIL while it works."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

from tiercache._base.extras import require
from tiercache._base.units import GIB, KIB, format_size

MAX_INFLATED_BYTES = 8 * GIB

_CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bzip2",
    ".xz": "xz",
}

_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd starts with a skippable frame
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_STARTS = {"gzip": b"\x1f\x8b\x08", "zstd": b"\x28\xb5\x2f", "bzip2": b"BZh", "xz": b"\xfd7z"}
_MAGIC_BYTES = 10
_PADDING = re.compile(rb"\x00*")
_STEP_BYTES = 256 * KIB
# zstd takes no bound on its output, so its steps are short enough to overshoot the limit by 512 MiB at most.
_ZSTD_STEP_BYTES = 16 * KIB
_ZSTD_WINDOW_BYTES = 2 * GIB


class CompressionError(Exception):
    """A stream is cut short, damaged, or inflates beyond the limit."""


def by_extension(url: str) -> str | None:
    return _CODECS.get("." + url.rpartition(".")[2].lower()) if "." in url else None


def by_magic(head: bytes) -> str | None:
    """The codec of the stream that starts with these ten or more bytes."""
    return next((codec for codec, magic in _MAGICS.items() if magic.match(head)), None)


def if_cut_in_magic(url: str, data: bytes) -> str | None:
    """The codec that the name says, if the data is only the start of its magic, or nothing."""
    codec = by_extension(url)
    return codec if codec and len(data) < _MAGIC_BYTES and _STARTS[codec].startswith(data[:3]) else None


def without_extension(name: str) -> str:
    """The name that the inflated file would have."""
    if by_extension(name) is None:
        return name
    stem, _, extension = name.rpartition(".")
    return stem + ".tar" if extension.lower() == "tgz" else stem


def _library(codec: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes a decompressor for one stream, and the error that it raises."""
    match codec:
        case "gzip" | "zlib":
            return lambda: zlib.decompressobj(zlib.MAX_WBITS + (16 if codec == "gzip" else 0)), zlib.error
        case "bzip2":
            return bz2.BZ2Decompressor, OSError
        case "xz":
            return lzma.LZMADecompressor, lzma.LZMAError
        case "zstd":
            zstd = require("zstandard", "zstd")
            return zstd.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES).decompressobj, zstd.ZstdError
    raise CompressionError(f"its compression, {codec}, is not one of gzip, zlib, zstd, bzip2 and xz")


def inflate(data: bytes, codec: str | None = None, limit_bytes: int = MAX_INFLATED_BYTES) -> bytes:
    """All of the streams in `data`, one after another.

    Without a codec it goes by the magic, and returns data that has none as it is: some tools inflate a file on
    its way to the store, and leave its name.
    """
    if (codec := codec or by_magic(data)) is None:
        return data
    make, failure = _library(codec)
    view, output, at = memoryview(data), io.BytesIO(), 0
    while True:
        stream = make()
        while not stream.eof:
            piece = view[at : at + (_ZSTD_STEP_BYTES if codec == "zstd" else _STEP_BYTES)]
            if not piece:
                raise CompressionError(f"its {codec} stream is cut short at byte {at}")
            bound = () if codec == "zstd" else (limit_bytes - output.tell() + 1,)
            try:
                output.write(stream.decompress(piece, *bound))
            except failure as error:
                raise CompressionError(
                    f"its {codec} stream is damaged at or before bytes {at} to {at + len(piece)} ({error})"
                ) from None
            if output.tell() > limit_bytes:
                raise CompressionError(f"its {codec} stream inflates to more than {format_size(limit_bytes)}")
            at += len(piece)
        padding = _PADDING.match(data, at - len(stream.unused_data))
        assert padding is not None
        if (at := padding.end()) == len(data):
            return output.getvalue()


def inflate_start(head: bytes, limit_bytes: int) -> tuple[bytes, int]:
    """What the first bytes of a stream inflate to, until that passes the limit, and how many of them it took."""
    if (codec := by_magic(head)) is None:
        return head, len(head)
    make, failure = _library(codec)
    stream, output, at = make(), io.BytesIO(), 0
    while at < len(head) and output.tell() < limit_bytes and not stream.eof:
        piece = head[at : at + _ZSTD_STEP_BYTES]
        try:
            output.write(stream.decompress(piece, *(() if codec == "zstd" else (limit_bytes,))))
        except failure as error:
            raise CompressionError(f"its {codec} stream is damaged before byte {at + len(piece)} ({error})") from None
        at += len(piece)
    return output.getvalue(), at - len(stream.unused_data)
