"""Derived data: blocks that clients decode from objects, and hand over to be kept in the tiers.

The engine never makes a block, and does not know its length. So the last extent stored for it is a one-byte
end mark, whose offset tells the length. A block is whole where the tiers have its end mark and all before that.
"""

import asyncio
import functools
import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._base.rules import BLOCK_SPAN_BYTES, HELD_SHARE
from tiercache._engine.context import BlockSource
from tiercache._engine.flights import Reason, hold
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.spares import Spares
from tiercache._fetch.limiter import Priority
from tiercache._tiers.disk import DiskWrite
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds, Pool, Space

# The latest blocks are held even with no plan, or those that one read needs would evict each other.
_RECENT_SHARE = 0.125
_STUCK_SECONDS = 30.0


def _everywhere(blocks: Ints) -> Ranges:
    return Ranges.of(blocks, 0 * blocks, np.full_like(blocks, 2 * BLOCK_SPAN_BYTES))


def lengths_of(tiers: Hierarchy, source: BlockSource, blocks: Ints) -> Ints:
    """The length of each block that is whole, and -1 for the others."""
    lengths, ends = np.full_like(blocks, -1), _everywhere(blocks)
    ends.offsets += BLOCK_SPAN_BYTES
    for pool in tiers.pools:
        marks = source.find(pool, ends).pieces
        lengths[marks.tags] = marks.offsets - BLOCK_SPAN_BYTES
    lengths[tiers.missing(source, Ranges.of(blocks, 0 * blocks, lengths)[lengths > 0]).tags] = -1
    return lengths


class Needs:
    """The blocks that one plan will read, and the step until which it needs each. It holds those that exist."""

    def __init__(self, tiers: Hierarchy, holds: list[Holds]) -> None:
        self._tiers, self._holds = tiers, holds
        self._until: dict[bytes, int] = {}

    def add(self, source: BlockSource, blocks: Ints, until: Ints) -> None:
        for name, step in zip(source.names(blocks), until.tolist(), strict=True):
            self._until[name] = max(step, self._until.get(name, step))
        self._hold(source, _everywhere(blocks).tagged(until))

    def kept(self, name: bytes, tier: int, spaces: list[Space]) -> None:
        if name in self._until:
            hold(self._holds[tier], spaces, self._until[name])

    def passed(self, step: int) -> None:
        self._until = {name: until for name, until in self._until.items() if until > step}

    def _hold(self, source: BlockSource, ranges: Ranges) -> None:
        """In the slowest tier that has them, since the faster one can be filled from there."""
        for pool, holds in zip(reversed(self._tiers.pools), reversed(self._holds), strict=True):
            found = source.find(pool, ranges)
            np.maximum.at(holds.until, found.extents["address"] // pool.stride, found.pieces.tags)
            ranges = found.holes


@dataclass(slots=True)
class _Gift:
    """One block, at `start` in a client's file. The file's last byte serves as every end mark."""

    source: BlockSource
    block: int
    name: bytes
    file: mmap.mmap
    start: int
    length: int
    mark: int

    @property
    def object_name(self) -> bytes:
        return self.source.object_name(self.block, self.name)

    def holes(self, pool: Pool) -> list[tuple[int, memoryview]]:
        """The offset and the bytes of each part that this tier lacks."""
        ranges = Ranges.of([self.block] * 2, [0, BLOCK_SPAN_BYTES + self.length], [self.length, 1]).nonempty()
        holes, view = self.source.find(pool, ranges).holes, memoryview(self.file)
        return [
            (offset, view[-1:] if offset >= BLOCK_SPAN_BYTES else view[self.start + offset :][:length])
            for offset, length in zip(holes.offsets.tolist(), holes.lengths.tolist(), strict=True)
        ]


class Keeper:
    """Takes blocks in, and has the spares. `needs` gives those of the open plans."""

    def __init__(self, tiers: Hierarchy, needs: Callable[[], Iterable[Needs]]) -> None:
        self._tiers, self._needs = tiers, needs
        self._recent = [Holds(len(pool.segments.generations)) for pool in tiers.pools]
        for pool, holds in zip(tiers.pools, self._recent, strict=True):
            pool.holds.add(holds)
        self._writing: set[bytes] = set()
        self.spares = Spares(tiers)

    async def keep(self, source: BlockSource, blocks: Ints, lengths: Ints, fd: int) -> Ints:
        """Store what fits of these blocks, which lie end to end in a sealed file. Returns those that did not fit."""
        tiers, starts = self._tiers, starts_of(lengths).tolist()
        file = mmap.mmap(fd, os.fstat(fd).st_size, prot=mmap.PROT_READ)  # unmapped with its last view
        columns = blocks.tolist(), source.names(blocks), starts, lengths.tolist(), self._marks(source, blocks).tolist()
        waits: list[asyncio.Future[None]] = []
        for block, name, start, length, mark in zip(*columns, strict=False):
            gift = _Gift(source, block, name, file, start, length, mark)
            for holds in self._recent:
                holds.position += length
            is_on_disk = tiers.disk is not None and self._to_disk(gift, waits)
            self._to_ram(gift, is_on_disk, waits)
        if waits:
            await asyncio.wait(waits, timeout=_STUCK_SECONDS)
        return blocks[lengths_of(tiers, source, blocks) < 0]

    def _marks(self, source: BlockSource, blocks: Ints) -> Ints:
        """A block is a miss for the reader that its source bytes were fetched for."""
        marks, ranges = np.zeros_like(blocks), source.sources(blocks).nonempty()
        for pool in reversed(self._tiers.pools):
            found = source.parent.find(pool, ranges)
            marks[found.pieces.tags] = found.extents["mark"]
        return marks

    def _has_room(self, pool: Pool, size_bytes: int) -> bool:
        held_bytes = int(pool.segments.sizes[pool.held() & pool.segments.derived].sum())
        return held_bytes + size_bytes <= HELD_SHARE * pool.capacity_bytes

    def _hold(self, gift: _Gift, tier: int, spaces: list[Space]) -> None:
        recent = self._recent[tier]
        hold(recent, spaces, recent.position + int(_RECENT_SHARE * self._tiers.pools[tier].capacity_bytes))
        for needs in self._needs():
            needs.kept(gift.name, tier, spaces)

    def _to_disk(self, gift: _Gift, waits: "list[asyncio.Future[None]]") -> bool:
        disk, tenant = self._tiers.disk, gift.source.tenant
        assert disk is not None
        if gift.name in self._writing:  # it is not in the index yet, and extents must not overlap
            return True
        holes, writes = gift.holes(disk.pool), []
        if not self._has_room(disk.pool, sum(len(view) for _, view in holes)):
            return not holes
        # Warmed bytes were fetched so that the job makes no GET. They do not give way to a block that RAM can hold.
        spares_stored = tenant.was_warmed and self._has_room(self._tiers.ram.pool, gift.length)
        precedence = Precedence.KEEP if spares_stored else Precedence.RECYCLE
        for offset, view in holes:
            if (spaces := disk.append(tenant, len(view), precedence, derived=True)) is None:
                break
            self._hold(gift, 1, spaces)
            at = 0
            for space in spaces:
                key = gift.name + (offset + at).to_bytes(8, "big")
                writes.append(
                    DiskWrite(key, space, [view[at : at + space.length]], tenant, gift.mark, gift.object_name)
                )
                at += space.length
        if writes:
            self._writing.add(gift.name)
            waits.append(asyncio.get_running_loop().create_future())
            writes[-1].done = functools.partial(self._written, gift.name, waits[-1])
            disk.write(writes)
        return sum(write.space.length for write in writes) == sum(len(view) for _, view in holes)

    def _written(self, name: bytes, done: "asyncio.Future[None]") -> None:
        self._writing.discard(name)
        done.set_result(None)

    def _to_ram(self, gift: _Gift, is_copy: bool, waits: "list[asyncio.Future[None]]") -> None:
        pool = self._tiers.ram.pool
        holes = gift.holes(pool)
        if holes and self._has_room(pool, sum(len(view) for _, view in holes)):
            reason = Reason(Priority.DEMAND, "demand", 0, Precedence.RECYCLE if is_copy else Precedence.STAGE)
            flight = self._tiers.flights.from_memory(gift.source, gift.name, holes, reason, is_copy, gift.mark)
            self._tiers.ram.note_name(flight.spaces, gift.object_name)
            waits.append(flight.task)
            if not is_copy:
                self._hold(gift, 0, flight.spaces)
