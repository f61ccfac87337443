"""Checking the disk tier on request."""

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._base.units import MIB
from tiercache._engine.hierarchy import Hierarchy
from tiercache._tiers.disk_reads import DiskReads

_VERIFY_BYTES = 16 * MIB


async def verify(tiers: Hierarchy) -> tuple[int, int]:
    """Read the whole disk tier, dropping what is damaged. Returns the bytes read and the extents dropped."""
    if tiers.disk is None:
        return 0, 0
    await tiers.disk.flushed()
    keys, extents = tiers.disk.pool.extents.everything()
    order = extents["address"].argsort()
    keys, extents = keys[order], extents.take(order)
    scratch = memoryview(bytearray(int(extents["length"].max(initial=0))))
    todo, damaged = Ranges.of(np.arange(len(order)), order, extents["length"]), 0
    while len(todo):
        now, todo = todo.split_at(_VERIFY_BYTES)
        reads = DiskReads(keys[now.rows], extents[now.rows], 0 * now.rows, now.lengths, 0 * now.rows, scratch)
        damaged += (await tiers.disk.read(reads, drop_segments=True))[1]
    return int(extents["length"].sum()), damaged
