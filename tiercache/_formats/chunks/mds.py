"""MosaicML Streaming's shards."""

import decimal
import pickle
from typing import Any

import msgspec
import numpy as np

from tiercache._base.extras import require
from tiercache._formats.chunks.format import Chunked
from tiercache._formats.chunks.items import Field, Schema
from tiercache._formats.chunks.listing import Listed
from tiercache._formats.chunks.tables import ShardError, Size
from tiercache._formats.chunks.values import Arrays, Decode, Head, from_json, image_of_pixels, list_of
from tiercache._formats.reading import compression
from tiercache.errors import DatasetError

_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bzip2", "br": "brotli", "snappy": "snappy"}
_DTYPES = {
    8: "uint8",
    16: "uint16",
    32: "uint32",
    64: "uint64",
    9: "int8",
    17: "int16",
    33: "int32",
    65: "int64",
    18: "float16",
    34: "float32",
    66: "float64",
}
_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **{name: Arrays.of(name) for name in _DTYPES.values()},
    "int": Arrays.of("int64"),
    "str": bytes.decode,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda raw: decimal.Decimal(raw.decode()),
    "json": from_json,
    "pkl": pickle.loads,
    "pil": image_of_pixels,
    **dict.fromkeys(("jpeg_array", "jpegarray"), list_of(bytes)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), list_of(bytes, skip_bytes=4)),
    "list[pil]": list_of(image_of_pixels, skip_bytes=4),
}


class _MdsFile(msgspec.Struct):
    basename: str
    bytes: Size


class _Columns(msgspec.Struct):
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[Size | None] = []

    def schema(self) -> Schema:
        if not 0 < len(self.column_names) == len(self.column_encodings) == len(self.column_sizes):
            raise ValueError("a shard does not have one encoding and one size for each column")
        return Schema.flat(self.column_names, list(map(Field, self.column_encodings, self.column_sizes)))


class _Shard(_Columns, kw_only=True):
    format: str = "mds"
    samples: Size
    raw_data: _MdsFile
    zip_data: _MdsFile | None = None
    compression: str | None = None


class _MdsIndex(msgspec.Struct):
    version: int
    shards: list[_Shard]


def _arrays(dtype: str = "", shape: str = "") -> Arrays:
    """Return the decoder of an `ndarray` encoding. A type or shape that it leaves open comes first in each value."""
    if shape:
        return Arrays.of(dtype, tuple(map(int, shape.split(","))))

    def head(raw: bytes) -> Head:
        at = 0 if dtype else 1
        axes, width = raw[at] >> 2, 1 << (raw[at] & 3)
        lengths = np.frombuffer(raw, f"<u{width}", axes, at + 1).tolist()
        return Head(np.dtype(dtype or _DTYPES[raw[0]]), tuple(lengths), at + 1 + axes * width)

    return Arrays(head)


def _shown(schema: Schema) -> str:
    pairs = zip(schema.columns, schema.fields, strict=True)
    return ", ".join(f"{name} ({field.encoding})" for (name, _), field in pairs)


def _inflated_by_library(data: bytes, codec: str, plain_bytes: int) -> bytes:
    """Inflate Brotli or Snappy data into a buffer of `plain_bytes`, so that it cannot grow beyond that."""
    cramjam: Any = require("cramjam", "mds")
    plain = bytearray(plain_bytes)
    inflate = cramjam.brotli.decompress_into if codec == "brotli" else cramjam.snappy.decompress_raw_into
    try:
        return bytes(memoryview(plain)[: inflate(data, plain)])
    except cramjam.DecompressionError as error:
        raise compression.CompressionError(f"its {codec} stream of {len(data)} bytes is damaged ({error})") from error


class Mds(Chunked):
    name = "mds"

    @staticmethod
    def parse(text: bytes, url: str) -> list[Listed]:
        index = msgspec.json.decode(text, type=_MdsIndex)
        if index.version != 2:
            raise DatasetError(f"{url} has version {index.version}, not 2: write the shards with MosaicML Streaming")
        listed = []
        for shard in index.shards:
            if shard.format != "mds":
                raise DatasetError(f"{url} lists {shard.format} shards, not MDS: write them with MDSWriter")
            schema, raw, packed = shard.schema(), shard.raw_data, shard.zip_data
            entry = Listed(raw.basename, shard.samples, schema, (raw.bytes,), raw.bytes)
            if packed and shard.compression:
                if (codec := _CODECS.get(shard.compression.partition(":")[0])) is None:
                    raise DatasetError(f"{url} names the unknown compression {shard.compression!r}: upgrade tiercache")
                entry = Listed(packed.basename, shard.samples, schema, (packed.bytes,), raw.bytes, codec, instead=entry)
            listed.append(entry)
        return listed

    @staticmethod
    def decoder(encoding: str) -> Decode | None:
        name, *details = encoding.split(":")
        if name != "ndarray":
            return _DECODERS.get(name)
        if len(details) > 2 or (details and details[0] not in _DTYPES.values()):
            return None
        try:
            return _arrays(*details)
        except ValueError:
            return None

    @staticmethod
    def described(listed: Schema, description: bytes) -> Schema:
        try:
            own = msgspec.json.decode(description, type=_Columns).schema()
        except (ValueError, msgspec.DecodeError):
            return listed  # its own library never reads this, so other writers may leave it out
        if own != listed:
            raise ShardError(f"has the columns {_shown(own)}, but its index.json says {_shown(listed)}")
        return listed

    @staticmethod
    def unpack(data: bytes, packing: str, plain_bytes: int) -> bytes:
        compression.check_size(len(data), plain_bytes)
        if packing in ("brotli", "snappy"):
            plain = _inflated_by_library(data, packing, plain_bytes)
        else:
            plain = compression.inflate(data, packing, plain_bytes)
        if len(plain) != plain_bytes:
            raise ShardError(f"inflates to {len(plain)} bytes, but its index.json says {plain_bytes}")
        return plain
