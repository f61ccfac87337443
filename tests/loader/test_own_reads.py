"""The report counts what a user's own dataset or transform reads."""

import json

import pytest

import tiercache
from tests.loader.helpers import Own
from tests.loader.test_report import once_slow_enough, report_of
from tests.samples import put_files
from tiercache_adapters.torch import Loader


def _opened(cache, url):
    with cache.open(url) as file:
        return file.read()


def _copied(cache, url):
    with cache.local(url) as path, open(path, "rb") as file:
        return file.read()


WAYS = {
    "read": lambda cache, url: cache.read(url),
    "read_many": lambda cache, url: b"".join(cache.read_many([(url, 0, 40), (url, 40, None)])),
    "open": _opened,
    "local": _copied,
}


class Unplanned:
    """A user's dataset with no `reads(i)`. It has listed nothing, so each object costs a HEAD too."""

    def __init__(self, urls, way=WAYS["read"]):
        self.cache, self.urls, self.way = tiercache.connect(), urls, way

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return {"size": len(self.way(self.cache, self.urls[index]))}


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr("tiercache._loader.read_ahead._SETTLE_SECONDS", 60)


def put(store, prefix, count):
    store.put_many(objects := {f"{prefix}{number}": bytes(100) for number in range(count)})
    return list(objects)


def logged_requests(store):
    return sum(store.totals()[name] for name in ("get", "head", "list"))


@pytest.mark.parametrize(("way", "processes"), [*((way, 0) for way in WAYS), ("open", 2)])
def test_a_datasets_reads_agree_with_the_store(node, store, prefix, way, processes):
    with Loader(Unplanned(put(store, prefix, 12), WAYS[way]), 4, processes=processes) as loader:
        list(loader)
        cold = loader.report()
        assert cold["requests"] == logged_requests(store) >= 12
        assert (cold["fetched_bytes"], cold["served_bytes"], cold["hit_rate"]) == (1200, 1200, 0)
        assert cold["cost_usd"] == pytest.approx(cold["requests"] * 0.0004 / 1000)
        list(loader)
        warm = [0, 0, 0] if way == "local" else [0, 1200, 1]  # a copy that has stayed needs no read
        assert [loader.report()[name] for name in ("requests", "served_bytes", "hit_rate")] == warm


@pytest.mark.parametrize("processes", [0, 1])
def test_a_transforms_reads_add_to_the_datasets(files, store, prefix, processes):
    cache, urls = tiercache.connect(), dict(zip(files.keys, put(store, f"{prefix}masks/", 50), strict=True))
    store.clear_log()
    report = report_of(files, 8, transform=lambda row: {"mask": cache.read(urls[row["__key__"]])}, processes=processes)
    assert report["requests"] == logged_requests(store) >= 100
    assert (report["fetched_bytes"], report["served_bytes"], report["hit_rate"]) == (10_000, 10_000, 0)


def test_a_file_that_reads_ahead_counts(node, store, prefix):
    def in_pieces(cache, url):
        with cache.open(url) as file:
            return b"".join(iter(lambda: file.read(100_000), b""))

    store.put(f"{prefix}long", bytes(6 << 20))
    report = report_of(Unplanned([f"{prefix}long"], in_pieces), 1)
    assert report["requests"] == logged_requests(store)
    assert report["fetched_bytes"] == report["served_bytes"] == 6 << 20


def test_loaders_in_one_process_keep_their_own_counts(node, store, prefix):
    put_files(store, f"{prefix}a/", 8, 100)
    put_files(store, f"{prefix}b/", 8, 300)
    datasets = [Own(f"{prefix}a/"), Own(f"{prefix}b/"), Unplanned(put(store, f"{prefix}d/", 4))]
    loaders = [Loader(data, len(data) // 4) for data in datasets]
    datasets[2].cache = cache = datasets[0].cache
    for step, _ in enumerate(zip(*loaders, strict=True)):
        cache.list(f"{prefix}nothing{step}/")
    counts = [[loader.report()[name] for name in ("served_bytes", "fetched_bytes")] for loader in loaders]
    assert counts == [[800, 800], [2400, 2400], [400, 400]]
    assert [loader.report()["requests"] for loader in loaders[:2]] == [8, 8]


@pytest.mark.parametrize("processes", [0, 2])
def test_the_wait_is_the_stores_and_the_advice_is_reads(node, store, prefix, processes):
    def report_with(seconds):
        store.configure(latency_seconds=0)
        data = Unplanned(put(store, f"{prefix}{seconds}/", 4))
        store.configure(latency_seconds=seconds / 2)
        return report_of(data, 2, processes=processes)

    assert "reads(i)" in once_slow_enough(report_with, lambda report: report.bottleneck == "store").advice


@pytest.mark.parametrize(("way", "processes"), [*((way, 0) for way in WAYS), ("read", 1)])
def test_the_loaders_job_is_charged_for_them(node, store, prefix, cli, way, processes):
    with Loader(Unplanned(put(store, prefix, 12), WAYS[way]), 4, processes=processes, job=prefix) as loader:
        list(loader)
    rows = json.loads(cli("cost", "--by", "job", "--json").out)["rows"]
    assert [row["bytes"] >= 1200 for row in rows if row["job"] == prefix] == [True]
