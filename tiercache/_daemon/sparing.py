"""A connection's requests about spares: `engine.spares` says what they are."""

import os

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._base.rules import BLOCK_SPAN_BYTES
from tiercache._cost.usage import Counting, Usage
from tiercache._daemon import guests
from tiercache._daemon.link import Link
from tiercache._engine.context import ObjectSource, Waits
from tiercache._engine.engine import Engine
from tiercache._engine.reads import Part, Reader
from tiercache._engine.spares import Spares, SpareSource
from tiercache._protocol import messages


def _source(spares: Spares, parent: ObjectSource, request: messages.Recall | messages.Offer) -> SpareSource:
    objects, names, sizes = messages.unpack(request.spares, 3)
    if not len(sizes) or not 0 < sizes.min() <= sizes.max() < BLOCK_SPAN_BYTES:
        raise messages.ProtocolError("a request needs at least one spare, and each needs a size")
    return spares.source(parent, request.recipe, objects, names, sizes)


async def recall(engine: Engine, link: Link, parent: ObjectSource, request: messages.Recall) -> None:
    spares, ram = engine.keeper.spares, engine.tiers.ram
    source = _source(spares, parent, request)
    source.tenant.clock += request.source_bytes
    rows, reason = np.arange(len(source.sizes)), spares.new_reason()
    if request.spans:
        offsets, lengths = messages.unpack(request.spans, 2)
        ranges = Ranges.of(rows, offsets, lengths)
        if len(ranges.lengths) != len(rows) or not ranges.lengths.all():
            raise messages.ProtocolError("each spare needs one span, which is not empty")
        source.check(ranges)
        ready, absent = await spares.stage(source, ranges, reason)
    else:
        ranges, ready = source.whole(rows), np.zeros(len(rows), bool)
        absent = np.isin(rows, engine.tiers.missing(source, ranges).tags)
    states = np.where(ready, ranges.lengths, messages.UNSTAGED)
    if absent.any():
        fits = source.sizes[absent].cumsum() <= spares.room_bytes(source)
        states[absent] = np.where(fits, messages.YOURS, messages.NOT_YOURS)

    async def lend(part: Part) -> None:
        pieces = messages.pack(part.places, part.addresses, part.lengths)
        link.send(messages.Pieces(pieces, part.last, messages.pack(states)))
        if not isinstance((await link.receive())[0], messages.Release):
            link.close()

    # A read that lost these to eviction would wait for room, which a spare may never be given.
    slots = source.find(ram.pool, ranges[ready]).addresses // ram.pool.stride
    ram.pin(slots)
    try:
        ranges.lengths = np.where(ready, ranges.lengths, 0)
        reader = Reader(lend, link.close, Waits(), Usage(), counting=Counting.UNCOUNTED)
        await engine.reads.read(source, ranges, reason, reader)
    finally:
        ram.unpin(slots)


async def offer(engine: Engine, parent: ObjectSource, request: messages.Offer, fd: int) -> messages.Done:
    source = _source(engine.keeper.spares, parent, request)
    guests.check_unchangeable(fd)
    if source.sizes.sum() != os.fstat(fd).st_size:
        raise messages.ProtocolError("the spares' sizes do not add up to their file's")
    await engine.keeper.spares.keep(source, os.dup(fd))
    return messages.Done()
