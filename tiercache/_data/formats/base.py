"""What a format provides: an index of some objects, and from it, byte ranges and samples."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, Ranges
from tiercache._client import shelved
from tiercache._client.cache import Cache
from tiercache._client.channel import Wanted
from tiercache._client.connector import Connector
from tiercache._client.sinks import Slices
from tiercache._data.base import Read
from tiercache._data.columns import Columns
from tiercache._data.finding import Found
from tiercache._data.manifest import Index, Manifest
from tiercache.errors import AccessError, DatasetError, NotFoundError


class NotIndexedError(DatasetError):
    """Samples cannot be numbered without a scan, and the request allows none."""


@dataclass
class Indexing:
    """One request for an index. With `thorough`, nothing is left to be indexed when it is read."""

    cache: Cache
    found: Found
    options: dict[str, Any]
    skips: bool
    thorough: bool = False
    may_scan: bool = True
    skipped: list[str] = field(default_factory=list)
    side_files: list[ObjectInfo] = field(default_factory=list)

    @property
    def connector(self) -> Connector:
        return self.cache._connector

    def beside(self, urls: Sequence[str], search: bool) -> list[ObjectInfo]:
        """Those of `urls` that were listed along with the data. With `search`, the rest are looked for."""
        listed = tuple(self.found.listings)
        infos = {url: self.found.neighbour(url) for url in urls}
        unknown = [url for url, info in infos.items() if info is None and search and not url.startswith(listed)]
        # Side files come for all of the data or for none, so the first tells whether to ask for the others.
        if unknown and self._look_for(unknown[0]):
            try:
                infos |= zip(unknown, self.cache._stat(unknown), strict=True)
            except (NotFoundError, AccessError):
                infos |= {url: self._look_for(url) for url in unknown}
        return [info for info in infos.values() if info]

    def _look_for(self, url: str) -> ObjectInfo | None:
        """The daemon forgets what is absent, so the shelf remembers it, or every rank would ask the store."""
        name = f"absent 1 {shelved.endpoints(self.connector, self.found.objects)} {url}"
        note = shelved.look(self.connector, name)
        if note and 0 <= time.time() - note.meta["at"] < self.connector.settings.metadata_ttl:
            return None
        info = None
        try:
            info = shelved.listing(self.connector, url).find(url)
        except AccessError:
            with contextlib.suppress(NotFoundError, AccessError):
                info = self.cache._stat([url])[0]
        if info is None:
            shelved.put(self.connector, name, ArrayFile.build({"at": time.time()}, {}))
        return info

    def damaged(self, problem: str) -> None:
        """Raise, or where the user chose to skip, record what is left out."""
        if not self.skips:
            raise DatasetError(f'{problem}. Mend it, or leave it out with on_error="skip"')
        self.skipped.append(problem)

    def read(self, reads: Sequence[tuple[ObjectInfo, int, int]]) -> list[bytes]:
        """The bytes at each offset and length, or fewer at the end of the object."""
        if not reads:
            return []
        offsets = [min(offset, info.size) for info, offset, _ in reads]
        lengths = [min(length, info.size - at) for (info, _, length), at in zip(reads, offsets, strict=True)]
        wanted, sink = Wanted([read[0] for read in reads], Ranges.of(np.arange(len(reads)), offsets, lengths)), Slices()
        self.connector.run(lambda channel: channel.read(wanted, sink, indexing=True))
        return sink.result()

    def heads(self, objects: Sequence[ObjectInfo], limit_bytes: int) -> dict[str, bytes]:
        """The first bytes of each object, by URL."""
        heads = self.read([(info, 0, limit_bytes) for info in objects])
        return {info.url: head for info, head in zip(objects, heads, strict=True)}


class Format(ABC):
    name: ClassVar[str]
    option_names: ClassVar[tuple[str, ...]] = ()
    is_lazy = False
    """Whether some offsets are only learned by reading."""

    def __init__(self, manifest: Manifest, connector: Connector) -> None:
        self.manifest = manifest

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The options as JSON values, or a `ConfigError`. Their names are already known to be right."""
        return options

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        """Objects other than the found ones whose contents the index depends on."""
        return []

    @classmethod
    @abstractmethod
    def index(cls, job: Indexing) -> Index: ...

    @abstractmethod
    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        """One range for each sample. Unless `exact`, a lazy format may guess."""

    def runs(self, first: Ints, last: Ints) -> Ranges:
        """The range from each first sample to each last, which lie in one object."""
        starts = self.spans(first, exact=False)
        starts.lengths = self.spans(last, exact=False).ends - starts.offsets
        return starts

    @abstractmethod
    def load(self, indices: Ints, read: Read) -> Columns: ...

    @abstractmethod
    def keys(self, indices: Ints) -> list[str]: ...
