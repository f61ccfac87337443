"""What reaches the store, from its own log, and what happens when it misbehaves."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercache
from tests.helpers import KIB, MIB, gets, until, warnings_in, whole
from tests.samples import payload, put_files
from tiercache._base.ranges import Ranges
from tiercache._client import control
from tiercache._protocol import messages, replies


def fetched(store):
    return sorted((request.url, request.offset, request.length) for request in gets(store))


def test_listed_objects_cost_one_get_each_and_then_nothing(node, store, prefix):
    files, cache = put_files(store, prefix, 50), node.connect()
    cache.list(prefix)
    for _ in range(2):
        assert cache.read_many(whole(prefix, files)) == list(files.values())
    assert store.totals() == {"get": 50, "head": 0, "list": 1, "bytes": 50_000}


def test_neighbouring_ranges_share_a_request(node, store, prefix):
    data = payload(prefix, MIB)
    store.put(prefix + "a", data)
    offsets = range(900 * KIB, 0, -4 * KIB)
    assert node.connect().read_many([(prefix + "a", at, KIB) for at in offsets]) == [data[at:][:KIB] for at in offsets]
    assert len(fetched(store)) == 1


def test_64_staggered_readers_cause_one_get(node, store, prefix):
    data, cache = payload(prefix, 200 * KIB), node.connect()
    store.put(prefix + "a", data)
    store.configure(latency_seconds=0.04)

    def read(number):
        time.sleep(number * 0.002)
        return cache.read(prefix + "a")

    with ThreadPoolExecutor(64) as pool:
        assert set(pool.map(read, range(64))) == {data}
    assert (store.totals()["get"], store.totals()["head"]) == (1, 1)


def test_a_header_does_not_download_its_file(node, store, prefix):
    store.put(prefix + "a", bytes(20 * MIB))
    with node.connect().open(prefix + "a") as file:
        file.read(100)
        file.seek(-100, 2)
        file.read()
    assert store.totals()["bytes"] <= 256 * KIB


def test_sequential_reads_use_few_gets_and_fetch_no_byte_twice(node, store, prefix):
    data = payload(prefix, 24 * MIB)
    store.put(prefix + "a", data)
    with node.connect().open(prefix + "a") as file:
        assert b"".join(iter(lambda: file.read(10_000), b"")) == data
    ranges = fetched(store)
    assert len(ranges) <= 24
    assert all(low[1] + low[2] == high[1] for low, high in itertools.pairwise(ranges))


@pytest.mark.parametrize(
    "faults",
    [
        {"error_share": 0.2, "cut_share": 0.1},
        {"stall_share": 0.05, "stall_seconds": 0.3},
        {"ignore_range": True},
        {"empty_pages": True, "page_size": 7},
    ],
    ids=lambda faults: next(iter(faults)),
)
def test_a_store_that_misbehaves_changes_no_byte(node, store, prefix, faults):
    files, cache = put_files(store, prefix, 30, 200 * KIB), node.connect()
    store.configure(**faults)
    assert [info.url for info in cache.list(prefix)] == [prefix + key for key in files]
    assert cache.read_many([(prefix + key, 150_000, 99) for key in files]) == [d[150_000:][:99] for d in files.values()]
    assert cache.read_many(whole(prefix, files)) == list(files.values())


@pytest.mark.parametrize(
    "name",
    [lambda n: f"{n:06d}.jpg", lambda n: f"n{n % 7}/{payload(n, 6).hex()}", lambda n: "é/Zz"[n % 4] * (n % 5) + str(n)],
    ids=["counted", "hashed", "lumpy"],
)
def test_a_large_prefix_is_listed_exactly(node, store, prefix, name):
    urls = sorted(prefix + name(number) for number in range(3000))
    store.put_many(dict.fromkeys(urls, b"x"))
    store.configure(page_size=25)
    assert [info.url for info in node.connect().list(prefix)] == urls
    assert store.totals()["list"] <= 2 * 3000 // 25


def test_bytes_on_their_way_are_not_yet_warm(node, store, prefix):
    store.put(prefix + "a", b"data")
    cache = node.connect()
    cache.list(prefix)
    check = messages.Warm(messages.Target(messages.pack_ranges(Ranges.of([0], [0], [4])), urls=[prefix + "a"]), True)

    def absent_bytes():
        return control.ask(cache.client.connector, check, replies.Warmed).absent_bytes

    store.configure(down=True)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(cache.read, prefix + "a")
        until(lambda: gets(store))
        meanwhile = absent_bytes()
        store.configure(down=False)
        assert reading.result() == b"data"
    assert (meanwhile, absent_bytes()) == (4, 0)


def test_a_404_and_a_403_name_the_key(node, store, prefix):
    cache = node.connect()
    store.put_many({prefix + "secret": b"x", prefix + "gone": b"x", prefix + "fine": b"x"})
    store.configure(denied=[prefix + "secret"])
    for listed in (False, True):
        with pytest.raises(FileNotFoundError, match=prefix + "absent"):
            cache.read_many([(prefix + "fine", 0, 1), (prefix + "absent", 0, 1)])
        with pytest.raises(PermissionError, match=prefix + "secret"):
            cache.read(prefix + "secret")
        assert listed or cache.list(prefix)
    store.delete(prefix + "gone")
    with pytest.raises(tiercache.NotFoundError, match=prefix + "gone"):
        cache.read(prefix + "gone")
    with pytest.raises(tiercache.NotFoundError, match="no-such-bucket"):
        cache.list("s3://no-such-bucket/")


@pytest.mark.parametrize("listed", [False, True])
def test_one_identitys_403_never_fails_anothers_read(node, store, prefix, monkeypatch, listed):
    store.put_many({prefix + "a": b"data", prefix + "b": b""})
    allowed = node.connect()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stranger")
    refused = node.connect()
    for cache in (allowed, refused):
        cache.read(prefix + "b")
    assert not listed or allowed.list(prefix)
    store.configure(allowed_keys=["testing"], latency_seconds=0.2)
    store.clear_log()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(refused.read, prefix + "a")
        until(store.log)
        assert allowed.read(prefix + "a") == b"data"
        assert isinstance(first.exception(), tiercache.AccessError)


def test_a_reader_that_may_not_list_is_not_failed_by_anothers_listing(node, store, prefix):
    store.put(prefix + "a", b"data")
    assert node.connect().list(prefix)
    assert node.connect().read(prefix + "a") == b"data"
    store.configure(denied=[prefix])
    store.clear_log()
    with pytest.raises(tiercache.AccessError, match=prefix + "a"):
        node.connect(metadata_ttl=0).read(prefix + "a")
    assert store.log()[-1].operation == "head"


@pytest.mark.parametrize("listed", [False, True])
def test_an_overwrite_is_seen_after_the_ttl(node, store, prefix, listed):
    store.put(prefix + "a", b"old")
    trusting, wary = node.connect(metadata_ttl="inf"), node.connect(metadata_ttl=0)
    assert not listed or trusting.list(prefix)
    assert trusting.read(prefix + "a") == b"old"
    store.put(prefix + "a", b"new")
    assert [cache.read(prefix + "a") for cache in (trusting, wary, trusting)] == [b"old", b"new", b"new"]
    assert not (listed and store.totals()["head"])


def test_versions_are_never_mixed(node, store, prefix):
    cache, keys = node.connect(metadata_ttl="inf"), [str(number) for number in range(12)]
    store.put_many({prefix + key: b"o" * MIB for key in keys})
    cache.read_many([(prefix + key, 0, 1) for key in keys])
    with cache.open(prefix + "0") as file:
        store.put_many({prefix + key: b"n" * MIB for key in keys})
        assert file.read(1) == b"o"
        with pytest.raises(tiercache.ObjectChangedError, match=prefix + "0"):
            file.read()
    assert set(cache.read_many(whole(prefix, keys))) == {b"n" * MIB}


def test_cached_data_and_saved_listings_serve_through_an_outage(make_node, store, prefix, caplog):
    node = make_node(metadata_ttl=0, retry_seconds=0.2)
    files, cache = put_files(store, prefix, 40), node.connect()
    store.put(prefix + "cold", b"cold")
    listing = cache.list(prefix)
    cache.read_many(whole(prefix, files))
    node.stop()
    store.configure(down=True)
    store.clear_log()
    assert [cache.read(prefix + key) for key in files] == list(files.values())
    assert cache.list(prefix) == listing
    assert len(store.log()) < len(files), "the store is not asked again for every read"
    assert ["last seen" in text for text in warnings_in(caplog)] == [True]
    with pytest.raises(tiercache.StoreError, match=f"{prefix}cold.*TIERCACHE_RETRY_SECONDS"):
        cache.read(prefix + "cold")

    store.clear_log()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(node.connect(retry_seconds=300).read, prefix + "cold")
        until(lambda: len(gets(store)) > 1)
        store.put(prefix + "00000.dat", b"new")
        store.configure(down=False)
        assert waiting.result() == b"cold"
    until(lambda: cache.read(prefix + "00000.dat") == b"new")
