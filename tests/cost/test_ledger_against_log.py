"""The ledger equals the store's log, and outlives the daemon and the cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercache
from tests.helpers import gets, until
from tests.samples import put_files, put_shards
from tiercache._cost.ledger import LedgerFile, total
from tiercache._cost.rollup import grouped
from tiercache_adapters.torch import Loader


def by_purpose(node, job):
    entries = [entry for entry in node.client().ledger() if entry[1].job == job]
    return grouped(entries, lambda day, account: account.purpose)


def test_faults_and_hedges_are_all_counted(store, prefix, make_node, hedging):
    node, folders = make_node(job=prefix, disk_limit=0), (f"{prefix}{number}/" for number in itertools.count())
    put_files(store, faulty := next(folders), 200, 100_000)
    store.configure(error_share=0.1, cut_share=0.1, seed=1)
    with Loader(node.dataset(faulty, "files"), 50, shuffle=True) as loader:
        assert len(list(loader)) == 4
    store.configure(error_share=0, cut_share=0)

    def stall_one_among_quick_ones():
        folder, cache = next(folders), node.connect()
        *quick, stalled = (folder + key for key in put_files(store, folder, 50, 100_000))
        cache.list(folder)
        for url in quick:
            cache.read(url)
        store.configure(stall_share=1, stall_seconds=600)
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(cache.read, stalled)
            until(lambda: gets(store)[-1].url == stalled)
            store.configure(stall_share=0)
            reading.result()
        return "hedge" in by_purpose(node, prefix)

    until(stall_one_among_quick_ones)
    node.stop()
    used, counted = by_purpose(node, prefix), node.stats()["origin"]
    assert any(request.status == 503 for request in gets(store))
    assert any(0 < request.sent_bytes < request.length for request in gets(store))
    assert min(used["retry"].get, used["hedge"].get) > 0
    until(lambda: store.totals()["get"] >= counted["get"])  # the store may not have read an abandoned one yet
    assert sum(request.user_agent.endswith(" hedge") for request in store.log()) == used["hedge"].get
    logged = store.totals()
    assert 0 <= logged.pop("bytes") - counted.pop("bytes") <= used["hedge"].get * 100_000
    assert counted == logged


def test_cut_bodies_and_503s_leave_the_very_same_bytes(store, prefix, node):
    files = put_files(store, prefix, 25, 20_000)
    cache = node.connect(job=prefix)
    store.configure(error_share=0.2, cut_share=0.3, seed=1)
    assert cache.read_many([(prefix + key, 0, None) for key in files]) == list(files.values())
    used = by_purpose(node, prefix)
    assert used["retry"].get > 0
    assert total((None, None, usage) for usage in used.values()).summary()["origin"] == store.totals()
    billed = sum(request.status != 503 for request in store.log())
    assert sum(usage.cost_usd for usage in used.values()) == pytest.approx(billed * 0.0004 / 1000)


def test_each_purpose_has_its_row_and_the_job_is_in_the_user_agent(store, prefix, node, cli):
    put_shards(store, prefix + "tar/", [5, 5])
    put_files(store, prefix + "files/", 4)
    store.put(prefix + "one", b"x" * 10)
    job = prefix.split("/")[-2]
    cache = node.connect(job=job)
    cache.read(prefix + "one")
    tiercache.dataset(prefix + "tar/", cache=cache).save(prefix + "manifest.tiercache")
    assert cli("warm", prefix + "files/", "--job", job).code == 0
    used = by_purpose(node, job)
    assert {name: usage.get for name, usage in used.items()} == {"demand": 1, "indexing": 2, "warm": 4, "listing": 0}
    assert used["indexing"].put == 1
    assert sum(usage.requests for usage in used.values()) == len(store.log())
    assert all(f"job/{job}" in request.user_agent for request in store.log())


def test_a_prefetched_miss_is_a_miss_and_the_next_epoch_hits(store, prefix, node):
    put_files(store, prefix, 40)
    with Loader(node.dataset(prefix, "files"), 8, shuffle=True, job=prefix) as loader:
        assert len(list(loader)) == 5
        used = by_purpose(node, prefix)
        assert used["prefetch"].get > 0
        assert used["demand"].summary()["served_bytes"] == {"ram": 0, "disk": 0, "origin": 40_000}
        assert len(list(loader)) == 5
    served = by_purpose(node, prefix)["demand"].summary()
    assert served["served_bytes"] == {"ram": 40_000, "disk": 0, "origin": 40_000}
    assert served["baseline_usd"] == pytest.approx(80 * 0.0004 / 1000)


def test_prefetched_bytes_that_nobody_read_are_counted(store, prefix, node):
    put_files(store, prefix, 200)
    with Loader(node.dataset(prefix, "files"), 2, job=prefix) as loader:
        next(iter(loader))
        until(lambda: store.totals()["bytes"] == 200_000 == sum(u.bytes for u in by_purpose(node, prefix).values()))
    until(lambda: by_purpose(node, prefix)["prefetch"].unread_bytes)
    used = by_purpose(node, prefix)
    assert used["prefetch"].unread_bytes == 200_000 - used["demand"].origin_bytes


def test_it_survives_a_restart_an_eviction_and_a_kill(store, prefix, make_node, cli):
    node, reads = make_node(), [(prefix + key, 0, None) for key in put_files(store, prefix, 10)]
    node.connect().read_many(reads)
    node.stop()
    assert node.stats()["origin"] == store.totals()

    cache = node.connect()
    cache.read_many(reads)
    cache.read_many(reads)
    assert node.stats()["served_bytes"] == {"ram": 10_000, "disk": 10_000, "origin": 10_000}

    assert cli("evict", "--all").code == 0
    cache.read_many(reads)
    until(lambda: total(LedgerFile(node.dir).entries()).summary()["origin"] == store.totals())  # with nobody asking
    node.kill()
    assert node.stats()["origin"] == store.totals()
    assert store.totals()["get"] == 20
