"""Windows of tokens in raw files, `.npy` files, or Megatron's `.bin` files with their `.idx`."""

import io
import logging
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.units import KIB
from tiercache._client.channel import Wanted
from tiercache._client.connector import Connector
from tiercache._client.sinks import Flat
from tiercache._data.arguments import whole_number
from tiercache._data.base import Read
from tiercache._data.columns import Columns
from tiercache._data.finding import Found, without_query
from tiercache._data.formats import compression
from tiercache._data.formats.base import Format, Indexing, warn_left_out
from tiercache._data.manifest import Index, Manifest
from tiercache.errors import ConfigError, DatasetError

log = logging.getLogger("tiercache")

TOKEN_EXTENSIONS = (".bin", ".npy")
_NOT_TOKENS = (".idx", ".json", ".yaml", ".yml", ".csv", ".md", ".txt", ".pkl", ".log", "license")
_HEAD_BYTES = 16 * KIB
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), start=1))


def _is_npy(url: str) -> bool:
    return without_query(url).lower().endswith(".npy")


def _token_files(found: Found) -> ObjectTable:
    """Those that are named so or by the user, or else all that are not notes."""
    named = {url for url in found.named if not url.lower().endswith(".idx")}

    def is_tokens(key: str) -> bool:
        return key.lower().endswith(TOKEN_EXTENSIONS) or found.root + key in named

    def could_be(key: str) -> bool:
        return not compression.without_extension(key.lower()).endswith(_NOT_TOKENS)

    if len(table := found.where(is_tokens)):
        others = found.where(lambda key: could_be(key) and not is_tokens(key))
        warn_left_out(others, "are not .bin or .npy files", "If they are data, pass a list of all the objects")
    else:
        table = found.where(could_be)
    for url in map(without_query, table.urls):
        if compression.by_extension(url):
            raise DatasetError(f"{url} is compressed, but token files are read by ranges: store it uncompressed")
    return table


def _npy_header(info: ObjectInfo, head: bytes) -> tuple[np.dtype[Any], int, int]:
    file = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # NumPy's header parser has many ways to fail
        raise ValueError(f"its .npy header at byte 0 is damaged ({error})") from None
    if dtype.kind not in "iuf" or (fortran_order and len(shape) > 1):
        raise ValueError(f"it holds {dtype}{' in Fortran order' if fortran_order else ''}, not a stream of numbers")
    end = file.tell() + math.prod(shape) * dtype.itemsize
    if end > info.size:
        raise ValueError(f"it ends at byte {info.size}, but its header promises {end}")
    if end < info.size:
        log.warning(
            "tiercache: the array in %s ends at byte %d of %d, and the rest is left out. Save one array to a file",
            *(without_query(info.url), end, info.size),
        )
    return dtype, file.tell(), end


def _idx_url(url: str) -> str:
    return url.rpartition(".")[0] + ".idx"


class _Megatron(NamedTuple):
    """What an `.idx` file says of its `.bin`: the type, and the byte at which the last sequence ends."""

    dtype: str
    end: int


def _megatron_indexes(job: Indexing) -> dict[str, _Megatron | None]:
    """Each of Megatron's `.idx` files by URL, or None where it is damaged."""
    heads = job.heads(job.side_files, _HEAD_BYTES)
    indexes: dict[str, _Megatron | None] = {}
    reads, size = [], _MEGATRON_HEADER.size
    for info in (info for info in job.side_files if heads[info.url].startswith(_MEGATRON_MAGIC)):
        _, _, code, count, _ = _MEGATRON_HEADER.unpack_from(heads[info.url].ljust(size, b"\0"))
        is_whole = code in _MEGATRON_TYPES and size + 12 * count <= info.size
        indexes[info.url] = _Megatron(_MEGATRON_TYPES[code], 0) if is_whole else None
        if is_whole and count:
            reads += [(info, size + 4 * (count - 1), 4), (info, size + 12 * count - 8, 8)]
    values = [int.from_bytes(raw, "little") for raw in job.read(reads)]
    for (info, _, _), tokens, offset in zip(reads[::2], values[::2], values[1::2], strict=True):
        if index := indexes[info.url]:
            indexes[info.url] = index._replace(end=offset + tokens * np.dtype(index.dtype).itemsize)
    return indexes


def _raw_layout(
    info: ObjectInfo, indexes: dict[str, _Megatron | None], options: dict[str, Any]
) -> tuple[np.dtype[Any], int, int]:
    """The type of a file's values, and the bytes at which they start and end."""
    name, start = options.get("dtype"), options["header_bytes"]
    if _idx_url(info.url) in indexes:
        if (index := indexes[_idx_url(info.url)]) is None:
            raise ValueError("its .idx file is cut short, or names no known type")
        if index.end > info.size:
            raise ValueError(f"it ends at byte {info.size}, but its .idx file promises {index.end}")
        name = index.dtype
    if name is None:
        raise ConfigError(f'{info.url} does not say what its tokens are: pass their type, such as dtype="uint16"')
    dtype = np.dtype(name)
    if info.size < start or (info.size - start) % dtype.itemsize:
        raise ValueError(f"its {info.size} bytes are not a header of {start} and whole {dtype} values")
    return dtype, start, info.size


class Tokens(Format):
    name = "tokens"
    loads_what_it_locates = gathers = True
    option_names = ("dtype", "seq_len", "stride", "header_bytes")

    def __init__(self, manifest: Manifest, connector: Connector) -> None:
        super().__init__(manifest, connector)
        self._dtype = np.dtype(manifest.meta["dtype"])
        self._seq_len: int = manifest.meta["options"]["seq_len"]
        self._stride: int = manifest.meta["options"]["stride"]

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "seq_len" not in options:
            raise ConfigError("the tokens format needs seq_len, the number of tokens in a sample")
        seq_len = whole_number(options["seq_len"], "seq_len", 1)
        checked: dict[str, Any] = {
            "seq_len": seq_len,
            "stride": whole_number(options.get("stride", seq_len), "stride", 1),
            "header_bytes": whole_number(options.get("header_bytes", 0), "header_bytes", 0),
        }
        if "dtype" in options:
            try:
                dtype = np.dtype(options["dtype"])
            except (TypeError, ValueError, SyntaxError):
                dtype = np.dtype(object)
            if dtype.kind not in "iuf":
                raise ConfigError(f'dtype cannot be {options["dtype"]!r}: name a NumPy number type, such as "uint16"')
            checked["dtype"] = dtype.str
        return checked

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        urls = [_idx_url(url) for url in job.found.objects.urls if url.lower().endswith(".bin")]
        return job.beside(urls, search="dtype" not in job.options)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        found, options = job.found, job.options
        table = _token_files(found)
        objects = table.rows()
        heads = job.heads([info for info in objects if _is_npy(info.url)], _HEAD_BYTES)
        indexes = _megatron_indexes(job)
        dtype = np.dtype(options["dtype"]) if "dtype" in options else None
        rows, starts, counts = [], [], []
        for row, info in enumerate(objects):
            try:
                is_npy = info.url in heads
                stored, start, end = (
                    _npy_header(info, heads[info.url]) if is_npy else _raw_layout(info, indexes, options)
                )
            except ConfigError:
                raise
            except ValueError as error:
                job.damaged(f"{info.url} is not a whole token file: {error}")
                continue
            dtype = stored if dtype is None else dtype
            if stored != dtype:
                raise DatasetError(f"{info.url} holds {stored}, not {dtype}: a dataset has one dtype")
            rows.append(row)
            starts.append(start)
            counts.append(max(0, ((end - start) // stored.itemsize - options["seq_len"]) // options["stride"] + 1))
        if dtype is None or (rows and not any(counts)):
            raise DatasetError(
                f"{found.description} has no file with {options['seq_len']} tokens: check it, and seq_len"
            )
        identity = [dtype.str, options["seq_len"], options["stride"], starts]
        return Index(table.take(ints(rows)), ints(counts), {"offsets": ints(starts)}, {"dtype": dtype.str}, identity)

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        rows, numbers = self.manifest.place(indices)
        offsets = self.manifest.arrays["offsets"][rows] + numbers * (self._stride * self._dtype.itemsize)
        return Ranges.of(rows, offsets, np.full(len(rows), self._seq_len * self._dtype.itemsize))

    def load(self, indices: Ints, read: Read) -> Columns:
        sink = Flat()
        read(Wanted(self.manifest.table, self.spans(indices)), sink)
        tokens = sink.result().view(self._dtype).reshape(len(indices), self._seq_len)
        return {"tokens": tokens.astype(self._dtype.newbyteorder("="), copy=False)}

    def keys(self, indices: Ints) -> list[str]:
        rows, numbers = self.manifest.place(indices)
        starts = (numbers * self._stride).tolist()
        return [f"{key}:{start}" for key, start in zip(self.manifest.relative_keys(rows), starts, strict=True)]
