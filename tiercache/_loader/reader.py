"""Reading a loader's chunks from its stream."""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tiercache._base.columns import Columns
from tiercache._client.stream import Stream
from tiercache._datasets.base import Dataset, SampleSource
from tiercache._datasets.mixing import Mix
from tiercache._formats.located import Read
from tiercache._loader.lookups import Lookup, MixedLookup
from tiercache._loader.planner import Chunk
from tiercache._order import seeding


class Loaded(NamedTuple):
    """A chunk's samples, when they came, and the shares of that wait which the store and the disk caused."""

    columns: Columns
    read_at: float
    store_share: float = 0.0
    disk_share: float = 0.0


class ChunkReader:
    """Reads a loader's chunks, and times each read. One thread uses it, and gives it the chunks in order."""

    def __init__(self, source: SampleSource, stream: Stream | None) -> None:
        self._source, self._stream = source, stream
        self._unpassed: deque[Chunk] = deque()

    def load(self, chunk: Chunk, place: int) -> Loaded:
        """Read a chunk's samples. `place` is the next batch that the consumer will take."""
        source, stream, epoch = self._source, self._stream, chunk.block.epoch
        if stream is None:
            return Loaded({}, time.monotonic())
        if not isinstance(source, Dataset):
            return self.timed(lambda _: self._follow(chunk, stream, place), epoch, chunk.step)
        if not source.loads_what_it_locates:
            stream.flush()  # a shard that must be scanned first is then already on its way
        with seeding.of_block(chunk.seed, chunk.block):
            loaded = self.timed(functools.partial(source.load, chunk.block.indices.reshape(-1)), epoch, chunk.step)
        stream.passed(epoch, chunk.step)
        return loaded

    def look_up(self, chunk: Chunk) -> tuple[Lookup, Loaded]:
        """Find where a chunk's samples lie, for copies that are deferred."""
        assert isinstance(self._source, Dataset)
        assert self._stream is not None
        source, indices, places = self._source, chunk.block.indices.reshape(-1), chunk.block.places
        places = None if places is None else places.reshape(-1)
        lookup = MixedLookup(source, indices, places) if isinstance(source, Mix) else Lookup(source, indices)
        loaded = self.timed(lookup.find, chunk.block.epoch, chunk.step)
        self._stream.passed(chunk.block.epoch, chunk.step)
        return lookup, loaded

    def timed(self, load: Callable[[Read], Any], epoch: int, step: int) -> Loaded:
        """Call `load` with a function that reads for this step, and time it. It may return columns."""
        assert self._stream is not None
        started, cpu_started, before = time.monotonic(), time.thread_time(), self._stream.spent
        columns = load(functools.partial(self._stream.read, epoch=epoch, step=step)) or {}
        now, after = time.monotonic(), self._stream.spent
        seconds = max(now - started, 1e-9)
        store, disk = after.store_seconds - before.store_seconds, after.disk_seconds - before.disk_seconds
        if after.usage.get > before.usage.get:  # a daemon that is busy fetching also answers late
            store = max(store, seconds - disk - (time.thread_time() - cpu_started))
        return Loaded(columns, now, store / seconds, disk / seconds)

    def _follow(self, chunk: Chunk, stream: Stream, place: int) -> None:
        """Advance the plan for a user's dataset, which reads for itself some time before its batch is taken."""
        self._unpassed.append(chunk)
        while self._unpassed[0].step < place:
            done = self._unpassed.popleft()
            stream.passed(self._unpassed[0].block.epoch, done.step)
        stream.ask()
