"""A client's map of the RAM tier.

A segment's bytes never change while it keeps its generation, and the arena ends with each segment's present one.
So a copy made after the lease is right if its segments then still have the generations that they had under it.
"""

import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints


class Arena(mmap.mmap):
    _segment_bytes: int
    _generations: NDArray[np.uint32]

    @classmethod
    def of(cls, fd: int, size_bytes: int, segment_bytes: int) -> "Arena":
        arena, slots = cls(fd, size_bytes, prot=mmap.PROT_READ), size_bytes // segment_bytes
        table = mmap.mmap(fd, 4 * slots, prot=mmap.PROT_READ, offset=size_bytes + -size_bytes % mmap.PAGESIZE)
        arena._segment_bytes, arena._generations = segment_bytes, np.frombuffer(table, np.uint32)
        return arena

    def generations_at(self, addresses: Ints) -> NDArray[np.uint32]:
        fence = threading.Lock()
        for _ in range(2):  # releasing and then acquiring keeps any processor from looking before it has copied
            with fence:
                pass
        return self._generations[addresses // self._segment_bytes]
