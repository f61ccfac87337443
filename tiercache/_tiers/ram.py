"""The RAM tier: one memfd that the engine writes and clients map read-only.

The page after its segments starts a table of their generations, by which clients check copies made without a lease.
"""

import asyncio
import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable

import numpy as np

from tiercache._base import linux
from tiercache._base.mapping import address_of, advise, map_aligned
from tiercache._base.ranges import Ints
from tiercache._base.units import KIB, MIB
from tiercache._tiers import names
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Erased, Pool, Space, segment_size
from tiercache._tiers.populating import Populator
from tiercache._tiers.tenants import Tenant, Tenants

# This much of the indexes is part of the interpreter's allowance; the arena gives way to the rest.
FREE_OVERHEAD_BYTES = 48 * MIB


def ram_segment_bytes(limit_bytes: int) -> int:
    """Return the segment size. A small tier has fewer, larger ones, since a sample across two is read in parts."""
    return segment_size(limit_bytes, segment_size(8 * limit_bytes, 4 * KIB, MIB), 8 * MIB)


class RamTier:
    def __init__(self, tenants: Tenants, limit_bytes: int) -> None:
        segment_bytes = ram_segment_bytes(limit_bytes)
        self.limit_bytes = limit_bytes
        slots = limit_bytes // segment_bytes
        self.size_bytes = slots * segment_bytes
        table_at = self.size_bytes + -self.size_bytes % mmap.PAGESIZE
        self.fd = linux.memory_file("tiercache-arena")
        os.ftruncate(self.fd, table_at + 4 * slots)
        whole = map_aligned(self.fd, table_at + 4 * slots)
        self.map, generations = whole[: self.size_bytes], np.frombuffer(whole[table_at:], np.uint32)
        self.pool = Pool(tenants, generations, segment_bytes, stride=segment_bytes, on_free=self._note_freed)
        self.names: dict[int, bytearray] = {}
        """By generation. Objects that were read from the disk tier are named only there."""
        self._is_dirty = np.zeros(slots, bool)
        linux.add_seals(self.fd, linux.SEAL_SHRINK | linux.SEAL_GROW)
        with contextlib.suppress(OSError):  # before Linux 5.1
            linux.add_seals(self.fd, linux.SEAL_FUTURE_WRITE)
        self._base = address_of(self.map)
        self._populator = Populator(self._base)
        self._unpinned = asyncio.Event()

    def append(
        self, tenant: Tenant, size_bytes: int, precedence: Precedence, copy: bool, derived: bool
    ) -> list[Space] | None:
        spaces = self.pool.append(tenant, size_bytes, precedence, copy, derived)
        if spaces:
            for space in spaces:
                self._is_dirty[space.slot] = True
            self._populator.stay_ahead(spaces[-1].address + spaces[-1].length, self.pool.capacity_bytes)
        return spaces

    def view(self, space: Space) -> memoryview:
        return self.map[space.address : space.address + space.length]

    def note_name(self, spaces: Iterable[Space], name: bytes) -> None:
        for space in spaces:
            if not (entries := self.names.setdefault(space.generation, bytearray())).endswith(name):
                entries += name

    def note_arrived(self, spaces: Iterable[Space]) -> None:
        for space in spaces:
            self.pool.segments.filled[space.slot] += space.length

    def _note_freed(self, generation: int) -> None:
        self.names.pop(generation, None)

    def erase(self, ids: names.Ids | None, last_generation: int) -> Erased:
        """Drop these objects' extents and names, as `Pool.erase` does. Call `wipe` afterwards."""
        generations, erased = self.pool.segments.generations, self.pool.erase(ids, last_generation)
        if ids is not None and len(erased.slots):
            kept = [
                names.without(bytes(self.names.pop(generation, b"")), ids)
                for generation in generations[erased.slots].tolist()
            ]
            self.pool.renumber(erased.slots)
            self.names.update(zip(generations[erased.slots].tolist(), map(bytearray, kept), strict=True))
        return erased

    def wipe(self) -> None:
        """Zero every byte that no extent uses, since a freed segment keeps its data until it is overwritten."""
        gaps = self.pool.gaps(np.flatnonzero(self._is_dirty))
        addresses = self._base + gaps.rows * self.pool.stride + gaps.offsets
        for address, length in zip(addresses.tolist(), gaps.lengths.tolist(), strict=True):
            ctypes.memset(address, 0, length)
        self._is_dirty &= self.pool.segments.generations > 0

    def pin(self, slots: Ints) -> None:
        """Pin each distinct slot once. Give `unpin` the same array."""
        self.pool.segments.pins[slots] += 1

    def unpin(self, slots: Ints) -> None:
        self.pool.segments.pins[slots] -= 1
        self._unpinned.set()

    def release(self, spaces: Iterable[Space]) -> None:
        for space in spaces:
            self.pool.segments.pins[space.slot] -= 1
        self._unpinned.set()

    async def unpinned(self, timeout_seconds: float) -> None:
        """Wait until something is unpinned, or the time is up."""
        self._unpinned.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._unpinned.wait()

    def make_way(self, overhead_bytes: int) -> None:
        """Keep the arena and other memory that grows with the data within the limit together."""
        excess = max(0, overhead_bytes - FREE_OVERHEAD_BYTES)
        kept = max(self.size_bytes // 2, self.size_bytes - excess)
        for slot in self.pool.resize(kept // self.pool.segment_bytes * self.pool.segment_bytes):
            # The write seal forbids punching holes, so this only unmaps; the slot is simply not reused.
            advise(self._base + slot * self.pool.stride, self.pool.segment_bytes, mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._populator.close()
        os.close(self.fd)
