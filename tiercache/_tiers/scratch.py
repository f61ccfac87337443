"""Room for large listings and indexes, for as long as any process uses them.

A scratch file lies on the disk tier, and counts against its limit. Where that has no room, or there is none, it is
a nameless file in the system's temporary directory. Where that fails too it is in memory, and counts against the RAM
limit, as does every other memory file that the engine maps.
"""

import asyncio
import contextlib
import errno
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tiercache._base import linux
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.descriptors import Descriptor, is_in_use, open_in_use
from tiercache._tiers.disk import DiskTier

_BLOCK_BYTES = 4096

FileId = tuple[int, int]


def room_bytes(size_bytes: int) -> int:
    """Return the room that a file takes, with its entry in the directory."""
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + 128


def delete_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # the next start removes what this leaves
        path.unlink()


def _id(fd: int) -> FileId:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino


def _temporary_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _memory_file() -> int:
    os.fchmod(fd := linux.memory_file("tiercache-scratch"), 0o600)  # or a guest could open it again for writing
    return fd


def _fill(file: Descriptor, size_bytes: int, write: Callable[[int], None]) -> None:
    os.posix_fallocate(file.fd, 0, size_bytes)
    write(file.fd)


@dataclass(slots=True)
class _Counted:
    """A file on the disk tier that is not in the metadata store. `fd` has no lock, and shows if others have one."""

    fd: int
    path: Path | None
    room_bytes: int

    def delete(self) -> None:
        if self.path:
            delete_file(self.path)
        os.close(self.fd)


class ScratchSpace:
    def __init__(self, disk: DiskTier | None) -> None:
        self._disk = disk
        self._counted: dict[FileId, _Counted] = {}
        self._reserved_bytes = 0
        self._in_memory = weakref.WeakValueDictionary[tuple[FileId, int, int], object]()
        self._disk_device = None
        if disk:
            with contextlib.suppress(OSError):
                self._disk_device = disk.directory.stat().st_dev

    @property
    def memory_bytes(self) -> int:
        """The size of the memory files that the engine still holds."""
        return sum({file: size_bytes for file, size_bytes, _ in self._in_memory}.values())

    def count_memory(self, holder: object, fd: int) -> None:
        """If this is a file in memory, count it for as long as `holder` exists."""
        if linux.has_seals(fd, 0) and (file := _id(fd))[0] != self._disk_device:
            self._in_memory[file, os.fstat(fd).st_size, id(holder)] = holder

    def mapped(self, fd: int, name: str) -> ArrayFile:
        """Map an array file, and count it while any of its arrays is in use. `fd` stays the caller's."""
        file = ArrayFile(os.dup(fd), name, verify=False)
        self.count_memory(file.data.obj, fd)
        return file

    async def create(self, size_bytes: int, write: Callable[[int], None]) -> Descriptor:
        """Make a file of this size, and have a thread call `write` on it. If that fails, try the next place."""
        if file := await self.create_on_disk(size_bytes, write):
            return file
        with contextlib.suppress(OSError):
            return await self._create_elsewhere(_temporary_file(), size_bytes, write)
        return await self._create_elsewhere(_memory_file(), size_bytes, write)

    async def _create_elsewhere(self, fd: int, size_bytes: int, write: Callable[[int], None]) -> Descriptor:
        await asyncio.to_thread(_fill, file := Descriptor(fd), size_bytes, write)
        self.count_memory(file, fd)
        return file

    async def create_on_disk(self, size_bytes: int, write: Callable[[int], None]) -> Descriptor | None:
        """Create a file on the disk tier, or return None. Such files may evict data, up to half of the limit."""
        self.sweep()
        disk, room = self._disk, room_bytes(size_bytes)
        if disk is None or not disk.is_writable:
            return None
        if self._room_bytes() + room > disk.limit_bytes // 2 or room > disk.pool.capacity_bytes - disk.limit_bytes // 8:
            return None
        try:
            if (file := await self._open_on_disk(disk, room)) is not None:
                await asyncio.to_thread(_fill, file, size_bytes, write)
            return file
        except OSError as error:
            if error.errno != errno.ENOSPC:  # the disk may still have room for segments
                disk.failed(error)
        file = None
        self.sweep()
        return None

    async def _open_on_disk(self, disk: DiskTier, room: int) -> Descriptor | None:
        self._reserved_bytes += room
        try:
            self._recount()
            await disk.flushed()
            self._recount()
            await disk.in_order(lambda: None)
            if disk.pool.used_bytes > disk.pool.capacity_bytes:  # segments that are in use cannot give way yet
                return None
            (folder := disk.directory / "shelf").mkdir(mode=0o700, exist_ok=True)
            path = folder / f"{secrets.token_hex(16)}.partial"
            file = Descriptor(open_in_use(path, os.O_RDWR | os.O_CREAT | os.O_EXCL))
            self._counted[_id(file.fd)] = _Counted(os.open(path, os.O_RDONLY), path, room)
            return file
        finally:
            self._reserved_bytes -= room
            self._recount()

    def hand_over(self, fd: int) -> Path | None:
        """If this is a scratch file on the disk tier, stop counting it, and give its path to the caller."""
        counted = self._counted.get(_id(fd))
        if counted is None or counted.path is None:
            return None
        os.close(self._counted.pop(_id(fd)).fd)
        self._recount()
        return counted.path

    def count_deleted(self, fd: int) -> None:
        """Take a descriptor of a deleted file of the disk tier, and count the file until nobody uses it."""
        if self._counted.setdefault(_id(fd), _Counted(fd, None, room_bytes(os.fstat(fd).st_size))).fd != fd:
            os.close(fd)
        self._recount()

    def sweep(self) -> None:
        """Free the room of the files that nobody uses any more."""
        if self._disk:
            for file in [file for file, counted in self._counted.items() if not is_in_use(counted.fd)]:
                self._disk.in_order(self._counted.pop(file).delete)
            self._recount()

    def close(self) -> None:
        while self._counted:
            self._counted.popitem()[1].delete()

    def _room_bytes(self) -> int:
        return self._reserved_bytes + sum(counted.room_bytes for counted in self._counted.values())

    def _recount(self) -> None:
        if self._disk:
            self._disk.set_overhead("scratch", self._room_bytes())
