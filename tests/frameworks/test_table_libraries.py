"""Tables as Iceberg, pandas and Hugging Face `datasets` write them."""

import datetime
import operator

import pyarrow as pa
import pytest

import tiercache
from tests.datasets.helpers import everything
from tests.formats.tables import assert_rows, parquet_of
from tests.frameworks.examples import run_example

pytestmark = pytest.mark.usefixtures("node")
ROWS = pa.table({"id": range(9), "text": list("abcdefghi"), "year": pa.array([2023, 2024, 2025] * 3, pa.int32())})


def _by_id(rows):
    return sorted(rows, key=operator.itemgetter("id"))


def test_the_iceberg_recipe_reads_the_present_snapshot(tmp_path):
    from pyiceberg.catalog.memory import InMemoryCatalog

    catalog = InMemoryCatalog("test", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.events", ROWS.schema)
    with table.update_spec() as update:
        update.add_identity("year")
    table.append(ROWS)
    table.delete("id = 4")
    for folder in ("", "/data", "/data/year=2023", "/data/*/*.parquet"):
        with pytest.raises(tiercache.DatasetError, match=r"is an Iceberg table.*plan_files"):
            tiercache.dataset(table.location() + folder)
    made = run_example("tables.md", "Iceberg", catalog=catalog)
    assert _by_id(everything(made["data"])) == [row for row in ROWS.to_pylist() if row["id"] != 4]


def test_what_hugging_face_datasets_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    features = {"label": datasets.ClassLabel(names=["a", "b"]), "grid": datasets.Array2D((1, 2), "int32")}
    columns = {"label": [0, 1] * 5, "grid": [[[n, -n]] for n in range(10)]}
    source = datasets.Dataset.from_dict(columns, datasets.Features(features))
    source.save_to_disk(tmp_path / "arrow", num_shards=3)
    source.to_parquet(tmp_path / "parquet" / "train-00000-of-00001.parquet")
    for folder in ("arrow", "parquet"):
        assert_rows(tiercache.dataset(tmp_path / folder), source.to_list())


def test_what_pandas_writes(tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"at": pd.to_datetime([1, None, 10**18 + 1]), "kind": pd.Categorical(["a", None, "a"])})
    frame.to_feather(tmp_path / "a.feather")
    frame.to_parquet(tmp_path / "a.parquet")
    for name in ("a.feather", "a.parquet"):
        assert_rows(tiercache.dataset(tmp_path / name), pa.Table.from_pandas(frame).to_pylist())


def test_odd_columns_of_data_frames():
    import pandas as pd
    import polars as pl

    assert tiercache.dataset(pd.DataFrame({"bin": pd.cut([1, 9], [0, 5, 10])}))[1] == {"bin": {"left": 5, "right": 10}}
    for frame in (pl.DataFrame({"path": [object()]}), pd.DataFrame({"id": [2**70]})):
        with pytest.raises(tiercache.ConfigError, match="one plain type"):
            tiercache.dataset(frame)


def test_int96_keeps_nanoseconds_beside_far_years(tmp_path):
    import pandas as pd

    moments = [pd.Timestamp(-1), datetime.datetime.max, pd.Timestamp(10**18 + 1)]
    for number, (moment, unit) in enumerate(zip(moments, ["ns", "us", "ns"], strict=True)):
        table = pa.table({"at": pa.array([moment], pa.timestamp(unit))})
        (tmp_path / f"{number}.parquet").write_bytes(parquet_of(table, use_deprecated_int96_timestamps=True))
    assert [row["at"] for row in everything(tiercache.dataset(tmp_path))] == moments
