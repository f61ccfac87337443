"""Which node owns each block of an object's version, by rendezvous hashing. No I/O.

Every node scores every block, and the highest score owns it. So nodes agree without talking, and one that joins or
leaves moves only its own share.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tiercache._base.objects import digests_of
from tiercache._base.ranges import Ints, Ranges, expand
from tiercache._base.rules import PEER_BLOCK_BYTES

_SCORES_AT_ONCE = 1 << 16

Words = NDArray[np.uint64]


def _mixed(words: Words) -> Words:
    """Apply SplitMix64's finaliser, after which each bit depends on all the others."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def node_keys(names: Sequence[str]) -> Words:
    return digests_of(names)[:, 0]


def owners(nodes: Words, digests: Words, offsets: Ints) -> Ints:
    """Return the position in `nodes` of the owner of each offset, in the object with the digest beside it."""
    blocks = _mixed(digests[:, 0] + (offsets // PEER_BLOCK_BYTES).astype(np.uint64)) ^ digests[:, 1]
    found, step = np.empty(len(blocks), np.int64), max(1, _SCORES_AT_ONCE // len(nodes))
    for at in range(0, len(blocks), step):
        found[at : at + step] = _mixed(blocks[at : at + step, None] ^ nodes).argmax(axis=1)
    return found


def cut_at_blocks(ranges: Ranges) -> Ranges:
    """Split nonempty ranges where they pass from one block into the next."""
    firsts = ranges.offsets // PEER_BLOCK_BYTES
    whole, place = expand((ranges.ends - 1) // PEER_BLOCK_BYTES - firsts + 1)
    parts, starts = ranges[whole], (firsts[whole] + place) * PEER_BLOCK_BYTES
    offsets = np.maximum(parts.offsets, starts)
    return Ranges(parts.rows, offsets, np.minimum(parts.ends, starts + PEER_BLOCK_BYTES) - offsets, parts.tags)
