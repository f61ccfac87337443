"""What reading a few columns of a table fetches."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, drain, seconds_of
from tiercache_adapters.torch import Loader

_PREFIX = "s3://bench/table/"


def _file(seed, rows, group_rows):
    """One int32 column amid 19 of float64."""
    random = np.random.default_rng(seed)
    columns = [(f"feature{number}", random.random(rows)) for number in range(19)]
    columns.insert(10, ("label", random.integers(0, 1000, rows, np.int32)))
    pq.write_table(pa.table(dict(columns)), file := io.BytesIO(), row_group_size=group_rows)
    return file.getvalue()


def _label_and_footer_bytes(file):
    metadata = pq.read_metadata(io.BytesIO(file))
    groups, column = map(metadata.row_group, range(metadata.num_row_groups)), metadata.schema.names.index("label")
    return sum(group.column(column).total_compressed_size for group in groups), metadata.serialized_size + 8


def narrow_column(bench, files=8, rows=100_000, group_rows=10_000):
    objects = {f"{_PREFIX}{number}.parquet": _file(number, rows, group_rows) for number in range(files)}
    bench.store.put_many(objects)
    column_bytes, footer_bytes = map(sum, zip(*map(_label_and_footer_bytes, objects.values()), strict=True))
    with bench.node() as node:

        def epoch():
            with Loader(node.dataset(_PREFIX, format="parquet", columns=["label"]), 1024, shuffle=True) as loader:
                drain(loader)

        fetched = bench.fetched(epoch)["bytes"]
        rate = files * rows / seconds_of(epoch)
    share, table_bytes = (fetched - footer_bytes) / column_bytes, sum(map(len, objects.values()))
    for url in objects:
        bench.store.delete(url)
    yield Row(
        "one narrow column of 20 in Parquet, shuffled, cold",
        "at most 1.5x that column's bytes, plus footers",
        f"{share:.2f}x; with footers, {fetched / table_bytes:.1%} of the files; warm, {rate:,.0f} rows a second",
        share <= 1.5,
    )


CASES = (narrow_column,)
