"""What a cold, shuffled epoch of each format fetches, indexing included, and what the next one does."""

import os
import shutil
import subprocess

from benchmarks import format_writers
from benchmarks.harness import Row
from tiercache_adapters.torch import Loader

ROWS = 5000
_TARGET = "at most 1.1x the bytes; then no GET"
_OPTIONS = {"tokens": {"seq_len": format_writers.ROW_BYTES // 2}}
_PEERS = ("mds", "litdata")


def _written(bench, format, compression):
    """The folder of these files, which are made once."""
    directory = bench.directory / "formats" / f"{format}-{compression}-{ROWS}"
    stamp = directory.with_name(f".{directory.name}.complete")
    if stamp.exists() and directory.exists():
        return directory
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    arguments = format, compression, directory, str(ROWS)
    if format in _PEERS:
        with bench.scratch() as home:
            environment = os.environ | {"HOME": str(home), "LITDATA_DISABLE_VERSION_CHECK": "1"}
            command = [os.environ["PEERS_PYTHON"], "-P", format_writers.__file__, *arguments]
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, timeout=600, check=True)
    else:
        format_writers.write(*arguments)
    stamp.touch()
    return directory


def _measured(bench, node, format, compression):
    """The first epoch's bytes over the files' size, and each epoch's GETs. Each epoch opens the data anew."""
    directory, url = _written(bench, format, compression), f"s3://bench/formats/{format}/{compression}/"
    bench.store.mount(url, directory)

    def epoch(number):
        with Loader(node.dataset(url, format, **_OPTIONS.get(format, {})), 64, shuffle=True) as loader:
            loader.set_epoch(number)
            if sorted(index for batch in loader for index in batch["__index__"].tolist()) != list(range(ROWS)):
                raise RuntimeError(f"an epoch of {url} did not give each of its {ROWS} rows once")

    first, second = bench.fetched(lambda: epoch(0)), bench.fetched(lambda: epoch(1))
    size = sum(path.stat().st_size for path in directory.iterdir())
    return first["bytes"] / size, first["get"], second["get"]


def _row(bench, format, *compressions):
    work = f"`{format}`, shuffled, cold, with indexing"
    if format in _PEERS and not os.environ.get("PEERS_PYTHON"):
        return Row(work, _TARGET, "not run: set `PEERS_PYTHON`, as for the peers' benchmarks")
    with bench.node() as node:
        results = {name: _measured(bench, node, format, name) for name in ("plain", *compressions)}
    measured = (
        f"{name}: {share:.2f}x in {gets:,} GETs, then {later}" for name, (share, gets, later) in results.items()
    )
    met = all(share <= 1.1 and not later for share, _, later in results.values())
    return Row(work, _TARGET, "; ".join(measured), met)


def record_formats(bench):
    yield _row(bench, "files")
    yield _row(bench, "tokens")
    yield _row(bench, "webdataset", "gz")
    yield _row(bench, "tfrecord", "gz")
    yield _row(bench, "jsonl", "zst")
    yield _row(bench, "text", "zst")
    yield _row(bench, "zip", "deflate")


def table_formats(bench):
    yield _row(bench, "parquet", "zstd")
    yield _row(bench, "arrow", "zstd")
    yield _row(bench, "hdf5", "gzip")
    yield _row(bench, "lmdb")


def chunk_formats(bench):
    yield _row(bench, "mds", "zstd")
    yield _row(bench, "litdata", "zstd")


CASES = (record_formats, table_formats, chunk_formats)
