"""The rules that tune prefetch, driven by a clock of the test's own."""

import heapq

from tiercache._base.units import GIB, MIB
from tiercache._engine.lookahead import Lookahead
from tiercache._fetch.concurrency import Concurrency
from tiercache._fetch.hedging import Hedging
from tiercache._tiers.tenants import Tenants


def limits_against(latency_of, seconds=10):
    """The limit over time, with always more requests to send than it allows."""
    concurrency, running, now, limits = Concurrency(400), [], 0.0, []
    while now < seconds:
        while len(running) < concurrency.limit:
            heapq.heappush(running, (now + latency_of(now, concurrency.limit), now))
        now, began = heapq.heappop(running)
        concurrency.note(began, now, len(running) + 1, is_queued=True)
        limits.append((now, concurrency.limit))
    return limits


def test_requests_in_flight_grow_against_a_store_with_room():
    assert next(now for now, limit in limits_against(lambda now, limit: 0.15, 3) if limit == 400) < 2.5


def test_requests_in_flight_stay_few_against_a_store_that_only_queues_them():
    assert max(limit for _, limit in limits_against(lambda now, limit: limit / 200, 30)) <= 144


def test_requests_in_flight_shrink_when_none_queue():
    concurrency = Concurrency(400)
    concurrency.limit = 400
    for tick in range(100):
        concurrency.note(tick / 10, tick / 10 + 0.03, 5, is_queued=False)
    assert concurrency.limit == 96


def hedging_after(count, running):
    hedging = Hedging()
    for number in range(count):
        hedging.began()
        hedging.ended(number, number + 0.03, succeeded=True)
    for _ in range(running):
        hedging.began()
    return hedging


def test_only_a_request_that_is_slow_by_itself_is_hedged():
    assert hedging_after(100, running=50).try_spend(started=90, waited_seconds=0.5, size_bytes=1000)
    assert not hedging_after(100, running=50).try_spend(started=90, waited_seconds=0.1, size_bytes=1000)
    assert not hedging_after(100, running=50).try_spend(started=90, waited_seconds=0.5, size_bytes=8 * MIB)
    assert not hedging_after(100, running=50).try_spend(started=100, waited_seconds=5, size_bytes=1000)
    assert hedging_after(100, running=1).try_spend(started=100, waited_seconds=5, size_bytes=1000)


def test_the_last_of_a_slow_crowd_is_not_hedged():
    hedging = hedging_after(100, running=50)
    assert not any(hedging.try_spend(90 + number / 100, 0.2, 1000) for number in range(40))
    for number in range(1, 40):
        hedging.ended(90 + number / 100, 90.5, succeeded=False)
    assert not hedging.try_spend(90, 1, 1000)
    assert hedging.try_spend(90, 9, 1000)


def test_hedges_add_at_most_three_in_a_hundred():
    hedging = hedging_after(310, running=1)
    assert sum(hedging.try_spend(0, 5, 1000) for _ in range(100)) == 9


def read_for(lookahead, start, seconds, waited_seconds, is_backlogged=False, limit_bytes=GIB, read_bytes=10 * MIB):
    for tick in range(1, seconds * 10 + 1):
        lookahead.within(limit_bytes)
        lookahead.note_read(read_bytes, waited_seconds, is_backlogged, start + tick / 10)
    return lookahead.within(limit_bytes) // MIB


def test_the_lookahead_follows_waiting_within_its_limit():
    lookahead = Lookahead(0)
    assert read_for(lookahead, 0, 10, waited_seconds=0.05, limit_bytes=256 * MIB) == 256
    assert read_for(lookahead, 10, 60, waited_seconds=0) == 128  # a second of reading
    assert read_for(lookahead, 70, 60, waited_seconds=0, read_bytes=MIB) == 16


def test_the_lookahead_does_not_grow_behind_a_backlog():
    assert read_for(Lookahead(0), 0, 10, waited_seconds=0.05, is_backlogged=True) == 64


def test_a_slow_job_is_not_idle_between_its_reads_but_is_once_it_stops():
    tenants = Tenants()
    slow, fast = tenants.named("slow"), tenants.named("fast")
    slow.epoch_bytes["plan"] = GIB
    for second in range(10):
        tenants.note_use(slow, MIB, second)
    tenants.note_use(fast, GIB, 9.5)
    assert not tenants.is_idle(slow, 9.9)
    assert tenants.is_idle(slow, 20)
