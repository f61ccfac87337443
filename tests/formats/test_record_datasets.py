"""What holds for every format of records: cost, manifests, resuming and the commands."""

import gzip
import json
import pickle
import zipfile

import pytest
import zstandard

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, put
from tests.formats.records import idx_of, jsonl_of, tfrecord_of, zip_of
from tests.helpers import lose_data
from tests.samples import payload, tar_of
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def _jsonl(values):
    return jsonl_of({"text": value.decode()} for value in values)


def _named(values):
    return [(value[:8].decode() + ".data", value) for value in values]


WRITERS = {
    "tfrecord": ("tfrecord", tfrecord_of),
    "tfrecord.gz": ("tfrecord", lambda values: gzip.compress(tfrecord_of(values), 1)),
    "jsonl": ("jsonl", _jsonl),
    "jsonl.zst": ("jsonl", lambda values: zstandard.compress(_jsonl(values))),
    "txt": ("text", b"\n".join),
    "zip": ("zip", lambda values: zip_of(_named(values), zipfile.ZIP_DEFLATED)),
    "tar.gz": ("webdataset", lambda values: gzip.compress(tar_of(_named(values)), 1)),
}
each_kind = pytest.mark.parametrize("kind", WRITERS)


def put_kind(store, prefix, kind, count=10, size=100):
    """Three shards. Returns the format, the samples' values, and the bytes stored."""
    format, write = WRITERS[kind]
    shards = [[payload((shard, n), size // 2).hex().encode() for n in range(count)] for shard in range(3)]
    objects = {f"{number}.{kind}": write(values) for number, values in enumerate(shards)}
    put(store, prefix, objects)
    return format, [value for values in shards for value in values], sum(map(len, objects.values()))


def values_of(batches):
    found = (value for batch in batches for value in batch["data" if "data" in batch else "text"])
    return [value.encode() if isinstance(value, str) else value for value in found]


def epoch(data, **options):
    with Loader(data, 16, **options) as loader:
        return values_of(loader)


@each_kind
def test_it_is_fetched_once_and_the_estimate_says_so_without_a_scan(store, prefix, cli, kind):
    format, values, size_bytes = put_kind(store, prefix, kind, 150, 8000)
    said = json.loads(cli("estimate", prefix, "--format", format, "--epochs", 2, "--json").out)
    assert fetched_bytes(store) < size_bytes / 4
    assert said["samples"] == pytest.approx(450, rel=0.2)
    assert said["bytes"] == pytest.approx(size_bytes, rel=0.15)
    assert kind == "zip" or "judged from" in said["notes"][0]
    store.clear_log()
    with Loader(tiercache.dataset(prefix, format), 16, shuffle=True) as loader:
        first = values_of(loader)
        assert fetched_bytes(store) <= 1.1 * size_bytes
        store.clear_log()
        second = values_of(loader)
    assert sorted(first) == sorted(second) == sorted(values)
    assert (gets(store), first != second) == ([], True)


@each_kind
def test_it_saves_pickles_selects_mixes_and_resumes(store, prefix, tmp_path, kind):
    format, values, _ = put_kind(store, prefix, kind)
    data = tiercache.dataset(prefix, format)
    data.save(tmp_path / "saved")
    for same in (pickle.loads(pickle.dumps(data)), tiercache.dataset(tmp_path / "saved")):
        assert (epoch(same), same.keys) == (values, data.keys)
    assert epoch(data.select([29, 3])) == [values[29], values[3]]
    assert set(epoch(tiercache.mix([(data, 1), (data.select([0]), 1)]))) <= set(values)
    with Loader(data, 4, shuffle=True) as loader, Loader(data, 4, shuffle=True) as resumed:
        start = values_of([next(iter(loader))])
        resumed.load_state_dict(loader.state_dict())
        assert sorted(start + values_of(resumed)) == sorted(values)


@pytest.mark.slow
@each_kind
def test_warming_checks_without_a_scan_and_leaves_no_get(store, prefix, cli, kind):
    format, values, size_bytes = put_kind(store, prefix, kind, 100, 10_000)
    flags = (prefix, "--format", format)
    assert cli("warm", *flags, "--check").code == cli("warm", *flags, "--check", "--batch-size", 4).code == 1
    assert json.loads(cli("warm", *flags, "--dry-run", "--json").out)["total_bytes"] == pytest.approx(size_bytes, 0.05)
    assert fetched_bytes(store) <= (size_bytes / 2 if kind == "zip" else 0)
    assert cli("warm", *flags).code == cli("warm", *flags, "--check").code == 0
    store.clear_log()
    assert sorted(epoch(tiercache.dataset(prefix, format), shuffle=True)) == sorted(values)
    assert gets(store) == []
    assert cli("evict", *flags).code == 0
    assert cli("warm", *flags, "--check").code == 1


@pytest.mark.parametrize("kind", ["tfrecord", "jsonl.zst", "txt", "tar.gz"])
def test_parts_merge_into_the_same_manifest(store, prefix, tmp_path, cli, kind):
    format, values, _ = put_kind(store, prefix, kind)
    if format in ("jsonl", "webdataset"):  # so that one part has nothing compressed
        plain = _jsonl(values[:1]) if format == "jsonl" else tar_of(_named(values[:1]))
        store.put(f"{prefix}3.{kind.partition('.')[0]}", plain)
    count, flags = 3 + ("." in kind), (prefix, "--format", format, *["--columns", "text"] * (format == "jsonl"))
    for number in range(count):
        assert cli("index", *flags, "--part", f"{number}/{count}", "-o", tmp_path / f"part{number}").code == 0
    assert cli("index", "--merge", *tmp_path.glob("part*"), "-o", tmp_path / "merged").code == 0
    assert cli("index", *flags, "-o", tmp_path / "whole").code == 0
    assert (tmp_path / "merged").read_bytes() == (tmp_path / "whole").read_bytes()
    assert epoch(tiercache.dataset(tmp_path / "merged"))[:30] == values


def test_idx_files_are_warmed_with_their_shards(store, prefix, cli):
    put(store, prefix, {"a.tfrecord": tfrecord_of([b"a"]), "a.idx": idx_of([b"a"])})
    assert cli("warm", prefix + "*.tfrecord").code == 0
    store.clear_log()
    assert (everything(tiercache.dataset(prefix + "*.tfrecord")), gets(store)) == ([{"data": b"a"}], [])


def test_a_scan_resumes_after_a_failure_and_warns_of_its_cost(store, prefix, make_node, caplog):
    node = make_node(ram_limit="4MiB", disk_limit="8MiB")
    _, values, _ = put_kind(store, prefix, "jsonl")
    store.configure(denied=[prefix + "2.jsonl"])
    with pytest.raises(tiercache.AccessError):
        tiercache.dataset(prefix)
    store.reset()
    store.configure(denied=[prefix + "0.jsonl"])
    lose_data(node)
    assert len(tiercache.dataset(prefix)) == len(values)
    assert [request.url for request in gets(store)] == [prefix + "2.jsonl"]
    store.put(prefix + "large/a.txt", b"x" * 13_000_000)
    assert len(tiercache.dataset(prefix + "large/", "text")) == 1
    assert "Pay this once with `tiercache index`" in caplog.text


def test_a_manifest_keeps_its_columns(store, prefix, tmp_path, cli):
    store.put(prefix + "a.jsonl", jsonl_of([{"a": 1, "b": 2, "c": 3}]))
    assert cli("index", prefix, "--columns", "c, a", "-o", tmp_path / "saved").code == 0
    assert everything(tiercache.dataset(tmp_path / "saved")) == [{"c": 3, "a": 1}]
    with pytest.raises(tiercache.ConfigError, match="another columns"):
        tiercache.dataset(tmp_path / "saved", columns=["b"])
    result = cli("index", prefix, "--allow-pickle", "-o", tmp_path / "saved")
    assert (result.code, "no option 'allow_pickle'" in result.err) == (2, True)
