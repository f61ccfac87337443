"""The gateway's calls to the cache: small reads in batches, and large or sequential ones with read-ahead."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterable

from tiercache._base.objects import ObjectInfo, PageQuery
from tiercache._base.ranges import Ranges
from tiercache._base.recent import put_last
from tiercache._base.units import KIB, MIB
from tiercache._client.client import Client
from tiercache._client.sinks import Flat, Slices
from tiercache._client.stream import Expected, Stream
from tiercache._client.wanted import Wanted
from tiercache._gateway.batching import Batcher

CHUNK_BYTES = 4 * MIB

_STEP_BYTES = 8 * MIB
_PROOF_BYTES = 256 * KIB
_PROOF_REQUESTS = 2
_MAX_AHEAD_BYTES = 256 * MIB
_STREAKS = 4096
_IDLE_READERS = 32
_IDLE_SECONDS = 30.0

_Span = tuple[ObjectInfo, int, int]
_Place = tuple[ObjectInfo, int]


def _wanted(spans: list[_Span]) -> Wanted:
    infos, starts, ends = zip(*spans, strict=True)
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    return Wanted(list(infos), Ranges.of(range(len(spans)), starts, lengths))


class _Reader:
    """Reads an object forwards, with a plan whose steps are its offsets. One thread uses it at a time."""

    def __init__(self, stream: Stream, info: ObjectInfo) -> None:
        self.stream, self._info, self._planned_end = stream, info, 0

    def read(self, start: int, end: int, horizon: int) -> memoryview:
        """Return a range, and have the daemon fetch what follows it, up to `horizon`."""
        self._planned_end = max(self._planned_end, start)
        while (first := self._planned_end) < min(horizon, end + _MAX_AHEAD_BYTES):
            self._planned_end = min(first + _STEP_BYTES, horizon)
            self.stream.expect(Expected(_wanted([(self._info, first, self._planned_end)]), 0, self._planned_end - 1))
        self.stream.read(_wanted([(self._info, start, end)]), sink := Flat(), step=start)
        self.stream.passed(0, end - 1)
        return sink.result().data


class Reads:
    """It belongs to one event loop. Like a new job, it trusts nothing that a store said before it was made."""

    def __init__(self, client: Client) -> None:
        self._client, self._started_at = client, time.time()
        self._stats = Batcher(self._stat_all)
        self._reads = Batcher(self._read_all)
        self._streaks: OrderedDict[_Place, tuple[int, int]] = OrderedDict()
        """Where requests have ended, with the bytes and the number of those that led there without a gap."""
        self._idle: dict[_Place, tuple[_Reader, asyncio.TimerHandle]] = {}

    def _asked_after(self, urls: Iterable[str]) -> float | None:
        """Local files have a stricter rule of their own: they are looked at for each request."""
        return None if any(url.startswith("file://") for url in urls) else self._started_at

    def stat(self, url: str) -> "asyncio.Future[tuple[ObjectInfo, float]]":
        return self._stats.call(url)

    async def browse(self, query: PageQuery) -> tuple[list[tuple[ObjectInfo, float]], list[str], str | None]:
        return await asyncio.to_thread(self._client.browse, query, self._asked_after([query.prefix]))

    def _stat_all(self, urls: list[str]) -> list[tuple[ObjectInfo, float]]:
        return self._client.stat_with_times(urls, self._asked_after(urls))

    def _read_all(self, spans: list[_Span]) -> list[bytes]:
        self._client.read(_wanted(spans), sink := Slices())
        return sink.result()

    async def chunks(self, info: ObjectInfo, start: int, end: int) -> AsyncGenerator[bytes | memoryview, None]:
        """Yield a range in pieces of `CHUNK_BYTES`. Each is read while the one before is being sent."""
        horizon = self._horizon(info, start, end)
        reader = self._take_idle((info, start))
        if reader is None and horizon == end and end - start <= CHUNK_BYTES:
            yield await self._reads.call((info, start, end))
            return
        reader, loop = reader or _Reader(self._client.stream(), info), asyncio.get_running_loop()

        def read_from(at: int) -> "asyncio.Future[memoryview]":
            return loop.run_in_executor(None, reader.read, at, min(at + CHUNK_BYTES, end), horizon)

        reading, is_kept = read_from(start), False
        try:
            for at in range(start + CHUNK_BYTES, end, CHUNK_BYTES):
                chunk, reading = await reading, read_from(at)
                yield chunk
            chunk = await reading
            if is_kept := horizon > end:
                self._keep_idle((info, end), reader)
            yield chunk
        finally:
            if not is_kept:
                reader.stream.interrupt()
                with contextlib.suppress(Exception):  # the reply has ended, or has reported it
                    await reading
                reader.stream.close()

    def _horizon(self, info: ObjectInfo, start: int, end: int) -> int:
        """Return how far to fetch: past a request's end only once earlier ones have shown a sequential reader."""
        streak_bytes, requests = self._streaks.pop((info, start), (0, 0))
        if end < info.size:
            put_last(self._streaks, (info, end), (streak_bytes + end - start, requests + 1), _STREAKS)
        is_sequential = streak_bytes >= _PROOF_BYTES and requests >= _PROOF_REQUESTS
        return min(info.size, end + min(2 * streak_bytes, _MAX_AHEAD_BYTES)) if is_sequential else end

    def _take_idle(self, place: _Place) -> _Reader | None:
        if place not in self._idle:
            return None
        reader, timer = self._idle.pop(place)
        timer.cancel()
        return reader

    def _keep_idle(self, place: _Place, reader: _Reader) -> None:
        """Keep a reader for the request that goes on from here, since its plan lasts as long as it does."""
        self._drop_idle(place)
        self._idle[place] = reader, asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_idle, place)
        if len(self._idle) > _IDLE_READERS:
            self._drop_idle(next(iter(self._idle)))

    def _drop_idle(self, place: _Place) -> None:
        if reader := self._take_idle(place):
            reader.stream.close()

    def close(self) -> None:
        for place in list(self._idle):
            self._drop_idle(place)
