"""Which objects a format takes. None that could be data is left out in silence."""

import gzip
import io

import pyarrow as pa
import pytest
import zstandard

import tiercache
from tests.datasets.helpers import put
from tests.formats.records import tfrecord_of, zip_of
from tests.formats.tables import parquet_of
from tests.samples import tar_of

pytestmark = pytest.mark.usefixtures("node")

TABLE = pa.table({"a": [1]})
TAR = tar_of([("a.txt", b"a")])


def _stream():
    with pa.ipc.new_stream(file := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return file.getvalue()


ONE_SAMPLE = {
    "parquet": parquet_of(TABLE),
    "arrow": _stream(),
    "tfrecord": tfrecord_of([b"a"]),
    "zip": zip_of([("a", b"a")]),
    "webdataset": TAR,
    "jsonl": b'{"a": 1}\n',
    "text": b"a\n",
}


@pytest.mark.parametrize(
    ("format", "taken", "left"),
    [
        ("parquet", ["a.parquet", "b.parquet.gzip", "000000_0", "part-00000-ab.c000"], ["_delta_log/0.parquet"]),
        ("parquet", ["20240101_120000_00001_abcde_bucket-00000", "a.pq"], [".hoodie/a", "LICENSE"]),
        ("arrow", ["data-00000-of-00001.arrow"], ["cache-0123456789abcdef.arrow", "state.json"]),
        ("arrow", ["a.bin", "b"], ["notes.md"]),
        ("tfrecord", ["a.record", "b.tfrecord", "part-r-00000"], ["a.tfindex"]),
        ("zip", ["a.npz"], ["a.npz.md5"]),
        ("webdataset", ["a.tar", "b.tar.zstd", "c.tar.gzip"], ["a.parquet"]),
        ("webdataset", ["shard-0", "shard-1"], ["notes.txt"]),
    ],
)
def test_names_that_other_tools_give(store, prefix, caplog, format, taken, left):
    put(store, prefix, dict.fromkeys(taken + left, ONE_SAMPLE[format]))
    assert len(tiercache.dataset(prefix, format)) == len(taken)
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    ("format", "name"), {**{name: f"a.{name}" for name in ONE_SAMPLE}, "webdataset": "a.tar"}.items()
)
def test_an_object_of_no_known_name_is_reported_and_can_be_named(store, prefix, caplog, format, name):
    put(store, prefix, dict.fromkeys([name, "b.1"], ONE_SAMPLE[format]))
    assert len(tiercache.dataset(prefix, format)) == 1
    assert f"1 objects are not named like {format} files, and are left out, first: {prefix}b.1" in caplog.text
    assert len(tiercache.dataset([prefix + name, prefix + "b.1"], format)) == 2


@pytest.mark.parametrize("format", ["tfrecord", "jsonl", "text"])
@pytest.mark.parametrize(("extension", "compress", "kept"), [("gz", gzip.compress, 0), ("zst", zstandard.compress, 3)])
def test_a_compressed_object_cut_to_almost_nothing_is_damaged(store, prefix, format, extension, compress, kept):
    whole = compress(ONE_SAMPLE[format])
    put(store, prefix, {f"a.{format}.{extension}": whole, f"b.{format}.{extension}": whole[:kept]})
    with pytest.raises(tiercache.DatasetError, match=rf"b\.{format}.* cut short at byte {kept}"):
        tiercache.dataset(prefix, format)
    data = tiercache.dataset(prefix, format, on_error="skip")
    assert (len(data), len(data.skipped)) == (1, 1)
