"""When the store is asked again: at each open of a dataset, for local files, and when a listing's TTL passes."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
import types

import fsspec
import pytest

import tiercache
from tests.helpers import until, whole
from tests.samples import put_files
from tiercache._client.client import Client
from tiercache._client.finding import find
from tiercache._engine import section_checks
from tiercache._formats.base import Indexing
from tiercache._origins import local
from tiercache_adapters.numpy import Loader


def line(value):
    return json.dumps({"a": value}).encode() + b"\n"


def values(url, **options):
    data = tiercache.dataset(url, **options)
    return [data[number]["a"] for number in range(len(data))]


def in_ranks(work, count):
    """Every process has started before any of them works."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count), context.SimpleQueue()

    def run(rank):
        barrier.wait(60)
        try:
            results.put(work(rank))
        except Exception as error:
            results.put(repr(error))

    ranks = [context.Process(target=run, args=(rank,)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    found = [results.get() for _ in ranks]
    for rank in ranks:
        rank.join()
    return found


def in_a_new_job(work):
    return in_ranks(lambda _: work(), 1)[0]


def asked(store):
    totals = store.totals()
    return totals["list"], totals["head"]


def test_local_files_are_checked_at_each_open_and_each_read(node, tmp_path):
    cache, path, files = node.connect(), tmp_path / "a.jsonl", fsspec.filesystem("tiercache")
    for value in (1, 2, 33):
        path.write_bytes(line(value))
        os.utime(path, ns=(10**18, 10**18))  # as `cp -p` does, or a clock that has not ticked
        with cache.open(path) as file, cache.local(path) as copy, open(copy, "rb") as copied:
            read = [cache.read(path), *cache.read_many([(path, 0, None)]), file.read(), copied.read()]
        assert [*read, files.cat(f"file://{path}")] == [line(value)] * 5
        assert [info.size for info in cache.list(tmp_path)] == [files.size(f"file://{path}")] == [len(line(value))]
        assert values(path) == values(tmp_path) == values(f"{tmp_path}/*.jsonl") == [value]
    (tmp_path / "b.jsonl").write_bytes(line(4))
    assert (values(tmp_path), len(cache.list(tmp_path))) == ([33, 4], 2)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        cache.read(path)
    assert (values(tmp_path), files.exists(f"file://{path}")) == ([4], False)


def test_many_local_files_are_checked_in_one_read(node, tmp_path):
    cache, paths = node.connect(), [tmp_path / str(number) for number in range(70)]
    for data in (b"old", b"new"):
        for path in paths:
            path.write_bytes(data)
        assert cache.read_many([(path, 0, None) for path in paths]) == [data] * 70
    paths[40].unlink()
    with pytest.raises(FileNotFoundError, match=str(paths[40])):
        cache.read_many([(path, 0, None) for path in paths])


def test_a_chmod_fails_no_job_and_changes_no_fingerprint(node, tmp_path):
    (path := tmp_path / "a.dat").write_bytes(b"data")
    data = tiercache.dataset(tmp_path, "files")
    state = Loader(data, 1).state_dict()
    path.chmod(0o400)
    assert data[0]["data"] == b"data"
    with Loader(tiercache.dataset(tmp_path, "files"), 1) as loader:
        loader.load_state_dict(state)
        assert [batch["data"] for batch in loader] == [[b"data"]]


@pytest.mark.parametrize(("changed_at", "waited"), [(100.004, 0.009), (100, 1.005), (99.5, None), (500.5, None)])
def test_a_file_is_not_read_within_the_clock_tick_of_its_last_write(monkeypatch, changed_at, waited):
    waits = []
    monkeypatch.setattr(local, "time", types.SimpleNamespace(time=lambda: 100.01, sleep=waits.append))
    local._wait_for_next_tick(types.SimpleNamespace(st_ctime=changed_at, st_ctime_ns=int(changed_at * 10**9)))
    assert waits == pytest.approx([waited] if waited else [])


@pytest.mark.parametrize("is_local", [False, True])
def test_an_explicit_ttl_decides_alone(node, store, prefix, tmp_path, monkeypatch, is_local):
    def put(value):
        (tmp_path / "a.jsonl").write_bytes(line(value))
        store.put(prefix + "a.jsonl", line(value))

    folder = f"{tmp_path}/" if is_local else prefix
    monkeypatch.setenv("TIERCACHE_METADATA_TTL", "60")
    put(1)
    assert values(folder) == [1]
    put(2)
    assert values(folder) == in_a_new_job(lambda: values(folder)) == [1]
    assert tiercache.connect().read(folder + "a.jsonl") == line(1)
    monkeypatch.delenv("TIERCACHE_METADATA_TTL")
    assert values(folder) == [2]


@pytest.mark.parametrize("again", [in_a_new_job, lambda work: work()], ids=["new job", "same process"])
def test_an_open_sees_what_was_overwritten_added_or_deleted(node, store, prefix, again):
    store.put_many({prefix + "a.jsonl": line(1), prefix + "b.jsonl": line(2)})
    assert (values(prefix), values(prefix + "a.jsonl")) == ([1, 2], [1])
    store.put_many({prefix + "a.jsonl": line(3), prefix + "c.jsonl": line(4)})
    store.delete(prefix + "b.jsonl")
    assert again(lambda: values(prefix + "a.jsonl")) == [3]
    with pytest.raises(tiercache.NotFoundError):
        values(prefix + "b.jsonl")
    assert again(lambda: values(prefix)) == [3, 4]


def test_a_new_job_sees_a_manifest_that_was_replaced(node, store, prefix, tmp_path):
    for count in (1, 2):
        store.put(f"{prefix}data/{count}.jsonl", line(count))
        tiercache.dataset(prefix + "data/").save(tmp_path / "m.tiercache")
        store.put(prefix + "m.tiercache", (tmp_path / "m.tiercache").read_bytes())
        assert in_a_new_job(lambda: values(prefix + "m.tiercache")) == [1, 2][:count]


def test_a_side_file_that_was_absent_is_looked_for_once_by_each_job(node, store, prefix):
    def look():
        cache = tiercache.connect()
        with cache.client.opening():
            job = Indexing(cache, find(cache, [prefix + "a.tar"]), {}, skips=False)
            return [len(job.beside([prefix + "a.idx"], search=True)) for _ in range(2)]

    store.put(prefix + "a.tar", b"x")
    assert (look(), asked(store)) == ([0, 0], (1, 1))
    store.put(prefix + "a.idx", b"x")
    assert in_a_new_job(look) == look() == [1, 1]


def test_ranks_that_start_together_list_once_for_each_open(node, store, prefix):
    put_files(store, prefix + "train/", 3)
    put_files(store, prefix + "val/", 2)
    store.configure(latency_seconds=0.1)

    def work(rank):
        time.sleep(0.07 * rank)  # so one joins the running listing, and one comes after it
        names = sorted(["train/", "val/"], reverse=bool(rank % 2))
        return sum(len(tiercache.dataset([prefix + name, prefix + name + "*.dat"], "files")) for name in names)

    assert (in_ranks(work, 3), asked(store)) == ([5] * 3, (2, 0))


def test_a_job_does_not_join_a_listing_that_began_before_it_started(node, store, prefix):
    store.put(prefix + "a.jsonl", line(1))
    store.configure(latency_seconds=0.5)
    earlier = multiprocessing.get_context("fork").Process(target=lambda: tiercache.connect().list(prefix))
    earlier.start()
    until(store.log)
    store.configure(latency_seconds=0)
    store.put(prefix + "b.jsonl", line(2))
    assert in_a_new_job(lambda: values(prefix)) == [1, 2]
    earlier.join()


_RANK = "import sys; print(flush=True); input(); import tiercache; print(len(tiercache.dataset(sys.argv[1], 'files')))"


def test_a_process_counts_from_its_start_and_not_its_import_also_in_a_pid_namespace(node, store, prefix):
    isolated = ["unshare", "-pf"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True, check=False).returncode:
        isolated = []
    put_files(store, prefix, 1)
    tiercache.dataset(prefix, "files")
    put_files(store, prefix, 2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*isolated, sys.executable, "-c", _RANK, prefix], **pipes) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 2
    assert [rank.communicate("\n", 120)[0] for rank in ranks] == ["2\n"] * 2
    assert asked(store) == (2, 0)


def test_an_unpickled_dataset_lists_only_if_it_must(node, make_node, store, prefix, monkeypatch):
    other = make_node()
    put_files(store, prefix, 1)
    other.connect().list(prefix)
    put_files(store, prefix, 2)
    with monkeypatch.context() as patch:
        patch.setenv("TIERCACHE_DIR", str(node.dir))
        pickled = pickle.dumps(tiercache.dataset(prefix, "files"))
    store.clear_log()
    assert (len(pickle.loads(pickled)), asked(store)) == (2, (1, 0)), "the other node's listing was too old"
    assert (in_a_new_job(lambda: len(pickle.loads(pickled))), asked(store)) == (2, (1, 0))
    monkeypatch.setattr(Client, "get_metadata", lambda *_: None)
    assert (in_a_new_job(lambda: len(pickle.loads(pickled))), asked(store)) == (2, (1, 0))


@pytest.mark.parametrize("order", [None, "storj"])
def test_an_expired_listing_is_checked_by_the_page_and_misses_no_change(node, store, prefix, order):
    files = put_files(store, prefix, 2500, 10)
    store.configure(order=order)
    node.connect().list(prefix)
    some = {key: files[key] for key in list(files)[1000:2000:5]}
    assert node.connect().read_many(whole(prefix, some)) == list(some.values())
    store.put(prefix + "01005.dat", b"new")
    store.delete(prefix + "01001.dat")
    cache, some = node.connect(metadata_ttl=1), some | {"01005.dat": b"new"}
    time.sleep(1)
    store.clear_log()
    assert cache.read_many(whole(prefix, some)) == list(some.values())
    assert (asked(store)[0] in (1, 2), asked(store)[1]) == (True, 1)
    with pytest.raises(FileNotFoundError):
        cache.read(prefix + "01001.dat")


def test_a_busy_listing_is_checked_before_it_expires_and_no_reader_waits(store, prefix, monkeypatch, tmp_path):
    files, cache = put_files(store, prefix, 1100, 10), tiercache.connect(dir=tmp_path, in_process=True)
    reads, wanted = whole(prefix, files)[:20], list(files.values())[:20]
    cache.list(prefix)
    assert cache.read_many(reads) == wanted
    store.clear_log()
    store.configure(down=True)
    monkeypatch.setattr(section_checks, "_CHECK_AHEAD_SECONDS", 60)
    monkeypatch.setattr(section_checks, "time", types.SimpleNamespace(time=lambda: time.time() + 31))
    assert cache.read_many(reads) == wanted
    assert {request.operation for request in until(store.log)} == {"list"}
    store.configure(down=False)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_saved_listing_serves_after_a_restart_unless_it_is_damaged(make_node, store, prefix, is_damaged):
    node, urls = make_node(metadata_ttl=600), [f"{prefix}{number}" for number in range(5)]
    store.put_many(dict.fromkeys(urls, b"x"))
    with node.connect() as cache:
        cache.list(prefix)
    node.stop()
    if is_damaged:
        (path,) = node.dir.rglob("*.blob")
        path.write_bytes(path.read_bytes().replace(urls[2].encode(), f"{prefix}9".encode()))
    store.clear_log()
    assert [info.url for info in node.connect().list(prefix)] == urls
    assert store.totals()["list"] == is_damaged
