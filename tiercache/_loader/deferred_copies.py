"""Batches that need only copying from the tiers, which is put off until just before they are taken.

Copying into memory that the last batch has just left, and that is still in the processor's cache, takes little
more than half the time. So a whole chunk is looked up at once, and copied a few megabytes at a time.
"""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tiercache._base.columns import Columns
from tiercache._base.units import MIB
from tiercache._loader.batches import batches_of
from tiercache._loader.deliveries import Delivery
from tiercache._loader.lookups import Lookup
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.planner import Chunk
from tiercache._loader.reader import ChunkReader, Loaded
from tiercache._order.order import Block

_COPY_BYTES = 8 * MIB


@dataclass(slots=True, eq=False)
class DeferredCopy:
    """Some of a chunk's batches, from its sample number `first`, which one thread copies and makes.

    `place` is the number of the first batch, counted across epochs.
    """

    pipeline: Pipeline
    lookup: Lookup
    first: int
    block: Block
    place: int
    deliveries: list[Delivery]

    @property
    def size_bytes(self) -> int:
        return self.lookup.size_bytes * self.block.indices.size // self.lookup.samples

    def copy(self) -> bool:
        """Make the batches, or return False if their bytes have been evicted meanwhile."""
        try:
            if (columns := self.lookup.load(self.first, self.block.indices.size)) is None:
                return False
        except Exception as error:
            self.fail(error)
            return True
        if self.lookup.locations.is_partly_on_disk:
            self._note_read(Loaded({}, time.monotonic(), disk_share=1.0))
        self._make(columns)
        return True

    def read_again(self, reader: ChunkReader) -> None:
        """Make the batches from a new read of the daemon. Call it on the reader's thread."""
        load = functools.partial(self.lookup.load_again, self.first, self.block.indices.size)
        self._note_read(loaded := reader.timed(load, self.block.epoch, self.place))
        self._make(loaded.columns)

    def fail(self, error: BaseException) -> None:
        """Have the consumer meet the error at the first batch that is not made."""
        for delivery in self.deliveries:
            if not delivery.is_done:
                delivery.fail(error)

    def _note_read(self, loaded: Loaded) -> None:
        for delivery in self.deliveries:
            delivery.read_at, delivery.store_share, delivery.disk_share = loaded[1:]

    def _make(self, columns: Columns) -> None:
        for batch, delivery in zip(batches_of(self.pipeline, self.block, columns), self.deliveries, strict=True):
            delivery.finish(self.pipeline, batch, Exception)  # on the consumer's thread, Ctrl-C must get through


def deferred_copies(pipeline: Pipeline, chunk: Chunk, lookup: Lookup, loaded: Loaded) -> Iterator[DeferredCopy]:
    count = max(1, _COPY_BYTES * len(chunk.block) // max(1, lookup.size_bytes))
    for row in range(0, len(chunk.block), count):
        block, first = chunk.block.part(row, count), row * chunk.block.indices.shape[1]
        place, deliveries = chunk.step + 1 - len(chunk.block) + row, [Delivery.of(loaded) for _ in block.indices]
        yield DeferredCopy(pipeline, lookup, first, block, place, deliveries)
