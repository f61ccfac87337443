"""Many reads of the disk tier, as columns, so that those which wait their turn take no Python objects."""

import itertools
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Flags, Ints
from tiercache._tiers.extents import KEY, Extents, Keys
from tiercache._tiers.segment_files import Location, SegmentFiles

STRIDE = 1 << 32
"""An extent's address is its segment's slot times this, plus its position in the file."""


@dataclass(slots=True)
class DiskReads:
    """For each read: its extent, how far into that it starts, its length, and its address in `buffer`."""

    keys: Keys
    extents: Extents
    skipped: Ints
    lengths: Ints
    addresses: Ints
    buffer: memoryview

    def run(self, files: SegmentFiles) -> tuple[Flags, dict[int, OSError]]:
        """Whether each was filled with bytes that verify, and the errors of segments by generation. It blocks."""
        order = self.extents["address"].argsort()
        extents, raw, buffer = self.extents.take(order), self.keys[order].tobytes(), self.buffer
        columns = [extents["generation"], extents["address"] % STRIDE, extents["length"], self.skipped[order]]
        columns += [self.addresses[order], (self.addresses + self.lengths)[order]]
        rows = zip(range(0, len(raw), KEY.itemsize), *(column.tolist() for column in columns), strict=True)
        reads = [
            (Location(generation, position, length, raw[at : at + KEY.itemsize]), skip, buffer[start:end])
            for at, generation, position, length, skip, start, end in rows
        ]
        outcomes, errors = np.zeros(len(reads), bool), {}
        todo = list(zip(order.tolist(), reads, strict=True))
        for may_wait in (False, True):
            started = []
            for generation, group in itertools.groupby(todo, lambda entry: entry[1][0].generation):
                entries = list(group)
                try:
                    results = files.read(generation, [read for _, read in entries], may_wait)
                except OSError as error:
                    errors[generation] = error.with_traceback(None)
                    continue
                for entry, result in zip(entries, results, strict=True):
                    outcomes[entry[0]] = bool(result)
                    started += [entry] if result is None else []
            todo = started
        return outcomes, errors
