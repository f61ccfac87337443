"""Spares: small derived values, such as an image's pixels, that only ever use room that nothing else wants.

Whoever asks for a spare has its source bytes in hand, and can do without it. So nobody claims one or waits for one,
no plan or ledger knows of them, and there is no table of them: each request names its own.
"""

import asyncio
import mmap
import os
import time

import numpy as np
import xxhash

from tiercache._base.ranges import Flags, Ints, Ranges, starts_of
from tiercache._cost.meter import Meter
from tiercache._engine.context import ObjectSource
from tiercache._engine.flights import Reason
from tiercache._engine.hierarchy import Hierarchy
from tiercache._fetch.limiter import Priority
from tiercache._tiers.disk import DiskWrite
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import EXTENT, Digests, make_keys
from tiercache._tiers.pool import Pool, Space
from tiercache._tiers.tenants import SPARE_PREFIX, Tenant

# The pages of a client's file count as the daemon's while it has them mapped.
_OFFERS_AT_ONCE = 4
_STAGING_SHARE = 16
_STAGING_SECONDS = 0.2
_STUCK_SECONDS = 5.0


class SpareSource(ObjectSource):
    """Its rows are one request's spares, each made from one of the `parent`'s objects.

    A spare's digest shares its first half with its object's, so evicting the object finds it too.
    """

    is_derived = True

    def __init__(self, parent: ObjectSource, tenant: Tenant, objects: Ints, names: Ints, sizes: Ints) -> None:
        parent.check(Ranges.of(objects, 0 * objects, 0 * objects))
        super().__init__(parent.table, tenant, [], parent.caller)
        self.parent, self._sizes, self._digests = parent, sizes, parent.digests(objects)
        self._digests[:, 1] ^= names.view(np.uint64)
        self._objects = objects

    @property
    def sizes(self) -> Ints:
        return self._sizes

    def digests(self, rows: Ints) -> Digests:
        return self._digests.take(rows, axis=0)

    def object_names(self, rows: Ints) -> list[bytes]:
        return [self.parent.object_name(self._objects[row], self._digests[row].tobytes()) for row in rows.tolist()]

    def meter(self, purpose: str) -> Meter:
        return self.parent.meter(purpose)

    def whole(self, rows: Ints) -> Ranges:
        return Ranges(rows, 0 * rows, self._sizes[rows], rows)


class Spares:
    def __init__(self, tiers: Hierarchy) -> None:
        self._tiers = tiers
        self._arriving: set[bytes] = set()
        self._turns = asyncio.Semaphore(_OFFERS_AT_ONCE)
        self._started_at: dict[asyncio.Task[None], float] = {}

    def source(self, parent: ObjectSource, recipe: str, objects: Ints, names: Ints, sizes: Ints) -> SpareSource:
        """The spares of one dataset and recipe are a tenant of their own, whose clock counts their sources' bytes."""
        dataset, tenants = parent.tenant, self._tiers.tenants
        tenant = tenants.named(SPARE_PREFIX + xxhash.xxh3_64_hexdigest(ascii((dataset.name, recipe)).encode()))
        tenant.epoch_bytes[dataset] = max(dataset.working_bytes, tenant.epoch_bytes.get(dataset, 0))
        tenants.note_use(tenant, 0, time.time())
        return SpareSource(parent, tenant, objects, names, sizes)

    async def stage(self, source: SpareSource, ranges: Ranges, reason: Reason) -> tuple[Flags, Flags]:
        """Start bringing ranges from disk. Returns which are in RAM or on their way, and which no tier has.

        Where other reads have all the room, it waits a little for some.
        """
        deadline = time.monotonic() + _STAGING_SECONDS
        while True:
            ready, absent = self._stage(source, ranges, reason)
            if ready.any() or absent.all() or not self._tiers.is_loading or time.monotonic() > deadline:
                return ready, absent
            await self._tiers.ram.unpinned(_STAGING_SECONDS)

    def _stage(self, source: SpareSource, ranges: Ranges, reason: Reason) -> tuple[Flags, Flags]:
        tiers, ram = self._tiers, self._tiers.ram
        found = source.find(ram.pool, ranges)
        holes, absent = found.holes, np.zeros(len(ranges), bool)
        if len(holes):
            absent[(source.find(tiers.disk.pool, holes).holes if tiers.disk else holes).tags] = True
        if len(on_disk := holes[~absent[holes.tags]]):
            present = found.addresses // ram.pool.stride
            ram.pin(present)  # not to be evicted for the holes beside them
            try:
                now = on_disk[on_disk.tags.argsort()].split_at(ram.pool.capacity_bytes // _STAGING_SHARE)[0]
                tiers.load(source, now, reason, lambda missing: missing)
            finally:
                ram.pool.segments.pins[present] -= 1
            holes = source.find(ram.pool, ranges).holes
        ready = np.ones(len(ranges), bool)
        ready[holes.tags] = False
        return ready, absent

    def new_reason(self) -> Reason:
        return Reason(Priority.DEMAND, "demand", self._tiers.new_token(), Precedence.STAGE)

    def room_bytes(self, source: SpareSource) -> int:
        """How much more of these spares some tier would keep. None would while a disk holds the offers up."""
        if self._started_at and time.monotonic() - min(self._started_at.values()) >= _STUCK_SECONDS:
            return 0
        return max(self._room_bytes(pool, source) for pool in self._tiers.pools)

    def _room_bytes(self, pool: Pool, source: SpareSource, is_copy: bool = False) -> int:
        """Room that the datasets in use have yet to fill is not spare."""
        tiers = self._tiers
        if tiers.disk and pool is tiers.disk.pool and not tiers.disk.is_writable:
            return 0
        in_use = {source.parent.tenant, *(tenant for tenant in tiers.tenants.all if tenant.epoch_bytes)}
        owed_bytes = sum(
            max(0, tenant.working_bytes - pool.bytes_of(tenant)) for tenant in in_use if tenant.working_bytes
        )
        return pool.room_bytes(source.tenant, Precedence.KEEP, is_copy, owed_bytes)

    async def keep(self, source: SpareSource, fd: int) -> None:
        """Store what fits of the spares, which lie end to end in a sealed file. It takes over the descriptor.

        It returns once they can be read, which from RAM is well before they are on disk.
        """
        in_ram: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._keep(source, fd, in_ram))
        self._started_at[task] = time.monotonic()
        task.add_done_callback(self._started_at.pop)
        task.add_done_callback(lambda _: os.close(fd))
        # It is not cancelled if the client goes, since it has room to give back.
        await asyncio.wait([task, in_ram], timeout=_STUCK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()

    async def _keep(self, source: SpareSource, fd: int, in_ram: "asyncio.Future[None]") -> None:
        async with self._turns:
            # What is arriving is not in the indexes yet, and extents must not overlap.
            digests = source.digests(np.arange(len(source.sizes)))
            rows = {name: row for row, digest in enumerate(digests) if (name := digest.tobytes()) not in self._arriving}
            if not rows:
                return
            file = memoryview(mmap.mmap(fd, 0, mmap.MAP_SHARED, mmap.PROT_READ))  # unmapped with its last view
            self._arriving |= rows.keys()
            try:
                wholes = source.whole(np.fromiter(rows.values(), np.int64))
                written = asyncio.Event()
                is_copy = self._to_disk(source, wholes, file, written)
                await self._to_ram(source, wholes, fd, is_copy)
                if not len(source.find(self._tiers.ram.pool, wholes).holes):
                    in_ram.set_result(None)
                await written.wait()
            finally:
                self._arriving -= rows.keys()

    def _placed(
        self, pool: Pool, source: SpareSource, wholes: Ranges, is_copy: bool
    ) -> tuple[Ranges, list[Space], bool]:
        """Take room for what a tier lacks: the ranges, a space for each, and whether that is all of it."""
        holes = source.find(pool, wholes).holes
        fitting = holes[holes.lengths.cumsum() <= self._room_bytes(pool, source, is_copy)]
        append = self._tiers.ram.append if pool is self._tiers.ram.pool else pool.append
        parts: list[tuple[int, int, int]] = []
        spaces: list[Space] = []
        for row, offset, length in np.stack([fitting.rows, fitting.offsets, fitting.lengths], axis=1).tolist():
            if (taken := append(source.tenant, length, Precedence.KEEP, is_copy, True)) is None:
                break
            for space in taken:
                parts.append((row, offset, space.length))
                offset += space.length
            spaces += taken
        placed = Ranges.of(*np.array(parts, np.int64).reshape(-1, 3).T)
        return placed, spaces, placed.total_bytes == holes.total_bytes

    def _to_disk(self, source: SpareSource, wholes: Ranges, file: memoryview, written: asyncio.Event) -> bool:
        """Whether the disk will have them all."""
        disk, writes, has_all = self._tiers.disk, [], False
        if disk:
            placed, spaces, has_all = self._placed(disk.pool, source, wholes, False)
            keys = make_keys(source.digests(placed.rows), placed.offsets).tobytes()
            starts = (starts_of(source.sizes)[placed.rows] + placed.offsets).tolist()
            names = source.object_names(placed.rows)
            for at, (start, space, name) in enumerate(zip(starts, spaces, names, strict=True)):
                key = keys[24 * at : 24 * at + 24]
                writes.append(DiskWrite(key, space, [file[start:][: space.length]], source.tenant, 0, name))
        if disk and writes:
            writes[-1].done = written.set
            disk.write(writes)
        else:
            written.set()
        return has_all

    async def _to_ram(self, source: SpareSource, wholes: Ranges, fd: int, is_copy: bool) -> None:
        ram = self._tiers.ram
        placed, spaces, _ = self._placed(ram.pool, source, wholes, is_copy)
        if not spaces:
            return
        starts = (starts_of(source.sizes)[placed.rows] + placed.offsets).tolist()
        try:
            await asyncio.to_thread(_copy, fd, starts, list(map(ram.view, spaces)))
            # A reader may have brought some of these bytes from disk meanwhile.
            new = np.ones(len(placed), bool)
            new[source.find(ram.pool, placed).pieces.tags] = False
            extents = np.array([(space.address, space.length, space.generation, 0, 0) for space in spaces], EXTENT)
            ram.pool.extents.insert(make_keys(source.digests(placed.rows), placed.offsets)[new], extents[new])
            ram.note_arrived(spaces)
            for space, name in zip(spaces, source.object_names(placed.rows), strict=True):
                ram.note_name([space], name)
        finally:
            ram.release(spaces)


def _copy(fd: int, starts: list[int], targets: list[memoryview]) -> None:
    for start, target in zip(starts, targets, strict=True):
        if os.preadv(fd, [target], start) != len(target):
            raise OSError("a client's file of spares is cut short")
