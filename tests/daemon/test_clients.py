"""Clients are told apart without pids, and one that is frozen holds nobody up."""

import socket
import subprocess
import threading

import pytest

from benchmarks.frozen import UNSHARE, compressed_shard, opening, serving
from tests.formats.shards import Inflations
from tests.helpers import stopped, until, warnings_in
from tiercache._daemon import claims
from tiercache._protocol import framing, messages


@pytest.mark.slow
def test_a_frozen_client_in_another_pid_namespace_loses_its_claim_and_still_finishes(make_node, store, prefix):
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user cannot make pid namespaces")
    store.put(url := prefix + "0.tar.gz", compressed_shard(3))
    with serving(node := make_node(), UNSHARE), opening(node, url) as job:
        assert node.status()["clients"] == 2
        with stopped(job.pid):
            assert node.dataset(url).keys == ["0", "1", "2"]
        assert job.communicate("\n")[0] == "3\n"


@pytest.mark.slow
def test_a_slow_client_keeps_its_claim(node, store, prefix, monkeypatch, tmp_path):
    store.put(url := prefix + "0.tar.gz", compressed_shard(3))
    inflations = Inflations(monkeypatch, tmp_path / "inflations")
    with opening(node, url) as job:
        threading.Timer(claims.FROZEN_SECONDS + 2, job.stdin.close).start()
        assert node.dataset(url).keys == ["0", "1", "2"]
        assert job.wait() == 0
    assert inflations.take() == 0


def test_a_client_that_leaves_with_a_reply_unread_and_a_request_unserved_is_forgotten(make_node):
    node = make_node()
    with node.connect(), socket.socket(socket.AF_UNIX) as leaver:
        before = node.status()
        leaver.connect(before["socket"])
        leaver.sendall(hello := framing.frame(messages.Hello(messages.VERSION), False))
        assert leaver.recv(1)
        assert node.status()["clients"] == before["clients"] + 1
        with stopped(before["pid"]):
            leaver.sendall(hello[:2])
            leaver.close()
        until(lambda: node.status()["clients"] == before["clients"])


def test_a_client_that_asks_for_other_limits_is_told(node, caplog):
    node.connect()
    node.connect(ram_limit=None, disk_limit="1024MiB")
    assert warnings_in(caplog) == []
    node.connect(ram_limit="3GiB", disk_limit="0B")
    ram, disk = warnings_in(caplog)
    assert "TIERCACHE_RAM_LIMIT is 3.0 GiB here, but the running daemon keeps its limit of 256.0 MiB" in ram
    assert "TIERCACHE_DISK_LIMIT is 0 B here" in disk
    assert "run `tiercache stop`" in disk
