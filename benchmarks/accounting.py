"""The ledger against the store's log, and estimates against real runs."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from unittest import mock

from benchmarks import data
from benchmarks.node import Node
from benchmarks.store import Store
from tiercache._cost.rollup import grouped
from tiercache_adapters.torch import Loader

MIB = 1 << 20
EPOCHS = 3
_OBJECT_BYTES = 100_000


@contextlib.contextmanager
def _store(**speed):
    with Store(**speed) as store, mock.patch.dict(os.environ, store.environment()):
        yield store


def _train(node, url, batch_size, epochs, **options):
    with Loader(node.dataset(url, **options), batch_size, shuffle=True) as loader:
        for _ in range(epochs):
            for _ in loader:
                pass


def _settled(store):
    """The log's totals, once requests that were already sent have arrived."""
    totals = None
    while totals != (totals := store.totals()):
        time.sleep(0.1)
    return totals


def ledger_against_log(scratch, scale=1.0):
    """One cold epoch of 6,000 objects from a store that refuses, cuts and stalls. Both sides' counts."""
    scratch = Path(scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / "object").write_bytes(os.urandom(_OBJECT_BYTES))
    with _store(latency_seconds=0.03, bytes_per_second=90e6) as store:
        store.mount_files({f"s3://bench/faulty/{n:07}": scratch / "object" for n in range(int(6000 * scale))})
        shutil.rmtree(scratch / "ledger-node", ignore_errors=True)
        with Node(scratch / "ledger-node", disk_limit=0) as node:
            node.dataset("s3://bench/faulty/", format="files")
            store.configure(error_share=0.03, cut_share=0.03, stall_share=0.01, stall_seconds=5, seed=1)
            _train(node, "s3://bench/faulty/", 64, 1, format="files")
        logged, log = _settled(store), store.log()
    counted = node.stats()["origin"]
    purposes = grouped(node.client().ledger(), lambda day, account: account.purpose)
    retries, hedges = (purposes[name].requests if name in purposes else 0 for name in ("retry", "hedge"))
    return {
        **{f"log_{name}": count for name, count in logged.items()},
        **{f"ledger_{name}": count for name, count in counted.items()},
        "log_503s": sum(request.status == 503 for request in log),
        "log_cuts": sum(0 < request.sent_bytes < request.length for request in log),
        "retry_requests": retries,
        "hedge_requests": hedges,
        "abandoned_bytes_at_most": hedges * _OBJECT_BYTES,
    }


def estimate_against_run(store, node, url, batch_size, **options):
    """What `tiercache estimate` says of a cold node, over what the store then logs."""
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    said = node.json("estimate", url, "--epochs", EPOCHS, "--batch-size", batch_size, *flags)
    store.clear_log()
    _train(node, url, batch_size, EPOCHS, **options)
    node.stop()
    logged = _settled(store)
    requests = logged["get"] + logged["head"] + logged["list"]
    return {
        "requests": requests,
        "bytes": logged["bytes"],
        "requests_ratio": said["requests"] / requests,
        "bytes_ratio": said["bytes"] / logged["bytes"],
    }


def estimate_against_runs(scratch, scale=1.0):
    """Loose files, tar shards and tokens, each with a cache that holds all of it and half.

    The data is `jpegs`, `shards` and `tokens` in `scratch`, and is made if it is not there. A
    quarter of each cache is RAM, up to 1 GiB.
    """
    scratch = Path(scratch)
    images = sorted(data.jpegs(scratch / "jpegs").glob("*/*.jpg"), key=lambda path: path.name)
    shards, tokens = data.shards(scratch / "shards", scratch / "jpegs"), data.tokens(scratch / "tokens")
    shard_count = max(2, round(6e9 * scale / shards[0].stat().st_size))
    cases = {
        "files": ({f"{path.parent.name}/{path.name}": path for path in images[: int(len(images) * scale)]}, 64, {}),
        "tar": ({f"{n:06}.tar": shards[n % len(shards)] for n in range(shard_count)}, 64, {}),
        "tokens": (
            {path.name: path for path in tokens[: max(1, round(len(tokens) * scale))]},
            256,
            {"format": "tokens", "dtype": "uint16", "seq_len": 2048},
        ),
    }
    results = {}
    with _store(latency_seconds=0.03, bytes_per_second=90e6) as store:
        for name, (files, batch_size, options) in cases.items():
            store.mount_files({f"s3://bench/{name}/{key}": path for key, path in files.items()})
            size_bytes = sum(path.stat().st_size for path in files.values())
            for holds, share in (("all", 2.0), ("half", 0.5)):
                ram_bytes = min(1024 * MIB, int(share * size_bytes / 4))
                limits = {"ram_limit": f"{ram_bytes}B", "disk_limit": f"{int(share * size_bytes) - ram_bytes}B"}
                shutil.rmtree(scratch / "estimate-node", ignore_errors=True)
                with Node(scratch / "estimate-node", **limits) as node:
                    found = estimate_against_run(store, node, f"s3://bench/{name}/", batch_size, **options)
                results |= {f"{name}_{holds}_{key}": value for key, value in found.items()}
    shutil.rmtree(scratch / "estimate-node")
    return results
