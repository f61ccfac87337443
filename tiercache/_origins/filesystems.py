"""Any filesystem that fsspec knows, such as HDFS or DVC. Each call to it counts as one request."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import xxhash

from tiercache._base.extras import MissingExtraError, is_installed
from tiercache._base.objects import ObjectInfo
from tiercache._base.units import MIB
from tiercache._cost.meter import Meter
from tiercache._origins.base import Access, Origin, Page, TransientError, changed, scatter
from tiercache._origins.body import Body, pieces
from tiercache._origins.threads import Threads
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError, TiercacheError

T = TypeVar("T")

_THREADS = 16
_CHUNK_BYTES = 4 * MIB
_TIMEOUT_SECONDS = 3600  # a listing is one call, and filesystems have timeouts of their own
# fsspec has no common name for a version. Those that follow the content come first.
_VERSION_FIELDS = (
    *("etag", "ETag", "generation", "md5", "sha", "hex", "blob_id", "CRC"),
    *("mtime", "modificationTime", "LastModified", "last_modified", "modify", "updated", "created"),
)


def _version(details: Mapping[str, Any]) -> str:
    return next((str(details[name]) for name in _VERSION_FIELDS if details.get(name) is not None), "")


def _connect(root: str, environment: Mapping[str, str]) -> tuple[Any, str]:
    """Return the filesystem, and a digest of the options that say which one it is."""
    scheme = root.partition("://")[0]
    try:
        import fsspec
    except ImportError:
        raise MissingExtraError(
            f"tiercache reads {scheme}:// URLs such as {root} through fsspec: pip install 'tiercache[fsspec]'",
            f"{scheme}://",
        ) from None
    try:
        configured: dict[str, dict[str, Any]] = {}
        fsspec.config.set_conf_env(configured, environment)
        options = fsspec.config.conf.get(scheme, {}) | configured.get(scheme, {})
        filesystem, _ = fsspec.core.url_to_fs(f"{root}/", skip_instance_cache=True, **options)
    except (ConnectionError, TimeoutError) as error:
        raise TransientError(f"cannot connect to {root} ({error}): check the host and the port") from None
    except Exception as error:
        text = (
            f"fsspec cannot open {root} ({error}): check the scheme (tiercache itself reads s3, gs, az, abfs, "
            "hf, http and file), and that its package is installed"
        )
        raise (ConfigError(text) if is_installed(f"{scheme}://") else MissingExtraError(text, f"{scheme}://")) from None
    return filesystem, xxhash.xxh3_64_hexdigest(repr(sorted(options.items())).encode())


class FsspecOrigin(Origin):
    price_profile = "free"

    @classmethod
    async def open(cls, root: str, access: Access) -> "FsspecOrigin":
        if ":" in root.rpartition("@")[0].partition("://")[2]:
            host = root.rpartition("@")[2]
            raise ConfigError(f"a password in a URL of {host} would be saved with the cache: set it in FSSPEC_*")
        threads = Threads(_THREADS, _TIMEOUT_SECONDS)
        return cls(root, threads, *await threads.run(lambda: _connect(root, access.identity.environment), root))

    def __init__(self, root: str, threads: Threads, filesystem: Any, digest: str) -> None:
        self.root, self.endpoint = root, f"{root} {digest}"
        self._threads, self._filesystem = threads, filesystem
        self._chunks = asyncio.Semaphore(_THREADS)  # bounds the memory outside the arena

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        with self._counted("head", meter):
            return await self._run(lambda: self._stat(url), url)

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        url = f"{self.root}/{prefix}"
        with self._counted("list", meter):
            return Page(await self._run(lambda: self._list(url), url), None)

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        path, length = self._path(info.url), sum(map(len, into))
        for at in range(0, length, _CHUNK_BYTES):
            start, end = offset + at, offset + min(length, at + _CHUNK_BYTES)
            async with self._chunks:
                data, status = b"", 500
                try:
                    call = functools.partial(self._filesystem.cat_file, path, start=start, end=end)
                    data, status = await self._run(call, info.url), 206
                finally:
                    meter.request(self.price_profile, "STANDARD", "get", status, len(data))
                # There are no conditional reads, but a file that is still this version was so during the read.
                if await self.stat(info.url[len(self.root) + 1 :], meter) != info:
                    raise changed(info.url)
                if len(data) != end - start:
                    raise TransientError(f"asked for {end - start} bytes, got {len(data)}")
                scatter(data, into, at)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        url = f"{self.root}/{key}"

        def write() -> None:
            self._filesystem.makedirs(self._filesystem._parent(self._path(url)), exist_ok=True)
            with self._filesystem.open(self._path(url), "wb") as file:
                for piece in pieces(body):
                    file.write(piece)

        with self._counted("put", meter):
            await self._run(write, url, len(body))

    def _path(self, url: str) -> str:
        return str(self._filesystem._strip_protocol(url))

    def _stat(self, url: str) -> ObjectInfo:
        self._filesystem.invalidate_cache()
        details = self._filesystem.info(self._path(url))
        if details["type"] == "directory":
            raise IsADirectoryError
        return ObjectInfo(url, int(details["size"]), _version(details))

    def _list(self, prefix: str) -> list[ObjectInfo]:
        folder = prefix[: prefix.rfind("/") + 1]
        path = self._path(folder)
        skip = len(f"{path.strip('/')}/".lstrip("/"))

        def url_of(details: Mapping[str, Any]) -> str:
            return folder + str(details["name"]).strip("/")[skip:]

        self._filesystem.invalidate_cache()
        try:
            entries = self._filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        files: list[Mapping[str, Any]] = []
        for entry in entries:
            if url_of(entry) != folder and url_of(entry).startswith(prefix):
                is_folder = entry["type"] == "directory"
                files += self._filesystem.find(entry["name"], detail=True).values() if is_folder else [entry]
        return sorted(ObjectInfo(url_of(file), int(file["size"]), _version(file)) for file in files)

    async def _run(self, call: Callable[[], T], url: str, size_bytes: int = 0) -> T:
        try:
            return await self._threads.run(call, url, size_bytes)
        except TiercacheError:
            raise
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise NotFoundError(f"{url} does not exist as a file: check the path") from None
        except PermissionError as error:
            raise AccessError(f"access to {url} was denied ({error}): check the login and the file's mode") from None
        except (ConnectionError, TimeoutError) as error:
            raise TransientError(f"{self.root} failed ({error!r})") from None
        except Exception as error:
            raise StoreError(f"fsspec failed on {url} ({error!r}): try the URL with fsspec.open") from None
