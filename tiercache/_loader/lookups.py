"""Cached samples that are looked up together, for a reader that takes them a few at a time."""

from dataclasses import replace

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._client.places import MovedError, Places
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._datasets.base import Dataset
from tiercache._formats.located import Read


class Lookup:
    """`data` must load what it locates. Have the daemon read `wanted` into `places`, and then `load` on any thread."""

    def __init__(self, data: Dataset, indices: Ints) -> None:
        (located,) = data.locate(indices)
        self.data, self._indices = data, indices
        self.wanted, self.places = located.wanted, Places(located.wanted.ranges)
        self.size_bytes = self.wanted.ranges.total_bytes
        self._others: Columns = {}
        if data.whole_field:  # it is left empty
            self._others = data.load(indices, lambda wanted, sink: sink.start(wanted.ranges.lengths))

    def load(self, first: int, count: int) -> Columns | None:
        """So many of its samples from number `first`, or None if they have been evicted meanwhile."""

        def read(wanted: Wanted, sink: Sink) -> None:
            self.places.copy(first, wanted.ranges, sink)

        try:
            if field := self.data.whole_field:
                others = {name: column[first : first + count] for name, column in self._others.items()}
                return others | {field: self.places.values(first, count)}
            return self.data.load(self._indices[first : first + count], read)
        except MovedError:
            return None

    def load_again(self, first: int, count: int, read: Read) -> Columns:
        """The same, from the daemon. They were counted when they were looked up."""
        indices = self._indices[first : first + count]
        return self.data.load(indices, lambda wanted, sink: read(replace(wanted, counting=Counting.REPEATED), sink))
