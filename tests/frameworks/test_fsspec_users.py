"""Libraries that get the cache through fsspec. Each reads twice, and the second time makes no GET."""

import gzip
import json

import numpy as np
import pytest

from tests.frameworks.examples import run_example
from tests.samples import tar_of


@pytest.fixture
def publish(store, node, prefix, tmp_path):
    """Serves `tmp_path` at the prefix, runs `read` twice and gives its second result."""

    def twice(read):
        store.mount(prefix, tmp_path)
        read()
        assert store.totals()["get"]
        store.clear_log()
        result = read()
        assert store.totals()["get"] == 0
        return result

    return twice


@pytest.fixture
def datasets(monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("huggingface")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(home))
    import datasets
    import huggingface_hub.constants

    # Another test may have imported them before the variables were set.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home)
    return datasets


def example(heading, prefix):
    return lambda: run_example("integrations.md", heading, {"bucket/": prefix.removeprefix("s3://")})


def test_pandas_and_pyarrow(publish, prefix, tmp_path):
    import pandas

    frame = pandas.DataFrame(
        {"user": range(1000), "name": [f"n{n}" for n in range(1000)], "day": np.arange(1000) // 500}
    )
    frame.to_csv(tmp_path / "users.csv.gz", index=False)
    frame.to_parquet(tmp_path / "events", partition_cols=["day"])
    result = publish(example("pandas and pyarrow", prefix))
    assert result["users"].equals(frame)
    assert result["events"].equals(frame[["user"]])
    assert result["table"].to_pydict() == frame.to_dict("list")
    assert pandas.read_csv(f"tiercache::{prefix}users.csv.gz", compression="gzip").equals(frame)
    assert pandas.read_parquet(f"tiercache::{prefix}events").to_dict("list") == frame.to_dict("list")
    with pytest.raises(FileNotFoundError):
        pandas.read_parquet(f"tiercache::{prefix}absent.parquet")
    with pytest.raises(PermissionError, match="read-only"):
        frame.to_csv(f"tiercache::{prefix}new.csv")


def test_one_parquet_column_fetches_little_more_than_itself(store, node, prefix, tmp_path):
    import pandas

    frame = pandas.DataFrame(np.random.default_rng(0).random((100_000, 20)), columns=[f"c{n}" for n in range(20)])
    frame.to_parquet(tmp_path / "wide.parquet")
    store.mount(prefix, tmp_path)
    column = pandas.read_parquet(f"tiercache://{prefix}wide.parquet", columns=["c3"])
    assert column.equals(frame[["c3"]])
    assert store.totals()["bytes"] < 1.5 * (tmp_path / "wide.parquet").stat().st_size / 20


def test_zarr(publish, prefix, tmp_path):
    import zarr

    values = np.arange(4 * 64, dtype="f4").reshape(4, 64)
    values[0, :16] = 0  # a chunk that zarr does not store
    group = zarr.open_group(tmp_path / "weather.zarr", mode="w")
    group.create_array("temperature", data=values, chunks=(1, 16))
    group.create_array("sharded", data=values, chunks=(1, 16), shards=(2, 64))
    assert np.array_equal(publish(example("zarr", prefix))["first_day"], values[0])
    group = zarr.open_group(f"tiercache::{prefix}weather.zarr", mode="r")
    assert sorted(group.array_keys()) == ["sharded", "temperature"]
    assert np.array_equal(group["sharded"][1:3, 20:40], values[1:3, 20:40])


def rows_of(file):
    return [{"text": f"line {number} of {file}"} for number in range(50)]


def test_datasets_streams_parquet(datasets, publish, prefix, tmp_path):
    import pyarrow.parquet

    (tmp_path / "text").mkdir()
    for file in range(3):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows_of(file)), tmp_path / f"text/{file}.parquet")
    assert publish(example("Hugging Face datasets", prefix))["rows"] == [row for n in range(3) for row in rows_of(n)]


def lines_of(rows):
    return "".join(f"{row['text']}\n" for row in rows).encode()


BUILDERS = {
    "json": ("jsonl.gz", "text", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "csv": ("csv", "text", lambda rows: b"text\n" + lines_of(rows)),
    "text": ("txt", "text", lines_of),
    "webdataset": ("tar", "txt", lambda rows: tar_of([(f"{n}.txt", r["text"].encode()) for n, r in enumerate(rows)])),
}


@pytest.mark.parametrize("start", ["tiercache::s3://", "tiercache://s3/"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_datasets_streams_other_formats(datasets, publish, prefix, tmp_path, builder, start):
    extension, column, encode = BUILDERS[builder]
    for file in ("a0", "a1", "b"):
        (tmp_path / f"{file}.{extension}").write_bytes(encode(rows_of(file)))

    def read():
        files = [f"{start}{prefix.removeprefix('s3://')}{name}.{extension}" for name in ("a*", "b")]
        stream = datasets.load_dataset(builder, data_files=files, streaming=True)["train"]
        return [{"text": row[column]} for row in stream]

    assert publish(read) == rows_of("a0") + rows_of("a1") + rows_of("b")
