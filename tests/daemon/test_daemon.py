"""The daemon's life, its protocol, and who can see its state."""

import contextlib
import os
import pickle
import random
import resource
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import tiercache
from tests.helpers import in_processes, stored_bytes, until, wait_until_on_disk, warnings_in, whole
from tests.samples import put_files
from tiercache._base import machine
from tiercache._client import autostart
from tiercache._client.channel import DisconnectedError
from tiercache._protocol import framing, messages, replies, sockets


def _daemon_pid():
    return tiercache.connect().client.connector.run(lambda channel: channel.daemon_pid)


def test_racing_clients_start_one_daemon(make_node, real_launcher):
    node = make_node()
    assert set(in_processes(_daemon_pid, [()] * 8)) == {node.status()["pid"]}
    assert (node.dir / "daemon.log").read_text().count("serving at") == 1


def test_a_daemon_leaves_when_idle(make_node):
    node = make_node(idle_seconds=0.1)
    node.connect().close()
    until(lambda: not (node.dir / "daemon.sock").exists())
    assert "serving at" in (node.dir / "daemon.log").read_text()


@pytest.mark.slow
def test_serve_status_and_sigterm(make_node, store, prefix):
    node, files = make_node(autostart=False), put_files(store, prefix, 5)
    command = [sys.executable, "-m", "tiercache", "serve"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            until(node.status)
            assert node.json("status")["pid"] == daemon.pid
            second = node.run("serve")
            assert (second.returncode, "already serves" in second.stderr) == (1, True)
            assert node.connect().read_many(whole(prefix, files)) == list(files.values())
        finally:
            daemon.send_signal(signal.SIGTERM)
        assert "Traceback" not in daemon.communicate()[1]
    assert daemon.returncode == 0
    assert node.stats()["origin"] == store.totals()
    assert all(data in stored_bytes(node) for data in files.values())
    result = node.run("status")
    assert (result.returncode, "tiercache serve" in result.stderr) == (1, True)


@pytest.mark.usefixtures("real_launcher")
def test_a_client_of_another_version_says_why_and_can_stop_the_daemon(
    make_node, store, prefix, monkeypatch, caplog, cli
):
    node = make_node()
    node.dir.mkdir()
    monkeypatch.setattr(autostart, "_TURN_SECONDS", 0.05)
    with autostart.turn_to_start(node.client().settings):  # as if its holder had been stopped
        node.connect()
    store.put(prefix + "a", b"data")
    with monkeypatch.context() as patch:
        patch.setattr(messages, "VERSION", 99)
        assert node.connect().read(prefix + "a") == b"data"
        (warning,) = warnings_in(caplog)
        assert "protocol 3, and this client 99: run `tiercache stop`" in warning
        node.stop()
    assert cli("stop").out == "no daemon was running\n"


@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("<I?", 3, False) + b"\xc1\xc1\xc1",
        struct.pack("<I?", 1000, True) + random.Random(0).randbytes(1000),
        framing.frame(messages.GetStatus()),
        framing.frame(replies.Done()),
    ],
    ids=["http", "not msgpack", "noise", "no greeting", "a reply"],
)
def test_garbage_is_refused_and_the_daemon_serves_on(node, garbage):
    node.connect()
    pid = node.status()["pid"]
    with node.client().connector.dial() as connection:
        connection.sendall(garbage)
        ((reply, _),) = framing.Frames(replies.REPLIES).feed(connection.recv(65536))
    assert isinstance(reply, replies.Failed)
    assert node.status()["pid"] == pid


def test_a_failure_that_nobody_waits_for_answers_no_other_request(node):
    with contextlib.closing(node.connect().client.connector.open()) as channel:
        channel.send(messages.Begin())
        channel.send(messages.Expect(messages.Target(b"odd", table=7), 0, 0))
        assert channel.call(messages.GetStatus(), replies.Status).facts["pid"]
        channel.send(messages.Release())
        with pytest.raises(DisconnectedError):
            channel.call(messages.GetStatus(), replies.Status)


_OTHER_PROGRAM = """
import socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("other")
listener.listen()
print(flush=True)
kept = []
while True:
    kept.append(listener.accept()[0])
    kept[-1].send(b"HTTP/1.1 400 Bad Request")
"""


def test_stop_leaves_another_program_alone(node, tmp_path):
    with subprocess.Popen([sys.executable, "-c", _OTHER_PROGRAM], stdout=subprocess.PIPE, cwd=tmp_path) as other:
        try:
            other.stdout.readline()
            with pytest.raises(tiercache.DaemonError):
                tiercache.Cache({"socket": tmp_path / "other"}).client.stop_daemon()
            assert other.poll() is None
        finally:
            other.kill()


def test_credentials_go_to_no_other_users_socket(node, monkeypatch):
    node.connect()
    monkeypatch.setattr(sockets, "peer", lambda connection: sockets.Peer(1, os.geteuid() + 1, frozenset()))
    with pytest.raises(tiercache.DaemonError, match="belongs to another user"):
        node.client().connector.find()


def test_a_network_filesystem_is_refused(make_node, tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\nserver:/x {tmp_path} nfs4 rw 0 0\n")
    monkeypatch.setattr(machine.network_filesystem, "__defaults__", (tmp_path / "mounts",))
    with pytest.raises(tiercache.ConfigError, match=r"network filesystem \(nfs4\).*TIERCACHE_DIR"):
        make_node().connect()


def test_a_directory_that_is_a_file_is_refused(make_node, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tiercache.ConfigError, match="TIERCACHE_DIR"):
        make_node(dir=tmp_path / "file").connect()
    assert (tmp_path / "file").read_text() == "mine"


def test_state_is_private_and_holds_no_secret(make_node, real_launcher, store, prefix, monkeypatch, caplog):
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WANDB_API_KEY", "HF_TOKEN", "DB_PASSWORD"):
        monkeypatch.setenv(name, "hush-hush")
    node, files = make_node(), put_files(store, prefix, 3)
    node.dir.mkdir(mode=0o755)
    cache = node.connect()
    data = tiercache.dataset(prefix, format="files", cache=cache)
    assert data[0]["data"] == files["00000.dat"]
    store.configure(denied=[prefix])
    with pytest.raises(tiercache.AccessError) as refusal:
        cache.read(prefix + "00002.dat")
    wait_until_on_disk(node, 1000)
    status = node.status()
    seen = [pickle.dumps((cache, data)), Path(f"/proc/{status['pid']}/environ").read_bytes()]
    seen += [f"{refusal.value} {cache!r} {status} {caplog.text}".encode()]
    assert not stat.S_IMODE((node.dir / "daemon.sock").stat().st_mode) & 0o077
    node.stop()
    assert not [text for text in [*seen, stored_bytes(node)] if b"hush-hush" in text]
    assert not [path for path in node.dir.rglob("*") if path.stat().st_mode & 0o077]


_CRAMPED_JOB = """
import resource, sys, tiercache
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
cache = tiercache.connect()
reads = [(info.url, 0, None) for info in cache.list(sys.argv[1])]
print(sum(map(len, cache.read_many(reads))))
for url, _, _ in reads[:300]:
    with cache.open(url) as file:
        file.read()
"""


@pytest.mark.slow
def test_256_descriptors_and_a_200_character_path(make_node, store, prefix, tmp_path):
    node = make_node(dir=tmp_path / ("d" * 100) / ("é" * 100))
    put_files(store, prefix, 1000, 100)
    store.configure(latency_seconds=0.01)
    job = subprocess.run([sys.executable, "-c", _CRAMPED_JOB, prefix], capture_output=True, text=True)
    assert job.stdout == "100000\n"
    assert [line for line in job.stderr.splitlines() if line and not line.startswith("listing ")] == []
    assert psutil.Process(node.status()["pid"]).rlimit(resource.RLIMIT_NOFILE) == (256, 256)
