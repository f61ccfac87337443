"""Cached samples that are looked up together, for a reader that takes them a few at a time."""

from dataclasses import replace

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._client.locations import SavedLocations
from tiercache._client.sinks import Flat, Sink, Slices
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._datasets.base import Dataset
from tiercache._datasets.mixing import Mix
from tiercache._formats.located import Read


class _MovedError(Exception):
    """The bytes are no longer where they were found."""


class Lookup:
    """Some samples of a dataset that `loads_what_it_locates`, and where their bytes lie.

    Call `find`, or have the daemon read `wanted` into `locations`, and then call `load` on any thread.
    """

    def __init__(self, data: Dataset, indices: Ints) -> None:
        (located,) = data.locate(indices)
        self.data, self._indices = data, indices
        self.wanted, self.locations = located.wanted, SavedLocations(located.wanted.ranges)
        self.size_bytes, self.samples = self.wanted.ranges.total_bytes, len(indices)
        self._others = data.labels(indices) if data.array_field else {}
        """The fields that need no bytes, which are made once."""
        if data.whole_field:
            self._others = data.load(indices, lambda wanted, sink: sink.start(wanted.ranges.lengths))

    def find(self, read: Read) -> None:
        read(self.wanted, self.locations)

    def load(self, first: int, count: int) -> Columns | None:
        """Copy `count` samples from number `first`, or return None if they have been evicted meanwhile."""
        others = {name: column[first : first + count] for name, column in self._others.items()}
        if field := self.data.whole_field:
            values = Slices()
            return others | {field: values.result()} if self.locations.copy(first, first + count, values) else None
        if self.data.array_field:
            if not self.locations.copy(first, first + count, flat := Flat()):
                return None
            field, dtype = self.data.array_field
            return {field: flat.result().view(dtype.base).reshape(count, *dtype.shape), **others}

        def read(wanted: Wanted, sink: Sink) -> None:
            end = first + len(wanted.ranges)
            if not (wanted.ranges.equals(self.wanted.ranges[first:end]) and self.locations.copy(first, end, sink)):
                raise _MovedError

        try:
            return self.data.load(self._indices[first : first + count], read)
        except _MovedError:
            return None

    def load_again(self, first: int, count: int, read: Read) -> Columns:
        """Read the same samples from the daemon. They were counted when they were looked up."""
        indices = self._indices[first : first + count]
        return self.data.load(indices, lambda wanted, sink: read(replace(wanted, counting=Counting.REPEATED), sink))


class MixedLookup(Lookup):
    """The same for a mix whose sources share an `array_field`. It has a read for each, and copies from all at once."""

    def __init__(self, data: Mix, indices: Ints, places: Ints | None) -> None:
        assert data.array_field
        self.data, self._indices, self._sample_bytes = data, indices, data.array_field[1].itemsize
        self.size_bytes, self.samples = self._sample_bytes * len(indices), len(indices)
        self._located, self._others = data.look_up(indices, places)

    def find(self, read: Read) -> None:
        parts = []
        for located in self._located:
            parts.append(SavedLocations(located.wanted.ranges))
            read(located.wanted, parts[-1])
        self.locations = SavedLocations.interleaved(parts, self._sample_bytes)
