"""A store that misbehaves over TLS, read by fetch workers and by an engine on asyncio's own loop."""

import contextlib
import socket
import struct
import threading

import pytest
import trustme

import tiercache
from benchmarks.store import Store
from tests.helpers import whole
from tests.ports import own_port
from tests.samples import put_files


@pytest.fixture(scope="module")
def secure():
    authority = trustme.CA()
    with (
        authority.cert_pem.tempfile() as bundle,
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
        Store(certificate=certificate) as store,
    ):
        yield store, bundle


@pytest.mark.parametrize("in_process", [False, True])
def test_503s_and_cuts_change_no_byte(secure, crewed, prefix, tmp_path, monkeypatch, in_process):
    store, bundle = secure
    monkeypatch.setenv("AWS_CA_BUNDLE", bundle)
    files = put_files(store, prefix, 12, 300_000) | put_files(store, prefix, 6, 1)
    store.reset()
    place = {"in_process": True, "dir": tmp_path} if in_process else crewed.settings
    with tiercache.connect(endpoint_url=store.endpoint, **place) as cache:
        assert len(cache.list(prefix)) == len(files)
        store.configure(error_share=0.2, cut_share=0.3, seed=1)
        assert cache.read_many(whole(prefix, files)) == list(files.values())


def test_a_server_that_resets_every_handshake_is_named(crewed):
    def reset():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.create_server(("127.0.0.1", port := own_port())) as listener:
        threading.Thread(target=reset, daemon=True).start()
        with pytest.raises(tiercache.StoreError, match=f"cannot connect to 127.0.0.1:{port}"):
            crewed.connect(retry_seconds=0.2).read(f"https://127.0.0.1:{port}/a")
        listener.shutdown(socket.SHUT_RDWR)
