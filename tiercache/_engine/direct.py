"""Letting clients read the disk tier themselves.

A sample that RAM would hold only until it is read gains nothing by passing through it: that costs a second copy,
and has one process read for the whole node. So its reader is told where it lies on disk, and verifies it there.
"""

import time

from tiercache._base.ranges import Ranges
from tiercache._base.rules import SMALL_READ_BYTES
from tiercache._engine.context import ObjectSource
from tiercache._engine.hierarchy import Hierarchy
from tiercache._tiers.disk_reads import STRIDE
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import Found
from tiercache._tiers.tenants import UNPLANNED


def left_on_disk(tiers: Hierarchy, source: ObjectSource, holes: Ranges) -> Found | None:
    """Those of RAM's `holes` that the caller should read from disk, if any."""
    tenant, ram = source.tenant, tiers.ram.pool
    if (
        tiers.disk is None
        or time.monotonic() < source.caller.reads_disk_from
        or source.is_derived
        or tenant.name == UNPLANNED
        # A disk that is too small recycles its segments, so a planned read may be gone before its turn.
        or not ram.capacity_bytes < tenant.working_bytes <= tiers.capacity_for(tiers.disk.pool, tenant)
        or holes.total_bytes < SMALL_READ_BYTES * max(1, len(holes))
        or ram.room_bytes(tenant, Precedence.KEEP, True, 0)
    ):
        return None
    found = source.find(tiers.disk.pool, holes)
    tiers.disk.pool.touch(found.extents["address"] // STRIDE, tenant)
    return found if len(found.pieces) else None
