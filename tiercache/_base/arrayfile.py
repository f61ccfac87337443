"""A versioned, checksummed file of named arrays that readers map. Listings and manifests use it.

Layout: magic, u32 version, u32 header length, the XXH3-128 of everything after it, a JSON header,
then each array at a multiple of 64 bytes.
"""

import fcntl
import json
import mmap
import os
import struct
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache.errors import DatasetError

MAGIC = b"TIERCACH"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sII16s")
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE

Arrays = Mapping[str, NDArray[Any]]


def _padded(size: int) -> int:
    return -(-size // 64) * 64


def encode(meta: Mapping[str, Any], arrays: Arrays) -> list[bytes | memoryview]:
    """The file's contents, in parts that share the arrays' memory."""
    layout, offset = {}, 0
    body: list[bytes | memoryview] = []
    for name, array in sorted(arrays.items()):
        layout[name] = (array.dtype.str, array.shape, offset)
        body += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(-array.nbytes % 64)]
        offset += _padded(array.nbytes)
    header = json.dumps({"meta": meta, "arrays": layout}, sort_keys=True).encode()
    header = header.ljust(_padded(_PREAMBLE.size + len(header)) - _PREAMBLE.size)
    digest = xxhash.xxh3_128(header)
    for part in body:
        digest.update(part)
    return [_PREAMBLE.pack(MAGIC, _VERSION, len(header), digest.digest()), header, *body]


def sealed_memfd(parts: Iterable[bytes | memoryview]) -> int:
    """A descriptor of these bytes, which nobody can change any more. The caller owns it."""
    fd = os.memfd_create("tiercache-blob", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(parts)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
    except BaseException:
        os.close(fd)
        raise
    return fd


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
        weakref.finalize(self, os.close, fd)
        size = os.fstat(fd).st_size
        self.data = memoryview(mmap.mmap(fd, size, prot=mmap.PROT_READ) if size else b"")
        self.digest, self.meta, self.arrays = decode(self.data, name, verify)

    @classmethod
    def build(cls, meta: Mapping[str, Any], arrays: Arrays) -> "ArrayFile":
        return cls(sealed_memfd(encode(meta, arrays)), "in memory", verify=False)
