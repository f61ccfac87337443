"""An object or a folder as real files, for libraries that insist on a path.

A copy's name is a digest of its objects' versions, so callers who see the same versions share it, and no others do.
"""

import contextlib
import fcntl
import functools
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.rules import FROZEN_SECONDS
from tiercache._base.units import KIB, MIB, format_size
from tiercache._base.urls import is_web, without_query
from tiercache._client import heartbeat, stages
from tiercache._client.channel import DisconnectedError
from tiercache._client.client import Client
from tiercache._client.metering import attached_meter
from tiercache._protocol import messages, replies
from tiercache._protocol.copies import BEAT, FILES, OWNER, WHOLE
from tiercache.errors import AccessError, DatasetError, NotFoundError, ObjectChangedError, StoreError, TiercacheError

log = logging.getLogger("tiercache")

_THREADS = 8
_CHUNK_BYTES = 8 * MIB
_BLOCK_BYTES = 4 * KIB
_MAX_NAME_BYTES = 255
_NAMELESS_FILES = 64
_TRIES = 3
_LOCK_RETRY_SECONDS = 0.02

_Target = contextlib.AbstractContextManager[BinaryIO]


class _AbandonedError(Exception):
    """Another file of the same copy has failed."""


class _FrozenError(Exception):
    """The process that is writing a copy has stopped."""


class _Contents(NamedTuple):
    """What a copy has. The keys of `files` are paths that start with `name`. A folder's `url` ends with a slash."""

    url: str
    name: str
    files: dict[str, ObjectInfo]

    @property
    def folders(self) -> set[str]:
        return {str(parent) for path in self.files for parent in Path(path).parents[:-1]}

    @property
    def room_bytes(self) -> int:
        blocks = sum(-(-info.size // _BLOCK_BYTES) for info in self.files.values()) + len(self.folders) + 4
        return blocks * _BLOCK_BYTES + 2 * sum(16 + len(os.fsencode(Path(path).name)) for path in self.files)


def _file_name(url: str) -> str:
    """Return the key's last part, or the end of one that is too long, since some libraries go by the extension."""
    name = os.fsencode(without_query(url).removesuffix("/").rpartition("/")[2].replace("\0", "_"))
    return os.fsdecode(name[-_MAX_NAME_BYTES:]) if name.strip(b".") else "object"


def _of_folder(client: Client, folder: str) -> _Contents:
    with client.opening():
        objects = client.listing(folder)
    name, files = _file_name(folder), {}
    for info in objects.rows():
        key, has_children = info.url[len(folder) :], bool(objects.under(info.url + "/"))
        if has_children and not info.size:  # a folder marker without its slash
            continue
        is_odd = any(part in ("", ".", "..") or len(os.fsencode(part)) > _MAX_NAME_BYTES for part in key.split("/"))
        if has_children or is_odd or "\0" in key:
            why = "is also a folder" if has_children else "has a part that is empty, `.`, `..`, or no file's name"
            raise DatasetError(f"cannot copy {folder}, since its key {key!r} {why}: rename that object")
        files[f"{name}/{key}"] = info
    if not files:
        raise NotFoundError(f"there are no objects at {folder}: check the prefix, whose case matters")
    return _Contents(folder, name, files)


def _find(client: Client, url: str) -> _Contents:
    """Return the present contents of a URL. One without a slash at its end is a folder if it names no data."""
    if url.endswith("/") and not is_web(url):
        return _of_folder(client, url)
    refusal, info = None, None
    try:
        (info,) = client.stat([url])
    except (NotFoundError, AccessError) as error:
        refusal = error
    if not (info and info.size) and not is_web(url):
        with contextlib.suppress(NotFoundError, AccessError):
            return _of_folder(client, url + "/")
    if info is None:
        raise refusal or AssertionError
    return _Contents(url, _file_name(url), {_file_name(url): info})


def _download(client: Client, wanted: Sequence[tuple[ObjectInfo, Callable[[], _Target]]]) -> None:
    """Write objects to their targets, several at a time. The first failure stops the others."""
    has_ended = threading.Event()

    def write(info: ObjectInfo, open_target: Callable[[], _Target]) -> None:
        if has_ended.is_set():
            return
        try:
            with client.open_file(info) as source, open_target() as target:
                chunk = memoryview(bytearray(min(info.size, _CHUNK_BYTES)))
                while count := source.readinto(chunk):
                    if has_ended.is_set():
                        raise _AbandonedError
                    target.write(chunk[:count])
                target.flush()
        except _AbandonedError:
            pass
        except BaseException:
            has_ended.set()
            raise

    if len(wanted) == 1:
        return write(*wanted[0])
    meter, job = attached_meter(), stages.current.job

    def adopt_thread() -> None:
        stages.current.job = job
        if meter:
            meter.attach()

    with ThreadPoolExecutor(_THREADS, "tiercache-copy", adopt_thread) as pool:
        try:
            for future in [pool.submit(write, *one) for one in wanted]:
                future.result()
        finally:
            has_ended.set()


@contextlib.contextmanager
def _locked(path: Path, operation: int) -> Iterator[int]:
    """Hold a `flock`. It ends with the block even if forked workers live on, and no worker ends it."""
    fd, pid = os.open(path, os.O_RDONLY), os.getpid()
    try:
        fcntl.flock(fd, operation)
        yield fd
    finally:
        if os.getpid() == pid:
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


@contextlib.contextmanager
def _turn_to_fill(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock for as long as its holder shows signs of life, and then show them to others."""

    def beat() -> None:
        with contextlib.suppress(OSError):
            (folder / BEAT).touch(0o600)

    with contextlib.ExitStack() as stack:
        last_beat, heard_at = 0, time.monotonic()
        while True:
            with contextlib.suppress(BlockingIOError):
                stack.enter_context(_locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            with contextlib.suppress(FileNotFoundError):
                if (latest := (folder / BEAT).stat().st_mtime_ns) != last_beat:
                    last_beat, heard_at = latest, time.monotonic()
            if time.monotonic() - heard_at > FROZEN_SECONDS:
                raise _FrozenError
            time.sleep(_LOCK_RETRY_SECONDS)
        beat()
        with heartbeat.beating(beat):
            yield


def _fill(client: Client, contents: _Contents, folder: Path) -> None:
    """Write the files that a shared copy lacks, or that somebody has changed, and remove any that were added.

    A finished file is given a time from before the copy began, which any later write replaces.
    """
    top, stamp = folder / FILES, int((folder / OWNER).stat().st_mtime) - 2

    def is_intact(path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found = (top / path).lstat()
            return (found.st_size, found.st_mtime) == (contents.files[path].size, stamp)
        return False

    @contextlib.contextmanager
    def target(path: str) -> Iterator[BinaryIO]:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial", delete=False) as file:
            yield file.file  # type: ignore[misc]
            os.fchmod(file.fileno(), 0o400)
            os.utime(file.fileno(), (stamp, stamp))
            os.fsync(file.fileno())
        os.rename(file.name, top / path)

    intact, folders = set(filter(is_intact, contents.files)), contents.folders
    present = [Path(at, name) for at, inner, names in os.walk(top / contents.name) for name in (*inner, *names)]
    strays = [path for path in present if (key := str(path.relative_to(top))) not in intact and key not in folders]
    if strays or len(intact) < len(contents.files):
        for path in [*folder.glob("*.partial"), *([top / contents.name] if not folders else [])]:
            path.unlink(missing_ok=True)
        for path in [top, *(top / one for one in sorted(folders))]:
            path.mkdir(0o700, exist_ok=True)
            path.chmod(0o700)
        for path in reversed(strays):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        missing = [path for path in contents.files if path not in intact]
        _download(client, [(contents.files[path], functools.partial(target, path)) for path in missing])
    for one in folders:
        (top / one).chmod(0o500)
    (folder / WHOLE).touch(0o600)


def _shared(client: Client, contents: _Contents, stack: contextlib.ExitStack) -> str | None:
    """Return the path of the node's copy, which stays until `stack` closes, or None where the disk tier has no room."""
    objects = ObjectTable.of(list(contents.files.values()))
    named = f"{client.endpoints(objects)} {contents.url}".encode(errors="surrogateescape")
    frozen_copies = 0  # those who wait for a frozen writer all go on to the same next copy
    for _ in range(_TRIES):
        name = xxhash.xxh3_128_hexdigest(named + objects.digests.tobytes(), frozen_copies)
        request = messages.Reserve(name, contents.room_bytes, contents.url)
        try:
            with contextlib.ExitStack() as held, contextlib.closing(client.connector.open()) as channel:
                if not (lent := channel.call(request, replies.Done).text):
                    return None
                folder = Path(lent)
                owner = held.enter_context(_locked(folder / OWNER, fcntl.LOCK_SH))
                if os.path.samestat(os.fstat(owner), (folder / OWNER).stat()):
                    with _turn_to_fill(folder):
                        _fill(client, contents, folder)
                    stack.push(held.pop_all())
                    return str(folder / FILES / contents.name)
        except _FrozenError:
            frozen_copies += 1
        except (DisconnectedError, OSError) as error:
            if isinstance(error, DisconnectedError):
                continue
            if isinstance(error, TiercacheError):
                raise
            if not isinstance(error, FileNotFoundError):  # which means that the copy went before it was locked
                return None
    return None


def _for_writing(path: Path) -> BinaryIO:
    return open(path, "wb")


def _private(client: Client, contents: _Contents, stack: contextlib.ExitStack) -> str:
    """Copy to the temporary directory. The largest files have no name there, so a killed process leaves little."""
    size = format_size(sum(info.size for info in contents.files.values()))
    if contents.folders:
        log.warning(
            "the cache has no room to share a copy of %s (%s), so this caller makes its own in %s: "
            "a daemon of your own with a larger TIERCACHE_DISK_LIMIT would keep one",
            *(contents.url, size, tempfile.gettempdir()),
        )
    try:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for rank, path in enumerate(sorted(contents.files, key=lambda path: -contents.files[path].size)):
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            if rank < _NAMELESS_FILES:
                file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                (top / path).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        _download(
            client, [(info, functools.partial(_for_writing, top / path)) for path, info in contents.files.items()]
        )
        for path in contents.files:
            (top / path).chmod(0o400)
    except TiercacheError:
        raise
    except OSError as error:
        raise StoreError(
            f"no room for a copy of {without_query(contents.url)} ({size}) in the cache or in "
            f"{tempfile.gettempdir()} ({error.strerror}): raise TIERCACHE_DISK_LIMIT, or use cache.open"
        ) from None
    return str(top / contents.name)


def local_copy(client: Client, url: str) -> contextlib.AbstractContextManager[str]:
    """Look a file or a folder up now, and return a context manager that gives the path of its copy."""
    return _copy(client, url, _find(client, url))


@contextlib.contextmanager
def _copy(client: Client, url: str, contents: _Contents) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        for tries_left in reversed(range(_TRIES)):
            try:
                path = _shared(client, contents, stack) or _private(client, contents, stack)
                break
            except (ObjectChangedError, NotFoundError):  # somebody is writing there, and no copy may mix two states
                if not tries_left:
                    raise
                stack.close()
                contents = _find(client, url)
        yield path
