"""What the benchmarks share: the store, the data, nodes, processes and timing."""

import contextlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import data
from benchmarks.node import Node
from benchmarks.store import Store
from tiercache._base.identity import is_store_variable

MIB = 1 << 20
IMAGES = "s3://bench/jpegs/"
SHARDS = "s3://bench/shards/"
TOKENS = "s3://bench/tokens/"
TOKEN_OPTIONS = {"format": "tokens", "dtype": "uint16", "seq_len": 2048}


@dataclass
class Row:
    work: str
    target: str
    measured: str
    met: bool | None = None

    def __str__(self):
        verdict = {True: "yes", False: "**no**", None: ""}[self.met if self.met is None else bool(self.met)]
        return f"| {self.work} | {self.target} | {self.measured} | {verdict} |"


class Bench:
    """The store answers in 30 ms, at 90 MB/s a connection. Generated data is kept in `directory`."""

    def __init__(self, directory, store):
        self.directory, self.store = Path(directory), store
        self.jpegs = data.jpegs(self.directory / "jpegs")
        self.shards = data.shards(self.directory / "shards", self.jpegs)
        self.tokens = data.tokens(self.directory / "tokens")
        for prefix, name in ((IMAGES, "jpegs"), (SHARDS, "shards"), (TOKENS, "tokens")):
            store.mount(prefix, self.directory / name)
        self.images = sorted(self.jpegs.glob("*/*.jpg"))
        self.image_bytes = sum(path.stat().st_size for path in self.images)
        self.shard_bytes = sum(path.stat().st_size for path in self.shards)

    @classmethod
    @contextlib.contextmanager
    def running(cls, directory):
        for name in [name for name in os.environ if is_store_variable(name) or name.startswith("TIERCACHE_")]:
            del os.environ[name]
        with Store(latency_seconds=0.03, bytes_per_second=90e6) as store:
            os.environ.update(store.environment(), TIERCACHE_CONFIG=os.devnull, AWS_CONFIG_FILE=os.devnull)
            yield cls(directory, store)

    @contextlib.contextmanager
    def scratch(self):
        directory = tempfile.mkdtemp(dir=self.directory, prefix="scratch-")
        try:
            yield Path(directory)
        finally:
            shutil.rmtree(directory)

    @contextlib.contextmanager
    def node(self, **settings):
        """An empty cache whose daemon is running, and has found its credentials. The store's log starts anew."""
        settings = {"ram_limit": "2GiB", "disk_limit": "8GiB", "metadata_ttl": "inf"} | settings
        with self.scratch() as directory, Node(directory, **settings) as node:
            node.connect().list("s3://bench/nothing/")
            self.store.clear_log()
            yield node

    def copies(self, prefix, paths, times):
        """Serve each file under several keys, which the cache takes for distinct data. Returns their size."""
        self.store.mount_files(
            {
                f"{prefix}{copy:05d}-{number:05d}{path.suffix}": path
                for copy in range(times)
                for number, path in enumerate(paths)
            }
        )
        return times * sum(path.stat().st_size for path in paths)

    def fetched(self, work):
        """The store's totals for `work`."""
        self.store.clear_log()
        work()
        return self.store.totals()


class Epochs:
    """Each iteration is what `start` returns."""

    def __init__(self, start):
        self._start = start

    def __iter__(self):
        return iter(self._start())


def drain(loader):
    for _ in loader:
        pass


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleaved_rates(loaders, samples, rounds):
    """Each loader's median samples a second, over epochs that take turns, after one that is not timed."""
    for loader in loaders:
        drain(loader)
    timings = [[seconds_of(lambda loader=loader: drain(loader)) for loader in loaders] for _ in range(rounds)]
    return [samples / statistics.median(column) for column in zip(*timings, strict=True)]


def in_processes(work, count):
    """Run `work(number, barrier)` in so many forked processes, and return their results."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count, timeout=300), context.SimpleQueue()

    def run(number):
        try:
            results.put((number, work(number, barrier)))
        except BaseException as error:
            barrier.abort()
            results.put((number, RuntimeError(f"process {number} failed: {error!r}")))

    processes = [context.Process(target=run, args=(number,), daemon=True) for number in range(count)]
    for process in processes:
        process.start()
    outcomes = dict(results.get() for _ in processes)
    for process in processes:
        process.join()
    for outcome in outcomes.values():
        if isinstance(outcome, RuntimeError):
            raise outcome
    return [outcomes[number] for number in range(count)]


def memory_bytes(pid, field):
    """A figure from /proc/PID/status, such as VmHWM (the peak) or RssAnon."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
