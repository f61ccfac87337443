import _thread
import gzip
import io
import multiprocessing
import operator
import pickle
import queue
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import pytest

import tiercache
from tests.frameworks.examples import run_example
from tests.samples import payload, put_files
from tiercache_adapters.fsspec import TiercacheFileSystem

TREE = ["a.txt", "b.csv", "sub.txt", "sub/c.txt", "sub/deep/d.txt", "sub/deep/e.csv", "sub_v2/f.txt"]
ODD_KEYS = ["a b", "a+b", "a%20b", "a#b", "a?b", "a[1]", "a*", "x//y", "é", "x/../y"]


@pytest.fixture
def fs(node):
    return fsspec.filesystem("tiercache", target_protocol="s3")


@pytest.fixture
def root(store, prefix):
    store.put_many({prefix + key: payload(key, 100) for key in TREE} | {prefix + "sub/": b""})
    return prefix.removeprefix("s3://").rstrip("/")


def test_the_example(store, node, prefix):
    store.put_many({prefix + "today.txt": b"one\ntwo\n12345678", prefix + "tomorrow.txt": b"abc"})
    result = run_example("integrations.md", "fsspec", {"s3://bucket/logs/": prefix})
    assert (result["first_line"], result["tails"]) == ("one\n", [b"12345678", b"abc"])


@pytest.mark.parametrize("start", ["tiercache::s3://", "tiercache://s3/", "tiercache://s3://"])
def test_each_spelling_reads_through_the_cache(store, node, root, start):
    def read():
        with fsspec.open_files(f"{start}{root}/sub/**/*.txt") as files:
            return [file.read() for file in files]

    assert read() == [payload("sub/c.txt", 100), payload("sub/deep/d.txt", 100)]
    assert store.totals()["get"] == 2
    store.clear_log()
    assert len(read()) == 2
    assert store.totals()["get"] == 0


def test_names_can_be_made_into_urls_again(fs, root):
    for filesystem in (fs, fsspec.filesystem("tiercache")):
        name = filesystem.ls(f"s3://{root}", detail=False)[0]
        with fsspec.open(filesystem.unstrip_protocol(name)) as file:
            assert file.read() == payload("a.txt", 100)


def test_folders_agree_with_a_local_copy(fs, root, tmp_path):
    fs.get(root, str(tmp_path / "copy"), recursive=True)
    local = fsspec.filesystem("file")
    calls = [
        lambda fs, at: fs.ls(at, detail=False),
        lambda fs, at: fs.ls(f"{at}/sub/", detail=False),
        lambda fs, at: fs.ls(f"{at}/a.txt", detail=False),
        lambda fs, at: fs.find(at),
        lambda fs, at: fs.find(f"{at}/a.txt"),
        lambda fs, at: fs.find(f"{at}/nothing"),
        lambda fs, at: fs.find(f"{at}/sub", withdirs=True),
        lambda fs, at: fs.find(at, maxdepth=2, withdirs=True),
        lambda fs, at: [f"{folder}/{dirs} {files}" for folder, dirs, files in _sorted_walk(fs, at)],
        *(
            lambda fs, at, pattern=pattern: fs.glob(f"{at}/{pattern}")
            for pattern in ("*", "**", "**/*.csv", "sub*", "sub*/*.txt", "[ab].???", "*/", "no*", "a.txt", "sub")
        ),
    ]

    def seen(call, fs, at):
        return sorted(name.removeprefix(at) for name in call(fs, at))

    assert seen(calls[3], local, f"{tmp_path}/copy") == sorted(f"/{key}" for key in TREE)
    assert [seen(call, fs, root) for call in calls] == [seen(call, local, f"{tmp_path}/copy") for call in calls]


def _sorted_walk(fs, at):
    return [(folder, sorted(dirs), sorted(files)) for folder, dirs, files in fs.walk(at)]


def test_info(fs, root):
    assert fs.info(f"{root}/a.txt").items() >= {"name": f"{root}/a.txt", "size": 100, "type": "file"}.items()
    assert [fs.isdir(path) for path in ("data", root, f"{root}/sub/", f"{root}/su", f"{root}/a.txt", "no-bucket")] == [
        *[True] * 3,
        *[False] * 3,
    ]
    assert [fs.isfile(path) for path in (f"{root}/a.txt", root, "data")] == [True, False, False]


def test_listings_go_no_wider_than_they_must(store, fs, root):
    fs.info("data")
    fs.glob(f"{root}/sub_*/*.txt")
    assert len(list(fs.walk(f"{root}/sub"))) == 2
    assert [(request.operation, request.url) for request in store.log()] == [
        ("list", "s3://data/.tiercache-probe"),
        ("list", f"s3://{root}/sub_"),
        ("list", f"s3://{root}/sub/"),
    ]


def test_ranges_are_like_slices_and_share_requests(store, fs, prefix):
    data = payload("ranges", 300_000)
    store.put(prefix + "data", data)
    edges = [(at, at + 100) for at in range(0, 299_000, 1000)]
    starts, ends = zip(*edges, strict=True)
    assert fs.cat_ranges([prefix + "data"] * len(edges), starts, ends) == [data[start:end] for start, end in edges]
    assert store.totals()["get"] == 1
    for start, end in [
        (None, None),
        (-5, None),
        (-10, -5),
        (None, -1),
        (7, 3),
        (5, 10**9),
        (10**9, None),
        (-(10**9), 4),
    ]:
        assert fs.cat_file(prefix + "data", start, end) == data[start:end]


def test_cat_of_many(store, fs, prefix):
    root = prefix.removeprefix("s3://")
    files = {root + key: data for key, data in put_files(store, prefix, 40).items()}
    assert fs.cat(prefix + "*.dat") == fs.cat(prefix, recursive=True) == fs.cat(list(files)) == files
    assert (store.totals()["get"], store.totals()["head"]) == (40, 0)
    assert fs.cat([]) == {}
    assert fs.get_mapper(prefix).getitems(["00001.dat", "no"], on_error="omit") == {
        "00001.dat": files[root + "00001.dat"]
    }


def test_odd_keys(store, fs, prefix):
    store.put_many({prefix + key: key.encode() for key in ODD_KEYS})
    for key in ODD_KEYS:
        assert fs.cat(prefix + key) == fs.cat_file(prefix + key) == fs.open(prefix + key).read() == key.encode()


def test_missing_objects(fs, root):
    there, absent = f"{root}/a.txt", f"{root}/absent"
    for call in (fs.open, fs.info, fs.ls, fs.cat, fs.cat_file, lambda path: fs.cat([there, path])):
        with pytest.raises(FileNotFoundError, match="absent"):
            call(absent)
    assert not fs.exists(absent)
    first, second, third = fs.cat_ranges([there, absent, there], [0, 0, 2], [2, 2, 4])
    assert first + third == payload("a.txt", 4)
    assert isinstance(second, FileNotFoundError)
    assert list(fs.cat([there, absent], on_error="omit")) == [there]


def test_a_refusal_is_not_taken_for_absence(store, fs, root):
    store.configure(denied=[f"s3://{root}"])
    for call in (fs.exists, fs.isfile, fs.find):
        with pytest.raises(PermissionError):
            call(f"{root}/a.txt")


def test_writes_are_refused(store, fs, root):
    path = f"{root}/a.txt"
    for write in (
        *(lambda mode=mode: fs.open(path, mode) for mode in ("wb", "w", "ab", "xb", "r+b")),
        lambda: fs.pipe(path, b""),
        lambda: fs.rm(path),
        lambda: fs.mv(path, path + "2"),
        lambda: fs.cp(path, path + "2"),
        lambda: fs.put(__file__, path),
        lambda: fs.touch(path),
        lambda: fs.mkdirs(path),
    ):
        with pytest.raises(PermissionError, match="read-only"):
            write()
    assert not store.log()


def test_bad_input(fs):
    for call, message in [
        (lambda: fs.ls(""), "names no bucket"),
        (lambda: fs.cat("gs://data/key"), "not a s3:// URL"),
        (lambda: fs.glob("dat*/key"), "wildcard in its bucket"),
        (lambda: fs.cat_ranges(["data/key"], [0, 1], [1, 2]), "a start and an end for each"),
        (lambda: fsspec.open("tiercache::s3://data/key", s3={"key": "a", "secret": "b"}), "no option key, secret"),
        (lambda: fsspec.open("tiercache::zip://key::s3://data/a.zip"), "put it last"),
    ]:
        with pytest.raises(tiercache.ConfigError, match=message):
            call()


def test_options_reach_the_store(store, node, root, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    options = {"anon": True, "client_kwargs": {"endpoint_url": store.endpoint}}
    fs, path = fsspec.url_to_fs(f"tiercache::s3://{root}/a.txt", s3=options)
    assert fs._cache.client.settings.endpoint_url == store.endpoint
    assert fs.cat(path) == payload("a.txt", 100)
    assert {request.access_key for request in store.log()} == {""}


def test_under_compression_and_archives(store, node, prefix):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("inner.txt", "zipped")
    store.put_many({prefix + "a.zip": archive.getvalue(), prefix + "a.gz": gzip.compress(b"gzipped")})
    with fsspec.open(f"zip://inner.txt::tiercache::{prefix}a.zip") as file:
        assert file.read() == b"zipped"
    with fsspec.open(f"tiercache::{prefix}a.gz", compression="infer") as file:
        assert file.read() == b"gzipped"


def test_one_large_read_starts_no_read_ahead(store, fs, prefix):
    data = payload("large", 8 << 20)
    store.put(prefix + "large", data)
    with fs.open(prefix + "large") as file:
        assert file.read(10) + file.read(70_000) == data[:70_010]
        file.seek(1 << 20)
        assert file.read(1_000_000) == data[1 << 20 :][:1_000_000]
        file.seek(-70_000, 2)
        assert file.read(1 << 40) == data[-70_000:]
    assert store.totals()["bytes"] < 1_400_000


def test_pickles_and_forks(fs, root):
    path, data = f"{root}/a.txt", payload("a.txt", 100)
    file = fs.open(path)
    file.read(10)
    pickled = pickle.dumps((fs, file))
    assert b"testing" not in pickled
    copy, reopened = pickle.loads(pickled)
    assert isinstance(copy, TiercacheFileSystem)
    assert (copy.cat(path), reopened.read(), reopened.size) == (data, data[10:], 100)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(fs.cat(path))) for _ in range(2)]
    for child in children:
        child.start()
    assert [results.get(timeout=60), results.get(timeout=60), fs.cat(path)] == [data] * 3
    for child in children:
        child.join()


class NativeThread:
    """Makes calls with no Python frame above them, as a thread of a C++ library does."""

    def __init__(self):
        self.calls, self.results = queue.SimpleQueue(), queue.SimpleQueue()
        results = map(operator.call, iter(self.calls.get, None))
        _thread.start_new_thread(list, (map(self.results.put, results),))

    def __call__(self, function, *arguments):
        self.calls.put(partial(function, *arguments))
        return self.results.get()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_interleaved_seeks_and_reads_of_duckdbs_threads_get_their_own_bytes(fs, root, order):
    threads, data = [operator.call, NativeThread(), NativeThread()], payload("a.txt", 100)
    with fs.open(f"{root}/a.txt") as file:
        for number, thread in enumerate(threads):
            thread(file.seek, 30 * number)
        read = {number: threads[number](file.read, 10) for number in order}
    assert read == {0: data[:10], 1: data[30:40], 2: data[60:70]}
    for thread in threads[1:]:
        thread.calls.put(None)


def test_threads_can_take_turns_with_a_file(fs, root):
    native, data = NativeThread(), payload("a.txt", 100)
    with fs.open(f"{root}/a.txt") as file, ThreadPoolExecutor(1) as pool:
        file.seek(0, io.SEEK_END)
        pool.submit(file.seek, 10).result()
        assert file.read(10) == data[10:20]
        file.seek(50)
        assert native(file.read, 10) + file.read(10) == data[50:70]
        native(file.seek, 0)
        assert file.read(10) + native(file.read, 10) + file.read(10) == data[:30]
    native.calls.put(None)


@pytest.mark.parametrize("whence", [(), (io.SEEK_SET,)])
def test_a_native_thread_may_read_through_a_wrapper_as_datasets_adds(fs, root, whence):
    native = NativeThread()
    with fs.open(f"{root}/a.txt") as file:
        file.seek(90, *whence)
        native(file.seek, 10, *whence)
        assert native(lambda: file.read(10)) == payload("a.txt", 100)[10:20]
    native.calls.put(None)
