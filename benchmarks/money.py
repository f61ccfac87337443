"""How true the ledger and the estimates are, and what accounting costs."""

import contextlib
import os
import subprocess
import sys
import time
import urllib.request

import psutil

from benchmarks import accounting
from benchmarks.harness import IMAGES, Row, drain
from benchmarks.node import Node
from tiercache_adapters.torch import Loader

_POLL_SECONDS = 2
_UNCOUNTED_DAEMON = """
from tiercache._cli.main import main
from tiercache._engine.reads import Reads
Reads._count = lambda *_: None
main()
"""


def ledger(bench):
    with bench.scratch() as directory:
        seen = accounting.ledger_against_log(directory)
    same = all(seen[f"log_{name}"] == seen[f"ledger_{name}"] for name in ("get", "head", "list"))
    short = seen["log_bytes"] - seen["ledger_bytes"]
    yield Row(
        f"ledger against the store's log, with {seen['log_503s']} 503s, {seen['log_cuts']} cut bodies and "
        f"{seen['hedge_requests']} hedges",
        "the same requests; the same bytes, but for those abandoned",
        f"{seen['ledger_get']:,} GETs against {seen['log_get']:,}; {short:,} bytes fewer",
        same and 0 <= short <= seen["abandoned_bytes_at_most"],
    )


def estimates(bench):
    seen = accounting.estimate_against_runs(bench.directory)
    for name, label in (("files", "loose files"), ("tar", "6 GB of shards"), ("tokens", "tokens")):
        sizes, counts = (
            [seen[f"{name}_{holds}_{of}_ratio"] - 1 for holds in ("all", "half")] for of in ("bytes", "requests")
        )
        yield Row(
            f"estimate against three real epochs, {label}; the cache holds all, and half",
            "within 5% in bytes, 10% in requests",
            f"bytes {sizes[0]:+.1%} and {sizes[1]:+.1%}; requests {counts[0]:+.1%} and {counts[1]:+.1%}",
            max(map(abs, sizes)) <= 0.05 and max(map(abs, counts)) <= 0.1,
        )


@contextlib.contextmanager
def _uncounted_node(bench):
    """A daemon that counts no read, and serves no HTTP."""
    with bench.scratch() as directory:
        node = Node(directory, ram_limit="2GiB", disk_limit="8GiB", listen="off")
        command = [sys.executable, "-c", _UNCOUNTED_DAEMON, "serve"]
        with subprocess.Popen(command, env=os.environ | node.environment(), stderr=subprocess.DEVNULL) as daemon, node:
            while node.status() is None and daemon.poll() is None:
                time.sleep(0.05)
            yield node


def overhead(bench):
    """Loaders do the same work for both daemons, so the difference is between the daemons' CPU times."""
    with bench.node() as watched, _uncounted_node(bench) as bare, contextlib.ExitStack() as stack:
        loaders = [stack.enter_context(Loader(node.dataset(IMAGES), 64, shuffle=True)) for node in (watched, bare)]
        for loader in loaders * 5:
            drain(loader)
        daemons = [psutil.Process(node.status()["pid"]) for node in (watched, bare)]
        url, polled_at, watched_seconds = watched.status()["dashboard_url"] + "/state.json", 0.0, 0.0
        urllib.request.urlopen(url).read()
        before, own_before = [sum(daemon.cpu_times()[:2]) for daemon in daemons], time.process_time()
        for _ in range(150):
            started = time.monotonic()
            drain(loaders[0])
            watched_seconds += time.monotonic() - started
            if watched_seconds - polled_at >= _POLL_SECONDS:
                polled_at = watched_seconds
                urllib.request.urlopen(url).read()
            drain(loaders[1])
        counted, uncounted = (sum(daemon.cpu_times()[:2]) - old for daemon, old in zip(daemons, before, strict=True))
        share = (counted - uncounted) / (uncounted + (time.process_time() - own_before) / 2)
    yield Row(
        "accounting and an open dashboard, over 150 interleaved warm epochs of JPEG bytes",
        "under 3% of the CPU time",
        f"{share:.1%}",
        share < 0.03,
    )


CASES = (ledger, estimates, overhead)
