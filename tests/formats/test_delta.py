"""Delta tables as deltalake writes them, and the folders of other kinds of table."""

import datetime
import json
import multiprocessing
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import tiercache
from tests.datasets.helpers import everything, gets, put
from tests.formats.tables import parquet_of
from tests.frameworks.examples import run_example
from tiercache.errors import ConfigError, DatasetError

pytestmark = [pytest.mark.usefixtures("node"), pytest.mark.filterwarnings("ignore:.*fork.*")]
DAY = datetime.date(2024, 2, 29)


def rows_of(url, **options):
    return sorted(everything(tiercache.dataset(url, **options)), key=lambda row: row["id"])


def commit(folder, *actions):
    log = folder / "_delta_log"
    (log / f"{len(list(log.glob('*.json'))):020d}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(folder, name):
    actions = map(json.loads, (folder / "_delta_log" / f"{0:020d}.json").read_text().splitlines())
    return next(action[name] for action in actions if name in action)


def test_a_table_in_a_store_gives_its_live_rows(store, prefix, tmp_path):
    rows = [{"id": n, "day": DAY, "code": code} for n, code in enumerate(["007", "007", "a b/%20é", None])]
    write_deltalake(tmp_path, pa.Table.from_pylist(rows), partition_by=["code", "day"])
    table = DeltaTable(tmp_path)
    table.delete("id = 1")
    table.create_checkpoint()
    later = {"id": 4, "day": DAY, "code": "007", "score": 0.5}
    write_deltalake(tmp_path, pa.Table.from_pylist([later]), mode="append", schema_mode="merge")
    store.mount(prefix, tmp_path)
    expected = [row | {"score": None} for row in rows if row["id"] != 1] + [later]
    data = tiercache.dataset(prefix)
    assert sorted(everything(data), key=lambda row: row["id"]) == expected
    assert not gets(store, f"{0:020d}.json"), "the checkpoint has it"
    assert rows_of(prefix + "code=007/") == [{"id": n, "day": DAY, "score": it} for n, it in [(0, None), (4, 0.5)]]
    assert rows_of(prefix + "code=0*/*/*.parquet", columns=["id", "code"]) == [{"id": n, "code": "007"} for n in (0, 4)]
    data.save(tmp_path / "manifest")
    assert everything(tiercache.dataset(tmp_path / "manifest")) == everything(data)


@pytest.mark.slow
def test_the_next_open_sees_a_commit_also_after_a_fork(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1, 2]}))
    files = DeltaTable(tmp_path).file_uris()
    first = tiercache.dataset(tmp_path, "parquet")
    assert first.fingerprint == tiercache.dataset(files).fingerprint
    write_deltalake(tmp_path, pa.table({"id": [8]}), mode="overwrite")
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(rows_of(tmp_path) != [{"id": 8}]))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert everything(first) == rows_of(files) == [{"id": 1}, {"id": 2}]


def test_spark_s_int96_is_the_table_s_timestamp(tmp_path):
    rows = [{"id": 0, "at": datetime.datetime.max.replace(tzinfo=datetime.UTC)}]
    write_deltalake(tmp_path, table := pa.Table.from_pylist(rows))
    (file,) = tmp_path.glob("*.parquet")
    file.write_bytes(parquet_of(table, use_deprecated_int96_timestamps=True, store_schema=False))
    assert rows_of(tmp_path) == rows


def with_a_deletion_vector(folder):
    """Deletes row 1, with a file as Delta's protocol describes it: a 64-bit Roaring bitmap, with a size and a CRC."""
    write_deltalake(folder, pa.table({"id": [0, 1, 2]}), configuration={"delta.enableDeletionVectors": "true"})
    assert len(rows_of(folder)) == 3, "the feature alone changes no row"
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    framed = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (folder / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(framed)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap), "cardinality": 1}
    add = first_action(folder, "add")
    commit(folder, {"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}})


def with_column_mapping(folder):
    write_deltalake(folder, pa.table({"id": [0, 2]}), configuration={"delta.columnMapping.mode": "name"})


@pytest.mark.parametrize(
    ("write", "name"), [(with_a_deletion_vector, "deletion vectors"), (with_column_mapping, "column mapping")]
)
def test_a_feature_that_is_not_applied_is_refused_with_a_recipe_that_works(tmp_path, write, name):
    write(tmp_path / "events")
    with pytest.raises(DatasetError, match=rf"uses {name}.*write_dataset"):
        tiercache.dataset(tmp_path / "events", on_error="skip")
    made = run_example("tables.md", "Delta Lake", {"s3://bucket": str(tmp_path)})
    assert everything(made["data"]) == [{"id": 0}, {"id": 2}]


def test_rows_are_never_lost_silently(tmp_path, monkeypatch):
    write_deltalake(tmp_path, pa.table({"id": [0]}))
    add = first_action(tmp_path, "add")
    commit(tmp_path, {"add": add | {"path": "vacuumed.parquet"}})
    with pytest.raises(DatasetError, match=r"lacks its live file \S*vacuumed\.parquet"):
        tiercache.dataset(tmp_path)
    commit(tmp_path, {"add": add | {"path": "s3://elsewhere/a.parquet"}})
    with pytest.raises(DatasetError, match="files outside its folder"):
        tiercache.dataset(tmp_path)
    (tmp_path / "_delta_log" / f"{1:020d}.json").unlink()
    with pytest.raises(DatasetError, match="cannot read the log of the Delta table"):
        tiercache.dataset(tmp_path, on_error="skip")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ConfigError, match=r"pip install 'tiercache\[delta\]'"):
        tiercache.dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "markers", "file"),
    [
        ("an Iceberg", ["metadata/00001-ab12.metadata.json"], f"data/a=1/00000-0-{uuid.UUID(int=1)}"),
        ("an Iceberg", ["metadata/v1.metadata.json", "metadata/snap-1.avro"], f"data/a=1/00000-0-{uuid.UUID(int=1)}"),
        ("a Hudi", [".hoodie/hoodie.properties"], f"2024/02/{uuid.UUID(int=1)}-0_0-21-1_20240229120000000"),
    ],
)
def test_other_tables_are_refused_but_for_their_named_files(store, prefix, name, markers, file):
    put(store, prefix, dict.fromkeys(markers, b"{}") | {f"{file}.parquet": parquet_of(pa.table({"id": [1]}))})
    for url in (prefix, prefix + file.rpartition("/")[0], prefix + "*/*/*.parquet"):
        with pytest.raises(DatasetError, match=f"{prefix} is {name} table"):
            tiercache.dataset(url)
    assert tiercache.dataset([f"{prefix}{file}.parquet"])[0]["id"] == 1


def test_a_plain_prefix_is_listed_once(store, prefix):
    put(store, prefix, {f"data/a={n}/part-0.parquet": parquet_of(pa.table({"id": [n]})) for n in range(3)})
    assert (len(tiercache.dataset(prefix + "data/")), store.totals()["list"]) == (3, 1)
