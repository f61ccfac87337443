"""The read path: RAM, else disk, else the store.

A read is served in parts. It takes room for as much as it can, waits for those loads, and lends
whatever is ready to the client. It pins nothing while it waits for room, so reads cannot deadlock,
and a read larger than RAM simply takes more parts.
"""

import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._base.rules import TIGHT_GAP_BYTES
from tiercache._base.units import KIB
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Counting, Usage
from tiercache._engine.accounting import ReadCounter
from tiercache._engine.activity import CurrentWait
from tiercache._engine.context import ObjectSource, Waits
from tiercache._engine.flights import Flight
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.reasons import Reason
from tiercache._tiers.disk_reads import locations_in
from tiercache._tiers.extents import Found, make_keys
from tiercache._tiers.tenants import UNPLANNED

_BLOCK_BYTES = 64 * KIB
_LEASE_SECONDS = 2.0
_DISK_REST_SECONDS = 10.0


@dataclass(slots=True)
class Part:
    """Pieces of the arena. `positions` say where they belong in the request's ranges laid end to end."""

    positions: Ints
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


def _positions(request: Ranges, pieces: Ranges) -> Ints:
    """Return where pieces of a request belong in its ranges laid end to end."""
    positions: Ints = (starts_of(request.lengths)[:-1] - request.offsets)[pieces.tags] + pieces.offsets
    return positions


def _cause(flights: Iterable[Flight]) -> str:
    return "store" if any(flight.download for flight in flights) else "disk"


class Reads:
    def __init__(self, tiers: Hierarchy, prices: Prices) -> None:
        self._tiers, self._prices = tiers, prices
        self._leases: dict[object, tuple[float, Reader]] = {}

    async def read(self, source: ObjectSource, request: Ranges, reason: Reason, reader: Reader) -> None:
        """Give the reader every byte of `request`, whose tags number its ranges, and then or with them a `last` part.

        Of derived data it gives only what the tiers have.
        """
        tiers, todo = self._tiers, request.nonempty()
        counter = ReadCounter(
            tiers.tenants, self._prices, source, request, reason, reader.counting, reader.tokens, reader.served
        )
        while len(todo):
            tiers.tenants.note_use(source.tenant, 0, time.time())
            found = source.find(tiers.ram.pool, todo)
            if not len(found.holes) and tiers.flights.pending(found.extents) is None:  # all of it is in RAM
                todo = found.holes
            elif on_disk := reader.read_disk and tiers.left_on_disk(source, found.holes):  # the client reads the disk
                if await self._have_read(source, request, on_disk, reader):
                    counter.count(on_disk, is_on_disk=True)
                    todo = Ranges.join(found.pieces, on_disk.holes)
                continue
            else:  # RAM is filled from the disk, or else from the store
                found, todo = await self._fill(source, todo, found, reason, reader)
            if len(found.pieces):
                counter.count(found)
                await self._lend(source, request, found, reader, is_last=not len(todo))
                if not len(todo):
                    return
        await reader.lend(Part(todo.offsets, todo.offsets, todo.lengths, last=True))

    async def _have_read(self, source: ObjectSource, request: Ranges, found: Found, reader: Reader) -> bool:
        """Have the client read these pieces from disk, and say whether they verified.

        After a failure its reads go through RAM for a while, where the daemon finds out what is damaged.
        """
        assert self._tiers.disk is not None
        assert reader.read_disk is not None
        started, pieces = time.monotonic(), found.pieces
        keys = make_keys(source.digests(pieces.rows), pieces.offsets - found.skipped)
        table = locations_in(keys, found.extents, found.skipped, pieces.lengths)
        if not (has_held := await reader.read_disk(self._tiers.disk.directory_fd, _positions(request, pieces), table)):
            source.caller.reads_disk_from = time.monotonic() + _DISK_REST_SECONDS
        reader.waits.own_disk += time.monotonic() - started
        return has_held

    async def _lend(self, source: ObjectSource, request: Ranges, found: Found, reader: Reader, is_last: bool) -> None:
        """Lend pieces of RAM, which stay pinned until the client releases them."""
        ram, lease, addresses = self._tiers.ram, object(), found.addresses
        slots = addresses // ram.pool.stride
        ram.pool.touch(slots, source.tenant)
        if source.tenant.name == UNPLANNED:  # such as of a warmed dataset, which is then in use
            self._tiers.note_borrowing(slots)
        ram.pin(slots)
        self._leases[lease] = time.monotonic(), reader
        try:
            await reader.lend(Part(_positions(request, found.pieces), addresses, found.pieces.lengths, is_last))
        finally:
            del self._leases[lease]
            ram.unpin(slots)

    async def _fill(
        self, source: ObjectSource, todo: Ranges, found: Found, reason: Reason, reader: Reader
    ) -> tuple[Found, Ranges]:
        """Bring some more of `todo` into RAM. Returns what is then ready there, and what is still to do."""
        tiers = self._tiers
        if source.is_derived and len(found.holes):  # the store has none of it
            found.holes = source.find(tiers.disk.pool, found.holes).pieces if tiers.disk else todo[:0]
            todo = Ranges.join(found.pieces, found.holes)
        if len(found.holes) or tiers.flights.pending(found.extents) is not None:
            found = await self._load(source, todo, found, reason, reader)
        todo = found.holes
        if (pending := tiers.flights.pending(found.extents)) is not None:
            todo, found = Ranges.join(found.pieces[pending], todo), found.only(~pending)
        return found, todo[np.lexsort((todo.offsets, todo.tags))]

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
            self._tiers.flights.urge(loading := flights)
            while loading:
                await self._tiers.flights.wait(loading, wakes_on_error=True)
                for flight in loading:
                    if flight.error and source.caller.shares(flight.error, flight.source.caller):
                        raise flight.error
                loading = [flight for flight in loading if flight.id in self._tiers.flights.active]
        finally:
            ram.unpin(slots)
            if _cause(flights) == "store":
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
