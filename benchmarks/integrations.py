"""fsspec, WebDataset and Ray Data, warm: against the neutral loader, and against themselves on data in memory."""

import contextlib
import io
import os
from unittest import mock

from benchmarks.harness import IMAGES, SHARDS, Epochs, Row, interleaved_rates
from benchmarks.ray_cluster import ray_cluster
from tiercache_adapters.numpy import Loader

_BATCH = 64
_PARQUET_FILES = 6


def _row(work, data, ours, ceiling, rounds):
    with Loader(data, _BATCH, shuffle=True) as loader:
        rate, neutral, in_memory = interleaved_rates([ours, loader, ceiling], len(data), rounds)
    share = rate / min(neutral, in_memory)
    measured = f"{share:.0%} ({rate:,.0f} a second; the neutral loader {neutral:,.0f}, in memory {in_memory:,.0f})"
    return Row(work, "70% of the lower of the neutral loader and the framework in memory", measured, share >= 0.7)


def fsspec_batches(bench):
    import fsspec

    def batches(fs, root):
        names = [f"{root}{path.relative_to(bench.jpegs)}" for path in bench.images]
        return Epochs(lambda: (fs.cat(names[at : at + _BATCH]) for at in range(0, len(names), _BATCH)))

    memory = fsspec.filesystem("memory")
    memory.pipe({f"/jpegs/{path.relative_to(bench.jpegs)}": path.read_bytes() for path in bench.images})
    with bench.node() as node:
        ours = batches(fsspec.filesystem("tiercache", **node.settings), IMAGES)
        yield _row("fsspec `cat` of 64 JPEGs, warm", node.dataset(IMAGES), ours, batches(memory, "/jpegs/"), 9)
    memory.rm("/jpegs", recursive=True)


def fsspec_under_pandas(bench):
    import fsspec
    import pandas

    def frames(root):
        return Epochs(lambda: (pandas.read_parquet(f"{root}{number}.parquet") for number in range(_PARQUET_FILES)))

    memory, url = fsspec.filesystem("memory"), "s3://bench/frames/"
    with bench.scratch() as folder, bench.node() as node, mock.patch.dict(os.environ, node.environment()):
        for number in range(_PARQUET_FILES):
            frame = pandas.DataFrame({"image": [path.read_bytes() for path in bench.images[number * 250 :][:250]]})
            frame.to_parquet(path := folder / f"{number}.parquet", row_group_size=100)
            memory.pipe(f"/frames/{path.name}", path.read_bytes())
        bench.store.mount(url, folder)
        ours, ceiling = frames(f"tiercache::{url}"), frames("memory://frames/")
        yield _row("fsspec under pandas, JPEGs in Parquet, warm", node.dataset(url), ours, ceiling, 5)
    memory.rm("/frames", recursive=True)


def webdataset_pipeline(bench):
    import webdataset

    from tiercache_adapters.webdataset import WebDataset

    shards = {f"memory:{path.name}": path.read_bytes() for path in bench.shards}
    webdataset.gopen_schemes["memory"] = lambda url, *_: io.BytesIO(shards[url])
    with bench.node() as node:
        ours = WebDataset(SHARDS, shardshuffle=100, cache=node.connect())
        ceiling = webdataset.WebDataset(list(shards), shardshuffle=100)
        yield _row("WebDataset pipeline, JPEG shards, warm", node.dataset(SHARDS), ours, ceiling, 5)
    del webdataset.gopen_schemes["memory"]


def ray_data(bench):
    """The ceiling's blocks lie in Ray's object store, and pass through one stage of tasks, as a read's do."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(bench.node()) for _ in range(2)]
        stack.enter_context(ray_cluster(nodes, store_bytes=2 << 30))
        from tiercache_adapters.ray import read, warm

        def batches(rows):
            return Epochs(lambda: rows.iter_batches(batch_size=_BATCH))

        data = nodes[0].dataset(SHARDS)
        warm(data)
        ceiling = read(data).materialize().map_batches(lambda batch: batch, batch_size=None, batch_format="pyarrow")
        yield _row("Ray Data on two nodes, JPEG shards, warm", data, batches(read(data)), batches(ceiling), 3)


CASES = (fsspec_batches, fsspec_under_pandas, webdataset_pipeline, ray_data)
