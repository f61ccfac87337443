"""Keeping emulated accelerators busy. As in MLPerf Storage, an accelerator sleeps for its compute time."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks import data
from benchmarks.harness import IMAGES, MIB, Row, drain, in_processes
from tiercache_adapters.torch import Loader

_STEPS = 100
_RESNET_BATCH, _RESNET_SECONDS, _RESNET_SAMPLE_BYTES = 400, 0.224, 115_000
_LOOSE_BATCH, _LOOSE_SECONDS = 100, 0.1


def _steps(loader, seconds, each=lambda step: None):
    """When each step's compute began and ended. Oversleeping counts as idle time."""
    spans = []
    for step, _ in enumerate(loader):
        began = time.perf_counter()
        time.sleep(seconds)
        each(step)
        # The clock starts when every rank has finished its first step.
        spans.append((began, began + seconds if step else time.perf_counter()))
    return spans


def _utilisation(spans):
    return sum(end - began for began, end in spans[1:]) / (spans[-1][1] - spans[0][1])


def _resnet(node, manifest, accelerators):
    """The ranks of one node, which wait for each other after every step."""

    def rank(number, barrier):
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number))
        os.environ.update(WORLD_SIZE=str(accelerators), LOCAL_WORLD_SIZE=str(accelerators))
        loader = Loader(node.dataset(manifest), _RESNET_BATCH, shuffle=True, drop_last=True, steps=_STEPS + 1)
        barrier.wait()
        return _utilisation(_steps(loader, _RESNET_SECONDS, lambda step: barrier.wait()))

    return min(in_processes(rank, accelerators))


def _manifest(bench, directory, name, shards):
    shard = data.blob_shard(bench.directory / "resnet.tar", 2 * _RESNET_BATCH, _RESNET_SAMPLE_BYTES)
    bench.copies(f"s3://bench/{name}/", [shard], shards)
    with bench.node(ram_limit="512MiB", disk_limit="0") as node:
        node.dataset(f"s3://bench/{name}/").save(directory / name)
    return directory / name


def resnet(bench):
    with bench.scratch() as directory:
        manifest = _manifest(bench, directory, "resnet-cold", _STEPS + 1)
        with bench.node(ram_limit="1GiB") as node:
            cold = _resnet(node, manifest, 2)
        yield Row("2 accelerators, tar shards with a manifest, cold", "95% busy", f"{cold:.1%}", cold >= 0.95)
        manifest = _manifest(bench, directory, "resnet-warm", 32)
        with bench.node(ram_limit="4GiB") as node:
            drain(Loader(node.dataset(manifest), _RESNET_BATCH))
            warm = _resnet(node, manifest, 8)
        yield Row("8 accelerators, warm (2.9 GB in RAM)", "95% busy", f"{warm:.1%}", warm >= 0.95)


def _loose(bench, node, steps):
    """Distinct cold files, consumed at 1,000 a second."""
    bench.copies("s3://bench/loose/", bench.images, 4)
    return Loader(node.dataset("s3://bench/loose/", "files"), _LOOSE_BATCH, shuffle=True, steps=steps)


def _after_jump(bench):
    """The seconds from the jump until no ten steps are 90% busy or less, and the worst ten steps."""
    jump = 50

    def slow_down(step):
        if step + 1 == jump:
            bench.store.configure(latency_seconds=0.15)

    with bench.node() as node, _loose(bench, node, 200) as loader:
        spans = _steps(loader, _LOOSE_SECONDS, slow_down)[jump:]
    bench.store.reset()
    seconds = [spans[first : first + 11] for first in range(len(spans) - 10)]
    low = [second[-1][1] - spans[0][0] for second in seconds if _utilisation(second) <= 0.9]
    return max(low, default=0.0), min(map(_utilisation, seconds))


def latency_jump(bench):
    runs = [_after_jump(bench) for _ in range(3)]
    yield Row(
        "loose files at 1,000 a second, latency jumps from 30 to 150 ms; three runs",
        "above 90% again within 5 s",
        "; ".join(f"{f'after {low:.1f} s' if low else 'never below'} (worst {worst:.0%})" for low, worst in runs),
        all(low <= 5 for low, _ in runs),
    )


def stalls(bench):
    with bench.node() as node, _loose(bench, node, 200) as loader:
        bench.store.configure(stall_share=0.01, stall_seconds=2)
        spans = _steps(loader, _LOOSE_SECONDS)
        extra = bench.store.totals()["get"] / (200 * _LOOSE_BATCH) - 1
    bench.store.reset()
    busy = _utilisation(spans)
    yield Row(
        "the same rate, and 1% of GETs stall for 2 s",
        "90% busy, with at most 5% more requests",
        f"{busy:.1%}, with {extra:.1%} more",
        busy >= 0.9 and extra <= 0.05,
    )


_DAEMON = """
import os, sys
from tiercache._daemon.__main__ import main
from tiercache._engine.lookahead import Lookahead

if depth := int(sys.argv[1]):
    Lookahead.within = lambda self, limit_bytes: min(depth, limit_bytes)
if not os.fork():
    main()
"""


def _images_behind(node, fixed_bytes):
    """Start the node's daemon with this look-ahead, where 0 lets it tune itself, and open the images."""
    command = [sys.executable, "-c", _DAEMON, str(fixed_bytes)]
    subprocess.run(command, env=os.environ | node.environment(), capture_output=True, check=True)
    return node.dataset(IMAGES)


def _cold_rate(bench, fixed_bytes):
    with bench.node() as node, Loader(_images_behind(node, fixed_bytes), 64, shuffle=True) as loader:
        started, peak_bytes = time.perf_counter(), 0
        for _ in loader:
            peak_bytes = max(peak_bytes, loader.report()["lookahead_bytes"])
        return len(bench.images) / (time.perf_counter() - started), peak_bytes


def self_tuning(bench):
    depths = (0, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, 512 * MIB)
    runs = [[] for _ in depths]
    for turn in range(len(depths)):  # each starts a round once, since a run leaves the machine's memory changed
        for number in [*range(turn, len(depths)), *range(turn)]:
            runs[number].append(_cold_rate(bench, depths[number]))
    tuned, *fixed = (statistics.median(rate for rate, _ in column) for column in runs)
    peak_bytes, best = max(peak for _, peak in runs[0]), max(fixed)
    yield Row(
        "self-tuning against fixed look-aheads of 4 to 512 MiB, loose files, cold",
        "within 5% of the best, with less memory than the largest",
        f"{tuned / best:.0%} of the best ({depths[1 + fixed.index(best)] // MIB} MiB), with {peak_bytes // MIB} MiB",
        tuned >= 0.95 * best and peak_bytes < depths[-1],
    )


CASES = (resnet, latency_jump, stalls, self_tuning)
