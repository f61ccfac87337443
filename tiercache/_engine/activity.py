"""What jobs wait for, kept for the dashboard and the metrics. No I/O.

Clients choose the names and the numbers, so only the latest names are kept, and impossible numbers are ignored.
"""

import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tiercache._base.recent import put_last

CAUSES = ("store", "disk", "decode", "copy")
MAX_JOBS = 256

_MAX_NOTE_SECONDS = 365 * 86400
_RECENT_SECONDS = 30.0
_LATEST_SECONDS = 2.0
_FRESH_SECONDS = 2.0
_NEGLIGIBLE_SHARE = 0.05


@dataclass(slots=True)
class CurrentWait:
    """What one connection's read waits for, "store" or "disk", and since when on the monotonic clock."""

    wait: tuple[str, float] | None = None

    @contextlib.contextmanager
    def on(self, cause: str) -> Iterator[None]:
        self.wait = cause, time.monotonic()
        try:
            yield
        finally:
            self.wait = None


@dataclass(slots=True)
class WaitTotals:
    """Seconds that a job's loaders ran, added up over its ranks, and how many of them went on each cause."""

    seconds: float = 0.0
    waits: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))

    @property
    def share(self) -> float:
        return min(1.0, sum(self.waits.values()) / self.seconds) if self.seconds else 0.0

    @property
    def bottleneck(self) -> str:
        return "none" if self.share < _NEGLIGIBLE_SHARE else max(CAUSES, key=self.waits.__getitem__)

    def add(self, seconds: float, waits: Mapping[str, float], kept: float = 1.0) -> None:
        self.seconds = self.seconds * kept + seconds
        self.waits = {cause: self.waits[cause] * kept + waits.get(cause, 0.0) for cause in CAUSES}


@dataclass(slots=True)
class WaitSpan:
    """An amount of time in seconds, and the moment at which its last part ended."""

    seconds: float = 0.0
    ended_at: float = -math.inf

    def add(self, seconds: float, now: float) -> None:
        self.seconds, self.ended_at = self.seconds + seconds, now

    def after(self, start: float) -> float:
        """Return how many of these seconds may have come after `start`."""
        return max(0.0, min(self.seconds, self.ended_at - start))


@dataclass(slots=True)
class JobActivity:
    """One job's waits. `recent` decays, so that a cold first epoch is forgotten, and `latest` decays in seconds."""

    seen_at: float
    total: WaitTotals = field(default_factory=WaitTotals)
    recent: WaitTotals = field(default_factory=WaitTotals)
    latest: WaitTotals = field(default_factory=WaitTotals)
    noted_at: float = -math.inf
    reported_at: float = -math.inf
    """When a loader last said what it waited for."""
    sampled: WaitSpan = field(default_factory=WaitSpan)
    sampled_waits: WaitSpan = field(default_factory=WaitSpan)
    """The time and the waiting that the daemon has counted by itself since a loader's last report."""
    stall: WaitSpan = field(default_factory=WaitSpan)

    def add(self, seconds: float, waits: Mapping[str, float], now: float) -> None:
        age, self.noted_at = max(0.0, now - self.noted_at), now
        self.total.add(seconds, waits)
        self.recent.add(seconds, waits, math.exp(-age / _RECENT_SECONDS))
        self.latest.add(seconds, waits, math.exp(-age / _LATEST_SECONDS))

    def stalled_seconds(self, now: float) -> float:
        """Return how long the longest of its present waits for the store has lasted."""
        return self.stall.seconds if now - self.stall.ended_at < _FRESH_SECONDS else 0.0

    def present(self, now: float) -> WaitTotals:
        """Return the recent waiting, or that of the last few seconds if most of those went on the store."""
        latest = self.latest
        is_held_up = now - self.noted_at < _FRESH_SECONDS and latest.waits["store"] > max(1.0, latest.seconds / 2)
        return latest if is_held_up else self.recent


class Activity:
    """The waits of all jobs. `jobs` is ordered by when each was last heard from."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.jobs: OrderedDict[str, JobActivity] = OrderedDict()
        self.connected_jobs: set[str] = set()
        self._clock = clock

    def note_waits(self, job: str, seconds: float, waits: Mapping[str, float]) -> None:
        """Record that one of the job's loaders ran for `seconds` more, and how long it waited for each cause.

        What `note_sample` has counted of the same stretch of time is not counted again.
        """
        if not 0 < seconds <= _MAX_NOTE_SECONDS:
            return
        waits = {cause: waits[cause] for cause in CAUSES if 0 < waits.get(cause, 0.0) <= _MAX_NOTE_SECONDS}
        now = self._clock()
        noted = self._seen(job, now)
        room = seconds - noted.sampled_waits.after(now - seconds)
        kept = min(1.0, max(0.0, room) / sum(waits.values())) if waits else 1.0
        new_seconds = max(0.0, seconds - noted.sampled.after(now - seconds))
        noted.add(new_seconds, {cause: wait * kept for cause, wait in waits.items()}, now)
        noted.reported_at, noted.sampled, noted.sampled_waits = now, WaitSpan(), WaitSpan()

    def note_sample(self, job: str, seconds: float, cause: str | None, idle_seconds: float) -> None:
        """Record that the daemon watched the job's reads for `seconds`, and found one waiting for `cause`, or none.

        The last of them began `idle_seconds` ago. If a loader has reported since, that loader keeps the job's time.
        """
        now = self._clock()
        read_at = now if cause else now - idle_seconds
        if not cause and job in self.jobs and self.jobs[job].reported_at > read_at:
            return
        noted = self._seen(job, read_at)
        noted.add(seconds, {cause: seconds} if cause else {}, now)
        noted.sampled.add(seconds, now)
        if cause:
            noted.sampled_waits.add(seconds, now)

    def note_stall(self, job: str, seconds: float) -> None:
        """Record that one of the job's waits for the store has lasted so long, and goes on."""
        now = self._clock()
        if job in self.jobs and self.jobs[job].stalled_seconds(now) <= seconds <= _MAX_NOTE_SECONDS:
            self.jobs[job].stall = WaitSpan(seconds, now)

    def _seen(self, job: str, at: float) -> JobActivity:
        noted = self.jobs.get(job) or JobActivity(at)
        noted.seen_at = max(noted.seen_at, at)
        return put_last(self.jobs, job, noted, MAX_JOBS)
