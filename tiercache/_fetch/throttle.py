"""How many requests a bucket or host gets while it asks for fewer. No I/O: callers supply the time.

Each refusal lowers the limit by one and each success raises it by a fraction, so it settles where about one request
in ten is refused, and the occasional 503 of a healthy store lowers nothing. Once refusals stop, it doubles each round.
"""

import math

_FIRST_LIMIT = 8
_GROWTH = 0.1
_CALM_SECONDS = 1.0
_FELT_SECONDS = 5.0
_FORGET_SECONDS = 30.0
_MIN_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 1.0


class Throttle:
    def __init__(self, in_flight: int, now: float) -> None:
        self.limit = float(max(in_flight, _FIRST_LIMIT))
        self.held_until = now
        """Nothing is sent before this time, which a `Retry-After` has named."""
        self.served_at = -math.inf
        self._began_at = self._refused_at = now

    def pause_seconds(self, now: float) -> float:
        """Return how long a refused request may keep its slot, which lowers the rate even if refusals are instant."""
        unserved_seconds = now - max(self._began_at, self.served_at)
        return min(_MAX_PAUSE_SECONDS, max(_MIN_PAUSE_SECONDS, unserved_seconds / 8))

    def refused(self, now: float, hold_seconds: float) -> None:
        self.limit = max(1.0, self.limit - 1)
        self._refused_at, self.held_until = now, max(self.held_until, now + hold_seconds)

    def served(self, now: float) -> None:
        self.limit += 1 if now - self._refused_at > _CALM_SECONDS else _GROWTH + 1 / self.limit
        self.served_at = now

    def is_felt(self, now: float, usual_limit: float) -> bool:
        """Say whether the throttle makes requests wait, or has recently halved their number."""
        return now < self.held_until or (self.limit < usual_limit / 2 and now - self._refused_at < _FELT_SECONDS)

    def is_over(self, now: float, usual_limit: float) -> bool:
        """Say whether the throttle no longer holds any request back."""
        has_recovered = self.limit > 2 * usual_limit or now - max(self._refused_at, self.held_until) > _FORGET_SECONDS
        return has_recovered and now >= self.held_until

    def note(self, began: float, now: float, in_flight: int, is_queued: bool) -> None:
        """Ignore a finished request's latency, since only the store's answers move this limit."""
