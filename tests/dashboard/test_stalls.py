"""Jobs that wait for a store which fails or is slow, on the page, in the metrics and in a Prometheus server."""

import contextlib
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import tiercache
from tests.dashboard.test_page import browser, page, row  # noqa: F401
from tests.dashboard.web import eventually, get, scrape, state, url_of
from tests.end_to_end.deploy.programs import DEPLOY, program
from tests.ports import own_port
from tests.samples import put_files
from tiercache._engine.activity import Activity

FAILING = {"error_share": 1, "error": (500, "InternalError")}


def waited(metrics, job):
    return sum(value for key, value in metrics.items() if key[::2] == ("tiercache_job_wait_seconds_total", job))


@contextlib.contextmanager
def prometheus(folder, target):
    """A server with the shipped rules. Only the stall's 30 seconds are shortened, which `promtool` tests."""
    rules = (DEPLOY / "prometheus/alerts.yaml").read_text()
    assert "tiercache_job_stalled_seconds > 30" in rules
    (folder / "alerts.yaml").write_text(rules.replace("job_stalled_seconds > 30", "job_stalled_seconds > 2"))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [target.removeprefix("http://")]}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{own_port()}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=series", f"--web.listen-address={address}"]

    def firing(name):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # it is still starting
            alerts = json.loads(get(f"http://{address}", "/api/v1/alerts").text)["data"]["alerts"]
            return [one for one in alerts if (one["labels"]["alertname"], one["state"]) == (name, "firing")]
        return []

    with subprocess.Popen([program("prometheus"), *flags], cwd=folder) as server:
        try:
            yield firing
        finally:
            server.kill()


@pytest.mark.slow
def test_every_kind_of_stall_shows_while_it_lasts_and_counts_once(page, make_node, store, prefix, tmp_path):  # noqa: F811
    import torch

    from tiercache_adapters.numpy import Loader

    node = make_node()
    url = url_of(node)
    names = ["first-batch", "transform", "stock", "plain", "opening"]
    for name in [*names, "extra"]:
        put_files(store, f"{prefix}{name}/", 8)
    caches = {name: node.connect(job=name) for name in names}

    def dataset(name):
        return tiercache.dataset(f"{prefix}{name}/", format="files", cache=caches[name])

    def reading_more(sample):
        return {"size": len(caches["transform"].read(f"{prefix}extra/00000.dat"))}

    opened = {name: dataset(name) for name in ("first-batch", "transform", "stock")}
    assert len(list(opened["transform"])) == 8
    page.goto(url)
    before, started = scrape(url), time.monotonic()
    store.configure(**FAILING)
    stock = iter(torch.utils.data.DataLoader(opened["stock"], batch_size=2, num_workers=2, collate_fn=len))
    with prometheus(tmp_path, url) as firing, ThreadPoolExecutor(8) as pool:
        try:
            work = [
                pool.submit(list, Loader(opened["first-batch"], batch_size=4)),
                pool.submit(list, Loader(opened["transform"], batch_size=4, transform=reading_more)),
                pool.submit(dataset, "opening"),
                *(pool.submit(caches["plain"].read, f"{prefix}plain/0000{number}.dat") for number in range(3)),
            ]
            for name in names:
                expect(row(page, re.compile(f"^{name}$"))).to_contain_text(re.compile("storeStalled for"))
            expect(page.locator("#stalls")).to_contain_text(re.compile("has been waiting for.*2 other jobs"))
            expect(page.locator("#stores")).to_contain_text(re.compile("failing.*Last error.*500"))
            during = scrape(url)
            assert during["tiercache_store_errors_total", store.endpoint, "server"] > 0
            key = "tiercache_job_wait_seconds_total", "store"
            for name in names:
                eventually(lambda name=name: scrape(url)[*key, name] > during[*key, name] > 1)
            eventually(lambda: {one["labels"]["job_name"] for one in firing("TiercacheJobStalled")} == set(names))
            longest = {name: scrape(url)["tiercache_job_stalled_seconds", name] for name in names}
        finally:
            store.reset()
        assert all(one.result() for one in work)
        assert sum(stock) == 8
    expect(page.locator("#stalls")).to_be_hidden()
    after, seconds = scrape(url), time.monotonic() - started
    for name in names:
        assert longest[name] - 1 < waited(after, name) - waited(before, name) < seconds, name


def test_a_loader_that_reads_ahead_of_a_busy_job_is_no_stall(node, store, prefix):
    from tiercache_adapters.numpy import Loader

    files = put_files(store, prefix, 4)
    put_files(store, prefix + "more/", 1)
    cache, url = node.connect(job="computes"), url_of(node)
    data = tiercache.dataset(prefix + "*.dat", format="files", cache=cache)
    store.configure(**FAILING, error_prefix=prefix + "more/")

    def transform(sample):
        return {"size": len(cache.read(prefix + "more/00000.dat")) if files["00003.dat"] in sample.values() else 0}

    with Loader(data, batch_size=1, transform=transform) as loader:
        try:
            next(batches := iter(loader))
            next(batches)
            eventually(lambda: sum(one.url == prefix + "more/00000.dat" for one in store.log()) >= 6)
            # The wait for the first batches may still show. The read that keeps failing never does.
            eventually(lambda: scrape(url)["tiercache_job_stalled_seconds", "computes"] == 0)
        finally:
            store.reset()


def test_throttling_and_latency_show_and_a_finished_job_has_no_advice(page, make_node, store, prefix):  # noqa: F811
    node, files = make_node(), put_files(store, prefix, 6)
    url = url_of(node)
    store.configure(latency_seconds=0.1, error_share=0.4, seed=1)
    page.goto(url)
    with node.connect(job="slow") as cache:
        for key in files:
            cache.read(prefix + key)
        expect(row(page, "slow")).to_contain_text("storeWarm the data")
    expect(page.locator("#stores")).to_contain_text(re.compile(r"throttledLatency\d+ ms"))
    metrics, refused = scrape(url), sum(one.status == 503 for one in store.log())
    assert metrics["tiercache_store_errors_total", store.endpoint, "throttled"] == refused > 0
    assert metrics["tiercache_store_answers_total", store.endpoint] == len(store.log()) - refused
    assert metrics["tiercache_store_latency_seconds_total", store.endpoint] >= 12 * 0.1
    assert state(url)["stores"][0]["failures"]["throttled"] == refused
    expect(row(page, "slow")).to_contain_text("storeover its whole run")


def test_a_stall_overrides_a_long_good_run():
    now = 0
    activity = Activity(lambda: now)
    for now in range(1, 600):  # noqa: B007
        activity.note_waits("job", 1, {"decode": 0.5})
    for now in (600, 601):  # noqa: B007
        activity.note_waits("job", 1, {"store": 1})
    assert (activity.jobs["job"].recent.bottleneck, activity.jobs["job"].present(now).bottleneck) == ("decode", "store")


def test_time_that_the_daemon_sampled_is_not_counted_again_from_a_loader():
    now = 0
    activity = Activity(lambda: now)
    for now in range(1, 6):  # noqa: B007
        activity.note_sample("job", 1, "store", 0)
    now = 6
    activity.note_waits("job", 3, {"store": 3})  # its first two seconds were among the five
    total = activity.jobs["job"].total
    assert (total.seconds, total.waits["store"]) == pytest.approx((6, 6))
