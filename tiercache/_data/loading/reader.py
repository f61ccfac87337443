"""Reading a loader's chunks from its stream."""

import time
from collections import deque
from typing import NamedTuple

from tiercache._client.channel import Wanted
from tiercache._client.sinks import Sink
from tiercache._client.stream import Stream
from tiercache._data.base import Dataset, Source
from tiercache._data.columns import Columns
from tiercache._data.loading.planner import Chunk


class Loaded(NamedTuple):
    """A chunk's samples, when they came, and the shares of that wait which the store and the disk caused."""

    columns: Columns
    read_at: float
    store_share: float = 0.0
    disk_share: float = 0.0


class Reader:
    """One thread uses it, and gives it the chunks in order."""

    def __init__(self, source: Source, stream: Stream | None) -> None:
        self._source, self._stream = source, stream
        self._unpassed: deque[Chunk] = deque()

    def free_stream(self, pending: Stream | None) -> Stream | None:
        """Where all of the data is in RAM, whichever of two connections the next `load` will not use."""
        stream = self._stream
        if stream is None or not self._source._loads_what_it_locates:
            return None
        is_own_busy = pending is None or pending is stream
        if stream.lookahead_bytes == 0:
            return stream.twin() if is_own_busy else stream
        if is_own_busy:
            stream.rest_twin()
        return None

    def request(self, chunk: Chunk, stream: Stream) -> None:
        """Have the daemon start on a read. It is then under a lease, so `load` must follow soon."""
        (located,) = self._source._locate(chunk.block.indices.reshape(-1))
        stream.request(located.wanted, chunk.block.epoch, chunk.step)

    def load(self, chunk: Chunk, requested: Stream | None, place: int) -> Loaded:
        """`place` is the next batch that the consumer will take."""
        stream = requested or self._stream
        if stream is None:
            return Loaded({}, time.monotonic())
        started, cpu_started, before = time.monotonic(), time.thread_time(), stream.spent
        if isinstance(self._source, Dataset):
            columns = self._columns(self._source, chunk, stream, requested is not None)
        else:
            columns = {}
            self._follow(chunk, stream, place)
        now, after = time.monotonic(), stream.spent
        seconds = max(now - started, 1e-9)
        store, disk = after.store_seconds - before.store_seconds, after.disk_seconds - before.disk_seconds
        if after.usage.get > before.usage.get:  # a daemon that is busy fetching also answers late
            store = max(store, seconds - disk - (time.thread_time() - cpu_started))
        return Loaded(columns, now, store / seconds, disk / seconds)

    @staticmethod
    def _columns(source: Dataset, chunk: Chunk, stream: Stream, is_requested: bool) -> Columns:
        block = chunk.block

        def read(wanted: Wanted, sink: Sink) -> None:
            stream.read(wanted, sink, block.epoch, chunk.step)

        if not is_requested:
            stream.flush()  # a shard that must be scanned first is then already on its way
        columns = source._load(block.indices.reshape(-1), read)
        stream.passed(block.epoch, chunk.step)
        return columns

    def _follow(self, chunk: Chunk, stream: Stream, place: int) -> None:
        """The user's dataset reads for itself, some time before its batch is taken."""
        self._unpassed.append(chunk)
        while self._unpassed[0].step < place:
            done = self._unpassed.popleft()
            stream.passed(self._unpassed[0].block.epoch, done.step)
        stream.ask()
