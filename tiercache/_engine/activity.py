"""What clients say of their own work, kept for the dashboard and the metrics. No I/O.

Clients choose the names and the numbers, so only the latest names are kept, and impossible numbers are ignored.
"""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

CAUSES = ("store", "disk", "decode", "copy")
MAX_JOBS = 256
MAX_WARMINGS = 16

_MAX_DATASETS_OF_A_WARMING = 16
_MAX_NOTE_SECONDS = 365 * 86400
_RECENT_SECONDS = 30.0
_NEGLIGIBLE_SHARE = 0.05

K = TypeVar("K")
V = TypeVar("V")


@dataclass(slots=True)
class Waiting:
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
class Job:
    """`recent` fades, so that a cold first epoch does not name the bottleneck for ever."""

    seen_at: float
    total: Waiting = field(default_factory=Waiting)
    recent: Waiting = field(default_factory=Waiting)


@dataclass(slots=True)
class Warming:
    datasets: list[str]
    done_bytes: int
    total_bytes: int
    seen_at: float


def _put_last(table: dict[K, V], key: K, value: V, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class Activity:
    """`jobs` and `warmings` are in the order in which they were last heard of."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.jobs: dict[str, Job] = {}
        self.warmings: dict[Hashable, Warming] = {}
        self._clock = clock

    def note_waits(self, job: str, seconds: float, waits: Mapping[str, float]) -> None:
        """One of the job's loaders ran for `seconds` more, and its consumer waited so long for each cause."""
        if not 0 < seconds <= _MAX_NOTE_SECONDS:
            return
        waits = {cause: waits[cause] for cause in CAUSES if 0 < waits.get(cause, 0.0) <= _MAX_NOTE_SECONDS}
        now = self._clock()
        noted = self.jobs.get(job) or Job(now)
        noted.total.add(seconds, waits)
        noted.recent.add(seconds, waits, math.exp(-max(0.0, now - noted.seen_at) / _RECENT_SECONDS))
        noted.seen_at = now
        _put_last(self.jobs, job, noted, MAX_JOBS)

    def note_warming(self, dataset: str, done_bytes: int, total_bytes: int, client: Hashable = None) -> None:
        """The counts are of a whole warming. Where that spans several datasets, `client` ties its notes together."""
        if total_bytes <= 0:
            return
        key = dataset if client is None else (client, total_bytes)
        earlier = self.warmings.get(key)
        datasets = earlier.datasets if earlier and earlier.done_bytes < done_bytes else []
        if dataset not in datasets and len(datasets) < _MAX_DATASETS_OF_A_WARMING:
            datasets.append(dataset)
        warming = Warming(datasets, min(max(0, done_bytes), total_bytes), total_bytes, self._clock())
        _put_last(self.warmings, key, warming, MAX_WARMINGS)
