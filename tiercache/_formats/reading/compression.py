"""Inflating a whole buffer, within a limit. No I/O. Every codec releases the GIL while it works."""

import bz2
import contextlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tiercache._base.extras import require
from tiercache._base.units import GIB, KIB, MIB, format_size
from tiercache._base.urls import without_query
from tiercache.errors import ConfigError

MAX_INFLATED_BYTES = 8 * GIB
_ALWAYS_ALLOWED_BYTES, _MAX_RATIO = GIB, 100
_KEPT_BYTES, _KEPT_RATIO = 128 * MIB, 32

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
_OUTPUT_BYTES = MIB
# zstd takes no bound on its output, which is up to 32,768 times its input. So its steps of input are short, and
# shorter still while they give that much.
_ZSTD_STEP_BYTES, _ZSTD_DENSE_STEP_BYTES = 4 * KIB, 256
_ZSTD_WINDOW_BYTES = 2 * GIB


class CompressionError(Exception):
    """A stream is cut short, damaged, or inflates beyond the limit."""


class LimitError(CompressionError):
    """Data inflates beyond `limit_for` its size, though it may be sound."""


def by_extension(url: str) -> str | None:
    return _CODECS.get("." + url.rpartition(".")[2].lower()) if "." in url else None


def by_magic(head: bytes) -> str | None:
    """The codec of the stream that starts with these ten or more bytes."""
    return next((codec for codec, magic in _MAGICS.items() if magic.match(head)), None)


def if_cut_in_magic(url: str, data: bytes) -> str | None:
    """Return the codec that the URL's extension names, if the data is cut short within that codec's magic."""
    codec = by_extension(url)
    return codec if codec and len(data) < _MAGIC_BYTES and _STARTS[codec].startswith(data[:3]) else None


def without_extension(name: str) -> str:
    """The name that the inflated file would have."""
    if by_extension(name) is None:
        return name
    stem, _, extension = name.rpartition(".")
    return stem + ".tar" if extension.lower() == "tgz" else stem


def _library(codec: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Return a function that makes a decompressor for one stream, and the error that the decompressor raises."""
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


def limit_for(stored_bytes: int) -> int:
    """The most that so many compressed bytes may inflate to."""
    return min(MAX_INFLATED_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MAX_RATIO * stored_bytes))


def check_size(stored_bytes: int, plain_bytes: int) -> None:
    if plain_bytes > limit_for(stored_bytes):
        raise LimitError(
            f"it inflates to more than {format_size(limit_for(stored_bytes))}, the limit for "
            f"{format_size(stored_bytes)} of compressed data. To read it, store it uncompressed or in smaller parts"
        )


def out_of_memory(name: str) -> ConfigError:
    """Return the error for a lack of memory. It is no `DatasetError`, so that the sound object is never skipped."""
    return ConfigError(
        f"this process ran out of memory while it inflated {name}: "
        "allow it more memory, or store the data uncompressed or in smaller parts"
    )


@contextlib.contextmanager
def within_memory(url: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise out_of_memory(without_query(url)) from None


def _outputs(stream: Any, piece: bytes | memoryview) -> Iterator[bytes]:
    """What a decompressor of the standard library makes of a piece, a bounded part at a time."""
    while not stream.eof:
        yield (output := stream.decompress(piece, _OUTPUT_BYTES))
        if len(output) < _OUTPUT_BYTES:
            return
        piece = getattr(stream, "unconsumed_tail", b"")  # only zlib hands back what it has not used


def _parts(data: bytes, codec: str) -> Iterator[bytes]:
    """The contents of all the streams in `data`."""
    make, failure = _library(codec)
    view, at = memoryview(data), 0
    usual_bytes = _STEP_BYTES if codec != "zstd" else min(max(len(data) >> 12, _ZSTD_STEP_BYTES), 4 * _ZSTD_STEP_BYTES)
    step_bytes = usual_bytes
    while at < len(data) or not at:
        stream = make()
        while not stream.eof:
            if not (piece := view[at : at + step_bytes]):
                raise CompressionError(f"its {codec} stream is cut short at byte {at}")
            try:
                if codec == "zstd":
                    yield (output := stream.decompress(piece))
                    step_bytes = _ZSTD_DENSE_STEP_BYTES if len(output) > _OUTPUT_BYTES else usual_bytes
                else:
                    yield from _outputs(stream, piece)
            except failure as error:
                if "not enough memory" in str(error):  # zstd could not allocate the frame's window
                    raise MemoryError from None
                raise CompressionError(
                    f"its {codec} stream is damaged at or before bytes {at} to {at + len(piece)} ({error})"
                ) from None
            at += len(piece)
        padding = _PADDING.match(data, at - len(stream.unused_data))
        assert padding is not None
        at = padding.end()


def _declared_bytes(data: bytes, codec: str) -> int:
    """The size that the first zstd frame states, if any."""
    if codec == "zstd":
        zstd = require("zstandard", "zstd")
        with contextlib.suppress(zstd.ZstdError):
            return int(zstd.frame_content_size(data))
    return 0


def inflate(data: bytes, codec: str | None = None, limit_bytes: int = MAX_INFLATED_BYTES) -> bytes:
    """All of the streams in `data`, one after another. `limit_bytes` is what an index says that they hold at most.

    Without a codec it goes by the magic, and returns data that has none as it is: some tools inflate a file on
    its way to the store, and leave its name.

    Unusually large output is only counted at first, and inflated again if it is within the limits. So data that
    is past them never fills the memory.
    """
    if (codec := codec or by_magic(data)) is None:
        return data
    check_size(len(data), _declared_bytes(data, codec))
    output, size_bytes, kept_bytes = io.BytesIO(), 0, max(_KEPT_BYTES, _KEPT_RATIO * len(data))
    for part in _parts(data, codec):
        size_bytes += len(part)
        check_size(len(data), size_bytes)
        if size_bytes > limit_bytes:
            raise CompressionError(f"its {codec} stream inflates to more than {format_size(limit_bytes)}")
        if size_bytes <= kept_bytes:
            output.write(part)
        else:
            output = io.BytesIO()
    if size_bytes > kept_bytes:
        output.writelines(_parts(data, codec))
    return output.getvalue()


def inflate_start(head: bytes, limit_bytes: int) -> tuple[bytes, int]:
    """Return what the first bytes of a stream inflate to, until that passes the limit, and how many of them it took."""
    make, failure = _library(codec := by_magic(head) or "zlib")  # which alone has no magic
    stream, output, at = make(), io.BytesIO(), 0
    while at < len(head) and output.tell() < limit_bytes and not stream.eof:
        piece = head[at : at + _ZSTD_STEP_BYTES]
        try:
            output.write(stream.decompress(piece, *(() if codec == "zstd" else (limit_bytes,))))
        except failure as error:
            raise CompressionError(f"its {codec} stream is damaged before byte {at + len(piece)} ({error})") from None
        at += len(piece)
    return output.getvalue(), at - len(stream.unused_data)
