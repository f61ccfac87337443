"""Every test runs against real processes on loopback, and sees nothing of the user's settings or keys."""

import contextlib
import itertools
import os
import uuid

import pytest

from benchmarks.node import Node
from benchmarks.store import Store
from tiercache._base.identity import is_store_variable


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    launcher = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if is_store_variable(name) or name.startswith("TIERCACHE_") or name in launcher:
                patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "AWS_CONFIG_FILE": home / "config",
            "AWS_SHARED_CREDENTIALS_FILE": home / "credentials",
            "NETRC": home / "netrc",
            "XDG_CONFIG_HOME": home,
            "XDG_CACHE_HOME": home,
            "GLOO_SOCKET_IFNAME": "lo",
        }.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="session")
def _store():
    with Store() as store:
        yield store


@pytest.fixture
def store(_store, monkeypatch):
    """The S3 server that logs requests and injects faults. The environment points at it."""
    _store.reset()
    for name, value in _store.environment().items():
        monkeypatch.setenv(name, value)
    _store.put("s3://data/.keep", b"")
    return _store


@pytest.fixture
def prefix():
    """A place in the store that no other test uses."""
    return f"s3://data/{uuid.uuid4().hex[:12]}/"


@pytest.fixture(scope="session")
def _node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node"), idle_seconds=300) as node:
        yield node


@pytest.fixture
def node(_node, store, monkeypatch):
    """A roomy node that tests share, and that `tiercache.connect()` finds. Do not stop it or read its totals."""
    for name, value in _node.environment().items():
        monkeypatch.setenv(name, value)
    return _node


@pytest.fixture
def make_node(store, tmp_path, monkeypatch):
    """Makes nodes of the test's own, with any settings. `tiercache.connect()` finds the latest."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(**settings):
            node = stack.enter_context(Node(settings.pop("dir", tmp_path / f"node{next(numbers)}"), **settings))
            for name, value in node.environment().items():
                monkeypatch.setenv(name, value)
            return node

        yield make
