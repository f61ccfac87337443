"""How one endpoint has answered since the engine started, for the dashboard and the metrics.

Every attempt passes through the daemon's fetcher, also one that a fetch worker carries out, so all are counted here.
"""

import bisect
import re
import time
from collections import Counter
from dataclasses import dataclass

from tiercache._origins.base import TransientError
from tiercache.errors import AccessError, NotFoundError, ObjectChangedError, StoreError

LATENCY_BOUNDS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
FAILURE_KINDS = ("throttled", "server", "timeout", "connection", "denied", "other")

_MAX_ERROR_CHARACTERS = 500
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?\S*[^\s:,.;]")


def without_secrets(text: str) -> str:
    """Remove the logins and the queries from the URLs in a text, since a query may be a signature."""
    return _LOGIN_OR_QUERY.sub("", text)


@dataclass(frozen=True, slots=True)
class StoreHealth:
    """A snapshot of one endpoint. Its counts only ever grow, and include retries."""

    endpoint: str
    in_flight: int
    queued: int
    """Requests that wait for their turn, because of the limit on concurrency or a `Retry-After`."""
    retrying: int
    """Requests that have failed at least once and will be, or are being, sent again."""
    is_throttled: bool
    """Whether fewer requests than usual are sent now, because the store asked for that."""
    failures: dict[str, int]
    """Failed attempts for each of `FAILURE_KINDS`. A missing or changed object is an answer, and no failure."""
    last_error: str | None
    last_error_at: float | None
    """In seconds since 1970."""
    latency_counts: tuple[int, ...]
    """Answered attempts by their time until the last byte: a count for each bound, and one for slower ones."""
    latency_sum_seconds: float


class Outcomes:
    """The counters behind `StoreHealth`."""

    def __init__(self) -> None:
        self.failures: Counter[str] = Counter(dict.fromkeys(FAILURE_KINDS, 0))
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self.latency_counts = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1)
        self.latency_sum_seconds = 0.0

    def answered(self, seconds: float) -> None:
        self.latency_counts[bisect.bisect_left(LATENCY_BOUNDS_SECONDS, seconds)] += 1
        self.latency_sum_seconds += seconds

    def failed(self, error: StoreError, seconds: float) -> None:
        if isinstance(error, NotFoundError | ObjectChangedError):
            self.answered(seconds)
            return
        final_kind = "denied" if isinstance(error, AccessError) else "other"
        self.failures[error.kind if isinstance(error, TransientError) else final_kind] += 1
        self.last_error, self.last_error_at = without_secrets(str(error))[:_MAX_ERROR_CHARACTERS], time.time()
