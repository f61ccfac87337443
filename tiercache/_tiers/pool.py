"""Space in one tier: segments that are appended to, and freed whole. No I/O."""

import heapq
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints
from tiercache._tiers.eviction import Claim, Segments, victims
from tiercache._tiers.extents import ExtentMap
from tiercache._tiers.tenants import Tenant, Tenants


class Space(NamedTuple):
    """Room for `length` bytes in one segment. It comes pinned: unpin its slot when it is written."""

    slot: int
    serial: int
    address: int
    length: int


class Holds:
    """What one plan still needs of a tier: a segment is held until the plan's position passes its entry."""

    def __init__(self, slots: int) -> None:
        self.until = np.full(slots, -1, np.int64)
        self.position = 0


class Pool:
    """A pinned segment is being written or read, and is never freed. A held one is freed last.

    `serials` has a zero for each slot. `footprint` gives the room that so many bytes take, with their checksums.
    """

    def __init__(
        self,
        tenants: Tenants,
        serials: NDArray[np.uint32],
        segment_bytes: int,
        stride: int,
        footprint: Callable[[int], int] = int,
        on_free: Callable[[int], None] = lambda serial: None,
    ) -> None:
        self.segments, slots = Segments.empty(serials), len(serials)
        self.extents = ExtentMap(self.segments.serials, stride)
        self.segment_bytes, self.stride = segment_bytes, stride
        self.capacity_bytes = slots * segment_bytes
        self.used_bytes = 0
        self.holds: set[Holds] = set()
        self._tenants, self._footprint, self._on_free = tenants, footprint, on_free
        self._free = list(range(slots))
        self._open: dict[tuple[int, bool, bool], tuple[int, int, int]] = {}
        self._last_serial = 0

    def held(self) -> Flags:
        held = np.zeros(len(self.segments.serials), bool)
        for holds in self.holds:
            held |= holds.until >= holds.position
        return held

    def bytes_of(self, tenant: Tenant) -> int:
        return int(self.segments.sizes[self.segments.tenants == tenant.id].sum())

    def room_bytes(self, tenant: Tenant, claim: Claim, copy: bool, owed_bytes: int) -> int:
        """How much `append` would take in new segments, if it had to leave `owed_bytes` for others."""
        takeable_bytes = int(self.segments.sizes[self._victims(tenant, copy, claim)].sum())
        count = (self.capacity_bytes - self.used_bytes + takeable_bytes - owed_bytes) // self.segment_bytes
        return max(0, count) * self._fitting(self.segment_bytes)

    def touch(self, slots: Ints, tenant: Tenant) -> None:
        self.segments.touched[slots[self.segments.tenants[slots] == tenant.id]] = tenant.clock

    def append(
        self, tenant: Tenant, size_bytes: int, claim: Claim, copy: bool = False, derived: bool = False
    ) -> list[Space] | None:
        """Room for all of `size_bytes`, in order, or None if `claim` cannot make it."""
        slot, serial, fill = self._open.get((tenant.id, copy, derived), (0, -1, 0))
        is_open = self.segments.serials[slot] == serial
        length = min(size_bytes, self._fitting(self.segment_bytes - fill)) if is_open else 0
        spaces = []
        if length:
            spaces.append(Space(slot, serial, slot * self.stride + fill, length))
            self.segments.pins[slot] += 1
            self.segments.touched[slot] = tenant.clock
            fill += self._footprint(length)
        left, whole = size_bytes - length, self._fitting(self.segment_bytes)
        if left and not self._make_room(-(-left // whole), tenant, copy, claim):
            self.segments.pins[slot] -= len(spaces)
            return None
        while left:
            slot = self.occupy(tenant, self._last_serial + 1, self.segment_bytes, copy, derived)
            serial, length = self._last_serial, min(left, whole)
            spaces.append(Space(slot, serial, slot * self.stride, length))
            self.segments.pins[slot] += 1
            left, fill = left - length, self._footprint(length)
        self._open[tenant.id, copy, derived] = slot, serial, fill
        return spaces

    def give_back(self, spaces: list[Space]) -> None:
        """Undo the last `append`."""
        first, segments = spaces[0], self.segments
        copy, derived = bool(segments.copies[first.slot]), bool(segments.derived[first.slot])
        stream = int(segments.tenants[first.slot]), copy, derived
        self._open[stream] = first.slot, first.serial, first.address % self.stride
        for space in spaces:
            self.segments.pins[space.slot] -= 1
            if not space.address % self.stride:
                self.free(space.slot)

    def occupy(self, tenant: Tenant, serial: int, size_bytes: int, copy: bool = False, derived: bool = False) -> int:
        """Put a segment in the lowest free slot."""
        slot, segments = heapq.heappop(self._free), self.segments
        segments.serials[slot], segments.tenants[slot], segments.sizes[slot] = serial, tenant.id, size_bytes
        segments.touched[slot], segments.copies[slot], segments.derived[slot] = tenant.clock, copy, derived
        self.used_bytes += size_bytes
        self._last_serial = max(self._last_serial, serial)
        return slot

    def free(self, slot: int) -> None:
        segments = self.segments
        serial = int(segments.serials[slot])
        self.used_bytes -= int(segments.sizes[slot])
        segments.serials[slot] = segments.sizes[slot] = 0
        for holds in self.holds:
            holds.until[slot] = -1
        heapq.heappush(self._free, slot)
        self._on_free(serial)

    def resize(self, capacity_bytes: int) -> list[int]:
        """Change the capacity, and return the slots freed. Pinned segments wait for the next call."""
        self.capacity_bytes, freed = max(0, capacity_bytes), []
        if self.used_bytes > self.capacity_bytes:
            for slot in self._victims(None, False, Claim.DEMAND):
                self.free(slot)
                freed.append(slot)
                if self.used_bytes <= self.capacity_bytes:
                    break
        return freed

    def _fitting(self, room_bytes: int) -> int:
        return max(0, 2 * room_bytes - self._footprint(room_bytes))

    def _victims(self, tenant: Tenant | None, copy: bool, claim: Claim) -> list[int]:
        slots: list[int] = victims(self.segments, self.held(), self._tenants, tenant, copy, claim, time.time()).tolist()
        return slots

    def _make_room(self, count: int, tenant: Tenant, copy: bool, claim: Claim) -> bool:
        lacking_bytes = self.used_bytes + count * self.segment_bytes - self.capacity_bytes
        lacking_slots = count - len(self._free)
        chosen = []
        if lacking_bytes > 0 or lacking_slots > 0:
            for slot in self._victims(tenant, copy, claim):
                chosen.append(slot)
                lacking_bytes -= int(self.segments.sizes[slot])
                if lacking_bytes <= 0 and len(chosen) >= lacking_slots:
                    break
            else:
                return False
        for slot in chosen:
            self.free(slot)
        return True


def segment_size(limit_bytes: int, smallest: int, largest: int) -> int:
    """A power of two that cuts a tier into at least 256 segments, where the bounds allow."""
    return max(smallest, min(largest, 1 << max(0, (limit_bytes // 256).bit_length() - 1)))
