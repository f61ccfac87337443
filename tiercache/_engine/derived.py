"""The store of derived data: values that clients compute from objects, and hand over to be kept in the tiers.

An entry's key is its source object's version plus a name that stands for the recipe. All entries are written in the
same way, and they come in two kinds:

- A *block*, such as an inflated shard, is needed to read samples at all. One client claims the work of making it,
  plans hold it, and it may displace its dataset's stored bytes. `engine.blocks` says how its length is recorded.
- A *low-priority entry*, such as an image's pixels, only saves work for a reader that has the source in hand. Nobody
  claims it or waits for it, no plan or ledger knows of it, and it takes only room that nothing else wants.
"""

import asyncio
import mmap
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tiercache._base.descriptors import Descriptor
from tiercache._base.mapping import huge_buffer
from tiercache._base.ranges import Flags, Ints, Ranges, ints, starts_of
from tiercache._base.rules import BLOCK_SPAN_BYTES, HELD_SHARE, REUSED_FILE_BYTES
from tiercache._engine.blocks import Needs, lengths_of
from tiercache._engine.context import BlockSource, DerivedSource, ObjectSource
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.reasons import Reason
from tiercache._engine.room import hold
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds, Pool
from tiercache._tiers.tenants import LOW_PRIORITY_PREFIX
from tiercache._tiers.write_queue import DiskWrite

# The latest blocks are held even with no plan, or those that one read needs would evict each other.
_RECENT_SHARE = 0.125
_BLOCK_TIMEOUT_SECONDS, _LOW_PRIORITY_TIMEOUT_SECONDS = 30.0, 5.0
# Each takes memory outside the tiers: a copy of a client's file, or its pages while they are mapped.
_MAX_BACKLOG = 4
_STAGING_SHARE = 16
_STAGING_SECONDS = 0.2


@dataclass(slots=True)
class _Incoming:
    """Ranges of entries that are written together. A range's tag plus an offset is that byte's position in `file`."""

    source: DerivedSource
    ranges: Ranges
    file: memoryview
    mark: int = 0


def _mapped(fd: int) -> memoryview:
    """Map a sealed file, until its last view has gone."""
    return memoryview(mmap.mmap(fd, 0, prot=mmap.PROT_READ))


def _copy(file: Descriptor, into: memoryview) -> None:
    if os.preadv(file.fd, [into], 0) < len(into):
        raise OSError("a file of derived entries was read only in part")


class DerivedStore:
    """Writes derived entries to the tiers. `needs` returns the blocks that each open plan will read."""

    def __init__(self, tiers: Hierarchy, needs: Callable[[], Iterable[Needs]]) -> None:
        self._tiers, self._needs = tiers, needs
        self._recent = {pool: Holds(len(pool.segments.generations)) for pool in tiers.pools}
        for pool, holds in self._recent.items():
            pool.holds.add(holds)
        self._writing: set[bytes] = set()
        """The entries on their way to disk. They are not in its index yet, and extents must not overlap."""
        self._backlog: dict[asyncio.Future[Any], float] = {}
        """When each file of low-priority entries that is still being written arrived, oldest first."""
        self._entering_backlog = asyncio.Lock()
        self._free_buffers: list[memoryview] = []

    def low_priority(self, parent: ObjectSource, recipe: str, objects: Ints, names: Ints, sizes: Ints) -> DerivedSource:
        """Return a source whose rows are these entries. Those of one dataset and recipe form a tenant of their own."""
        dataset, tenants = parent.tenant, self._tiers.tenants
        tenant = tenants.named(LOW_PRIORITY_PREFIX + xxhash.xxh3_64_hexdigest(ascii((dataset.name, recipe)).encode()))
        tenant.epoch_bytes[dataset] = max(dataset.working_bytes, tenant.epoch_bytes.get(dataset, 0))
        tenants.note_use(tenant, 0, time.time())
        return DerivedSource(parent, tenant, objects, names.view(np.uint64), sizes)

    async def put(self, source: DerivedSource, rows: Ints, lengths: Ints, fd: int, is_reused: bool) -> Ints:
        """Store what fits of these entries, and return the rows of those that did not fit.

        They lie end to end in a sealed file, followed by one byte, or else in one that the client reuses.
        This returns once they can be read, and a reused file is then free.
        """
        ranges = Ranges(rows, 0 * rows, lengths, starts_of(lengths)[:-1])
        if isinstance(source, BlockSource):
            await self._put_blocks(source, ranges, _mapped(fd))
            return rows[lengths_of(self._tiers, source, rows) < 0]
        await self._put_low_priority(source, ranges, fd, is_reused)
        return self._tiers.missing(source, ranges).rows

    async def _put_blocks(self, source: BlockSource, blocks: Ranges, file: memoryview) -> None:
        """Each block is written by itself, since holding it leaves less room for the next."""
        marks, sources = np.zeros_like(blocks.rows), source.sources(blocks.rows).nonempty()
        for pool in reversed(self._tiers.pools):  # a block is a miss for the reader that its source was fetched for
            found = source.parent.find(pool, sources)
            marks[found.pieces.tags] = found.extents["mark"]
        writes = []
        for block, length, start, mark in np.stack([blocks.rows, blocks.lengths, blocks.tags, marks], axis=1).tolist():
            for holds in self._recent.values():
                holds.position += length
            end = BLOCK_SPAN_BYTES + length  # the file's last byte serves as every block's end mark
            ranges = Ranges(*ints([[block, block], [0, end], [length, 1], [start, len(file) - 1 - end]]))
            writes += self._write(_Incoming(source, ranges.nonempty(), file, mark))
        if writes:
            await asyncio.wait(writes, timeout=_BLOCK_TIMEOUT_SECONDS)

    async def _put_low_priority(self, source: DerivedSource, entries: Ranges, fd: int, is_reused: bool) -> None:
        """Store low-priority entries. If RAM takes them all, wait for the disk only when it has fallen behind."""
        async with self._entering_backlog:
            while len(self._backlog) >= _MAX_BACKLOG:
                if not self.room_bytes(source):
                    return
                await asyncio.wait(
                    self._backlog, timeout=_LOW_PRIORITY_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            if is_reused:
                file = self._free_buffers.pop() if self._free_buffers else huge_buffer(REUSED_FILE_BYTES)
                await asyncio.to_thread(_copy, Descriptor(os.dup(fd)), file[: entries.total_bytes])
            else:
                file = _mapped(fd)
        distinct = entries[ints(list({name: at for at, name in enumerate(source.names(entries.rows))}.values()))]
        if writes := self._write(_Incoming(source, distinct, file)):
            written = asyncio.ensure_future(asyncio.wait(writes))
            self._backlog[written] = time.monotonic()
            written.add_done_callback(self._backlog.pop)
            if is_reused:
                written.add_done_callback(lambda _: self._free_buffers.append(file))
            is_in_ram = not len(source.find(self._tiers.ram.pool, distinct).holes)
            await asyncio.wait(writes[-1:] if is_in_ram else writes, timeout=_LOW_PRIORITY_TIMEOUT_SECONDS)

    def do_housekeeping(self) -> None:
        """Call this about once a second, to give back the memory of buffers that are not in use."""
        self._free_buffers.clear()

    def _write(self, incoming: _Incoming) -> "list[asyncio.Future[None]]":
        """Start writing what each tier lacks and has room for. Return the writes under way, with RAM's last."""
        tiers, source, is_on_disk = self._tiers, incoming.source, False
        under_way: list[asyncio.Future[None]] = []
        if tiers.disk:
            names = source.names(incoming.ranges.rows)
            new = incoming.ranges[np.array([name not in self._writing for name in names])]
            writes, is_on_disk = self._take_room(tiers.disk.pool, incoming, new, is_copy=False)
            if writes:
                written, started = asyncio.get_running_loop().create_future(), {write.key[:16] for write in writes}
                self._writing |= started

                def finish() -> None:
                    self._writing -= started
                    written.set_result(None)

                writes[-1].done = finish
                tiers.disk.write(writes)
                under_way.append(written)
        if writes := self._take_room(tiers.ram.pool, incoming, incoming.ranges, is_copy=is_on_disk)[0]:
            under_way.append(tiers.flights.from_memory(source, writes))
        return under_way

    def _take_room(
        self, pool: Pool, incoming: _Incoming, ranges: Ranges, is_copy: bool
    ) -> tuple[list[DiskWrite], bool]:
        """Take room for the parts of `ranges` that a tier lacks. Return their writes, and whether those are all."""
        source, ram, writes = incoming.source, self._tiers.ram, list[DiskWrite]()
        holes = source.find(pool, ranges).holes
        fitting, too_many = holes, holes.rows[holes.lengths.cumsum() > self._room_bytes(pool, source, is_copy)]
        if len(too_many):  # a part of an entry is of no use
            fitting = holes[~np.isin(holes.rows, too_many)]
        append = ram.append if pool is ram.pool else pool.append
        precedence = self._precedence(pool, incoming, is_copy)
        columns = fitting.rows.tolist(), fitting.offsets.tolist(), fitting.lengths.tolist(), fitting.tags.tolist()
        for name, row, offset, length, start in zip(source.names(fitting.rows), *columns, strict=True):
            if (spaces := append(source.tenant, length, precedence, is_copy, True)) is None:
                break
            if isinstance(source, BlockSource) and not is_copy:
                hold(self._recent[pool], spaces, self._recent[pool].position + int(_RECENT_SHARE * pool.capacity_bytes))
                for needs in self._needs():
                    needs.hold_new(name, pool, spaces)
            object_name = source.object_name(row, name)
            for space in spaces:
                key, view = name + offset.to_bytes(8, "big"), incoming.file[start + offset :][: space.length]
                writes.append(DiskWrite(key, space, [view], source.tenant, incoming.mark, object_name))
                offset += space.length
        return writes, sum(write.space.length for write in writes) == holes.total_bytes

    def _precedence(self, pool: Pool, incoming: _Incoming, is_copy: bool) -> Precedence:
        """Return how much these entries may displace in a tier."""
        source, in_ram = incoming.source, self._tiers.ram.pool
        if source.tenant.is_low_priority:
            return Precedence.KEEP
        if pool is in_ram:
            return Precedence.RECYCLE if is_copy else Precedence.STAGE
        # Warmed bytes were fetched so that the job makes no GET. They do not give way to a block that RAM can hold.
        if source.tenant.was_warmed and incoming.ranges.total_bytes <= self._room_bytes(in_ram, source):
            return Precedence.KEEP
        return Precedence.RECYCLE

    def _room_bytes(self, pool: Pool, source: DerivedSource, is_copy: bool = False) -> int:
        """Return how much more of the source's entries a tier takes."""
        tiers = self._tiers
        if tiers.disk and pool is tiers.disk.pool and not tiers.disk.is_writable:
            return 0
        if not source.tenant.is_low_priority:
            held_bytes = int(pool.segments.sizes[pool.held() & pool.segments.derived].sum())
            return int(HELD_SHARE * pool.capacity_bytes) - held_bytes
        # Low-priority entries leave the room that the datasets in use have yet to fill.
        in_use = {source.parent.tenant, *(tenant for tenant in tiers.tenants.all if tenant.epoch_bytes)}
        owed_bytes = sum(
            max(0, tenant.working_bytes - pool.bytes_of(tenant)) for tenant in in_use if tenant.working_bytes
        )
        return pool.room_bytes(source.tenant, Precedence.KEEP, is_copy, owed_bytes)

    def room_bytes(self, source: DerivedSource) -> int:
        """Return how much more of these low-priority entries some tier takes. None does while the disk is stuck."""
        if self._backlog and time.monotonic() - min(self._backlog.values()) >= _LOW_PRIORITY_TIMEOUT_SECONDS:
            return 0
        return max(self._room_bytes(pool, source) for pool in self._tiers.pools)

    async def stage(self, source: DerivedSource, ranges: Ranges, reason: Reason) -> tuple[Flags, Flags]:
        """Start bringing ranges from disk. Return which are in RAM or on their way, and which no tier has.

        While other reads have all the room in RAM, it waits a little for some.
        """
        deadline = time.monotonic() + _STAGING_SECONDS
        while True:
            ready, absent = self._stage(source, ranges, reason)
            if ready.any() or absent.all() or not self._tiers.is_loading or time.monotonic() > deadline:
                return ready, absent
            await self._tiers.ram.unpinned(_STAGING_SECONDS)

    def _stage(self, source: DerivedSource, ranges: Ranges, reason: Reason) -> tuple[Flags, Flags]:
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
