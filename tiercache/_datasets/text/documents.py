"""Documents whose lengths are known, and whose tokens can be read by ranges."""

from abc import ABC, abstractmethod

import numpy as np

from tiercache._base.ranges import Flags, Ints, Ranges
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._datasets.stored import Stored
from tiercache._formats.located import Located, Read
from tiercache._formats.tokens.documents import TokenDocuments
from tiercache._order.hashing import Words
from tiercache._order.lengths import Lengths
from tiercache._order.packing import Division


class Documents(ABC):
    """Their tokens lie end to end in containers, which are files or derived blocks. A range's row is its container."""

    name: str
    """Where they are, for messages."""
    lengths: Lengths
    containers: Ints
    """Each container's first document, and then the count."""
    dtype: np.dtype[np.integer]
    has_labels = False
    """Whether each token has its label beside it."""
    division: Division

    @property
    def token_bytes(self) -> int:
        return self.dtype.itemsize * (1 + self.has_labels)

    def shard_digests(self) -> Words | None:
        """Return a digest of each shard's tokens, which is the same on any node, or None if there are no shards."""
        return None

    @abstractmethod
    def end_in(self, token: int, documents: Ints) -> Flags:
        """Say which of these documents already end in this token."""

    @abstractmethod
    def locate_tokens(self, ranges: Ranges, runs: Ranges | None) -> list[Located]: ...

    @abstractmethod
    def read_tokens(self, ranges: Ranges, sink: Sink, read: Read) -> None: ...


class IndexedDocuments(Documents):
    """Megatron's or datatrove's documents, which are read from their files as they are."""

    def __init__(self, data: Stored) -> None:
        format = data.format
        assert isinstance(format, TokenDocuments)
        assert data.manifest.starts is not None
        self.lengths, self.dtype, self._closers = format.lengths, format.dtype, format.closers
        self.containers, self._table = data.manifest.starts, data.manifest.table
        self._objects, self.name = data.manifest.objects, self._table.dataset
        self.division = Division(self.containers, self._objects.sizes, None)

    def shard_digests(self) -> Words:
        return self._objects.portable_digests()[:, 0]

    def end_in(self, token: int, documents: Ints) -> Flags:
        is_closed = self._closers == token
        if is_closed.all() or not is_closed.any():
            return np.broadcast_to(is_closed[0], len(documents))
        return np.asarray(is_closed[self.containers.searchsorted(documents, "right") - 1])

    def locate_tokens(self, ranges: Ranges, runs: Ranges | None) -> list[Located]:
        return [Located(Wanted(self._table, ranges), runs)]

    def read_tokens(self, ranges: Ranges, sink: Sink, read: Read) -> None:
        read(Wanted(self._table, ranges), sink)
