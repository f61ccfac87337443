"""A versioned, checksummed file of named arrays that readers map. Listings and manifests use it.

Layout: magic, u32 version, u32 header length, the XXH3-128 of everything after it, a JSON header,
then each array at a multiple of 64 bytes.
"""

import itertools
import json
import math
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base import linux
from tiercache.errors import DatasetError

MAGIC = b"TIERCACH"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sII16s")
SEALS = linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_WRITE

Arrays = Mapping[str, NDArray[Any]]


def _padded(size: int) -> int:
    return -(-size // 64) * 64


class Column(NamedTuple):
    """An array that comes in consecutive pieces."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _write(file: BinaryIO, meta: Mapping[str, Any], columns: Mapping[str, Column]) -> None:
    layout, offset = {}, 0
    for name, column in sorted(columns.items()):
        layout[name] = (column.dtype.str, column.shape, offset)
        offset += _padded(column.size_bytes)
    header = json.dumps({"meta": meta, "arrays": layout}, sort_keys=True).encode()
    header = header.ljust(_padded(_PREAMBLE.size + len(header)) - _PREAMBLE.size)
    digest = xxhash.xxh3_128(header)
    file.write(bytes(_PREAMBLE.size) + header)
    for name in layout:
        pieces = (np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data for piece in columns[name].pieces)
        for data in itertools.chain(pieces, [memoryview(bytes(-columns[name].size_bytes % 64))]):
            digest.update(data)
            file.write(data)
    file.seek(0)
    file.write(_PREAMBLE.pack(MAGIC, _VERSION, len(header), digest.digest()))


def _sealed(fill: Callable[[BinaryIO], object]) -> int:
    fd = linux.memory_file("tiercache-blob")
    try:
        with open(fd, "wb", closefd=False) as file:
            fill(file)
        linux.add_seals(fd, SEALS)
    except BaseException:
        os.close(fd)
        raise
    return fd


def sealed_memfd(parts: Iterable[bytes | memoryview]) -> int:
    """A descriptor of these bytes, which nobody can change any more. The caller owns it."""
    return _sealed(lambda file: file.writelines(parts))


def decode(data: memoryview, name: str, verify: bool = True) -> tuple[str, dict[str, Any], dict[str, NDArray[Any]]]:
    """The digest, metadata and arrays (views of `data`) of a whole, undamaged file."""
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
        if verify and xxhash.xxh3_128_digest(data[_PREAMBLE.size :]) != digest:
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
    """A mapped array file. It owns the descriptor that it is given."""

    def __init__(self, fd: int, name: str, verify: bool = True) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False  # threads and exit handlers may still use it
        size = os.fstat(fd).st_size
        mapped = mmap.mmap(fd, size, prot=mmap.PROT_READ) if size else None
        self.data = memoryview(mapped or b"")
        self.digest, self.meta, self.arrays = decode(self.data, name, verify)
        if mapped and verify:  # checking touched every page, and most readers want few
            mapped.madvise(mmap.MADV_DONTNEED)

    @classmethod
    def build(cls, meta: Mapping[str, Any], arrays: Arrays) -> "ArrayFile":
        return cls.stream(meta, {name: Column(array.dtype, array.shape, [array]) for name, array in arrays.items()})

    @classmethod
    def stream(cls, meta: Mapping[str, Any], columns: Mapping[str, Column]) -> "ArrayFile":
        return cls(_sealed(lambda file: _write(file, meta, columns)), "in memory", verify=False)
