"""The disk tier's index in LMDB, read once at start and appended to afterwards. Everything here blocks.

A record lists the extents of one write to one segment. Its key is the segment's serial and a
counter; its value is an XXH3 of the rest, the length and text of the tenant's name, and `RECORD`s.
The index is disposable: without it the segments are deleted and their data is fetched again.
"""

import contextlib
import errno
import logging
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import lmdb
import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base.units import GIB

log = logging.getLogger("tiercache")

RECORD = np.dtype([("key", "S24"), ("position", "<u4"), ("length", "<u4")])
Saved = tuple[int, str, NDArray[np.void]]
_KEY = struct.Struct(">IQ")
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


class DiskIndex:
    """Every failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._environment: lmdb.Environment | None = None
        self._counter = 0

    @_as_os_error()
    def open(self) -> None:
        if self._path.exists() and not _is_sound(self._path):
            log.warning("the index %s is damaged, so the disk tier starts empty", self._path)
            self._path.unlink()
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

    def shrink(self) -> None:
        """LMDB never gives space back, so write the records to a new file."""
        records = list(self.records())
        self.clear()
        self.add(records)

    def size_bytes(self) -> int:
        try:
            return self._path.stat().st_blocks * 512
        except OSError:
            return 0

    def is_missing(self) -> bool:
        return self._environment is None or not os.path.exists(self._path)

    def records(self) -> Iterator[Saved]:
        """The serial, tenant and extents of every undamaged record."""
        with self._transaction(write=False) as txn:
            for key, value in txn.cursor():
                if len(key) == _KEY.size and xxhash.xxh3_64_digest(bytes(key) + value[8:]) == value[:8]:
                    serial, counter = _KEY.unpack(key)
                    self._counter = max(self._counter, counter)
                    end = 12 + int.from_bytes(value[8:12], "little")
                    tenant = bytes(value[12:end]).decode(errors="surrogateescape")
                    yield serial, tenant, np.frombuffer(value, RECORD, offset=end)

    @contextlib.contextmanager
    def _transaction(self, write: bool = True) -> Iterator[lmdb.Transaction]:
        if self._environment is None:
            raise OSError("the index is not open")
        with _as_os_error(), self._environment.begin(write=write) as txn:
            yield txn

    def add(self, records: list[Saved]) -> None:
        with self._transaction() as txn:
            for serial, tenant, extents in records:
                self._counter += 1
                key, name = _KEY.pack(serial, self._counter), tenant.encode(errors="surrogateescape")
                value = len(name).to_bytes(4, "little") + name + extents.tobytes()
                txn.put(key, xxhash.xxh3_64_digest(key + value) + value)

    def delete(self, serial: int) -> None:
        prefix = _KEY.pack(serial, 0)[:4]
        with self._transaction() as txn:
            cursor = txn.cursor()
            cursor.set_range(prefix)
            while bytes(cursor.key()).startswith(prefix):
                cursor.delete()
