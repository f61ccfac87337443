"""Workers that die, hang or are called off, and a daemon that dies under them."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import tiercache
from tests.fetch.helpers import family, has_memory, is_alive, ledger, wait_for_workers, workers
from tests.helpers import gets, until, whole
from tests.origins.fakes import Site
from tests.samples import payload, put_files
from tiercache._cost.ledger import Ledger
from tiercache._cost.meter import Meter
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Account
from tiercache._fetch.hedging import Hedging
from tiercache._fetch.races import Races


class Holding(Site):
    """It holds the first GET of /a back until it is let go, and then sends zeros."""

    def __init__(self, data):
        super().__init__()
        self.put("a", data)
        self.arrived, self.let_go = threading.Event(), threading.Event()

    def __call__(self, request):
        status, headers, body = super().__call__(request)
        if (request.method, request.path) == ("GET", "/a") and not self.arrived.is_set():
            self.arrived.set()
            self.let_go.wait(120)
            body = bytes(len(body))
        return status, headers, body


def test_deaths_cost_a_retry_and_leave_the_ledger_exact(make_node, store, prefix, serve):
    node, data = make_node(fetch_processes=1), payload("held", 200_000)
    (first,) = wait_for_workers(node, store, 1)
    server, cache = serve(site := Holding(data)), node.connect(job="held")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(cache.read, f"{server.url}/a")
        assert site.arrived.wait(60)
        until(lambda: first.status() == "sleeping")  # so it has noted that the request left
        first.kill()
        assert read.result(60) == data
    site.let_go.set()
    assert ledger(node, "held")["get"] == sum(request.method == "GET" for request in server.log) == 2

    (second,) = wait_for_workers(node, store, 1)
    assert second.pid != first.pid

    second.parent().kill()  # the process that forks workers, so that the daemon is left alone
    until(lambda: not is_alive(second))
    files = put_files(store, prefix, 5)
    assert cache.read_many(whole(prefix, files)) == list(files.values())
    assert not workers(node)


def test_a_hung_worker_is_dead_before_its_room_is_used_again(make_node, store, prefix):
    node = make_node(fetch_processes=1)
    (worker,) = wait_for_workers(node, store, 1)
    files = put_files(store, prefix, 5)
    worker.suspend()
    until(lambda: worker.status() == "stopped")
    assert node.connect(job="hung").read_many(whole(prefix, files)) == list(files.values())
    assert not has_memory(worker)
    assert ledger(node, "hung")["get"] == len(gets(store)) == 5  # what it never sent is not counted


def test_a_hedged_request_is_called_off_and_workers_end_with_the_daemon(hedging, make_node, store, serve):
    node, data = make_node(fetch_processes=2), payload("hedged", 200_000)
    wait_for_workers(node, store)
    server, cache = serve(site := Holding(data)), node.connect(job="hedged")
    for number in range(40):  # which earn a hedge
        site.put(str(number), b"x")
        cache.read(f"{server.url}/{number}")
    assert cache.read(f"{server.url}/a") == data
    site.let_go.set()
    until(lambda: ledger(node, "hedged")["get"] == sum(request.method == "GET" for request in server.log))
    assert cache.read(f"{server.url}/a") == data

    everyone = family(node)
    workers(node)[0].suspend()  # it cannot see its socket close
    node.kill()
    until(lambda: not any(map(is_alive, everyone)))


def test_a_cancelled_race_ends_only_after_its_hedges(monkeypatch):
    monkeypatch.setattr(Hedging, "try_spend", lambda *_: True)

    async def main():
        has_twin, is_stopping, may_stop = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def call(meter):
            if meter.account.purpose != "hedge":
                await has_twin.wait()
                return
            has_twin.set()
            try:
                await asyncio.Event().wait()
            finally:
                is_stopping.set()
                await may_stop.wait()

        meter = Meter(Ledger(), Prices(None, "same-region"), Account("job", "", ""))
        race = asyncio.create_task(Races(lambda error, seconds: None).run(call, 1, meter))
        await is_stopping.wait()
        for _ in range(5):
            race.cancel()
            await asyncio.sleep(0)
        assert not race.done()
        may_stop.set()
        with pytest.raises(asyncio.CancelledError):
            await race

    asyncio.run(main())


def test_an_engine_in_the_client_forks_nothing(store, prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fork", fork := Mock(side_effect=OSError))
    store.put(prefix + "a", b"data")
    with tiercache.connect(in_process=True, dir=tmp_path, fetch_processes=2) as cache:
        assert cache.read(prefix + "a") == b"data"
    assert not fork.called
