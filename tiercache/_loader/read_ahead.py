"""The thread that reads ahead of a loader's consumer, and hands batches to the decoding threads."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from tiercache import _native
from tiercache._base import allocator
from tiercache._base.units import MIB
from tiercache._client import stages
from tiercache._client.stream import InterruptedStreamError, Stream
from tiercache._loader.batches import Batch, batches_of
from tiercache._loader.deferred_copies import DeferredCopy, deferred_copies
from tiercache._loader.deliveries import Delivery
from tiercache._loader.long_waits import TELL_EVERY_SECONDS, LongWaits
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.planner import Chunk, Planner
from tiercache._loader.reader import ChunkReader, Loaded
from tiercache._loader.user_dataset import UserDataset
from tiercache._loader.workers.processes import Processes
from tiercache._loader.workers.threads import DecodingThreads, core_share, is_own_thread
from tiercache.errors import TiercacheError

_READY_BATCHES = 3
_LARGE_CHUNK_BYTES = 32 * MIB
_HEAD_START_SECONDS = 0.02
# Asking for cached pixels costs about as much as rendering six images, however many are asked for.
_CACHED_TASK_ROWS = 64
# A consumer that spends less on a batch copies too.
_QUICK_SECONDS = 0.002
_MOST_COPIERS = 8
_CLOSE_SECONDS = 5.0
_SETTLE_SECONDS = 1.0
_RECHECK_SECONDS = 1.0


def _adopt_decoding_thread(pipeline: Pipeline, job: str | None) -> None:
    """A loader with no cache tells the daemon nothing, so the daemon times its threads' reads as a job's own."""
    pipeline.framework.adopt_thread()
    stages.current.job = job
    if pipeline.source.cache:
        stages.current.stage = "decode"


class ReadAhead:
    """Reads batches on a thread. It announces as far as its planner goes, but reads only as far as it is allowed.

    `place` is the next batch to be taken, counted across epochs.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        planner: Planner,
        stream: Stream | None,
        place: int,
        processes: Processes | None,
        job: str | None,
    ) -> None:
        self._pipeline, self._planner, self.stream, self._processes = pipeline, planner, stream, processes
        self.place = self._allowed = place
        self.workers = DecodingThreads(
            functools.partial(_adopt_decoding_thread, pipeline, job), processes.count if processes else 0
        )
        self._reader = ChunkReader(pipeline.source, stream)
        self._long_waits = LongWaits(stream) if stream else None
        self.only_plans = isinstance(pipeline.source, UserDataset)
        """Whether the samples are read by the user's dataset, so that the stream only announces them."""
        self._changed = threading.Condition()  # re-entrant: the collector may call `close` at any point
        self._pid, self._cores = os.getpid(), core_share()
        self._copiers = min(self._cores, _MOST_COPIERS) if _native.compiled else 1 + pipeline.source.gathers
        """How many threads copy for a quick consumer, with itself. Without the C module, only NumPy frees the GIL."""
        self._deliveries: deque[Delivery] = deque()
        self._uncopied: deque[DeferredCopy] = deque()
        self._moved: deque[DeferredCopy] = deque()
        self._is_awaited: Callable[[], bool] = bool
        self._left_at = 0.0
        self.is_closed = self._is_consumer_quick = False
        self._news = self._news_told = 0
        self._thread = threading.Thread(target=self._run, name="tiercache-read-ahead", daemon=True)
        self._thread.start()

    def take(self, allowed: int) -> Delivery:
        """Wait for the next batch, or copy it. Reading may go on until the place `allowed`."""
        # A slow consumer never copies: each thread that does has a heap of its own to fault in.
        asked_at = time.monotonic()
        may_copy = asked_at - self._left_at < _QUICK_SECONDS and self._pipeline.framework.suits_this_thread()
        self._is_consumer_quick = may_copy
        while True:
            with self._changed:
                if allowed != self._allowed or not (may_copy or self._has_delivery):
                    self._allowed = allowed
                    self._changed.notify_all()
                has_news = self._changed.wait_for(
                    lambda: self.is_closed or self._has_delivery or (may_copy and self._is_near), TELL_EVERY_SECONDS
                )
                if self.is_closed:
                    raise InterruptedStreamError
                if self._has_delivery:
                    self.place += 1
                    delivery = self._deliveries.popleft()
                    if self._is_awaited():  # waking the thread for nothing costs as much as a small batch
                        self._changed.notify_all()
                    self._left_at = time.monotonic()
                    return delivery
                deferred = self._uncopied.popleft() if has_news else None
            if deferred is None:
                self._tell_of_long_wait(asked_at)
            elif not deferred.copy():
                self._moved.append(deferred)
                self._wake()

    def _tell_of_long_wait(self, asked_at: float) -> None:
        if self._long_waits:
            is_decoding = self._pipeline.has_work and self._deliveries
            self._long_waits.tell(asked_at, "decode" if is_decoding else "read", is_first=not self._left_at)

    @property
    def _has_delivery(self) -> bool:
        return bool(self._deliveries) and self._deliveries[0].is_done

    def tell(self, seconds: float, waits: dict[str, float]) -> None:
        """Have the daemon told what the consumer waited for, and asked what the stream has used."""
        if self.stream and self._long_waits and self._pid == os.getpid():
            self.stream.note_waits(*self._long_waits.untold(seconds, waits))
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
        stages.current.stage = "read"
        try:
            self._pipeline.framework.adopt_thread()
            while (chunk := self._planner.peek()) and self._wait_for_turn(chunk):
                chunk.is_lookup |= self._pipeline.only_copies and not self._planner.lookahead_bytes
                if chunk.is_lookup:
                    self._look_up(chunk)
                else:
                    allocator.keep_batches_of(chunk.size_bytes)
                    self._cut(chunk, self._reader.load(chunk, self.place))
                self._planner.pop()
                while self._is_behind():  # the next lookup is not needed as soon
                    self._copy_ahead()
        except BaseException as error:
            self._add(Delivery(time.monotonic(), error=error, is_done=True))
        self._wait_until(lambda: False)
        with self._changed:
            for queue in (self._deliveries, self._uncopied, self._moved):
                queue.clear()
        if self.stream:
            self.stream.close()
        self.workers.close()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Wait until `is_ready` or closed. Meanwhile copy ahead, and pass on the consumer's news."""

        def has_cause() -> bool:
            return self.is_closed or is_ready() or self._news != self._news_told or self._is_copy_due

        while not self.is_closed and not is_ready():
            if self.stream and (news := self._news) != self._news_told:
                with contextlib.suppress(InterruptedStreamError, TiercacheError):  # the next read will report it
                    self.stream.ask()
                self._news_told = news
                self._wake()
            self._copy_ahead()
            started = time.monotonic()
            self._pause(has_cause, _RECHECK_SECONDS)
            if self._uncopied and not self._moved:
                self._give_head_start(started)

    def _give_head_start(self, waiting_since: float) -> None:
        """The consumer has just taken a batch, and needs the GIL and a core to get its step going."""
        seconds = min(_HEAD_START_SECONDS, (time.monotonic() - waiting_since) / 8)
        if seconds > 0.001 and not (self._uncopied and self._is_consumer_quick):
            self._pause(lambda: self.is_closed or not self._deliveries, seconds)

    def _pause(self, is_over: Callable[[], bool], seconds: float) -> None:
        with self._changed:
            self._is_awaited = is_over
            # The collector may close it on this very thread, after the check and before the wait.
            self._changed.wait_for(is_over, seconds)
            self._is_awaited = bool

    @property
    def _is_copy_due(self) -> bool:
        is_left = self._is_consumer_quick and self._copiers == 1
        return bool(self._moved) or (not is_left and self._is_near)

    @property
    def _is_near(self) -> bool:
        """Whether the next deferred copy is needed soon. Waiting for a slow one is no reason to copy the others."""
        if not self._uncopied:
            return False
        deferred = self._uncopied[0]
        ready = 2 if deferred.size_bytes > _LARGE_CHUNK_BYTES else _READY_BATCHES
        copies = max(2, self._copiers if self._is_consumer_quick and deferred.size_bytes <= _LARGE_CHUNK_BYTES else 0)
        return deferred.place < self.place + max(ready, copies * len(deferred.deliveries))

    def _is_behind(self) -> bool:
        with self._changed:
            return self._is_copy_due and not (self.is_closed or self._is_consumer_quick)

    def _copy_ahead(self) -> None:
        with self._changed:
            if not self._is_copy_due:
                return
            is_shared = self._is_consumer_quick and self._copiers > 2 and not self._moved
            deferred = (self._moved or self._uncopied).popleft()
        if is_shared:
            self.workers.submit(functools.partial(self._copy, deferred, self._moved.append))
        else:
            self._copy(deferred, lambda moved: moved.read_again(self._reader))

    def _copy(self, deferred: DeferredCopy, if_moved: Callable[[DeferredCopy], None]) -> None:
        try:
            if not deferred.copy():
                if_moved(deferred)
        except BaseException as error:
            deferred.fail(error)
        self._wake()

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
            if not self._uncopied:
                self._give_head_start(started)
        return not self.is_closed

    def _look_up(self, chunk: Chunk) -> None:
        lookup, loaded = self._reader.look_up(chunk)
        copies = list(deferred_copies(self._pipeline, chunk, lookup, loaded))
        allocator.keep_batches_of(lookup.size_bytes // len(copies))
        with self._changed:
            self._uncopied += copies
            self._deliveries += (delivery for deferred in copies for delivery in deferred.deliveries)
            self._changed.notify_all()

    def _cut(self, chunk: Chunk, loaded: Loaded) -> None:
        most = max(_READY_BATCHES, self.workers.batches_to_fill(chunk.block.indices.shape[1]))
        batches = batches_of(self._pipeline, chunk.block, loaded.columns, self._processes)
        for _ in range(len(chunk.block)):
            if self._pipeline.has_work:  # decoded batches are large, so few are made ahead
                self._wait_until(lambda: len(self._deliveries) < most)
            if self.is_closed:
                return
            self._start(next(batches), Delivery.of(loaded))

    def _start(self, batch: Batch, delivery: Delivery) -> None:
        if not self._pipeline.has_work:
            delivery.finish(self._pipeline, batch)
            self._add(delivery)
            return
        self._add(delivery)
        rows = self.workers.task_rows(batch.size)
        if self._pipeline.cached and not self._processes:
            rows = max(rows, min(_CACHED_TASK_ROWS, 2 * batch.size // self._cores))  # two batches fill the cores
        firsts = range(0, batch.size, rows)
        finished = itertools.count(1)

        def work(first: int) -> None:
            try:
                batch.work(range(first, min(first + rows, batch.size)), lambda: not self.is_closed)
            except BaseException as error:  # such as SystemExit from a transform, or a worker's death
                delivery.error = error
            if next(finished) == len(firsts) and not self.is_closed:
                delivery.finish(self._pipeline, batch)
                self._wake()

        for first in firsts:
            self.workers.submit(functools.partial(work, first))

    def _add(self, delivery: Delivery) -> None:
        with self._changed:
            self._deliveries.append(delivery)
            self._changed.notify_all()
