"""WebDataset shards through a daemon: indexed at once, or as they are read."""

import json
import multiprocessing

import numpy as np
import pytest
import webdataset

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, keys_of, put
from tests.samples import payload, put_shards, tar_of
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def stored_bytes(prefix):
    return sum(info.size for info in tiercache.connect().list(prefix) if info.url.endswith(".tar"))


def test_it_reads_what_webdataset_wrote(store, prefix, tmp_path):
    samples = [{"__key__": f"d/{number}", "jpg": payload(number, 700), "seg.png": b"m"} for number in range(9)]
    samples[4] = {"__key__": "d/4", "png": b""}
    with webdataset.ShardWriter(f"{tmp_path}/%d.tar", maxcount=4, verbose=0, encoder=False) as writer:
        for sample in samples:
            writer.write(sample)
    store.mount(prefix, tmp_path)
    assert everything(tiercache.dataset(prefix + "{0..2}.tar")) == samples
    renamed = tiercache.dataset(prefix, fields={"image": "jpg;PNG"})
    assert everything(renamed) == [{"__key__": s["__key__"], "image": s.get("jpg", b"")} for s in samples]
    with pytest.raises(tiercache.DatasetError, match=r"1\.tar, the sample d/4 has no seg\.png member, only png"):
        tiercache.dataset(prefix, fields={"mask": "seg.png"})


def test_members_larger_than_a_piece_of_the_scan(store, prefix):
    members = [("a.bin", payload("a", (17 << 20) + 1)), ("b.bin", b"b")]
    store.put(prefix + "0.tar", tar_of(members))
    assert [sample["bin"] for sample in everything(tiercache.dataset(prefix))] == [data for _, data in members]
    assert fetched_bytes(store) == stored_bytes(prefix)


def test_a_shard_is_indexed_once_for_each_version(store, prefix, make_node):
    node = make_node(metadata_ttl=0)
    keys = put_shards(store, prefix, [50, 50, 50])
    racers = [multiprocessing.get_context("fork").Process(target=tiercache.dataset, args=(prefix,)) for _ in range(3)]
    node.connect()
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0, 0]
    assert node.stats()["served_bytes"]["ram"] + node.stats()["served_bytes"]["origin"] <= stored_bytes(prefix)
    assert [sample["bin"] for sample in everything(tiercache.dataset(prefix))] == [payload(key, 1000) for key in keys]
    assert (len(gets(store)), fetched_bytes(store), store.totals()["head"]) == (3, stored_bytes(prefix), 0)

    node.stop()
    store.put(prefix + "shard-0001.tar", changed := tar_of([("new.bin", b"")]))
    served = sum(node.stats()["served_bytes"].values())
    store.clear_log()
    assert tiercache.dataset(prefix).keys == [*keys[:50], "new", *keys[100:]]
    assert [request.url for request in gets(store)] == [prefix + "shard-0001.tar"]
    assert sum(node.stats()["served_bytes"].values()) - served <= len(changed)


def test_a_scan_that_does_not_fit_says_what_it_costs(store, prefix, make_node, caplog):
    put_shards(store, prefix + "small/", [2])
    keys = put_shards(store, prefix + "large/", [6] * 4, 1 << 20)
    make_node(ram_limit="16MiB", disk_limit="0")
    tiercache.dataset(prefix + "small/")
    assert not caplog.text
    assert tiercache.dataset(prefix + "large/").keys == keys
    assert "reads 24.1 MiB in about" in caplog.text
    assert "$0.0000" in caplog.text


def test_damage_raises_or_is_left_out_and_recorded(store, prefix, tmp_path):
    whole = tar_of([("a.jpg", b"a"), ("a.cls", b"0"), ("b.jpg", b"b")])
    put(store, prefix, {"0.tar": whole, "1.tar": whole[:1100], "2.tar": b"", "3.tar": tar_of([]), "4.tar": whole})
    with pytest.raises(tiercache.DatasetError, match=r'1\.tar: it is cut short at byte 1100.*on_error="skip"'):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip", fields={"x": "jpg", "y": "cls"})
    assert everything(data) == [{"__key__": "a", "x": b"a", "y": b"0"}] * 2
    assert [problem.partition(prefix)[2][:5] for problem in data.skipped] == ["0.tar", "1.tar", "2.tar", "4.tar"]
    data.save(tmp_path / "saved")
    assert tiercache.dataset(tmp_path / "saved").skipped == data.skipped
    with pytest.raises(tiercache.DatasetError, match="all were left out"):
        tiercache.dataset(prefix + "{1,2}.tar", on_error="skip")


def state_counts(store, prefix, source, counts):
    """Returns the options with which the counts are known."""
    if source == "sizes.json":
        sizes = {f"shard-{shard:04d}.tar": count for shard, count in enumerate(counts)}
        store.put(prefix + source, json.dumps(sizes, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    elif source == "_stats.json":
        stats = {f"shard-{n:04d}{source}": b'{"count": 99, "successes": %d}' % count for n, count in enumerate(counts)}
        put(store, prefix, stats)
    return {source: counts[0]} if source == "samples_per_shard" else {}


SOURCES = ["sizes.json", "_stats.json", "samples_per_shard"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("pattern", ["", "shard-{0000..0019}.tar"])
def test_known_counts_put_the_scan_off(store, prefix, source, pattern):
    counts = [6] * 19 + [2]
    keys = put_shards(store, prefix, counts)
    options = state_counts(store, prefix, source, counts)
    lazy = tiercache.dataset(prefix + pattern, **options)
    assert (len(lazy), lazy[7]["__key__"]) == (len(keys), keys[7])
    assert len(gets(store, ".tar")) == (2 if options else 1)

    order = keys_of(Loader(lazy, 8, shuffle=True))
    assert sorted(order) == keys != order
    assert fetched_bytes(store, ".tar") == stored_bytes(prefix)
    at_once = tiercache.dataset(prefix + pattern, on_error="skip")
    assert not at_once.format.is_lazy
    assert everything(lazy) == everything(at_once)
    with Loader(lazy, 8, shuffle=True) as first:
        next(iter(first))
        resumed = Loader(at_once, 8, shuffle=True)
        resumed.load_state_dict(first.state_dict())
    assert keys_of(resumed) == order[8:]


def test_a_scanned_shard_is_planned_in_exact_runs(store, prefix):
    put_shards(store, prefix, [4, 4, 4])
    lazy, at_once = tiercache.dataset(prefix, samples_per_shard=4), tiercache.dataset(prefix)
    lazy[0]
    first, last = np.array([1, 5, 0]), np.array([2, 6, 0])
    planned, exact = lazy.format.runs(first, last), at_once.format.runs(first, last)
    assert planned.offsets.tolist() == [exact.offsets[0], 0, exact.offsets[2]]
    assert planned.lengths.tolist() == [exact.lengths[0], stored_bytes(prefix) // 3, exact.lengths[2]]


def test_a_large_lazy_dataset_starts_on_a_few_shards(store, prefix, tmp_path, make_node):
    make_node(ram_limit="64MiB")
    (tmp_path / "one.tar").write_bytes(tar_of((f"{number}.bin", bytes(8000)) for number in range(100)))
    store.mount_files({f"{prefix}{number:05d}.tar": tmp_path / "one.tar" for number in range(10_000)})
    data = tiercache.dataset(prefix, samples_per_shard=100)
    with Loader(data, 16, shuffle=True) as loader:
        assert len(next(iter(loader))["bin"]) == 16
    assert len(data) == 1_000_000
    assert len({request.url for request in gets(store)}) < 2000  # look-ahead takes up to a shuffle window


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("true", [3, 5])
def test_a_wrong_count_is_reported(store, prefix, source, true):
    put_shards(store, prefix, [4, true, 4])
    data = tiercache.dataset(prefix, **state_counts(store, prefix, source, [4, 4, 4]))
    with pytest.raises(tiercache.DatasetError, match=rf"0001\.tar has {true} samples, but .*{source} says 4"):
        keys_of(Loader(data, 2))


@pytest.mark.parametrize("source", SOURCES[:2])
def test_only_shards_with_no_count_are_scanned_at_once(store, prefix, source):
    keys = put_shards(store, prefix, [2, 3, 4])
    state_counts(store, prefix, source, [2, 3])
    data = tiercache.dataset(prefix)
    assert [request.url for request in gets(store, ".tar")] == [prefix + "shard-0002.tar"]
    assert data.keys == keys


@pytest.mark.parametrize("text", [b"{", b'{"shard-0000.tar": -1}', b'{"shard-0000.tar": "many"}'])
def test_a_damaged_file_of_counts_is_named(store, prefix, text):
    put_shards(store, prefix, [1, 1])
    store.put(prefix + "sizes.json", text)
    with pytest.raises(tiercache.DatasetError, match=r"sizes\.json"):
        tiercache.dataset(prefix)


def test_counts_may_be_written_as_text_or_with_a_point(store, prefix):
    keys = put_shards(store, prefix, [2, 3])
    state_counts(store, prefix, "sizes.json", ["2", 3.0])
    data = tiercache.dataset(prefix)
    assert gets(store, ".tar") == []
    assert data.keys == keys


def test_opening_a_pattern_again_within_a_ttl_asks_the_store_nothing(store, prefix, monkeypatch):
    monkeypatch.setenv("TIERCACHE_METADATA_TTL", "inf")
    put_shards(store, prefix, [1, 1])
    first = tiercache.dataset(prefix + "shard-{0000..0001}.tar")
    assert store.totals()["head"] == 0
    store.clear_log()
    assert everything(tiercache.dataset(prefix + "shard-{0000..0001}.tar")) == everything(first)
    assert store.log() == []
