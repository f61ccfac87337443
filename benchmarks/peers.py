"""MDS and LitData shards, warm, against their own libraries' loaders on the same files."""

import json
import os
import shutil
import statistics
import subprocess
from pathlib import Path

from benchmarks.harness import Row, drain, seconds_of
from tiercache_adapters.torch import Loader

_TARGET = "3x its own loader"
_ROUNDS = 5
_HOW = (
    "not run: `python -m venv peers && peers/bin/pip install torch==2.14.1 torchvision==0.29.1 "
    "mosaicml-streaming==0.13.0 litdata==0.2.76 pyarrow`, then set `PEERS_PYTHON=peers/bin/python`"
)


def _peer(bench, *arguments):
    """What the peers' script prints last."""
    with bench.scratch() as home:
        result = subprocess.run(
            [os.environ["PEERS_PYTHON"], "-P", Path(__file__).with_name("peer_loaders.py"), *arguments],
            env=os.environ | {"HOME": str(home), "LITDATA_DISABLE_VERSION_CHECK": "1"},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
    if result.returncode:
        raise RuntimeError(f"the peers' script failed: {result.stderr[-2000:]}")
    return result.stdout.strip().rpartition("\n")[2]


def shards(bench, kind):
    """The folder of these shards, which the peer's own writer fills once."""
    directory, stamp = bench.directory / kind, bench.directory / f".{kind}.complete"
    recipe = f"{len(bench.images)} {bench.image_bytes}"
    if not (stamp.exists() and stamp.read_text() == recipe and (directory / "index.json").exists()):
        shutil.rmtree(directory, ignore_errors=True)
        _peer(bench, "write", kind, directory, bench.jpegs)
        stamp.write_text(recipe)
    return directory


def _against_peer(bench, work, kind, format):
    if not os.environ.get("PEERS_PYTHON"):
        return Row(work, _TARGET, _HOW)
    directory, url = shards(bench, kind), f"s3://bench/{kind}/"
    bench.store.mount(url, directory)
    with bench.node() as node, Loader(node.dataset(url, format), 64, shuffle=True) as loader:

        def timings():
            drain(loader)
            return [seconds_of(lambda: drain(loader)) for _ in range(_ROUNDS)]

        before = timings()
        theirs = json.loads(_peer(bench, "time", kind, directory))
        ours = len(loader.dataset) / statistics.median(before + timings())
    workers, best = max(theirs.items(), key=lambda item: item[1])
    measured = f"{ours / best:.2f}x ({ours:,.0f} a second against {best:,.0f} with {workers} workers)"
    return Row(work, _TARGET, measured, ours >= 3 * best)


def peer_mds(bench):
    yield _against_peer(bench, "MDS shards of JPEG bytes, warm", "mds", "mds")


def peer_litdata_dicts(bench):
    yield _against_peer(bench, "LitData chunks of JPEG bytes in dicts (Arrow rows), warm", "litdata-dicts", "litdata")


def peer_litdata_tuples(bench):
    yield _against_peer(bench, "LitData chunks of JPEG bytes in tuples, warm", "litdata-tuples", "litdata")


CASES = (peer_mds, peer_litdata_dicts, peer_litdata_tuples)
