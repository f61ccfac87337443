"""One other node, as an asker sees it. Reads go to it in batches, over one connection.

A read that the peer does not serve is handed back, for the store. A peer that fails is left out of the placement, and
is taken back only once a probe has reached it, so no read waits for it twice.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._fetch.concurrency import Concurrency
from tiercache._fetch.downloads import Download
from tiercache._fetch.limiter import Limiter
from tiercache._peers import messages
from tiercache._peers.channel import BROKEN, Channel, Keys, NotAuthenticError, StrangerError
from tiercache._peers.downloads import PeerDownload, PendingRead, in_reads
from tiercache._peers.membership import Address

log = logging.getLogger("tiercache")

TICK_SECONDS = 0.25
"""Waits are counted in ticks, so that a pause of this daemon's own is not taken for the peer's."""

# Each tick that a peer owes something makes it later, and each reply makes up for one. So it falls behind if it is
# silent, or sends fewer than four frames a second, unless it says that it is waiting for the store.
_LATE_TICKS = 5
# A peer that says it is working gets this long to send some data, and a second more for each block that it owes.
_FRUITLESS_TICKS = 12
_MAX_RANGES_IN_FLIGHT = 512
_PROBE_SECONDS = 1.0
_REST_SECONDS, _MAX_REST_SECONDS = 30.0, 600.0
_FULL_SECONDS = 10.0
_REFUSALS = {
    "no_identity": "no job has given it credentials for {root} yet",
    "no_access": "it cannot read {root}: it needs this node's endpoint, a route to it, and credentials",
    "full": "it has too many requests",
}


class Group(Protocol):
    """What a peer needs of the fleet that it is in."""

    keys: Keys
    failures: Counter[str]
    warn: Callable[[str], None]

    def review(self) -> None:
        """Note that a peer has left the placement, or come back."""


class _Steady(Concurrency):
    """A limit that does not adapt, since the owner's own fetcher does that."""

    def __init__(self) -> None:
        self.limit = _MAX_RANGES_IN_FLIGHT

    def note(self, began: float, now: float, in_flight: int, is_queued: bool) -> None:
        pass


class _TooSlowError(Exception):
    pass


class Bar(NamedTuple):
    """Leaves a peer out of one store's placement."""

    until: float
    why: str


class _Rest:
    """How long a peer is left out. That doubles each time, until it has worked for as long as the longest rest."""

    def __init__(self) -> None:
        self._seconds, self._ends_at = 0.0, 0.0

    def next_seconds(self) -> float:
        now = time.monotonic()
        if now >= self._ends_at:  # failures during a rest are of reads that were already under way
            is_recent = now < self._ends_at + _MAX_REST_SECONDS
            self._seconds = min(max(2 * self._seconds * is_recent, _REST_SECONDS), _MAX_REST_SECONDS)
            self._ends_at = now + self._seconds
        return self._ends_at - now


class Peer:
    def __init__(self, address: Address, fleet: Group, is_self: bool) -> None:
        self.address, self._fleet, self.is_self = address, fleet, is_self
        self.limiter = Limiter(_Steady(), self._send)
        self.problem: str | None = None
        """Why it is left out, while it is."""
        self.bars: dict[bytes, Bar] = {}
        self._asked: dict[int, PendingRead] = {}
        self._unsent: list[messages.Read] = []
        self._ended: list[PeerDownload] = []
        self._numbers = itertools.count()
        self._channel: Channel | None = None
        self._task: asyncio.Task[None] | None = None
        self._late_ticks = self._fruitless_ticks = 0
        self._rest = _Rest()
        self._has_answered = self._is_closed = self._cancels = False

    def why_left_out(self) -> str | None:
        """Return why it is not asked now, for any store or for some."""
        return self.problem or next((bar.why for bar in self.bars.values() if bar.until > time.monotonic()), None)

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
        self._late_ticks, self._fruitless_ticks = self._late_ticks + 1, self._fruitless_ticks + 1
        owed_blocks = sum(asked.owed_bytes for asked in self._asked.values()) / PEER_BLOCK_BYTES
        is_late = self._late_ticks > _LATE_TICKS
        if is_late or self._fruitless_ticks > _FRUITLESS_TICKS + owed_blocks / TICK_SECONDS:
            assert self._task is not None
            self._task.cancel()
            self._fail(_TooSlowError("it did not answer in time" if is_late else "it answered, but sent no data"))

    def _send(self, downloads: list[PeerDownload]) -> None:
        if self.problem or self.is_self or self._is_closed:
            self._end(downloads)
            return
        if not self._asked:
            self._fruitless_ticks = 0
        for read in in_reads(downloads):
            self._asked[number := next(self._numbers)] = read
            self._unsent.append(read.request(number))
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
                if self._has_answered or self.problem or self._late_ticks >= _LATE_TICKS - 1:
                    raise
                await asyncio.sleep(TICK_SECONDS / 2)  # a job's daemons start at about the same time
            else:
                self._has_answered, self.is_self = True, channel.instance == self._fleet.keys.instance
                return channel

    async def _converse(self) -> None:
        try:
            self._channel = channel = await self._connect()
            self._late_ticks = 0
            while not self.is_self:
                self._flush()
                self._take(*await channel.receive())
        except BROKEN as error:
            if self._asked or isinstance(error, NotAuthenticError):
                self._fail(error)
                return
        self._task = None
        self._hang_up()

    def _take(self, message: messages.Message, data: memoryview) -> None:
        match message:
            case messages.Working():
                self._late_ticks = 0
            case messages.NewIdentity():
                self._lift_bars()
            case messages.Data() | messages.Declined() if message.number in self._asked:
                self._late_ticks, self._fruitless_ticks = max(0, self._late_ticks - 1), 0
                self._take_reply(message, data)
            case _:
                raise NotAuthenticError("it answered what was not asked")

    def _take_reply(self, reply: messages.Data | messages.Declined, data: memoryview) -> None:
        read = self._asked[reply.number]
        if isinstance(reply, messages.Declined):
            self._note_declined(read.downloads[0], reply.reason)
        else:
            read.fill(reply, data)
            if read.owed_bytes:
                return
            for download in read.downloads:
                download.succeeded = True
        self._end(self._asked.pop(reply.number).downloads)

    def _note_declined(self, download: PeerDownload, reason: messages.Reason) -> None:
        self._fleet.failures[reason] += 1
        if reason == "failed":
            return
        seconds = _FULL_SECONDS if reason == "full" else self._rest.next_seconds()
        why = _REFUSALS[reason].format(root=download.batch.origin.root)
        self.bars[download.request.store] = Bar(time.monotonic() + seconds, why)
        self._fleet.review()
        if reason == "no_access":
            self._fleet.warn(f"the peer {self.address} is left out for now, since {why}")

    def _lift_bars(self) -> None:
        if self.bars:
            self.bars.clear()
            self._fleet.review()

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
            rest_seconds = self._rest.next_seconds()
        self._task = asyncio.create_task(self._probe(rest_seconds))
        self._fleet.review()
        self._hang_up()

    async def _probe(self, rest_seconds: float) -> None:
        while self.problem:
            await asyncio.sleep(rest_seconds)
            try:
                async with asyncio.timeout(_LATE_TICKS * TICK_SECONDS):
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
        self._late_ticks = 0
        self._lift_bars()  # the next connection may reach a daemon that was restarted with access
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
