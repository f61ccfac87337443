"""`estimate`, `warm` and `index` for the formats that carry an index, held to the store's log."""

import io
import json

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from tests.datasets.helpers import fetched_bytes, gets, put
from tests.formats.chunk_helpers import large_litdata, large_mds
from tests.formats.shards import put_compressed
from tests.formats.test_tar_idx import idx_of, members_of
from tests.samples import payload, tar_of
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")

VALUES = [payload(number, 8000) for number in range(400)]
TABLE = pa.table({"wide": VALUES, "narrow": [value[:2000] for value in VALUES]})


def _parquet(_):
    pq.write_table(TABLE, file := io.BytesIO(), row_group_size=50, write_statistics=False)
    return {"a.parquet": file.getvalue()}


def _arrow(_):
    with pa.ipc.new_file(file := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 50)
    return {"a.arrow": file.getvalue()}


def _hdf5(_):
    with h5py.File(file := io.BytesIO(), "w") as tables:
        tables["wide"] = np.frombuffer(b"".join(VALUES), np.uint8).reshape(len(VALUES), -1)
    return {"a.h5": file.getvalue()}


def _lmdb(folder):
    with lmdb.open(str(folder / "db"), map_size=1 << 26) as database, database.begin(write=True) as transaction:
        for number, value in enumerate(VALUES):
            transaction.put(b"%04d" % number, value)
    return {"data.mdb": (folder / "db" / "data.mdb").read_bytes()}


def _tar_with_idx(_):
    tar = tar_of(members_of(0, 100))
    return {"a.tar": tar, "a.idx": idx_of(tar)}


KINDS = {
    "parquet": (_parquet, ["narrow"]),
    "arrow": (_arrow, None),
    "hdf5": (_hdf5, None),
    "lmdb": (_lmdb, None),
    "mds": (lambda _: large_mds(3, 200, compressed=True), None),
    "litdata": (lambda _: large_litdata(3, 200), None),
    "webdataset": (_tar_with_idx, None),
}


def samples_in_an_epoch(url, **options):
    with Loader(tiercache.dataset(url, **options), 32, shuffle=True) as loader:
        return sum(len(batch["__index__"]) for batch in loader)


@pytest.mark.parametrize("format", KINDS)
def test_forecasts_are_cheap_and_true_and_a_warmed_job_makes_no_get(store, prefix, tmp_path, cli, format):
    write, columns = KINDS[format]
    put(store, prefix, objects := write(tmp_path))
    size_bytes = sum(map(len, objects.values()))
    flags = (prefix, "--format", format, *(["--columns", *columns] if columns else []))
    said = json.loads(cli("estimate", *flags, "--epochs", 3, "--json").out)
    assert fetched_bytes(store) < size_bytes / 4
    store.clear_log()
    assert cli("warm", *flags, "--check").code == 1
    assert fetched_bytes(store) < size_bytes / 4
    assert cli("warm", *flags).code == cli("warm", *flags, "--check").code == 0
    assert said["bytes"] == pytest.approx(fetched_bytes(store), rel=0.2)
    assert fetched_bytes(store) < size_bytes * (0.3 if columns else 1.1)
    store.clear_log()
    assert cli("index", *flags, "-o", tmp_path / "saved").code == 0
    assert samples_in_an_epoch(prefix, columns=columns) == samples_in_an_epoch(tmp_path / "saved") == said["samples"]
    assert gets(store) == []


def test_a_forecast_leaves_room_for_the_decoded_blocks(store, prefix, cli):
    """The expected figures are those of real runs, which vary too much to be made here."""
    _, stored_bytes = put_compressed(store, prefix, 48, 25, size=20_000)
    for ram, disk, expected in (("8MiB", 0, 1.86), ("4MiB", "16MiB", 1.44), ("64MiB", 0, 1)):
        flags = ("--ram-limit", ram, "--disk-limit", disk, "--epochs", 3, "--batch-size", 4, "--json")
        said = json.loads(cli("estimate", prefix, *flags).out)
        assert said["bytes"] / stored_bytes == pytest.approx(expected, rel=0.1)
        assert "Decoded, the data takes about 2" in said["notes"][-1]


def test_a_manifest_cannot_allow_pickles_for_its_reader(store, prefix, tmp_path, cli):
    put(store, prefix, large_mds(1, 2))
    assert cli("index", prefix + "index.json", "--allow-pickle", "-o", tmp_path / "saved").code == 0
    data = tiercache.dataset(tmp_path / "saved", allow_pickle=True)
    data.select([0]).save(tmp_path / "selection")
    assert data[1]["id"] == 1
    for name in ("saved", "selection"):
        with pytest.raises(tiercache.ConfigError, match="allow_pickle=True"):
            tiercache.dataset(tmp_path / name)
