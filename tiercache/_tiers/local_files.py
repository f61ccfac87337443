"""Room on the disk tier for whole copies of objects and folders, which clients write, share and open by path."""

import asyncio
import contextlib
import fcntl
import functools
import operator
import os
import re
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tiercache._base.urls import without_query
from tiercache._protocol.copies import FILES, OWNER, WHOLE
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.tenants import UNPLANNED, WAIT_SECONDS, Tenants

_NAME = re.compile(r"copy-(?:[0-9a-f]{16}){1,2}-([0-9]+)")
_MAX_KEPT = 256
_TRIES_FOR_ROOM = 20
_RETRY_SECONDS = 0.05


class _Copy(NamedTuple):
    room_bytes: int
    url: str
    """A folder's ends with a slash. That of a copy from release 0.1.0 is empty."""


class LocalFiles:
    """Each copy has a folder of its own, which `_protocol/copies.py` describes.

    The folder's name has the room that was lent, since the next daemon may find the copy half written. A whole copy
    that nobody uses stays until its room is wanted, and the least recently used goes first.
    """

    def __init__(self, disk: DiskTier, tenants: Tenants) -> None:
        self._disk, self._tenants, self._directory = disk, tenants, disk.directory / "local"
        self._copies: dict[Path, _Copy] = {}
        self._lent, self._lending = Counter[Path](), asyncio.Lock()
        self._unfinished: set[Path] = set()
        with contextlib.suppress(OSError):
            for folder in sorted(self._directory.iterdir(), key=_used_at):
                if named := _NAME.fullmatch(folder.name):
                    self._copies[folder] = _Copy(int(named[1]), _url_of(folder))
                    self._unfinished.add(folder)
        self._queue: Callable[[Callable[[], None]], object] = operator.call  # no event loop need be running yet
        self.sweep()
        self._queue = disk.in_order

    @property
    def room_bytes(self) -> int:
        return sum(copy.room_bytes for copy in self._copies.values())

    @property
    def _shared_bytes(self) -> int:
        """The room that copies and segments have between them."""
        return self._disk.limit_bytes - sum(size for what, size in self._disk.overheads.items() if what != "local")

    @property
    def _limit_bytes(self) -> int:
        return max(0, min(self._disk.limit_bytes * 3 // 4, self._shared_bytes - self._disk.limit_bytes // 8))

    async def lend(self, name: str, room_bytes: int, url: str) -> Path | None:
        """Return the folder of the copy with this name, which may be empty, or None where there is no room for it."""
        folder = self._directory / f"copy-{name}-{room_bytes}"
        async with self._lending:
            if folder not in self._copies or not os.path.exists(folder / OWNER):
                return await self._create(folder, _Copy(room_bytes, without_query(url)))
            self._copies[folder] = self._copies.pop(folder)
            self._lent[folder] += 1
            with contextlib.suppress(OSError):
                os.utime(folder)
            return folder

    async def _create(self, folder: Path, copy: _Copy) -> Path | None:
        disk = self._disk
        limit_bytes = min(self._limit_bytes, self._shared_bytes - self._kept_bytes(copy.url))
        if copy.room_bytes > limit_bytes or not disk.is_writable:
            return None
        for older in [one for one, other in self._copies.items() if other.url == copy.url]:
            self._delete_if_unused(older)
        self._trim(limit_bytes - copy.room_bytes)
        if self.room_bytes + copy.room_bytes > limit_bytes:
            return None
        self._copies[folder] = copy
        self._lent[folder] += 1
        self._unfinished.add(folder)
        try:
            for _ in range(_TRIES_FOR_ROOM):
                self._recount()
                is_over = disk.pool.used_bytes > disk.pool.capacity_bytes
                await disk.flushed()
                if not is_over:
                    break
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                raise OSError("segments that are in use cannot give way")
            await disk.in_order(lambda: _make(folder, copy.url))
        except BaseException as error:
            self.take_back(folder)
            if isinstance(error, OSError):
                return None
            raise
        return folder

    def _kept_bytes(self, url: str) -> int:
        """Return the room of pinned data, and of warmed data that waits for another job than the copy of this URL."""
        now = time.time()
        return sum(
            self._disk.pool.bytes_of(tenant)
            for tenant in self._tenants.kept
            if tenant.pinned_until > now
            or (tenant.waits_until > now and not (url.startswith(tenant.name) or tenant.name.startswith(url)))
        )

    def take_back(self, folder: Path) -> None:
        self._lent -= Counter([folder])
        self.sweep()

    def sweep(self) -> None:
        """Delete the unused copies that are half written, or whose room is wanted. Call this about once a second."""
        for folder in self._unfinished - self._lent.keys():
            if os.path.exists(folder / WHOLE) or self._delete_if_unused(folder):
                self._unfinished.discard(folder)
        pool = self._disk.pool
        if self._copies and pool.used_bytes + 2 * pool.segment_bytes > pool.capacity_bytes:
            for folder in [folder for folder in self._copies if _used_at(folder) < time.time() - WAIT_SECONDS]:
                self._delete_if_unused(folder)
        self._trim(min(self._limit_bytes, self._shared_bytes - self._wanted_bytes()) if self._copies else 0)

    def _wanted_bytes(self) -> int:
        """Return the room that datasets in use have filled, and some of what running jobs will add."""
        pool, tenants, now = self._disk.pool, self._tenants, time.time()
        wanted_bytes = growth_bytes = 0
        for tenant in tenants.all:
            if tenant.name != UNPLANNED and (tenant.is_running or tenant.warmings or tenant.pinned_until > now):
                wanted_bytes += (has_bytes := pool.bytes_of(tenant))
                growth_bytes += max(0, tenant.working_bytes - has_bytes) if tenant.is_running else 0
        return wanted_bytes + min(growth_bytes, self._shared_bytes // 8)

    def in_use_bytes(self) -> int:
        """Return the room of the copies that cannot give way."""
        in_use_bytes = 0
        for folder, copy in self._copies.items():
            with _unless_locked(folder / OWNER) as is_unused:
                in_use_bytes += 0 if is_unused and not self._is_being_filled(folder) else copy.room_bytes
        return in_use_bytes

    @contextlib.contextmanager
    def as_if_deleted(self) -> Iterator[None]:
        """Count the room of unused copies as the segments' within a block, which must not wait or write."""
        self._disk.pool.capacity_bytes += self.room_bytes - self.in_use_bytes()
        try:
            yield
        finally:
            self._recount()

    def give_way(self, more_bytes: int) -> None:
        """Delete unused copies until the datasets in use have room for so many more bytes."""
        self._trim(self._shared_bytes - self._wanted_bytes() - more_bytes - self._disk.limit_bytes // 16)

    async def erase(self, matches: Callable[[list[str]], bool]) -> tuple[int, list[str]]:
        """Delete the copies whose objects' URLs match. Return the bytes freed, and the URLs of those still in use."""
        freed_bytes, left = 0, []
        for folder, copy in list(self._copies.items()):
            urls = await asyncio.to_thread(_urls_in, folder, copy.url)
            if folder in self._copies and (not copy.url or matches(urls)):
                if self._delete_if_unused(folder):
                    freed_bytes += copy.room_bytes
                else:
                    left.append(copy.url)
        await self._disk.in_order(lambda: None)
        for folder in list(self._directory.glob(f"copy-{'?' * 16}-*")):  # a deletion that failed now raises its error
            if folder not in self._copies and _NAME.fullmatch(folder.name):
                await self._disk.in_order(functools.partial(_delete, folder))
        self._recount()
        return freed_bytes, left

    def _trim(self, limit_bytes: int) -> None:
        room_bytes = self.room_bytes
        for folder, copy in list(self._copies.items()):
            if room_bytes <= limit_bytes and len(self._copies) <= _MAX_KEPT:
                break
            if self._delete_if_unused(folder):
                room_bytes -= copy.room_bytes
        self._recount()

    def _is_being_filled(self, folder: Path) -> bool:
        return folder in self._lent and not os.path.exists(folder / WHOLE)

    def _delete_if_unused(self, folder: Path) -> bool:
        """A copy is in use while a client has locked it, also a client of an earlier daemon, or is about to fill it."""
        if self._is_being_filled(folder):
            return False
        # The deletion takes time, and the name must be free at once for whoever wants the same copy again.
        moved = self._directory / f"copy-{secrets.token_hex(8)}-{self._copies[folder].room_bytes}"
        with _unless_locked(folder / OWNER) as is_unused:
            if not is_unused:
                return False
            with contextlib.suppress(OSError):
                (folder / WHOLE).unlink()
            try:
                folder.rename(moved)
            except OSError:
                moved = folder
        del self._copies[folder]
        self._queue(functools.partial(_try_to_delete, moved))
        return True

    def _recount(self) -> None:
        self._disk.set_overhead("local", self.room_bytes)


@contextlib.contextmanager
def _unless_locked(path: Path) -> Iterator[bool]:
    """Hold a file's lock for the block, and give False where a client has it."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            fcntl.flock(stack.enter_context(open(path)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _make(folder: Path, url: str) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / OWNER).touch(0o600)
    (folder / OWNER).write_bytes(url.encode(errors="surrogateescape"))


def _used_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0.0


def _url_of(folder: Path) -> str:
    try:
        return (folder / OWNER).read_bytes().decode(errors="surrogateescape")
    except OSError:
        return ""


def _urls_in(folder: Path, url: str) -> list[str]:
    """Return a copy's own URL, and for a folder those of the files that it has so far."""
    tops = (folder / FILES).glob("*") if url.endswith("/") else ()
    files = (Path(at, name).relative_to(top) for top in tops for at, _, names in os.walk(top) for name in names)
    return [url, *(f"{url}{file}" for file in files)]


def _delete(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        for at, _, _ in os.walk(folder):
            os.chmod(at, 0o700)
        shutil.rmtree(folder)


def _try_to_delete(folder: Path) -> None:
    with contextlib.suppress(OSError):  # the next start removes what this leaves
        _delete(folder)
