"""The page's account of what the cache holds: each dataset's cached bytes, the warms, and the size advice."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tiercache._dashboard.sizing import size_advice
from tiercache._engine.engine import Engine
from tiercache._engine.warming import Warming
from tiercache._tiers.tenants import Tenant

_SHOWN_WARMING_SECONDS = 3600
# An answer that took longer than this to work out is used again, so that the page takes a few percent of a core.
_CHEAP_SECONDS, _REUSE_FACTOR = 0.01, 30

Json = dict[str, Any]


class Holdings:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._answers: dict[str | None, tuple[float, Json]] = {}

    def _reused(self, key: str | None, work_out: Callable[[], Json]) -> Json:
        now, began = time.monotonic(), time.thread_time()
        self._answers = {old: answer for old, answer in self._answers.items() if answer[0] > now}
        if key in self._answers:
            return self._answers[key][1]
        answer = work_out()
        if (seconds := time.thread_time() - began) > _CHEAP_SECONDS:
            self._answers[key] = now + _REUSE_FACTOR * seconds, answer
        return answer

    def dataset(self, folder: str, tenants: Sequence[Tenant]) -> Json:
        """The facts of one row, which has all the datasets in a folder. An object that several have counts once."""
        datasets, now = self._engine.datasets, time.time()

        def sizes() -> Json:
            return {"size_bytes": datasets.size_bytes(tenants) or None, "cached_bytes": datasets.cached_bytes(tenants)}

        return (self._reused(folder, sizes) if tenants else {"size_bytes": None, "cached_bytes": None}) | {
            "is_pinned": any(tenant.pinned_until > now for tenant in tenants),
            "is_waiting": any(tenant.waits_until > now and not tenant.warmings for tenant in tenants),
        }

    def sizing(self) -> Json | None:
        return self._reused(None, lambda: {"advice": size_advice(self._engine, time.time())})["advice"]  # type: ignore[no-any-return]

    def warmings(self) -> list[Json]:
        shown_from = time.time() - _SHOWN_WARMING_SECONDS
        return [_warming(one) for one in self._engine.warmings.all if one.ended_at is None or one.ended_at > shown_from]


def _warming(warming: Warming) -> Json:
    rate = warming.bytes_a_second() if warming.state == "running" else None
    return {
        "datasets": warming.urls,
        "state": warming.state,
        "detail": warming.detail,
        "done_bytes": warming.cached_bytes,
        "total_bytes": warming.total_bytes,
        "bytes_a_second": rate,
        "seconds_left": max(0, warming.goal_bytes - warming.cached_bytes) / rate if rate else None,
        "ended_at": warming.ended_at,
    }
