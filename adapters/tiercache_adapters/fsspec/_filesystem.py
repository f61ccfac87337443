"""The filesystem: names, folders made from listings, and batched reads."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, NoReturn

from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import stringify_path

from tiercache import AccessError, ConfigError, NotFoundError, ObjectInfo, StoreError
from tiercache._base.objects import ObjectTable
from tiercache._base.urls import is_url, split_url
from tiercache_adapters.fsspec._file import File
from tiercache_adapters.fsspec._options import cache_for

_OWN_PREFIX = re.compile(r"tiercache(?:::|://)")
_WILDCARD = re.compile(r"[*?\[]")
_UNLIKELY_KEY = ".tiercache-probe"
_THREADS = 16

Details = dict[str, Any]
_Range = tuple[str, int | None, int | None]


def _folder(name: str) -> Details:
    return {"name": name, "size": 0, "type": "directory"}


class TiercacheFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """A read-only fsspec filesystem over the node's cache. It is safe across threads and forks, and can be pickled.

    `settings` are those of `tiercache.connect`. fsspec passes `target_protocol`, `target_options` and `fo` for a
    chained URL, and names are then like `bucket/key`, and otherwise like `s3/bucket/key`. Methods also take whole URLs.
    """

    protocol = "tiercache"
    cachable = False  # fsspec would keep one for each chained URL, and with the environment of its first use

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        fo: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if "target_protocol" in (target_options or {}):
            raise ConfigError(f"tiercache cannot read through {target_protocol}::, so put it last: zip::tiercache::s3")
        self._scheme, self._last_link = target_protocol, fo
        self._cache = cache_for({**(target_options or {}), **settings})
        self._strip_protocol = self._name  # type: ignore[method-assign,assignment]

    @classmethod
    def _strip_protocol(cls, path: Any, scheme: str | None = None) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(item, scheme) for item in path]
        name = stringify_path(path)
        if own := _OWN_PREFIX.match(name):
            name = name[own.end() :]
        if is_url(name):
            given, _, rest = name.partition("://")
            if scheme not in (None, given):
                raise ConfigError(f'{name} is not a {scheme}:// URL: fsspec.filesystem("tiercache") reads every kind')
            name = rest if scheme else f"{given}/{rest}"
        return name.rstrip("/")

    def _name(self, path: Any) -> Any:
        return type(self)._strip_protocol(path, self._scheme)

    def _parent(self, path: Any) -> str:
        return str(self._name(path).rpartition("/")[0])

    def unstrip_protocol(self, name: str) -> str:
        return f"tiercache://{self._url(name).replace('://', '/', 1)}"

    def _url(self, path: Any) -> str:
        return self._url_of(self._name(path))

    def _url_of(self, name: str) -> str:
        scheme, _, rest = (self._scheme, "", name) if self._scheme else name.partition("/")
        if not rest or not is_url(url := f"{scheme}://{rest}"):
            raise ConfigError(f"{name!r} names no bucket: write it like s3://bucket/key or tiercache://s3/bucket/key")
        return url

    def _details(self, info: ObjectInfo) -> Details:
        name = info.url.partition("://")[2] if self._scheme else info.url.replace("://", "/", 1)
        return {"name": name, "size": info.size, "type": "file", "ETag": info.version}

    def _listing(self, prefix: str) -> ObjectTable:
        return self._cache.client.listing(prefix)

    def _object(self, path: Any) -> ObjectInfo:
        url = self._url(path)
        if not split_url(url)[1]:
            raise NotFoundError(f"{url} is a bucket, not an object: add a key")
        return self._cache.client.stat([url])[0]

    def info(self, path: Any, **_: Any) -> Details:
        url = self._url(path)
        if not split_url(url)[1]:
            self._listing(f"{url}/{_UNLIKELY_KEY}")  # one request, which fails where there is no such bucket
            return _folder(self._name(path))
        try:
            return self._details(self._object(path))
        except NotFoundError:
            with contextlib.suppress(AccessError, ConfigError):  # some stores cannot be listed
                if len(self._listing(f"{url}/")):
                    return _folder(self._name(path))
            raise

    def modified(self, path: Any) -> datetime:
        """Return when an object was written. Where its store does not say, this is when that was last asked."""
        return datetime.fromtimestamp(self._cache.client.stat_with_times([self._url(path)])[0][1], UTC)

    def exists(self, path: Any, **_: Any) -> bool:
        """Say whether a path exists. Unlike fsspec's own method, this raises when the store fails."""
        with contextlib.suppress(NotFoundError):
            return bool(self.info(path))
        return False

    def isfile(self, path: Any) -> bool:
        with contextlib.suppress(NotFoundError):
            return bool(self._object(path))
        return False

    def ls(self, path: Any, detail: bool = True, _listed: ObjectTable | None = None, **_: Any) -> list[Any]:
        """List a folder's entries, which costs a listing of every object below it, at any depth."""
        name, prefix = self._name(path), f"{self._url(path)}/"
        table = self._listing(prefix) if _listed is None else _listed
        rows, entries = table.under(prefix), []
        row = rows.start
        while row < rows.stop:
            child, slash, _rest = table.urls[row][len(prefix) :].partition("/")
            entries.append(_folder(f"{name}/{child}") if slash else self._details(table[row]))
            row = max(row + 1, table.under(f"{prefix}{child}/").stop) if slash else row + 1
        if not entries and split_url(prefix)[1]:
            entries = [self._details(self._object(path))]
        return entries if detail else [entry["name"] for entry in entries]

    def walk(self, path: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        """One listing serves every level."""
        if "_listed" not in options:
            with contextlib.suppress(NotFoundError):
                options["_listed"] = self._listing(f"{self._url(path)}/")
        yield from super().walk(path, *arguments, **options)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        _listed: ObjectTable | None = None,
        **_: Any,
    ) -> list[str] | dict[str, Details]:
        if maxdepth is not None and maxdepth < 1:
            raise ConfigError(f"maxdepth cannot be {maxdepth}: it must be at least 1")
        name, prefix = self._name(path), f"{self._url(path)}/"
        found: dict[str, Details] = {}
        with contextlib.suppress(NotFoundError):
            table = self._listing(prefix) if _listed is None else _listed
            for info in table.rows():
                parts = info.url[len(prefix) :].split("/")
                if maxdepth is None or len(parts) <= maxdepth:
                    details = self._details(info)
                    found[details["name"]] = details
                for depth in range(min(len(parts), (maxdepth or len(parts)) + 1) if withdirs else 0):
                    if (folder := "/".join([name, *parts[:depth]])) not in found:
                        found[folder] = _folder(folder)
            if not len(table) and _listed is None:
                found[name] = self._details(self._object(path))
        return dict(sorted(found.items())) if detail else sorted(found)

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        """It lists only from the text before the first wildcard. An object of exactly this name is the one match."""
        matches = self._matches(stringify_path(path), maxdepth, **options)
        if options.get("detail") and path == self._last_link:
            # Hugging Face `datasets` makes each key a chain's first link, and takes a bare `tiercache` for a file.
            return {f"tiercache://{name}": details for name, details in matches.items()}
        return matches

    def _matches(self, path: str, maxdepth: int | None, **options: Any) -> Any:
        url = self._url(path)
        if wildcard := _WILDCARD.search(url):
            if wildcard.start() < len(split_url(url)[0]):
                raise ConfigError(f"{url} has a wildcard in its bucket: name one bucket")
            try:
                # In an HTTP URL, `?` starts the query.
                is_query = wildcard[0] == "?" and url.startswith(("http://", "https://"))
                table = ObjectTable.of([self._object(path)]) if is_query else self._listing(url[: wildcard.start()])
            except NotFoundError:
                table = ObjectTable.of([])
            if info := table.find(url):
                details = self._details(info)
                return {details["name"]: details} if options.get("detail") else [details["name"]]
            options["_listed"] = table
        return super().glob(path, maxdepth, **options)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> File:
        if mode != "rb":
            self._refuse(path)
        return File(self, path, self._cache, self._object(path))

    def _read(self, ranges: Sequence[_Range]) -> list[bytes]:
        """Each range is like a slice, and counts from the end where it is negative."""
        from_end = list({url for url, start, end in ranges if (start or 0) < 0 or (end or 0) < 0})
        sizes = {info.url: info.size for info in self._cache.client.stat(from_end)} if from_end else {}
        reads = []
        for url, start, end in ranges:
            if url in sizes:
                start, end, _ = slice(start, end).indices(sizes[url])
            reads.append((url, start or 0, None if end is None else max(0, end - (start or 0))))
        return self._cache.read_many(reads)

    def _read_or_errors(self, ranges: Sequence[_Range]) -> Sequence[bytes | StoreError]:
        """One object's failure fails a whole batch, so then each object is asked for by itself."""
        try:
            return self._read(ranges)
        except StoreError as error:
            places = defaultdict(list)
            for place, (url, _, _) in enumerate(ranges):
                places[url].append(place)
            if len(places) == 1:
                return [error] * len(ranges)
        with ThreadPoolExecutor(_THREADS) as pool:
            results = pool.map(self._read_or_errors, [[ranges[place] for place in part] for part in places.values()])
            values = {
                place: value
                for part, result in zip(places.values(), results, strict=True)
                for place, value in zip(part, result, strict=True)
            }
        return [values[place] for place in range(len(ranges))]

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        return self._read([(self._url(path), start, end)])[0]

    def cat_ranges(
        self, paths: Sequence[Any], starts: Any, ends: Any, max_gap: object = None, on_error: str = "return", **_: Any
    ) -> Sequence[bytes | StoreError]:
        """One message to the daemon, which merges neighbours by the store's prices, whatever `max_gap` is."""
        starts, ends = (edge if hasattr(edge, "__len__") else [edge] * len(paths) for edge in (starts, ends))
        if isinstance(paths, str) or not len(paths) == len(starts) == len(ends):
            raise ConfigError("cat_ranges takes a list of paths, with a start and an end for each or one for all")
        ranges = list(zip(map(self._url, paths), starts, ends, strict=True))
        return self._read_or_errors(ranges) if on_error == "return" else self._read(ranges)

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        """Several objects are read in one message to the daemon."""
        start, end = options.pop("start", None), options.pop("end", None)
        is_many = isinstance(path, list | tuple)
        names = self.expand_path(path, recursive=recursive, **options) if path or not is_many else []
        if recursive:  # folders have no bytes
            folders = {name.rpartition("/")[0] for name in names}
            names = [name for name in names if name not in folders]
        if not is_many and names == [self._name(path)]:
            return self.cat_file(names[0], start, end)
        ranges = [(self._url_of(name), start, end) for name in names]
        values = self._read(ranges) if on_error == "raise" else self._read_or_errors(ranges)
        pairs = zip(names, values, strict=True)
        return {name: value for name, value in pairs if on_error != "omit" or isinstance(value, bytes)}

    def _refuse(self, *paths: Any, **_: Any) -> NoReturn:
        what = next((path for path in paths if isinstance(path, str)), "the store")
        raise AccessError(f"cannot change {what}: the tiercache filesystem is read-only. Write to the store's own URL")

    mkdir = makedirs = rmdir = rm = rm_file = mv = copy = cp_file = put = put_file = pipe_file = touch = _refuse
