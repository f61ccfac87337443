"""What a shuffle fetches when the cache is too small for it. These are counts, so other work may run meanwhile."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from benchmarks.harness import MIB, Row, drain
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


CASES = (large_row_groups,)
