"""`Dataset.column`, and selecting by what it gives or by keys."""

import datetime
import io
import json
import random

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, put, put_named
from tests.helpers import lose_data
from tests.samples import tar_of
from tiercache import ConfigError


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def test_one_parquet_column_is_fetched_alone_and_kept_for_the_node(make_node, store, prefix):
    node, scores = make_node(), np.random.default_rng(0).random(400, np.float32)
    blobs = [random.randbytes(1000) for _ in scores]
    put(store, prefix, {"a=1/0.parquet": parquet({"blob": blobs, "score": scores}, row_group_size=100)})
    data = tiercache.dataset(prefix)
    store.clear_log()
    column = data.column("score")
    assert (column.dtype, column.tolist()) == (np.float32, scores.tolist())
    assert fetched_bytes(store) < 8000
    assert [sample["blob"] for sample in everything(data.select(column > 0.9))] == [
        blob for blob, score in zip(blobs, scores, strict=True) if score > 0.9
    ]
    assert data.column("a").tolist() == [1] * 400
    assert tiercache.dataset(prefix, columns=["blob"]).select([7, 2]).column("score").tolist() == [*scores[[7, 2]]]
    lose_data(node)
    store.clear_log()
    assert tiercache.dataset(prefix).column("score", lambda score: 2 * score).tolist() == (2 * scores).tolist()
    assert not gets(store)
    put(store, prefix, {"a=1/0.parquet": parquet({"blob": blobs, "score": -scores}, row_group_size=100)})
    assert tiercache.dataset(prefix).column("score").max() < 0


def test_one_member_of_each_sample_in_a_tar(make_node, store, prefix, tmp_path):
    node = make_node(network="internet")
    members = {f"{n}.{ending}": data for n in range(8) for ending, data in (("jpg", bytes(50_000)), ("cls", b"%d" % n))}
    del members["3.cls"]
    put(store, prefix, {"0.tar": tar_of(members.items())})
    tiercache.dataset(prefix).save(tmp_path / "a.tiercache")
    lose_data(node)
    store.clear_log()
    column = tiercache.dataset(tmp_path / "a.tiercache").column("cls", decode=int)
    np.testing.assert_equal(column, [0, 1, 2, np.nan, 4, 5, 6, 7])
    assert fetched_bytes(store) < 50_000


def test_labels_and_keys_of_files_cost_no_get(node, store, prefix):
    put_named(store, prefix, ["cat/1.jpg", "cat/2.jpg", "dog/long.jpg"])
    data = tiercache.dataset(prefix)
    assert (data.column("label").tolist(), data.column("__key__").tolist()) == ([0, 0, 1], list(data.keys))
    with pytest.raises(ConfigError, match="no column 'lable': did you mean 'label'"):
        data.column("lable")
    assert not gets(store)
    assert data.column("image", len).tolist() == [9, 9, 12]
    with pytest.raises(tiercache.SampleError, match=r"image of the sample cat/1\.jpg: ValueError"):
        data.column("image", int)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2], np.int64),
        ([True, False], bool),
        (["é", "\ud800"], object),
        ([[1.5, 2.0], [3.0, 4.0]], np.float64),
        ([[1], [2, 3]], object),
        ([{"a": 1}, None], object),
        ([2**60 + 1, None], object),
        ([1, "1"], object),
        (["x" * 5000, ""], object),
    ],
)
def test_a_column_has_the_samples_values(node, tmp_path, values, dtype):
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"x": value}) + "\n" for value in values * 40))
    column = tiercache.dataset(tmp_path / "t.jsonl").column("x")
    assert (column.dtype, column.tolist()) == (dtype, values * 40)


def test_columns_of_mixes_hdf5_and_values_that_cannot_be_kept(node, store, prefix):
    with h5py.File(file := io.BytesIO(), "w") as target:
        target["x"], target["big"] = np.arange(100, 103), np.zeros((3, 100_000))
    days = [datetime.date(2024, 1, day) for day in (1, 2)]
    put(store, prefix, {"a.h5": file.getvalue(), "b.parquet": parquet({"x": [1, 2], "day": days})})
    arrays, table = tiercache.dataset(prefix + "a.h5"), tiercache.dataset(prefix + "b.parquet")
    mixed = tiercache.mix([(arrays, 1), (table.select([1, 0]), 2)])
    columns = mixed.column("x").tolist(), mixed.column("day").tolist()
    assert columns == tuple([sample.get(name) for sample in everything(mixed)] for name in ("x", "day"))
    assert len(table.select([]).column("x")) == 0


def test_select_takes_keys(node, store, prefix):
    put(store, prefix, {f"{n}.tar": tar_of((f"00{n}{m}.txt", b"%d%d" % (n, m)) for m in range(3)) for n in range(2)})
    data, keys = tiercache.dataset(prefix), ["0011", "0000", "0011"]
    for given in (keys, iter(keys), np.array(keys), pa.chunked_array([keys])):
        assert [sample["txt"] for sample in everything(data.select(given))] == [b"11", b"00", b"11"]
    assert data.select(set(keys)).select(["0011"]).keys == ["0011"]
    assert data.select(set(keys)).keys == ["0000", "0011"]
    with pytest.raises(ConfigError, match=r"no sample has the key '11', and 1 of the 2 keys.*'0000'"):
        data.select(["0000", "11"])
    with pytest.raises(ConfigError, match="both have the key '0000'"):
        data.select([0, 0]).select(["0000"])
    with pytest.raises(ConfigError, match="several keys"):
        data.select("0000")


def test_what_lies_under_nulls_does_not_change_the_fingerprint_of_a_table(node):
    def table(hidden):
        mask, values = pa.array([False, True]), pa.array(np.array([1, hidden]), mask=np.array([False, True]))
        columns = {
            "plain": values,
            "views": pa.array([["a"], None], pa.large_list(pa.string_view())),
            "list": pa.ListArray.from_arrays([0, 2, 2], values),
            "vector": pa.FixedSizeListArray.from_arrays(pa.array([1, 2, hidden, hidden]), 2, mask=mask),
            "struct": pa.StructArray.from_arrays(
                [pa.array([1, hidden]), pa.array(["a", "b" * hidden])], "xy", mask=mask
            ),
        }
        return pa.table(columns)

    first, second = (tiercache.dataset(table(hidden)) for hidden in (3, 7))
    assert first.fingerprint == second.fingerprint
    assert first[1] == {"plain": None, "views": None, "list": [], "vector": None, "struct": None}
