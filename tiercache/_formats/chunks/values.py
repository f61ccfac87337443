"""From a field's stored bytes to its value. No I/O. Damaged bytes may raise any `Exception`."""

import io
import itertools
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Decode = Callable[[bytes], Any]

_PIXELS_HEADER = struct.Struct("<III")
_PORTABLE_MAGIC = {"L": b"P5", "P": b"P5", "RGB": b"P6"}


class Head(NamedTuple):
    """An array's type and shape, and the bytes before its values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    skip_bytes: int = 0


@dataclass(frozen=True)
class Arrays:
    """Decodes numbers and arrays, whose `head` can be told from their bytes."""

    head: Callable[[bytes], Head]

    @classmethod
    def of(cls, dtype: str | np.dtype[Any], shape: tuple[int, ...] = ()) -> "Arrays":
        head = Head(np.dtype(dtype), shape)
        return cls(lambda raw: head)

    def __call__(self, raw: bytes) -> Any:
        dtype, shape, skip_bytes = self.head(raw)
        return np.frombuffer(raw, dtype, offset=skip_bytes).reshape(shape).copy()

    def stacked(self, rows: NDArray[np.uint8]) -> NDArray[Any] | None:
        """Values of one length as one array, or None if their heads differ."""
        dtype, shape, skip_bytes = self.head(rows[0].tobytes())
        if skip_bytes and (rows[:, :skip_bytes] != rows[0, :skip_bytes]).any():
            return None
        return np.ascontiguousarray(rows[:, skip_bytes:]).view(dtype).reshape(len(rows), *shape)


def from_json(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:  # Python's own writer also emits NaN and lone surrogates
        return json.loads(raw)


def image_of_pixels(raw: bytes) -> bytes:
    """Turn the bare pixels in which MDS and LitData store a Pillow image into an uncompressed image file."""
    width, height, mode_bytes = _PIXELS_HEADER.unpack_from(raw)
    start = _PIXELS_HEADER.size + mode_bytes
    mode, pixels = raw[_PIXELS_HEADER.size : start].decode(), memoryview(raw)[start:]
    if len(pixels) * 8 < width * height:
        raise ValueError(f"{len(pixels)} bytes are too few for an image of {width} by {height}")
    if mode in _PORTABLE_MAGIC:  # neither library keeps a palette, so its indices are all there is
        if len(pixels) != width * height * len(mode):
            raise ValueError(f"{len(pixels)} bytes are not an image of {width} by {height} in mode {mode}")
        return b"%s %d %d 255\n" % (_PORTABLE_MAGIC[mode], width, height) + pixels
    import PIL.Image

    image, file = PIL.Image.frombytes(mode, (width, height), raw[start:]), io.BytesIO()
    (image.convert("RGB") if mode in ("HSV", "YCbCr") else image).save(file, "TIFF")
    return file.getvalue()


def list_of(decode: Decode, skip_bytes: int = 0) -> Decode:
    """Decodes a u32 count, as many u32 lengths, and then the members."""

    def members(raw: bytes) -> list[Any]:
        (count,) = struct.unpack_from("<I", raw, skip_bytes)
        lengths = np.frombuffer(raw, "<u4", count, skip_bytes + 4).tolist()
        bounds = list(itertools.accumulate(lengths, initial=skip_bytes + 4 + 4 * count))
        if bounds[-1] != len(raw):
            raise ValueError(f"a list of {len(raw)} bytes has members that end at {bounds[-1]}")
        return [decode(raw[start:end]) for start, end in itertools.pairwise(bounds)]

    return members
