"""Filling, emptying and checking the cache on request."""

import asyncio
import time

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._base.units import MIB
from tiercache._engine.context import Source
from tiercache._engine.flights import Reason
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.rules import TIGHT_GAP_BYTES
from tiercache._fetch.gate import Priority
from tiercache._tiers.disk_reads import DiskReads
from tiercache._tiers.eviction import Claim
from tiercache._tiers.extents import split_keys
from tiercache.errors import TiercacheError

_DRAIN_SECONDS = 5.0
_VERIFY_BYTES = 16 * MIB


def absent(tiers: Hierarchy, source: Source, ranges: Ranges) -> Ranges:
    """The GETs that it would take to have all of `ranges` in the cache. What is on its way may yet fail."""
    ranges = ranges.nonempty().coalesced()
    found = source.find(tiers.ram.pool, source.find(tiers.disk.pool, ranges).holes if tiers.disk else ranges)
    pending = tiers.flights.pending(found.extents)
    holes = found.holes if pending is None else Ranges.join(found.holes, found.pieces[pending]).coalesced()
    return holes.cut(tiers.flights.max_bytes)


def begin_warming(source: Source) -> None:
    """Let what a dataset has, and this warming does not touch, give way to it: old versions, or another share."""
    if not source.tenant.epoch_bytes and source.tenant.size_bytes:
        source.tenant.clock += int(source.tenant.stale_after_bytes) + 1


async def warm(tiers: Hierarchy, source: Source, ranges: Ranges) -> list[str]:
    """Fetch what is absent, for as long as it can be kept. Returns the errors met."""
    # A part that another reader had cached may give way during the first pass.
    return await _warm_once(tiers, source, ranges) or await _warm_once(tiers, source, ranges)


async def _warm_once(tiers: Hierarchy, source: Source, ranges: Ranges) -> list[str]:
    flights, errors = tiers.flights, dict[str, None]()
    reason = Reason(Priority.WARM, "warm", tiers.new_token(), Claim.KEEP)
    todo = ranges.nonempty().coalesced()
    tiers.tenants.note_use(source.tenant, todo.total_bytes, time.time())
    for pool in tiers.pools:
        pool.touch(source.find(pool, todo).extents["address"] // pool.stride, source.tenant)
    todo, mine = tiers.missing(source, todo).coalesced(TIGHT_GAP_BYTES), []
    try:
        stalled = False
        while len(todo := tiers.missing(source, todo).cut(flights.max_bytes)):
            started = flights.from_store(source, todo, reason)
            todo = todo[started:]
            mine += list(flights.active.values())[-started:] if started else []
            if not len(todo) or (stalled and not started):
                break
            busy = [flight.task for flight in flights.active.values() if flight.reason.priority is Priority.WARM]
            stalled = not busy
            if busy:
                await asyncio.wait(busy, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.sleep(0.005)
            elif tiers.disk:
                await tiers.disk.flushed()
        on_the_way = source.find(tiers.ram.pool, ranges.nonempty()).extents["flight"].tolist()
        if tasks := [flights.active[number].task for number in set(on_the_way) & flights.active.keys()]:
            await asyncio.wait(tasks)
    finally:
        flights.cancel([reason])
    for flight in mine:
        if isinstance(flight.error, TiercacheError):
            errors[str(flight.error)] = None
    if tiers.disk:
        await tiers.disk.flushed()
    return list(errors)


async def evict(tiers: Hierarchy, source: Source | None) -> int:
    """Free every segment with the source's objects or blocks derived from them, or all. Returns their size."""
    freed = [0] * len(tiers.pools)
    for tenant in tiers.tenants.all:
        if source is None or tenant.name.startswith(source.tenant.name):
            tenant.pinned_until = 0.0
    deadline = time.monotonic() + _DRAIN_SECONDS
    while True:
        busy = False
        for number, pool in enumerate(tiers.pools):
            slots = np.flatnonzero(pool.segments.serials)
            if source is not None:
                keys, extents = pool.extents.everything()
                ours = np.isin(split_keys(keys)[0][:, 0], source.digests(np.arange(len(source.table)))[:, 0])
                slots = np.unique(extents["address"][ours] // pool.stride)
            busy |= bool(pool.segments.pins[slots].any())
            slots = slots[pool.segments.pins[slots] == 0]
            freed[number] += int(pool.segments.sizes[slots].sum())
            for slot in slots.tolist():
                pool.free(slot)
            if pool is tiers.ram.pool:
                tiers.ram.wipe(slots.tolist())
        if not busy or time.monotonic() > deadline:
            break
        await tiers.ram.unpinned(0.05)
    if tiers.disk:
        await tiers.disk.flushed()
    return max(freed)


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
