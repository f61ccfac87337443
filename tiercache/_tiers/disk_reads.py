"""Many reads of the disk tier, as columns, so that those which wait their turn take no Python objects."""

import os
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Flags, Ints
from tiercache._protocol import segments
from tiercache._tiers.extents import Extents, Keys

STRIDE = 1 << 32
"""An extent's address is its segment's slot times this, plus its position in the file."""


def locations_in(keys: Keys, extents: Extents, skipped: Ints, lengths: Ints) -> Ints:
    """Return the `segments.table_of` for pieces that start `skipped` bytes into these extents."""
    positions, extent_bytes = extents["address"] % STRIDE, extents["length"].astype(np.int64)
    return segments.table_of(keys, extents["generation"], positions, extent_bytes, skipped, lengths)


@dataclass(slots=True)
class DiskReads:
    """For each read: its extent, how far into that it starts, its length, and its address in `buffer`."""

    keys: Keys
    extents: Extents
    skipped: Ints
    lengths: Ints
    addresses: Ints
    buffer: memoryview

    def run(self, directory_fd: int) -> tuple[Flags, dict[int, OSError]]:
        """Say of each read whether it verified, and give the errors of segments by generation. It blocks."""
        order = self.extents["address"].argsort()
        table = locations_in(self.keys, self.extents, self.skipped, self.lengths)[:, order]
        values = segments.read_verified(directory_fd, table, len(order), self.buffer, self.addresses[order])
        outcomes, errors = np.ones(len(order), bool), {}
        for at, value in enumerate(values):
            if isinstance(value, int):
                outcomes[order[at]] = False
                if value:
                    errors[int(table[0, at])] = OSError(value, os.strerror(value))
        return outcomes, errors
