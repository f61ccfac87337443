"""Samples that can be told apart only once their block is decoded, such as the rows of a row group.

Records of one size are cached end to end. Others are cached as their offsets, and then the records. A batch reads its
samples' offsets, and then just their records, so its cost does not depend on the size of the blocks.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, Ranges, starts_of
from tiercache._base.rules import UNKNOWN_OFFSET
from tiercache._client.sinks import Flat, Slices
from tiercache._cost.usage import Counting
from tiercache._formats.located import Read
from tiercache._formats.reading.derived import Derived
from tiercache.errors import DatasetError

_OFFSET = np.dtype("<i8")


class BlockRecords(Derived):
    """Derived blocks that hold their samples' records. A sample of varying size may have several, its `cells`."""

    def with_offsets(self, block: int, lengths: Ints, parts: Iterable[Any], cells: int = 1) -> bytes:
        """Return what `decode` must give for records of these lengths, whose bytes are `parts` laid end to end."""
        if len(lengths) != cells * (samples := self.blocks.samples[block]):
            raise DatasetError(
                f"{self._describe(block)} has {len(lengths)} samples, but its index says {samples}: mend the file"
            )
        offsets = starts_of(lengths) + (len(lengths) + 1) * _OFFSET.itemsize
        return b"".join([offsets.astype(_OFFSET).data, *parts])

    def ranges(self, indices: Ints, record_bytes: int | None) -> Ranges:
        """Return the samples' ranges in their blocks. Without a `record_bytes`, they have only a likely length."""
        blocks, numbers = self.blocks.place(indices)
        if record_bytes is not None:
            return Ranges.of(blocks, numbers * record_bytes, np.full_like(numbers, record_bytes))
        lengths = np.maximum(1, self.blocks.sizes[blocks] // self.blocks.samples[blocks])
        return Ranges.of(blocks, np.full_like(blocks, UNKNOWN_OFFSET), lengths)

    def read_even(self, indices: Ints, read: Read, record_bytes: int) -> NDArray[np.uint8]:
        """Return records of one size, end to end. That takes one round trip, and no loop over them."""
        self.read(self.ranges(indices, record_bytes), sink := Flat(), read)
        return sink.result()

    def read_ragged(self, indices: Ints, read: Read, cells: int = 1) -> list[bytes]:
        """Return the records of these samples, from blocks that `with_offsets` made."""
        bounds = self.ranges(indices, cells * _OFFSET.itemsize)
        bounds.lengths += _OFFSET.itemsize
        self.read(bounds, offsets := Flat(), read, counting=Counting.UNCOUNTED)
        table = offsets.result().view(_OFFSET).reshape(len(indices), cells + 1)
        ranges = Ranges.of(bounds.rows.repeat(cells), table[:, :-1].reshape(-1), np.diff(table).reshape(-1))
        self.read(ranges, records := Slices(), read)
        return records.result()
