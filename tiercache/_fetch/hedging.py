"""Deciding when to hedge a slow GET, which is to send a second copy of it. No I/O: callers report what they saw.

A hedge helps only a request that is slow by itself. When many are slow, it adds to the load and the bill.
"""

from collections import deque

TICK_SECONDS = 0.05
"""Waits are counted in the ticks of a timer, so that a pause of this process causes no hedges."""
_EXTRA_SHARE = 0.03
_MAX_CREDIT = 20.0
_SLOW_MEDIANS = 8
_SLOW_TAILS = 4
_SOONEST_SECONDS = 0.3
_UNKNOWN_SECONDS = 2.0
_SLOW_BYTES_PER_SECOND = 10e6
_FEW_REQUESTS = 2
_CROWD_REQUESTS = 16
_CROWD_SHARE = 0.25
_CROWD_SECONDS = 8.0


class Hedging:
    """Tracks latencies and a budget of hedges. Each successful GET adds 3% of a hedge, which bounds their cost."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=128)
        self._seen = self._running = 0
        self._credit = self._latest_start = self._crowded_until = 0.0
        self._late: set[float] = set()
        self._slow_seconds = _UNKNOWN_SECONDS

    @property
    def soonest_late_seconds(self) -> float:
        """`try_spend` need not hear of a request that has waited less than this."""
        return self._slow_seconds / 2

    def began(self) -> None:
        self._running += 1

    def ended(self, started: float, now: float, succeeded: bool) -> None:
        self._running -= 1
        self._late.discard(started)
        if not succeeded:
            return
        self._latest_start = max(self._latest_start, started)
        self._recent.append(now - started)
        self._credit = min(_MAX_CREDIT, self._credit + _EXTRA_SHARE)
        self._seen += 1
        if self._seen % 16 == 0:
            recent = sorted(self._recent)
            median, tail = recent[len(recent) // 2], recent[len(recent) * 9 // 10]
            self._slow_seconds = max(_SOONEST_SECONDS, _SLOW_MEDIANS * median, _SLOW_TAILS * tail)

    def try_spend(self, started: float, waited_seconds: float, size_bytes: int) -> bool:
        """Say whether to hedge a request that has waited this long, and if so take one hedge from the budget."""
        now, due_seconds = started + waited_seconds, self._slow_seconds + size_bytes / _SLOW_BYTES_PER_SECOND
        is_overtaken = self._latest_start > started
        if is_overtaken and waited_seconds >= due_seconds / 2:
            self._late.add(started)
            # Such as a server that accepts connections slowly. The last of that crowd would look like outliers.
            if len(self._late) > max(_CROWD_REQUESTS, _CROWD_SHARE * self._running):
                self._crowded_until = max(self._crowded_until, now + _CROWD_SECONDS)
        stands_out = now >= self._crowded_until and (is_overtaken or self._running <= _FEW_REQUESTS)
        if self._credit < 1 or waited_seconds < due_seconds or not stands_out:
            return False
        self._credit -= 1
        return True
