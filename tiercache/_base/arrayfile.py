"""A versioned, checksummed file of named arrays that readers map. Listings and manifests use it.

Layout: magic, u32 version, u32 header length, the XXH3-128 of everything after it, a JSON header,
then each array at a multiple of 64 bytes.
"""

import contextlib
import itertools
import json
import math
import os
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base import linux, mapping
from tiercache._base.descriptors import Descriptor, write_at
from tiercache._base.units import MIB
from tiercache.errors import DatasetError

MAGIC = b"TIERCACH"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sII16s")
SEALS = linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_WRITE
LARGE_BYTES = 4 * MIB
"""A file of more than this belongs on a disk, and not in memory."""
_CHUNK_BYTES = MIB
_VERIFIED_BYTES = 8 * MIB
# The most descriptors that a process's array files hold. Large files get more, since they are costly to copy.
_HELD_DESCRIPTORS, _HELD_DESCRIPTORS_IF_LARGE = 32, 96
_held: "weakref.WeakKeyDictionary[ArrayFile, Descriptor]" = weakref.WeakKeyDictionary()

Arrays = Mapping[str, NDArray[Any]]
Chunk = tuple[int, bytes | bytearray | memoryview]


class ArrayContents(NamedTuple):
    """A file that is yet to be written. Each call of `chunks` gives all of its bytes anew, with their offsets."""

    size_bytes: int
    chunks: Callable[[], Iterable[Chunk]]

    def write(self, fd: int) -> None:
        for offset, data in self.chunks():
            write_at(fd, data, offset)


spill: ContextVar[Callable[[ArrayContents], int | None] | None] = ContextVar("tiercache_spill", default=None)
"""While a client opens a dataset, this puts a large file on the disk tier and returns its descriptor, if it can."""


def _padded(size: int) -> int:
    return -(-size // 64) * 64


class StreamedArray(NamedTuple):
    """An array that comes in consecutive pieces. Each call of `pieces` gives all of them anew."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[NDArray[Any]]]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "StreamedArray":
        return cls(array.dtype, array.shape, lambda: [array])

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def padded_bytes(self) -> Iterator[memoryview]:
        for piece in self.pieces():
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            yield from (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
        yield memoryview(bytes(-self.size_bytes % 64))


def encode(meta: Mapping[str, Any], columns: Mapping[str, StreamedArray]) -> ArrayContents:
    """Return the contents of an array file, which come in chunks of at most 2 MiB apart from a long header."""
    layout, size_bytes = {}, 0
    for name, column in sorted(columns.items()):
        layout[name] = (column.dtype.str, column.shape, size_bytes)
        size_bytes += _padded(column.size_bytes)
    header = json.dumps({"meta": meta, "arrays": layout}, sort_keys=True).encode()
    header = header.ljust(_padded(_PREAMBLE.size + len(header)) - _PREAMBLE.size)

    def chunks() -> Iterator[Chunk]:
        digest, offset, buffer = xxhash.xxh3_128(header), _PREAMBLE.size, bytearray(header)
        for data in itertools.chain.from_iterable(columns[name].padded_bytes() for name in layout):
            if len(buffer) >= _CHUNK_BYTES:
                yield offset, buffer
                offset, buffer = offset + len(buffer), bytearray()
            digest.update(data)
            buffer += data
        yield offset, buffer
        yield 0, _PREAMBLE.pack(MAGIC, _VERSION, len(header), digest.digest())

    return ArrayContents(_PREAMBLE.size + len(header) + size_bytes, chunks)


def _sealed(fill: Callable[[int], object]) -> int:
    fd = linux.memory_file("tiercache-blob")
    try:
        fill(fd)
        linux.add_seals(fd, SEALS)
    except BaseException:
        os.close(fd)
        raise
    return fd


def sealed_memfd(parts: Iterable[bytes | memoryview]) -> int:
    """Return a descriptor of a sealed memory file with these bytes. The caller must close it."""

    def fill(fd: int) -> None:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(parts)

    return _sealed(fill)


def written(contents: ArrayContents) -> int:
    """Return a descriptor of an unchangeable file, which is in memory unless it is large and can be spilled."""
    to_disk = spill.get() if contents.size_bytes > LARGE_BYTES else None
    fd = to_disk(contents) if to_disk else None
    return _sealed(contents.write) if fd is None else fd


def _checksum(data: memoryview) -> bytes:
    """Hash a file, and unmap its pages on the way, since most readers want few of them."""
    digest = xxhash.xxh3_128()
    for start in range(0, len(data), _VERIFIED_BYTES):
        digest.update(data[max(start, _PREAMBLE.size) : start + _VERIFIED_BYTES])
        mapping.unmap_pages(data[start : start + _VERIFIED_BYTES])
    return digest.digest()


def decode(data: memoryview, name: str, verify: bool = True) -> tuple[str, dict[str, Any], dict[str, NDArray[Any]]]:
    """Return an array file's digest, metadata and arrays (views of `data`), or raise `DatasetError` for damage."""
    if len(data) < _PREAMBLE.size or data[:8] != MAGIC:
        raise DatasetError(f"{name} is not a tiercache manifest, or is damaged: make one with `tiercache index`")
    _, version, header_bytes, digest = _PREAMBLE.unpack_from(data)
    if version != _VERSION:
        raise DatasetError(
            f"the manifest {name} is damaged, or has format {version} and not {_VERSION}: "
            "upgrade tiercache, or run `tiercache index` again"
        )
    start = _PREAMBLE.size + header_bytes
    try:
        if start % 64:  # the checksum does not cover the preamble
            raise ValueError("its header's length is wrong")
        if verify and _checksum(data) != digest:
            raise ValueError("its checksum is wrong")
        header = json.loads(bytes(data[_PREAMBLE.size : start]))
        arrays = {
            key: np.frombuffer(data, dtype, int(np.prod(shape)), start + offset).reshape(shape)
            for key, (dtype, shape, offset) in header["arrays"].items()
        }
        return digest.hex(), header["meta"], arrays
    except (ValueError, TypeError, KeyError) as error:
        raise DatasetError(f"the manifest {name} is damaged ({error}): run `tiercache index` again") from None


class ArrayFile:
    """A mapped array file. It owns the descriptor that it is given.

    Where a process has many, as for a mix of hundreds of datasets, the later ones keep only their mapping.
    """

    def __init__(self, fd: int, name: str, verify: bool = True) -> None:
        file, size = Descriptor(fd), os.fstat(fd).st_size
        self.data = mapping.map_for_reading(fd, size) if size else memoryview(b"")
        self.digest, self.meta, self.arrays = decode(self.data, name, verify)
        if len(_held) < (_HELD_DESCRIPTORS_IF_LARGE if size > LARGE_BYTES else _HELD_DESCRIPTORS):
            _held[self] = file

    def _file(self) -> Descriptor:
        return _held.get(self) or Descriptor(sealed_memfd([self.data]))

    @property
    def fd(self) -> int:
        """A descriptor of the contents that stays open as long as this object lives. `descriptor` holds none open."""
        return _held.setdefault(self, self._file()).fd

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """Give a descriptor of the contents for a `with` block, from a copy in memory if the file's own is closed."""
        file = self._file()
        yield file.fd

    @classmethod
    def build(cls, meta: Mapping[str, Any], arrays: Arrays) -> "ArrayFile":
        return cls.stream(meta, {name: StreamedArray.of(array) for name, array in arrays.items()})

    @classmethod
    def stream(cls, meta: Mapping[str, Any], columns: Mapping[str, StreamedArray]) -> "ArrayFile":
        return cls(written(encode(meta, columns)), "that was just made", verify=False)
