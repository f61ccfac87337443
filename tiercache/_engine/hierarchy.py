"""RAM over disk over the store: what each lacks, and how much may pass through."""

import itertools
import time
from collections.abc import Callable

import numpy as np

from tiercache._base import rules
from tiercache._base.ranges import Ints, Ranges
from tiercache._engine.context import ObjectSource
from tiercache._engine.flights import Flights
from tiercache._engine.reasons import MAX_TOKEN, Reason
from tiercache._tiers import pins
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.disk_reads import STRIDE
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import Found
from tiercache._tiers.pool import Pool
from tiercache._tiers.ram import RamTier
from tiercache._tiers.tenants import UNPLANNED, Tenant, Tenants


class Hierarchy:
    def __init__(self, tenants: Tenants, ram: RamTier, disk: DiskTier | None, flights: Flights) -> None:
        self.tenants, self.ram, self.disk, self.flights = tenants, ram, disk, flights
        self.pools: list[Pool] = [ram.pool, disk.pool] if disk else [ram.pool]
        for pool in self.pools:
            pool.copies_yield = flights.fleet is not None
        self._tokens = itertools.count()
        self._kept_bytes: dict[tuple[Pool, Tenant], int] = {}

    def new_token(self) -> int:
        return next(self._tokens) % MAX_TOKEN + 1

    @property
    def disk_bytes(self) -> int:
        return self.disk.pool.capacity_bytes if self.disk else 0

    @property
    def is_loading(self) -> bool:
        """Whether some RAM is pinned, by a load, a write or a lease, and so will soon be free to take."""
        return bool(self.ram.pool.segments.pins.any())

    def capacity_for(self, pool: Pool, tenant: Tenant) -> int:
        """The room in a tier, less what is pinned or waits for a job there, as of the last `review_kept`."""
        if not self.tenants.kept:
            return pool.capacity_bytes
        if (pool, tenant) not in self._kept_bytes:
            tenants, segments, now = self.tenants, pool.segments, time.time()
            others = [
                other.id
                for other in tenants.kept
                if not other.overlaps(tenant) and (other.pinned_until > now or tenants.is_waiting(other, tenant, now))
            ]
            is_kept = np.isin(segments.tenants, others) & ~segments.copies
            self._kept_bytes[pool, tenant] = int(segments.sizes[is_kept].sum())
        return max(0, pool.capacity_bytes - self._kept_bytes[pool, tenant])

    def review_kept(self) -> None:
        """Call this about once a second, and when a dataset is pinned, warmed or evicted."""
        self.tenants.expire(time.time())
        self._kept_bytes.clear()

    def save_datasets(self) -> None:
        """Have pins and the waits of warmed data outlive the daemon."""
        self.review_kept()
        if self.disk:
            pins.save(self.tenants, self.cached_tenants(), self.disk.directory)

    def cached_tenants(self) -> set[Tenant]:
        """Return the tenants that have a segment in some tier."""
        owners = (pool.segments.tenants[pool.segments.generations > 0].tolist() for pool in self.pools)
        return {self.tenants.all[number] for number in set(itertools.chain(*owners))}

    def fits(self, tenant: Tenant) -> bool:
        """Say whether a tier holds what this node reads of a dataset, and what it keeps of the rest for its peers."""
        needed_bytes, fleet = tenant.working_bytes, self.flights.fleet
        if fleet and fleet.peers:
            needed_bytes += max(0, tenant.size_bytes - needed_bytes) // len(fleet.peers)
        return needed_bytes <= max(self.capacity_for(pool, tenant) for pool in self.pools)

    def transit_bytes(self, tenant: Tenant) -> int:
        roomy = self.fits(tenant) and tenant.name != UNPLANNED
        return rules.transit_bytes(self.ram.pool.capacity_bytes, self.disk_bytes, roomy)

    def note_borrowing(self, ram_slots: Ints) -> None:
        for owner in set(self.ram.pool.segments.tenants[ram_slots].tolist()):
            self.tenants.note_use(self.tenants.all[owner], 0, time.time())

    def missing(self, source: ObjectSource, ranges: Ranges) -> Ranges:
        """The parts of `ranges` that no tier holds or is loading."""
        for pool in self.pools:
            ranges = source.find(pool, ranges).holes
        return ranges

    def left_on_disk(self, source: ObjectSource, holes: Ranges) -> Found | None:
        """Return those of RAM's `holes` that the client should read from disk itself, if any.

        A sample that RAM would hold only until it is read gains nothing by passing through it: that costs a second
        copy, and has one process read for the whole node.
        """
        tenant, ram = source.tenant, self.ram.pool
        if (
            self.disk is None
            or time.monotonic() < source.caller.reads_disk_from
            or source.is_derived
            or tenant.name == UNPLANNED
            # A disk that is too small recycles its segments, so a planned read may be gone before its turn.
            or not ram.capacity_bytes < tenant.working_bytes <= self.capacity_for(self.disk.pool, tenant)
            or holes.total_bytes < rules.SMALL_READ_BYTES * max(1, len(holes))
            or ram.room_bytes(tenant, Precedence.KEEP, True, 0)
        ):
            return None
        found = source.find(self.disk.pool, holes)
        self.disk.pool.touch(found.extents["address"] // STRIDE, tenant)
        return found if len(found.pieces) else None

    def load(self, source: ObjectSource, holes: Ranges, reason: Reason, widen: Callable[[Ranges], Ranges]) -> bool:
        """Start loading holes of the RAM tier. False if some of them found no room.

        `widen` turns what must come from the store into the disjoint ranges worth fetching.
        """
        if self.disk:
            found = source.find(self.disk.pool, holes.coalesced().cut(self.flights.max_bytes))
            if len(found.pieces) and not self.flights.from_disk(source, found, reason):
                return False
            holes = found.holes
        if not len(holes) or source.is_derived:
            return True
        wanted = widen(holes)
        gets = self.flights.as_gets(source, wanted if wanted.equals(holes) else self.missing(source, wanted), reason)
        return self.flights.from_store(source, gets, reason) == len(gets)
