"""Derived blocks: which of them are whole, and which a plan holds.

The engine never makes a block, and does not know its length beforehand. So the last extent stored for it is a one-byte
end mark, whose offset tells the length. A block is whole where the tiers have its end mark and all before that.
"""

import numpy as np

from tiercache._base.ranges import Ints, Ranges
from tiercache._base.rules import BLOCK_SPAN_BYTES
from tiercache._engine.context import BlockSource
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.room import hold
from tiercache._tiers.pool import Holds, Pool, Space


def _everywhere(blocks: Ints) -> Ranges:
    return Ranges.of(blocks, 0 * blocks, np.full_like(blocks, 2 * BLOCK_SPAN_BYTES))


def lengths_of(tiers: Hierarchy, source: BlockSource, blocks: Ints) -> Ints:
    """Return the length of each block that is whole, and -1 for the others."""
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
        self._holds = dict(zip(tiers.pools, holds, strict=True))
        self._until: dict[bytes, int] = {}

    def add(self, source: BlockSource, blocks: Ints, until: Ints) -> None:
        """Hold these blocks in the slowest tier that has them, since the faster one can be filled from there."""
        for name, step in zip(source.names(blocks), until.tolist(), strict=True):
            self._until[name] = max(step, self._until.get(name, step))
        ranges = _everywhere(blocks).tagged(until)
        for pool, holds in reversed(self._holds.items()):
            found = source.find(pool, ranges)
            np.maximum.at(holds.until, found.extents["address"] // pool.stride, found.pieces.tags)
            ranges = found.holes

    def hold_new(self, name: bytes, pool: Pool, spaces: list[Space]) -> None:
        """Hold the room that a block is being written to, if the plan needs that block."""
        if name in self._until:
            hold(self._holds[pool], spaces, self._until[name])

    def passed(self, step: int) -> None:
        self._until = {name: until for name, until in self._until.items() if until > step}
