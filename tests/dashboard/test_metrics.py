"""The metrics, and the figures behind the page, against the ledger and the store's log."""

import uuid

import pytest

import tiercache
from tests.dashboard.web import eventually, get, report_waits, scrape, state, url_of
from tests.end_to_end.deploy.programs import passes
from tests.samples import put_files
from tiercache._dashboard.metrics import MAX_JOBS

ODD_NAME = 'a"b\\c\n} 1\nforged_total{x="é'


def test_metrics_equal_the_stores_log_and_survive_a_restart(make_node, store, prefix):
    node, files = make_node(), put_files(store, prefix, 5)
    cache = node.connect()
    for key in [*files, *files]:
        cache.read(prefix + key)
    url = url_of(node)
    metrics, stats, logged = scrape(url), node.stats(), store.totals()
    for operation in ("get", "head", "list"):
        assert metrics["tiercache_origin_requests_total", operation] == logged[operation]
    assert metrics["tiercache_origin_bytes_total",] == 5000
    assert [metrics["tiercache_served_bytes_total", tier] for tier in ("ram", "disk", "origin")] == [5000, 0, 5000]
    assert metrics["tiercache_served_reads_total", "ram"] == 5
    assert metrics["tiercache_cost_usd_total",] == pytest.approx(stats["cost_usd"])
    assert metrics["tiercache_baseline_usd_total",] == pytest.approx(stats["saved_usd"] + stats["cost_usd"])
    assert metrics["tiercache_tier_limit_bytes", "ram"] == 256 << 20
    assert all(
        name.startswith("tiercache_") and name.endswith(("_total", "_bytes", "_seconds")) for name, *_ in metrics
    )
    assert prefix not in get(url, "/metrics").text

    node.stop()
    url = url_of(node)
    assert scrape(url)["tiercache_origin_bytes_total",] == 5000
    assert not any(state(url)["history"]["rates"]["bytes"]), "an earlier daemon's reads are not throughput"


def test_job_labels_are_bounded_and_stay_text(node):
    url = url_of(node)
    for number in range(MAX_JOBS + 5):
        report_waits(node, f"job-{number}", 1.0, store=0.5)
    report_waits(node, ODD_NAME, 8.0, decode=2.0, invented=1.0)
    metrics = scrape(url)
    assert metrics["tiercache_job_wait_seconds_total", "decode", ODD_NAME] == 2
    assert len({key[-1] for key in metrics if key[0].startswith("tiercache_job_")}) == MAX_JOBS
    assert not any("forged_total" in key or "invented" in key for key in metrics)


def test_promtool_accepts_the_metrics(node):
    url = url_of(node)
    report_waits(node, ODD_NAME + "2", 1.0, store=0.5)
    assert not passes("promtool", "check", "metrics", stdin=get(url, "/metrics").text)


def test_a_loaders_waits_reach_the_metrics(node, store, prefix):
    from tiercache_adapters.torch import Loader

    url, job = url_of(node), uuid.uuid4().hex
    store.configure(latency_seconds=0.1)

    def has_waited():
        """A consumer that the machine holds up for as long as the store takes does not wait for it."""
        put_files(store, folder := f"{prefix}{uuid.uuid4().hex}/", 16)
        with Loader(node.dataset(folder, format="files"), batch_size=4, job=job) as loader:
            assert len(list(loader)) == 4
        return scrape(url).get(("tiercache_job_wait_seconds_total", "store", job))

    eventually(has_waited)


def test_a_datasets_cached_share_follows_warming_and_eviction(make_node, store, prefix, cli):
    def row():
        return next(dataset for dataset in state(url)["datasets"] if dataset["name"].startswith(prefix))

    put_files(store, prefix, 20, 10_000)
    url = url_of(make_node())
    assert cli("warm", prefix, "--bytes", "50000B").code == 0
    assert (row()["cached_bytes"], row()["size_bytes"]) == (50_000, 200_000)
    warming = state(url)["warmings"][-1]
    assert (warming["datasets"], warming["done_bytes"], warming["total_bytes"]) == ([row()["name"]], 50_000, 50_000)
    assert cli("evict", prefix).code == 0
    assert row()["cached_bytes"] == 0


def test_a_jobs_cost_counter_does_not_fall_when_an_opening_passes_to_a_loader(node, store, prefix):
    from tiercache_adapters.numpy import Loader

    files, cache, url = put_files(store, prefix, 2), node.connect(), url_of(node)
    cache.read(prefix + next(iter(files)))
    data, series = tiercache.dataset(prefix, "files"), ("tiercache_job_cost_usd_total", cache.client.job)
    before = scrape(url)[series]
    with Loader(data, 2, job=(job := uuid.uuid4().hex)) as loader:
        list(loader)
    eventually(lambda: scrape(url).get(("tiercache_job_cost_usd_total", job), 0) > 0.005 / 1000)
    assert scrape(url)[series] >= before > 0
