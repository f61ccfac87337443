"""Spending caps stop fetching before they are passed, and stop nothing else."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.helpers import until
from tests.samples import put_files
from tiercache._base.settings import Settings
from tiercache._cost import ledger
from tiercache._cost.books import Books
from tiercache._cost.ledger import LedgerFile, total
from tiercache._cost.usage import Account, Usage
from tiercache.errors import SpendingCapError
from tiercache_adapters.torch import Loader

GET_USD, LIST_USD = 0.0004 / 1000, 0.005 / 1000
GET = ("s3", "STANDARD", "get")


def billed(store):
    totals = store.totals()
    return (totals["get"] + totals["head"]) * GET_USD + totals["list"] * LIST_USD


def get(meter):
    reserved = meter.reserve(*GET, 0)
    meter.request(*GET, 200, 0)
    meter.release(reserved)


def gets_until_refused(meter):
    for count in range(100_000):
        try:
            get(meter)
        except SpendingCapError:
            return count
    raise AssertionError("never refused")


def test_hundreds_in_flight_stop_short_and_the_rest_goes_on(store, prefix, make_node):
    node, files, cap = make_node(), put_files(store, prefix, 900), 400.5 * GET_USD
    store.configure(latency_seconds=0.05)
    cache, reads = node.connect(job="big", job_cap=cap), [(prefix + key, 0, None) for key in files]
    cache.list(prefix)
    first = cache.read(*reads[0])
    with pytest.raises(SpendingCapError, match=r"cap of \$0.000160: the job 'big' has cost \$.*TIERCACHE_JOB_CAP"):
        cache.read_many(reads)
    assert cache.read(*reads[0]) == first
    node.stop()
    assert billed(store) <= cap

    with pytest.raises(SpendingCapError):  # a new daemon knows what was spent
        node.connect(job="big", job_cap=cap).read_many(reads)
    until(lambda: billed(store) > 0.9 * cap)  # the error does not wait for the requests under way
    node.stop()
    assert billed(store) <= cap
    assert node.connect(job="small", job_cap=cap).read(*reads[-1]) == files["00899.dat"]
    assert node.connect(job="big", job_cap=1).read_many(reads) == list(files.values())


def test_a_loader_raises_the_named_error(store, prefix, node, monkeypatch):
    put_files(store, prefix, 300)
    monkeypatch.setitem(node.settings, "job_cap", 50.5 * GET_USD)
    monkeypatch.setitem(node.settings, "job", prefix)
    with Loader(node.dataset(prefix, "files"), 4, on_error="skip") as loader, pytest.raises(SpendingCapError):
        list(loader)
    assert billed(store) <= 50.5 * GET_USD


@pytest.mark.slow
def test_processes_without_a_daemon_share_one_cap(store, prefix, tmp_path):
    put_files(store, prefix, 400)
    program = """
import sys, tiercache
cache = tiercache.connect()
try:
    urls = [info.url for info in cache.list(sys.argv[1])]
    for first in range(0, len(urls), 20):
        cache.read_many([(url, 0, None) for url in urls[first : first + 20]])
except tiercache.SpendingCapError as error:
    print(error)
"""
    cap = 390 * GET_USD
    variables = {"TIERCACHE_DIR": str(tmp_path), "TIERCACHE_AUTOSTART": "0", "TIERCACHE_DAY_CAP": str(cap)}
    readers = [
        subprocess.Popen([sys.executable, "-c", program, prefix], env=os.environ | variables, stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    assert all(b"TIERCACHE_DAY_CAP" in reader.communicate()[0] for reader in readers)
    assert 0.7 * cap < billed(store) <= cap


def test_engines_that_take_turns_never_pass_the_cap(tmp_path):
    meters = [Books(Settings(dir=tmp_path)).meter("a", 2000.5 * GET_USD, None) for _ in range(4)]
    count = 0
    while meters:
        for meter in list(meters):
            try:
                get(meter)
                count += 1
            except SpendingCapError:
                meters.remove(meter)
    assert 1980 <= count <= 2000


def test_the_lower_cap_wins_and_says_whose_it_is(tmp_path):
    books = Books(Settings(dir=tmp_path, job_cap=10.5 * GET_USD))
    assert gets_until_refused(books.meter("a", 5.5 * GET_USD, None)) == 5
    assert gets_until_refused(books.meter("b", 1, None)) == 10
    with pytest.raises(SpendingCapError, match="where the daemon starts"):
        get(books.meter("b", None, None))


def test_a_day_counts_every_job_of_today_and_a_job_every_day(tmp_path):
    LedgerFile(tmp_path).add({Account("a", "", "demand"): Usage(cost_usd=7 * GET_USD)}, "2026-01")
    books = Books(Settings(dir=tmp_path))
    capped, free = books.meter("b", None, 20.5 * GET_USD), books.meter("c", None, None)
    get(capped)
    for _ in range(9):
        get(free)
    assert gets_until_refused(capped) == 10
    assert gets_until_refused(books.meter("a", 10.5 * GET_USD, None)) == 3


def test_a_new_day_starts_afresh(tmp_path, monkeypatch):
    books = Books(Settings(dir=tmp_path))
    meter = books.meter("a", None, 5.5 * GET_USD)
    assert gets_until_refused(meter) == 5
    asyncio.run(books.save())
    monkeypatch.setattr(ledger, "today", lambda: "2100-01-01")
    asyncio.run(books.save())
    assert gets_until_refused(meter) == 5


def test_bytes_count_and_a_failed_attempt_gives_its_price_back(tmp_path):
    meter = Books(Settings(dir=tmp_path, network="internet")).meter("a", 0.1, None)
    reserved = meter.reserve(*GET, 1 << 30)
    with pytest.raises(SpendingCapError):
        meter.reserve(*GET, 1 << 30)
    meter.request(*GET, 503, 0)
    meter.release(reserved)
    assert meter.reserve(*GET, 1 << 30) == pytest.approx(0.09 + GET_USD)


def test_a_cap_of_zero_allows_only_what_is_free(tmp_path):
    meter = Books(Settings(dir=tmp_path)).meter("a", 0, None)
    assert meter.reserve("free", "STANDARD", "get", 1 << 30) == 0
    assert gets_until_refused(meter) == 0


def test_a_dead_engines_allowance_lapses(tmp_path, monkeypatch):
    cap = 800.5 * GET_USD
    Books(Settings(dir=tmp_path)).meter("a", cap, None).reserve(*GET, 0)
    monkeypatch.setattr(ledger, "_HOLD_SECONDS", 0)
    assert gets_until_refused(Books(Settings(dir=tmp_path)).meter("a", cap, None)) == 800


def test_it_holds_where_the_ledger_cannot_be_written(tmp_path):
    assert gets_until_refused(Books(Settings(dir=tmp_path / "absent")).meter("a", 300.5 * GET_USD, None)) == 300


def test_without_a_cap_no_request_touches_the_file(tmp_path):
    books = Books(Settings(dir=tmp_path))
    for _ in range(100):
        get(books.meter("a", None, None))
    assert not list(tmp_path.iterdir())
    assert total(asyncio.run(books.entries())).get == 100


def test_saving_at_once_keeps_the_requests_in_flight_set_aside(tmp_path):
    books, cap = Books(Settings(dir=tmp_path)), 100.5 * GET_USD
    meter = books.meter("a", cap, None)
    for _ in range(20):
        meter.reserve(*GET, 0)
    books.save_now()
    assert gets_until_refused(Books(Settings(dir=tmp_path)).meter("a", cap, None)) == 80
