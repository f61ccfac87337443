"""The gateway's calls to the cache: small reads in batches, and large or sequential ones with read-ahead."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator
from typing import NamedTuple

from tiercache._base.objects import ObjectInfo, PageQuery
from tiercache._base.recent import put_last
from tiercache._base.units import KIB, MIB
from tiercache._client.client import Client
from tiercache._client.sinks import Flat, Slices
from tiercache._gateway.batching import Batcher
from tiercache._gateway.read_ahead import CHUNK_BYTES, MAX_AHEAD_BYTES, ForwardReader, Span, wanted

SMALL_BYTES = MIB

_PROOF_BYTES = 256 * KIB
_PROOF_REQUESTS = 2
_STREAKS = 4096
_IDLE_READERS = 32
_IDLE_SECONDS = 30.0

Entries = tuple[list[tuple[ObjectInfo, float]], list[str], str | None]
"""A page's objects with their times, its folders, and the next page's token."""
_Place = tuple[ObjectInfo, int]


class _Streak(NamedTuple):
    """Requests that each began where the one before ended, once that had been read."""

    size_bytes: int = 0
    requests: int = 0

    @property
    def ahead_bytes(self) -> int:
        is_sequential = self.size_bytes >= _PROOF_BYTES and self.requests >= _PROOF_REQUESTS
        return min(2 * self.size_bytes, MAX_AHEAD_BYTES) if is_sequential else 0


class Reads:
    """It belongs to one event loop. Like a new job, it trusts nothing that a store said before it was made."""

    def __init__(self, client: Client) -> None:
        self._client, self._started_at = client, time.time()
        self._stats = {
            asked_after: Batcher(functools.partial(client.stat_with_times, asked_after=asked_after))
            for asked_after in (None, self._started_at)
        }
        self._small_reads = Batcher(self._read_small)
        self._streaks: OrderedDict[_Place, _Streak] = OrderedDict()
        """By the place at which each has ended."""
        self._idle: dict[_Place, tuple[ForwardReader, asyncio.TimerHandle]] = {}

    def _asked_after(self, url: str) -> float | None:
        """Local files have a stricter rule of their own: they are looked at for each request."""
        return None if url.startswith("file://") else self._started_at

    def stat(self, url: str) -> "asyncio.Future[tuple[ObjectInfo, float]]":
        return self._stats[self._asked_after(url)].call(url)

    async def browse(self, query: PageQuery) -> Entries:
        return await asyncio.to_thread(self._client.browse, query, self._asked_after(query.prefix))

    async def chunks(self, info: ObjectInfo, start: int, end: int) -> AsyncGenerator[bytes | memoryview, None]:
        """Yield a range in pieces of at most `CHUNK_BYTES`."""
        streak, reader = self._streaks.pop((info, start), _Streak()), self._take_idle((info, start))
        horizon = min(info.size, end + streak.ahead_bytes)
        chunk: bytes | memoryview
        if reader or horizon > end or end - start > CHUNK_BYTES:
            reader, at = reader or ForwardReader(self._client.stream(), info), start
            try:
                while True:
                    chunk = reader.copy(at) or await asyncio.to_thread(reader.read, at, end, horizon)
                    if (at := at + len(chunk)) == end:
                        break
                    yield chunk
            finally:
                if at == end < horizon:
                    self._keep_idle((info, end), reader)
                else:
                    reader.close()
        elif end - start > SMALL_BYTES:
            chunk = await asyncio.to_thread(self._read, (info, start, end))
        else:
            chunk = await self._small_reads.call((info, start, end))
        if end < info.size:
            longer = _Streak(streak.size_bytes + end - start, streak.requests + 1)
            put_last(self._streaks, (info, end), longer, _STREAKS)
        yield chunk  # only now, since the client's next request may follow at once

    def _read(self, span: Span) -> memoryview:
        self._client.read(wanted([span]), sink := Flat())
        return sink.result().data

    def _read_small(self, spans: list[Span]) -> list[bytes]:
        self._client.read(wanted(spans), sink := Slices())
        return sink.result()

    def _take_idle(self, place: _Place) -> ForwardReader | None:
        if place not in self._idle:
            return None
        reader, timer = self._idle.pop(place)
        timer.cancel()
        return reader

    def _keep_idle(self, place: _Place, reader: ForwardReader) -> None:
        """Keep a reader for the request that goes on from here, since its plan lasts as long as it does."""
        self._drop_idle(place)
        self._idle[place] = reader, asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_idle, place)
        if len(self._idle) > _IDLE_READERS:
            self._drop_idle(next(iter(self._idle)))

    def _drop_idle(self, place: _Place) -> None:
        if reader := self._take_idle(place):
            reader.close()

    def close(self) -> None:
        for place in list(self._idle):
            self._drop_idle(place)
