"""When a slow GET earns a twin. No I/O: callers report what they saw."""

import statistics
from collections import deque

_EXTRA_SHARE = 0.03
_MAX_CREDIT = 20.0
_SLOW_MEDIANS = 4
_SOONEST_SECONDS = 0.2
_UNKNOWN_SECONDS = 2.0
_SLOW_BYTES_PER_SECOND = 10e6


class Hedging:
    """Each finished GET earns 3% of a twin, so twins never add more than that to the requests."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=64)
        self._seen = 0
        self._credit = 0.0
        self._slow_seconds = _UNKNOWN_SECONDS

    def delay_seconds(self, size_bytes: int) -> float:
        return self._slow_seconds + size_bytes / _SLOW_BYTES_PER_SECOND

    def finished(self, seconds: float) -> None:
        self._recent.append(seconds)
        self._credit = min(_MAX_CREDIT, self._credit + _EXTRA_SHARE)
        self._seen += 1
        if self._seen % 16 == 0:
            self._slow_seconds = max(_SOONEST_SECONDS, _SLOW_MEDIANS * statistics.median(self._recent))

    def try_spend(self) -> bool:
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
