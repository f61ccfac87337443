"""Batches that need only copying from the tiers, which is put off until just before they are taken.

Copying into memory that the last batch has just left, and that is still in the processor's cache, takes little
more than half the time. So a whole chunk is looked up at once, and copied a few megabytes at a time.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from tiercache._base.units import MIB
from tiercache._client.channel import Wanted
from tiercache._client.places import MovedError, Places
from tiercache._client.sinks import Sink
from tiercache._data.base import Dataset
from tiercache._data.columns import Columns
from tiercache._data.loading.batches import batches_of
from tiercache._data.loading.deliveries import Delivery
from tiercache._data.loading.planner import Chunk
from tiercache._data.loading.reader import Loaded, Reader
from tiercache._data.loading.recipe import Recipe
from tiercache._data.order.order import Block

_PORTION_BYTES = 8 * MIB


@dataclass(slots=True, eq=False)
class Portion:
    """Some of a chunk's batches, from its sample number `first`. One thread makes them, whichever it is.

    `place` is that of the first, counted across epochs.
    """

    recipe: Recipe
    source: Dataset
    block: Block
    place: int
    places: Places
    first: int
    deliveries: list[Delivery]

    def copy(self) -> bool:
        """Make the batches, unless their bytes have been evicted meanwhile."""

        def read(wanted: Wanted, sink: Sink) -> None:
            self.places.copy(self.first, wanted.ranges, sink)
            if self.places.is_partly_on_disk:
                self._note_read(Loaded({}, time.monotonic(), disk_share=1.0))

        try:
            self._make(self.source._load(self.block.indices.reshape(-1), read))
        except MovedError:
            return False
        except Exception as error:
            self.deliveries[0].fail(error)
        return True

    def read_again(self, reader: Reader) -> None:
        """Make them from the daemon, on the reader's thread."""
        try:
            loaded = reader.load_again(self.source, self.block, self.place)
        except Exception as error:
            self.deliveries[0].fail(error)
            return
        self._note_read(loaded)
        self._make(loaded.columns)

    def _note_read(self, loaded: Loaded) -> None:
        for delivery in self.deliveries:
            delivery.read_at, delivery.store_share, delivery.disk_share = loaded[1:]

    def _make(self, columns: Columns) -> None:
        for batch, delivery in zip(batches_of(self.recipe, self.block, columns), self.deliveries, strict=True):
            delivery.finish(self.recipe, batch, Exception)  # on the consumer's thread, Ctrl-C must get through


def portions_of(recipe: Recipe, source: Dataset, chunk: Chunk, places: Places, loaded: Loaded) -> Iterator[Portion]:
    count = max(1, _PORTION_BYTES * len(chunk.block) // max(1, chunk.size_bytes))
    for row in range(0, len(chunk.block), count):
        block, first = chunk.block.part(row, count), row * chunk.block.indices.shape[1]
        place, deliveries = chunk.step + 1 - len(chunk.block) + row, [Delivery.of(loaded) for _ in block.indices]
        yield Portion(recipe, source, block, place, places, first, deliveries)
