"""Every test runs against real processes on loopback, and sees nothing of the user's settings or keys."""

import contextlib
import gc
import itertools
import os
import random
import sys
import threading
import uuid
from types import SimpleNamespace

import pytest

from benchmarks.node import Node
from benchmarks.store import Store
from tests import launcher
from tiercache._base.identity import is_store_variable
from tiercache._cli.main import main
from tiercache._client import autostart
from tiercache._cost.ledger import total
from tiercache._origins import credentials

_REAL_LAUNCHER = autostart._LAUNCHER
_finished_prefixes = set()


def pytest_configure(config):
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or torch's idle threads spin, on cores that other tests need
    if config.pluginmanager.has_plugin("hypothesispytest"):
        from hypothesis import HealthCheck, settings

        steady = {"derandomize": True, "database": None, "deadline": None}
        settings.register_profile("steady", suppress_health_check=[HealthCheck.too_slow], **steady)
        settings.load_profile("steady")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks make millions of objects that never die, and each full collection would stop every thread."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    ranks = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if is_store_variable(name) or name.startswith("TIERCACHE_") or name in ranks:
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
        folder = tmp_path_factory.mktemp("launcher")
        patch.setattr(autostart, "_LAUNCHER", launcher.program(folder))
        patch.setattr(credentials, "run_helper", launcher.remembering(credentials.run_helper, folder))
        yield


@pytest.fixture
def real_launcher(monkeypatch):
    """This test's own daemons start exactly as a user's do, and not through `tests.launcher`."""
    monkeypatch.setattr(autostart, "_LAUNCHER", _REAL_LAUNCHER)


@pytest.fixture
def hedging(monkeypatch):
    """Hedged requests show in this test's store log and node totals.

    Every daemon hedges, and a busy machine can make any GET slow. So other tests count a GET and its hedges as one.
    """
    monkeypatch.setattr(_SharedStore, "shows_hedges", True)


@pytest.fixture(autouse=True)
def _same_start():
    """The same random numbers for each test, and no loader that an earlier one left in a cycle."""
    if any(thread.name == "tiercache-read-ahead" for thread in threading.enumerate()):
        gc.collect()
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def _without_hedges(log):
    """Fold each hedged request into the one that it repeats, which then counts as far as either got."""
    rows, latest = [], {}
    for row in log:
        request = row.operation, row.url, row.offset, row.length
        if not row.user_agent.endswith(" hedge"):
            latest[request] = len(rows)
            rows.append(row)
        elif (at := latest.get(request)) is not None:
            rows[at] = rows[at]._replace(sent_bytes=max(row.sent_bytes, rows[at].sent_bytes))
    return rows


class _Node(Node):
    def stats(self):
        entries = self.client().ledger()
        return total(row for row in entries if _SharedStore.shows_hedges or row[1].purpose != "hedge").summary()


class _SharedStore(Store):
    """A daemon may go on fetching for a test that has ended. The log and the totals leave that out."""

    shows_hedges = False

    def log(self):
        rows = [row for row in super().log() if "/".join(row.url.split("/", 4)[:4]) + "/" not in _finished_prefixes]
        return rows if self.shows_hedges else _without_hedges(rows)

    def totals(self):
        log = self.log()
        counts = {name: sum(row.operation == name for row in log) for name in ("get", "head", "list")}
        return counts | {"bytes": sum(row.sent_bytes for row in log)}


@pytest.fixture(scope="session")
def _store():
    with _SharedStore() as store:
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
    prefix = f"s3://data/{uuid.uuid4().hex[:12]}/"
    yield prefix
    _finished_prefixes.add(prefix)


@pytest.fixture(scope="session")
def _node(tmp_path_factory):
    """Its daemon starts now, so in no test's environment, and this channel keeps it from leaving when idle.

    A client would not do, since its idle channels are closed once many others have been used.
    """
    with _Node(tmp_path_factory.mktemp("node")) as node, contextlib.closing(node.client().connector.open()):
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
            node = stack.enter_context(_Node(settings.pop("dir", tmp_path / f"node{next(numbers)}"), **settings))
            for name, value in node.environment().items():
                monkeypatch.setenv(name, value)
            return node

        yield make


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the `tiercache` command in this process. An exception that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tiercache", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=end.value.code or 0, out=out, err=err)

    return run
