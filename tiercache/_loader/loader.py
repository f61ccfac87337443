"""The one loader. An adapter gives it a framework's tensors and ranks."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.memory import OutOfMemoryError, out_of_memory
from tiercache._base.sample_errors import MisfitError
from tiercache._base.settings import load_settings
from tiercache._client.stream import InterruptedStreamError
from tiercache._loader.collation import Framework
from tiercache._loader.deliveries import Delivery
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.planner import Planner
from tiercache._loader.read_ahead import ReadAhead
from tiercache._loader.report import Report, Tally, Totals, report_of
from tiercache._loader.room import check_room
from tiercache._loader.scheduled import Scheduled
from tiercache._loader.workers.processes import Processes
from tiercache._order import seeding
from tiercache.errors import ConfigError, SampleError

log = logging.getLogger("tiercache")

_FREE_SKIPS = 100
_SKIP_SHARE = 0.1
_LOGGED_SKIPS = 3
_MISFIT_SHARE = 0.01
_MOST_PROCESSES = 256
_TELL_EVERY_SECONDS = 1.0


class BaseLoader(Scheduled):
    def _set_up(
        self,
        framework: Framework,
        decode: Mapping[str, Callable[[Any], Any]] | None,
        transform: Callable[..., Any] | None,
        collate: Callable[[list[Any]], Any] | None,
        on_error: Literal["raise", "skip"],
        processes: int,
    ) -> None:
        skips = one_of(on_error, "on_error", ("raise", "skip")) == "skip"
        decode = {} if decode is None else decode
        self._pipeline = Pipeline(self._source, framework, self._schedule.order.seed, decode, transform, collate, skips)
        self._pipeline.check_batch_fits(self._schedule.order.batch_size)
        processes = whole_number(processes, "processes", 0, max(_MOST_PROCESSES, os.cpu_count() or 0))
        self._process_count = processes if self._pipeline.changes_samples else 0
        self._processes: Processes | None = None
        self._stop_processes: Callable[[], object] | None = None
        self._read_ahead: ReadAhead | None = None
        self._read_ahead_key: object = None
        self._stop_read_ahead: Callable[[], object] | None = None
        self._passes = self._closes = self._misfits = 0
        self._tally, self._earlier = Tally(), Totals()
        self._has_started = False
        cache = self._source.cache
        self._gpu_price = (cache.client.settings if cache else load_settings()).gpu_price

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the position without the threads and processes, for trainers that spawn their ranks."""
        running = dict.fromkeys(("_read_ahead", "_stop_read_ahead", "_processes", "_stop_processes"))
        return self.__dict__ | running | {"_earlier": self._totals()}

    def __len__(self) -> int:
        """The batches of a whole pass, which is the same on every rank."""
        return len(self.schedule_of_this_rank())

    def __iter__(self) -> Iterator[Any]:
        schedule = self.settled_schedule()
        schedule.begin_pass()
        self._passes = this_pass = self._passes + 1
        closes = self._closes
        if read_ahead := self._read_ahead:
            read_ahead.settle()
        epoch = schedule.epoch
        is_first = not self._has_started and len(schedule) > 1
        self._tally, self._misfits = Tally(epoch, self._totals(), is_first), 0
        while schedule.has_next and (schedule.epoch == epoch or schedule.limit is not None):
            asked_at = time.monotonic()
            read_ahead = self._running_read_ahead()
            if self._passes != this_pass:  # another thread closed it meanwhile
                self._drop_read_ahead()
                self._drop_processes()
                return
            left = len(schedule) - (schedule.step if schedule.limit is None else schedule.steps_done)
            try:
                ready = [self._accept(read_ahead, self._take(read_ahead, schedule.place + left), asked_at)]
            except InterruptedStreamError:
                return
            has_more = schedule.has_next
            # Outside the `try`, whose class may be gone when Python's exit closes this. `pop` keeps no batch alive.
            yield ready.pop()
            if self._passes != this_pass:
                if has_more and self._closes == closes:
                    raise self._superseded()
                return

    def _take(self, read_ahead: ReadAhead, allowed: int) -> Delivery:
        try:
            return read_ahead.take(allowed)
        except InterruptedStreamError:
            raise
        except BaseException:  # such as Ctrl-C, which may have left a batch half made
            self._drop_read_ahead()
            raise

    def _accept(self, read_ahead: ReadAhead, delivery: Delivery, asked_at: float) -> Any:
        tally = self._tally
        if delivery.error is not None:
            self._drop_read_ahead()
            if isinstance(delivery.error, MemoryError) and not isinstance(delivery.error, OutOfMemoryError):
                raise out_of_memory(self._pipeline.described(self._schedule.order.batch_size)) from delivery.error
            raise delivery.error
        batch = self._pipeline.framework.receive(delivery.sent)
        for number, error in enumerate(delivery.skipped, tally.skipped):
            self._misfits += (is_misfit := isinstance(error, MisfitError))
            if number < _LOGGED_SKIPS or (is_misfit and self._misfits <= _LOGGED_SKIPS):
                log.warning("tiercache: skipped a sample: %s", error)
        read_ahead.workers.note_wait(tally.note(delivery, asked_at, time.monotonic()))
        if delivery.skipped and (refusal := self._too_many(delivery.skipped)):
            self._drop_read_ahead()
            raise refusal
        self._schedule.note_delivery()
        self._has_started = True
        if tally.seconds - tally.told_seconds >= _TELL_EVERY_SECONDS or not self._schedule.has_next:
            read_ahead.tell(*tally.news(self._totals()))
        return batch

    def _too_many(self, latest: list[Exception]) -> SampleError | None:
        skipped = self._tally.skipped
        read, misfits = self._tally.samples + skipped, [error for error in latest if isinstance(error, MisfitError)]
        if misfits and self._misfits > _LOGGED_SKIPS + _MISFIT_SHARE * read:
            return SampleError(
                f"{self._misfits} of {read} samples are sound, but do not fit the loader's arguments, and at most "
                f"{_LOGGED_SKIPS} and a hundredth of those may be left out. The last: {misfits[-1]}"
            )
        if skipped > _FREE_SKIPS + _SKIP_SHARE * read:
            return SampleError(
                f"too many samples are bad to skip: {skipped} of {read}, "
                f"where the cap is {_FREE_SKIPS} and a tenth. The last: {latest[-1]}"
            )
        return None

    def _running_read_ahead(self) -> ReadAhead:
        """The read-ahead thread that has read ahead for this very place, or else a new one."""
        schedule, cache = self._schedule, self._source.cache
        end = None if schedule.limit is None else schedule.place + schedule.limit - schedule.steps_done
        key = os.getpid(), schedule.order, end
        read_ahead = self._read_ahead
        if read_ahead is None or self._read_ahead_key != key or read_ahead.place != schedule.place:
            self._drop_read_ahead()
            check_room(self._source, schedule.order)
            processes = self._running_processes()
            stream = cache.client.stream(self._job) if cache else None
            if stream:
                stream.begin(schedule.order.window_bytes)
            blocks, steps = schedule.blocks(), schedule.order.steps
            looks_up, seed = self._pipeline.only_copies, self._pipeline.seed
            planner = Planner(self._source, stream, blocks, steps, schedule.epoch_bytes, looks_up, seed)
            read_ahead = ReadAhead(self._pipeline, planner, stream, schedule.place, processes, self._job)
            self._stop_read_ahead, self._read_ahead, self._read_ahead_key = (
                weakref.finalize(self, read_ahead.close),
                read_ahead,
                key,
            )
        return read_ahead

    def _running_processes(self) -> Processes | None:
        """Return the worker processes. Call it while no read-ahead thread runs, since that might hold a lock."""
        processes = self._processes
        if self._process_count and not (processes and processes.is_ready):
            self._drop_processes()
            processes = Processes(self._pipeline, self._process_count, self._job)
            self._stop_processes, self._processes = weakref.finalize(self, processes.close), processes
            processes.start()
        return processes

    def _drop_processes(self) -> None:
        stop, self._processes = self._stop_processes, None
        if stop:
            stop()

    def _drop_read_ahead(self) -> None:
        read_ahead, stop = self._read_ahead, self._stop_read_ahead
        if read_ahead and stop:
            read_ahead.settle()
            self._earlier, self._read_ahead = self._totals(), None
            stop()

    def _totals(self) -> Totals:
        return self._earlier.plus(self._read_ahead)

    def report(self) -> Report:
        """Return the hit rates, the time spent waiting, the requests and the dollars of the present or latest pass."""
        if read_ahead := self._read_ahead:
            read_ahead.settle()
        lookahead_bytes = (read_ahead and read_ahead.stream and read_ahead.stream.lookahead_bytes) or 0
        threads = read_ahead.workers.width if read_ahead and self._pipeline.has_work else 0
        report = report_of(self._tally, self._totals(), lookahead_bytes, threads, self._process_count, self._gpu_price)
        report.update(self._tally.of_sources(self._schedule.passes()))
        return report

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` batches without reading them. Call it on every rank."""
        self.settled_schedule().skip(steps)

    def describe(self, step: int, epoch: int = 0) -> list[dict[str, Any]]:
        """List what this rank reads for the batch `step` batches after the start of `epoch`, without reading it.

        Each entry has a sample's `index`, `key` and `valid`, and a range's `url`, `offset` and `length`.
        """
        schedule = self.schedule_of_this_rank()
        if not schedule.order.steps:
            raise ConfigError("this loader has no batches to describe")
        block = next(schedule.order.blocks(*divmod(schedule.at(step, epoch).place, schedule.order.steps)))
        indices = block.indices[0]
        samples = zip(indices.tolist(), self._source.keys_at(indices), block.valid[0].tolist(), strict=True)
        facts = [{"index": index, "key": key, "valid": valid} for index, key, valid in samples]
        with seeding.of_block(self._pipeline.seed, block.part(0, 1)):
            reads = [read for located in self._source.locate(indices, exact=True) for read in located.reads()]
        reads.sort(key=lambda read: read[0])
        return [
            facts[at] | {"url": url, "offset": offset, "length": length} for at, url, offset, length in reads
        ] or facts

    def close(self) -> None:
        """Stop prefetching, and end the loader's threads and processes. Iterating again starts new ones."""
        self._closes += 1
        self._passes += 1
        self._drop_read_ahead()
        self._drop_processes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
