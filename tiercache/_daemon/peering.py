"""Serving other nodes. To the engine a peer is one more reader, whose misses go to the store and never to a peer.

A request brings no credentials and no endpoint. It is read with an identity that this node already has, and only if
that identity reaches the bucket at the asker's endpoint.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import xxhash

from tiercache._base.ranges import Ranges
from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._base.urls import split_url
from tiercache._cost.usage import Account, Counting, Entry, Usage
from tiercache._engine.context import Caller, ClientProcess, Waits
from tiercache._engine.engine import Engine
from tiercache._engine.reads import Part, Reader
from tiercache._engine.reasons import Reason
from tiercache._fetch.limiter import Priority
from tiercache._origins.base import TransientError
from tiercache._origins.registry import Stores
from tiercache._peers import messages
from tiercache._peers.channel import BROKEN, BUFFER_BYTES, Channel, NotAuthenticError
from tiercache._peers.fleet import Fleet
from tiercache._peers.membership import Address
from tiercache._peers.peer import TICK_SECONDS
from tiercache._protocol import replies
from tiercache._tiers.eviction import Precedence
from tiercache.errors import AccessError, ConfigError, TiercacheError

log = logging.getLogger("tiercache")

_GREETING_SECONDS = 5.0
# A frame may take this long to leave; or the shorter time, while the RAM that its read holds is wanted.
_SENDING_SECONDS, _STUCK_SECONDS = 10.0, 2.0
# The asker does the long retrying itself, and can tell its user.
_RETRY_SECONDS = 2.0
_MAX_READS = 4096
_MAX_GREETINGS = 1024
_LEDGER_PAGE_ENTRIES = 4096


def _frames(part: Part) -> Iterator[list[tuple[int, int, int]]]:
    """Cut a part's pieces into frames of `BUFFER_BYTES`. Each piece has its position, address and length."""
    frame, room = list[tuple[int, int, int]](), BUFFER_BYTES
    for position, address, length in zip(
        *(a.tolist() for a in (part.positions, part.addresses, part.lengths)), strict=True
    ):
        done = 0
        while done < length:
            frame.append((position + done, address + done, count := min(room, length - done)))
            done, room = done + count, room - count
            if not room:
                yield frame
                frame, room = [], BUFFER_BYTES
    if frame:
        yield frame


class _Asker:
    """One peer's connection, and its reads that are under way."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.client = channel, ClientProcess()
        self.reads: set[asyncio.Task[None]] = set()
        self.turn = asyncio.Lock()  # so that a connection buffers one frame at a time
        self._sending_since = 0.0

    async def send(self, message: messages.Data, spans: list[memoryview]) -> None:
        """Send a frame when its turn has come, and wait until it has left."""
        async with self.turn, asyncio.timeout(_SENDING_SECONDS):
            self._sending_since = time.monotonic()
            self.channel.send(message, b"".join(spans))
            await self.channel.drain()

    def cut_off_if_stuck(self) -> None:
        """End the connection if it has stopped. An old lease alone proves nothing, since reads queue for their turn."""
        if self.turn.locked() and time.monotonic() - self._sending_since > _STUCK_SECONDS:
            self.channel.close()

    def tell(self, message: messages.Message) -> None:
        """Send a message that has no data, unless the connection has ended."""
        with contextlib.suppress(OSError):
            self.channel.send(message)


class PeerServer:
    """`identities` gives the stores that a peer may be served with, given whether it asks for a guest."""

    def __init__(self, engine: Engine, fleet: Fleet, identities: Callable[[bool], list[Stores]]) -> None:
        self._engine, self.fleet, self._identities = engine, fleet, identities
        self._askers: set[_Asker] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._reads = self._greetings = self._identity_count = 0
        self._listener: asyncio.Server | None = None
        self.asked_at = 0.0

    async def start(self) -> None:
        fleet = self.fleet
        try:
            self._listener = await asyncio.start_server(
                self._accept, *fleet.listen, backlog=_MAX_GREETINGS, ssl=fleet.keys.server_tls
            )
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"cannot listen for peers at {fleet.listen} ({error}): "
                "in TIERCACHE_PEER_LISTEN, name an address of this machine and a free port"
            ) from None
        self._tasks.add(asyncio.create_task(self._beat()))
        await fleet.start(Address(*self._listener.sockets[0].getsockname()[:2]))

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for task in (tasks := [*self._tasks, *(read for asker in self._askers for read in asker.reads)]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def note_new_identity(self) -> None:
        """Have the peers that this node has declined ask again, as when a job starts here a moment after theirs."""
        self._identity_count += 1
        for asker in self._askers:
            asker.tell(messages.NewIdentity())

    async def ledger(self) -> replies.Entries:
        """Return the ledgers of this node and of the peers that answer, added up."""
        sums = defaultdict[tuple[str, Account], Usage](Usage)

        def take(entries: list[Entry]) -> None:
            for day, account, usage in entries:
                sums[day, account].add(usage)

        take(await self._engine.books.entries())
        others, unreachable = await self.fleet.ledgers(take)
        return replies.Entries([(*name, usage) for name, usage in sums.items()], None, others + 1, unreachable)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._greetings >= _MAX_GREETINGS:
            writer.transport.abort()
            return
        self._greetings += 1
        self._tasks.add(task := asyncio.create_task(self._converse(Channel(reader, writer), writer)))
        task.add_done_callback(self._tasks.discard)

    async def _greet(self, channel: Channel) -> None:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                await channel.greet(self.fleet.keys, is_caller=False)
        finally:
            self._greetings -= 1

    async def _converse(self, channel: Channel, writer: asyncio.StreamWriter) -> None:
        asker, address = _Asker(channel), writer.get_extra_info("peername")
        try:
            await self._greet(channel)
            self._askers.add(asker)
            while True:
                await self._answer(asker, (await channel.receive())[0])
        except NotAuthenticError as error:
            self.fleet.refused += 1
            if self.fleet.refused.bit_count() == 1:  # ever more seldom, so that a stranger cannot fill the log
                log.warning("refused a connection from %s: %s (%d so far)", address, error, self.fleet.refused)
        except BROKEN:
            pass
        finally:
            self._askers.discard(asker)
            for read in asker.reads:
                read.cancel()
            channel.close()

    async def _answer(self, asker: _Asker, request: messages.Message) -> None:
        if isinstance(request, messages.GetLedger):
            entries = await self._engine.books.entries()
            for at in [*range(0, len(entries), _LEDGER_PAGE_ENTRIES), len(entries)]:
                asker.channel.send(messages.Ledger(entries[at : at + _LEDGER_PAGE_ENTRIES]))
                await asker.channel.drain()
            return
        if not isinstance(request, messages.Read):
            raise NotAuthenticError("it sent a reply in place of a request")
        self.asked_at = time.monotonic()
        if self._reads >= _MAX_READS:
            asker.channel.send(messages.Declined(request.number, "full"))
            return

        def ended(task: "asyncio.Task[None]") -> None:
            asker.reads.discard(task)
            self._reads -= 1

        self._reads += 1
        asker.reads.add(task := asyncio.create_task(self._serve(asker, request)))
        task.add_done_callback(ended)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for asker in self._askers:
                if asker.reads and not asker.turn.locked():
                    asker.tell(messages.Working())

    async def _serve(self, asker: _Asker, request: messages.Read) -> None:
        reason: messages.Reason | None = "failed"
        identity_count = self._identity_count
        try:
            reason = await self._read_with_some_identity(asker, request)
        except TiercacheError:
            pass  # the asker's own request to the store meets the same error, and has someone to tell
        except OSError:
            asker.channel.close()
        except Exception:
            log.exception("a peer's request failed unexpectedly")
        if reason:
            is_outdated = identity_count != self._identity_count
            asker.tell(messages.Declined(request.number, "failed" if is_outdated else reason))

    async def _read_with_some_identity(self, asker: _Asker, request: messages.Read) -> messages.Reason | None:
        """Serve a read, or return why not."""
        root, *others = {split_url(info.url)[0] for info, _, _ in request.ranges}
        is_sound = all(
            length and offset + length <= info.size < 1 << 60 and info.version.isprintable()
            for info, offset, length in request.ranges
        )
        if others or not is_sound or sum(length for _, _, length in request.ranges) > 2 * PEER_BLOCK_BYTES:
            return "failed"
        if not (identities := self._identities(request.is_for_guest)):
            return "no_identity"
        for stores in sorted(identities, key=lambda stores: not stores.has_opened(root)):
            if not stores.serves_peers(root, request.is_for_guest):
                continue
            try:
                origin = await stores.origin(root)
            except (TiercacheError, ImportError):
                continue
            if self.fleet.keys.store_id(origin.endpoint, root) == request.store:
                served = Usage()
                try:
                    return await self._read(asker, request, stores, served)
                except AccessError:
                    if served.peer_sent_bytes:  # another try would send those again
                        break
                except TransientError:  # a store that throttles is not this node's fault
                    return "failed" if self._engine.fetchers[origin].health("").is_throttled else "no_access"
        return "no_access"

    async def _read(self, asker: _Asker, request: messages.Read, stores: Stores, sent: Usage) -> messages.Reason | None:
        engine, (objects, offsets, lengths) = self._engine, zip(*request.ranges, strict=True)
        meter = engine.books.meter(request.job, request.job_cap_usd, request.day_cap_usd)
        caller = Caller(stores, meter, None, _RETRY_SECONDS, asker.client, lambda count: None, is_peer=True)
        source, rows = await engine.loose_source(objects, request.dataset, caller)
        if request.dataset:
            source.tenant.size_bytes = max(source.tenant.size_bytes, request.dataset_bytes)
        ranges, versions = Ranges.of(rows, offsets, lengths), xxhash.xxh3_64_intdigest(source.digests(rows).tobytes())
        if engine.tiers.flights.awaits_peer(source, ranges):  # two nodes that each took the other for the owner
            return "failed"

        async def lend(part: Part) -> None:
            for frame in _frames(part):
                pieces = [(position, length) for position, _, length in frame]
                spans = [engine.tiers.ram.map[address : address + length] for _, address, length in frame]
                await asker.send(messages.Data(request.number, versions, pieces), spans)
                sent.peer_sent_bytes += sum(map(len, spans))

        reason = Reason(Priority.DEMAND, request.purpose, engine.tiers.new_token(), Precedence.DEMAND)
        reason.is_exact, reason.asks_peers = True, False
        reader = Reader(lend, asker.cut_off_if_stuck, Waits(), Usage(), counting=Counting.UNCOUNTED)
        try:
            await engine.reads.read(source, ranges, reason, reader)
        except BaseException:
            engine.tiers.flights.cancel([reason])
            raise
        finally:
            if sent.peer_sent_bytes:
                source.meter(request.purpose).add(sent)
        return None
