"""Ray Data on one cluster of two nodes, each with a cache of its own. The driver has a third."""

import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tiercache
from benchmarks.node import Node
from benchmarks.ray_cluster import ray_cluster
from tests.frameworks.examples import run_example
from tests.samples import payload, put_files, put_shards, tar_of
from tests.sequences.helpers import EOS, documents, ended, joined, put_text, word_tokenizer
from tests.sequences.helpers import rows_of as packed_rows
from tests.video.helpers import frames, video
from tiercache import decoders

pytestmark = pytest.mark.timeout(600)  # the first test waits for the cluster


@pytest.fixture(scope="module")
def _cluster(_store, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in _store.environment().items():
            patch.setenv(name, value)
        limits = {"ram_limit": "64MiB", "disk_limit": "128MiB", "idle_seconds": 900}
        limits |= {"peer_listen": "127.0.0.1:0", "peer_secret": "shared"}  # with no members until a test names them
        nodes = [stack.enter_context(Node(tmp_path_factory.mktemp("ray"), **limits)) for _ in range(2)]
        ids = stack.enter_context(ray_cluster(nodes))
        from tiercache_adapters.ray import read, warm

        yield SimpleNamespace(nodes=nodes, ids=ids, read=read, warm=warm)


@pytest.fixture
def cluster(_cluster, node):
    for one in _cluster.nodes:
        one.connect()
    return _cluster


def fetched_bytes(cluster):
    return np.array([node.stats()["origin"]["bytes"] for node in cluster.nodes])


def rows_of(dataset):
    return sorted(dataset.take_all(), key=lambda row: row["__index__"])


def test_the_example_makes_no_get_after_warming(store, cluster, prefix):
    files = put_files(store, prefix, 100)
    before = fetched_bytes(cluster)
    result = run_example("integrations.md", "Ray Data", {"s3://bucket/train/": prefix})
    assert (result["count"], store.totals()["get"]) == (100, 100)
    shares = [result["cached"][node_id] for node_id in cluster.ids]
    assert shares == (fetched_bytes(cluster) - before).tolist()
    assert sum(shares) == 100_000
    assert max(shares) <= 53_000
    assert [(row["__key__"], row["data"]) for row in rows_of(result["rows"])] == list(files.items())
    assert store.totals()["get"] == 100


def test_nodes_fetch_only_their_shares_and_a_second_epoch_nothing(store, cluster, node, prefix):
    keys = put_shards(store, prefix, [40, 50, 45], size=100_000)
    data = node.dataset(prefix)  # whose directory must not become the other nodes'
    size_bytes, before = store.totals()["bytes"], fetched_bytes(cluster)
    rows = rows_of(cluster.read(data))
    assert [(row["__key__"], row["bin"]) for row in rows] == [(key, payload(key, 100_000)) for key in keys]
    assert [row["__index__"] for row in rows] == list(range(len(keys)))
    shares = (fetched_bytes(cluster) - before) / size_bytes
    assert shares.min() > 0.3
    assert shares.sum() <= 1.1
    store.clear_log()
    assert rows_of(cluster.read(prefix)) == rows
    assert store.totals()["get"] == 0


def test_shards_that_are_indexed_as_they_are_read(store, cluster, prefix):
    keys = put_shards(store, prefix, [30] * 4, size=100_000)
    data = tiercache.dataset(prefix, samples_per_shard=30)
    store.clear_log()
    cached = cluster.warm(data, pin="1s")
    assert sum(cached.values()) == store.totals()["bytes"] <= 1.1 * 120 * 100_000
    store.clear_log()
    assert [row["__key__"] for row in rows_of(cluster.read(data))] == keys
    assert store.totals()["get"] == 0


def test_a_selection_of_arrays(store, cluster, prefix):
    tokens = np.arange(2_000_000, dtype="<u4")
    store.put(prefix + "tokens.bin", tokens.tobytes())
    data = tiercache.dataset(prefix, format="tokens", dtype="uint32", seq_len=1000).select(range(1999, 0, -7))
    cluster.warm(data)
    store.clear_log()
    rows = rows_of(cluster.read(data))
    assert np.array_equal([row["tokens"] for row in rows], tokens.reshape(-1, 1000)[1999:0:-7])
    assert store.totals()["get"] == 0
    assert cluster.read(data.select([])).count() == 0


def test_random_clips_change_with_each_execution(store, cluster, prefix):
    store.put_many({f"{prefix}{number}.mp4": video() for number in range(12)})
    clips = cluster.read(prefix, format="video", frames=4, stride="random")
    first, second = rows_of(clips), rows_of(clips)
    assert [row["start_seconds"] for row in first] != [row["start_seconds"] for row in second]
    assert len(first) == 12
    for row in first:
        assert np.array_equal(decoders.Video()(row["video"]), frames()[round(10 * row["start_seconds"]) :][:4])


def test_columns_of_ragged_rows(store, cluster, prefix):
    rows = [{"ids": list(range(number % 5 + 1)), "text": f"row {number}"} for number in range(60)]
    store.put_many({f"{prefix}{n}.jsonl": "\n".join(map(json.dumps, rows[n * 30 :][:30])).encode() for n in range(2)})
    found = rows_of(cluster.read(prefix, format="jsonl"))
    assert [{"ids": list(row["ids"]), "text": row["text"]} for row in found] == rows


def test_bytes_that_are_empty_or_absent(store, cluster, prefix):
    members = [("a.bin", b""), ("a.txt", b"\0"), ("b.bin", b"b\0")]
    store.put(prefix + "shard.tar", tar_of(members))
    assert [(row["bin"], row["txt"]) for row in rows_of(cluster.read(prefix))] == [(b"", b"\0"), (b"b\0", None)]


def test_a_task_starts_its_nodes_daemon(store, cluster, prefix):
    files = put_files(store, prefix, 20)
    try:
        for node in cluster.nodes:
            node.stop()
        assert [row["data"] for row in rows_of(cluster.read(prefix))] == list(files.values())
        assert all(node.status() for node in cluster.nodes)
    finally:
        for node in cluster.nodes:
            node.stop()


def test_warming_names_what_went_wrong(store, cluster, prefix, tmp_path):
    put_files(store, prefix + "files/", 10)
    data = tiercache.dataset(prefix + "files/")
    store.delete(prefix + "files/00003.dat")
    with pytest.raises(tiercache.StoreError, match=r"cannot warm 1 of 2 nodes.*00003\.dat"):
        cluster.warm(data)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(1 << 30)
    store.mount_files({prefix + "large.bin": tmp_path / "large"})
    with pytest.raises(tiercache.ConfigError, match="does not fit"):
        cluster.warm(prefix + "large.bin", format="tokens", dtype="uint16", seq_len=2048)
    with pytest.raises(tiercache.ConfigError, match="format cannot apply"):
        cluster.warm(data, format="files")


def test_a_node_that_joins_moves_little_but_its_own_share(cluster):
    from tiercache._order.layout import Layout
    from tiercache_adapters.ray._placing import shares

    def owners(names):
        parts = shares(Layout.of_singles(4000, 1), names)
        assert max(map(len, parts)) <= 1.05 * 4000 / len(names)
        return {first: name for name, rows in zip(names, parts, strict=True) for first, _ in rows.tolist()}

    names = [f"host{number}" for number in range(9)]
    before, after = owners(names), owners(["new", *names[::-1]])
    assert sorted(before) == sorted(after) == list(range(4000))
    assert sum(before[part] != after[part] for part in before) < 0.15 * 4000


def test_tasks_for_a_node_that_is_not_there_run_elsewhere(store, cluster, prefix):
    import ray

    from tiercache_adapters.ray import _cluster, _reading

    put_files(store, prefix, 60)
    share = replace(_cluster.deal(prefix, {})[0], node_id=ray.NodeID.from_random().hex())
    assert [row["__index__"] for row in rows_of(_reading._read_share(share))] == share.parts[:, 0].tolist()


def test_one_call_divides_the_counting_pass_among_the_nodes(store, cluster, prefix):
    from tiercache_adapters.ray import sequences

    put_text(store, prefix, docs := documents(400), files=4)
    data, before = tiercache.dataset(prefix), fetched_bytes(cluster)
    arguments = {"tokenizer": word_tokenizer(), "eos": EOS, "field": lambda row: "w9 " + row["text"]}
    rows = sequences(data, 32, **arguments)
    shares = fetched_bytes(cluster) - before
    assert shares.min() > 0.3 * shares.sum()
    assert packed_rows(rows) == joined(ended([9, *doc] for doc in docs), 32)
    with pytest.raises(tiercache.DatasetError, match="ZeroDivisionError"):
        sequences(data, 32, field=lambda row: [1 // (399 - row["number"])])
    rows = sequences(data, 32, tokenizer=word_tokenizer(), eos=EOS)
    assert [row["input_ids"].tolist() for row in rows_of(cluster.read(rows))] == [
        ids for ids, *_ in joined(ended(docs), 32)
    ]


def test_a_table_with_files_is_warmed_and_read(store, cluster, prefix):
    store.put_many({f"{prefix}files/{number:03d}.bin": b"%d" % number for number in range(20)})
    store.put(f"{prefix}train.csv", b"id,label\n" + b"".join(b"%03d,%d\n" % (n, n) for n in reversed(range(20))))
    data = tiercache.dataset(f"{prefix}train.csv", files={"file": "files/{id}.bin"})
    cluster.warm(data)
    store.clear_log()
    rows = [(row["id"], row["label"], row["file"]) for row in rows_of(cluster.read(data))]
    assert rows == [(f"{number:03d}", number, b"%d" % number) for number in reversed(range(20))]
    assert not store.totals()["get"]


def test_nodes_that_listen_for_peers_are_told_of_each_other(store, cluster, prefix, monkeypatch):
    files = put_files(store, prefix, 100)
    monkeypatch.setenv("TIERCACHE_PEER_LISTEN", "127.0.0.1:0")
    try:
        assert {row["__key__"]: row["data"] for row in rows_of(cluster.read(prefix))} == files
        assert [node.status()["peers"]["members"] for node in cluster.nodes] == [2, 2]
        assert all(node.stats()["served_bytes"]["peer"] for node in cluster.nodes)
        assert store.totals()["get"] == 100
    finally:
        for node in cluster.nodes:
            node.client().suggest_peers([])
