"""The thread that reads ahead of a loader's consumer, and hands batches to the decoding threads."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tiercache._base import allocator
from tiercache._base.units import MIB
from tiercache._client.stream import InterruptedStreamError, Stream
from tiercache._data.loading.batches import Batch
from tiercache._data.loading.planner import Chunk, Planner
from tiercache._data.loading.processes import Processes
from tiercache._data.loading.reader import Loaded, Reader
from tiercache._data.loading.recipe import Recipe
from tiercache._data.loading.workers import Workers, core_share, is_own_thread
from tiercache.errors import TiercacheError

_READY_BATCHES = 3
_LARGE_CHUNK_BYTES = 32 * MIB
_HEAD_START_SECONDS = 0.02
# Asking for cached pixels costs about as much as rendering two images, however many are asked for.
_CACHED_TASK_ROWS = 32
_CLOSE_SECONDS = 5.0
_SETTLE_SECONDS = 1.0
_RECHECK_SECONDS = 1.0


@dataclass(slots=True)
class Delivery:
    """A batch on its way, and the times by which its stages were done."""

    read_at: float
    store_share: float = 0.0
    disk_share: float = 0.0
    decoded_at: float = 0.0
    samples: int = 0
    skipped: list[Exception] = field(default_factory=list)
    pixel_reads: tuple[int, int] = (0, 0)
    sent: Any = None
    error: BaseException | None = None
    is_done: bool = False


class Pump:
    """It plans as far as its planner goes, but reads only up to the place that it is allowed.

    `place` is the next batch to be taken, counted across epochs.
    """

    def __init__(
        self, recipe: Recipe, planner: Planner, stream: Stream | None, place: int, processes: Processes | None
    ) -> None:
        self._recipe, self._planner, self.stream, self._processes = recipe, planner, stream, processes
        self.place = self._allowed = place
        self.workers = Workers(recipe.framework.adopt_thread, processes.count if processes else 0)
        self._reader = Reader(recipe.source, stream)
        self._changed = threading.Condition()  # re-entrant: the collector may call `close` at any point
        self._pid, self._cores = os.getpid(), core_share()
        self._deliveries: deque[Delivery] = deque()
        self.is_closed = self._is_starved = False
        self._news = self._news_told = 0
        self._thread = threading.Thread(target=self._run, name="tiercache-pump", daemon=True)
        self._thread.start()

    def take(self, allowed: int) -> Delivery:
        """Wait for the next batch. Reading may go on until the place `allowed`."""
        with self._changed:
            if allowed != self._allowed:
                self._allowed = allowed
                self._changed.notify_all()
            self._is_starved = self._is_starved or not self._deliveries
            self._changed.wait_for(lambda: self.is_closed or (self._deliveries and self._deliveries[0].is_done))
            if self.is_closed:
                raise InterruptedStreamError
            self.place += 1
            self._changed.notify_all()
            return self._deliveries.popleft()

    def tell(self, seconds: float, waits: dict[str, float]) -> None:
        """Have the daemon told what the consumer waited for, and asked what the stream has used."""
        if self.stream and self._pid == os.getpid():
            self.stream.note_waits(seconds, waits)
            self._news += 1
            self._wake()

    def settle(self) -> None:
        """Between passes, give the last `tell` a moment to reach the daemon."""
        if self.place == self._allowed and self._pid == os.getpid() and not is_own_thread():
            with self._changed:
                self._changed.wait_for(lambda: self.is_closed or self._news_told == self._news, _SETTLE_SECONDS)

    def close(self) -> None:
        if self._pid != os.getpid() or self.is_closed:  # a forked child has none of the threads
            return
        self.settle()
        self.is_closed = True
        if self.stream:
            self.stream.interrupt()
        if self._processes:
            self._processes.abandon()
        self._wake()
        if not is_own_thread():
            self._thread.join(_CLOSE_SECONDS)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._recipe.framework.adopt_thread()
            request: Stream | None = None
            # A requested chunk is under a lease, so it does not wait for its turn.
            while (chunk := self._planner.peek()) and (request or self._wait_for_turn(chunk)):
                allocator.keep_batches_of(chunk.size_bytes)
                pending, request = request, self._request_next(request)
                self._cut(chunk, self._reader.load(chunk, pending, self.place))
                self._planner.pop()
        except BaseException as error:
            self._add(Delivery(time.monotonic(), error=error, is_done=True))
        self._wait_until(lambda: False)
        with self._changed:
            self._deliveries.clear()
        if self.stream:
            self.stream.close()
        self.workers.close()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Or until it is closed. Meanwhile it passes on the consumer's news."""
        while not self.is_closed and not is_ready():
            if self.stream and (news := self._news) != self._news_told:
                with contextlib.suppress(InterruptedStreamError, TiercacheError):  # the next read will report it
                    self.stream.ask()
                self._news_told = news
                self._wake()
            with self._changed:
                # The collector may close it on this very thread, after the check and before the wait.
                self._changed.wait_for(
                    lambda: self.is_closed or is_ready() or self._news != self._news_told, _RECHECK_SECONDS
                )

    def _wait_for_turn(self, chunk: Chunk) -> bool:
        ready = 2 if chunk.size_bytes > _LARGE_CHUNK_BYTES else _READY_BATCHES
        most = max(len(chunk.block), ready, self.workers.batches_to_fill(chunk.block.indices.shape[1]))

        def may_read() -> bool:
            return chunk.step < self._allowed and len(self._deliveries) < most

        if not may_read():
            if self.stream:
                self.stream.flush()
            started = time.monotonic()
            self._wait_until(may_read)
            # The consumer has just taken a batch, and needs the GIL and a core to get its step going.
            seconds = min(_HEAD_START_SECONDS, (time.monotonic() - started) / 8)
            if seconds > 0.001:
                with self._changed:
                    self._changed.wait_for(lambda: self.is_closed or not self._deliveries, seconds)
        return not self.is_closed

    def _request_next(self, pending: Stream | None) -> Stream | None:
        """Where copying from RAM is all that holds the consumer up, have the daemon look up the next chunk too.

        Returns the connection on which it was asked.
        """
        if self._recipe.has_work or not (free := self._reader.free_stream(pending)):
            return None
        is_starved, self._is_starved = self._is_starved, False
        if not is_starved or not (chunk := self._planner.peek_second()) or chunk.step >= self._allowed:
            return None
        self._reader.request(chunk, free)
        return free

    def _cut(self, chunk: Chunk, loaded: Loaded) -> None:
        block, width = chunk.block, chunk.block.indices.shape[1]
        most = max(_READY_BATCHES, self.workers.batches_to_fill(width))
        for row in range(len(block)):
            part = {name: column[row * width : (row + 1) * width] for name, column in loaded.columns.items()}
            if self._recipe.has_work:  # decoded batches are large, so few are made ahead
                self._wait_until(lambda: len(self._deliveries) < most)
            if self.is_closed:
                return
            self._start(
                Batch(self._recipe, block.epoch, block.indices[row], block.valid[row], part, self._processes),
                Delivery(loaded.read_at, loaded.store_share, loaded.disk_share),
            )

    def _start(self, batch: Batch, delivery: Delivery) -> None:
        if not self._recipe.has_work:
            self._finish(batch, delivery)
            self._add(delivery)
            return
        self._add(delivery)
        rows = self.workers.task_rows(batch.size)
        if self._recipe.cached and not self._processes:
            rows = max(rows, min(_CACHED_TASK_ROWS, batch.size // self._cores))
        firsts = range(0, batch.size, rows)
        finished = itertools.count(1)

        def work(first: int) -> None:
            try:
                batch.work(range(first, min(first + rows, batch.size)), lambda: not self.is_closed)
            except BaseException as error:  # such as SystemExit from a transform, or a worker's death
                delivery.error = error
            if next(finished) == len(firsts) and not self.is_closed:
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
                delivery.pixel_reads = batch.pixel_reads
                delivery.sent = self._recipe.framework.deliver(made, batch.device_seeds)
                if self._recipe.framework.computes_in_delivery:
                    delivery.decoded_at = time.monotonic()
        except BaseException as error:
            delivery.error = error
        delivery.is_done = True

    def _add(self, delivery: Delivery) -> None:
        with self._changed:
            self._deliveries.append(delivery)
            self._changed.notify_all()
