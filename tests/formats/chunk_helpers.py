"""The libraries' small datasets in the store, and larger ones in their layouts."""

import json
import struct

import numpy as np
import zstandard

from tests.formats.chunk_samples import FIXTURES
from tests.samples import payload
from tiercache_adapters.torch import Loader


def files_of(name):
    return {path.name: path.read_bytes() for path in sorted((FIXTURES / name).iterdir())}


def edited(files, change):
    """The files, with `change` made to their parsed index."""
    index = json.loads(files["index.json"])
    change(index)
    return files | {"index.json": json.dumps(index).encode()}


def _shard(items, description=b""):
    offsets = np.cumsum([8 + 4 * len(items) + len(description), *map(len, items)])
    return np.array([len(items), *offsets], "<u4").tobytes() + description + b"".join(items)


def blob(n):
    return payload(n, 2000 + n % 7 * 500)


def large_mds(shards, each, compressed=False):
    """Sample `n` has `blob(n)` as its `blob`, and `n` as its `id`."""
    columns = {"column_names": ["blob", "id"], "column_encodings": ["bytes", "int"], "column_sizes": [None, 8]}
    files, entries = {}, []
    for number in range(shards):
        ids, name = range(number * each, (number + 1) * each), f"shard.{number:05}.mds"
        items = [struct.pack("<I", len(blob(n))) + blob(n) + struct.pack("<q", n) for n in ids]
        data = _shard(items, json.dumps(columns).encode())
        entries.append(columns | {"format": "mds", "samples": each, "raw_data": {"basename": name, "bytes": len(data)}})
        if compressed:
            name, data = name + ".zstd", zstandard.compress(data)
            entries[-1] |= {"compression": "zstd", "zip_data": {"basename": name, "bytes": len(data)}}
        files[name] = data
    return files | {"index.json": json.dumps({"version": 2, "shards": entries}).encode()}


def large_litdata(shards, each, compressed=False):
    """The samples of `large_mds`. Beyond ten, the chunks' names do not sort in their order."""
    files, chunks, leaf = {}, [], {"type": None, "context": None, "children_spec": []}
    for number in range(shards):
        ids, name = range(number * each, (number + 1) * each), f"chunk-0-{number}{'.zstd' * compressed}.bin"
        data = _shard([struct.pack("<II", len(blob(n)), 8) + blob(n) + struct.pack("<q", n) for n in ids])
        chunks.append({"filename": name, "chunk_size": each, "chunk_bytes": len(data), "dim": None})
        files[name] = zstandard.compress(data) if compressed else data
    spec = [1, {"type": "builtins.dict", "context": '["blob", "id"]', "children_spec": [leaf, leaf]}]
    config = {
        "data_format": ["bytes", "int"],
        "data_spec": json.dumps(spec),
        "compression": "zstd" * compressed or None,
    }
    return files | {"index.json": json.dumps({"chunks": chunks, "config": config}).encode()}


def checked_ids(batches):
    ids = []
    for batch in batches:
        ids += batch["id"].tolist()
        assert batch["blob"] == list(map(blob, batch["id"].tolist()))
    return ids


def shuffled_epoch(data):
    with Loader(data, 32, shuffle=True) as loader:
        return checked_ids(loader)
