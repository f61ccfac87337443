"""One other node, as an asker sees it. Reads go to it in batches, over one connection.

A read that the peer does not serve is handed back, for the store. A peer that fails is left out of the placement, and
is taken back only once a probe has reached it, so no read waits for it twice.
"""

import asyncio
import bisect
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import xxhash

from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._fetch.concurrency import Concurrency
from tiercache._fetch.downloads import Batch, Download
from tiercache._fetch.limiter import Limiter
from tiercache._peers import messages
from tiercache._peers.channel import BROKEN, Channel, Keys, NotAuthenticError, StrangerError
from tiercache._peers.membership import Address

log = logging.getLogger("tiercache")

TICK_SECONDS = 0.25
# Waits are counted in ticks, so that a pause of this daemon's own is not taken for the peer's.
_SILENT_TICKS = 5
# A peer that says it is working gets this long to send some data, and a second more for each block that it owes.
_FRUITLESS_TICKS = 12
_MAX_RANGES_IN_FLIGHT = 512
_PROBE_SECONDS = 1.0
_REST_SECONDS, _MAX_REST_SECONDS = 30.0, 600.0
_BARRED_SECONDS = {"no_identity": 1.0, "no_access": 60.0, "full": 10.0}


class Owner(Protocol):
    """What a peer needs of the fleet that it is in."""

    keys: Keys
    failures: Counter[str]
    warn: Callable[[str], None]

    def review(self) -> None:
        """Note that a peer has left the placement, or come back."""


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


@dataclass(slots=True)
class _Asked:
    downloads: list[PeerDownload]
    versions: int
    spans: list[tuple[int, int]]
    ends: list[int]
    """Where each span of the arena ends in the ranges laid end to end."""
    owed_bytes: int


class _Steady(Concurrency):
    """A limit that does not adapt, since the owner's own fetcher does that."""

    def __init__(self) -> None:
        self.limit = _MAX_RANGES_IN_FLIGHT

    def note(self, began: float, now: float, in_flight: int, is_queued: bool) -> None:
        pass


class _TooSlowError(Exception):
    pass


def _requests(downloads: Sequence[PeerDownload]) -> Iterator[list[PeerDownload]]:
    """Group downloads into requests of at most a block, since an owner answers when it has all of one."""
    some, size_bytes = list[PeerDownload](), 0
    for download in downloads:
        is_full = len(some) == messages.MAX_RANGES or size_bytes + download.size_bytes > PEER_BLOCK_BYTES
        if some and (is_full or download.request is not some[0].request):
            yield some
            some, size_bytes = [], 0
        some.append(download)
        size_bytes += download.size_bytes
    yield some


class Peer:
    def __init__(self, address: Address, fleet: Owner, is_self: bool) -> None:
        self.address, self._fleet, self.is_self = address, fleet, is_self
        self.limiter = Limiter(_Steady(), self._send)
        self.problem: str | None = None
        """Why it is left out, while it is."""
        self.barred_until: dict[bytes, float] = {}
        """For each store, until when it is left out of that store's placement."""
        self._asked: dict[int, _Asked] = {}
        self._unsent: list[messages.Read] = []
        self._ended: list[PeerDownload] = []
        self._numbers = itertools.count()
        self._channel: Channel | None = None
        self._task: asyncio.Task[None] | None = None
        self._silent_ticks = self._fruitless_ticks = 0
        self._rest_seconds = _REST_SECONDS
        self._has_answered = self._is_closed = self._cancels = False

    def cancel(self, download: Download) -> None:
        """End a download that has not been sent."""
        if isinstance(download, PeerDownload) and self.limiter.withdraw(download):
            download.is_cancelled = True
            self._end([download])

    def close(self, cancels: bool = False) -> None:
        """End every download, now and from now on. With `cancels`, they are not to go to the store either."""
        self._is_closed, self._cancels = True, cancels
        if self._task:
            self._task.cancel()
        self._hang_up()

    def tick(self) -> None:
        """Call this every `TICK_SECONDS`."""
        if not self._asked:
            return
        self._silent_ticks, self._fruitless_ticks = self._silent_ticks + 1, self._fruitless_ticks + 1
        owed_blocks = sum(asked.owed_bytes for asked in self._asked.values()) / PEER_BLOCK_BYTES
        if self._silent_ticks > _SILENT_TICKS or self._fruitless_ticks > _FRUITLESS_TICKS + owed_blocks / TICK_SECONDS:
            assert self._task is not None
            self._task.cancel()
            self._fail(_TooSlowError("it did not answer in time"))

    def _send(self, downloads: list[PeerDownload]) -> None:
        if self.problem or self.is_self or self._is_closed:
            self._end(downloads)
            return
        if not self._asked:
            self._silent_ticks = self._fruitless_ticks = 0
        for some in _requests(downloads):
            number, spans = next(self._numbers), [span for download in some for span in download.spans]
            ends = list(itertools.accumulate(length for _, length in spans))
            versions = xxhash.xxh3_64_intdigest(b"".join(download.digest for download in some))
            self._asked[number] = _Asked(some, versions, spans, ends, ends[-1])
            ranges = [(download.info, download.offset, download.size_bytes) for download in some]
            self._unsent.append(msgspec.structs.replace(some[0].request, number=number, ranges=ranges))
        self._task = self._task or asyncio.create_task(self._converse())
        with contextlib.suppress(OSError):  # the task meets the same end
            self._flush()

    def _flush(self) -> None:
        if self._channel:
            requests, self._unsent = self._unsent, []
            for request in requests:
                self._channel.send(request)

    async def _connect(self) -> Channel:
        while True:
            try:
                channel = await Channel.open(*self.address, self._fleet.keys)
            except ConnectionRefusedError:
                if self._has_answered or self.problem or self._silent_ticks >= _SILENT_TICKS - 1:
                    raise
                await asyncio.sleep(TICK_SECONDS / 2)  # a job's daemons start at about the same time
            else:
                self._has_answered, self.is_self = True, channel.instance == self._fleet.keys.instance
                return channel

    async def _converse(self) -> None:
        try:
            self._channel = channel = await self._connect()
            while not self.is_self:
                self._flush()
                message, data = await channel.receive()
                self._silent_ticks = 0
                self._take(message, data)
        except BROKEN as error:
            if self._asked or isinstance(error, NotAuthenticError):
                self._fail(error)
                return
        self._task = None
        self._hang_up()

    def _take(self, message: messages.Message, data: memoryview) -> None:
        if isinstance(message, messages.Working):
            return
        if not isinstance(message, messages.Data | messages.Declined) or message.number not in self._asked:
            raise NotAuthenticError("it answered what was not asked")
        asked, self._fruitless_ticks = self._asked[message.number], 0
        if isinstance(message, messages.Declined):
            self._note_declined(asked.downloads[0], message.reason)
        else:
            _fill(asked, message, data)
            if asked.owed_bytes:
                return
            for download in asked.downloads:
                download.succeeded = True
        self._end(self._asked.pop(message.number).downloads)

    def _note_declined(self, download: PeerDownload, reason: messages.Reason) -> None:
        self._fleet.failures[reason] += 1
        if reason in _BARRED_SECONDS:
            self.barred_until[download.request.store] = time.monotonic() + _BARRED_SECONDS[reason]
            self._fleet.review()
        if reason == "no_access":
            self._fleet.warn(
                f"the peer {self.address} cannot read {download.batch.origin.root}, so the other nodes take its share: "
                "give it the same endpoint as this node, and credentials"
            )

    def _fail(self, error: Exception) -> None:
        if isinstance(error, NotAuthenticError):
            kind = "secret" if isinstance(error, StrangerError) else "damaged"
        else:
            kind = "timeout" if isinstance(error, _TooSlowError) else "connection"
        self.problem = "the connection ended" if isinstance(error, EOFError) else str(error) or type(error).__name__
        self._fleet.failures[kind] += 1
        self._fleet.warn(f"the peer {self.address} is left out until it works again: {self.problem}")
        # One that was reached, and then was slow or wrong, would pass a probe at once.
        rest_seconds = _PROBE_SECONDS
        if kind in ("secret", "damaged") or (kind == "timeout" and self._channel):
            rest_seconds, self._rest_seconds = self._rest_seconds, min(2 * self._rest_seconds, _MAX_REST_SECONDS)
        self._task = asyncio.create_task(self._probe(rest_seconds))
        self._fleet.review()
        self._hang_up()

    async def _probe(self, rest_seconds: float) -> None:
        while self.problem:
            await asyncio.sleep(rest_seconds)
            try:
                async with asyncio.timeout(_SILENT_TICKS * TICK_SECONDS):
                    (await self._connect()).close()
                self.problem = None
            except BROKEN as error:
                rest_seconds = _REST_SECONDS if isinstance(error, NotAuthenticError) else _PROBE_SECONDS
        log.info("the peer %s is back", self.address)
        self._task = None
        self._fleet.review()

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        asked, self._asked, self._unsent, self._channel = self._asked, {}, [], None
        self._end([download for one in asked.values() for download in one.downloads])

    def _end(self, downloads: list[PeerDownload]) -> None:
        if downloads and not self._ended:
            asyncio.get_running_loop().call_soon(self._settle)
        self._ended += downloads

    def _settle(self) -> None:
        ended, self._ended = self._ended, []
        for download in ended if self._cancels else ():
            download.is_cancelled = True
        self.limiter.leave(*ended)
        for batch, some in itertools.groupby(ended, lambda download: download.batch):
            batch.on_end(list(some))


def _fill(asked: _Asked, message: messages.Data, data: memoryview) -> None:
    """Copy a reply's pieces into the arena, if they are of the versions and the ranges that were asked for."""
    if message.versions != asked.versions:
        raise NotAuthenticError("it sent another version than was asked for")
    is_inside = all(position + length <= asked.ends[-1] for position, length in message.pieces)
    if not is_inside or not len(data) == sum(length for _, length in message.pieces) <= asked.owed_bytes:
        raise NotAuthenticError("it sent other ranges than were asked for")
    arena, asked.owed_bytes = asked.downloads[0].batch.arena, asked.owed_bytes - len(data)
    for position, length in message.pieces:
        at, end = position, position + length
        while at < end:
            number = bisect.bisect_right(asked.ends, at)
            (address, span_bytes), count = asked.spans[number], min(end, asked.ends[number]) - at
            start = address + span_bytes - (asked.ends[number] - at)
            arena[start : start + count], data, at = data[:count], data[count:], at + count
