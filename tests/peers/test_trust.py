"""What a daemon refuses its peers and strangers."""

import asyncio
import contextlib
import socket
import subprocess

import pytest

from benchmarks.store import Store
from tests.helpers import stored_bytes, until
from tests.peers.conftest import SECRET, read_all
from tests.ports import own_port
from tiercache._base.objects import ObjectInfo
from tiercache._base.settings import Settings
from tiercache._peers import messages
from tiercache._peers.channel import Channel, Keys

pytestmark = pytest.mark.slow


def test_a_wrong_secret_is_refused_and_counted(make_pair, files):
    asker, owner, _ = make_pair(peer_secret="another")
    assert read_all(asker, files) == files
    assert (asker.status()["peers"]["failures"]["secret"], owner.status()["peers"]["refused"]) == (1, 1)
    assert not owner.stats()["requests"]


def test_no_secret_is_sent_or_saved_and_unsigned_or_replayed_requests_are_refused(make_pair, files, store):
    asker, owner, wire = make_pair()
    assert read_all(asker, files) == files
    seen = bytes(wire.sent + wire.answered) + stored_bytes(asker)
    assert SECRET.encode() not in seen
    assert store.environment()["AWS_ACCESS_KEY_ID"].encode() not in wire.sent
    assert store.endpoint.encode() not in wire.sent
    for count, request in enumerate((b"GET /data/ HTTP/1.1\r\nHost: localhost\r\n\r\n", bytes(wire.sent)), 1):
        with socket.create_connection(("127.0.0.1", wire.port)) as connection:
            connection.sendall(request)
            until(lambda count=count: owner.status()["peers"]["refused"] == count)
    assert owner.stats()["peer"]["sent_bytes"] == sum(map(len, files.values()))


def test_a_peer_cannot_have_a_local_file_a_url_or_another_endpoint_read(make_peer, store, files, tmp_path):
    node, keys = make_peer(port := own_port(), [port]), Keys(Settings(peer_secret=SECRET))
    (tmp_path / "private").write_bytes(b"private")
    (local,), info = node.client().stat([str(tmp_path / "private")]), node.client().stat([next(iter(files))])[0]
    store.clear_log()

    async def ask(info, endpoint, root, is_for_guest=False, length=5):
        with contextlib.closing(await Channel.open("127.0.0.1", port, keys)) as channel:
            named = keys.store_id(endpoint, root)
            channel.send(messages.Read(0, named, [(info, 0, length)], "", 0, "job", "demand", None, None, is_for_guest))
            while isinstance((reply := await channel.receive())[0], messages.Working):
                pass
            return getattr(reply[0], "reason", bytes(reply[1]))

    web = ObjectInfo(f"{store.endpoint}/data/.keep", 5, "1")
    assert asyncio.run(ask(local, "file://", "file://")) == "no_access"
    assert asyncio.run(ask(web, store.endpoint, store.endpoint)) == "no_access"
    assert asyncio.run(ask(info, f"http://127.0.0.1:{own_port()}", "s3://data")) == "no_access"
    assert asyncio.run(ask(info, store.endpoint, "s3://data", is_for_guest=True)) == "no_identity"
    assert asyncio.run(ask(info, store.endpoint, "s3://data", length=info.size + 1)) == "failed"
    assert not store.log()
    assert asyncio.run(ask(info, store.endpoint, "s3://data")) == files[info.url][:5]


def test_a_peer_at_another_endpoint_is_asked_once(make_peer, files, monkeypatch):
    with Store() as other:
        with monkeypatch.context() as patch:
            for name, value in other.environment().items():
                patch.setenv(name, value)
            make_peer(port := own_port(), [port])
        asker, urls = make_peer(own_port(), [port]), list(files)
        assert read_all(asker, urls[:1]) | read_all(asker, urls[1:]) == files
        assert asker.status()["peers"]["failures"]["no_access"] == 1
        assert not other.log()


@pytest.mark.parametrize("is_trusted", [True, False])
def test_tls_hides_the_data_and_needs_a_trusted_certificate(make_pair, files, tmp_path, is_trusted):
    def certificate(name):
        key, cert = tmp_path / f"{name}.key", tmp_path / f"{name}.crt"
        command = f"openssl req -x509 -newkey ed25519 -nodes -days 1 -subj /CN={name} -keyout {key} -out {cert}"
        subprocess.run(command.split(), check=True, capture_output=True)
        return {"peer_tls_cert": str(cert), "peer_tls_key": str(key)}

    asker, _, wire = make_pair(certificate("fleet"), **({} if is_trusted else certificate("other")))
    assert read_all(asker, files) == files
    assert asker.stats()["served_reads"].get("peer", 0) == 40 * is_trusted
    assert not any(data[:64] in wire.answered or url.encode() in wire.sent for url, data in files.items())
