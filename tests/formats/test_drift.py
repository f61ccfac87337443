"""Parquet and Arrow files whose schemas differ, as those of one pipeline come to."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import tiercache
from tests.datasets.helpers import everything
from tests.formats.tables import assert_rows, every_type, parquet_of
from tiercache.errors import ConfigError, DatasetError
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")
NOON, LAST, FIRST = datetime.datetime(2024, 2, 29, 12), datetime.datetime.max, datetime.datetime(1, 1, 1)
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def arrow_of(table):
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as output:
        output.write_table(table)
    return file.getvalue()


@pytest.fixture(params=["parquet", "arrow"])
def opened(request, store, prefix):
    """Opens one file for each table."""

    def open_files(*tables, **options):
        write = parquet_of if request.param == "parquet" else arrow_of
        store.put_many({f"{prefix}{n}.{request.param}": write(pa.table(table)) for n, table in enumerate(tables)})
        return tiercache.dataset(prefix, **options)

    return open_files


def test_each_column_takes_the_common_type(opened):
    old, new = pa.struct([("x", pa.int8()), ("y", pa.string())]), pa.struct([("z", pa.bool_()), ("x", pa.float32())])
    aware = NOON.replace(tzinfo=datetime.UTC)
    columns = {
        "signs": ((2**32 - 1, pa.uint32()), (-1, pa.int8()), [2**32 - 1, -1]),
        "floats": ((0.5, pa.float32()), (0.1, pa.float64()), [0.5, 0.1]),
        "mixed": ((2**24 + 1, pa.int32()), (0.5, pa.float32()), [2.0**24 + 1, 0.5]),
        "decimal": ((2**63 - 1, pa.int64()), (Decimal("0.5"), pa.decimal128(2, 1)), [2**63 - 1, 0.5]),
        "text": (("a", pa.dictionary(pa.int8(), pa.string())), ("b", pa.large_string()), ["a", "b"]),
        "bytes": ((b"ab", pa.binary(2)), (b"c", pa.binary()), [b"ab", b"c"]),
        "vector": (([1, 2], pa.list_(pa.int8(), 2)), ([300], pa.large_list(pa.int16())), [[1, 2], [300]]),
        "fixed": (([1], pa.list_(pa.int8(), 1)), ([0.5], pa.list_(pa.float32(), 1)), [[1.0], [0.5]]),
        "units": ((LAST, pa.timestamp("us")), (NOON, pa.timestamp("ns")), [LAST, NOON]),
        "zones": ((aware, pa.timestamp("ms", "+02:00")), (aware, pa.timestamp("us", "UTC")), [aware, aware]),
        "time": ((NOON.time(), pa.time32("ms")), (LAST.time(), pa.time64("us")), [NOON.time(), LAST.time()]),
        "span": ((1, pa.duration("s")), (1, pa.duration("us")), [datetime.timedelta(0, *n) for n in [(1,), (0, 1)]]),
        "structs": (
            ([{"x": 1, "y": "a"}, None], pa.list_(old)),
            ([{"z": True, "x": 0.5}], pa.list_(new)),
            [[{"x": 1.0, "y": "a", "z": None}, None], [{"x": 0.5, "y": None, "z": True}]],
        ),
        "map": (
            ([(1, {"x": 1, "y": "a"})], pa.map_(pa.int8(), old)),
            ([(2**40, None)], pa.map_(pa.int64(), new)),
            [[(1, {"x": 1.0, "y": "a", "z": None})], [(2**40, None)]],
        ),
    }
    files = [{name: pa.array([each[n][0]], each[n][1]) for name, each in columns.items()} for n in range(2)]
    rows = everything(opened(files[0], dict(reversed(files[1].items()))))
    assert {name: [row[name] for row in rows] for name in rows[0]} == {name: it[2] for name, it in columns.items()}
    assert type(rows[0]["mixed"]) is type(rows[0]["structs"][0]["x"]) is float


def test_a_column_of_any_type_may_be_absent(opened):
    table = every_type(7)
    data = opened({"id": [-1]}, table, {"id": [-2], "struct": [None]})
    gaps = [dict.fromkeys(table.column_names) | {"id": number} for number in (-1, -2)]
    assert everything(data) == [gaps[0], *table.to_pylist(), gaps[1]]


def test_a_column_has_one_type_in_every_batch(opened, prefix, tmp_path):
    opened({"n": pa.array([1, 2], pa.int8())}, {"n": [2**40, 4], "added": [5, 6]}).save(tmp_path / "manifest")
    with Loader(tiercache.dataset(tmp_path / "manifest"), 2) as loader:
        batches = list(loader)
    assert [batch["n"].dtype for batch in batches] == [np.int64] * 2
    assert repr([batch["added"] for batch in batches]) == "[[None, None], [5, 6]]"
    assert_rows(tiercache.dataset(prefix, columns=["added"]), [{"added": value} for value in (None, None, 5, 6)])
    with pytest.raises(ConfigError, match="did you mean 'added'"):
        tiercache.dataset(prefix, on_error="skip", columns=["adder"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], [True]),
        (["a"], [b"a"]),
        ([[{"x": 1}]], [[{"x": "a"}]]),
        ([NOON], [NOON.replace(tzinfo=datetime.UTC)]),
        ([Decimal(1)], [0.5]),
    ],
)
def test_a_conflict_names_both_files_and_is_not_skipped(opened, first, second):
    with pytest.raises(DatasetError, match=r"'a' is .* in \S*/2\.\w+, but .* in \S*/1\.") as caught:
        opened({"a": [None]}, {"a": first}, {"a": second}, on_error="skip")
    assert "skip" not in str(caught.value)


@pytest.mark.parametrize(("wide", "other"), [([2**53 + 1], [0.5]), (pa.array([2**63], pa.uint64()), [-1])])
def test_no_value_is_rounded(opened, wide, other):
    with pytest.raises(DatasetError, match=r"cannot hold its values in \S*/0\..* in \S*/1\."):
        everything(opened({"a": wide}, {"a": other}))


def test_statistics_refuse_at_opening(store, prefix):
    store.put_many({f"{prefix}{n}.parquet": parquet_of(pa.table({"a": [it]})) for n, it in enumerate([0.5, 2**60])})
    with pytest.raises(DatasetError, match=r"cannot hold its values in \S*/1\.parquet"):
        tiercache.dataset(prefix)


def test_different_tables_are_not_joined(opened):
    with pytest.raises(DatasetError, match=r"/1\.\w+ has the columns order, and \S*/0\.\w+ has none of them"):
        opened({"user": [1]}, {"order": [2]})


def test_int96_keeps_any_year(store, prefix):
    moments = [FIRST, NOON, None, LAST]
    rows = [{"at": moment, "visits": [{"at": moment}, {"at": NOON}]} for moment in moments]
    store.put(prefix + "a.parquet", parquet_of(pa.Table.from_pylist(rows), **INT96))
    assert everything(tiercache.dataset(prefix)) == rows


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("format", ["parquet", "arrow", "hdf5", "lmdb", "jsonl"])
def test_a_wrong_format_is_not_called_damage(store, prefix, format, on_error):
    store.put_many({f"{prefix}{n}.data": b"name,age\nAda,36\n" for n in range(2)})
    with pytest.raises(DatasetError, match=r"0\.data.*format=") as caught:
        tiercache.dataset(prefix, format, on_error)
    assert "skip" not in str(caught.value)


@pytest.mark.parametrize("format", ["jsonl", "text"])
def test_lines_inside_a_table_are_not_samples(store, prefix, format):
    store.put(prefix + "a.parquet", parquet_of(pa.table({"text": ['\n{"a": 1}\n']}), compression="none"))
    with pytest.raises(DatasetError, match='pass format="parquet"'):
        tiercache.dataset(prefix + "a.parquet", format, "skip")
