"""Answers to a connection's requests about derived data, which `engine.derived` explains."""

import functools
import os

import numpy as np

from tiercache._base import linux
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.rules import BLOCK_SPAN_BYTES, REUSED_FILE_BYTES
from tiercache._cost.usage import Counting, Usage
from tiercache._daemon import guests
from tiercache._daemon.claims import Claims
from tiercache._daemon.link import Link
from tiercache._daemon.reading import lend
from tiercache._daemon.sampling import ServedConnection
from tiercache._engine.blocks import lengths_of
from tiercache._engine.context import BlockSource, DerivedSource, ObjectSource, Waits
from tiercache._engine.engine import Engine
from tiercache._engine.reads import Reader
from tiercache._engine.reasons import Reason
from tiercache._fetch.limiter import Priority
from tiercache._protocol import messages, replies
from tiercache._tiers.eviction import Precedence


def _resolve(engine: Engine, table: ObjectSource, entries: messages.DerivedEntries) -> tuple[DerivedSource, Ints]:
    """Return the source of the entries that a request names, and their rows in it."""
    if max(entries.rows, default=0) >= len(table.sizes):
        raise messages.ProtocolError(f"table {entries.table} does not have these rows")
    if isinstance(table, BlockSource):
        return table, ints(entries.rows)
    rows, names, sizes = entries.rows, entries.names, entries.lengths
    if not (len(rows) == len(names) == len(sizes) > 0 and 0 < min(sizes) <= max(sizes) < BLOCK_SPAN_BYTES):
        raise messages.ProtocolError("a request needs at least one derived entry, and each needs a name and a size")
    return engine.derived.low_priority(table, entries.recipe, *ints([rows, names, sizes])), np.arange(len(rows))


async def claim(
    engine: Engine, table: ObjectSource, request: messages.ClaimDerived, claims: Claims, holder: ServedConnection
) -> replies.Counts:
    """Claim absent blocks. A client waits only while it has no claim, so two of them cannot wait for each other."""
    source, blocks = _resolve(engine, table, request.entries)
    if not isinstance(source, BlockSource):
        raise messages.ProtocolError("only blocks can be claimed")
    names = [f"block {name.hex()}" for name in source.names(blocks)]
    for plan in engine.plans:
        if plan.is_for(source):
            plan.note_absent()
    while True:
        states, left = lengths_of(engine.tiers, source, blocks).tolist(), request.most
        for at, name in enumerate(names):
            if states[at] < 0:
                is_taken = left > 0 and claims.take(name, holder)
                states[at], left = messages.YOURS if is_taken else messages.NOT_YOURS, left - is_taken
        if set(states) != {messages.NOT_YOURS}:
            return replies.Counts(states)
        await claims.wait(names)


async def put(engine: Engine, table: ObjectSource, request: messages.PutDerived, fd: int) -> replies.Counts:
    (source, rows), lengths = _resolve(engine, table, request.entries), request.entries.lengths
    if request.is_reused:
        if isinstance(source, BlockSource) or not linux.has_seals(fd, linux.SEAL_SHRINK):
            raise messages.ProtocolError("only low-priority entries may come in a reused file, which cannot shrink")
        fits = sum(lengths) <= min(os.fstat(fd).st_size, REUSED_FILE_BYTES)
    else:
        guests.check_unchangeable(fd)
        fits = sum(lengths) + 1 == os.fstat(fd).st_size
    if len(lengths) != len(rows) or not fits:
        raise messages.ProtocolError("the lengths of the derived entries do not add up to their file's")
    return replies.Counts((await engine.derived.put(source, rows, ints(lengths), fd, request.is_reused)).tolist())


async def read(engine: Engine, table: ObjectSource, request: messages.ReadDerived, link: Link) -> None:
    """Lend the spans that are in RAM or can be brought there now, and say what to do about the other entries."""
    (source, rows), ram = _resolve(engine, table, request.entries), engine.tiers.ram
    source.tenant.clock += request.source_bytes
    reason = Reason(Priority.DEMAND, "demand", engine.tiers.new_token(), Precedence.STAGE)
    if request.spans:
        ranges = Ranges.of(rows, *messages.unpack(request.spans, 2))
        if len(ranges.lengths) != len(rows) or not ranges.lengths.all():
            raise messages.ProtocolError("each derived entry needs one span, which is not empty")
        source.check(ranges)
        ready, absent = await engine.derived.stage(source, ranges, reason)
    else:
        ranges, ready = Ranges.of(rows, 0 * rows, source.sizes), np.zeros(len(rows), bool)
        absent = np.isin(rows, engine.tiers.missing(source, ranges).tags)
    states = np.where(ready, ranges.lengths, messages.UNSTAGED)
    if absent.any():
        fits = source.sizes[absent].cumsum() <= engine.derived.room_bytes(source)
        states[absent] = np.where(fits, messages.YOURS, messages.NOT_YOURS)

    # A read that lost these to eviction would wait for room, which a low-priority entry may never be given.
    slots = source.find(ram.pool, ranges[ready]).addresses // ram.pool.stride
    ram.pin(slots)
    try:
        ranges.lengths = np.where(ready, ranges.lengths, 0)
        lend_part = functools.partial(lend, link, messages.pack(states))
        reader = Reader(lend_part, link.close, Waits(), Usage(), counting=Counting.UNCOUNTED)
        await engine.reads.read(source, ranges, reason, reader)
    finally:
        ram.unpin(slots)
