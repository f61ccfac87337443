"""Derived data through a daemon: made once for the node, and right whatever happens to the cache or the maker."""

import multiprocessing
import os
import signal
import time

import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets
from tests.formats.shards import Inflations, epoch_of, put_compressed
from tiercache._base.ranges import Ranges
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._formats.reading import derived
from tiercache._tools.selecting import selected
from tiercache_adapters.numpy import Loader

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture
def inflations(monkeypatch, tmp_path):
    return Inflations(monkeypatch, tmp_path / "count")


def cold(store, prefix, inflations):
    """An indexed dataset of which the cache has nothing."""
    data = tiercache.dataset(prefix)
    data.cache.client.evict(selected(data.cache, [prefix]))
    inflations.take()
    store.clear_log()
    return data


def test_processes_and_restarts_share_one_inflation(make_node, store, prefix, inflations, cli):
    node = make_node()
    samples, stored_bytes = put_compressed(store, prefix, 6, 20)
    data = cold(store, prefix, inflations)
    inflations.before = lambda: time.sleep(0.05)

    def read():
        assert everything(data) == samples

    readers = [FORK.Process(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0] * 3
    assert (inflations.take(), fetched_bytes(store)) == (6, stored_bytes)
    node.stop()
    store.clear_log()
    assert everything(data) == samples
    assert (inflations.take(), gets(store)) == (0, [])
    assert cli("evict", prefix).code == 0
    assert everything(data) == samples
    assert (inflations.take(), fetched_bytes(store)) == (6, stored_bytes)


def test_the_ledger_counts_a_miss_and_then_a_hit(make_node, store, prefix, inflations):
    node = make_node(disk_limit=0)
    samples, stored_bytes = put_compressed(store, prefix, 6, 20)
    data = cold(store, prefix, inflations)
    with Loader(data, 8, shuffle=True) as loader:
        assert epoch_of(loader) == epoch_of(loader) == samples
    stats = node.stats()
    assert stats["origin"]["bytes"] == stored_bytes + fetched_bytes(store) == 2 * stored_bytes
    assert stats["served_bytes"] == {"origin": 120_000, "ram": 120_000, "disk": 0}
    cold(store, prefix, inflations)
    assert data[0] == data[0] == samples[0]
    assert node.stats()["served_bytes"] == {"origin": 121_000, "ram": 121_000, "disk": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits",
    [{"ram_limit": "4MiB", "disk_limit": 0}, {"ram_limit": "1MiB", "disk_limit": "5MiB"}],
    ids=["RAM only", "disk"],
)
def test_a_small_cache_holds_the_window(make_node, store, prefix, inflations, caplog, monkeypatch, limits):
    """Four lanes use one shard each at a time, of 32 shards that are twice the cache."""
    monkeypatch.setattr("tiercache._order.lanes._WINDOW_RUNS", 4)
    make_node(**limits)
    samples, stored_bytes = put_compressed(store, prefix, 32, 16, size=20_000)
    data = cold(store, prefix, inflations)
    with Loader(data, 4, shuffle=True, steps=128) as loader:
        assert epoch_of(loader) == samples
    assert (inflations.take(), fetched_bytes(store)) == (32, stored_bytes)
    assert "cannot hold" not in caplog.text


def test_blocks_larger_than_the_cache_still_load(make_node, store, prefix, inflations, caplog, monkeypatch):
    make_node(ram_limit="1MiB", disk_limit=0)
    samples, _ = put_compressed(store, prefix, 2, 60, size=20_000)
    data = cold(store, prefix, inflations)
    with Loader(data, 8, shuffle=True) as loader:
        assert epoch_of(loader) == samples
        assert (loader.report()["served_bytes"], loader.report()["hit_rate"]) == (120 * 20_000, 0)
    assert (inflations.take(), caplog.text.count("cannot hold the decoded blocks")) == (2, 1)
    monkeypatch.setattr(derived, "OWN_BYTES", 0)
    assert everything(tiercache.dataset(prefix)) == samples


def test_a_killed_maker_s_claim_passes_on(node, store, prefix, inflations):
    samples, _ = put_compressed(store, prefix, 1, 20)
    data = cold(store, prefix, inflations)
    has_claimed = FORK.Event()

    def die_making():
        inflations.before = lambda: (has_claimed.set(), time.sleep(0.2), os.kill(os.getpid(), signal.SIGKILL))
        data[0]

    maker = FORK.Process(target=die_making)
    maker.start()
    assert has_claimed.wait(60)
    assert everything(data) == samples
    maker.join()
    assert (maker.exitcode, inflations.take()) == (-signal.SIGKILL, 2)


def test_a_daemon_killed_during_the_making_costs_nothing_more(make_node, store, prefix, inflations):
    node = make_node()
    samples, _ = put_compressed(store, prefix, 1, 20)
    data = cold(store, prefix, inflations)
    inflations.before = node.kill
    with Loader(data, 4, shuffle=True) as loader:
        assert epoch_of(loader) == samples
    assert inflations.take() == 1


def test_a_range_beyond_its_block_is_an_error(node, store, prefix):
    put_compressed(store, prefix, 1, 2)
    data = tiercache.dataset(prefix)
    beyond = Wanted(data.manifest.table, Ranges.of([0], [10_000], [1000]))
    with pytest.raises(tiercache.DatasetError, match=r"000\.tar\.gz decodes to 10240 bytes"):
        data.format.inflating(data.read_now)(beyond, Slices())
