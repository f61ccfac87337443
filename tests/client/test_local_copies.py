"""`cache.local`: one read-only copy of a file or a folder for the whole node."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tiercache
from benchmarks import chaos
from tests.helpers import KIB, MIB, gets, lose_data, stopped, until
from tests.samples import payload, put_files
from tiercache_adapters.numpy import Loader

MODEL = {"config.json": b"{}", "weights.bin": payload(1, 600 * KIB), "sub dir/é #1.txt": b"nested", ".empty": b""}


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if not file.is_dir()}


def copied(cache, url):
    with cache.local(url) as path:
        return path, contents(path)


def copies(node):
    return list(node.dir.glob("cache-v1/local/*"))


@pytest.fixture
def model(store, prefix):
    store.put_many({f"{prefix}model/{key}": data for key, data in MODEL.items()} | {f"{prefix}model_v2/a": b"other"})
    return f"{prefix}model/"


def test_callers_share_one_read_only_copy_that_stays(node, store, model):
    store.put_many({model: b"", model + "sub dir": b"", model[:-1]: b""})
    cache = node.connect()
    with ThreadPoolExecutor(4) as pool:
        (path, files), *others = pool.map(lambda url: copied(cache, url), [model, model, model, model[:-1]])
    assert (files, others) == (MODEL, [(path, MODEL)] * 3)
    assert Path(path).is_relative_to(node.dir)
    assert not any(one.stat().st_mode & 0o222 for one in (Path(path), *Path(path).rglob("*")))
    assert sum(request.length for request in gets(store)) == sum(map(len, MODEL.values()))
    inode = Path(path, "weights.bin").stat().st_ino
    assert (copied(cache, model), Path(path, "weights.bin").stat().st_ino) == ((path, MODEL), inode)


def test_a_changed_folder_gets_a_new_copy_and_the_old_one_keeps_its_bytes(node, store, model):
    cache = node.connect()
    with cache.local(model) as old:
        store.put_many(changes := {model + "config.json": b"[]", model + "new": b"new"})
        assert copied(cache, model)[1] == MODEL | {url.removeprefix(model): data for url, data in changes.items()}
        assert contents(old) == MODEL
    store.put(model + "new", b"newer")
    assert copied(cache, model)[1]["new"] == b"newer"
    assert not os.path.exists(old)


def test_a_folder_that_changes_before_it_is_copied_is_looked_up_again(node, store, model):
    copy = node.connect().local(model)
    store.put(model + "weights.bin", bytes(600 * KIB))
    with copy as path:
        assert contents(path) == MODEL | {"weights.bin": bytes(600 * KIB)}


def test_what_a_caller_changes_does_not_reach_the_next(node, model):
    cache = node.connect()
    with cache.local(model) as path:
        for one in (Path(path), *Path(path).rglob("*")):
            one.chmod(0o700)
        Path(path, "config.json").write_bytes(b"[]")
        Path(path, "weights.bin").unlink()
        Path(path, "added").mkdir()
        Path(path, "added/file").touch()
    assert copied(cache, model) == (path, MODEL)


@pytest.mark.parametrize("key", ["../out", "a//b", "/a", "a/./b", "config.json/x", "n" * 256])
def test_a_key_that_is_no_path_is_refused(node, store, model, key):
    store.put(model + key, b"x")
    with pytest.raises(tiercache.DatasetError, match="rename that object"):
        node.connect().local(model)


def test_what_is_absent_is_named(node, model):
    for url in (model + "none/", model + "none", model[:-2]):
        with pytest.raises(tiercache.NotFoundError, match=url):
            node.connect().local(url)


def test_a_directory_is_a_folder(node, tmp_path):
    (tmp_path / "a").write_bytes(b"1")
    assert copied(node.connect(), tmp_path)[1] == {"a": b"1"}


def test_without_a_disk_tier_the_copy_is_private(node, store, model, caplog):
    files = MODEL | put_files(store, model, 70, 10)
    path, found = copied(node.connect(in_process=True), model)
    assert (found, os.path.exists(path), "makes its own" in caplog.text) == (files, False, True)


def test_evict_erases_a_copy_that_has_any_of_its_objects(node, model, cli):
    with node.connect().local(model) as path:
        result = cli("evict", model + "sub dir/")
        assert (result.code, f"local copy of {model}" in result.err, contents(path)) == (1, True, MODEL)
    assert (cli("evict", model[:-1] + "_v2/").code, contents(path)) == (0, MODEL)
    assert (cli("evict", model + "*.bin").code, Path(path).parents[1].exists()) == (0, False)


@pytest.mark.slow
def test_a_copy_outlasts_the_daemon_and_its_segments(make_node, store, model):
    node = make_node()
    program = f"import tiercache\nwith tiercache.connect().local({model!r}) as path: print(path)"
    jobs = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    (path,) = {job.communicate()[0].strip() for job in jobs}
    node.stop()
    lose_data(node)
    store.clear_log()
    assert (copied(node.connect(), model), gets(store), len(copies(node))) == ((path, MODEL), [], 1)
    node.stop()
    make_node(dir=node.dir, disk_limit="0B").connect()
    assert copies(node) == []


@pytest.mark.slow
def test_copies_keep_to_the_limit_and_give_way_in_order(make_node, store, prefix, cli):
    node = make_node(ram_limit="4MiB", disk_limit="16MiB")
    models = {name: put_files(store, f"{prefix}{name}/", 5, MIB) for name in "abc"}
    put_files(store, f"{prefix}data/", 24, MIB // 2)
    cache, paths = node.connect(), {}
    with chaos.watching(node) as peaks:
        for name in "abac":
            paths[name], files = copied(cache, f"{prefix}{name}/")
            assert files == models[name]
        assert [os.path.exists(paths[name]) for name in "abc"] == [True, False, True]
        assert cli("warm", f"{prefix}data/", "--format", "files").code == 0
        assert cli("warm", f"{prefix}data/", "--format", "files", "--check").code == 0
        until(lambda: not copies(node))
    assert peaks["peak_disk_bytes"] <= 16 * MIB


@pytest.mark.slow
def test_an_unused_copy_gives_way_to_a_job(make_node, store, prefix):
    node = make_node(ram_limit="4MiB", disk_limit="16MiB")
    put_files(store, f"{prefix}model/", 10, MIB)
    put_files(store, f"{prefix}data/", 48, MIB // 4)
    path, _ = copied(node.connect(), f"{prefix}model/")
    assert Path(path).is_relative_to(node.dir)
    with Loader(tiercache.dataset(f"{prefix}data/", format="files"), 4) as loader:
        until(lambda: list(loader) and not os.path.exists(path))


@pytest.mark.parametrize(("key", "name"), [("my model é.gguf",) * 2, (".env",) * 2, ("..", "object")])
def test_one_object_keeps_its_name(node, store, prefix, key, name):
    store.put(prefix + key, b"data")
    with node.connect().local(prefix + key) as path:
        assert (Path(path).name, Path(path).read_bytes()) == (name, b"data")


@pytest.mark.slow
def test_callers_share_a_second_copy_while_the_first_ones_writer_is_frozen(make_node, store, model):
    node = make_node(metadata_ttl=600)
    node.connect().list(model)
    store.configure(down=True)
    program = f"import tiercache\nwith tiercache.connect().local({model!r}) as path: print(path)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as job:
        until(lambda: gets(store))
        with stopped(job.pid), ThreadPoolExecutor(2) as pool:
            store.configure(down=False)
            (path, files), other = pool.map(copied, [node.connect()] * 2, [model] * 2)
        assert (files, other, Path(path).is_relative_to(node.dir)) == (MODEL, (path, MODEL), True)
        assert contents(job.communicate()[0].strip()) == MODEL


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--pin", "1h")])
def test_a_copy_displaces_no_warmed_data(make_node, store, prefix, cli, flags):
    node, files = make_node(ram_limit="1MiB", disk_limit="16MiB"), put_files(store, f"{prefix}model/", 18, MIB // 2)
    put_files(store, data := f"{prefix}data/", 36, MIB // 4)
    assert cli("warm", data, *flags).code == 0
    path, found = copied(node.connect(), f"{prefix}model/")
    assert (found, Path(path).is_relative_to(node.dir)) == (files, False)
    assert cli("warm", data, "--check").code == 0


@pytest.mark.slow
def test_status_and_the_advice_of_warm_count_a_copy(make_node, store, prefix, cli):
    node = make_node(ram_limit="1MiB", disk_limit="16MiB")
    put_files(store, f"{prefix}model/", 18, MIB // 2)
    put_files(store, data := f"{prefix}data/", 36, MIB // 4)
    with node.connect().local(f"{prefix}model/"):
        assert "9.0 MiB more in local copies" in cli("status").out
        advice = json.loads(cli("warm", data, "--dry-run", "--json").out)["advice"]
        assert int(advice.removeprefix("TIERCACHE_DISK_LIMIT=").removesuffix("MiB")) > 18
    freed = json.loads(cli("warm", data, "--dry-run", "--json").out)
    assert (freed["fits"], freed["capacity_bytes"] > 14 * MIB) == (True, True)
