import asyncio
import contextlib
import os
import socket
import ssl
import uuid

import pytest
import trustme
import uvloop

from tests.origins import fakes, servers
from tests.origins.direct import Direct
from tests.origins.hub import Hub
from tests.origins.servers import Place


@pytest.fixture(scope="session")
def nowhere():
    """An address of our own that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _own_home(_isolated, nowhere, tmp_path_factory, monkeypatch):
    """No tool finds the user's logins. A request for any other host goes to a proxy that is not there."""
    home = tmp_path_factory.getbasetemp() / "empty-home"
    home.mkdir(exist_ok=True)
    for name, value in {
        "HOME": str(home),
        "http_proxy": f"http://{nowhere}",
        "https_proxy": f"http://{nowhere}",
        "no_proxy": "127.0.0.1,localhost",
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
    }.items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def _gcs_fake(folder):
    with fakes.Server(bucket := fakes.Gcs()) as server:
        yield Place("gs://data", bucket.put, {"STORAGE_EMULATOR_HOST": server.url}, server)


@contextlib.contextmanager
def _http(folder):
    with fakes.Server(site := fakes.Site()) as server:
        yield Place(server.url, site.put, client=server)


@contextlib.contextmanager
def _hub(folder):
    with Hub() as hub:
        hub.page_entries = 1000
        hub.commit(name := "datasets/acme/data", {})
        yield Place(f"hf://{name}", lambda key, data: hub.commit(name, {key: data}), {"HF_ENDPOINT": hub.url}, hub)


def _folder(scheme):
    @contextlib.contextmanager
    def start(folder):
        def put(key, data):
            path = folder / key
            before = path.stat().st_mtime_ns if path.exists() else 0
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, ns=(0, max(path.stat().st_mtime_ns, before + 10**9)))  # file clocks are coarse

        yield Place(f"{scheme}://{folder}", put)

    return start


PLACES = {
    "moto": servers.moto,
    "minio": servers.minio,
    "gcs_emulator": servers.gcs_emulator,
    "gcs_fake": _gcs_fake,
    "azurite": servers.azurite,
    "hub": _hub,
    "http": _http,
    "file": _folder("file"),
    "fsspec": _folder("local"),
}


@pytest.fixture(scope="session")
def _places(tmp_path_factory):
    started = {}
    with contextlib.ExitStack() as stack:

        def get(name):
            if name not in started:
                started[name] = stack.enter_context(PLACES[name](tmp_path_factory.mktemp(name)))
            return started[name]

        yield get


@pytest.fixture
def use(_places, monkeypatch):
    """Starts the named server if need be, and makes the environment name it and no other."""

    def use(name):
        place = _places(name)
        for variable, value in place.environment.items():
            monkeypatch.setenv(variable, value)
        return place

    return use


@pytest.fixture
def folder():
    """A key prefix that no other test uses."""
    return f"{uuid.uuid4().hex[:12]}/"


@pytest.fixture(scope="session")
def _direct():
    opened = {}
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner, opened
        for stores in opened.values():
            stores.close()


@pytest.fixture
def direct(_direct):
    return Direct(*_direct)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda answer, tls=None: stack.enter_context(fakes.Server(answer, tls))


class Authority:
    def __init__(self, folder):
        self._authority, self.bundle = trustme.CA(), str(folder / "ca.pem")
        self._authority.cert_pem.write_to_path(self.bundle)

    def server(self, name="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(name).configure_cert(context)
        return context


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))
