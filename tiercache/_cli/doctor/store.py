"""Trying a store from this process, past the cache: credentials, failures, latency and rate."""

import asyncio
import functools
import itertools
import re
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import braceexpand

from tiercache._base.clutter import is_clutter
from tiercache._base.objects import ObjectInfo
from tiercache._base.units import KIB, MIB, format_size, format_usd
from tiercache._base.urls import is_web, split_url, without_query
from tiercache._cli.doctor.findings import Finding
from tiercache._cli.doctor.node import EXTRAS, has_extra
from tiercache._client.finding import local_path
from tiercache._cost.meter import Meter
from tiercache._fetch.health import without_secrets
from tiercache._formats import registry
from tiercache._formats.reading import compression
from tiercache._origins.base import NoAnswerError, Origin, TransientError
from tiercache._origins.registry import Stores
from tiercache.errors import AccessError, NotFoundError, TiercacheError

T = TypeVar("T")

_ATTEMPTS, _TIMEOUT_SECONDS, _MOST_PAGES = 3, 8.0, 4
_LATENCY_READS, _LATENCY_SECONDS = 5, 3.0
_CONNECTIONS, _RATE_SECONDS, _RATE_READS, _RATE_BYTES = 16, 3.0, 128, 32 * MIB
_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 64 * KIB, 2 * MIB
_SLOW_SECONDS, _TOO_SLOW_SECONDS, _SLOW_BYTES_A_SECOND = 0.2, 1.0, 20 * MIB
_FAILING_SHARE = 0.1
_NEARER = "Train in the bucket's region, check for a proxy in between, or run `tiercache warm` before the job."
_REMEDIES = {
    "throttled": "The store is throttling: start fewer jobs at once, or use `tiercache pack` for fewer requests.",
    "server": "The store has a fault of its own: check its status, and try again later.",
}


class Probe:
    """A few requests, which `meter` counts and caps. `is_refused` says that the credentials did not work."""

    def __init__(self, stores: Stores, meter: Meter) -> None:
        self._stores, self._meter = stores, meter
        self._attempts, self._failures = 0, Counter[str]()
        self.is_refused = False
        self._origin: Origin

    async def findings(self, url: str) -> AsyncIterator[Finding]:
        try:
            self._origin = await self._stores.origin(split_url(url)[0])
            objects = await self._some_objects(url)
            for finding in _needed_extras(objects):
                yield finding
            latency = await self._latency(objects)
            yield Finding("credentials", "ok", f"{without_secrets(url)} can be read")
            yield latency
            yield await self._rate(objects)
            yield self._reliability()
        except AccessError as error:
            self.is_refused = True
            yield Finding("credentials", "problem", without_secrets(str(error)))
        except TransientError as error:
            remedy = "Check the endpoint (--endpoint-url), the network and any proxy."
            text = f"{_ATTEMPTS} attempts failed: {without_secrets(str(error))}"
            yield Finding("store", "problem", text, _REMEDIES.get(error.kind, remedy))
        except TiercacheError as error:
            yield Finding("store", "problem", without_secrets(str(error)))

    async def _timed(self, operation: str, size_bytes: int, call: Callable[[Meter], Awaitable[T]]) -> tuple[T, float]:
        """Return the result of the attempt that worked, and its seconds."""
        meter = self._meter.about("demand" if operation == "get" else "listing", f"{self._origin.root}/")
        for attempt in itertools.count(1):
            reserved_usd = meter.reserve(self._origin.price_profile, "STANDARD", operation, size_bytes)
            self._attempts, started = self._attempts + 1, time.monotonic()
            try:
                return await asyncio.wait_for(call(meter), _TIMEOUT_SECONDS), time.monotonic() - started
            except TransientError as error:
                failure = error
            except TimeoutError:
                failure = NoAnswerError(f"{self._origin.endpoint} did not answer in {_TIMEOUT_SECONDS:g} s")
            finally:
                meter.release(reserved_usd)
            self._failures[failure.kind] += 1
            if attempt == _ATTEMPTS:
                break
            await asyncio.sleep(0.1 * attempt)
        raise failure

    async def _some_objects(self, url: str) -> list[ObjectInfo]:
        """The object that the URL names, or those on the first page under its prefix. A large listing is not read."""
        key = split_url(url)[1]
        if re.search(r"\{[^{}]*(\.\.|,)[^{}]*\}", key):
            key = re.sub(r"\{(\d+)\.\.\d+\}", r"\1", key)  # the library would spell out a whole range
            key = next(braceexpand.braceexpand(key, escape=False))
        start = key if is_web(url) else re.split(r"[*?\[]", key)[0]
        if is_web(url) or (start == key and key and not key.endswith("/")):
            try:
                return [(await self._timed("head", 0, functools.partial(self._origin.stat, key)))[0]]
            except (NotFoundError, AccessError):  # one who may not list everything is refused what is absent
                if is_web(url):
                    raise
                start += "/"
        token = None
        for _ in range(_MOST_PAGES):
            page, _ = await self._timed("list", 0, functools.partial(self._origin.list_page, start, None, token))
            if objects := [info for info in page.objects if info.size and not is_clutter(info.url)]:
                return objects
            if (token := page.token) is None:
                break
        raise NotFoundError(f"there is no data at {local_path(url) or url}: check its spelling")

    async def _read(self, info: ObjectInfo, offset: int, size_bytes: int) -> float:
        into = [memoryview(bytearray(size_bytes))]
        return (await self._timed("get", size_bytes, functools.partial(self._origin.read, info, offset, into)))[1]

    async def _latency(self, objects: list[ObjectInfo]) -> Finding:
        if not objects[0].size:
            raise NotFoundError(f"{objects[0].url} is empty: name an object that has data")
        times: list[float] = []
        for info in itertools.islice(itertools.cycle(objects), _LATENCY_READS):
            if sum(times) < _LATENCY_SECONDS:
                times.append(await self._read(info, 0, 1))
        seconds = statistics.median(times)
        text = f"{1000 * seconds:,.0f} ms for a small read (the median of {len(times)})"
        if seconds < _SLOW_SECONDS:
            return Finding("latency", "ok", text)
        return Finding("latency", "advice" if seconds < _TOO_SLOW_SECONDS else "problem", text, _NEARER)

    async def _rate(self, objects: list[ObjectInfo]) -> Finding:
        """Measure the download rate. Reads start small and grow, so that a slow store does not overrun the time."""
        turns = itertools.islice(itertools.cycle(objects), _RATE_READS)
        offsets, started = Counter[str](), time.monotonic()
        sizes: list[int] = []

        async def read_on() -> None:
            most_bytes = _FIRST_READ_BYTES
            for info in turns:
                offset = offsets[info.url] % info.size
                size_bytes = min(most_bytes, info.size - offset)
                if offsets.total() + size_bytes > _RATE_BYTES or time.monotonic() - started > _RATE_SECONDS:
                    return
                offsets[info.url] += size_bytes
                await self._read(info, offset, size_bytes)
                sizes.append(size_bytes)
                most_bytes = min(2 * most_bytes, _LARGEST_READ_BYTES)

        for outcome in await asyncio.gather(*(read_on() for _ in range(_CONNECTIONS)), return_exceptions=True):
            if outcome and not isinstance(outcome, TransientError):  # those are counted, and reported next
                raise outcome
        seconds = time.monotonic() - started
        rate = sum(sizes) / seconds
        text = (
            f"{format_size(rate)}/s and {len(sizes) / seconds:,.0f} requests/s over {_CONNECTIONS} connections, "
            f"in reads of {format_size(statistics.mean(sizes or [0]))}; the daemon opens more"
        )
        if rate >= _SLOW_BYTES_A_SECOND or seconds < 1:
            return Finding("rate", "ok", text)
        is_small = max(info.size for info in objects) < _FIRST_READ_BYTES
        return Finding("rate", "advice", text, "`tiercache pack` makes shards of small files." if is_small else _NEARER)

    def _reliability(self) -> Finding:
        used, failed = self._meter.tally, self._failures.total()
        price = f"this check fetched {format_size(used.bytes)}, for {format_usd(used.cost_usd)}"
        if not failed:
            return Finding("store", "ok", f"all {self._attempts} requests were answered; {price}")
        kinds = ", ".join(f"{count} {kind}" for kind, count in self._failures.most_common())
        remedy = _REMEDIES.get(self._failures.most_common()[0][0], "Jobs retry, but slowly: check the network.")
        text = f"{failed} of {self._attempts} requests failed ({kinds}); {price}"
        return Finding("store", "problem" if failed >= _FAILING_SHARE * self._attempts else "advice", text, remedy)


def _needed_extras(objects: list[ObjectInfo]) -> Iterator[Finding]:
    """Yield the extras that these objects' names call for, and that are not installed."""
    needs: dict[str | None, str] = {}
    for url in (without_query(info.url) for info in objects):
        needs[compression.by_extension(url)] = url
        if format := registry.by_name(url):
            needs[registry.FORMATS[format].extra] = url
    for name in EXTRAS:
        if name in needs and not has_extra(name):
            text = f"reading {needs[name]} as a dataset needs the {name} extra"
            yield Finding("extras", "problem", text, f"pip install 'tiercache[{name}]'")
