"""What a shuffle fetches when the cache is too small for it. These are counts, so other work may run meanwhile."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from benchmarks.harness import MIB, TOKEN_OPTIONS, Row, drain
from tiercache._base.units import format_size, parse_size
from tiercache_adapters.numpy import Loader

_RAM_BYTES = 256 * MIB
_TARGET = "at most 1.5x the bytes, or a refusal that names the room; half the cache, at most 3x the requests"


def large_row_groups(bench, files=100, rows=1024, row_bytes=32 << 10):
    """It starts with 768 MiB, goes on with the room that the refusal names, and halves that until it is refused."""
    prefix, random = "s3://bench/large-row-groups/", np.random.default_rng(0)

    def epoch(cache_bytes):
        """The refusal if there is one, and the store's totals."""
        with bench.node(ram_limit=f"{_RAM_BYTES}B", disk_limit=f"{cache_bytes - _RAM_BYTES}B") as node:
            data = node.dataset(prefix)
            try:
                with Loader(data, 256, shuffle=True, steps=len(data) // 256) as loader:
                    return None, bench.fetched(lambda: drain(loader))
            except tiercache.ConfigError as error:
                return str(error), bench.store.totals()

    with bench.scratch() as folder:
        table = pa.table({"data": [random.bytes(row_bytes) for _ in range(rows)]})
        pq.write_table(table, path := folder / "part.parquet", use_dictionary=False, write_statistics=False)
        stored_bytes = bench.copies(prefix, [path], files)
        refusal, totals = epoch(768 * MIB)
        room = re.search(r"TIERCACHE_DISK_LIMIT=(\S+)", refusal)[1]
        results, met = [f"768 MiB: refused after {totals['get']} GETs, naming {room}"], not totals["get"]
        cache_bytes, most_gets = parse_size(room) + _RAM_BYTES, np.inf
        while (outcome := epoch(cache_bytes))[0] is None:
            ratio, gets = outcome[1]["bytes"] / stored_bytes, outcome[1]["get"]
            results.append(f"{format_size(cache_bytes)}: {ratio:.2f}x in {gets} GETs")
            met &= ratio <= 1.5 and gets <= most_gets
            cache_bytes, most_gets = cache_bytes // 2, 3 * gets
        results.append(f"{format_size(cache_bytes)}: refused")
    yield Row("100 Parquet files of one 32 MiB row group, shuffled batches of 256", _TARGET, "; ".join(results), met)


def _token_sets(bench, folder, names, files):
    """Serve datasets of so many 256 MiB files of zeros, and return their prefixes."""
    with open(folder / "zeros.bin", "wb") as file:
        file.truncate(256 * MIB)
    prefixes = [f"s3://bench/zeros-{files}-{name}/" for name in names]
    for prefix in prefixes:
        bench.copies(prefix, [folder / "zeros.bin"], files)
    return prefixes


def _token_run(bench, prefixes, disk_bytes, **options):
    """The GETs of a run with 64 MiB of RAM, and the bytes fetched for each byte that it used."""
    with bench.node(ram_limit="64MiB", disk_limit=f"{disk_bytes}B") as node:
        parts = [node.dataset(prefix, **TOKEN_OPTIONS) for prefix in prefixes]
        bench.store.clear_log()
        with Loader(tiercache.mix([(part, 1) for part in parts]) if parts[1:] else parts[0], 256, **options) as loader:
            used_bytes = sum(batch["tokens"].nbytes for batch in loader)
        totals = bench.store.totals()
    return totals["get"], totals["bytes"] / used_bytes


def token_windows(bench):
    with bench.scratch() as folder:
        sizes, large = (1024, 640, 512, 320, 256), _token_sets(bench, folder, "a", 256)
        gets = {size: _token_run(bench, large, size * MIB, shuffle=True, steps=30)[0] for size in sizes}
        met = all(gets[size // 2] <= 3 * gets[size] for size in sizes if size // 2 in gets)
        measured = "; ".join(f"{size} MiB of disk: {count:,} GETs" for size, count in gets.items())
        yield Row(
            "the first 7,680 shuffled token windows of 64 GiB", "half the cache, at most 3x the GETs", measured, met
        )

        small = _token_sets(bench, folder, "a", 9)
        runs = {size: _token_run(bench, small, size * MIB, shuffle=True, steps=2304) for size in (1280, 640, 320)}
        met = all(runs[size // 2][0] <= 3 * runs[size][0] for size in (1280, 640))
        measured = "; ".join(f"{size} MiB: {ratio:.2f}x in {count:,} GETs" for size, (count, ratio) in runs.items())
        yield Row(
            "a whole epoch of 2.25 GiB of them", _TARGET, measured, met and max(r for _, r in runs.values()) <= 1.5
        )


def fully_shuffled_mix(bench):
    with bench.scratch() as folder:
        prefixes = _token_sets(bench, folder, range(16), 1)
        runs = {size: _token_run(bench, prefixes, size * MIB, shuffle="full", steps=4) for size in (1024, 512)}
    measured = "; ".join(f"{size} MiB: {ratio:.2f}x in {count:,} GETs" for size, (count, ratio) in runs.items())
    met = all(ratio <= 1.5 for _, ratio in runs.values()) and runs[512][0] <= 3 * runs[1024][0]
    yield Row('the first 4 MiB of a mix of 16 token sets of 256 MiB, with shuffle="full"', _TARGET, measured, met)


CASES = (large_row_groups, token_windows, fully_shuffled_mix)
