"""A store that asks for fewer requests gets fewer, and fails no job. The counters show it."""

import asyncio
import functools
from email.utils import formatdate

import pytest

import tiercache
from tests.helpers import whole
from tests.samples import put_files
from tiercache._fetch import fetcher as fetching
from tiercache._fetch.throttle import Throttle
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import retry_after_seconds


@pytest.fixture
def fetcher():
    return fetching.Fetcher(512, lambda message: None, None)


@pytest.fixture
def stat(direct, fetcher):
    """A coroutine that looks a URL up through the fetcher. Call it outside the loop."""

    def stat(url, timeout_seconds=60):
        origin = direct.origin(url)
        call = functools.partial(origin.stat, url[len(origin.root) + 1 :])
        return fetcher.ask(origin, "head", url, call, direct.meter, timeout_seconds)

    return stat


def refusing(serve, monkeypatch, refusal, times):
    """An S3 server that gives `refusal` so many times, and then has every object."""

    def answer(request):
        if len(server.log) <= times:
            return refusal
        return (200, {"ETag": '"v"'}, b"data")

    server = serve(answer)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


def error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (503, "SlowDown", "throttled"),
        (429, "", "throttled"),
        (400, "ThrottlingException", "throttled"),
        (400, "KMS.ThrottlingException", "throttled"),
        (400, "RequestLimitExceeded", "throttled"),
        (500, "InternalError", "server"),
    ],
)
def test_refusals_at_first_contact_are_answers(store, serve, direct, fetcher, stat, monkeypatch, status, code, kind):
    monkeypatch.setattr(fetching, "FIRST_CONTACT_SECONDS", 0)
    refusing(serve, monkeypatch, (status, {}, error(code)), 3)
    assert direct.run(stat("s3://data/a")).size == 4
    health = fetcher.health("store")
    assert {name for name, count in health.failures.items() if count} == {kind}
    assert (health.in_flight, health.queued, health.retrying, sum(health.latency_counts)) == (0, 0, 0, 1)
    assert str(status) in health.last_error


def test_an_address_that_never_answers_is_given_up_early(direct, fetcher, stat, nowhere, monkeypatch):
    monkeypatch.setattr(fetching, "FIRST_CONTACT_SECONDS", 0)
    with pytest.raises(tiercache.StoreError, match="Check the endpoint") as caught:
        direct.run(stat(f"http://{nowhere}/a?signature=hush", timeout_seconds=3600))
    assert "hush" not in str(caught.value)
    assert fetcher.health("store").failures["connection"] == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": formatdate(1000, usegmt=True), "date": formatdate(970, usegmt=True)}, 30),
        ({"retry-after": formatdate(1000, usegmt=True)}, 0),
        ({"retry-after": "Sun Nov  6 08:49:37 1994", "date": "Sunday, 06-Nov-94 08:49:30 GMT"}, 7),
        ({"ratelimit": '"resolvers";r=0;t=55'}, 55),
        *(({"retry-after": text}, 0) for text in ("", "-5", "nan", "soon", "Mon, 1 Jan 99999999999 00:00:00 GMT")),
    ],
)
def test_how_long_a_reply_asks_to_wait(headers, seconds):
    reply = Exchange(headers={name.encode(): value.encode() for name, value in headers.items()})
    assert retry_after_seconds(reply) == seconds


def test_retry_after_holds_all_of_a_buckets_requests_and_no_others(store, direct, fetcher, stat, prefix):
    store.put_many({"s3://busy/a": b"a", "s3://busy/b": b"b", f"{prefix}c": b"c"})
    store.configure(error_share=1, error_prefix="s3://busy/", retry_after="3600")
    first, second, other = stat("s3://busy/a", 3600), stat("s3://busy/b", 3600), stat(f"{prefix}c")

    async def scenario():
        held = [asyncio.create_task(first)]
        while not fetcher.health("store").is_throttled:
            await asyncio.sleep(0.01)
        held.append(asyncio.create_task(second))
        await other
        await asyncio.sleep(0.2)
        health = fetcher.health("store")
        for task in held:
            task.cancel()
        await asyncio.wait(held)
        return health

    health = direct.run(scenario())
    assert [request.url for request in store.log()] == ["s3://busy/a", f"{prefix}c"]
    assert (health.in_flight, health.queued, health.retrying) == (0, 2, 1)


def test_retry_after_is_cut_to_the_retry_time(node, store, prefix):
    bucket = f"s3://{prefix.split('/')[3]}"
    store.put(f"{bucket}/a", b"data")
    store.configure(error_share=1, retry_after="3600")
    with pytest.raises(tiercache.StoreError, match=r"503.*limits its rate.*TIERCACHE_RETRY_SECONDS"):
        node.connect(retry_seconds=0.3).read(f"{bucket}/a")
    assert len(store.log()) <= 2
    store.reset()
    assert node.connect().read(f"{bucket}/a") == b"data"


@pytest.mark.slow
def test_requests_that_queue_behind_refused_ones_give_up_too(store, direct, stat):
    store.put("s3://busy/a", b"a")
    store.configure(error_share=1)
    lookups = [stat(f"s3://busy/{number}", 0.2) for number in range(500)]

    async def scenario():
        return await asyncio.gather(*lookups, return_exceptions=True)

    assert all("gave up" in str(outcome) for outcome in direct.run(scenario()))
    assert len(store.log()) < 500


def test_a_store_with_little_room_is_seldom_refusing(node, store, prefix):
    bucket = f"s3://{prefix.split('/')[3]}/"
    files, cache = put_files(store, bucket, 400, 100), node.connect()
    cache.list(bucket)
    store.configure(max_requests=8, latency_seconds=0.01)
    assert cache.read_many(whole(bucket, files)) == list(files.values())
    assert sum(request.status == 503 for request in store.log()) < 400


def test_the_limit_falls_under_refusals_and_recovers():
    throttle = Throttle(96, now=0)
    for _ in range(200):
        throttle.refused(1, 0)
    assert (throttle.limit, throttle.is_felt(1, 96), throttle.is_over(1, 96)) == (1, True, False)
    for _ in range(200):
        throttle.served(3)
    assert (throttle.is_felt(3, 96), throttle.is_over(3, 96)) == (False, True)


def test_a_few_refusals_lower_nothing():
    throttle = Throttle(96, now=0)
    for number in range(1, 1000):
        throttle.served(0) if number % 30 else throttle.refused(0, 0)
        assert throttle.limit >= 96
