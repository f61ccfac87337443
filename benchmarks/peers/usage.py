"""The CPU time and memory of processes, with all their descendants."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

_GONE = (psutil.Error, OSError)


def family(pids):
    parents = [psutil.Process(pid) for pid in pids]
    return {member for parent in parents for member in (parent, *parent.children(recursive=True))}


def cpu_seconds(pids):
    total = 0
    for process in family(pids):
        with contextlib.suppress(*_GONE):
            times = process.cpu_times()
            # The clock that clock_getcpuclockid(3) gives: /proc counts only in hundredths of a second.
            total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
    return total


def memory_bytes(pids):
    """Anonymous and shared memory, as PSS, so that a shared page counts once. The page cache is left out."""
    total = 0
    for process in family(pids):
        with contextlib.suppress(*_GONE):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


class Usage:
    """What the processes use during a `with` block. Memory is sampled, in at most 2% of a core, and at the end."""

    def __init__(self, pids):
        self._pids, self._done = pids, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.peak_bytes = 0

    def __enter__(self):
        self._before = [cpu_seconds([pid]) for pid in self._pids]
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.cpu_seconds = [cpu_seconds([pid]) - before for pid, before in zip(self._pids, self._before, strict=True)]
        self._thread.join()
        self._sample()

    def _sample(self):
        self.peak_bytes = max(self.peak_bytes, memory_bytes(self._pids))

    def _watch(self):
        pause = 0.7
        while not self._done.wait(pause):
            started = time.thread_time()
            self._sample()
            pause = max(0.5, 50 * (time.thread_time() - started))
