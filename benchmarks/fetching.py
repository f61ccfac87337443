"""What fetching costs the daemon in user and kernel time, and what fetching during a listing saves."""

import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import trustme

from benchmarks.harness import IMAGES, SHARDS, Bench, Row, drain, seconds_of
from benchmarks.store import Store
from tiercache_adapters.torch import Loader


class Spent(NamedTuple):
    loop_seconds: float
    total_seconds: float  # of all of the daemon's threads and processes
    worker_bytes: float  # the most memory that one fetch worker has to itself


def _seconds(daemon):
    loop_nanoseconds = int(Path(f"/proc/{daemon.pid}/task/{daemon.pid}/schedstat").read_text().split()[0])
    processes = [daemon, *daemon.children(recursive=True)]
    return loop_nanoseconds / 1e9, sum(sum(process.cpu_times()[:4]) for process in processes)


def _cold_epoch(bench, url, **settings):
    """From an empty cache until the data has been listed, read and written to the disk tier."""
    with bench.node(**settings) as node:
        daemon = psutil.Process(node.status()["pid"])
        before = _seconds(daemon)
        with Loader(node.dataset(url), 64, shuffle=True) as loader:
            drain(loader)
        _wait_until_idle(daemon)
        seconds = [end - start for start, end in zip(before, _seconds(daemon), strict=True)]
        return Spent(*seconds, max(map(_own_bytes, daemon.children(recursive=True)), default=0))


def _wait_until_idle(daemon):
    while daemon.cpu_percent(0.2) > 5:
        pass


def _own_bytes(process):
    return sum(part.private_dirty for part in process.memory_maps() if "tiercache-arena" not in part.path)


def _in_turns(bench, url, variants, rounds):
    """The medians for each variant of the settings."""
    runs = [[_cold_epoch(bench, url, **settings) for settings in variants] for _ in range(rounds)]
    return [Spent(*map(statistics.median, zip(*column, strict=True))) for column in zip(*runs, strict=True)]


@contextlib.contextmanager
def _over_tls(bench):
    """The same data from a store that speaks HTTPS."""
    authority = trustme.CA()
    with (
        authority.cert_pem.tempfile() as bundle,
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
        Store(0.03, 90e6, certificate) as store,
        mock.patch.dict(os.environ, store.environment(), AWS_CA_BUNDLE=bundle),
    ):
        yield Bench(bench.directory, store)


def daemon_cpu(bench):
    count = len(bench.images)
    both, ram = _in_turns(bench, IMAGES, [{"fetch_processes": 0}, {"fetch_processes": 0, "disk_limit": 0}], 3)
    total, loop, ram_only = (1e6 * s / count for s in (both.total_seconds, both.loop_seconds, ram.total_seconds))
    yield Row(
        f"daemon CPU for a cold {bench.image_bytes / count / 1000:.0f} KB object, over all of its threads",
        "at most 400 µs",
        f"{total:.0f} µs, of which {loop:.0f} in the event loop; {ram_only:.0f} µs with no disk tier",
        total <= 400,
    )


def _with_and_without_workers(bench, scheme):
    for name, url, unit, count in (
        ("loose files", IMAGES, "µs an object", len(bench.images) / 1e6),
        ("tar shards", SHARDS, "ms a GB", bench.shard_bytes / 1e12),
    ):
        alone, helped = _in_turns(bench, url, [{"fetch_processes": 0}, {"fetch_processes": 2}], 3)
        yield Row(
            f"the event loop's CPU, cold {name} over {scheme}: no fetch workers, and two",
            "at most 60 µs with workers" if url == IMAGES else "less with workers",
            f"{alone.loop_seconds / count:.0f} and {helped.loop_seconds / count:.0f} {unit} "
            f"(all processes: {alone.total_seconds / count:.0f} and {helped.total_seconds / count:.0f}); "
            f"{helped.worker_bytes / 1e6:.0f} MB a worker",
            helped.loop_seconds < (60 * count if url == IMAGES else alone.loop_seconds),
        )


def fetch_workers(bench):
    yield from _with_and_without_workers(bench, "HTTP")
    with _over_tls(bench) as secure:
        yield from _with_and_without_workers(secure, "HTTPS")


def early_warming(bench):
    def seconds(*flags):
        with bench.node() as node:
            command, variables = [sys.executable, "-m", "tiercache", "warm", IMAGES, *flags], node.environment()
            return seconds_of(
                lambda: subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
            )

    bench.store.configure(latency_seconds=0.1, page_size=300, server="another")  # its pages come one after another
    try:
        late, early = map(
            statistics.median, zip(*((seconds(), seconds("--best-effort")) for _ in range(3)), strict=True)
        )
        gets = bench.store.totals()["get"]
    finally:
        bench.store.reset()
    yield Row(
        "`warm --best-effort` of loose files, from a store that answers in 100 ms and lists 300 a page, in turn",
        "faster than a warm that lists first",
        f"{late / early:.2f}x ({early:.1f} s against {late:.1f}); {gets:,} GETs",
        early < late,
    )


CASES = (daemon_cpu, fetch_workers, early_warming)
