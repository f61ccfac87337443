"""The eviction policy: which segments are freed when a dataset needs room. No I/O."""

import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints
from tiercache._tiers.tenants import UNPLANNED, Tenant, Tenants


class _Rank(enum.IntEnum):
    """The order in which segments are evicted, lowest first."""

    LOW_PRIORITY = -1
    IDLE = 0
    STALE = 1
    OWN_COPY = 2  # also on disk, when the newcomer will not be: the tiers' capacities add up
    OVER_SHARE = 3
    OWN_DERIVED = 4  # decoding it again costs no request
    OWN = 5
    OTHER = 6
    WARMED = 7
    PINNED = 8
    HELD_COPY = 9
    HELD = 10


class Precedence(enum.IntEnum):
    """How much a newcomer may displace: the highest rank that it can evict."""

    SPARE = _Rank.IDLE
    KEEP = _Rank.OWN_DERIVED
    RECYCLE = _Rank.OWN
    WARM = _Rank.OTHER
    STAGE = _Rank.HELD_COPY
    DEMAND = _Rank.HELD


@dataclass(slots=True)
class Segments:
    """One entry for each slot of a tier. A generation of 0 is a free slot; later segments have higher ones."""

    generations: NDArray[np.uint32]
    tenants: Ints
    sizes: Ints
    filled: Ints
    """The bytes that have arrived in it."""
    pins: Ints
    touched: Ints
    """The tenant's clock when it was last read."""
    copies: Flags
    """Whether a slower tier, or a peer, holds the same bytes."""
    derived: Flags
    """Whether clients made its bytes from others."""

    @classmethod
    def empty(cls, generations: NDArray[np.uint32]) -> "Segments":
        tenants, sizes, filled, pins, touched = np.zeros((5, len(generations)), np.int64)
        return cls(generations, tenants, sizes, filled, pins, touched, *np.zeros((2, len(generations)), bool))


def victims(
    segments: Segments,
    held: Flags,
    tenants: Tenants,
    newcomer: Tenant | None,
    copy: bool,
    precedence: Precedence,
    now: float,
    copies_yield: bool = False,
) -> Ints:
    """Return the slots that a newcomer may take, best first. `held` marks those that a plan still needs.

    With `copies_yield`, other datasets' copies give way to bytes that are no copy, as the newcomer's own do.
    """
    used = segments.generations > 0
    slots = np.flatnonzero(used & (segments.pins == 0))
    owners, held, copies = segments.tenants[slots], held[slots], segments.copies[slots]
    share = np.bincount(segments.tenants[used], segments.sizes[used], len(tenants.all))
    idle, pinned, low_priority, waiting, busy = np.zeros((5, len(tenants.all)), bool)
    seen = np.zeros(len(tenants.all))
    for number in np.flatnonzero(share).tolist():
        tenant = tenants.all[number]
        pinned[number], low_priority[number] = tenant.pinned_until > now, tenant.is_low_priority
        idle[number] = tenant is not newcomer and not pinned[number] and tenants.is_idle(tenant, now)
        waiting[number] = tenant is not newcomer and tenants.is_waiting(tenant, newcomer, now)
        seen[number], busy[number] = max(0.0, tenant.seen_at), tenant.is_running or tenant.warmings
    warmed = waiting[owners] & ~copies
    if precedence is Precedence.WARM and newcomer is not None:
        choices = {
            _Rank.LOW_PRIORITY: low_priority[owners],
            _Rank.HELD: held & busy[owners],
            _Rank.STALE: owners == newcomer.id,  # the warm holds all of its own that it must keep
            _Rank.PINNED: pinned[owners] & ~copies,
            _Rank.OTHER: busy[owners],
            _Rank.OWN: warmed,
        }
        rank = np.select(list(choices.values()), list(choices), _Rank.IDLE)
        order = np.lexsort((-segments.generations[slots].astype(np.int64), seen[owners], rank))
        return slots[order[rank[order] <= precedence]]

    rank = np.full(len(slots), _Rank.OTHER)
    age = -segments.generations[slots].astype(np.int64)
    group = -share[owners]
    rank[pinned[owners]] = _Rank.PINNED
    if newcomer is not None:
        own, derived = owners == newcomer.id, segments.derived[slots]
        rank[~pinned[owners] & (share[owners] > share[newcomer.id] + 2 * segments.sizes[slots])] = _Rank.OVER_SHARE
        rank[own], group[own] = _Rank.OWN, 2 * ~copies[own] + derived[own]
        rank[own & derived & ~copies] = _Rank.OWN_DERIVED
        if not copy:
            rank[(own | (copies_yield & ~pinned[owners])) & copies] = _Rank.OWN_COPY
        if newcomer.name == UNPLANNED:
            recent = np.flatnonzero(own)
            recent = recent[age[recent].argsort()[: len(recent) // 10 + 1]]
            age[recent] = segments.touched[slots[recent]] - (1 << 62)
        if not pinned[newcomer.id]:
            stale = own & (newcomer.clock - segments.touched[slots] > newcomer.stale_after_bytes)
            rank[stale], age[stale] = _Rank.STALE, segments.touched[slots[stale]]
    rank[warmed & ~pinned[owners]] = _Rank.WARMED
    rank[held] = np.where(copies[held], _Rank.HELD_COPY, _Rank.HELD)
    age[held & copies] = segments.generations[slots[held & copies]]
    gone = idle[owners] & ~warmed
    rank[gone], group[gone] = _Rank.IDLE, seen[owners[gone]] + held[gone] * now
    is_low, allowed = low_priority[owners], np.ones(len(slots), bool)
    if newcomer is not None and newcomer.is_low_priority:
        # An entry on its way from disk needs RAM for a moment, and takes it from bytes that the disk has too.
        allowed = is_low | (copy & copies & ~held)
        rank[~is_low & ~gone], rank[rank == _Rank.OWN_DERIVED] = _Rank.PINNED, _Rank.OTHER
        rank[rank == _Rank.OWN_COPY] = _Rank.OWN
    else:
        rank[is_low], group[is_low] = _Rank.LOW_PRIORITY, 2 * ~gone[is_low] + ~copies[is_low]
    order = np.lexsort((age, group, rank))
    return slots[order[allowed[order] & (rank[order] <= precedence)]]
