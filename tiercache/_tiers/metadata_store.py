"""Whole files that clients map: listings, manifests and shard indexes.

They live on the disk tier, within a quarter of its limit. The latest few that it cannot take are kept open where
they are, in memory or as scratch files. All of them can be made again, so the least recently used go first.
"""

import asyncio
import contextlib
import os
import re
from collections import OrderedDict
from pathlib import Path

import xxhash

from tiercache._base.descriptors import Descriptor, is_in_use, open_in_use
from tiercache._base.units import MIB
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.scratch import ScratchSpace, delete_file, room_bytes

_NAME = re.compile(r"[0-9a-f]{32}\.(blob|partial)")
_OPEN_FILES = 32
_OPEN_BYTES = 32 * MIB


def _file_name(name: str) -> str:
    return xxhash.xxh3_128_hexdigest(name.encode(errors="surrogateescape")) + ".blob"


class MetadataStore:
    def __init__(self, disk: DiskTier | None) -> None:
        self._disk, self.scratch = disk, ScratchSpace(disk)
        self._on_disk: OrderedDict[str, int] = OrderedDict()
        self.size_bytes = 0
        """The room that it takes on the disk."""
        self._kept_open: OrderedDict[str, tuple[Descriptor, int]] = OrderedDict()
        self._copies: set[asyncio.Future[None]] = set()
        if disk is not None:
            self._directory = disk.directory / "shelf"
            entries = os.scandir(self._directory) if os.path.isdir(self._directory) else ()
            ours = [entry for entry in entries if _NAME.fullmatch(entry.name)]
            for entry in sorted(ours, key=lambda entry: entry.stat().st_mtime):
                self._on_disk[entry.name] = room_bytes(entry.stat().st_size)
                self.size_bytes += self._on_disk[entry.name]
                if entry.name.endswith(".partial"):
                    self._drop(entry.name)
            self._trim()

    def files(self) -> list[str]:
        return list({**self._on_disk, **self._kept_open})

    def get(self, name: str) -> Descriptor | None:
        """Return the file that was put under this name, or None."""
        file = _file_name(name)
        for files in (self._kept_open, self._on_disk):
            if file in files:
                files.move_to_end(file)
        return self.open_file(file)

    def open_file(self, file: str) -> Descriptor | None:
        """Return one of `files`, without counting that as a use."""
        if file in self._kept_open:
            return self._kept_open[file][0]
        if file in self._on_disk:
            with contextlib.suppress(OSError):
                return Descriptor(open_in_use(self._directory / file))
        return None

    async def put(self, name: str, fd: int, waits: bool = True) -> None:
        """Keep the file that is open at `fd`, which stays the caller's. A scratch file is moved, and any other copied.

        Unless it `waits`, a small file may be only in memory when this returns, and is on disk soon after.
        """
        file, size, disk = _file_name(name), os.fstat(fd).st_size, self._disk
        self._drop(file)
        self._kept_open[file] = source, _ = Descriptor(os.dup(fd)), size
        self.scratch.count_memory(source, fd)
        while len(self._kept_open) > _OPEN_FILES or (
            len(self._kept_open) > 2 and sum(size for _, size in self._kept_open.values()) > _OPEN_BYTES
        ):
            self._kept_open.popitem(last=False)
        if disk is None or not disk.is_writable or room_bytes(size) > disk.limit_bytes // 4:
            return
        scratch_path = self.scratch.hand_over(fd)
        self._on_disk[file] = room_bytes(size)
        self.size_bytes += room_bytes(size)
        self._trim()

        def note_copied(copying: "asyncio.Future[None]") -> None:
            self._copies.discard(copying)
            if isinstance(error := copying.exception(), OSError):
                self.size_bytes -= self._on_disk.pop(file, 0)
                disk.failed(error)
            elif not error and self._kept_open.get(file) == (source, size) and file in self._on_disk:
                del self._kept_open[file]

        self._copies.add(copying := disk.in_order(lambda: self._store(source, size, file, scratch_path)))
        copying.add_done_callback(note_copied)
        if waits or size > MIB or len(self._copies) > _OPEN_FILES // 2:
            await asyncio.wait([copying])

    def _store(self, source: Descriptor, size: int, file: str, scratch_path: Path | None) -> None:
        partial = scratch_path or (self._directory / file).with_suffix(".partial")
        try:
            if scratch_path is None:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as target:
                    for offset in range(0, size, 4 * MIB):
                        target.write(os.pread(source.fd, 4 * MIB, offset))
            partial.replace(self._directory / file)
        finally:
            partial.unlink(missing_ok=True)

    def discard(self, name: str) -> None:
        self.drop_file(_file_name(name))

    def drop_file(self, file: str) -> None:
        self._drop(file)
        self._trim()

    def clear(self) -> None:
        for file in self.files():
            self.drop_file(file)

    def close(self) -> None:
        self._kept_open.clear()
        self.scratch.close()

    def _drop(self, file: str) -> None:
        self._kept_open.pop(file, None)
        if self._disk is None or file not in self._on_disk:
            return
        self.size_bytes -= (size_bytes := self._on_disk.pop(file))
        if size_bytes > MIB:  # a deleted file keeps its room while it is mapped
            with contextlib.suppress(OSError):
                if is_in_use(fd := os.open(self._directory / file, os.O_RDONLY)):
                    self.scratch.count_deleted(fd)
                else:
                    os.close(fd)
        self._disk.in_order(lambda: delete_file(self._directory / file))

    def _trim(self) -> None:
        if self._disk is not None:
            while self.size_bytes > self._disk.limit_bytes // 4:
                self._drop(next(iter(self._on_disk)))
            self._disk.set_overhead("shelf", self.size_bytes)
