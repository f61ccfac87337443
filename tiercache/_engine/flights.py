"""Loads into RAM, from disk, from the store, or from a client that has derived the bytes.

Room is taken, and its extents enter the RAM index, before a load starts. Whoever looks for those
bytes meanwhile finds the flight and waits for it, so each range is loaded once however many ask.
Nothing here awaits between looking at an index and changing it.
"""

import asyncio
import functools
import itertools
import logging
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tiercache._base.ranges import Flags, Ints, Ranges, ints, starts_of
from tiercache._base.rules import MAX_GET_BYTES
from tiercache._base.units import MIB
from tiercache._cost.usage import Usage
from tiercache._engine.catalog import Catalog
from tiercache._engine.context import ObjectSource
from tiercache._engine.fetchers import Fetchers
from tiercache._fetch.limiter import Limiter, Priority, Ticket
from tiercache._protocol.segments import PAGE_BYTES
from tiercache._tiers.disk import DiskTier, DiskWrite
from tiercache._tiers.disk_reads import STRIDE, DiskReads
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import EXTENT, KEY, Extents, Found, make_keys, pack_extent
from tiercache._tiers.pool import Holds, Space
from tiercache._tiers.ram import RamTier
from tiercache._tiers.tenants import UNPLANNED, Tenants
from tiercache.errors import NotFoundError, ObjectChangedError, TiercacheError

log = logging.getLogger("tiercache")

_DISK_FLIGHT_BYTES = 8 * MIB
_DISK_BACKLOG = 16
# Each takes a few KB of the interpreter's allowance, however small its range is.
_MAX_FLIGHTS = 4096
FROM_DISK = 1


@dataclass(slots=True)
class Reason:
    """Why bytes are loaded.

    Extents are marked with `token`, so that the reader they were loaded for counts them as a miss.
    With holds, each range's tag says until which step its segments are needed.
    """

    priority: Priority
    purpose: str
    token: int
    ram_precedence: Precedence
    disk_precedence: Precedence = Precedence.KEEP
    ram_holds: Holds | None = None
    disk_holds: Holds | None = None
    is_planned: bool = False
    is_exact: bool = False
    fetched_bytes: int = 0


@dataclass(slots=True, eq=False)
class Flight:
    id: int
    source: ObjectSource
    reason: Reason
    keys: bytearray = field(default_factory=bytearray)
    """Those of its extents in RAM, end to end."""
    spaces: list[Space] = field(default_factory=list)
    disk_spaces: list[Space] = field(default_factory=list)
    queue: tuple[Limiter, Ticket] | None = None
    task: "asyncio.Task[None]" = field(init=False)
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


class Flights:
    def __init__(self, ram: RamTier, disk: DiskTier | None, tenants: Tenants, fetchers: Fetchers, catalog: Catalog):
        self._ram, self._disk, self._tenants = ram, disk, tenants
        self._fetchers, self._catalog = fetchers, catalog
        self.active: dict[int, Flight] = {}
        self.max_bytes = min(MAX_GET_BYTES, ram.size_bytes // 8)
        self._ids = itertools.count()
        self._store_bytes = self._disk_flights = 0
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

    def urge(self, flight: Flight) -> None:
        flight.awaited = True
        if flight.queue:
            flight.queue[0].promote(flight.queue[1])

    def cancel(self, reasons: Sequence[Reason] | None = None) -> None:
        """Drop the queued fetches for these reasons that nobody waits for; with None, every fetch."""
        for flight in self.active.values():
            ours = reasons is None or any(flight.reason is reason for reason in reasons)
            if flight.queue and ours and (reasons is None or not (flight.awaited or flight.queue[1].admitted)):
                flight.task.cancel()

    def from_store(self, source: ObjectSource, gets: Ranges, reason: Reason) -> int:
        """Start a GET for each range, which no tier may hold. Returns how many found room."""
        digests, started = source.digests(gets.rows).tobytes(), 0
        # Leave room for disk reads while a store hangs, and for demand while prefetch queues.
        limit_bytes = self._ram.pool.capacity_bytes * (3 if reason.priority is Priority.DEMAND else 2) // 4
        disk, most = self._disk, _MAX_FLIGHTS * (2 if reason.priority is Priority.DEMAND else 1)
        columns = (gets.rows.tolist(), gets.offsets.tolist(), gets.lengths.tolist(), gets.tags.tolist())
        for row, offset, length, until in zip(*columns, strict=True):
            if len(self.active) >= most or (self._store_bytes and self._store_bytes + length > limit_bytes):
                break
            flight = self._flight(source, reason)
            disk_spaces = disk.append(source.tenant, length, reason.disk_precedence) if disk else None
            if disk_spaces is None:
                disk = None  # asking again would cost another search for victims
            digest = digests[16 * started : 16 * started + 16]
            precedence = reason.ram_precedence if disk_spaces is None else max(reason.ram_precedence, Precedence.STAGE)
            if (spaces := self._ram.append(source.tenant, length, precedence, bool(disk_spaces), False)) is None:
                if disk and disk_spaces:
                    disk.pool.give_back(disk_spaces)
                break
            hold(reason.ram_holds, spaces, until)
            start = offset
            for space in spaces:
                self._add_extent(flight, _key(digest, start), space, reason.token << 1)
                start += space.length
            self._ram.note_name(spaces, name := source.object_name(row, digest))
            if disk_spaces:
                flight.disk_spaces = disk_spaces
                hold(reason.disk_holds, disk_spaces, until)
            if source.tenant.name == UNPLANNED:
                self._tenants.note_miss(source.tenant, hash((digest, offset)))
            self._store_bytes += length
            flight.queue = self._fetchers[source.origin(row)].limiter, Ticket(reason.priority, length)
            self._launch(flight, self._fetch(flight, row, digest, offset, name))
            started += 1
        self._publish()
        return started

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
        flight, extents = self._flight(source, reason), np.empty(len(which), EXTENT)
        extents["address"], extents["length"], extents["flight"] = addresses, lengths, flight.id
        extents["generation"] = self._ram.pool.segments.generations[addresses // stride]
        # Bytes fetched for this same reader are still a miss after a detour over the disk.
        marks = on_disk["mark"]
        extents["mark"] = np.where(marks >> 1 == reason.token, marks, reason.token << 1 | FROM_DISK)
        if reason.ram_holds is not None:
            np.maximum.at(reason.ram_holds.until, addresses // stride, pieces.tags[which])
        flight.spaces, flight.keys = spaces, bytearray(make_keys(digests, offsets).tobytes())
        self._new_keys += flight.keys
        self._new_extents += extents.tobytes()
        disk_keys, arena = make_keys(digests, offsets - skipped), self._ram.map
        self._launch(flight, self._read(flight, DiskReads(disk_keys, on_disk, skipped, lengths, addresses, arena)))
        return True

    def from_memory(self, source: ObjectSource, writes: Sequence[DiskWrite]) -> Flight:
        """Start copying bytes into spaces that were taken for them in RAM. Each write has one view."""
        flight = self._flight(source, Reason(Priority.DEMAND, "demand", 0, Precedence.STAGE))
        for write in writes:
            self._add_extent(flight, write.key, write.space, write.mark)
            self._ram.note_name([write.space], write.name)

        def fill() -> None:
            for write in writes:
                np.asarray(self._ram.view(write.space))[:] = np.asarray(write.views[0])  # NumPy releases the GIL
            flight.landed = True

        self._launch(flight, asyncio.to_thread(fill))
        self._publish()
        return flight

    def _flight(self, source: ObjectSource, reason: Reason) -> Flight:
        return Flight(next(self._ids) % 0xFFFFFFFF + 1, source, reason)

    def _add_extent(self, flight: Flight, key: bytes, space: Space, mark: int) -> None:
        flight.spaces.append(space)
        flight.keys += key
        self._new_keys += key
        self._new_extents += pack_extent(space.address, space.length, space.generation, mark, flight.id)

    def _publish(self) -> None:
        if self._new_keys:
            self._ram.pool.extents.insert(np.frombuffer(self._new_keys, KEY), np.frombuffer(self._new_extents, EXTENT))
            self._new_keys, self._new_extents = bytearray(), bytearray()

    def _launch(self, flight: Flight, work: Coroutine[None, None, None]) -> None:
        self.active[flight.id] = flight
        self._disk_flights += flight.queue is None
        flight.task = asyncio.create_task(work)
        # A callback, not `finally`: a task cancelled before its first step runs none of its code.
        flight.task.add_done_callback(functools.partial(self._ended, flight))

    def _ended(self, flight: Flight, task: "asyncio.Task[None]") -> None:
        del self.active[flight.id]
        self._disk_flights -= flight.queue is None
        if flight.queue:
            self._store_bytes -= flight.queue[1].size_bytes
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            flight.error = error
            if not isinstance(error, TiercacheError):
                log.error("a load failed unexpectedly", exc_info=error)
        if flight.landed:
            self._ram.note_arrived(flight.spaces)
        else:
            self._ram.pool.extents.discard(np.frombuffer(flight.keys, KEY))
            if self._disk:
                self._disk.release(flight.disk_spaces)
        if not (flight.landed and flight.disk_spaces):
            self._ram.release(flight.spaces)

    async def _fetch(self, flight: Flight, row: int, digest: bytes, offset: int, name: bytes) -> None:
        assert flight.queue is not None
        source, reason, ticket = flight.source, flight.reason, flight.queue[1]
        info, origin = source.table[row], source.origin(row)
        views = [self._ram.view(space) for space in flight.spaces]
        try:
            meter, timeout_seconds = source.meter(reason.purpose), source.caller.timeout_seconds
            await self._fetchers[origin].read(origin, info, offset, views, ticket, meter, timeout_seconds)
        except (ObjectChangedError, NotFoundError):
            self._catalog.forget(origin, info.url)
            raise
        flight.landed = True
        reason.fetched_bytes += ticket.size_bytes
        if self._disk and flight.disk_spaces:
            writes = []
            parts = _cut(views, [space.length for space in flight.disk_spaces])
            for space, part in zip(flight.disk_spaces, parts, strict=True):
                writes.append(DiskWrite(_key(digest, offset), space, part, source.tenant, reason.token << 1, name))
                offset += space.length
            writes[-1].done = functools.partial(self._ram.release, flight.spaces)
            self._disk.write(writes)

    async def _read(self, flight: Flight, reads: DiskReads) -> None:
        """A read that fails leaves a hole in both tiers, which its reader then fetches."""
        assert self._disk is not None
        outcomes, damaged = await self._disk.read(reads)
        if not outcomes.all():
            self._ram.pool.extents.discard(np.frombuffer(flight.keys, KEY)[~outcomes])
            flight.source.meter(flight.reason.purpose).add(Usage(corrupt_reads=damaged))
        flight.landed = True


def hold(holds: Holds | None, spaces: Sequence[Space], until: int) -> None:
    if holds is not None:
        for space in spaces:
            holds.until[space.slot] = max(until, holds.until[space.slot])
