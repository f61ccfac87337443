"""What the order gives: data that stays on its node, mixed batches, and quick starts at any size."""

import contextlib
import itertools
import json
import os
import time
import tracemalloc
from collections import defaultdict

import numpy as np

from benchmarks import data
from benchmarks.harness import IMAGES, SHARDS, TOKEN_OPTIONS, Row, drain, seconds_of
from tiercache._order.layout import Layout
from tiercache._order.order import Order
from tiercache._order.ranks import Ranks
from tiercache_adapters.torch import Loader

_IMAGENET_SAMPLES, _IMAGENET_SAMPLE_BYTES, _IMAGENET_SHARDS = 1_281_167, 110_000, 1024


def _node_shares(bench, url, size):
    with contextlib.ExitStack() as stack:
        loaders = []
        for rank in range(4):
            node = stack.enter_context(bench.node(ram_limit="64MiB", disk_limit=f"{size // 3}B"))
            loaders.append(stack.enter_context(Loader(node.dataset(url), 64, shuffle=True, rank=rank, world_size=4)))
        first, second = ([bench.fetched(lambda one=one: drain(one))["bytes"] for one in loaders] for _ in range(2))
    return max(first) / (size / 4), max(late / early for early, late in zip(first, second, strict=True))


def four_nodes(bench):
    with bench.scratch() as directory:
        with bench.node() as node:
            node.dataset(SHARDS).save(directory / "shards")
        for name, url, size in (
            ("loose files", IMAGES, bench.image_bytes),
            ("shards with a manifest", directory / "shards", bench.shard_bytes),
        ):
            first, second = _node_shares(bench, url, size)
            yield Row(
                f"4 nodes that each hold a third, global batch 256, {name}",
                "at most 1.15x a quarter, then under 2% of that",
                f"{first:.2f}x, then {second:.1%}",
                first <= 1.15 and second < 0.02,
            )


def _distinct_labels(layout, shuffle, nodes, ranks_a_node=8):
    """The mean over batches from the start and the middle of an epoch, for a few ranks."""
    world, counts = nodes * ranks_a_node, []
    for rank in sorted({0, world // 2, world - 1}):
        node = range(rank - rank % ranks_a_node, rank - rank % ranks_a_node + ranks_a_node)
        order = Order(layout, 256, shuffle, 0, True, Ranks(rank, world, node))
        for step in (0, order.steps // 2):
            batches = itertools.chain.from_iterable(block.indices for block in order.blocks(0, step))
            counts += [len(np.unique(batch * 1000 // layout.samples)) for batch in itertools.islice(batches, 100)]
    return np.mean(counts)


def labels(bench):
    counts = np.diff(np.arange(_IMAGENET_SHARDS + 1) * _IMAGENET_SAMPLES // _IMAGENET_SHARDS)
    shards = Layout.of_objects(counts, counts * _IMAGENET_SAMPLE_BYTES, whole=False)
    loose = Layout.of_singles(_IMAGENET_SAMPLES, shards.size_bytes)
    full = _distinct_labels(loose, "full", 1)
    work = "distinct labels in a rank's 256, class-sorted ImageNet,"
    share = min(_distinct_labels(loose, True, *shape) for shape in ((1, 1), (1, 8), (8, 8), (64, 8))) / full
    yield Row(f"{work} loose, 1 to 512 ranks", "98% of a full shuffle's", f"{share:.1%}", share >= 0.98)
    share = min(_distinct_labels(shards, True, 1, ranks) for ranks in (1, 8)) / full
    yield Row(f"{work} shards, one node of 1 or 8 ranks", "90%", f"{share:.1%}", share >= 0.9)
    eight, many = (_distinct_labels(shards, True, nodes) / full for nodes in (8, 64))
    yield Row(f"{work} shards, 8 and 64 nodes", "", f"{eight:.0%} and {many:.0%}")


def _lazy_epoch(bench, prefix, shard, disk_limit):
    """The seconds to the first batch, and the bytes that one epoch fetched twice."""
    with bench.node(ram_limit="1GiB", disk_limit=disk_limit) as node:
        started = time.perf_counter()
        with Loader(node.dataset(prefix), 256, shuffle=True, steps=-(-500_000 // 256)) as loader:
            batches = iter(loader)
            next(batches)
            first_seconds = time.perf_counter() - started
            drain(batches)
    fetched = defaultdict(int)
    for request in bench.store.log():
        fetched[request.url] += request.sent_bytes * request.url.endswith(".tar")
    return first_seconds, sum(max(0, sent - shard.stat().st_size) for sent in fetched.values())


def lazy_shards(bench):
    shard, prefix = data.blob_shard(bench.directory / "small.tar", 50, 10_000), "s3://bench/many/"
    size = bench.copies(prefix, [shard], 10_000)
    bench.store.put(f"{prefix}sizes.json", json.dumps({f"{n:05d}-00000.tar": 50 for n in range(10_000)}).encode())
    (seconds, twice), (_, twice_when_small) = (_lazy_epoch(bench, prefix, shard, limit) for limit in ("8GiB", "1GiB"))
    yield Row(
        f"10,000 shards ({size / 1e9:.1f} GB) with counts and no manifest",
        "first batch within 10 s; no byte fetched twice",
        f"{seconds:.1f} s; {twice:,} bytes twice",
        seconds <= 10 and not twice,
    )
    yield Row("the same through a 2 GiB cache", "", f"{twice_when_small / size:.2%} of the bytes twice")


def billion_windows(bench):
    prefix = "s3://bench/billion/"
    with bench.scratch() as directory, bench.node() as node:
        (directory / "zeros.bin").touch()
        os.truncate(directory / "zeros.bin", 1_000_000 * 4096)
        bench.copies(prefix, [directory / "zeros.bin"], 1000)

        def first_batch(position):
            with Loader(node.dataset(prefix, **TOKEN_OPTIONS), 256, shuffle=True) as loader:
                loader.load_state_dict(loader.state_dict() | {"position": position})
                next(iter(loader))

        late = 990_000_000 // 256 * 256
        seconds = [seconds_of(lambda position=position: first_batch(position)) for position in (0, late)]
        tracemalloc.start()
        first_batch(late)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    yield Row(
        "a billion token windows (4.1 TB), cold",
        "first batch within 5 s, also 99% into the epoch; under 100 MB",
        f"{seconds[0]:.1f} s and {seconds[1]:.1f} s; {peak / 1e6:.0f} MB",
        max(seconds) <= 5 and peak < 100e6,
    )


CASES = (four_nodes, labels, lazy_shards, billion_windows)
