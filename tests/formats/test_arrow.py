import io
import struct

import pyarrow as pa
import pytest

import tiercache
from tests.datasets.helpers import put
from tests.formats import tables
from tests.formats.tables import assert_rows
from tiercache.errors import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("node")
WRITERS = pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])


def _written(writer, batches, rows=None, **options):
    batches = batches.to_batches(rows) if isinstance(batches, pa.Table) else batches
    file = io.BytesIO()
    with writer(file, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as output:
        for batch in batches:
            output.write_batch(batch)
    return file.getvalue()


@WRITERS
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_every_type_equals_pyarrow(store, prefix, writer, compression):
    table = tables.every_type()
    more = {
        "view": pa.array([None if n == 4 else "long enough " * (n % 3) for n in range(23)], pa.string_view()),
        "list_view": pa.array([None if n == 4 else [n] * (n % 3) for n in range(23)], pa.list_view(pa.int8())),
        "runs": pa.RunEndEncodedArray.from_arrays([5, 9, 23], ["a", None, "c"]),
    }
    table = pa.table(more | dict(zip(table.column_names, table.columns, strict=True)))
    store.put(prefix + "a.arrow", _written(writer, table, 9, compression=compression))
    assert_rows(tiercache.dataset(prefix), table.to_pylist())
    for names in (["tensor", "id"], ["category"], ["null"], ["map", "runs"]):
        assert_rows(tiercache.dataset(prefix, columns=names), table.select(names).to_pylist())


def test_old_streams_empty_batches_and_a_missing_end_marker(store, prefix, caplog):
    table = tables.wide(10)
    batches = [*table.to_batches(4), table.to_batches()[0].slice(0, 0)]
    old = _written(pa.ipc.new_stream, batches, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4)
    put(store, prefix, {"a.arrow": old, "b.arrows": _written(pa.ipc.new_stream, batches)[:-8], "state.json": b"{}"})
    assert_rows(tiercache.dataset(prefix), table.to_pylist() * 2)
    assert caplog.text.count("no end marker") == caplog.text.count(f"{prefix}b.arrows has no end marker at byte") == 1


@pytest.mark.parametrize(
    ("writer", "deltas"), [(pa.ipc.new_stream, False), (pa.ipc.new_stream, True), (pa.ipc.new_file, True)]
)
def test_dictionaries_that_change(store, prefix, writer, deltas):
    def batch(words):
        column = pa.DictionaryArray.from_arrays([len(words) - 1, 0], list(words))
        return pa.record_batch({"x": column, "y": column})

    batches = list(map(batch, ["a", "ab", "abc"] if deltas else ["a", "bc", "d"]))
    store.put(prefix + "a.arrow", _written(writer, batches, emit_dictionary_deltas=deltas))
    assert_rows(tiercache.dataset(prefix), [row for batch in batches for row in batch.to_pylist()])


def test_a_union_must_be_left_out(store, prefix):
    codes, children = pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
    sparse, dense = (
        pa.UnionArray.from_sparse(codes, children),
        pa.UnionArray.from_dense(codes, codes.cast("int32"), children),
    )
    store.put(prefix + "a.feather", _written(pa.ipc.new_file, pa.table({"u": sparse, "v": dense, "id": [5, 6]})))
    with pytest.raises(ConfigError, match=r"'u' of .* is a union"):
        tiercache.dataset(prefix)
    assert_rows(tiercache.dataset(prefix, columns=["id"]), [{"id": 5}, {"id": 6}])


@WRITERS
def test_only_the_chosen_columns_are_fetched_and_once(store, prefix, writer):
    file = _written(writer, tables.wide(6000), 1500)
    put(store, prefix, {"one/a.arrow": file, "all/a.arrow": file})
    headers = len(file) - 6000 * (4 + 19 * 8)
    tables.assert_fetches_once(
        store, lambda: tiercache.dataset(prefix + "one/", columns=["c3"]), 6000 * 8 + 2 * headers
    )
    tables.assert_warms(store, tiercache.dataset(prefix + "one/", columns=["id"]), 6000 * 4)
    tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix + "all/"), len(file))


def test_a_stream_of_small_batches_is_indexed_in_few_requests(store, prefix):
    store.put(prefix + "a.arrow", _written(pa.ipc.new_stream, tables.wide(500), 2))
    assert len(tiercache.dataset(prefix)) == 500
    assert store.totals()["get"] < 10


def test_it_works_as_any_dataset(store, prefix, tmp_path):
    files = {
        "a.arrow": _written(pa.ipc.new_stream, tables.wide(9), 4),
        "b.arrow": _written(pa.ipc.new_file, tables.wide(9, 9)),
    }
    put(store, prefix, files)
    tables.assert_works_as_a_dataset(tiercache.dataset(prefix), "id", tmp_path)


@WRITERS
def test_a_damaged_file_is_named_or_skipped(store, prefix, writer):
    file = _written(writer, tables.wide(40), 10)
    damaged = [
        b"",
        file[:20],
        file[:-100],
        file[: len(file) // 2],
        b"FEA1" + file,
        b"some text, and no table",
        bytes(99),
    ]
    rows = file.index(struct.pack("<q", 10))
    damaged.append(file[:rows] + bytes(8) + file[rows + 8 :])
    if writer is pa.ipc.new_stream:
        damaged.append(file + file)
    put(store, prefix, {f"{number}.arrow": data for number, data in enumerate([file, *damaged])})
    with pytest.raises(DatasetError, match=r"1\.arrow: .*byte 0"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (len(data), len(data.skipped)) == (40, len(damaged))
    assert all("byte" in problem for problem in data.skipped)


def test_damaged_buffers_are_named_when_they_are_read(store, prefix):
    plain = _written(pa.ipc.new_stream, pa.table({"text": ["abc", "de"]}))
    packed = _written(pa.ipc.new_stream, pa.table({"text": ["a" * 7777]}), compression="zstd")
    files = {
        "offsets.arrow": plain.replace(struct.pack("<3i", 0, 3, 5), struct.pack("<3i", 0, 999, 5)),
        "huge.arrow": packed.replace(struct.pack("<q", 7777), struct.pack("<q", 1 << 40)),
    }
    put(store, prefix, files)
    for key in files:
        with pytest.raises(DatasetError, match=rf"at byte \d+ of .*{key}"):
            tiercache.dataset(prefix + key)[0]
