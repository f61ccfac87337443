"""The encodings of the leaves of LitData's samples. No I/O."""

import pickle
import struct
from typing import Any

import msgspec
import numpy as np

from tiercache._formats.chunks.values import Arrays, Decode, Head, from_json, image_of_pixels, list_of

# The library numbers each framework's types by their place in a list. NumPy lacks the tensors' bfloat16, number 10.
_DTYPES = {
    "numpy": dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?"))),
    "tensor": dict(enumerate(("f4", "f4", "f8", "f8", "c8", "c8", "c16", "c16", "f2", "f2")))
    | dict(enumerate(("u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8", "?", "u2"), start=11)),
}
_FILES = ("bytes", "file", "jpeg", "image", "tiff", "tifffile", "video", "audio", "pdf", "nifti", "mesh")

_JSON, _STRINGS, _DICT, _RECORDS = 0, 1, 5, 6
_STRING_TAGS, _NONE_TAGS = (7, 17), (11, 16)
_NUMBER_TAGS = {8: "q", 9: "d", 10: "?", 18: "q", 19: "d", 20: "?"}
_NUMBERS_TAGS = {2: "q", 3: "d", 4: "?"}


def _with_head(framework: str) -> Arrays:
    def head(raw: bytes) -> Head:
        # Later writers made a tensor's head big-endian. Its first two numbers are small, which tells the order.
        order = "<" if framework == "numpy" or raw[0] or raw[4] else ">"
        number, axes = struct.unpack_from(f"{order}II", raw)
        shape = tuple(np.frombuffer(raw, f"{order}u4", axes, 8).tolist())
        return Head(np.dtype(_DTYPES[framework][number]), shape, 8 + 4 * axes)

    return Arrays(head)


class _Tagged:
    """Reads the library's binary form of JSON, in which a byte before each value gives its kind."""

    def __init__(self, raw: bytes) -> None:
        self._raw, self._at = raw, 0

    def _next(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._raw):
            raise ValueError("it is cut short")
        return self._raw[self._at - size : self._at]

    def _count(self) -> int:
        return int.from_bytes(self._next(4), "little")

    def _string(self) -> str:
        return self._next(self._count()).decode()

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._next(count * struct.calcsize(code))))

    def value(self) -> Any:
        (tag,) = self._next(1)
        if tag in _NUMBER_TAGS:
            return self._numbers(_NUMBER_TAGS[tag], 1)[0]
        if tag in _NUMBERS_TAGS:
            return self._numbers(_NUMBERS_TAGS[tag], self._count())
        if tag in _STRING_TAGS:
            return self._string()
        if tag in _NONE_TAGS:
            return None
        if tag == _JSON:
            return from_json(self._next(self._count()))
        if tag == _STRINGS:
            return [self._string() for _ in range(self._count())]
        if tag == _DICT:
            return {self._string(): self.value() for _ in range(self._count())}
        if tag != _RECORDS:
            raise ValueError(f"it has the unknown tag {tag}")
        count, keys = self._count(), [self._string() for _ in range(self._count())]
        if not keys and count > 1 << 20:  # these take no bytes, so nothing else bounds them
            raise ValueError(f"it claims {count} empty records")
        return [{key: self.value() for key in keys} for _ in range(count)]


def _from_json(raw: bytes) -> Any:
    return from_json(raw) if raw[0] > ord(" ") else _Tagged(raw).value()


_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(_FILES, bytes),
    **dict.fromkeys(("str", "text"), bytes.decode),
    **{framework: _with_head(framework) for framework in _DTYPES},
    **{
        f"no_header_{framework}:{number}": Arrays.of(dtype, (-1,))
        for framework, dtypes in _DTYPES.items()
        for number, dtype in dtypes.items()
    },
    "int": Arrays.of("i8"),
    "float": Arrays.of("f8"),
    "bool": Arrays.of("?"),
    "json": _from_json,
    "msgpack": msgspec.msgpack.decode,  # ours, for Arrow rows that were made items
    "pickle": pickle.loads,
    "pil": image_of_pixels,
    "jpeg_array": list_of(bytes),
}


def decoder(encoding: str) -> Decode | None:
    """Return an encoding's decoder, if it is known. What follows a colon is an array's type or a file's extension."""
    return _DECODERS.get(encoding) or _DECODERS.get(encoding.partition(":")[0])
