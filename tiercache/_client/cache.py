"""The node's cache, as a program sees it."""

import builtins
import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tiercache._base.arguments import one_of
from tiercache._base.objects import ObjectInfo
from tiercache._base.settings import load_settings
from tiercache._client.client import Client
from tiercache._client.connector import Connector
from tiercache._client.files import BUFFER_BYTES
from tiercache._client.local import local_copy
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Location, Read, Wanted, checked_url, wanted_of
from tiercache.errors import ConfigError, ObjectChangedError

_RANGES_A_MESSAGE = 16384
_TRIES_A_CHANGE = 3


class Cache:
    """Reads objects through the node's RAM and disk. Get one from `tiercache.connect`.

    It is safe across threads and forks, and its pickle holds no secrets. Keys are literal, and a path stands for its
    `file://` URL. Each call sees an object as it was at most `TIERCACHE_METADATA_TTL` ago, which by default is 60 s.
    """

    def __init__(self, overrides: Mapping[str, object], in_process: bool = False) -> None:
        self.overrides, self._in_process = dict(overrides), in_process
        self.client = Client(Connector(load_settings(overrides), in_process))
        """What the rest of tiercache reads through. Like `overrides`, it is not part of the public API."""

    def __reduce__(self) -> tuple[Any, ...]:
        overrides = {name: value for name, value in self.overrides.items() if name != "peer_secret"}
        connector = self.client.connector
        for name in overrides.keys() & {"dir", "socket"}:  # the other process may have another working directory
            overrides = overrides | {name: overrides[name] and getattr(connector.settings, name)}
        is_of_dataset = connector.opening or connector.job != connector.default_job
        return Cache, (overrides, self._in_process), (connector.job, connector.opening) if is_of_dataset else None

    def __setstate__(self, state: tuple[str, str]) -> None:
        self.client.connector.job, self.client.connector.opening = state

    def __repr__(self) -> str:
        return f"<tiercache.Cache at {self.client.settings.dir}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections to the daemon. A later call makes new ones."""
        self.client.connector.close()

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
            self.client.read(wanted, sink)
            values += sink.result()
        return values

    def open(self, url: Location, mode: str = "rb", *, readahead: bool = True) -> io.BufferedReader:
        """Open the present version of `url` as a seekable binary file. `mode` must be "rb".

        It fetches ahead of sequential reads. `readahead=False` suits a reader that seeks, and wants only a part.
        """
        if mode != "rb":
            raise ConfigError(
                f'cannot open {url} with mode {mode!r}: only "rb" works; for text, wrap it in io.TextIOWrapper'
            )
        file = self.client.open_file(self.client.stat([url])[0])
        file.reads_ahead = one_of(readahead, "readahead", (False, True))
        return io.BufferedReader(file, BUFFER_BYTES if readahead else io.DEFAULT_BUFFER_SIZE)

    def list(self, prefix: Location) -> builtins.list[ObjectInfo]:
        """Return the objects whose URLs start with `prefix`, sorted by URL."""
        return self.client.listing(checked_url(prefix)).rows()

    def local(self, url: Location) -> contextlib.AbstractContextManager[str]:
        """Return a context manager that gives the path of a read-only copy of an object, or of a whole folder.

        The node's callers share that copy. It is sure to exist only within the block, and stays while there is room.
        """
        return local_copy(self.client, checked_url(url))


def for_dataset(cache: Cache, job: str | None) -> Cache:
    """Return a cache for one dataset, which charges `job`, or else the job of that dataset's first loader."""
    other = object.__new__(Cache)
    vars(other).update(vars(cache))
    other.overrides = cache.overrides | ({"job": job} if job else {})
    other.client = Client(cache.client.connector.for_dataset(job))
    return other


def connect(*, in_process: bool = False, **settings: object) -> Cache:
    """Return a `Cache` that reads through the node's daemon, and start that daemon if none is running.

    Args:
        in_process: Use no daemon, and cache only in this process's RAM.
        settings: Overrides of the `TIERCACHE_*` settings, in lower case, such as `dir` or `profile`.
    """
    cache = Cache(settings, in_process)
    cache.client.connect()
    return cache
