"""What a format provides: an index of some objects, and from it, byte ranges and samples."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, Ranges
from tiercache._client import shelved
from tiercache._client.channel import Wanted
from tiercache._client.connector import Connector
from tiercache._client.sinks import Slices
from tiercache._data.base import Read
from tiercache._data.columns import Columns
from tiercache._data.finding import Found
from tiercache._data.manifest import Index, Manifest
from tiercache.errors import AccessError, DatasetError


@dataclass
class Indexing:
    """One request for an index. With `thorough`, nothing is left to be indexed when it is read."""

    connector: Connector
    found: Found
    options: dict[str, Any]
    skips: bool
    thorough: bool = False
    skipped: list[str] = field(default_factory=list)
    side_files: list[ObjectInfo] = field(default_factory=list)

    def beside(self, urls: Sequence[str], search: bool) -> list[ObjectInfo]:
        """Those of `urls` that were listed along with the data. With `search`, the rest are looked for."""
        folders, found = tuple(self.found.folders), []
        for url in urls:
            info = self.found.neighbour(url)
            if info is None and search and not url.startswith(folders):
                with contextlib.suppress(AccessError):
                    info = shelved.listing(self.connector, url).find(url)
            found += [info] if info else []
        return found

    def damaged(self, problem: str) -> None:
        """Raise, or where the user chose to skip, record what is left out."""
        if not self.skips:
            raise DatasetError(f'{problem}. Mend it, or leave it out with on_error="skip"')
        self.skipped.append(problem)

    def heads(self, objects: Sequence[ObjectInfo], limit_bytes: int) -> list[bytes]:
        """The first bytes of each object."""
        if not objects:
            return []
        lengths = [min(info.size, limit_bytes) for info in objects]
        wanted, sink = (
            Wanted(objects, Ranges.of(np.arange(len(objects)), [0] * len(objects), lengths)),
            Slices(),
        )
        self.connector.run(lambda channel: channel.read(wanted, sink, indexing=True))
        return sink.result()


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
