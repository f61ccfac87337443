"""A column of JSON Lines has one type in every batch, whichever lines the batch has."""

import gzip

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats.records import jsonl_of
from tiercache._base.arrayfile import ArrayFile
from tiercache._formats.jsonl import json_types
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")
GAP = object()
COLUMNS = {
    "whole": ([1, 2, 3, 2**62], "int64"),
    "score": ([0, 1, 0.5, 1], "float64"),
    "flag": ([True, False, True, True], "bool"),
    "hash": ([1, 2, 2**64 - 1, 3], "uint64"),
    "nulls": ([1, 2, None, 3], "list"),
    "missing": ([1, 2, GAP, GAP], "list"),
    "note": ([GAP, GAP, "a", "b"], "list"),
    "inexact": ([1, 2**53 + 1, 0.5, 1], "list"),
    "huge": ([1, 2, 2**70, 3], "list"),
    "answer": ([1, 2, "a", 3], "list"),
    "truth": ([True, False, 2, 3], "list"),
    "vector": ([[1, 2], [3, 4], [0.5, 1], [2, 2]], "list"),
    "boxes": ([[{"x": 1, "n": 1}], [], [{"x": 0.5, "n": 2}], None], "list"),
}
ROWS = [{name: values[n] for name, (values, _) in COLUMNS.items() if values[n] is not GAP} for n in range(4)]


@pytest.fixture
def data(store, prefix):
    put(store, prefix, {"a.jsonl": jsonl_of(ROWS[:2]), "b.jsonl.gz": gzip.compress(jsonl_of(ROWS[2:]))})
    return tiercache.dataset(prefix)


def assert_one_type(data):
    assert everything(data) == ROWS
    with Loader(data, 2) as loader:
        batches = list(loader)
    for name, (values, kind) in COLUMNS.items():
        assert [str(getattr(batch[name], "dtype", "list")) for batch in batches] == [kind] * 2, name
        assert [value for batch in batches for value in batch[name]] == [None if it is GAP else it for it in values]
    assert repr((data[0]["vector"], data[0]["boxes"])) == "([1.0, 2.0], [{'x': 1.0, 'n': 1}])"


def test_in_batches_and_samples(data, prefix):
    assert_one_type(data)
    for options in ({"decode": {"vector": np.array}}, {"transform": lambda row: {"vector": np.array(row["vector"])}}):
        with Loader(tiercache.dataset(prefix, columns=["vector"]), 2, **options) as loader:
            assert [batch["vector"].dtype for batch in loader] == [np.float64] * 2


def test_after_a_sample_is_skipped(data):
    with Loader(data, 2, decode={"whole": lambda n: 1 // (n - 2)}, on_error="skip") as loader:
        assert repr([batch["nulls"] for batch in loader]) == "[[1, 1], [None, 3]]"


def test_in_a_manifest_that_has_no_counts(data, tmp_path):
    """As version 0.1.0 saved them."""
    file = data.to_file()
    arrays = {name: array for name, array in file.arrays.items() if name != json_types.ARRAY_NAME}
    (tmp_path / "old.tiercache").write_bytes(ArrayFile.build(file.meta, arrays).data)
    assert_one_type(tiercache.dataset(tmp_path / "old.tiercache"))


def test_in_a_manifest_that_was_indexed_in_parts(data, prefix, tmp_path, cli):
    parts = [tmp_path / f"{number}.tiercache" for number in range(2)]
    for number, part in enumerate(parts):
        assert cli("index", prefix, "--part", f"{number}/2", "-o", part).code == 0
    assert cli("index", "--merge", *parts, "-o", tmp_path / "all.tiercache").code == 0
    merged = tiercache.dataset(tmp_path / "all.tiercache")
    assert json_types.ARRAY_NAME in merged.to_file().arrays
    assert_one_type(merged)


def test_keys_without_end_are_not_all_followed(store, prefix):
    rows = [{"by_id": {f"k{n}": n}, f"c{n}": n, "score": n or 0.5} for n in range(json_types.MAX_PATHS + 9)]
    store.put(prefix + "a.jsonl", jsonl_of(rows))
    data = tiercache.dataset(prefix)
    assert repr(data[-1]) == repr(rows[-1] | {"score": float(len(rows) - 1)})
    assert len(json_types.ValueCounts.load(data.to_file().arrays).paths) == 2 * json_types.MAX_PATHS + 1
