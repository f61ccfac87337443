import collections
import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats import tables
from tests.formats.tables import assert_rows, parquet_of
from tests.samples import corpus
from tiercache._formats.parquet.format import Parquet
from tiercache.errors import ConfigError, DatasetError
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def _numbers(first, count=10, **options):
    return parquet_of(pa.table({"id": range(first, first + count)}), **options)


@pytest.mark.parametrize(
    "options", [{"row_group_size": 7}, {"compression": "zstd", "data_page_version": "2.0", "use_dictionary": False}]
)
def test_every_type_equals_pyarrow(store, prefix, options):
    file = parquet_of(tables.every_type(), **options)
    store.put(prefix + "a.parquet", file)
    expected = pq.ParquetFile(io.BytesIO(file)).read().to_pylist()
    assert_rows(tiercache.dataset(prefix), expected)
    for names in (["struct.x", "map"], ["null"], ["struct", "id"]):
        assert_rows(
            tiercache.dataset(prefix, "parquet", columns=names), [{n: row[n] for n in names} for row in expected]
        )


def test_the_corpus_equals_pyarrow():
    paths = sorted(corpus("parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        assert_rows(tiercache.dataset(path, format="parquet"), pq.read_table(path).to_pylist())


def test_numbers_are_tensors_of_their_stored_type_in_every_batch_without_a_null(store, prefix):
    columns = {name: np.arange(64).astype(name) for name in ("int16", "uint8", "float16", "float32", "bool")}
    gapped = pa.array([None if n == 50 else n for n in range(64)], pa.int32())
    store.put(prefix + "a.parquet", parquet_of(pa.table(columns | {"gapped": gapped, "raw": [b"x"] * 64})))
    with Loader(tiercache.dataset(prefix), 4) as loader:
        batches = list(loader)
    for name, values in columns.items():
        assert {batch[name].dtype for batch in batches} == {getattr(torch, name)}
        assert torch.cat([batch[name] for batch in batches]).tolist() == values.tolist()
    assert batches.pop(12)["gapped"] == [48, 49, None, 51]
    assert {batch["gapped"].dtype for batch in batches} == {torch.int32}
    assert type(batches[0]["raw"][0]) is bytes


def test_hive_partitions_are_columns(store, prefix, tmp_path):
    table = pa.table({"id": range(8), "year": [2023, 2024] * 4, "place": ["a/b c", "a/b c", "7", "é"] * 2})
    pq.write_to_dataset(table, tmp_path / "table", partition_cols=["year", "place"])
    store.mount(prefix, tmp_path / "table")
    expected = pq.read_table(tmp_path / "table").to_pylist()
    assert_rows(tiercache.dataset(prefix), expected)
    assert_rows(tiercache.dataset(prefix, columns=["year"]), [{"year": row["year"]} for row in expected])
    assert tiercache.dataset(prefix + "year=2023/")[0].keys() == {"id", "place"}
    listed = [info.url for info in tiercache.connect().list(prefix + "year=2023/")]
    assert_rows(tiercache.dataset(listed), [row for row in expected if row["year"] == 2023])


def test_what_spark_leaves_beside_the_data_is_not_data(store, prefix):
    clutter = ["_metadata", "_common_metadata", "_SUCCESS", ".part-0.parquet.crc", "_delta_log/0.json"]
    put(store, prefix, dict.fromkeys([*clutter, "_delta_log/0.checkpoint.parquet", "_change_data/a.parquet"], b"x"))
    put(
        store,
        prefix,
        {"_n=1/part-0.parquet": _numbers(0, 1), "_n=__HIVE_DEFAULT_PARTITION__/1.PARQUET": _numbers(1, 1)},
    )
    store.put(prefix + "_n=2/empty.parquet", parquet_of(pa.table({"other": pa.array([], pa.string())})))
    assert everything(tiercache.dataset(prefix)) == [{"id": 0, "_n": 1}, {"id": 1, "_n": None}]


def test_files_without_an_extension(store, prefix):
    put(store, prefix, {"000000_0": _numbers(0), "000001_0": _numbers(10), "_SUCCESS": b""})
    data = tiercache.dataset(prefix, format="parquet")
    assert (len(data), data[19], data.keys[11]) == (20, {"id": 19}, "000001_0:1")


def _chosen_bytes(file, name):
    metadata = pq.read_metadata(io.BytesIO(file))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    column = metadata.schema.names.index(name)
    return sum(group.column(column).total_compressed_size for group in groups) + metadata.serialized_size + 8


@pytest.mark.slow
@pytest.mark.parametrize("group_rows", [1000, 100])
def test_one_column_of_twenty_fetches_only_itself_and_the_footers(store, prefix, group_rows):
    files = {f"{n}.parquet": parquet_of(tables.wide(3000, 3000 * n), row_group_size=group_rows) for n in range(2)}
    put(store, prefix, files)
    needed = sum(_chosen_bytes(file, "id") for file in files.values())
    data = tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix, columns=["id"]), needed)
    assert [sample["id"] for sample in everything(data)] == list(range(6000))
    more = sum(_chosen_bytes(file, "c7") for file in files.values())
    tables.assert_warms(store, tiercache.dataset(prefix, columns=["c7"]), more)


def test_a_shuffled_epoch_fetches_and_decodes_each_row_group_once(store, prefix, monkeypatch):
    files = {f"{n}.parquet": parquet_of(tables.wide(1000, 1000 * n), row_group_size=250) for n in range(3)}
    put(store, prefix, files)
    decoded, decode = [], Parquet.decode
    monkeypatch.setattr(
        Parquet, "decode", lambda self, block, parts: decoded.append(block) or decode(self, block, parts)
    )
    tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix), sum(map(len, files.values())))
    assert collections.Counter(decoded) == dict.fromkeys(range(12), 1)


def test_it_works_as_any_dataset(store, prefix, tmp_path):
    put(store, prefix, {"a.parquet": _numbers(0, row_group_size=3), "b.parquet": _numbers(10)})
    tables.assert_works_as_a_dataset(tiercache.dataset(prefix, columns="id"), "id", tmp_path)


def test_schemas_may_differ_in_encoding_order_and_unchosen_columns(store, prefix):
    files = {
        "a.parquet": pa.table({"text": [None], "id": [0]}),
        "b.parquet": pa.table({"id": [1], "text": pa.array(["b"], pa.large_string())}),
        "c.parquet": pa.table({"text": pa.array(["c"]).dictionary_encode(), "id": [2], "extra": [0.5]}),
    }
    put(store, prefix, {key: parquet_of(table) for key, table in files.items()})
    assert_rows(tiercache.dataset(prefix, columns=["text"]), [{"text": text} for text in (None, "b", "c")])
    assert [row["extra"] for row in everything(tiercache.dataset(prefix))] == [None, None, 0.5]


def test_wrong_columns_are_named(store, prefix):
    put(store, prefix, {"a.parquet": _numbers(0), "b.parquet": parquet_of(pa.table({"id": ["x"]}))})
    with pytest.raises(DatasetError, match=r"'id' is string in .*b\.parquet, but int64 in .*a\.parquet"):
        tiercache.dataset(prefix)
    with pytest.raises(ConfigError, match=r"a\.parquet has no column 'idx': did you mean 'id'"):
        tiercache.dataset(prefix, columns=["idx"])
    for columns in ([], [1], 5, {"id": "x"}):
        with pytest.raises(ConfigError, match="pass a list of names"):
            tiercache.dataset(prefix, format="parquet", columns=columns)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: b"",
        lambda file: file[:-9],
        lambda file: file[:-8] + b"\xff\xff\xff\x7fPAR1",
        lambda file: file[200:],
    ],
)
def test_a_damaged_file_is_named_or_skipped(store, prefix, damage):
    put(store, prefix, {"a.parquet": _numbers(0), "b.parquet": damage(_numbers(10, 100)), "c.parquet": _numbers(20)})
    with pytest.raises(DatasetError, match=r"b\.parquet: .*byte \d+"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (len(data), len(data.skipped), data[10]) == (20, 1, {"id": 20})


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 19, reason="the footer has no level histograms to contradict")
def test_a_footer_that_would_abort_pyarrow_raises(store, prefix):
    file, optional, required = (
        parquet_of(pa.table({"l": [[1, None]]})),
        b"%\x02\x18\x07element",
        b"%\x00\x18\x07element",
    )
    assert optional in file
    store.put(prefix + "a.parquet", file.replace(optional, required))
    with pytest.raises(DatasetError, match=r"a\.parquet: its footer at byte \d+ is damaged"):
        tiercache.dataset(prefix)


def test_a_damaged_page_is_named_when_it_is_read(store, prefix):
    file = bytearray(_numbers(0, 200, row_group_size=100, write_page_checksum=True, compression="none"))
    at = pq.read_metadata(io.BytesIO(file)).row_group(1).column(0).dictionary_page_offset
    file[at + 100] ^= 1
    store.put(prefix + "a.parquet", file)
    data = tiercache.dataset(prefix)
    assert data[99] == {"id": 99}
    with pytest.raises(DatasetError, match=rf"at byte {at} of .*a\.parquet"):
        data[100]


def test_missing_libraries_name_their_extras():
    program = """
import sys
sys.modules.update(pyarrow=None, h5py=None)
from tiercache._formats import registry
for name in ("parquet", "arrow", "hdf5"):
    try:
        registry.named(name)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert printed == ["'tiercache[parquet]'", "'tiercache[parquet]'", "'tiercache[hdf5]'"]


def test_a_type_that_one_writer_could_not_tell_is_the_other_s(store, prefix):
    untold = [{"tags": [], "image": {"bytes": b"a", "path": None}}, {"tags": [None], "image": None}]
    told = [{"tags": ["a"], "image": {"bytes": None, "path": "b.jpg"}}]
    files = [parquet_of(pa.Table.from_pylist(rows)) for rows in (untold, told, untold)]
    store.put_many({f"{prefix}{number}.parquet": file for number, file in enumerate(files)})
    assert_rows(tiercache.dataset(prefix), untold + told + untold)
