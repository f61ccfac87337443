"""Whole files that clients map: listings, manifests and shard indexes.

They live on the disk tier, within a quarter of its limit, or in memory where that is off or failing.
All of them can be made again, so the least recently used go first.
"""

import asyncio
import contextlib
import os
import re
from collections import OrderedDict

import xxhash

from tiercache._base.units import MIB
from tiercache._tiers.disk import DiskTier

_NAME = re.compile(r"[0-9a-f]{32}\.(blob|partial)")
_MEMORY_FILES = 32
_MEMORY_BYTES = 32 * MIB
_BLOCK_BYTES = 4096


def _file_name(name: str) -> str:
    return xxhash.xxh3_128_hexdigest(name.encode(errors="surrogateescape")) + ".blob"


def _blocks(size_bytes: int) -> int:
    """The room that a file takes, with its entry in the directory."""
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + 128


class Shelf:
    def __init__(self, disk: DiskTier | None) -> None:
        self._disk = disk
        self._on_disk: OrderedDict[str, int] = OrderedDict()
        self._disk_bytes = 0
        self._in_memory: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._copies: set[asyncio.Future[None]] = set()
        if disk is not None:
            self._directory = disk.directory / "shelf"
            entries = os.scandir(self._directory) if os.path.isdir(self._directory) else ()
            ours = [entry for entry in entries if _NAME.fullmatch(entry.name)]
            for entry in sorted(ours, key=lambda entry: entry.stat().st_mtime):
                self._on_disk[entry.name] = _blocks(entry.stat().st_size)
                self._disk_bytes += self._on_disk[entry.name]
                if entry.name.endswith(".partial"):
                    self._drop(entry.name)
            self._trim(disk)

    @property
    def memory_bytes(self) -> int:
        return sum(size for _, size in self._in_memory.values())

    def get(self, name: str) -> int | None:
        """A new descriptor of the file, or None."""
        file = _file_name(name)
        if file in self._in_memory:
            self._in_memory.move_to_end(file)
            return os.dup(self._in_memory[file][0])
        if file in self._on_disk:
            self._on_disk.move_to_end(file)
            with contextlib.suppress(OSError):
                return os.open(self._directory / file, os.O_RDONLY)
        return None

    async def put(self, name: str, fd: int, waits: bool = True) -> None:
        """Keep a copy of the file open at `fd`, which stays the caller's.

        Unless it `waits`, a small file may be only in memory when this returns, and is on disk soon after.
        """
        file, size, disk = _file_name(name), os.fstat(fd).st_size, self._disk
        self._drop(file)
        self._in_memory[file] = kept = (os.dup(fd), size)
        while len(self._in_memory) > _MEMORY_FILES or (len(self._in_memory) > 2 and self.memory_bytes > _MEMORY_BYTES):
            os.close(self._in_memory.popitem(last=False)[1][0])
        if disk is None or not disk.is_writable or _blocks(size) > disk.limit_bytes // 4:
            return
        self._on_disk[file] = _blocks(size)
        self._disk_bytes += _blocks(size)
        self._trim(disk)
        source = os.dup(fd)

        def note_copied(copying: "asyncio.Future[None]") -> None:
            self._copies.discard(copying)
            if isinstance(error := copying.exception(), OSError):
                self._disk_bytes -= self._on_disk.pop(file, 0)
                disk.failed(error)
            elif not error and self._in_memory.get(file) is kept and file in self._on_disk:
                os.close(self._in_memory.pop(file)[0])

        self._copies.add(copying := disk.in_order(lambda: self._copy(source, size, file)))
        copying.add_done_callback(note_copied)
        if waits or size > MIB or len(self._copies) > _MEMORY_FILES // 2:
            await asyncio.wait([copying])

    def _copy(self, source: int, size: int, file: str) -> None:
        partial = (self._directory / file).with_suffix(".partial")
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as target:
                for offset in range(0, size, 4 * MIB):
                    target.write(os.pread(source, 4 * MIB, offset))
            partial.replace(self._directory / file)
        finally:
            os.close(source)
            partial.unlink(missing_ok=True)

    def discard(self, name: str) -> None:
        self._drop(_file_name(name))

    def clear(self) -> None:
        for file in [*self._in_memory, *self._on_disk]:
            self._drop(file)
        if self._disk is not None:
            self._trim(self._disk)

    def close(self) -> None:
        while self._in_memory:
            os.close(self._in_memory.popitem()[1][0])

    def _drop(self, file: str) -> None:
        if file in self._in_memory:
            os.close(self._in_memory.pop(file)[0])
        if self._disk is not None and file in self._on_disk:
            self._disk_bytes -= self._on_disk.pop(file)
            self._disk.in_order(lambda: self._unlink(file))

    def _unlink(self, file: str) -> None:
        with contextlib.suppress(OSError):
            (self._directory / file).unlink()

    def _trim(self, disk: DiskTier) -> None:
        while self._disk_bytes > disk.limit_bytes // 4:
            self._drop(next(iter(self._on_disk)))
        disk.set_overhead("shelf", self._disk_bytes)
