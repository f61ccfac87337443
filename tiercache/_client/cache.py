"""The node's cache, as a program sees it."""

import builtins
import contextlib
import io
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ranges
from tiercache._base.settings import load_settings
from tiercache._base.urls import as_url, is_url, shared_start
from tiercache._client import freshness, metadata
from tiercache._client.channel import Wanted
from tiercache._client.connector import Connector
from tiercache._client.files import BUFFER_BYTES, ObjectFile
from tiercache._client.local import local_copy
from tiercache._client.sinks import Slices
from tiercache._protocol import messages
from tiercache.errors import ConfigError, ObjectChangedError

_RANGES_A_MESSAGE = 16384
_FAR = 1 << 62
_TRIES_A_CHANGE = 3
# What `Path` makes of a URL.
_SQUASHED_URL = re.compile(r"[a-z][a-z0-9]+:/")

Location = str | os.PathLike[str]
Read = tuple[Location, int, int | None]


def _checked_url(url: object) -> str:
    """A URL as it is, or a path as a URL. A relative string that names no file is more likely a mistyped URL."""
    if isinstance(url, str):
        if is_url(url):
            return url
        if url.startswith(("/", "~/", "./", "../")) or os.path.exists(url):
            return as_url(url)
    elif isinstance(url, os.PathLike) and not _SQUASHED_URL.match(path := os.fsdecode(url)):
        return as_url(os.path.join(path, "") if os.path.isdir(path) else path)
    elif isinstance(url, ObjectInfo):
        raise ConfigError(f"{url!r} is not an object URL: pass its `url`")
    raise ConfigError(f"{url!r} is not an object URL or a path that exists: write it like s3://bucket/key")


def _count(value: Any, what: str, url: Location) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(value) >= 0:
            return min(operator.index(value), _FAR)
    raise ConfigError(f"the {what} in {url} cannot be {value!r}: it must be a whole number, and not negative")


def wanted_of(reads: Iterable[Read]) -> Wanted:
    """Check a user's `(url, offset, length)` triples."""
    rows: dict[str, int] = {}
    table = []
    for read in reads:
        if isinstance(read, str) or not hasattr(read, "__len__") or len(read) != 3:
            raise ConfigError(f"{read!r} is not a read: write (url, offset, length), with None for all the rest")
        url, offset, length = read
        row = rows.setdefault(_checked_url(url), len(rows))
        table.append((row, _count(offset, "offset", url), -1 if length is None else _count(length, "length", url)))
    return Wanted(list(rows), Ranges.of(*np.array(table, np.int64).reshape(-1, 3).T))


class Cache:
    """Reads objects through the node's RAM and disk. Get one from `tiercache.connect`.

    It is safe across threads and forks, and its pickle holds no secrets. Keys are literal, and a path stands for its
    `file://` URL. Each call sees an object as it was at most `TIERCACHE_METADATA_TTL` ago, which by default is 60 s.
    """

    def __init__(self, overrides: Mapping[str, object], in_process: bool = False) -> None:
        self._overrides, self._in_process = dict(overrides), in_process
        self._connector = Connector(load_settings(overrides), in_process)

    def __reduce__(self) -> tuple[Any, ...]:
        overrides = self._overrides
        for name in overrides.keys() & {"dir", "socket"}:  # the other process may have another working directory
            overrides = overrides | {name: overrides[name] and getattr(self._connector.settings, name)}
        connector = self._connector
        is_of_dataset = connector.opening or connector.job != connector.default_job
        return Cache, (overrides, self._in_process), (connector.job, connector.opening) if is_of_dataset else None

    def __setstate__(self, state: tuple[str, str]) -> None:
        self._connector.job, self._connector.opening = state

    def _for_dataset(self, job: str | None) -> "Cache":
        """Return a cache for one dataset, which charges `job`, or else the job of that dataset's first loader."""
        cache = object.__new__(Cache)
        cache._overrides, cache._in_process = self._overrides | ({"job": job} if job else {}), self._in_process
        cache._connector = self._connector.for_dataset(job)
        return cache

    def __repr__(self) -> str:
        return f"<tiercache.Cache at {self._connector.settings.dir}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections to the daemon. A later call makes new ones."""
        self._connector.close()

    def read(self, url: Location, offset: int = 0, length: int | None = None) -> bytes:
        """Return `length` bytes of `url` from `offset`, or fewer at its end. With no `length`, return all the rest."""
        return self.read_many([(url, offset, length)])[0]

    def read_many(self, reads: Iterable[Read]) -> builtins.list[bytes]:
        """Return the bytes of each `(url, offset, length)` in `reads`, in order. Neighbouring ranges share requests."""
        if isinstance(reads, str) or not isinstance(reads, Iterable):
            raise ConfigError(f"{reads!r} is not a list of reads: write [(url, offset, length), ...]")
        reads = builtins.list(reads)
        parts = [wanted_of(reads[at : at + _RANGES_A_MESSAGE]) for at in range(0, len(reads), _RANGES_A_MESSAGE)]
        changes: dict[str, int] = {}
        while True:
            try:
                return self._read_parts(parts)
            except ObjectChangedError as error:  # the daemon has now forgotten that object's old version
                changes[str(error)] = changes.get(str(error), 0) + 1
                if changes[str(error)] == _TRIES_A_CHANGE:
                    raise

    def _read_parts(self, parts: builtins.list[Wanted]) -> builtins.list[bytes]:
        values = []
        for wanted in parts:
            sink = Slices()
            self._connector.run(operator.methodcaller("read", wanted, sink))
            values += sink.result()
        return values

    def open(self, url: Location, mode: str = "rb") -> io.BufferedReader:
        """Open the present version of `url` as a seekable binary file that reads ahead. `mode` must be "rb"."""
        if mode != "rb":
            raise ConfigError(
                f'cannot open {url} with mode {mode!r}: only "rb" works; for text, wrap it in io.TextIOWrapper'
            )
        return io.BufferedReader(ObjectFile(self._connector, self._stat([url])[0]), BUFFER_BYTES)

    def list(self, prefix: Location) -> builtins.list[ObjectInfo]:
        """Return the objects whose URLs start with `prefix`, sorted by URL."""
        return metadata.listing(self._connector, _checked_url(prefix)).rows()

    def local(self, url: Location) -> contextlib.AbstractContextManager[str]:
        """Return a context manager that gives the path of a copy of `url`, and deletes that copy at its end."""
        return local_copy(self._connector, self._stat([url])[0])

    def _stat(self, urls: Iterable[Location]) -> builtins.list[ObjectInfo]:
        checked = [_checked_url(url) for url in urls]
        prefix = shared_start(min(checked, default=""), max(checked, default=""))
        request = messages.Stat(checked, freshness.asked_after(prefix))
        reply = self._connector.run(lambda channel: channel.call(request, messages.Objects))
        freshness.note_used(prefix, reply.asked_at)
        return reply.objects


def connect(*, in_process: bool = False, **settings: object) -> Cache:
    """Return a `Cache` that reads through the node's daemon, and start that daemon if none is running.

    Args:
        in_process: Use no daemon, and cache only in this process's RAM.
        settings: Overrides of the `TIERCACHE_*` settings, in lower case, such as `dir` or `profile`.
    """
    cache = Cache(settings, in_process)
    cache._connector.run(lambda channel: None)
    return cache
