"""Tables to test with, and checks that every format with an index must pass."""

import datetime
import decimal
import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from tests.datasets.helpers import everything
from tiercache._tools import warming
from tiercache_adapters.torch import Loader


def every_type(rows=23):
    """Each column has nulls at every level that can."""

    def column(kind, value):
        return pa.array([None if n % 5 == 3 else value(n) for n in range(rows)], kind)

    def some(n):
        return [None if k == 2 else n + k for k in range(n % 4)]

    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, 456000)
    point = pa.struct([("x", pa.float32()), ("tags", pa.list_(pa.string()))])
    columns = {
        "id": pa.array(range(rows), pa.int64()),
        "bool": column(pa.bool_(), lambda n: n % 3 == 0),
        "int8": column(pa.int8(), lambda n: -n),
        "uint64": column(pa.uint64(), lambda n: 2**64 - 1 - n),
        "float32": column(pa.float32(), lambda n: n / 3),
        "null": pa.nulls(rows),
        "string": column(pa.string(), lambda n: "é" * (n % 4)),
        "large": column(pa.large_string(), str),
        "binary": column(pa.binary(), lambda n: bytes(range(n)) + b"\0"),
        "fixed": column(pa.binary(3), lambda n: bytes([n, 0, 0])),
        "decimal": column(pa.decimal128(20, 3), lambda n: decimal.Decimal(n) / 8),
        "date": column(pa.date32(), lambda n: datetime.date(2000, 1, n + 1)),
        "time": column(pa.time64("us"), lambda n: datetime.time(n, 1, 2, 3)),
        "stamp": column(pa.timestamp("ms", "UTC"), lambda n: moment + datetime.timedelta(n)),
        "duration": column(pa.duration("s"), datetime.timedelta),
        "category": column(pa.string(), lambda n: "abc"[n % 3]).dictionary_encode(),
        "list": column(pa.list_(pa.int32()), some),
        "lists": column(pa.large_list(pa.list_(pa.int16())), lambda n: [some(n), None, some(n + 1)]),
        "vector": pa.array([[n, None] for n in range(rows)], pa.list_(pa.float64(), 2)),
        "struct": column(point, lambda n: {"x": n or None, "tags": [None, "t"][: n % 3]}),
        "struct.x": column(pa.int16(), int),
        "structs": column(pa.list_(point), lambda n: [{"x": 1, "tags": None}, None][: n % 3]),
        "map": column(pa.map_(pa.string(), pa.list_(pa.int8())), lambda n: [("a", some(n)), ("b", None)][: n % 3]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(rows * 4.0).reshape(rows, 2, 2)),
    }
    return pa.table(columns)


def wide(rows, first=0):
    """`id`, and 19 columns of noise."""
    random = np.random.default_rng(first)
    noise = {f"c{number}": random.random(rows) for number in range(19)}
    return pa.table({"id": np.arange(first, first + rows, dtype=np.int32), **noise})


def parquet_of(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def assert_rows(data, expected):
    """Equal in value and in type, in order and out of it."""
    assert repr(everything(data)) == repr(expected)
    order = np.random.default_rng(0).integers(0, len(expected), 40).tolist()
    assert repr(data.__getitems__(order)) == repr([expected[at] for at in order])


def indices_of(data, batch_size=64):
    with Loader(data, batch_size, shuffle=True) as loader:
        return [index for batch in loader for index in batch["__index__"].tolist()]


def assert_fetches_once(store, open_data, most_bytes):
    """A cold shuffled epoch with indexing fetches at most so much, and the second nothing."""
    store.clear_log()
    data = open_data()
    order = indices_of(data)
    assert sorted(order) == list(range(len(data))) != order
    assert store.totals()["bytes"] <= most_bytes
    store.clear_log()
    indices_of(data)
    assert store.totals()["get"] == 0
    return data


def assert_works_as_a_dataset(data, field, tmp_path):
    """It saves, pickles, selects, mixes and resumes. `field` tells its samples apart."""

    def values(data):
        return [sample[field] for sample in everything(data)]

    expected = values(data)
    data.save(tmp_path / "saved.tiercache")
    assert values(tiercache.dataset(tmp_path / "saved.tiercache")) == expected
    assert values(pickle.loads(pickle.dumps(data))) == expected
    odd = data.select(range(1, len(data), 2))
    assert values(odd) == expected[1::2]
    assert sorted(indices_of(odd, 4)) == list(range(len(odd)))
    mixed = tiercache.mix([(odd, len(odd)), (data, len(data))])
    assert sorted(values(mixed)) == sorted(expected + expected[1::2])
    assert sorted(indices_of(mixed, 4)) == list(range(len(mixed)))
    with Loader(data, 4, shuffle=True) as loader, Loader(data, 4, shuffle=True) as resumed:
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        rest = [(batch["__index__"].tolist(), list(batch[field])) for batch in batches]
        assert [(batch["__index__"].tolist(), list(batch[field])) for batch in resumed] == rest
    assert all(found == [expected[index] for index in indices] for indices, found in rest)


def assert_warms(store, data, most_bytes):
    """Of a dataset that has only been opened."""
    store.clear_log()
    assert not data.cache.client.warm(warming.all_samples(data), only_check=False).errors
    assert store.totals()["bytes"] <= most_bytes
    store.clear_log()
    indices_of(data)
    assert store.totals()["get"] == 0
