"""file://, and what goes through fsspec."""

import asyncio
import os
import sys
import threading
import zipfile

import pytest

import tiercache
from tests.samples import payload
from tiercache._origins import local
from tiercache._origins.base import TransientError
from tiercache._origins.threads import Threads


def names(infos, folder):
    return [info.url.removeprefix(f"file://{folder}/") for info in infos]


def test_links_are_followed_without_looping(direct, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a").write_bytes(b"data")
    for link, target in {"real/up": "..", "alias": "real", "b": "real/a", "broken": "none", "self": "self"}.items():
        (tmp_path / link).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    assert names(direct.list(f"file://{tmp_path}/"), tmp_path) == ["alias/a", "b", "real/a"]
    assert direct.read(f"file://{tmp_path}/b") == b"data"
    with pytest.raises(tiercache.NotFoundError, match="special file"):
        direct.stat(f"file://{tmp_path}/pipe")


def test_a_page_can_be_asked_for_twice(direct, tmp_path):
    keys = sorted(f"{number % 3}/{number}" for number in range(2100))
    for key in keys:
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).touch()
    assert names(direct.list(f"file://{tmp_path}/"), tmp_path) == keys
    origin, prefix = direct.origin("file://"), f"{tmp_path}/"[1:]
    token = direct.run(origin.list_page(prefix, None, None, direct.meter)).token
    for _ in range(2):
        assert (
            names(direct.run(origin.list_page(prefix, None, token, direct.meter)).objects, tmp_path) == keys[1000:2000]
        )


def test_a_write_during_a_read_is_noticed(direct, tmp_path, monkeypatch):
    path, pread = tmp_path / "a", os.pread
    path.write_bytes(b"old")
    os.utime(path, (1, 1))
    info, buffer = direct.stat(f"file://{path}"), bytearray(3)
    monkeypatch.setattr(os, "pread", lambda *arguments: path.write_bytes(b"new") and pread(*arguments))
    with pytest.raises(tiercache.ObjectChangedError):
        direct.read(info, into=buffer)
    assert not any(buffer)


def test_a_hung_mount_blocks_no_other_store_and_writes_nothing_late(direct, use, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"data")
    (web := use("http")).put("alive", b"yes")
    info, origin, buffer = direct.stat(f"file://{tmp_path}/a"), direct.origin("file://"), bytearray(4)
    mounted, read, stores = threading.Event(), local._read, direct.stores
    monkeypatch.setattr(local, "_read", lambda *arguments: mounted.wait(120) and read(*arguments))

    async def hang():
        reads = [asyncio.create_task(origin.read(info, 0, [memoryview(buffer)], direct.meter)) for _ in range(100)]
        assert (await (await stores.origin(web.root)).stat("alive", direct.meter)).size == 3
        assert await asyncio.to_thread(int) == 0
        for task in reads:
            task.cancel()
        await asyncio.wait(reads)

    try:
        direct.run(hang())
    finally:
        mounted.set()
    assert direct.read(info) == b"data"
    assert not any(buffer)


def test_a_call_that_hangs_becomes_a_retry(direct):
    stuck = threading.Event()
    with pytest.raises(TransientError, match="file:///mnt/a gave no answer"):
        direct.run(Threads(1, 0.01).run(stuck.wait, "file:///mnt/a"))
    stuck.set()


def test_a_name_that_is_not_utf8_is_named(node, tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9")).write_bytes(b"data")
    with pytest.raises(tiercache.StoreError, match=r"caf.*not UTF-8"):
        node.connect().list(f"file://{tmp_path}/")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("file://data/a", "three slashes"),
        ("file:///a\0", "NUL"),
        ("typo://a/b", "typo.*check the scheme"),
        ("ftp://me:hush@{}/a", "a password in a URL of 127"),
    ],
)
def test_bad_urls_are_refused(direct, nowhere, url, words):
    with pytest.raises(tiercache.ConfigError, match=words):
        direct.stat(url.format(nowhere))


def test_a_missing_package_is_named(direct, monkeypatch):
    monkeypatch.setitem(sys.modules, "dvc.api", None)
    with pytest.raises(tiercache.ConfigError, match="Install dvc"):
        direct.stat("dvc://data/a")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(tiercache.ConfigError, match=r"tiercache\[fsspec\]"):
        direct.stat("dvc://data/a")


def test_each_clients_fsspec_options_choose_its_filesystem(node, tmp_path, monkeypatch):
    node.connect()
    for number in range(2):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("top/deep/a", payload(number, 5_000_000))
        monkeypatch.setenv("FSSPEC_ZIP_FO", str(tmp_path / f"{number}.zip"))
        assert node.dataset("zip://top/", "files")[0] == {"__key__": "deep/a", "data": payload(number, 5_000_000)}
