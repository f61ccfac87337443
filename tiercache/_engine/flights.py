"""Loads into RAM, from disk, from a peer, from the store, or from a client that has derived the bytes.

Room is taken, and its extents enter the RAM index, before a load starts. Whoever looks for those
bytes meanwhile finds the flight and waits for it, so each range is loaded once however many ask.
Nothing here awaits between looking at an index and changing it.
"""

import asyncio
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Flags, Ints, Ranges, ints, starts_of
from tiercache._base.rules import MAX_GET_BYTES
from tiercache._base.units import MIB
from tiercache._cost.usage import Usage
from tiercache._engine import routing
from tiercache._engine.catalog import Catalog
from tiercache._engine.context import ObjectSource
from tiercache._engine.fetchers import Fetchers
from tiercache._engine.reasons import FROM_DISK, FROM_PEER, Reason, tokens_in
from tiercache._engine.room import take_room
from tiercache._fetch.downloads import Batch, Download
from tiercache._fetch.fetcher import Fetcher
from tiercache._fetch.limiter import Priority
from tiercache._peers.downloads import PeerDownload
from tiercache._peers.fleet import Fleet
from tiercache._peers.peer import Peer
from tiercache._protocol.segments import PAGE_BYTES
from tiercache._tiers import names
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.disk_reads import STRIDE, DiskReads
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import EXTENT, KEY, Extents, Found, make_keys, pack_extent
from tiercache._tiers.pool import Space
from tiercache._tiers.ram import RamTier
from tiercache._tiers.tenants import UNPLANNED, Tenants
from tiercache._tiers.write_queue import DiskWrite
from tiercache.errors import NotFoundError, ObjectChangedError, TiercacheError

log = logging.getLogger("tiercache")

_DISK_FLIGHT_BYTES = 8 * MIB
_DISK_BACKLOG = 16
# Each takes a few KB of the interpreter's allowance, however small its range is.
_MAX_FLIGHTS = 4096
_ROUTED_AT_ONCE = 1024


@dataclass(slots=True)
class _Waiter:
    woken: "asyncio.Future[None]"
    left: int
    """How many more of its flights must end."""
    wakes_on_error: bool


@dataclass(slots=True, eq=False)
class Flight:
    """One load: a GET, which has a `download` and its `fetcher`, or else a task."""

    id: int
    source: ObjectSource
    reason: Reason
    spaces: list[Space]
    keys: bytes
    """Those of its extents in RAM, end to end."""
    disk_spaces: Sequence[Space] = ()
    name: bytes = b""
    download: Download | None = None
    fetcher: Fetcher | Peer | None = None
    task: "asyncio.Task[None] | None" = None
    waiters: tuple[_Waiter, ...] = ()
    landed: bool = False
    awaited: bool = False
    error: Exception | None = None


def _key(digest: bytes, offset: int) -> bytes:
    return digest + offset.to_bytes(8, "big")


def _cut(views: Sequence[memoryview], lengths: Sequence[int]) -> Iterator[list[memoryview]]:
    """The same bytes, regrouped into parts of the given lengths."""
    rest = list(reversed(views))
    for length in lengths:
        part = []
        while length:
            view = rest.pop()
            if len(view) > length:
                rest.append(view[length:])
            part.append(view[:length])
            length -= len(part[-1])
        yield part


def _laid_into(spaces: Sequence[Space], lengths: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Lay pieces end to end into spaces of the same total length, and cut them where the spaces end.

    Gives each part's piece, how far into that it starts, its length and its address.
    """
    starts, edges = starts_of(lengths), starts_of(ints([space.length for space in spaces]))
    cuts = np.union1d(starts, edges)
    which, space = starts.searchsorted(cuts[:-1], "right") - 1, edges.searchsorted(cuts[:-1], "right") - 1
    addresses = ints([space.address for space in spaces])[space] + cuts[:-1] - edges[space]
    return which, cuts[:-1] - starts[which], np.diff(cuts), addresses


def _infos(table: ObjectTable, rows: Ints) -> Iterator[ObjectInfo]:
    classes = (name or "STANDARD" for name in table.classes.pick(rows))
    return map(ObjectInfo, table.urls.pick(rows), table.sizes[rows].tolist(), table.versions.pick(rows), classes)


def _disk_writes(flight: Flight, download: Download) -> list[DiskWrite]:
    views, spaces, tenant, mark = download.views(), flight.disk_spaces, flight.source.tenant, flight.reason.token << 1
    if isinstance(download, PeerDownload):
        mark |= FROM_PEER
    if len(spaces) == 1:  # nearly always
        return [DiskWrite(flight.keys[:24], spaces[0], views, tenant, mark, flight.name)]
    lengths = [space.length for space in spaces]
    offsets = itertools.accumulate(lengths, initial=download.offset)
    return [
        DiskWrite(_key(flight.keys[:16], offset), space, part, tenant, mark, flight.name)
        for offset, space, part in zip(offsets, spaces, _cut(views, lengths), strict=False)
    ]


class Flights:
    def __init__(
        self,
        ram: RamTier,
        disk: DiskTier | None,
        tenants: Tenants,
        fetchers: Fetchers,
        catalog: Catalog,
        fleet: Fleet | None = None,
    ) -> None:
        self.fleet = fleet
        self._ram, self._disk, self._tenants = ram, disk, tenants
        self._fetchers, self._catalog = fetchers, catalog
        self.active: dict[int, Flight] = {}
        self.max_bytes = min(MAX_GET_BYTES, ram.size_bytes // 8)
        self._ids = itertools.count()
        self._store_bytes = self._peer_bytes = self._disk_flights = 0
        self._new_keys, self._new_extents = bytearray(), bytearray()

    def pending(self, extents: Extents) -> Flags | None:
        """Which of these RAM extents are still loading, or None if none is."""
        if not self.active:
            return None
        ids = extents["flight"]
        loading = [number for number in set(ids.tolist()) if number in self.active]
        return np.isin(ids, loading) if loading else None

    @property
    def is_crowded(self) -> bool:
        return len(self.active) > _MAX_FLIGHTS // 2

    def is_backlogged(self, source: ObjectSource) -> bool:
        """Whether far more loads have been started than the store or the disk is working on."""
        return self._disk_flights > _DISK_BACKLOG or self._fetchers[source.origin(0)].limiter.is_backlogged

    def urge(self, flights: Iterable[Flight]) -> None:
        for flight in flights:
            flight.awaited = True
            if flight.fetcher and flight.download:
                flight.fetcher.limiter.promote(flight.download)

    async def wait(self, flights: Iterable[Flight], count: int | None = None, wakes_on_error: bool = False) -> None:
        """Wait until all of these flights that are active have ended, or `count` of them."""
        if loading := [flight for flight in flights if flight.id in self.active]:
            waiter = _Waiter(asyncio.get_running_loop().create_future(), count or len(loading), wakes_on_error)
            for flight in loading:
                flight.waiters += (waiter,)
            try:
                await waiter.woken
            finally:
                for flight in loading if waiter.left > 0 else ():
                    flight.waiters = tuple(other for other in flight.waiters if other is not waiter)

    def cancel(self, reasons: Sequence[Reason] | None = None) -> None:
        """Drop the queued fetches for these reasons that nobody waits for; with None, every fetch."""
        for flight in self.active.values():
            ours, download = reasons is None or any(flight.reason is reason for reason in reasons), flight.download
            if flight.fetcher and download and ours and (reasons is None or not (flight.awaited or download.admitted)):
                flight.fetcher.cancel(download)

    def awaits_peer(self, source: ObjectSource, ranges: Ranges) -> bool:
        """Say whether some of these ranges are on their way from a peer."""
        flights = map(self.active.get, set(source.find(self._ram.pool, ranges).extents["flight"].tolist()))
        return any(flight and isinstance(flight.fetcher, Peer) for flight in flights)

    def as_gets(self, source: ObjectSource, ranges: Ranges, reason: Reason) -> Ranges:
        """Cut nonempty ranges into those that one request may ask for."""
        if self.fleet and reason.asks_peers:
            ranges = routing.by_owner(self.fleet, source, ranges)
        return ranges.cut(self.max_bytes)

    def from_store(self, source: ObjectSource, gets: Ranges, reason: Reason) -> int:
        """Start a GET for each range, which no tier may hold, or ask its owner. Returns how many found room."""
        if not (self.fleet and reason.asks_peers):
            return self._start_gets(source, gets, reason, [])
        started = 0
        while started < len(gets):
            owners = routing.owners(self.fleet, source, gets[started : started + _ROUTED_AT_ONCE])
            for _, some in itertools.groupby(owners, bool):
                count = len(group := list(some))
                end, peers = started + count, [peer for peer in group if peer]
                if (started := started + self._start_gets(source, gets[started:end], reason, peers)) < end:
                    return started
        return started

    def _start_gets(self, source: ObjectSource, gets: Ranges, reason: Reason, peers: list[Peer]) -> int:
        """Ask the store for all of these ranges, or else for each the peer beside it."""
        # Leave room for disk reads while a store hangs, and for demand while prefetch queues.
        is_demand = reason.priority is Priority.DEMAND
        # Reads from peers take half as much, and are counted apart: they must leave room to fetch what peers wait for.
        busy_bytes, parts = (self._peer_bytes, 8) if peers else (self._store_bytes, 4)
        limit_bytes = self._ram.pool.capacity_bytes * (3 if is_demand else 2) // parts - busy_bytes
        lengths = gets.lengths[: max(0, _MAX_FLIGHTS * (2 if is_demand and not peers else 1) - len(self.active))]
        count = max(int(lengths.cumsum().searchsorted(limit_bytes, "right")), not busy_bytes)
        is_copy = bool(peers) and reason.priority is not Priority.WARM  # a warm is asked to put the bytes here
        rooms = take_room(self._ram, self._disk, source.tenant, lengths[:count], gets.tags, reason, is_copy)
        if not rooms:
            return 0
        gets, flights = gets[: len(rooms)], []
        rows, digests, mark = gets.rows.tolist(), source.digests(gets.rows).tobytes(), reason.token << 1
        if peers:
            mark |= FROM_PEER
        columns = zip(
            itertools.count(0, 16),
            _infos(source.table, gets.rows),
            gets.offsets.tolist(),
            gets.lengths.tolist(),
            rooms,
            strict=False,
        )
        for origin, some in itertools.groupby(map(source.origin, rows)):
            meter, fetcher, downloads = source.meter(reason.purpose), self._fetchers[origin], []
            batch = Batch(origin, meter, source.caller.timeout_seconds, self._ram.map, self._fetched)
            for _, (at, info, offset, length, (spaces, disk_spaces)) in zip(some, columns, strict=False):
                number, digest = self._new_id(), digests[at : at + 16]
                spans, keys, start = [], b"", offset
                for _, generation, address, size_bytes in spaces:
                    self._new_extents += pack_extent(address, size_bytes, generation, mark, number)
                    spans.append((address, size_bytes))
                    keys, start = keys + _key(digest, start), start + size_bytes
                self._new_keys += keys
                self._ram.note_name(
                    spaces, name := names.encode(int.from_bytes(digest[:8], "little"), info.size, info.url)
                )
                if source.tenant.name == UNPLANNED:
                    self._tenants.note_miss(source.tenant, hash((digest, offset)))
                download = Download(
                    reason.priority, length, batch=batch, number=number, info=info, offset=offset, spans=spans
                )
                self.active[number] = Flight(number, source, reason, spaces, keys, disk_spaces, name, download, fetcher)
                downloads.append(download)
            flights.append((fetcher, downloads))
        self._publish()
        if peers:
            self._peer_bytes += gets.total_bytes
            self._ask_peers(source, [downloads for _, downloads in flights], peers, reason)
        else:
            self._store_bytes += gets.total_bytes
            for fetcher, downloads in flights:
                fetcher.start(downloads)
        return len(rooms)

    def _ask_peers(
        self, source: ObjectSource, batches: list[list[Download]], peers: list[Peer], reason: Reason
    ) -> None:
        """Ask peers for what these downloads would get from the store. They are kept, for what no peer serves."""
        assert self.fleet is not None
        owners, asks = iter(peers), defaultdict[Peer, list[PeerDownload]](list)
        for downloads in batches:
            batch = replace(downloads[0].batch, on_end=self._peers_answered)
            request = routing.request(self.fleet, source, batch.origin, reason.purpose)
            for download, peer in zip(downloads, owners, strict=False):
                flight = self.active[download.number]
                flight.download = ask = PeerDownload.instead_of(download, batch, flight.keys[:16], request)
                flight.fetcher = peer
                asks[peer].append(ask)
        for peer, some in asks.items():
            peer.limiter.queue(some)

    def _peers_answered(self, downloads: list[Download]) -> None:
        """End the flights that a peer has served, and start a GET for each of the others."""
        ended, gets = list[Download](), list[Download]()
        fetcher = self._fetchers[downloads[0].batch.origin]
        for download in downloads:
            assert isinstance(download, PeerDownload)
            self._peer_bytes -= download.size_bytes
            self._store_bytes += download.size_bytes
            if download.succeeded or download.is_cancelled:
                ended.append(download)
                continue
            flight = self.active[download.number]
            flight.download, flight.fetcher = download.from_store, fetcher
            download.from_store.priority = download.priority
            self._ram.pool.extents.set_field(np.frombuffer(flight.keys, KEY), "mark", flight.reason.token << 1)
            gets.append(download.from_store)
        if size_bytes := sum(download.size_bytes for download in ended if download.succeeded):
            downloads[0].batch.meter.add(Usage(peer_received_bytes=size_bytes))
        self._fetched(ended)
        if gets:
            fetcher.start(gets)

    def from_disk(self, source: ObjectSource, found: Found, reason: Reason) -> bool:
        """Start reading the pieces found on disk, which RAM may not hold. False if some found no room."""
        assert self._disk is not None
        self._disk.pool.touch(found.extents["address"] // STRIDE, source.tenant)
        # Small pieces cost a page each to read, but no more room than they have.
        costs, sizes = starts_of(found.pieces.lengths + PAGE_BYTES), starts_of(found.pieces.lengths)
        first = 0
        while first < len(found.pieces):
            by_cost = costs.searchsorted(costs[first] + _DISK_FLIGHT_BYTES, "right")
            by_size = sizes.searchsorted(sizes[first] + self.max_bytes, "right")
            end = max(first + 1, int(min(by_cost, by_size)) - 1)
            if not self._start_reading(source, found.only(slice(first, end)), reason):
                break
            first = end
        self._publish()
        return first == len(found.pieces)

    def _start_reading(self, source: ObjectSource, found: Found, reason: Reason) -> bool:
        pieces, stride = found.pieces, self._ram.pool.stride
        spaces = self._ram.append(source.tenant, pieces.total_bytes, reason.ram_precedence, True, source.is_derived)
        if spaces is None:
            return False
        which, inside, lengths, addresses = _laid_into(spaces, pieces.lengths)
        digests, offsets = source.digests(pieces.rows[which]), pieces.offsets[which] + inside
        on_disk, skipped = found.extents.take(which), found.skipped[which] + inside
        flight = Flight(self._new_id(), source, reason, spaces, make_keys(digests, offsets).tobytes())
        extents = np.empty(len(which), EXTENT)
        extents["address"], extents["length"], extents["flight"] = addresses, lengths, flight.id
        extents["generation"] = self._ram.pool.segments.generations[addresses // stride]
        # Bytes fetched for this same reader are still a miss after a detour over the disk.
        marks = on_disk["mark"]
        extents["mark"] = np.where(tokens_in(marks) == reason.token, marks, reason.token << 1 | FROM_DISK)
        if reason.ram_holds is not None:
            np.maximum.at(reason.ram_holds.until, addresses // stride, pieces.tags[which])
        self._new_keys += flight.keys
        self._new_extents += extents.tobytes()
        disk_keys, arena = make_keys(digests, offsets - skipped), self._ram.map
        self._launch(flight, self._read(flight, DiskReads(disk_keys, on_disk, skipped, lengths, addresses, arena)))
        return True

    def from_memory(self, source: ObjectSource, writes: Sequence[DiskWrite]) -> "asyncio.Task[None]":
        """Start copying bytes into spaces that were taken for them in RAM. Each write has one view."""
        reason, keys = Reason(Priority.DEMAND, "demand", 0, Precedence.STAGE), b"".join(write.key for write in writes)
        flight = Flight(self._new_id(), source, reason, [write.space for write in writes], keys)
        self._new_keys += keys
        for write in writes:
            _, generation, address, length = write.space
            self._new_extents += pack_extent(address, length, generation, write.mark, flight.id)
            self._ram.note_name([write.space], write.name)

        def fill() -> None:
            for write in writes:
                np.asarray(self._ram.view(write.space))[:] = np.asarray(write.views[0])  # NumPy releases the GIL
            flight.landed = True

        self._publish()
        return self._launch(flight, asyncio.to_thread(fill))

    def _new_id(self) -> int:
        return next(self._ids) % 0xFFFFFFFF + 1

    def _publish(self) -> None:
        if self._new_keys:
            self._ram.pool.extents.insert(np.frombuffer(self._new_keys, KEY), np.frombuffer(self._new_extents, EXTENT))
            self._new_keys, self._new_extents = bytearray(), bytearray()

    def _launch(self, flight: Flight, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        def ended(task: "asyncio.Task[None]") -> None:
            self._disk_flights -= 1
            self._end([flight], [None if task.cancelled() else task.exception()])

        self.active[flight.id] = flight
        self._disk_flights += 1
        flight.task = asyncio.create_task(work)
        # A callback, not `finally`: a task cancelled before its first step runs none of its code.
        flight.task.add_done_callback(ended)
        return flight.task

    def _fetched(self, downloads: list[Download]) -> None:
        """End the flights of these downloads, and send what they brought on to the disk."""
        flights, writes, written = [self.active[download.number] for download in downloads], [], []
        for flight, download in zip(flights, downloads, strict=True):
            self._store_bytes -= download.size_bytes
            if download.succeeded:
                flight.landed = True
                flight.reason.fetched_bytes += download.size_bytes
                if flight.disk_spaces:
                    writes += _disk_writes(flight, download)
                    written += flight.spaces
            elif isinstance(download.error, ObjectChangedError | NotFoundError):
                self._catalog.forget(download.batch.origin, download.info.url)
        if self._disk and writes:
            writes[-1].done = functools.partial(self._ram.release, written)
            self._disk.write(writes)
        self._end(flights, [download.error for download in downloads])

    def _end(self, flights: list[Flight], errors: list[BaseException | None]) -> None:
        arrived, released = [], []
        for flight, error in zip(flights, errors, strict=True):
            del self.active[flight.id]
            if isinstance(error, Exception):
                flight.error = error
                if not isinstance(error, TiercacheError):
                    log.error("a load failed unexpectedly", exc_info=error)
            if flight.landed:
                arrived += flight.spaces
            else:
                self._ram.pool.extents.discard(np.frombuffer(flight.keys, KEY))
                if self._disk:
                    self._disk.release(flight.disk_spaces)
            if not (flight.landed and flight.disk_spaces):
                released += flight.spaces
            for waiter in flight.waiters:
                waiter.left -= 1
                if (not waiter.left or (error and waiter.wakes_on_error)) and not waiter.woken.done():
                    waiter.woken.set_result(None)
        self._ram.note_arrived(arrived)
        if released:
            self._ram.release(released)

    async def _read(self, flight: Flight, reads: DiskReads) -> None:
        """A read that fails leaves a hole in both tiers, which its reader then fetches."""
        assert self._disk is not None
        outcomes, damaged = await self._disk.read(reads)
        if not outcomes.all():
            self._ram.pool.extents.discard(np.frombuffer(flight.keys, KEY)[~outcomes])
            flight.source.meter(flight.reason.purpose).add(Usage(corrupt_reads=damaged))
        flight.landed = True
