"""`format="auto"`, on folders as other tools leave them."""

import pytest

import tiercache
from tests.datasets.helpers import put
from tiercache._client.finding import find
from tiercache._formats import detection, registry

pytestmark = pytest.mark.usefixtures("node")

SPARK = ["_SUCCESS", "._SUCCESS.crc", "_metadata", "_common_metadata"]
HUB = ["README.md", ".gitattributes", "dataset_infos.json", "loader.py", ".cache/huggingface/download/a.lock"]


def detected(url, **options):
    cache = tiercache.connect()
    return detection.detect(cache, find(cache, [url]), options)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("parquet", [*SPARK, "year=2020/part-00000-ab-c000.snappy.parquet"]),
        ("parquet", [*HUB, "data/train-00000-of-00001.parquet"]),
        ("jsonl", [*SPARK, "part-00000-ab-c000.json"]),
        ("jsonl", [*HUB, "en/c4-train.00000-of-01024.json.gz"]),
        ("jsonl", ["a.JSONL", "b.jsonl.zst", "c.ndjson", "stats.json"]),
        ("text", ["a.txt.gz", "LICENSE"]),
        ("text", [*SPARK, "part-00000-ab-c000.txt"]),
        ("arrow", ["data-00000-of-00001.arrow", "dataset_info.json", "state.json"]),
        ("tfrecord", ["train-00000-of-01024", "train-00000-of-01024.idx"]),
        ("tfrecord", ["mnist-train.tfrecord-00000-of-00001", "features.json", "label.labels.txt"]),
        ("tfrecord", ["a.tfrecords.gz", "b.tfrec"]),
        ("webdataset", ["a.tar.gz", "b.tgz", "c.tar.zst", "c.parquet"]),
        ("mds", ["index.json", "0/index.json", "0/shard.00000.mds.zstd"]),
        ("litdata", ["index.json", "chunk-0-0.bin", "chunk-0-1.zstd.bin"]),
        ("lmdb", ["data.mdb", "lock.mdb"]),
        ("lmdb", ["train.lmdb", "train.lmdb-lock"]),
        ("hdf5", ["a.h5", "b.HDF5"]),
        ("zip", ["a.zip", "a.zip.md5"]),
        ("imagefolder", ["cat/a.jpg", "dog/a.jpg", "metadata.jsonl"]),
        ("files", ["index.json", "a.json", "b.txt"]),
        (None, ["chunk-0-0.bin"]),
        (None, ["a.parquet", "a.jsonl"]),
    ],
)
def test_names_tell_the_format(store, prefix, name, keys):
    put(store, prefix, dict.fromkeys(keys, b"unread"))
    if name:
        assert detected(prefix, columns=["a"]) == name
    else:
        with pytest.raises(tiercache.ConfigError, match="pass format="):
            detected(prefix)
    assert store.totals()["get"] == 0


def test_an_index_alone_is_told_by_its_content(store, prefix):
    put(store, prefix, {"a/index.json": b'{"version": 2,\n "shards" : []}', "b/index.json": b'{"chunks": []}'})
    assert [detected(f"{prefix}{folder}/index.json") for folder in "ab"] == ["mds", "litdata"]


def test_seq_len_means_tokens_but_for_litdata(store, prefix):
    put(store, prefix, dict.fromkeys(["a/index.json", "a/chunk-0-0.bin", "b/chunk-0-0.bin"], b"unread"))
    assert [detected(f"{prefix}{folder}/", seq_len=4) for folder in "ab"] == ["litdata", "tokens"]


def test_json_files_are_told_by_their_lines(store, prefix, tmp_path):
    lines, document = b'{"arrays": {"a": 1}}\r\n{"a": 2}\n', b'{\n  "a": 1\n}\n'
    put(store, prefix, {f"lines/{name}.json": lines for name in ("a", "nemo_manifest")})
    put(store, prefix, {f"documents/{name}.json": document for name in "ab"})
    assert [detected(prefix + folder) for folder in ("lines/", "documents/")] == ["jsonl", "files"]
    for name in ("train.json", "manifest.json", "manifest.yaml", "photo.jpg"):
        (tmp_path / name).write_bytes(lines)
        assert len(tiercache.dataset(tmp_path / name)) == (2 if name.endswith(".json") else 1)
    assert tiercache.dataset(prefix + "lines/nemo_manifest.json")[1] == {"a": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"a": 1}, {"a": 2}]', "a JSON array"),
        ('\ufeff[\r\n{"a": 1}\r\n]', "a JSON array"),
        ('{\n  "data": [\n    {"a": 1}\n  ]\n}', "JSON that is printed over several lines"),
    ],
)
def test_one_json_document_is_named_as_the_cause(tmp_path, text, cause):
    (path := tmp_path / "train.json").write_text(text)
    for on_error in ("raise", "skip"):
        with pytest.raises(tiercache.DatasetError, match=f"train.json: it is {cause}, and not JSON Lines") as error:
            tiercache.dataset(path, "jsonl", on_error)
        assert 'on_error="skip"' not in str(error.value)


def test_every_format_loads_under_its_own_name():
    assert tuple(registry.named(name).name for name in registry.NAMES) == registry.NAMES
