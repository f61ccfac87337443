import contextlib
import os

import pytest

from benchmarks.wire import Wire
from tests.ports import own_port

SECRET = "a secret that the tests share"


@pytest.fixture
def make_peer(make_node, monkeypatch):
    """Makes a running node that listens at a port, among members at other ports.

    A busy machine can make any peer slow, so it waits long for the others, unless the test is about those waits.
    """

    def make(port, members, is_patient=True, **settings):
        monkeypatch.setenv("PATIENT_PEERS", "1" * is_patient)
        peers = ",".join(f"127.0.0.1:{member}" for member in members)
        node = make_node(**{"peers": peers, "peer_listen": f"127.0.0.1:{port}", "peer_secret": SECRET} | settings)
        node.connect()
        return node

    return make


@pytest.fixture
def make_fleet(make_peer):
    def make(count, **settings):
        ports = [own_port() for _ in range(count)]
        return [make_peer(port, ports, **settings) for port in ports]

    return make


@pytest.fixture
def make_pair(make_peer):
    """Makes an asker, the peer that owns everything, and the wire between them."""
    with contextlib.ExitStack() as stack:

        def make(both=None, is_patient=True, **owners):
            wire = stack.enter_context(contextlib.closing(Wire(port := own_port(), records=True)))
            owner = make_peer(port, [wire.port], **(both or {}) | owners)
            return make_peer(own_port(), [wire.port], is_patient, **both or {}), owner, wire

        yield make


@pytest.fixture
def files(store, prefix):
    """Forty small objects, by their URLs."""
    objects = {f"{prefix}{number:02d}.bin": os.urandom(20_000 + number) for number in range(40)}
    store.put_many(objects)
    return objects


def read_all(node, objects):
    return dict(zip(objects, node.connect().read_many([(url, 0, None) for url in objects]), strict=True))
