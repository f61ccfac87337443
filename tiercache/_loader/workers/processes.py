"""Worker processes that make samples. The decoding threads hand them rows, and wait without the GIL."""

import contextlib
import multiprocessing
import multiprocessing.popen_fork  # or the first fork would count as one beside an import
import os
import queue
import signal
import threading
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from tiercache._base.ranges import ints
from tiercache._client.metering import Spent, attached_meter
from tiercache._client.stream import InterruptedStreamError
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.workers.child import Board, live, unsendable
from tiercache._loader.workers.imports import import_mark
from tiercache._loader.workers.pipe import Failure, Lane, WorkerTask
from tiercache._loader.workers.threads import LANES, is_own_thread
from tiercache.errors import ConfigError, TiercacheError

_RECHECK_SECONDS = 0.5
_GRACE_SECONDS = 2.0
_IMPORT_SECONDS = 30.0
_IMPORT_POLL_SECONDS = 0.01


class _WorkerProcess:
    def __init__(self, pipeline: Pipeline, job: str | None) -> None:
        self.lanes, self.board = [Lane() for _ in range(LANES)], Board.shared()
        self._reaping = threading.Lock()  # of two threads that wait for a process, only one learns its status
        # Only a fork passes on lambdas and closures, and runs no script's top level a second time.
        self.process: BaseProcess = multiprocessing.get_context("fork").Process(
            target=live,
            args=(pipeline, job, self.lanes, self.board, os.getpid()),
            name="tiercache-worker",
            daemon=False,
        )
        self.process.start()
        # Or multiprocessing would wait for it at exit, even in a later fork of this process.
        multiprocessing.process._children.discard(self.process)  # type: ignore[attr-defined]
        for lane in self.lanes:
            lane.take_side(is_worker=False, timeout_seconds=_RECHECK_SECONDS)

    def has_answered(self, lane: Lane) -> bool:
        """Wait until it has, or has ended. A process that it forked may keep the lane open after that."""
        while True:
            try:
                return lane.wait()
            except TimeoutError:
                if self.status(0) is not None:
                    return False

    def status(self, timeout_seconds: float | None) -> int | None:
        """Wait up to the timeout, and return the exit status, or None while the process runs."""
        with self._reaping:
            self.process.join(timeout_seconds)
            return self.process.exitcode

    def kill(self) -> None:
        self.process.kill()
        self.status(None)

    def close(self) -> None:
        """Free its resources. Call it only after the process has ended and no thread uses its connections."""
        for lane in self.lanes:
            lane.close()
        with contextlib.suppress(ValueError):  # where SIGCHLD is ignored, it seems to run on
            self.process.close()

    def ending(self) -> str:
        if (code := self.status(_GRACE_SECONDS)) is None:
            return "ended"
        if code == -signal.SIGKILL:
            return "was killed by SIGKILL, as when memory runs out"
        return (
            f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        )


class Processes:
    """Call `start`, then `made` from any threads, and at last `close`.

    A thread of its own forks the workers and ends them. The kernel kills a worker when the thread that forked it
    goes, and a new thread has no OpenMP team, and none of the caller's modes such as `no_grad`, to pass on.
    """

    def __init__(self, pipeline: Pipeline, count: int, job: str | None) -> None:
        if multiprocessing.current_process().daemon:
            raise ConfigError(
                "a daemonic process, such as a pool's worker, may not start processes: "
                "make the loader in an ordinary process, or leave processes out"
            )
        self._pipeline, self.count, self._job, self._pid = pipeline, count, job, os.getpid()
        self._workers: list[_WorkerProcess] = []
        self._idle: queue.SimpleQueue[tuple[_WorkerProcess, Lane]] = queue.SimpleQueue()
        self._forked, self._closing = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._keep, args=(threading.get_ident(),), name="tiercache-processes", daemon=True
        )

    def start(self) -> None:
        self._thread.start()
        self._forked.wait()
        if self._error is not None:
            raise TiercacheError(
                f"cannot start {self.count} worker processes ({self._error}): ask for fewer, or raise the limit"
            ) from self._error

    @property
    def is_ready(self) -> bool:
        """Whether all of the workers are this process's, alive, and not stuck in an earlier task."""
        if self._pid != os.getpid() or self._closing.is_set() or self._idle.qsize() < LANES * self.count:
            return False
        return all(worker.status(0) is None for worker in self._workers)

    def made(self, jobs: Sequence[WorkerTask]) -> list[Any]:
        """Return each task's sample, or its `Failure`. An error that is not about one sample is raised."""
        worker, lane = self._idle.get()
        try:
            results = self._exchange(worker, lane, jobs)
        finally:
            self._idle.put((worker, lane))
        if isinstance(results, Exception):
            raise results
        if len(results) < len(jobs):
            raise InterruptedStreamError
        for failure in (result for result in results if isinstance(result, Failure)):
            failure.error.add_note(f"In worker process {worker.process.pid}:\n{failure.trace.rstrip()}")
            if not isinstance(failure.error, Exception):
                raise failure.error
        return results

    def _exchange(self, worker: _WorkerProcess, lane: Lane, jobs: Sequence[WorkerTask]) -> list[Any] | Exception:
        if self._closing.is_set():
            return []
        try:
            lane.write((worker.board.turn, list(map(tuple, jobs))))
            lane.ring()
            if worker.has_answered(lane):
                answer: tuple[list[Any] | Exception, Spent] = lane.read()
                if meter := attached_meter():
                    meter.add(answer[1])
                return answer[0]
        except Exception as error:
            raise unsendable(error) from error
        return [] if self._closing.is_set() else self._death(worker)

    def _death(self, worker: _WorkerProcess) -> TiercacheError:
        ending, index = worker.ending(), worker.board.sample
        where = ""
        if worker.board.is_busy:
            where = f" at the sample {self._pipeline.source.keys_at(ints([index]))[0]} (index {index})"
        return TiercacheError(
            f"the loader's worker process {worker.process.pid}{where} {ending}: "
            "use fewer processes if memory is short, or leave processes out to debug it in this process"
        )

    def abandon(self) -> None:
        """Have the calls of `made` that are under way end after their present sample."""
        for worker in self._workers:
            worker.board.turn += 1

    def close(self) -> None:
        if self._pid == os.getpid():
            self._closing.set()
            if self._thread.is_alive() and not is_own_thread():  # the collector may call it on any thread
                self._thread.join()

    def _keep(self, starting_thread: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until a worker has its own handlers
        try:
            self._fork_workers(starting_thread)
        except BaseException as error:
            self._error = error
            self._closing.set()
        lanes = [(worker, worker.lanes[number]) for number in range(LANES) for worker in self._workers]
        for pair in lanes:
            self._idle.put(pair)
        self._forked.set()
        self._closing.wait()
        self._end_workers()
        for _ in lanes:  # a descriptor must not close under a thread
            self._idle.get()
        for worker in self._workers:
            worker.close()
        for pair in lanes:  # threads that still wait for one then learn of the end
            self._idle.put(pair)

    def _fork_workers(self, starting_thread: int) -> None:
        """Fork while no other thread is importing, unless an import lasts so long that it must be waiting for us."""
        deadline = time.monotonic() + _IMPORT_SECONDS
        while len(self._workers) < self.count and not self._closing.is_set():
            mark, is_late = import_mark(starting_thread), time.monotonic() > deadline
            if mark is None and not is_late:
                time.sleep(_IMPORT_POLL_SECONDS)
                continue
            worker = _WorkerProcess(self._pipeline, self._job)
            if is_late or import_mark(starting_thread) == mark:
                self._workers.append(worker)
            else:
                worker.kill()
                worker.close()

    def _end_workers(self) -> None:
        self.abandon()
        for worker in self._workers:
            for lane in worker.lanes:
                lane.hang_up()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers:
            worker.status(max(0.0, deadline - time.monotonic()))
            worker.kill()
