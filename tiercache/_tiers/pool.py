"""Space in one tier: segments that are appended to, and freed whole. No I/O."""

import heapq
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints, Ranges, starts_of
from tiercache._tiers.eviction import Precedence, Segments, victims
from tiercache._tiers.extents import ExtentMap
from tiercache._tiers.names import Ids, among, ids_of
from tiercache._tiers.tenants import UNPLANNED, Tenant, Tenants


class Space(NamedTuple):
    """Room for `length` bytes in one segment. It comes pinned: unpin its slot when it is written."""

    slot: int
    generation: int
    address: int
    length: int


class Erased(NamedTuple):
    size_bytes: int
    slots: Ints
    """The segments that lost some of their extents, and keep the others."""
    is_complete: bool
    """False while some of the extents are in pinned segments."""


class Holds:
    """The segments of a tier that one plan still needs. Each is held until `position` passes its step in `until`."""

    def __init__(self, slots: int) -> None:
        self.until = np.full(slots, -1, np.int64)
        self.position = 0


class Pool:
    """A pinned segment is being written or read, and is never freed. A held one is freed last.

    `generations` has a zero for each slot. `footprint` gives the room that so many bytes take, with their checksums.
    """

    def __init__(
        self,
        tenants: Tenants,
        generations: NDArray[np.uint32],
        segment_bytes: int,
        stride: int,
        footprint: Callable[[Any], Any] = lambda length: length,
        on_free: Callable[[int], None] = lambda generation: None,
    ) -> None:
        self.segments, slots = Segments.empty(generations), len(generations)
        self.extents = ExtentMap(self.segments.generations, stride)
        self.segment_bytes, self.stride = segment_bytes, stride
        self.capacity_bytes = slots * segment_bytes
        self.used_bytes = 0
        self.holds: set[Holds] = set()
        self._tenants, self._footprint, self._on_free = tenants, footprint, on_free
        self._free = list(range(slots))
        self._open: dict[tuple[int, bool, bool], tuple[int, int, int]] = {}
        self.last_generation = 0
        self.copies_yield = False

    @property
    def filled_bytes(self) -> int:
        """The bytes that have arrived. `used_bytes` also has the room that is set aside for more."""
        return int(self.segments.filled.sum())

    def held(self) -> Flags:
        held = np.zeros(len(self.segments.generations), bool)
        for holds in self.holds:
            held |= holds.until >= holds.position
        return held

    def bytes_of(self, tenant: Tenant) -> int:
        return int(self.segments.sizes[self.segments.tenants == tenant.id].sum())

    def room_bytes(self, tenant: Tenant, precedence: Precedence, copy: bool, owed_bytes: int) -> int:
        """How much `append` would take in new segments, if it had to leave `owed_bytes` for others."""
        takeable_bytes = int(self.segments.sizes[self._victims(tenant, copy, precedence)].sum())
        count = (self.capacity_bytes - self.used_bytes + takeable_bytes - owed_bytes) // self.segment_bytes
        return max(0, count) * self._fitting(self.segment_bytes)

    def touch(self, slots: Ints, tenant: Tenant) -> None:
        """Note a read. A dataset takes over the segments that it reads from those that nobody runs or keeps.

        So data that was cached under `imgs/` does not look idle while a job reads it as `imgs/train/`.
        """
        segments = self.segments
        is_own = segments.tenants[slots] == tenant.id
        segments.touched[slots[is_own]] = tenant.clock
        if not (is_own.all() or tenant.name == UNPLANNED or tenant.is_low_priority):
            for number in set(segments.tenants[slots[~is_own]].tolist()):
                owner = self._tenants.all[number]
                if not (owner.epoch_bytes or owner in self._tenants.kept):
                    self.hand_over(slots[segments.tenants[slots] == number], tenant)

    def hand_over(self, slots: Ints, tenant: Tenant) -> None:
        self._close(slots)
        self.segments.tenants[slots], self.segments.touched[slots] = tenant.id, tenant.clock

    def _close(self, slots: Ints) -> None:
        """Append no more to these segments."""
        closed = set(slots.tolist())
        self._open = {stream: end for stream, end in self._open.items() if end[0] not in closed}

    def append(
        self, tenant: Tenant, size_bytes: int, precedence: Precedence, copy: bool = False, derived: bool = False
    ) -> list[Space] | None:
        """Allocate all of `size_bytes`, in order, or return None if `precedence` does not allow evicting enough."""
        slot, generation, fill = self._open.get((tenant.id, copy, derived), (0, -1, 0))
        is_open = self.segments.generations[slot] == generation
        length = min(size_bytes, self._fitting(self.segment_bytes - fill)) if is_open else 0
        spaces = []
        if length:
            spaces.append(Space(slot, generation, slot * self.stride + fill, length))
            self.segments.pins[slot] += 1
            self.segments.touched[slot] = tenant.clock
            fill += self._footprint(length)
        left, whole = size_bytes - length, self._fitting(self.segment_bytes)
        if left and not self._make_room(-(-left // whole), tenant, copy, precedence):
            self.segments.pins[slot] -= len(spaces)
            return None
        while left:
            slot = self.occupy(tenant, self.last_generation + 1, self.segment_bytes, copy, derived)
            generation, length = self.last_generation, min(left, whole)
            spaces.append(Space(slot, generation, slot * self.stride, length))
            self.segments.pins[slot] += 1
            left, fill = left - length, self._footprint(length)
        self._open[tenant.id, copy, derived] = slot, generation, fill
        return spaces

    def fitting_behind(self, last: Space, lengths: Ints) -> Ints:
        """Return where the first of `lengths` would start behind the last `append`, as far as they fit its segment."""
        ends = last.address + self._footprint(last.length) + starts_of(self._footprint(lengths))
        starts: Ints = ends[: ends.searchsorted(last.slot * self.stride + self.segment_bytes, "right") - 1]
        return starts

    def append_behind(self, last: Space, addresses: Ints, lengths: Ints) -> list[list[Space]]:
        """Do at once what `append` would for each of some pieces that are `fitting_behind`."""
        slot, generation = last.slot, last.generation
        spaces = [[Space(slot, generation, *piece)] for piece in zip(addresses.tolist(), lengths.tolist(), strict=True)]
        _, _, address, length = spaces[-1][0]
        self._open[self._stream_of(slot)] = slot, generation, address % self.stride + self._footprint(length)
        self.segments.pins[slot] += len(spaces)
        return spaces

    def _stream_of(self, slot: int) -> tuple[int, bool, bool]:
        segments = self.segments
        return int(segments.tenants[slot]), bool(segments.copies[slot]), bool(segments.derived[slot])

    def give_back(self, spaces: list[Space]) -> None:
        """Undo the last `append`."""
        first = spaces[0]
        self._open[self._stream_of(first.slot)] = first.slot, first.generation, first.address % self.stride
        for space in spaces:
            self.segments.pins[space.slot] -= 1
            if not space.address % self.stride:
                self.free(space.slot)

    def occupy(
        self, tenant: Tenant, generation: int, size_bytes: int, copy: bool = False, derived: bool = False
    ) -> int:
        """Put a segment in the lowest free slot."""
        slot, segments = heapq.heappop(self._free), self.segments
        segments.generations[slot], segments.tenants[slot], segments.sizes[slot] = generation, tenant.id, size_bytes
        segments.touched[slot], segments.copies[slot], segments.derived[slot] = tenant.clock, copy, derived
        self.used_bytes += size_bytes
        self.last_generation = max(self.last_generation, generation)
        return slot

    def free(self, slot: int) -> None:
        segments = self.segments
        generation = int(segments.generations[slot])
        self.used_bytes -= int(segments.sizes[slot])
        segments.generations[slot] = segments.sizes[slot] = segments.filled[slot] = 0
        for holds in self.holds:
            holds.until[slot] = -1
        heapq.heappush(self._free, slot)
        self._on_free(generation)

    def erase(self, ids: Ids | None, last_generation: int) -> Erased:
        """Forget the extents of these objects, or of all, in the unpinned segments up to a generation.

        Segments that are then empty are freed. The caller wipes the bytes.
        """
        segments, (keys, extents) = self.segments, self.extents.everything()
        slots, lengths = extents["address"] // self.stride, extents["length"]
        is_chosen = (extents["generation"] <= last_generation) & (True if ids is None else among(ids_of(keys), ids))
        self._close(np.unique(slots[is_chosen]))
        is_gone = is_chosen & (segments.pins[slots] == 0)
        self.extents.discard(keys[is_gone])
        changed, left = np.unique(slots[is_gone]), np.bincount(slots[~is_gone], lengths[~is_gone], len(segments.pins))
        segments.filled[changed] = left[changed]
        for slot in np.flatnonzero((segments.generations > 0) & (segments.pins == 0) & (left == 0)).tolist():
            self.free(slot)
        return Erased(int(lengths[is_gone].sum()), changed[left[changed] > 0], not (is_chosen & ~is_gone).any())

    def renumber(self, slots: Ints) -> None:
        """Give unpinned segments new generations, so that clients distrust what they looked up in them before."""
        extents, generations = self.extents.everything()[1], self.segments.generations
        generations[slots] = self.last_generation + 1 + np.arange(len(slots))
        self.last_generation += len(slots)
        extents["generation"] = generations[extents["address"] // self.stride]

    def gaps(self, slots: Ints) -> Ranges:
        """The parts of these segments that no extent uses. Rows are slots, which must be sorted."""
        extents = self.extents.everything()[1]
        extents = extents.compress(among(extents["address"] // self.stride, slots))
        rows, offsets = np.divmod(extents["address"], self.stride)
        used = Ranges.of(rows, offsets, self._footprint(extents["length"].astype(np.int64)))
        return Ranges.of(slots, 0 * slots, np.full_like(slots, self.stride)).without(slots.searchsorted(rows), used)

    def shrink(self, slot: int, size_bytes: int) -> None:
        """A segment that is appended to no more takes only this much room now."""
        freed_bytes = max(0, int(self.segments.sizes[slot]) - size_bytes)
        self.segments.sizes[slot] -= freed_bytes
        self.used_bytes -= freed_bytes

    def resize(self, capacity_bytes: int) -> list[int]:
        """Change the capacity, and return the slots freed. Pinned segments wait for the next call."""
        self.capacity_bytes, freed = max(0, capacity_bytes), []
        if self.used_bytes > self.capacity_bytes:
            for slot in self._victims(None, False, Precedence.DEMAND):
                self.free(slot)
                freed.append(slot)
                if self.used_bytes <= self.capacity_bytes:
                    break
        return freed

    def _fitting(self, room_bytes: int) -> int:
        return max(0, 2 * room_bytes - int(self._footprint(room_bytes)))

    def _victims(self, tenant: Tenant | None, copy: bool, precedence: Precedence) -> list[int]:
        slots: list[int] = victims(
            self.segments, self.held(), self._tenants, tenant, copy, precedence, time.time(), self.copies_yield
        ).tolist()
        return slots

    def _make_room(self, count: int, tenant: Tenant, copy: bool, precedence: Precedence) -> bool:
        lacking_bytes = self.used_bytes + count * self.segment_bytes - self.capacity_bytes
        lacking_slots = count - len(self._free)
        chosen = []
        if lacking_bytes > 0 or lacking_slots > 0:
            for slot in self._victims(tenant, copy, precedence):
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
