"""The read path: RAM, else disk, else the store.

A read is served in parts. It takes room for as much as it can, waits for those loads, and lends
whatever is ready to the client. It pins nothing while it waits for room, so reads cannot deadlock,
and a read larger than RAM simply takes more parts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._base.rules import TIGHT_GAP_BYTES
from tiercache._base.units import KIB
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Counting, Usage
from tiercache._engine.activity import CurrentWait
from tiercache._engine.context import ObjectSource, Waits
from tiercache._engine.direct import left_on_disk
from tiercache._engine.flights import FROM_DISK, Flight, Reason
from tiercache._engine.hierarchy import Hierarchy
from tiercache._tiers.disk_tables import table_of
from tiercache._tiers.extents import Found
from tiercache._tiers.tenants import UNPLANNED

_BLOCK_BYTES = 64 * KIB
_LEASE_SECONDS = 2.0
_DISK_REST_SECONDS = 10.0


@dataclass(slots=True)
class Part:
    """Pieces of the arena. `places` are their positions in the request's ranges laid end to end."""

    places: Ints
    addresses: Ints
    lengths: Ints
    last: bool


@dataclass(slots=True)
class Reader:
    """One client's end of a read.

    `lend` returns once the client has let go of the part. `revoke` cuts the client off, so that
    it knows not to trust what it copied. Bytes marked with one of `tokens` were loaded for it.
    `read_disk` has the client read pieces from the directory of segments, and says whether all of them verified.
    """

    lend: Callable[[Part], Awaitable[None]]
    revoke: Callable[[], None]
    waits: Waits
    served: Usage
    tokens: tuple[int, ...] = ()
    counting: Counting = Counting.SERVED
    read_disk: Callable[[int, Ints, Ints], Awaitable[bool]] | None = None
    current: CurrentWait = field(default_factory=CurrentWait)


def _cause(flights: Iterable[Flight]) -> str:
    return "store" if any(flight.queue for flight in flights) else "disk"


class Reads:
    def __init__(self, tiers: Hierarchy, prices: Prices) -> None:
        self._tiers, self._prices = tiers, prices
        self._leases: dict[object, tuple[float, Reader]] = {}

    async def read(self, source: ObjectSource, request: Ranges, reason: Reason, reader: Reader) -> None:
        """Lend every byte of `request`, whose tags are its positions. The final part says that it is.

        Of derived blocks it lends only what the tiers have.
        """
        tiers, ram = self._tiers, self._tiers.ram
        places = starts_of(request.lengths)[:-1] - request.offsets
        todo = request.nonempty()
        if not len(todo):
            await reader.lend(Part(places[:0], places[:0], places[:0], True))
        while len(todo):
            tiers.tenants.note_use(source.tenant, 0, time.time())
            found = source.find(ram.pool, todo)
            if len(found.holes) and (rest := await self._read_disk(source, request, found, reason, reader)) is not None:
                todo = Ranges.join(found.pieces, rest)
                if not len(todo):
                    await reader.lend(Part(places[:0], places[:0], places[:0], True))
                continue
            if source.is_derived and len(found.holes):
                on_disk = source.find(tiers.disk.pool, found.holes).pieces if tiers.disk else todo[:0]
                todo = Ranges.join(found.pieces, on_disk)
                if not len(todo):
                    await reader.lend(Part(places[:0], places[:0], places[:0], True))
                found.holes = on_disk
            pending = tiers.flights.pending(found.extents)
            if len(found.holes) or pending is not None:
                found = await self._load(source, todo, found, reason, reader)
                pending = tiers.flights.pending(found.extents)
            todo = found.holes
            if pending is not None:
                todo, found = Ranges.join(found.pieces[pending], todo), found.only(~pending)
            if len(found.pieces):
                self._count(source, request, found.pieces, found.extents["mark"], reason, reader)
                self._touch(source, found)
                part_places = places[found.pieces.tags] + found.pieces.offsets
                await self._lend(Part(part_places, found.addresses, found.pieces.lengths, not len(todo)), reader)
            if len(todo):
                todo = todo[np.lexsort((todo.offsets, todo.tags))]

    async def _read_disk(
        self, source: ObjectSource, request: Ranges, in_ram: Found, reason: Reason, reader: Reader
    ) -> Ranges | None:
        """Have the client read some of RAM's holes from disk. Returns the holes that are left, if it did."""
        disk, holes, started = self._tiers.disk, in_ram.holes, time.monotonic()
        if not (disk and reader.read_disk and (found := left_on_disk(self._tiers, source, holes))):
            return None
        pieces = found.pieces
        places = starts_of(request.lengths)[pieces.tags] - request.offsets[pieces.tags] + pieces.offsets
        if await reader.read_disk(disk.directory_fd, places, table_of(found, source.digests(pieces.rows))):
            # Bytes fetched for this same reader are still a miss.
            is_own = np.isin(found.extents["mark"] >> 1, [reason.token, *reader.tokens])
            marks = np.where(is_own, found.extents["mark"], reason.token << 1 | FROM_DISK)
            self._count(source, request, pieces, marks, reason, reader)
        else:  # the daemon's own reads find out what is damaged
            source.caller.reads_disk_from, found.holes = time.monotonic() + _DISK_REST_SECONDS, holes
        reader.waits.own_disk += time.monotonic() - started
        return found.holes

    async def _lend(self, part: Part, reader: Reader) -> None:
        ram, lease = self._tiers.ram, object()
        slots = part.addresses // ram.pool.stride
        ram.pin(slots)
        self._leases[lease] = time.monotonic(), reader
        try:
            await reader.lend(part)
        finally:
            del self._leases[lease]
            ram.unpin(slots)

    async def _load(self, source: ObjectSource, todo: Ranges, found: Found, reason: Reason, reader: Reader) -> Found:
        """Load some of the holes, wait for what is on its way, and look again."""
        tiers, ram = self._tiers, self._tiers.ram
        if len(found.holes):
            present = found.addresses // ram.pool.stride
            ram.pin(present)  # not to be evicted for the holes beside them
            try:
                holes = found.holes.cut(tiers.flights.max_bytes).split_at(tiers.transit_bytes(source.tenant) // 2)[0]
                tiers.load(source, holes, reason, lambda missing: self._widen(source, missing, reason))
            finally:
                ram.pool.segments.pins[present] -= 1
            found = source.find(ram.pool, todo)
        flights = [flight for flight in map(tiers.flights.active.get, set(found.extents["flight"].tolist())) if flight]
        if flights:
            with reader.current.on(_cause(flights)):
                await self._wait(source, flights, reader.waits)
        elif not len(found.pieces):
            with reader.current.on(_cause(tiers.flights.active.values())):  # loads under way take up the room
                await self.wait_for_room()
        else:
            return found
        return source.find(ram.pool, todo)

    async def _wait(self, source: ObjectSource, flights: list[Flight], waits: Waits) -> None:
        ram, started = self._tiers.ram, time.monotonic()
        slots = np.array([space.slot for flight in flights for space in flight.spaces])
        ram.pin(slots)  # what lands first must not be evicted before the rest has
        try:
            for flight in flights:
                self._tiers.flights.urge(flight)
            for flight in flights:
                if flight.id in self._tiers.flights.active:
                    await asyncio.wait([flight.task])
                if flight.error and source.caller.shares(flight.error, flight.source.caller):
                    raise flight.error
        finally:
            ram.unpin(slots)
            if any(flight.queue for flight in flights):
                waits.store += time.monotonic() - started
            else:
                waits.disk += time.monotonic() - started

    async def wait_for_room(self) -> None:
        """Wait for RAM to be unpinned, and take it from clients that have stopped."""
        self.revoke_stale_leases()
        await self._tiers.ram.unpinned(0.25)

    def revoke_stale_leases(self) -> None:
        """Cut off the clients that have held a lease too long. They read again when they wake."""
        now = time.monotonic()
        for since, reader in list(self._leases.values()):
            if now - since > _LEASE_SECONDS:
                reader.revoke()

    def _widen(self, source: ObjectSource, missing: Ranges, reason: Reason) -> Ranges:
        """Fetch a little more than was asked, unless the surplus would be evicted and fetched again."""
        if reason.is_exact:
            return missing.coalesced()
        gap_bytes = source.rate(self._prices, int(missing.rows[0])).gap_bytes
        if source.tenant.name != UNPLANNED and (reason.is_planned or not self._tiers.fits(source.tenant)):
            return missing.coalesced(min(gap_bytes, TIGHT_GAP_BYTES))
        gap_bytes = min(gap_bytes, self._tiers.flights.max_bytes // 4)
        block_bytes = min(_BLOCK_BYTES, 1 << max(0, gap_bytes.bit_length() - 1))
        return missing.aligned(block_bytes, source.table.sizes[missing.rows]).coalesced(gap_bytes - block_bytes)

    def _touch(self, source: ObjectSource, found: Found) -> None:
        slots = found.extents["address"] // self._tiers.ram.pool.stride
        self._tiers.ram.pool.touch(slots, source.tenant)
        if source.tenant.name == UNPLANNED:  # such as of a warmed dataset, which is then in use
            self._tiers.note_borrowing(slots)

    def _count(
        self, source: ObjectSource, request: Ranges, pieces: Ranges, marks: NDArray[Any], reason: Reason, reader: Reader
    ) -> None:
        size_bytes = pieces.total_bytes
        if reader.counting is Counting.SERVED:
            source.tenant.clock += size_bytes
        self._tiers.tenants.note_use(source.tenant, size_bytes, time.time())
        if reason.purpose == "indexing" or reader.counting is Counting.UNCOUNTED:
            return
        first = pieces.offsets == request.offsets[pieces.tags]
        reads = int(np.count_nonzero(first))
        rate = source.rate(self._prices, int(pieces.rows[0]))
        usage = Usage(
            ram_bytes=size_bytes,
            ram_reads=reads,
            baseline_usd=reads * rate.get_usd + size_bytes * rate.byte_usd,
        )
        missed = marks >> 1 == reason.token
        for token in reader.tokens:
            missed |= marks >> 1 == token
        if missed.any():
            disk = missed & (marks & FROM_DISK > 0)
            origin = missed & ~disk
            usage.disk_bytes, usage.origin_bytes = (
                int(pieces.lengths[disk].sum()),
                int(pieces.lengths[origin].sum()),
            )
            usage.disk_reads, usage.origin_reads = int((first & disk).sum()), int((first & origin).sum())
            usage.ram_bytes -= usage.disk_bytes + usage.origin_bytes
            usage.ram_reads -= usage.disk_reads + usage.origin_reads
        if reader.counting is Counting.REPEATED:
            usage = Usage(origin_bytes=usage.origin_bytes, origin_reads=usage.origin_reads)
        elif self._tiers.tenants.kept:
            url = source.table.urls[0 if source.is_derived else pieces.rows[0]]
            self._tiers.tenants.note_hits(url, size_bytes - usage.origin_bytes)
        reader.served.add(usage)
        source.meter("demand").add(usage)
