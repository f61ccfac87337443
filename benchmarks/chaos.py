"""Readers, overwrites, kills and store faults at once, over objects whose every word says where it belongs.

`python -m benchmarks.chaos --reads 1000000` is the long form. The seed fixes each reader's ranges and the
sequence of faults, but not how they interleave.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from unittest import mock

import numpy as np
import psutil

import tiercache
from benchmarks.node import Node
from benchmarks.store import Store

MIB = 1 << 20
RAM_LIMIT_BYTES, DISK_LIMIT_BYTES = 4 * MIB, 12 * MIB
INTERPRETER_BYTES = 200_000_000
_PREFIX = "s3://chaos/objects/"
_SIZES = [random.Random(number).choice([64, 4_000, 100_000, 700_000, 2 * MIB]) for number in range(64)]
_MIX = 0x9E3779B97F4A7C15
_UNMIX = pow(_MIX, -1, 1 << 64)
_COUNTS = ("reads", "wrong_reads", "failed_reads", "changed_files")
_CALM = {"error_share": 0, "cut_share": 0, "stall_share": 0, "ignore_range": False, "empty_pages": False, "down": False}
_FAULTS = (
    {"error_share": 0.1, "cut_share": 0.05},
    {"stall_share": 0.02, "stall_seconds": 0.5},
    {"ignore_range": True},
    {"empty_pages": True},
    {},
)
_STUCK_SECONDS = 120


def content(number, version, offset, length):
    """Part of an object. Each 8-byte word is its object, version and position, scrambled reversibly."""
    positions = np.arange(offset // 8, -(-(offset + length) // 8), dtype=np.uint64)
    words = (positions | np.uint64(number << 52 | version << 28)) * np.uint64(_MIX)
    return words.astype("<u8").tobytes()[offset % 8 :][:length]


def is_right(number, offset, length, data):
    """Whether `data`, which spans a whole word, is this range of any one version of the object."""
    word = int.from_bytes(data[-offset % 8 :][:8], "little") * _UNMIX % (1 << 64)
    return data == content(number, word >> 28 & 0xFFFFFF, offset, min(length, _SIZES[number] - offset))


def _url(number):
    return f"{_PREFIX}{number:03d}"


def _some_range(rng):
    number = rng.randrange(len(_SIZES))
    return number, rng.randrange(_SIZES[number] - 16), int(16 * 2 ** rng.uniform(0, 13))


def _read_some(cache, rng):
    """Ranges, and their bytes, by one of the ways that there are to read."""
    way = rng.random()
    if way < 0.05:
        cache.list(_PREFIX)
    if way < 0.85:
        ranges = [_some_range(rng) for _ in range(rng.choice([1, 16, 128]))]
        return ranges, cache.read_many([(_url(number), offset, length) for number, offset, length in ranges])
    number = rng.randrange(len(_SIZES))
    if way < 0.95:
        with cache.open(_url(number)) as file:
            data = b"".join(iter(lambda: file.read(100_000), b""))
    else:
        with cache.local(_url(number)) as path, open(path, "rb") as file:
            data = file.read()
    return [(number, 0, _SIZES[number])], [data]


def _read_until_told(seed, counts, finished):
    rng, cache, parent = random.Random(seed), tiercache.connect(), os.getppid()
    while not finished.value and os.getppid() == parent:
        try:
            ranges, values = _read_some(cache, rng)
        except tiercache.ObjectChangedError:  # an open file stays with its version
            counts[3] += 1
        except Exception as error:
            print(f"a read failed: {error!r}", file=sys.stderr)
            counts[2] += 1
        else:
            counts[1] += sum(not is_right(*where, data) for where, data in zip(ranges, values, strict=True))
            counts[0] += len(ranges)


class _Readers:
    """Their counts are in shared memory with no lock, so that a killed reader loses and blocks nothing."""

    def __init__(self, count, rng):
        self._context, self._rng = multiprocessing.get_context("spawn"), rng
        self._finished = self._context.RawValue("b")
        self._counts = [self._context.RawArray("q", len(_COUNTS)) for _ in range(count)]
        self._processes = [self._start(counts) for counts in self._counts]

    def _start(self, counts):
        process = self._context.Process(target=_read_until_told, args=(self._rng.random(), counts, self._finished))
        process.start()
        return process

    def totals(self):
        return dict(zip(_COUNTS, map(sum, zip(*self._counts, strict=True)), strict=True))

    def replace_one(self):
        at = self._rng.randrange(len(self._processes))
        if self._processes[at].is_alive():  # one that died by itself stays, to be counted
            self._processes[at].kill()
            self._processes[at].join()
            self._processes[at] = self._start(self._counts[at])

    def finish(self):
        """Returns how many did not end cleanly."""
        self._finished.value = 1
        for process in self._processes:
            process.join(_STUCK_SECONDS)
            process.kill()
            process.join()
        return sum(process.exitcode != 0 for process in self._processes)


@contextlib.contextmanager
def watching(node):
    """The most disk, and the most resident memory, that the node's daemon is seen to take in the block."""
    peaks, done = {"peak_disk_bytes": 0, "peak_ram_bytes": 0}, threading.Event()

    def watch():
        daemon = None
        while not done.wait(0.01):
            peaks["peak_disk_bytes"] = max(peaks["peak_disk_bytes"], node.disk_bytes())
            try:
                daemon = daemon or psutil.Process(node.status()["pid"])
                resident_bytes = daemon.memory_info().rss
            except (psutil.Error, tiercache.DaemonError, TypeError):
                resident_bytes = 0
            daemon = daemon if resident_bytes else None
            peaks["peak_ram_bytes"] = max(peaks["peak_ram_bytes"], resident_bytes)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def _disturb(store, node, readers, rng, reads, kills):
    """Spread the events evenly over the reads, and return how many there were of each kind."""
    events = ["daemon_kills"] * kills + ["reader_kills", "outages"] * -(-kills // 4)
    events += ["overwrites"] * (10 * kills + 10) + ["store_faults"] * (3 * kills + 3)
    rng.shuffle(events)
    seen = Counter()
    for position, event in enumerate([*events, None], start=1):
        count, moved_at = 0, time.monotonic()
        while (now := readers.totals()["reads"]) < reads * position // (len(events) + 1):
            if now > count:
                count, moved_at = now, time.monotonic()
            elif time.monotonic() - moved_at > _STUCK_SECONDS:
                return seen
            time.sleep(0.002)
        if event == "daemon_kills":
            deadline = time.monotonic() + _STUCK_SECONDS
            while not node.status() and time.monotonic() < deadline:  # the readers are starting the next
                time.sleep(0.02)
            node.kill()
        elif event == "reader_kills":
            readers.replace_one()
        elif event == "outages":
            store.configure(down=True)
            time.sleep(0.3)
            store.configure(down=False)
        elif event == "store_faults":
            store.configure(**_CALM | rng.choice(_FAULTS))
        elif event == "overwrites":
            number = rng.randrange(len(_SIZES))
            store.put(_url(number), content(number, position, 0, _SIZES[number]))
        seen.update([event] if event else [])
    return seen


def run(reads=20_000, seed=0, readers=4, kills=50):
    """What happened, and in `passed` whether every read was right and both limits held."""
    rng, started = random.Random(seed), time.monotonic()
    limits = {"ram_limit": f"{RAM_LIMIT_BYTES}B", "disk_limit": f"{DISK_LIMIT_BYTES}B"}
    with (
        Store() as store,
        tempfile.TemporaryDirectory() as directory,
        Node(directory, metadata_ttl=1, **limits) as node,
        mock.patch.dict(os.environ, store.environment() | node.environment()),
        watching(node) as peaks,
    ):
        store.put_many({_url(number): content(number, 0, 0, size) for number, size in enumerate(_SIZES)})
        store.configure(seed=seed)
        crowd = _Readers(readers, rng)
        try:
            events = _disturb(store, node, crowd, rng, reads, kills)
        finally:
            store.configure(**_CALM)
            failed_readers = crowd.finish()
    seen = crowd.totals() | dict(events) | peaks | {"failed_readers": failed_readers}
    passed = (
        seen["reads"] >= reads
        and not (seen["wrong_reads"] or seen["failed_reads"] or failed_readers)
        and seen["peak_disk_bytes"] <= DISK_LIMIT_BYTES
        and seen["peak_ram_bytes"] <= RAM_LIMIT_BYTES + INTERPRETER_BYTES
    )
    return seen | {
        "disk_limit_bytes": DISK_LIMIT_BYTES,
        "ram_limit_bytes": RAM_LIMIT_BYTES,
        "seconds": round(time.monotonic() - started, 1),
        "passed": passed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("reads", 20_000), ("seed", 0), ("readers", 4), ("kills", 50)):
        parser.add_argument(f"--{name}", type=int, default=default)
    seen = run(**vars(parser.parse_args()))
    print(json.dumps(seen, indent=2))
    sys.exit(not seen["passed"])


if __name__ == "__main__":
    main()
