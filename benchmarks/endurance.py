"""Whether memory stays bounded: over hundreds of jobs, and for a prefix of ten million keys."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import MIB, Row, memory_bytes

RAM_LIMIT_BYTES = 64 * MIB
_ALLOWANCE_BYTES = 200e6
_SAMPLE_SECONDS = 0.05
_REST_SECONDS = 25  # for the job's prefetches to end, and idle connections to the store to close

# Each step of a round is a process of its own. It is forked, since starting an interpreter costs more than most steps.
_ROUNDS = """
import itertools, multiprocessing, sys, tiercache
from click.testing import CliRunner
from tiercache._cli.main import cli
from tiercache_adapters.numpy import Loader
prefix, keys, rounds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
warm, evict = cli.commands["warm"], cli.commands["evict"]

def listing():
    assert len(tiercache.connect().list(prefix)) == keys

def checking():
    assert "is cached" in CliRunner().invoke(warm, ["--check", prefix], catch_exceptions=False).stdout

def evicting():
    assert "freed" in CliRunner().invoke(evict, [prefix], catch_exceptions=False).stdout

def job():
    data = tiercache.dataset(prefix, "files")
    assert len(data) == keys
    with Loader(data, 64, shuffle=True) as loader:
        assert len(list(itertools.islice(loader, 4))) == 4

for step in [listing, checking, evicting, job] * rounds:
    (process := multiprocessing.get_context("fork").Process(target=step)).start()
    process.join()
    assert process.exitcode == 0
"""
_OPEN = """
import sys, tiercache
data = tiercache.dataset(sys.argv[1])
assert len(data) == int(sys.argv[2]) and data[len(data) - 1]["__key__"]
"""


class Footprint(NamedTuple):
    """What a process holds. The arena is the RAM tier, and `memory_files` are all of its other memfds, in bytes."""

    heap: int
    arena: int
    memory_files: int
    descriptors: int

    @property
    def total_bytes(self):
        return self.heap + self.arena + self.memory_files


def footprint(pid):
    """A memory file that is open counts with all of its pages, and one that is only mapped with the mapping's size."""
    files, descriptors = {}, list(Path(f"/proc/{pid}/fd").iterdir())
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "/memfd:" in line and "tiercache-arena" not in line:
            addresses, _, _, _, inode, name = line.split()[:6]
            start, end = (int(address, 16) for address in addresses.split("-"))
            files[int(inode)] = name, end - start
    for path in descriptors:
        with contextlib.suppress(FileNotFoundError):
            if (name := os.readlink(path)).startswith("/memfd:"):
                found = path.stat()
                files[found.st_ino] = name, found.st_blocks * 512
    arena = sum(size for name, size in files.values() if "tiercache-arena" in name)
    others = sum(size for _, size in files.values()) - arena
    return Footprint(memory_bytes(pid, "RssAnon"), arena, others, len(descriptors))


def _start(node, program, *arguments):
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], env=os.environ | node.environment())


def _at_rest(pid):
    time.sleep(_REST_SECONDS)
    return footprint(pid)


def _shown(held):
    return f"{(held.arena + held.memory_files) / 1e6:.1f} MB, {held.heap / 1e6:.1f} MB and {held.descriptors}"


def many_jobs(bench, rounds=500, keys=200_000):
    prefix = bench.store.invent("rounds", keys)
    bench.store.configure(latency_seconds=0)
    with bench.node(ram_limit=f"{RAM_LIMIT_BYTES}B", metadata_ttl=None, idle_seconds=3600) as node:
        pid, held = node.status()["pid"], {}
        for done, number in itertools.pairwise([*range(0, rounds, 10), rounds]):
            assert _start(node, _ROUNDS, prefix, keys, number - done).wait() == 0
            bench.store.clear_log()
            if number in (10, rounds) or number % 50 == 0:
                held[number] = _at_rest(pid)
                print(f"round {number}: {held[number]}", file=sys.stderr, flush=True)
    bench.store.reset()
    early, late = ((one.arena + one.memory_files, one.heap, one.descriptors) for one in (held[10], held[rounds]))
    yield Row(
        f"{rounds} rounds of a listing, `warm --check`, `evict` and a short job, on {keys:,} keys",
        "the daemon's memory files, heap and descriptors end within 5% of round 10's",
        f"{_shown(held[10])} after round 10; {_shown(held[rounds])} at the end",
        all(after <= 1.05 * before for before, after in zip(early, late, strict=True)),
    )


def _peaks(daemon_pid, client):
    """Return the most memory that the daemon and the client held, sampled until the client ends."""
    daemon_bytes = client_bytes = 0
    while client.poll() is None:
        daemon_bytes = max(daemon_bytes, footprint(daemon_pid).total_bytes)
        with contextlib.suppress(OSError, RuntimeError, StopIteration):  # it is ending
            held = footprint(client.pid)
            client_bytes = max(client_bytes, held.heap + held.memory_files)
        time.sleep(_SAMPLE_SECONDS)
    assert client.returncode == 0
    return daemon_bytes, client_bytes


def many_keys(bench, keys=10_000_000):
    prefix = bench.store.invent("keys", keys)
    bench.store.configure(latency_seconds=0)
    with bench.node(ram_limit=f"{RAM_LIMIT_BYTES}B", disk_limit="16GiB", metadata_ttl=None, idle_seconds=3600) as node:
        peaks = _peaks(node.status()["pid"], _start(node, _OPEN, prefix, keys))
    bench.store.reset()
    yield Row(
        f"listing and opening an image folder of {keys:,} keys, with a 64 MiB RAM limit",
        "within the limit plus 200 MB, memory files included",
        f"the daemon {peaks[0] / 1e6:.0f} MB; the client {peaks[1] / 1e6:.0f} MB",
        max(peaks) <= RAM_LIMIT_BYTES + _ALLOWANCE_BYTES,
    )


CASES = (many_jobs, many_keys)
