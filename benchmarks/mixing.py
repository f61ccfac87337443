"""Mixes of many sources, runs that change midway, and buckets. Only `warm_mix` is timed."""

import itertools
import json
import time
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from benchmarks.harness import TOKEN_OPTIONS, Row, drain, interleaved_rates
from tiercache_adapters.numpy import Loader

_STEPS, _BATCH = 200, 256
_NAMES = [f"s{number:02d}" for number in range(40)]
# One source has 30%, and the others fall in equal ratios to 0.4%.
_WEIGHTS = np.append(0.3, np.geomspace(0.0482, 0.004, 39))
_WEIGHTS /= _WEIGHTS.sum()


def _serve(bench, folder, kind, name, files, samples):
    """Serve so many files of so many samples each, and return their prefix and size."""
    if not (path := folder / f"{samples}.{kind}").exists():
        random = np.random.default_rng(0)
        if kind == "bin":
            random.integers(0, 50_000, samples * TOKEN_OPTIONS["seq_len"], np.uint16).tofile(path)
        else:
            table = pa.table({"text": [random.bytes(500).hex() for _ in range(samples)]})
            pq.write_table(table, path, row_group_size=500)
    prefix = f"s3://bench/mix-{kind}-{samples}/{name}/"
    return prefix, bench.copies(prefix, [path], files)


def _opened(node, kind, prefix):
    return node.dataset(prefix, **TOKEN_OPTIONS if kind == "bin" else {})


def _mix(node, kind, prefixes):
    parts = (_opened(node, kind, prefix) for prefix in prefixes)
    return tiercache.mix(dict(zip(_NAMES, zip(parts, _WEIGHTS, strict=True), strict=True)))


def _in_passes(keys, size):
    return all(len(set(part := keys[first : first + size])) == len(part) for first in range(0, len(keys), size))


def _keys(data, batches):
    """Return the keys of each source's valid samples."""
    found = defaultdict(list)
    for batch in batches:
        keys = data.keys_at(batch["__index__"])
        for name, key in itertools.compress(zip(batch["__source__"], keys, strict=True), batch["__valid__"]):
            found[name].append(key)
    return found


def _small(batch):
    return {name: batch[name] for name in ("__index__", "__source__", "__valid__")}


def forty_sources(bench, steps=600):
    """Sources of 2,000 to 40,000 samples, through a cache that holds them."""
    for kind, title in (("bin", "tokens"), ("parquet", "Parquet")):
        with bench.scratch() as folder, bench.node(ram_limit="256MiB") as node:
            files = zip(_NAMES, [20, *(1 + number % 4 for number in range(39))], strict=True)
            prefixes, sizes = zip(*(_serve(bench, folder, kind, *source, 2000) for source in files), strict=True)
            data = _mix(node, kind, prefixes)
            bench.store.clear_log()
            with Loader(data, _BATCH, shuffle=True, steps=steps) as loader:
                batches = list(map(_small, loader))
            log = bench.store.log()
        counts = np.cumsum([[0] * 40, *([batch["__source__"].count(name) for name in _NAMES] for batch in batches)], 0)
        error = np.abs((counts[_STEPS:] - counts[:-_STEPS]) / (_STEPS * _BATCH * _WEIGHTS) - 1).max()
        keys, lengths = _keys(data, batches), [len(data.sources[name]) for name in _NAMES]
        repeats = sum(not _in_passes(keys[name], length) for name, length in zip(_NAMES, lengths, strict=True))
        ratios = [
            sum(request.sent_bytes for request in log if request.url.startswith(prefix)) / size
            for name, prefix, size, length in zip(_NAMES, prefixes, sizes, lengths, strict=True)
            if len(keys[name]) >= length
        ]
        yield Row(
            f"40 sources with weights from 30% to 0.4%, any 200 steps of 256, {title}",
            "every share within 5%; no repeat within a pass; a pass fetches at most 1.15x its bytes",
            f"within {error:.1%}; {repeats} sources with repeats; at most {max(ratios):.2f}x, of {len(ratios)} sources",
            error <= 0.05 and not repeats and max(ratios) <= 1.15,
        )


def mix_on_two_nodes(bench):
    """Each node has a cache of its own, which holds a third of the sources. Each source makes one pass."""
    with bench.scratch() as folder:
        files = {"web": 60, "code": 25, "books": 10, "wiki": 5}
        served = {name: _serve(bench, folder, "bin", name, count, 4000) for name, count in files.items()}
        fetched = Counter()
        for rank in (0, 1):
            with bench.node(ram_limit="128MiB", disk_limit="400MiB") as node:
                data = tiercache.mix({name: (_opened(node, "bin", served[name][0]), files[name]) for name in files})
                with Loader(data, 128, shuffle=True, steps=len(data) // 256, rank=rank, world_size=2) as loader:
                    drain(loader)
                for request in bench.store.log():
                    fetched[request.url.split("/")[4]] += request.sent_bytes
    ratio = max(fetched[name] / size for name, (_, size) in served.items())
    work = "a pass of 4 token sources (1.6 GB) on 2 nodes that each hold a third"
    yield Row(work, "at most 1.15x each source's bytes", f"at most {ratio:.2f}x", ratio <= 1.15)


def warm_mix(bench, steps=6000):
    with bench.scratch() as folder, bench.node() as node:
        prefixes = [_serve(bench, folder, "bin", name, 1, 8192)[0] for name in _NAMES]
        whole = _opened(node, "bin", prefixes[0].removesuffix("s00/"))
        data, cpu_seconds = _mix(node, "bin", prefixes), []
        for part in data.sources.values():
            with Loader(part, 1024) as loader:
                drain(loader)
        with Loader(data, _BATCH, shuffle=True, steps=steps) as mixed:
            for loader in (mixed, Loader(whole, _BATCH, shuffle=True, steps=steps)):
                with loader:
                    (rate,) = interleaved_rates([loader], steps * _BATCH, 3)
                    started = time.process_time()
                    drain(loader)
                    cpu_seconds.append((rate, (time.process_time() - started) / (steps * _BATCH)))
    (ours, our_cpu), (one, one_cpu) = cpu_seconds
    yield Row(
        "that mix of token files (1.3 GB), warm, against the same files as one source",
        "70% of its rate",
        f"{ours / one:.0%}: {ours:,.0f} a second; {our_cpu * 1e6:.1f} µs of CPU each, against {one_cpu * 1e6:.1f}",
        ours >= 0.7 * one,
    )


def changed_run(bench):
    """Two ranks of 48 become five of 32. A source goes, one comes, one gains shards, and the weights change."""
    with bench.scratch() as folder, bench.node(metadata_ttl=0) as node:

        def source(name, files):
            return _opened(node, "bin", _serve(bench, folder, "bin", name, files, 500)[0])

        def run(data, size, world_size, steps, state=None):
            batches = []
            for rank in range(world_size):
                with Loader(
                    data, size // world_size, shuffle=True, steps=steps, rank=rank, world_size=world_size
                ) as one:
                    if state:
                        one.load_state_dict(state, strict=False)
                    batches += map(_small, one)
            return _keys(data, batches), json.loads(json.dumps(one.state_dict()))

        web, code = source("web", 12), source("code", 6)
        before, state = run(
            tiercache.mix({"web": (web, 6), "code": (code, 3), "old": (source("old", 2), 1)}), 96, 2, 50
        )
        data = tiercache.mix({"new": (source("new", 4), 2), "code": (code, 1), "web": (source("web", 16), 2)})
        after, _ = run(data, 160, 5, 50 + 80, state)
    # Both sources have just finished their passes: 2,880 and 5,120 of 8,000, and 1,440 and 2,560 of 3,000.
    counts = [Counter(before[name] + after[name]) for name in ("web", "code")]
    lost = sum(len(data.sources[name]) - len(seen) for name, seen in zip(("web", "code"), counts, strict=True))
    repeated = sum(count > 1 for count in counts[0].values())
    work = "weights, sources, shards, global batch (96 to 160) and world size changed together"
    yield Row(work, "no sample repeated or lost", f"{repeated} repeated; {lost} lost", not (repeated or lost))


def speech_buckets(bench, samples=20_000):
    """Durations are log-normal, from 0.5 to 30 s. There are 30 buckets of equal ratio, with 400 s in a batch."""
    seconds = np.random.default_rng(0).lognormal(1.8, 0.7, samples).clip(0.5, 30)
    edges = np.geomspace(0.5, 30, 31)[1:]
    buckets, runs = edges[:-1].searchsorted(seconds), []
    with bench.scratch() as folder, bench.node() as node:
        data = _opened(node, "parquet", _serve(bench, folder, "parquet", "speech", samples // 2000, 2000)[0])
        for world_size in (1, 2, 4):
            sizes = {bucket: int(100 / longest) * 4 // world_size for bucket, longest in enumerate(edges)}
            ranks = []
            for rank in range(world_size):
                with Loader(data, sizes, buckets=buckets, shuffle=True, rank=rank, world_size=world_size) as loader:
                    ranks.append([batch["__index__"][batch["__valid__"]] for batch in loader])
            runs.append([np.sort(np.concatenate(step)).tolist() for step in zip(*ranks, strict=True)])
    padding = 1 - seconds.sum() / sum(len(batch) * seconds[batch].max() for batch in runs[0])
    is_same = runs[0] == runs[1] == runs[2] and sorted(itertools.chain(*runs[0])) == list(range(samples))
    yield Row(
        "buckets by length on speech-like durations",
        "under 10% padding; the same batches on 1, 2 and 4 ranks",
        f"{padding:.1%}; {'the same' if is_same else 'different'}",
        padding < 0.1 and is_same,
    )


CASES = (forty_sources, mix_on_two_nodes, warm_mix, changed_run, speech_buckets)
