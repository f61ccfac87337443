"""Cold and warm epochs, and what they fetch."""

import http.client
import statistics
from urllib.parse import urlsplit

from benchmarks import local
from benchmarks.harness import (
    IMAGES,
    MIB,
    SHARDS,
    TOKEN_OPTIONS,
    TOKENS,
    Row,
    drain,
    in_processes,
    interleaved_rates,
    memory_bytes,
    seconds_of,
)
from tiercache import decoders
from tiercache_adapters.torch import Loader


def _epoch(node, url, **options):
    with Loader(node.dataset(url, **options), 64, shuffle=True) as loader:
        drain(loader)


def _one_at_a_time(bench):
    connection = http.client.HTTPConnection(urlsplit(bench.store.endpoint).netloc)

    def get(path):
        connection.request("GET", f"/bench/jpegs/{path.relative_to(bench.jpegs)}")
        assert len(connection.getresponse().read()) == path.stat().st_size

    return 60 / seconds_of(lambda: [get(path) for path in bench.images[:60]])


def cold(bench):
    count, single, rates, logs = len(bench.images), _one_at_a_time(bench), [], []
    for _ in range(3):
        with bench.node() as node:
            rates.append(count / seconds_of(lambda node=node: _epoch(node, IMAGES)))
            logs.append(bench.store.totals())
    rate, gets, heads = statistics.median(rates), max(log["get"] for log in logs), max(log["head"] for log in logs)
    yield Row(
        "loose JPEG bytes, cold, with listing",
        "45x one request at a time; one GET each, no HEAD",
        f"{rate / single:.0f}x ({rate:,.0f} a second against {single:.0f}); {gets:,} GETs, {heads} HEADs",
        rate >= 45 * single and gets == count and not heads,
    )
    with bench.node() as node:
        seconds, log = seconds_of(lambda: _epoch(node, SHARDS)), bench.store.totals()
        requests, share = log["get"] + log["head"] + log["list"], log["bytes"] / bench.shard_bytes
        yield Row(
            "tar shards, cold, with indexing",
            "90% fewer requests than samples; at most 1.1x the bytes",
            f"{1 - requests / count:.1%} fewer ({requests}); {share:.2f}x; {count / seconds:,.0f} samples a second",
            requests <= count / 10 and share <= 1.1,
        )

        def epochs():
            _epoch(node, IMAGES)
            _epoch(node, SHARDS)
            _epoch(node, TOKENS, **TOKEN_OPTIONS)

        epochs()
        second = bench.fetched(epochs)["get"]
        node.stop()
        restarted = bench.fetched(epochs)["get"]
        yield Row(
            "second epoch, and after a daemon restart (loose, tar, tokens)",
            "no GET",
            f"{second} and {restarted} GETs",
            not second and not restarted,
        )


def _against_local(work, target, loader, baselines, rounds):
    with loader:
        ours, *theirs = interleaved_rates([loader, *baselines], len(loader.dataset), rounds)
    best = max(theirs)
    workers = baselines[theirs.index(best)].num_workers
    measured = f"{ours / best:.2f}x ({ours:,.0f} a second against {best:,.0f} with {workers} workers)"
    return Row(work, f"{target}x local", measured, ours >= target * best)


def warm_bytes(bench):
    with bench.node() as node:
        baselines = local.loaders(local.FileBytes(bench.images), 64)
        yield _against_local("JPEG bytes, warm", 1.5, Loader(node.dataset(IMAGES), 64, shuffle=True), baselines, 15)


def warm_tokens(bench):
    with bench.node() as node:
        baselines = local.loaders(local.MappedWindows(bench.tokens, 2048), 256)
        loader = Loader(node.dataset(TOKENS, **TOKEN_OPTIONS), 256, shuffle=True)
        yield _against_local("token windows, warm", 4, loader, baselines, 5)


def warm_crops(bench):
    with bench.node() as node:
        baselines = local.loaders(local.PillowCrops(bench.images), 64, (2, 3))
        crop = decoders.Image(224, crop="random", flip=True)
        loader = Loader(node.dataset(IMAGES), 64, shuffle=True, decode={"image": crop})
        yield _against_local("decoded 224 crops, warm", 2.2, loader, baselines, 3)


def _later_epochs(bench, url, **settings):
    """The store's totals for the worse of epochs 2 and 3, and the daemon's peak memory."""
    with bench.node(**settings) as node, Loader(node.dataset(url), 64, shuffle=True) as loader:
        drain(loader)
        logs = [bench.fetched(lambda: drain(loader)) for _ in range(2)]
        return max(logs, key=lambda log: log["bytes"]), memory_bytes(node.status()["pid"], "VmHWM")


def half_cache(bench):
    half, excess = bench.image_bytes // 2, []
    shares = []
    for ram_bytes, disk_bytes in ((half, 0), (32 * MIB, half)):
        log, peak = _later_epochs(bench, IMAGES, ram_limit=f"{ram_bytes}B", disk_limit=f"{disk_bytes}B")
        shares.append(log["bytes"] / bench.image_bytes)
        excess.append(peak - ram_bytes)
    yield Row(
        "half of the loose files fit: later epochs",
        "fetch at most 55%",
        f"{shares[0]:.1%} with the half in RAM; {shares[1]:.1%} with it on disk, and 32 MiB of RAM",
        max(shares) <= 0.55,
    )
    size = bench.copies("s3://bench/6gb/", bench.shards, 10)
    runs = 10 * sum(path.stat().st_size // MIB for path in bench.shards)
    log, peak = _later_epochs(bench, "s3://bench/6gb/", ram_limit="256MiB", disk_limit=f"{size // 2}B")
    yield Row(
        f"half of {size / 1e9:.1f} GB of shards fits on disk: later epochs",
        "fetch at most 60%, in at most one GET a run",
        f"{log['bytes'] / size:.1%}, in {log['get']:,} GETs for {runs:,} runs",
        log["bytes"] <= 0.6 * size and log["get"] <= runs,
    )
    worst = max(*excess, peak - 256 * MIB)
    yield Row(
        "daemon's peak memory in those three runs", "RAM limit + 200 MB", f"+ {worst / 1e6:.0f} MB", worst <= 200e6
    )


def four_jobs(bench):
    shares = []
    for url, size in ((IMAGES, bench.image_bytes), (SHARDS, bench.shard_bytes)):
        with bench.node() as node:

            def job(number, barrier, node=node, url=url):
                barrier.wait()
                drain(Loader(node.dataset(url), 64, shuffle=True, seed=number, job=f"job{number}"))

            shares.append(bench.fetched(lambda job=job: in_processes(job, 4))["bytes"] / size)
    yield Row(
        "4 jobs with different seeds start together, cold",
        "at most 1.1x the bytes",
        f"{shares[0]:.2f}x for loose files, {shares[1]:.2f}x for shards",
        max(shares) <= 1.1,
    )


CASES = (cold, warm_bytes, warm_tokens, warm_crops, half_cache, four_jobs)
