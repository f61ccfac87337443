"""How many requests a store gets at once. No I/O: callers supply the time.

While requests queue, the limit grows by half each round. Where that only made each request slower,
the store or this machine is the bottleneck, so the step is taken back and tried again later.
"""

import statistics

_FLOOR = 96
_GROWTH = 1.5
_SLOWER = 1.3
_ROUND_SECONDS = 0.1
_HOLD_SECONDS = 0.75


class Concurrency:
    def __init__(self, most: int) -> None:
        self._floor, self._most = min(_FLOOR, most), most
        self.limit = self._floor
        self._seconds: list[float] = []
        self._round_began = self._held_until = 0.0
        self._peak = 0
        self._was_queued = False
        self._before_growth: tuple[int, float] | None = None

    def note(self, began: float, now: float, in_flight: int, is_queued: bool) -> None:
        """Record a finished request. Its latency counts only if it began under the present limit."""
        self._peak, self._was_queued = max(self._peak, in_flight), self._was_queued or is_queued
        if began > self._round_began:
            self._seconds.append(now - began)
        if len(self._seconds) >= max(1, self._peak // 2) and now - self._round_began >= _ROUND_SECONDS:
            self._end_round(statistics.median(self._seconds), now)
            self._seconds, self._round_began, self._peak, self._was_queued = [], now, 0, False

    def _end_round(self, latency_seconds: float, now: float) -> None:
        before, self._before_growth = self._before_growth, None
        if before and latency_seconds > _SLOWER * before[1]:
            self.limit, self._held_until = before[0], now + _HOLD_SECONDS
        elif not self._was_queued:
            self.limit = max(self._floor, min(self.limit, 2 * self._peak))
        elif now >= self._held_until and self.limit < self._most:
            self._before_growth = self.limit, latency_seconds
            self.limit = min(self._most, int(self.limit * _GROWTH))
