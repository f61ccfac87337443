"""Local and network filesystems. A key is an absolute path without its first slash."""

import asyncio
import contextlib
import errno
import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from tiercache._base.directories import write_atomically
from tiercache._base.objects import CHANGE_TIME_MARK, ObjectInfo, dated, without_change_time
from tiercache._base.units import MIB
from tiercache._cost.meter import Meter
from tiercache._origins.base import Access, Origin, Page, TransientError, changed, scatter
from tiercache._origins.body import Body, pieces
from tiercache._origins.threads import Threads
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError

T = TypeVar("T")

_THREADS = 32
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = MIB
_PAGE_OBJECTS = 1000
_PAUSED_WALKS = 16
_KERNEL_TICK_SECONDS = 0.015
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
_PASSING = {errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOTCONN, errno.EHOSTDOWN}


def _version(found: os.stat_result) -> str:
    """Return the size and the modification time, and the inode's change time where that differs.

    The change time reveals a rewrite that put the old modification time back, as `cp -p` and `rsync -t` do.
    """
    version = f"{found.st_size:x}-{found.st_mtime_ns:x}"
    return version if found.st_ctime_ns == found.st_mtime_ns else f"{version}{CHANGE_TIME_MARK}{found.st_ctime_ns:x}"


def _info(url: str, found: os.stat_result) -> ObjectInfo:
    return dated(url, found.st_size, _version(found), "STANDARD", found.st_mtime)


def _check_version(fd: int, info: ObjectInfo) -> None:
    """Raise if the file was rewritten. The change time is left out, since a `chmod` or a new link must fail no job."""
    if without_change_time(_version(os.fstat(fd))) != without_change_time(info.version):
        raise changed(info.url)


def _wait_for_next_tick(found: os.stat_result) -> None:
    """Wait until a further write would get a new time, or the bytes read now could go stale under their version."""
    keeps_whole_seconds = found.st_ctime_ns % 10**9 == 0
    tick_seconds = _KERNEL_TICK_SECONDS + keeps_whole_seconds
    if 0 <= (age_seconds := time.time() - found.st_ctime) < tick_seconds:
        time.sleep(tick_seconds - age_seconds)


def _failure(error: OSError, url: str) -> StoreError:
    if error.errno in _ABSENT:
        return NotFoundError(f"{url} does not exist as a file ({error.strerror}): check the path")
    if isinstance(error, PermissionError):
        return AccessError(f"access to {error.filename or url} was denied: check its owner and mode")
    if error.errno in _PASSING:
        return TransientError(f"the filesystem failed ({error.strerror})")
    return StoreError(f"the filesystem of {url} failed ({error.strerror}): check the disk or the mount")


def _stat(path: str) -> os.stat_result:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EISDIR, "it is a folder or a special file")
    return found


def _read(path: str, info: ObjectInfo, offset: int, length: int) -> bytes:
    # Opening makes NFS check its cached attributes. A pipe now in the file's place must not block it.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        _wait_for_next_tick(os.fstat(fd))
        _check_version(fd, info)
        data = b""
        while len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data))):
            data += more
        if len(data) < length:
            raise changed(info.url)
        _check_version(fd, info)
        return data
    finally:
        os.close(fd)


def _write(path: str, body: Body) -> None:
    try:
        write_atomically(Path(path), pieces(body))
    except OSError as error:
        raise StoreError(f"cannot write {path} ({error.strerror}): choose another place") from None


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    """Ignore the errors of files that were deleted meanwhile, and of broken links."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _walk(root: str, folder: str, start: str, after: str, parents: frozenset[tuple[int, int]]) -> Iterator[ObjectInfo]:
    """Yield each file past the path `after`, in order, under the names that begin with `start`.

    An empty folder is given as an object store's folder marker would be.
    """
    paths = []
    with _unless_absent():
        found = os.stat(folder)
        if (found.st_dev, found.st_ino) in parents:
            return
        parents |= {(found.st_dev, found.st_ino)}
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(start) and entry.name != "lost+found":
                    with _unless_absent():
                        paths.append(f"{entry.path}/" if entry.is_dir() else entry.path)
        if not paths and not start and folder > after:
            yield ObjectInfo(root + folder, 0, "")
    for path in sorted(paths):
        if path.endswith("/"):
            if path > after or after.startswith(path):
                yield from _walk(root, path, "", after, parents)
        elif path > after:
            with _unless_absent():
                found = _stat(path)
                if not path.isascii() and re.search(r"[\ud800-\udfff]", path):
                    raise StoreError(f"the name of {os.fsencode(path)!r} is not UTF-8, as keys must be: rename it")
                yield _info(root + path, found)


class LocalOrigin(Origin):
    endpoint = "file://"
    price_profile = "free"

    @classmethod
    async def open(cls, root: str, access: Access) -> "LocalOrigin":
        if root not in ("file://", "file://localhost"):
            raise ConfigError(f"{root} names a host: write an absolute path with three slashes, like file:///data/")
        return cls(root)

    def __init__(self, root: str) -> None:
        self.root = root
        self._threads = Threads(_THREADS, _TIMEOUT_SECONDS)
        self._chunks = asyncio.Semaphore(_THREADS)  # bounds the memory outside the arena
        # Starting again from a page's token would read a large folder once for each page.
        self._paused: dict[tuple[str, str], Iterator[ObjectInfo]] = {}

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        with self._counted("head", meter):
            found = await self._run(functools.partial(_stat, f"/{key}"), url)
        return _info(url, found)

    async def stat_many(self, urls: Sequence[str], meter: Meter) -> list[ObjectInfo]:
        """Describe files in one call on a thread, which costs far more than a `stat`. Any that fail are left out."""

        def stat_all() -> list[ObjectInfo]:
            infos = []
            for url in urls:
                with contextlib.suppress(OSError, ValueError):
                    found = _stat(url[len(self.root) :])
                    infos.append(_info(url, found))
            return infos

        with self._counted("head", meter):
            return await self._run(stat_all, urls[0])

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        folder, _, start = f"/{prefix}".rpartition("/")
        walk = self._paused.pop((prefix, token or ""), None)
        walk = walk or _walk(self.root, f"{folder}/", start, token or "", frozenset())
        with self._counted("list", meter):
            files = await self._run(lambda: list(itertools.islice(walk, _PAGE_OBJECTS)), f"{self.root}/{prefix}")
        token = files[-1].url[len(self.root) :] if len(files) == _PAGE_OBJECTS else None
        if token:
            self._paused[prefix, token] = walk
            if len(self._paused) > _PAUSED_WALKS:
                del self._paused[next(iter(self._paused))]
        return Page(files, token)

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        path, length, done, status = info.url[len(self.root) :], sum(map(len, into)), 0, 500
        try:
            while done < length:
                call = functools.partial(_read, path, info, offset + done, min(_CHUNK_BYTES, length - done))
                async with self._chunks:
                    done += scatter(await self._run(call, info.url), into, done)
                status = 206
        finally:
            meter.request(self.price_profile, "STANDARD", "get", status, done)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        with self._counted("put", meter):
            await self._run(functools.partial(_write, f"/{key}", body), f"{self.root}/{key}", len(body))

    async def _run(self, call: Callable[[], T], url: str, size_bytes: int = 0) -> T:
        if "\0" in url:
            raise ConfigError(f"{url!r} has a NUL character, which no path can: remove it")
        try:
            return await self._threads.run(call, url, size_bytes)
        except StoreError:
            raise
        except OSError as error:
            raise _failure(error, url) from None
