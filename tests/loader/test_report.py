"""The report, and what the dashboard is told."""

import json
import time

import pytest

import tiercache
from tests.loader.helpers import Own, eventually
from tests.samples import put_files
from tiercache._client.stream import Stream
from tiercache._loader.workers.threads import Sizing
from tiercache_adapters.torch import Loader

SLOW_DISK = """
import os, time

def preadv(*arguments, real=os.preadv):
    time.sleep(float(os.environ["DISK_SECONDS"]))
    return real(*arguments)

os.preadv = preadv
"""


def report_of(data, batch_size, **options):
    with Loader(data, batch_size, **options) as loader:
        list(loader)
        return loader.report()


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A report goes without the last figures of a daemon that takes a second to give them."""
    monkeypatch.setattr("tiercache._loader.read_ahead._SETTLE_SECONDS", 60)


def once_slow_enough(report_with, holds):
    """The first report that `holds`, of passes with ever longer delays: a busy machine adds waits of its own."""
    for seconds in (0.2, 0.6, 2, 6):
        if holds(report := report_with(seconds)):
            return report
    return pytest.fail(f"even with {seconds} s of delay: {report}")


def test_requests_hits_and_dollars_agree_with_the_store(files, store):
    loader = Loader(files, 8, shuffle=True)
    assert (loader.report()["samples"], loader.report().bottleneck) == (0, "none")
    list(loader)
    cold = loader.report()
    assert (cold["epoch"], cold["samples"], cold["hit_rate"], cold["fetched_bytes"]) == (0, 50, 0, 5000)
    assert cold["requests"] == store.totals()["get"] == 50
    assert cold["cost_usd"] == pytest.approx(50 * 0.0004 / 1000)
    assert "wait_usd" not in cold
    list(loader)
    warm = loader.report()
    assert (warm["epoch"], warm["hit_rate"], warm["requests"], warm["cost_usd"]) == (1, 1, 0, 0)
    assert warm["saved_usd"] == pytest.approx(cold["cost_usd"])
    assert "100%" in str(warm)
    assert json.loads(json.dumps(warm)) == warm


def test_an_own_datasets_reads_count_in_their_own_epoch(files, prefix):
    loader = Loader(Own(prefix), 8)
    for hit_rate in (0, 1):
        list(loader)
        assert (loader.report()["served_bytes"], loader.report()["hit_rate"]) == (5000, hit_rate)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_slow_store_is_named(node, store, prefix, is_own):
    def report_with(seconds):
        store.configure(latency_seconds=0)
        put_files(store, folder := f"{prefix}{seconds}/", 50, 100)
        data = Own(folder) if is_own else tiercache.dataset(folder, format="files")
        store.configure(latency_seconds=seconds)
        return report_of(data, 8, decode={"data": len})

    report = once_slow_enough(report_with, lambda report: report.bottleneck == "store")
    assert "tiercache warm" in str(report)


def test_a_slow_decoder_is_named_and_priced(files, monkeypatch, prefix):
    files.__getitems__(range(50))
    monkeypatch.setenv("TIERCACHE_GPU_PRICE", "36")
    data = tiercache.dataset(f"{prefix}files/", format="files")
    slow = files[40]["data"]

    def report_with(seconds):
        return report_of(data, 8, decode={"data": lambda data: time.sleep(seconds if data == slow else 0)})

    report = once_slow_enough(report_with, lambda report: report.bottleneck == "decode")
    assert report["wait_usd"] == pytest.approx(report["wait_seconds"] / 100)
    assert "of GPU time" in str(report)


def test_a_slow_disk_is_named(make_node, store, prefix, tmp_path, monkeypatch):
    put_files(store, prefix, 2, 100_000)
    node = make_node()
    list(node.dataset(prefix, format="files"))
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def report_with(seconds):
        node.stop()
        monkeypatch.setenv("DISK_SECONDS", str(seconds))
        return report_of(node.dataset(prefix, format="files"), 1, decode={"data": len})

    assert once_slow_enough(report_with, lambda report: report.bottleneck == "disk")["disk_hit_rate"] == 1


def test_a_decoders_first_use_is_start_up():
    def report_with(seconds):
        report = report_of(range(8), 2, transform=lambda number: time.sleep(seconds if number == 0 else 0) or number)
        return report | {"half": seconds / 2}

    once_slow_enough(
        report_with, lambda report: report["startup_seconds"] > report["half"] > report["wait_decode_seconds"]
    )


def test_the_daemon_is_told_each_second_and_at_the_end(files, monkeypatch):
    told, real = [], Stream.note_waits

    def note_waits(stream, seconds, waits):
        told.append((stream, seconds, waits))
        real(stream, seconds, waits)

    monkeypatch.setattr(Stream, "note_waits", note_waits)
    loader = Loader(files, 8)
    for step, _ in enumerate(loader):
        time.sleep(1 if step == 2 else 0)
    report = loader.report()
    assert len(told) >= 2
    assert sum(seconds for _, seconds, _ in told) == pytest.approx(report["seconds"])
    assert sum(sum(waits.values()) for *_, waits in told) == pytest.approx(report["wait_seconds"])
    eventually(lambda: not told[-1][0]._waited)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_mlflow_takes_the_report(files, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    import mlflow

    report = report_of(files, 8)
    with mlflow.start_run() as run:
        mlflow.log_metrics(report, step=0)
    assert mlflow.get_run(run.info.run_id).data.metrics == report


def test_a_pause_costs_no_thread():
    sizing = Sizing(4)
    for _ in range(3):
        sizing.note(60, waited_seconds=0, busy_seconds=1, cpu_seconds=1)
        assert sizing.threads == 4
        sizing.note(0.25, waited_seconds=0, busy_seconds=0.9, cpu_seconds=0.9)


def test_threads_grow_for_blocked_work_and_shrink_for_a_slow_consumer():
    sizing = Sizing(4)
    sizing.note(1, waited_seconds=0.5, busy_seconds=4, cpu_seconds=4)
    assert sizing.threads == 4
    sizing.note(1, waited_seconds=0.5, busy_seconds=4, cpu_seconds=0.1)
    assert sizing.threads == 8
    for _ in range(20):
        sizing.note(1, waited_seconds=0, busy_seconds=0.1, cpu_seconds=0.1)
    assert sizing.threads == 1
