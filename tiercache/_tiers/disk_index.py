"""The disk tier's index in LMDB, read once at start and appended to afterwards. Everything here blocks.

A record lists the extents of one write to one segment. Its key is the segment's generation and a
counter; its value is an XXH3 of the rest, the length and text of the tenant's name, and `RECORD`s.
The `names` of its objects follow under a key with one more byte, as an XXH3 and then a zlib stream.
Release 0.1.0 wrote no names.
The index is disposable: without it the segments are deleted and their data is fetched again.
"""

import contextlib
import errno
import logging
import os
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import lmdb
import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base.machine import allocated_bytes
from tiercache._base.units import GIB
from tiercache._tiers import names

log = logging.getLogger("tiercache")

RECORD = np.dtype([("key", "S24"), ("position", "<u4"), ("length", "<u4")])
Saved = tuple[int, str, NDArray[np.void]]
_KEY = struct.Struct(">IQ")
_NAMES = b"n"
_MAP_BYTES = 64 * GIB
_PROBE_SECONDS = 60

# LMDB trusts its file, so a damaged one can kill its reader. Another process goes first.
_PROBE = """
import sys
sys.path[:] = sys.argv[3:]
import lmdb
env = lmdb.open(sys.argv[1], subdir=False, lock=False, sync=False, map_size=int(sys.argv[2]))
with env.begin(write=True) as txn:
    for key, value in txn.cursor():
        pass
    txn.put(b"probe", bytes(9000))
    txn.delete(b"probe")
"""


def _is_sound(path: Path) -> bool:
    probe = [sys.executable, "-P", "-c", _PROBE, str(path), str(_MAP_BYTES), *sys.path]
    try:
        return not subprocess.run(probe, capture_output=True, timeout=_PROBE_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return False


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except lmdb.DiskError:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
    except lmdb.Error as error:
        raise OSError(f"the index failed: {error}") from None


def _entries(txn: lmdb.Transaction, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
    """Yield the undamaged keys that start with `prefix`, and their values without the checksum."""
    cursor = txn.cursor()
    for key, value in cursor if cursor.set_range(prefix) else ():
        if not (key := bytes(key)).startswith(prefix):
            return
        if xxhash.xxh3_64_digest(key + value[8:]) == value[:8]:
            yield key, bytes(value[8:])


def _put(txn: lmdb.Transaction, key: bytes, value: bytes) -> None:
    txn.put(key, xxhash.xxh3_64_digest(key + value) + value)


def _extents_at(value: bytes) -> int:
    return 4 + int.from_bytes(value[:4], "little")


class DiskIndex:
    """The LMDB file that lists the disk tier's extents and their objects' names. Every failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._environment: lmdb.Environment | None = None
        self._counter = 0

    @_as_os_error()
    def open(self) -> None:
        if self._path.exists() and not _is_sound(self._path):
            log.warning("the index %s is damaged, so the disk tier starts empty", self._path)
            self._path.unlink()
        self._path.with_suffix(".partial").unlink(missing_ok=True)
        self._open()

    def _open(self) -> None:
        self._environment = lmdb.open(
            str(self._path),
            subdir=False,
            lock=False,
            sync=False,
            readahead=False,
            map_size=_MAP_BYTES,
            mode=0o600,
        )

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.close()

    def clear(self) -> None:
        self.close()
        self._path.unlink(missing_ok=True)
        self.open()

    @_as_os_error()
    def shrink(self) -> None:
        """Compact the index into a new file, since LMDB gives no space back and keeps deleted data in free pages."""
        if self._environment is None:
            raise OSError("the index is not open")
        partial = self._path.with_suffix(".partial")
        try:
            partial.unlink(missing_ok=True)
            self._environment.copy(str(partial), compact=True)
            partial.chmod(0o600)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self.close()
        self._open()

    def size_bytes(self) -> int:
        return allocated_bytes([self._path])

    def is_missing(self) -> bool:
        return self._environment is None or not os.path.exists(self._path)

    def records(self) -> Iterator[Saved]:
        """Yield the generation, tenant and extents of every undamaged record."""
        with self._transaction(write=False) as txn:
            for key, value in _entries(txn):
                self._counter = max(self._counter, _KEY.unpack_from(key)[1])
                if len(key) == _KEY.size:
                    tenant = value[4 : _extents_at(value)].decode(errors="surrogateescape")
                    yield _KEY.unpack(key)[0], tenant, np.frombuffer(value, RECORD, offset=_extents_at(value))

    def compressed_names(self) -> list[bytes]:
        """Return every list of objects' names, each as a zlib stream."""
        with self._transaction(write=False) as txn:
            return [value for key, value in _entries(txn) if len(key) > _KEY.size]

    @contextlib.contextmanager
    def _transaction(self, write: bool = True) -> Iterator[lmdb.Transaction]:
        if self._environment is None:
            raise OSError("the index is not open")
        with _as_os_error(), self._environment.begin(write=write) as txn:
            yield txn

    def add(self, records: Sequence[Saved], named: Sequence[tuple[int, bytes]] = ()) -> None:
        """Add records, and lists of names with their segments' generations."""
        with self._transaction() as txn:
            for generation, tenant, extents in records:
                name = tenant.encode(errors="surrogateescape")
                _put(txn, self._next_key(generation), len(name).to_bytes(4, "little") + name + extents.tobytes())
            for generation, entries in named:
                _put(txn, self._next_key(generation) + _NAMES, zlib.compress(entries, 1))

    def _next_key(self, generation: int) -> bytes:
        self._counter += 1
        return _KEY.pack(generation, self._counter)

    def forget(self, generation: int, ids: names.Ids) -> None:
        """Take the extents and the names of some objects out of a segment's records."""
        with self._transaction() as txn:
            for key, value in list(_entries(txn, _KEY.pack(generation, 0)[:4])):
                if len(key) == _KEY.size:
                    extents = np.frombuffer(value, RECORD, offset=_extents_at(value))
                    kept = extents[~names.among(names.ids_of(extents["key"]), ids)]
                    _put(txn, key, value[: _extents_at(value)] + kept.tobytes())
                else:
                    _put(txn, key, zlib.compress(names.without(zlib.decompress(value), ids), 1))

    def delete(self, generation: int) -> None:
        prefix = _KEY.pack(generation, 0)[:4]
        with self._transaction() as txn:
            cursor = txn.cursor()
            cursor.set_range(prefix)
            while bytes(cursor.key()).startswith(prefix):
                cursor.delete()
