"""Listings and tables leave nothing behind in the daemon, and large ones take no memory on either side."""

import os
import tempfile
from pathlib import Path

import pytest

import tiercache
from benchmarks.endurance import footprint
from benchmarks.store.invented import CONTENT, key_of
from tests.helpers import MIB, open_files, until
from tests.samples import put_files
from tiercache._base import arrayfile, objects
from tiercache._base.arrayfile import ArrayContents
from tiercache._client import spilling

LARGE_KEYS = 40_000  # their table is just over `arrayfile.LARGE_BYTES`


def files_held(pid):
    """Connections to the store come and go, so sockets are left out."""
    return sum(name.startswith("/memfd:") or "/shelf/" in name for name, _ in open_files(pid))


def test_commands_and_jobs_leave_no_memory_files_or_descriptors(make_node, store, prefix, cli):
    node = make_node()
    put_files(store, prefix, 20)
    node.connect().list(prefix + "nothing")
    pid = node.status()["pid"]
    before = footprint(pid).memory_files, files_held(pid)
    for _ in range(3):
        assert "is cached" in cli("warm", "--check", prefix).out
        with node.connect() as cache:
            assert len(tiercache.dataset(prefix, "files", cache=cache)[3]["data"]) == 1000
        assert cli("evict", prefix).code == 0
    until(lambda: (footprint(pid).memory_files, files_held(pid)) == before, 30)


def test_a_client_that_stays_keeps_no_tables_of_the_datasets_that_it_has_dropped(node, store, prefix):
    cache, maps, counts = node.connect(), Path(f"/proc/{node.status()['pid']}/maps"), []
    for number in range(8):
        store.put(prefix + "a", bytes([number]))
        assert tiercache.dataset(prefix, "files", cache=cache)[0]["data"] == bytes([number])
        counts.append(sum("/shelf/" in line or "tiercache-blob" in line for line in maps.read_text().splitlines()))
    assert counts[-1] <= counts[1] + 2


def test_a_large_listing_and_manifest_lie_on_the_disk_tier_and_give_their_room_back(make_node, store, cli, tmp_path):
    node, url = make_node(disk_limit="64MiB"), store.invent("large", LARGE_KEYS)
    own_bytes = footprint(os.getpid()).memory_files
    with node.connect() as cache:
        data, pid = (
            tiercache.dataset([url + "class-00000/", url + "class-0000[1-9]/"], cache=cache),
            node.status()["pid"],
        )
        assert data[LARGE_KEYS - 1] == {"__key__": key_of(LARGE_KEYS - 1), "image": CONTENT, "label": 3}
        data.save(tmp_path / "large.tiercache")
        saved = tiercache.dataset(tmp_path / "large.tiercache", cache=cache)
        assert saved[0]["image"] == CONTENT
        assert max(footprint(pid).memory_files, footprint(os.getpid()).memory_files - own_bytes) < MIB
        assert 8 * MIB < node.disk_bytes() <= 64 * MIB
    del data, saved
    assert cli("evict", "--all").code == 0
    until(lambda: node.disk_bytes() < MIB and files_held(pid) == 1, 30)


@pytest.mark.parametrize("in_process", [False, True])
def test_without_a_disk_tier_a_large_table_goes_to_the_temporary_folder(make_node, in_process):
    node, data = make_node(disk_limit="0"), os.urandom(5 * MIB)
    with node.connect(in_process=in_process).client.opening():
        fd = arrayfile.written(ArrayContents(len(data), lambda: [(0, data)]))
    with open(fd, "rb") as file:
        assert file.read() == data
        assert os.readlink(f"/proc/self/fd/{fd}").startswith(tempfile.gettempdir())
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(fd, b"x")


def test_a_table_of_signed_urls_is_never_spilled(node, store, prefix, monkeypatch):
    put_files(store, prefix, 2)
    urls = [f"{store.endpoint}/{prefix[5:]}0000{number}.dat" for number in range(2)]
    sent, send = [], spilling._send
    monkeypatch.setattr(spilling, "_send", lambda *arguments: sent.append(1) or send(*arguments))
    for module in (arrayfile, objects):
        monkeypatch.setattr(module, "LARGE_BYTES", 0)
    assert (len(tiercache.dataset([url + "?token=hush" for url in urls], "files")), sent) == (2, [])
    assert len(tiercache.dataset(urls, "files")) == 2
    assert sent


def test_a_jobs_connections_to_the_store_close_when_it_leaves(make_node, store, prefix):
    node, files = make_node(), put_files(store, prefix, 60)
    store.configure(latency_seconds=0.05)
    with node.connect() as cache:
        cache.list(prefix)
        pid = node.status()["pid"]
        before = footprint(pid).descriptors
        cache.read_many([(prefix + key, 0, None) for key in files])
    until(lambda: footprint(pid).descriptors <= before + 8, 10)  # without that, idle connections last 15 s
