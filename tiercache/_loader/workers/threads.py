"""Decoding threads, as many as the consumer's waiting calls for."""

import os
import queue
import threading
import time
from collections.abc import Callable

from tiercache._base import machine
from tiercache._client.metering import ReadMeter
from tiercache.errors import ConfigError

_PERIOD_SECONDS = 0.25
_WAIT_SHARE = 0.02
_CALM_PERIODS = 8
_BUSY_SHARE = 0.7
_MAX_BLOCKED_THREADS = 32
_TASK_ROWS = 8
_PROCESS_TASK_ROWS = 16
LANES = 2
"""The threads that feed one worker process, so that its next task is there when it finishes one."""


def is_own_thread() -> bool:
    return threading.current_thread().name in ("tiercache-read-ahead", "tiercache-decode", "tiercache-processes")


def core_share() -> int:
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return -(-machine.core_count() // max(1, int(local_ranks) if local_ranks.isdecimal() else 1))


class Sizing:
    """How many threads to have. No I/O: callers say what they measured.

    It starts with the cores. It grows past them only for work that blocks rather than computes.
    """

    def __init__(self, cores: int) -> None:
        self.threads = self._cores = cores
        self._calm_periods = 0

    def note(self, seconds: float, waited_seconds: float, busy_seconds: float, cpu_seconds: float) -> None:
        if waited_seconds > _WAIT_SHARE * seconds:
            self._calm_periods = 0
            is_blocked = cpu_seconds < 0.5 * seconds and busy_seconds > 0.8 * self.threads * seconds
            most = max(_MAX_BLOCKED_THREADS, self._cores) if is_blocked else max(self._cores, self.threads)
            self.threads = min(2 * self.threads, most)
        elif busy_seconds > _BUSY_SHARE * (self.threads - 1) * seconds:
            self._calm_periods = 0
        else:
            # One long period proves nothing: the job may have paused for validation, or to save a checkpoint.
            self._calm_periods += min(max(1, round(seconds / _PERIOD_SECONDS)), _CALM_PERIODS // 2)
            if self._calm_periods >= _CALM_PERIODS:
                self._calm_periods, self.threads = 0, max(1, self.threads - max(1, self.threads // 4))


class DecodingThreads:
    """Runs tasks in the order given. One thread submits and closes; another may call `note_wait`.

    Where the tasks are for so many `processes`, the number of threads is fixed.
    """

    def __init__(self, adopt_thread: Callable[[], None], processes: int) -> None:
        self._adopt_thread, self._processes = adopt_thread, processes
        self.sizing = Sizing(LANES * processes or core_share())
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.meter = ReadMeter()
        """Counts what the tasks read for themselves, as a user's dataset or transform does."""
        self._count = 0
        self._closed = False
        self.all_busy_seconds = self.all_cpu_seconds = self._busy_seconds = self._waited_seconds = 0.0
        self._since, self._cpu_since = time.monotonic(), time.process_time()

    @property
    def width(self) -> int:
        """How many samples are made at once."""
        return self._processes or self.sizing.threads

    def task_rows(self, batch_size: int) -> int:
        return max(1, min(_PROCESS_TASK_ROWS if self._processes else _TASK_ROWS, batch_size // self.width))

    def batches_to_fill(self, batch_size: int) -> int:
        """How many batches must be under way to keep the processes busy."""
        return 1 + -(-LANES * self._processes * self.task_rows(batch_size) // max(1, batch_size))

    def submit(self, task: Callable[[], None]) -> None:
        while self._count < self.sizing.threads:
            thread = threading.Thread(target=self._work, name="tiercache-decode", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                if self._count and not self._processes:  # the threads that there are do the work
                    self.sizing.threads = self._count
                    break
                raise ConfigError(
                    f"cannot start {self.sizing.threads} threads for processes={self._processes} ({error}): "
                    "ask for fewer, or raise the limits on threads and address space"
                ) from error
            self._count += 1
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        while self._count > self.sizing.threads:
            self._count -= 1
            self._tasks.put(None)
        self._tasks.put(task)

    def note_wait(self, seconds: float) -> None:
        self._waited_seconds += seconds
        now = time.monotonic()
        if now - self._since >= _PERIOD_SECONDS and not self._processes:
            cpu = time.process_time()
            self.sizing.note(now - self._since, self._waited_seconds, self._busy_seconds, cpu - self._cpu_since)
            self._since, self._cpu_since, self._waited_seconds, self._busy_seconds = now, cpu, 0.0, 0.0

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait for the others."""
        self._closed = True
        for _ in range(self._count):
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        self._adopt_thread()
        self.meter.attach()
        while (task := self._tasks.get()) is not None and not self._closed:
            started, cpu_started = time.monotonic(), time.thread_time()
            task()
            del task  # an idle thread must not keep a batch alive
            elapsed = time.monotonic() - started
            self._busy_seconds += elapsed
            self.all_busy_seconds += elapsed / (LANES if self._processes else 1)
            self.all_cpu_seconds += time.thread_time() - cpu_started
