"""What `Cache` returns, and what it says of bad input."""

import io
import os
import pickle
import random
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tiercache
from benchmarks.store import Store
from tests.helpers import GIB, in_processes, until, whole
from tests.samples import payload, put_files

DATA = payload("data", 300_000)


@pytest.fixture
def cache(node):
    with node.connect() as cache:
        yield cache


@pytest.fixture
def url(store, prefix):
    store.put(prefix + "data.bin", DATA)
    return prefix + "data.bin"


def test_ranges_read_like_slices(cache, url):
    ranges = [(0, None), (0, 0), (7, 1), (299_990, 100), (300_000, 5), (10**30, 10**30), (5, None), (7, 1), (3, 70_000)]
    expected = [DATA[offset:][:length] for offset, length in ranges]
    assert cache.read_many((url, *where) for where in ranges) == expected
    assert [cache.read(url, *where) for where in ranges] == expected
    assert type(cache.read(url)) is bytes
    assert cache.read_many([]) == []


def test_more_ranges_than_fit_one_message(cache, url):
    assert b"".join(cache.read_many([(url, 10 * n, 10) for n in range(30_000)])) == DATA


def test_an_empty_object(cache, store, prefix):
    store.put(prefix + "empty", b"")
    with cache.open(prefix + "empty") as file, cache.local(prefix + "empty") as path:
        assert cache.read(prefix + "empty") == file.read() == Path(path).read_bytes() == b""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("bucket/key",), "s3://bucket/key"),
        (("",), "s3://bucket/key"),
        ((None,), "s3://bucket/key"),
        ((b"s3://data/key",), "s3://bucket/key"),
        ((Path("s3://data/key"),), "s3://bucket/key"),
        ((tiercache.ObjectInfo("s3://data/key", 1, "v"),), "`url`"),
        (("s3://data/\udc80",), "Unicode"),
        (("s3://data/key", -1), "offset"),
        (("s3://data/key", 1.5), "offset"),
        (("s3://data/key", 0, -1), "length"),
        (("s3://data/key", 0, "4"), "length"),
    ],
)
def test_bad_arguments_are_named(cache, url, arguments, said):
    with pytest.raises(tiercache.ConfigError, match=said):
        cache.read(*arguments)
    assert cache.read(url, 0, 4) == DATA[:4]


@pytest.mark.parametrize("reads", [None, "s3://data/key", ["s3://data/key"], [("s3://data/key", 0)], [3]])
def test_bad_lists_of_reads(cache, reads):
    with pytest.raises(tiercache.ConfigError, match=r"\(url, offset, length\)"):
        cache.read_many(reads)


@pytest.mark.parametrize("url", ["s3://data", "s3://data/", "s3://", "s3:///key", "nosuchscheme://data/key"])
def test_urls_of_no_object(cache, url):
    with pytest.raises(tiercache.TiercacheError, match=url.partition(":")[0]) as raised:
        cache.read(url)
    assert not isinstance(raised.value, tiercache.DaemonError)


def test_paths_stand_for_file_urls(cache, tmp_path, monkeypatch):
    for name in ("train/a.bin", "train_v2/b.bin"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(DATA)
    monkeypatch.chdir(tmp_path)
    for place in (tmp_path / "train/a.bin", str(tmp_path / "train/a.bin"), "train/a.bin", Path("train/a.bin")):
        assert cache.read(place, 5, 5) == DATA[5:10]
    with cache.open(Path("train/a.bin")) as file:
        assert file.read() == DATA
    assert [(info.url, info.size) for info in cache.list(Path("train"))] == [
        (f"file://{tmp_path}/train/a.bin", 300_000)
    ]
    with pytest.raises(FileNotFoundError, match=r"absent\.bin"):
        cache.read(tmp_path / "absent.bin")


def test_a_file_seeks_and_reads(cache, url):
    with cache.open(url) as file:
        assert (file.name, file.seekable(), file.writable()) == (url, True, False)
        assert file.read(10) == DATA[:10]
        assert file.seek(-5, io.SEEK_END) == 299_995
        assert file.read(100) == DATA[-5:]
        assert file.seek(400_000) == file.tell()
        assert file.read() == b""
        file.seek(np.int32(100))
        into = np.zeros(50_000, np.uint32)
        assert file.readinto(into) == 200_000
        assert into.tobytes() + file.read() == DATA[100:]
        with pytest.raises(OSError, match="cannot seek"):
            file.seek(-400_000, io.SEEK_END)
    with pytest.raises(ValueError, match="closed"):
        file.read(1)


@pytest.mark.parametrize("seed", range(3))
def test_a_file_that_is_mostly_read_in_order_equals_a_local_one(cache, store, prefix, seed):
    rng, data = random.Random(seed), payload(seed, 12_000_000)
    store.put(prefix + "long", data)
    with cache.open(prefix + "long") as file, io.BytesIO(data) as local:
        while local.tell() < len(data):
            if rng.random() < 0.1:
                step = rng.choice([-50_000, -7, 9, 50_000])
                assert file.raw.seek(position := max(0, local.tell() + step)) == local.seek(position)
            size = rng.choice([1, 10_000, 70_000, 300_000])
            assert file.raw.read(size) == local.read(size)
        assert file.raw.read(5) == b""


def test_a_library_reads_through_a_file(cache, store, prefix):
    raw = io.BytesIO()
    with zipfile.ZipFile(raw, "w") as archive:
        archive.writestr("member", DATA)
    store.put(prefix + "a.zip", raw.getvalue())
    with cache.open(prefix + "a.zip") as file:
        assert zipfile.ZipFile(file).read("member") == DATA


def test_a_listing_has_keys_and_sizes(cache, store, prefix):
    store.put_many({prefix + "b": b"22", prefix + "a/x": b"1", prefix + "folder/": b""})
    folder = prefix.removeprefix("s3://data/")
    assert [(info.url, info.key, info.size) for info in cache.list(prefix)] == [
        (prefix + "a/x", folder + "a/x", 1),
        (prefix + "b", folder + "b", 2),
    ]
    assert cache.list(prefix + "later/") == []
    store.put(prefix + "later/c", b"")
    assert len(cache.list(prefix + "later/")) == 1


@pytest.mark.parametrize("in_process", [False, True])
def test_a_local_copy_has_its_objects_name_and_only_a_shared_one_stays(node, url, in_process):
    with node.connect(in_process=in_process).local(url) as path:
        assert path.endswith("/data.bin")
        assert Path(path).read_bytes() == DATA
    assert os.path.lexists(path) == Path(path).parent.exists() == (not in_process)


ODD_KEYS = [
    *("a#b", "a?b=c", "100%", "%41", "A", "a+b", "a b", " a", "a ", "[a]", "*", "{0..1}", "a//b", "a/b", "/a", "a/./b"),
    *("a/../b", "..", "b", "a\\b", "a&b<c>", "tab\there", "line\nbreak", "~", "\U0001f600"),
    *(unicodedata.normalize(form, "é") for form in ("NFC", "NFD")),
]


@pytest.mark.parametrize("listed", [False, True])
def test_odd_keys_return_their_own_content(cache, store, prefix, listed):
    longest = "k" * (1024 - len(prefix.removeprefix("s3://data/")))
    files = {key: payload(key, 40) for key in [*ODD_KEYS, longest]}
    store.put_many({prefix + key: data for key, data in files.items()})
    if listed:
        assert [info.url for info in cache.list(prefix)] == sorted(prefix + key for key in files)
    assert cache.read_many(whole(prefix, files)) == list(files.values())


def test_one_key_in_two_buckets_and_at_two_endpoints(node, store, prefix, tmp_path):
    """The two endpoints even agree on the size and the ETag."""
    url, path = prefix + "key", tmp_path / "object"
    store.put(url.replace("s3://data", "s3://data2"), b"other")
    path.write_bytes(b"first")
    store.mount_files({url: path})
    with Store() as second:
        second.mount_files({url: path})
        here, there = node.connect(), node.connect(endpoint_url=second.endpoint)
        assert here.read_many([(url.replace("s3://data", "s3://data2"), 0, 5), (url, 0, 5)]) == [b"other", b"first"]
        path.write_bytes(b"later")
        assert (there.read(url), here.read(url)) == (b"later", b"first")


def test_offsets_across_2_and_4_gib(cache, store, prefix, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        for edge in (2 * GIB, 4 * GIB):
            file.seek(edge - 100)
            file.write(payload(edge, 200))
    store.mount_files({prefix + "huge": tmp_path / "sparse"})
    assert cache.read(prefix + "huge", np.int32(2 * GIB - 100), np.int32(200)) == payload(2 * GIB, 200)
    assert cache.read(prefix + "huge", np.uint32(4 * GIB - 100), np.uint32(999)) == payload(4 * GIB, 200)
    assert cache.read(prefix + "huge", 0, 100) == bytes(100)
    with cache.open(prefix + "huge") as file:
        file.seek(4 * GIB)
        assert file.read() == payload(4 * GIB, 200)[100:]


def test_threads_share_a_cache(cache, store, prefix):
    files = put_files(store, prefix, 200)
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(cache.read, [prefix + key for key in files] * 2)) == list(files.values()) * 2


@pytest.mark.parametrize(
    ("method", "in_process"), [("fork", False), ("fork", True), ("spawn", False), ("forkserver", False)]
)
def test_workers_read_what_the_parent_reads(node, store, url, method, in_process):
    cache = node.connect(in_process=in_process, endpoint_url=store.endpoint)
    assert cache.read(url, 0, 9) == DATA[:9]
    reads = [(cache, url, offset, 9) for offset in ((0, 200_000) if method == "fork" else (0,))]
    assert in_processes(tiercache.Cache.read, reads, method) == [DATA[read[2] :][:9] for read in reads]
    assert cache.read(url) == DATA


def test_an_open_file_survives_a_fork(cache, store, prefix):
    data = payload("long", 3_000_000)
    store.put(prefix + "long", data)
    with cache.open(prefix + "long") as file:
        assert b"".join(file.read(200_000) for _ in range(4)) == data[:800_000]
        if not (child := os.fork()):
            try:
                os._exit(file.read() != data[800_000:])
            finally:
                os._exit(2)
        assert file.read() == data[800_000:]
        assert os.waitpid(child, 0)[1] == 0


def test_a_pickle_finds_the_same_directory_from_anywhere(node, url, monkeypatch, tmp_path):
    monkeypatch.chdir(node.dir.parent)
    pickled = pickle.dumps(tiercache.connect(dir=node.dir.name))
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(pickled).read(url) == DATA
    assert not list(tmp_path.iterdir())


def test_the_in_process_engine_needs_no_daemon(make_node, store, url):
    node = make_node()
    cache = node.connect(in_process=True)
    assert cache.read(url) == cache.read(url) == DATA
    assert node.status() is None
    assert store.totals()["bytes"] == len(DATA)
    until(lambda: node.stats()["origin"] == store.totals())
