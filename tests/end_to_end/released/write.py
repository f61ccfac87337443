"""Wrote the folder `0.1.0`, with that release on the import path. Never write the folder again."""

import gzip
import io
import json
import os
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from benchmarks.node import Node
from benchmarks.store import Store
from tests.datasets.helpers import npy_of
from tests.end_to_end.released import cases
from tests.formats.chunk_helpers import files_of
from tests.formats.records import jsonl_of, tfrecord_of, zip_of
from tests.samples import image_of, payload, tar_of
from tiercache import decoders
from tiercache_adapters.numpy import Loader


def _written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def _part(part):
    numbers = range(9 * part, 9 * part + 9)
    tar = tar_of(pair for n in numbers for pair in ((f"{n}.bin", payload(n, 20)), (f"{n}.cls", b"%d" % n)))
    rows = [{"id": n, "text": f"row {n}", "score": n / 2 + 0.25} for n in numbers]
    table = pa.Table.from_pylist(rows)

    def arrow(file):
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table, 4)

    def hdf5(file):
        with h5py.File(file, "w") as arrays:
            arrays["id"] = np.array(numbers)
            arrays.create_dataset("x", data=np.outer(numbers, [1.0, 2.0]), chunks=(4, 2), compression="gzip")

    yield from ((f"files/{n}.dat", payload(n, 30)) for n in numbers)
    yield from ((f"images/{('cat', 'cat-2', 'dog')[part]}/{n}.png", image_of(n, (6, 5), "PNG")) for n in numbers)
    yield f"tars/{part}.tar", tar
    yield f"tgz/{part}.tar.gz", gzip.compress(tar)
    yield f"tokens/{part}.bin", (np.arange(2200, dtype="u2") + 3000 * part).tobytes()
    yield f"npy/{part}.npy", npy_of(np.arange(700, dtype="u2") + 1000 * part)
    yield f"megatron/{part}.bin", (np.arange(400, dtype="u2") + 500 * part).tobytes()
    yield f"megatron/{part}.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 400, 0, 0, 1)
    yield f"tfrecord/{part}.tfrecord", tfrecord_of([payload(n, 20) for n in numbers])
    yield f"jsonl/{part}.jsonl", jsonl_of(rows)
    yield f"jsonl-gz/{part}.jsonl.gz", gzip.compress(jsonl_of(rows))
    yield f"text/{part}.txt", "".join(f"line {n}\n" for n in numbers).encode()
    yield f"zip/{part}.zip", zip_of([(f"{n}.dat", payload(n, 9) * 9) for n in numbers], zipfile.ZIP_DEFLATED)
    yield f"parquet/{part}.parquet", _written(lambda file: pq.write_table(table, file, row_group_size=4))
    yield f"arrow/{part}.arrow", _written(arrow)
    yield f"hdf5/{part}.h5", _written(hdf5)


def _objects(scratch):
    for part in range(3):
        yield from _part(part)
    with lmdb.open(str(scratch / "lmdb")) as database, database.begin(write=True) as transaction:
        for number in range(20):
            transaction.put(b"%02d" % number, payload(number, 40))
    yield "lmdb/data.mdb", (scratch / "lmdb/data.mdb").read_bytes()
    for kind, name in (("mds", "mds-zstd"), ("litdata", "litdata-plain")):
        yield from ((f"{kind}/{key}", data) for key, data in files_of(name).items())


def _facts(data):
    resumes = []
    for shuffle in cases.SHUFFLES:
        with cases.loader(data, shuffle) as loader:
            next(iter(loader))
            state = loader.state_dict()
        (alone := cases.loader(data, shuffle)).load_state_dict(state)
        (second := cases.loader(data, shuffle, 1, 2)).load_state_dict(state)
        resumes.append({"state": state, "alone": cases.two_passes(alone), "second_rank": cases.two_passes(second)})
    return {"contents": cases.contents(data), "resumes": resumes}


def main(scratch):
    assert tiercache.__version__ == "0.1.0"
    cases.FOLDER.mkdir()
    with zipfile.ZipFile(cases.FOLDER / "objects.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in _objects(scratch):
            archive.writestr(name, data)
    facts = {}
    with Store() as store, cases.at_fixed_endpoint(store) as endpoint, Node(scratch / "node", job="released") as node:
        os.environ.update(store.environment() | node.environment() | {"AWS_ENDPOINT_URL": endpoint})
        cases.put_objects(store)
        for name in cases.NAMES:
            (data := cases.opened(name)).save(cases.FOLDER / f"{name}.tiercache")
            facts[name] = _facts(data)
        with Loader(cases.opened("imagefolder"), 9, decode={"image": decoders.Image(4, cache=True)}) as loader:
            list(loader)
        node.stop()
        facts["ledger"] = node.json("stats")
    (cases.FOLDER / "facts.json").write_text(json.dumps(facts) + "\n")
    with tarfile.open(cases.FOLDER / "cache.tar.xz", "w:xz") as archive:
        for name in ("cache-v1", "ledger.sqlite"):
            archive.add(scratch / "node" / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
