"""Pieces that the daemon has left on disk for this process to read. `engine.direct` says when."""

import mmap

import numpy as np

from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._client.sinks import Sink, Slices
from tiercache._tiers.disk_tables import values_of


class DirectReads:
    """One read's pieces on their way to its sink. Most sinks work fastest on a whole read, and so get them joined."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._places: list[int] = []
        self._values: list[bytes | memoryview] = []

    def read_disk(self, directory_fd: int, places: Ints, table: Ints) -> bool:
        """False, and the sink gets none of them, unless all of them verify. `table` may go on to the next ones."""
        self.flush()
        if (values := values_of(directory_fd, table, len(places))) is None:
            return False
        if isinstance(self._sink, Slices) and self._sink.is_uncut:
            self._sink.put(places, values)
        else:
            self._places, self._values = places.tolist(), list(values)
        return True

    def take(self, arena: mmap.mmap, places: Ints, addresses: Ints, lengths: Ints) -> None:
        """The pieces that are in RAM."""
        if not self._values:
            self._sink.take(arena, places, addresses, lengths)
            return
        memory = memoryview(arena)
        self._places += places.tolist()
        self._values += [memory[start:stop] for start, stop in np.stack([addresses, addresses + lengths], 1).tolist()]
        self.flush()

    def flush(self) -> None:
        if self._values:
            places, lengths, joined = ints(self._places), ints(list(map(len, self._values))), b"".join(self._values)
            self._places, self._values = [], []
            self._sink.take(joined, places, starts_of(lengths)[:-1], lengths)
