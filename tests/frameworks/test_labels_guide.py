"""The guide to labels works as it is written, and so do the tables of the libraries that it names."""

import pickle

import adbc_driver_sqlite.dbapi
import datasets
import duckdb
import pandas
import polars
import pytest
from PIL import Image

import tiercache
from tests.datasets.helpers import everything, put
from tests.pages import DOCS, run_page
from tests.samples import tar_of
from tiercache import decoders

ROWS = [{"id": "007", "n": 1, "tags": ["a"]}, {"id": "é", "n": None, "tags": []}]
QUERY = "SELECT * FROM (VALUES ('007', 1, ['a']), ('é', NULL, [])) AS rows(id, n, tags)"


def test_the_guide_runs_and_prints_what_it_shows(node, cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_page("labels.md", cli, capsys)
    assert "8 samples in 8 objects" in [*printed.values()][-1]


def test_img2datasets_scores_filter_its_shards(node, store, prefix, cli):
    scores = {"key": ["0", "1", "2"], "status": ["success", "failed", "success"], "similarity": [0.1, 0.9, 0.4]}
    shard = tar_of([("0.jpg", b"zero"), ("2.jpg", b"two")])
    put(store, prefix, {"0.tar": shard, "0.parquet": pandas.DataFrame(scores).to_parquet()})
    assert cli("index", prefix, "-o", prefix + "train.tiercache").code == 0
    code = (DOCS / "labels.md").read_text().partition("```py\n")[2].partition("```")[0]
    exec(code.replace("s3://bucket/shards/", prefix), variables := {"tiercache": tiercache})
    assert everything(variables["data"]) == [{"__key__": "2", "jpg": b"two"}]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pandas.DataFrame([ROWS[0], *ROWS, ROWS[0]]).astype({"n": "Int64"}).set_axis([9, 5, 2, 7])[1:3],
        lambda: polars.DataFrame(ROWS),
        lambda: polars.DataFrame(ROWS).cast({"id": polars.Categorical}),
        lambda: duckdb.sql(QUERY),
        lambda: duckdb.connect().execute(QUERY),
    ],
    ids=["pandas", "polars", "categories", "relation", "connection"],
)
def test_tables_of_libraries(node, make):
    data = tiercache.dataset(make())
    assert everything(data) == everything(pickle.loads(pickle.dumps(data))) == ROWS
    assert data.select(data.column("n") == 1).keys == ["0"]
    assert data.fingerprint == tiercache.dataset(make()).fingerprint


def test_an_adbc_cursor(node):
    with adbc_driver_sqlite.dbapi.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SELECT '007' AS id, 1 AS n UNION ALL SELECT 'é', NULL ORDER BY id")
        assert everything(tiercache.dataset(cursor)) == [{"id": "007", "n": 1}, {"id": "é", "n": None}]


@pytest.mark.parametrize("index", [pandas.RangeIndex(7, 9, name="id"), pandas.Index([7, 8], name="id")])
def test_a_named_index_of_pandas_is_a_column(node, index):
    data = tiercache.dataset(pandas.DataFrame({"label": ["a", "b"]}, index))
    assert everything(data) == [{"id": 7, "label": "a"}, {"id": 8, "label": "b"}]


@pytest.mark.parametrize("series", [pandas.Series, polars.Series])
def test_a_column_is_urls_or_keys_and_no_table(node, store, prefix, series):
    put(store, prefix, {"a": b"1", "b": b"2"})
    data = tiercache.dataset(series([prefix + "a", prefix + "b"]))
    assert data.select(series(["b"]))[0]["data"] == b"2"
    assert data.select(series([False, True])).keys == data.select(series([1])).keys == ["b"]


def test_a_folder_with_metadata_has_the_rows_that_hugging_face_gives_it(node, tmp_path):
    (folder := tmp_path / "data/train/deep").mkdir(parents=True)
    for number in range(3):
        Image.new("RGB", (8 + number, 8)).save(folder / f"{number}.png")
    (folder.parent / "metadata.csv").write_text(
        'file_name,text,n\ndeep/2.png,"a, b",1\ndeep/0.png,c,2\ndeep/1.png,d,3\n'
    )
    theirs = datasets.load_dataset("imagefolder", data_dir=tmp_path / "data", split="train", cache_dir=tmp_path / "hf")
    ours = everything(tiercache.dataset(tmp_path / "data", split="train"))
    decode = decoders.Image(size=None)
    assert [(row["text"], row["n"], decode(row["image"]).shape[2]) for row in ours] == [
        (row["text"], row["n"], row["image"].width) for row in theirs
    ]
