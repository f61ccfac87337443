"""A job outlives its daemon."""

import multiprocessing

import pytest

import tiercache
from tests.helpers import KIB, arenas, in_processes, stopped, until, warnings_in
from tests.samples import put_files
from tiercache._client import channel, connector

Loader = pytest.importorskip("tiercache_adapters.torch").Loader


@pytest.fixture(autouse=True)
def _eager_to_return(monkeypatch):
    monkeypatch.setattr(connector, "_PROBE_EVERY_SECONDS", 0.3)


def epoch(loader, interruption=lambda: None):
    loader.set_epoch(0)
    samples = []
    for step, batch in enumerate(loader):
        samples += zip(batch["__key__"], batch["data"], strict=True)
        if step == 2:
            interruption()
    return samples


def is_on_daemon(cache):
    return cache.client.connect()


@pytest.mark.slow
def test_a_daemon_killed_or_hung_mid_epoch_changes_no_sample(make_node, store, prefix, caplog, monkeypatch):
    node, files = make_node(ram_limit="4MiB"), put_files(store, prefix, 160, 100 * KIB)
    others, cache = arenas(), node.connect()
    idle = node.connect()
    data = tiercache.dataset(prefix, format="files", cache=cache)
    with Loader(data, batch_size=4, shuffle=True) as loader:
        first_pid = node.status()["pid"]
        samples = epoch(loader, node.kill)
    assert sorted(samples) == list(files.items())
    pid = node.status()["pid"]
    assert pid != first_pid
    assert not warnings_in(caplog)
    assert cache.read(prefix + "00001.dat") == files["00001.dat"]
    assert len(arenas() - others) == 1, "an idle client has let go of the dead daemon's memory"

    monkeypatch.setattr(channel, "SILENCE_SECONDS", 1.0)
    pause = stopped(pid)
    try:
        with Loader(data, batch_size=4, shuffle=True) as loader:
            assert epoch(loader, pause.__enter__) == samples
            assert idle.read(prefix + "00001.dat") == files["00001.dat"]
    finally:
        pause.__exit__(None, None, None)
    # The daemon may have been stopped while it had locked the ledger, which gives a warning of its own.
    assert ["does not answer" in text for text in warnings_in(caplog) if "ledger" not in text] == [True]
    until(lambda: is_on_daemon(cache))


@pytest.mark.slow
def test_without_autostart_a_job_reads_by_itself_and_returns(make_node, store, prefix, caplog):
    node, files = make_node(ram_limit="4MiB"), put_files(store, prefix, 160, 100 * KIB)
    others = arenas()
    node.connect().close()
    cache = node.connect(autostart=False)
    with Loader(tiercache.dataset(prefix, format="files", cache=cache), batch_size=4, shuffle=True) as loader:
        assert sorted(epoch(loader, node.kill)) == list(files.items())
    assert node.status() is None
    assert ["TIERCACHE_AUTOSTART is off" in text for text in warnings_in(caplog)] == [True]

    def counted():
        return node.stats()["served_bytes"]["origin"]

    until(lambda: counted() >= 100 * 100 * KIB)
    own = arenas() - others
    node.connect().close()
    until(lambda: is_on_daemon(cache))
    until(lambda: not own & arenas())
    assert cache.read(prefix + "00001.dat") == files["00001.dat"]
    assert len(warnings_in(caplog)) == 1


def _read_file(cache, url):
    """The reads of a file that reads ahead are written to the ledger only at the worker's exit."""
    with cache.open(url) as file:
        while file.read(100 * KIB):
            pass


def test_workers_own_reads_reach_the_ledger(make_node, store, prefix):
    node, files = make_node(autostart=False), put_files(store, prefix, 4, 600 * KIB)
    cache = tiercache.Cache(node.settings | {"endpoint_url": store.endpoint})
    urls = [prefix + key for key in files]
    assert in_processes(tiercache.Cache.read, [(cache, url) for url in urls[:2]]) == list(files.values())[:2]
    worker = multiprocessing.get_context("fork").Process(target=_read_file, args=(cache, urls[2]))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert node.stats()["origin"] == store.totals()


def test_a_command_never_falls_back(make_node):
    with pytest.raises(tiercache.DaemonError, match="TIERCACHE_AUTOSTART is off"):
        make_node(autostart=False).client().require_daemon()


def test_a_fault_in_the_engine_is_retried_and_then_named(make_node, store, prefix, monkeypatch):
    from tiercache._engine.catalog import Catalog

    describe, faults = Catalog.describe, [OSError(24, "Too many open files")] * 2

    async def faulty(*arguments):
        if faults:
            raise faults.pop()
        return await describe(*arguments)

    monkeypatch.setattr(Catalog, "describe", faulty)
    store.put(prefix + "a", b"data")
    cache = make_node().connect(in_process=True)
    assert cache.read(prefix + "a") == b"data"
    faults += [OSError(24, "Too many open files")] * 100
    with pytest.raises(tiercache.DaemonError, match="Too many open files"):
        cache.read(prefix + "a")
