"""The ranges that are asked of a peer, and how its replies fill them. No I/O."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._fetch.downloads import Batch, Download
from tiercache._peers import messages
from tiercache._peers.channel import NotAuthenticError


@dataclass(slots=True, eq=False, kw_only=True)
class PeerDownload(Download):
    """A range that is asked of a peer. If it ends without having `succeeded`, `from_store` takes its place."""

    from_store: Download
    digest: bytes
    request: messages.Read
    """What it shares with the others of its batch. The number and the ranges are filled in when it is sent."""
    is_cancelled: bool = False

    @classmethod
    def instead_of(cls, get: Download, batch: Batch, digest: bytes, request: messages.Read) -> "PeerDownload":
        return cls(
            get.priority,
            get.size_bytes,
            batch=batch,
            number=get.number,
            info=get.info,
            offset=get.offset,
            spans=get.spans,
            from_store=get,
            digest=digest,
            request=request,
        )


class PendingRead:
    """The downloads that travel in one request, until its last reply has come."""

    def __init__(self, downloads: list[PeerDownload]) -> None:
        self.downloads = downloads
        self._spans = [span for download in downloads for span in download.spans]
        self._ends = list(itertools.accumulate(length for _, length in self._spans))
        self.owed_bytes = self._ends[-1]

    def request(self, number: int) -> messages.Read:
        ranges = [(download.info, download.offset, download.size_bytes) for download in self.downloads]
        return msgspec.structs.replace(self.downloads[0].request, number=number, ranges=ranges)

    def fill(self, reply: messages.Data, data: memoryview) -> None:
        """Copy a reply's pieces into the arena, if they are of the versions and the ranges that were asked for."""
        if reply.versions != xxhash.xxh3_64_intdigest(b"".join(download.digest for download in self.downloads)):
            raise NotAuthenticError("it sent another version than was asked for")
        is_inside = all(position + length <= self._ends[-1] for position, length in reply.pieces)
        if not is_inside or not len(data) == sum(length for _, length in reply.pieces) <= self.owed_bytes:
            raise NotAuthenticError("it sent other ranges than were asked for")
        self.owed_bytes -= len(data)
        for position, length in reply.pieces:
            self._write(position, data[:length])
            data = data[length:]

    def _write(self, position: int, piece: memoryview) -> None:
        """Put a piece at its position in the spans laid end to end."""
        arena = self.downloads[0].batch.arena
        while piece:
            number = bisect.bisect_right(self._ends, position)
            (address, span_bytes), left_bytes = self._spans[number], self._ends[number] - position
            start, count = address + span_bytes - left_bytes, min(len(piece), left_bytes)
            arena[start : start + count] = piece[:count]
            piece, position = piece[count:], position + count


def in_reads(downloads: Sequence[PeerDownload]) -> Iterator[PendingRead]:
    """Group downloads into reads of at most a block, since an owner answers when it has all of one."""
    some, size_bytes = list[PeerDownload](), 0
    for download in downloads:
        is_full = len(some) == messages.MAX_RANGES or size_bytes + download.size_bytes > PEER_BLOCK_BYTES
        if some and (is_full or download.request is not some[0].request):
            yield PendingRead(some)
            some, size_bytes = [], 0
        some.append(download)
        size_bytes += download.size_bytes
    yield PendingRead(some)
