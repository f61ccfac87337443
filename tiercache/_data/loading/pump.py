"""The thread that reads ahead of a loader's consumer, and hands batches to the decoding threads."""

import functools
import itertools
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tiercache._client.channel import Wanted
from tiercache._client.sinks import Sink
from tiercache._client.stream import InterruptedStreamError, Stream
from tiercache._data.base import Dataset
from tiercache._data.loading.batches import Batch, Recipe
from tiercache._data.loading.planner import Chunk, Planner
from tiercache._data.loading.workers import Workers

_READY_BATCHES = 3
_TASK_ROWS = 8
_CLOSE_SECONDS = 5.0


@dataclass(slots=True)
class Delivery:
    """A batch on its way, and the times by which its stages were done."""

    read_at: float
    store_share: float = 0.0
    disk_share: float = 0.0
    store_share_of_decoding: float = 0.0
    decoded_at: float = 0.0
    samples: int = 0
    skipped: list[Exception] = field(default_factory=list)
    sent: Any = None
    error: BaseException | None = None
    is_done: bool = False


class Pump:
    """It plans as far as its planner goes, but reads only up to the place that it is allowed.

    `place` is the next batch to be taken, counted across epochs.
    """

    def __init__(self, recipe: Recipe, planner: Planner, stream: Stream | None, place: int) -> None:
        self._recipe, self._planner, self.stream = recipe, planner, stream
        self.place = self._allowed = place
        self.workers = Workers()
        self._changed = threading.Condition()  # re-entrant: the collector may call `close` at any point
        self._pid = os.getpid()
        self._deliveries: deque[Delivery] = deque()
        self._unpassed: deque[Chunk] = deque()
        self.is_closed = False
        self._thread = threading.Thread(target=self._run, name="tiercache-pump", daemon=True)
        self._thread.start()

    def take(self, allowed: int) -> Delivery:
        """Wait for the next batch. Reading may go on until the place `allowed`."""
        with self._changed:
            if allowed != self._allowed:
                self._allowed = allowed
                self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_closed or (self._deliveries and self._deliveries[0].is_done))
            if self.is_closed:
                raise InterruptedStreamError
            self.place += 1
            self._changed.notify_all()
            return self._deliveries.popleft()

    def close(self) -> None:
        if self._pid != os.getpid() or self.is_closed:  # a forked child has none of the threads
            return
        self.is_closed = True
        if self.stream:
            self.stream.interrupt()
        self._wake()
        if threading.current_thread().name not in ("tiercache-pump", "tiercache-decode"):
            self._thread.join(_CLOSE_SECONDS)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while (chunk := self._planner.peek()) and self._wait_for_turn(chunk):
                self._load(chunk)
                self._planner.pop()
        except BaseException as error:
            self._add(Delivery(time.monotonic(), error=error, is_done=True))
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed)
            self._deliveries.clear()
        if self.stream:
            self.stream.close()
        self.workers.close()

    def _wait_for_turn(self, chunk: Chunk) -> bool:
        def may_read() -> bool:
            room = max(_READY_BATCHES, len(chunk.block)) - len(self._deliveries)
            return self.is_closed or (chunk.step < self._allowed and room > 0)

        if self.stream and not may_read():
            self.stream.flush()
        with self._changed:
            self._changed.wait_for(may_read)
        return not self.is_closed

    def _load(self, chunk: Chunk) -> None:
        source, stream, block = self._recipe.source, self.stream, chunk.block
        started, before, columns = time.monotonic(), stream and stream.spent, {}
        cpu_started = time.thread_time()
        if stream and isinstance(source, Dataset):

            def read(wanted: Wanted, sink: Sink) -> None:
                stream.read(wanted, sink, block.epoch, chunk.step)

            stream.flush()  # a shard that must be scanned first is then already on its way
            columns = source._load(block.indices.reshape(-1), read)
            stream.passed(block.epoch, chunk.step)
        elif stream:
            # The user's dataset reads for itself, some time before its batch is taken.
            self._unpassed.append(chunk)
            while self._unpassed[0].step < self.place:
                done = self._unpassed.popleft()
                stream.passed(done.block.epoch, done.step)
            stream.ask()
        now, shares = time.monotonic(), (0.0, 0.0, 0.0)
        if stream and before:
            after, seconds = stream.spent, max(now - started, 1e-9)
            store, disk = after.store_seconds - before.store_seconds, after.disk_seconds - before.disk_seconds
            if after.usage.get > before.usage.get:  # a daemon that is busy fetching also answers late
                store = max(store, seconds - disk - (time.thread_time() - cpu_started))
            shares = store / seconds, disk / seconds, 0.0
        if not isinstance(source, Dataset):
            shares = 0.0, 0.0, self.workers.blocked_share(stream.spent.store_seconds if stream else 0.0)
        width = block.indices.shape[1]
        for row in range(len(block)):
            part = {name: column[row * width : (row + 1) * width] for name, column in columns.items()}
            if self._recipe.has_work:
                with self._changed:  # decoded batches are large, so few are made ahead
                    self._changed.wait_for(lambda: self.is_closed or len(self._deliveries) < _READY_BATCHES)
            if self.is_closed:
                return
            self._start(
                Batch(self._recipe, block.epoch, block.indices[row], block.valid[row], part),
                Delivery(now, *shares),
            )

    def _start(self, batch: Batch, delivery: Delivery) -> None:
        if not self._recipe.has_work:
            self._finish(batch, delivery)
            self._add(delivery)
            return
        self._add(delivery)
        rows = max(1, min(_TASK_ROWS, batch.size // self.workers.sizing.threads))
        firsts = range(0, batch.size, rows)
        finished = itertools.count(1)

        def work(first: int) -> None:
            try:
                batch.work(range(first, min(first + rows, batch.size)))
            except BaseException as error:  # such as SystemExit from a transform
                delivery.error = error
            if next(finished) == len(firsts):
                self._finish(batch, delivery)
                self._wake()

        for first in firsts:
            self.workers.submit(functools.partial(work, first))

    def _finish(self, batch: Batch, delivery: Delivery) -> None:
        try:
            if delivery.error is None:
                made = batch.finish()
                delivery.decoded_at = time.monotonic() if self._recipe.has_work else delivery.read_at
                delivery.samples, delivery.skipped = batch.samples, batch.skipped
                delivery.sent = self._recipe.framework.send(made)
        except BaseException as error:
            delivery.error = error
        delivery.is_done = True

    def _add(self, delivery: Delivery) -> None:
        with self._changed:
            self._deliveries.append(delivery)
            self._changed.notify_all()
