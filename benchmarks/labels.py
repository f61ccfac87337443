"""Files that a table describes, and filters."""

import io
import statistics
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import IMAGES, SHARDS, Row, drain, in_processes, interleaved_rates, memory_bytes, seconds_of
from benchmarks.store.invented import key_of
from tiercache_adapters.torch import Loader

_TABLE = "s3://bench/labels.csv"


def labelled_images(bench, cold_rounds=3):
    rows = [f"{path.parent.name}/{path.stem},{int(path.parent.name[-2:])}\n" for path in bench.images]
    bench.store.put(_TABLE, "".join(["id,label\n", *rows]).encode())
    ways = (
        lambda node: node.dataset(_TABLE, files={"image": "jpegs/{id}.jpg"}),
        lambda node: node.dataset(IMAGES, format="imagefolder"),
    )

    def epoch(data):
        with Loader(data, 64, shuffle=True) as loader:
            drain(loader)

    timings = [], []
    for _ in range(cold_rounds):
        for way, seconds in zip(ways, timings, strict=True):
            with bench.node() as node:
                seconds.append(seconds_of(lambda way=way, node=node: epoch(way(node))))
                if way is ways[0]:
                    log = [request for request in bench.store.log() if not request.user_agent.endswith(" hedge")]
    gets = sum(request.operation == "get" and request.url.endswith(".jpg") for request in log)
    heads = sum(request.operation == "head" for request in log)
    ours, theirs = (len(rows) / statistics.median(seconds) for seconds in timings)
    yield Row(
        "6,000 images labelled by a CSV, cold, with opening",
        "90% of `imagefolder`'s rate; one GET each, no HEAD",
        f"{ours / theirs:.0%} ({ours:,.0f} a second against {theirs:,.0f}); {gets:,} GETs, {heads} HEADs",
        ours >= 0.9 * theirs and gets == len(rows) and not heads,
    )
    with bench.node() as node:
        table, folder = (Loader(way(node), 64, shuffle=True) for way in ways)
        with table, folder:
            ours, theirs = interleaved_rates([table, folder], len(rows), 15)
    yield Row(
        "the same, warm",
        "90% of `imagefolder`'s rate",
        f"{ours / theirs:.0%} ({ours:,.0f} a second against {theirs:,.0f})",
        ours >= 0.9 * theirs,
    )


def million_rows(bench, rows=1_000_000):
    bucket = bench.store.invent("million", rows)
    numbers = np.random.default_rng(0).permutation(rows).tolist()
    bench.store.put(_TABLE, "".join(["id,label\n", *(f"{key_of(n)[:-4]},{n % 1000}\n" for n in numbers)]).encode())
    del numbers

    def open_table(node):
        """Return the seconds that opening takes, and the growth of resident memory, mapped files included."""
        before, started = memory_bytes("self", "VmRSS"), time.perf_counter()
        data = node.dataset(_TABLE, files={"image": bucket + "{id}.jpg"})
        seconds = time.perf_counter() - started
        data.column("label")
        data.__getitems__(range(0, rows, 1000))
        return seconds, (memory_bytes("self", "VmRSS") - before) / rows

    with bench.node() as node:
        listing = seconds_of(lambda: node.client().listing(bucket))
    with bench.node() as node:
        (opening, first), (again, other) = (in_processes(lambda *_: open_table(node), 1)[0] for _ in range(2))
    yield Row(
        "opening a CSV of a million rows with its files",
        "within 1.5x the listing's time; under 200 bytes a row in each rank",
        f"{opening / listing:.2f}x ({opening:.1f} s against {listing:.1f}); {first:.0f} bytes a row in the rank that "
        f"indexes, and {other:.0f} in another, which opens in {again:.1f} s",
        opening <= 1.5 * listing and max(first, other) < 200,
    )


def filtered_shards(bench):
    with bench.scratch() as directory:
        with bench.node() as node:
            data = node.dataset(SHARDS)
            data.save(manifest := directory / "shards.tiercache")
            keys, sizes = list(data.keys), data.column("jpg", len) + data.column("cls", len)
        scores = np.random.default_rng(0).random(len(keys))
        pq.write_table(pa.table({"key": keys, "score": scores}), file := io.BytesIO())
        bench.store.put(table := "s3://bench/scores.parquet", file.getvalue())
        with bench.node() as node:
            rows = node.dataset(table)
            kept = node.dataset(manifest).select(rows.column("key")[rows.column("score") > 0.75])
            with Loader(kept, 64, shuffle=True) as loader:
                drain(loader)
            totals = bench.store.totals()
    share = totals["bytes"] / sizes[scores > 0.75].sum()
    yield Row(
        "keeping a quarter of indexed tar shards' samples, by scores in Parquet, cold",
        "at most 1.2x their bytes",
        f"{share:.2f}x, with the scores; {totals['get']:,} GETs for {len(kept):,} samples",
        share <= 1.2,
    )


CASES = (labelled_images, million_rows, filtered_shards)
