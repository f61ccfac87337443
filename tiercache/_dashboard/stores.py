"""How each store has answered in the last minute, from snapshots of the fetchers' counters. No I/O."""

import bisect
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tiercache._fetch.health import LATENCY_BOUNDS_SECONDS, StoreHealth

MAX_STORES = 16
_RECENT_SECONDS = 60.0
_SNAPSHOT_SECONDS = 1.0
_TAIL_SHARE = 0.99


@dataclass(frozen=True)
class StoreView:
    """One store's row. `health` counts from the daemon's start, and the other fields cover the last minute."""

    health: StoreHealth
    answers: int
    failures: dict[str, int]
    mean_seconds: float | None
    tail_seconds: float | None
    """A time within which 99% of the answers came. It is the last bound even where they took longer."""
    silent_seconds: float
    """For how long requests have been waiting without one good answer."""


class _Store:
    def __init__(self, health: StoreHealth, now: float) -> None:
        self.health = health
        self.answered_at = self.used_at = now
        self._snapshots: deque[tuple[float, StoreHealth]] = deque()
        self._is_young, self._was_waiting = True, False

    def note(self, health: StoreHealth, now: float) -> None:
        is_waiting = bool(health.in_flight or health.queued or health.retrying)
        if not (is_waiting and self._was_waiting) or health.latency_counts != self.health.latency_counts:
            self.answered_at = now
        if is_waiting or health != self.health:
            self.used_at = now
        self.health, self._was_waiting = health, is_waiting
        if not self._snapshots or now - self._snapshots[-1][0] >= _SNAPSHOT_SECONDS:
            self._snapshots.append((now, health))
        while now - self._snapshots[0][0] > _RECENT_SECONDS:
            self._snapshots.popleft()
            self._is_young = False

    def view(self, now: float) -> StoreView:
        health = self.health
        counts, seconds, failures = list(health.latency_counts), health.latency_sum_seconds, health.failures
        if not self._is_young:
            before = self._snapshots[0][1]
            counts = [count - old for count, old in zip(counts, before.latency_counts, strict=True)]
            seconds -= before.latency_sum_seconds
            failures = {kind: count - before.failures[kind] for kind, count in failures.items()}
        if not (answers := sum(counts)):
            return StoreView(health, 0, failures, None, None, now - self.answered_at)
        tail = bisect.bisect_left(list(itertools.accumulate(counts[:-2])), _TAIL_SHARE * answers)
        return StoreView(
            health, answers, failures, seconds / answers, LATENCY_BOUNDS_SECONDS[tail], now - self.answered_at
        )


class StoreWatch:
    """Follows the counters that `health` returns. Call `views` every few seconds, since each call takes a snapshot."""

    def __init__(self, health: Callable[[], list[StoreHealth]]) -> None:
        self._health = health
        self._stores: dict[str, _Store] = {}

    def views(self) -> list[StoreView]:
        """Return the rows of the stores that were used last, in the order of their names."""
        now = time.monotonic()
        for health in self._health():
            self._stores.setdefault(health.endpoint, _Store(health, now)).note(health, now)
        latest = sorted(self._stores.values(), key=lambda store: -store.used_at)[:MAX_STORES]
        return [store.view(now) for store in sorted(latest, key=lambda store: store.health.endpoint)]
