"""Which node holds which samples. No I/O.

A dataset is cut into parts that do not depend on the cluster. Each part ranks the nodes by a hash of their
names, and goes to the first that is not full. So a node that joins or leaves moves little but its own share.
"""

from collections.abc import Sequence

import numpy as np

from tiercache._base.objects import digests_of
from tiercache._base.ranges import Ints
from tiercache._order.hashing import hash_of
from tiercache._order.layout import Layout

_MAX_PARTS = 16384
_SLACK = 1.05


def shares(layout: Layout, names: Sequence[str]) -> list[Ints]:
    """For each node, a row for each of its parts: the part's first place, and the place after its last."""
    count = min(layout.runs, _MAX_PARTS)
    firsts = layout.bounds(np.arange(count) * layout.runs // max(1, count))[0]
    parts = np.stack([firsts, np.append(firsts, layout.samples)[1:]], axis=1)
    keys = (digests_of(names)[:, 0] >> np.uint64(1)).astype(np.int64)
    room = np.full(len(names), _SLACK * layout.samples / len(names))
    owners = np.empty(count, np.int64)
    for number, (first, end) in enumerate(parts.tolist()):
        ranking = hash_of(number, keys).argsort()
        has_room = room[ranking] >= end - first
        owners[number] = owner = ranking[has_room.argmax() if has_room.any() else room[ranking].argmax()]
        room[owner] -= end - first
    return [parts[owners == number] for number in range(len(names))]
