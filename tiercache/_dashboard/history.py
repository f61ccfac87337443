"""The series behind the charts: the last minutes from memory, and longer spans from the ledger. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiercache._cost.timeline import DAY, HOUR, MINUTE, Timeline, utc_text
from tiercache._cost.usage import Usage

SERIES = (
    *("ram_bytes", "disk_bytes", "origin_bytes", "ram_reads", "disk_reads", "origin_reads"),
    *("peer_bytes", "peer_reads", "bytes", "requests", "cost_usd"),
)
LIVE_SECONDS = 300
LEDGER_STEPS = {HOUR: MINUTE, DAY: HOUR, 7 * DAY: HOUR, 60 * DAY: DAY}
"""The spans that come from the ledger, and the length of a step in each."""
_LIVE_STEPS = 60
_CLOSEST_SAMPLES_SECONDS = 0.25


class History:
    """Samples of the ledger's running totals, over the last `LIVE_SECONDS`. Callers supply the time."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, ...]] = deque()

    def note(self, now: float, total: Usage) -> None:
        samples = self._samples
        if len(samples) >= 2 and now - samples[-2][0] < _CLOSEST_SAMPLES_SECONDS:
            samples.pop()
        samples.append((now, *(getattr(total, name) for name in SERIES)))
        while len(samples) > 2 and samples[1][0] < now - LIVE_SECONDS:
            samples.popleft()

    def rates(self) -> tuple[float, dict[str, list[float]]]:
        """Return the length of a step, and each series' rate a second in the steps up to the last sample.

        The steps cover the history, but at least a minute. It needs one sample.
        """
        times, *series = np.array(self._samples).T
        step_seconds = min(LIVE_SECONDS, max(60, 6 * math.ceil((times[-1] - times[0]) / 6))) / _LIVE_STEPS
        edges = times[-1] - step_seconds * np.arange(_LIVE_STEPS, -1, -1)
        return step_seconds, {
            # A ledger that was deleted starts again from nothing.
            name: (np.diff(np.interp(edges, times, totals)).clip(0) / step_seconds).tolist()
            for name, totals in zip(SERIES, series, strict=True)
        }


def _day(seconds: float) -> str:
    return utc_text(seconds)[:10]


def _events(usage: Usage) -> int:
    return usage.requests + usage.ram_reads + usage.disk_reads + usage.peer_reads + usage.origin_reads


def _gap_note(days: set[str], step_seconds: int, by_day: Mapping[str, Usage], timeline: Timeline) -> str | None:
    """Say what the ledger has in these days that it cannot place in a step."""
    if months := sorted({day[:7] for day in days} & by_day.keys()):
        return f"The ledger has only a monthly total for part of {' and '.join(months)}, which the charts leave out."
    untimed = {day: _events(by_day[day]) for day in days if day in by_day and step_seconds < DAY}
    for (seconds, start), usage in timeline.periods.items():
        if seconds == HOUR and _day(start) in untimed:
            untimed[_day(start)] -= _events(usage)
    if partial := sorted(day for day, events in untimed.items() if events > 0):
        return f"Some reads up to {partial[-1]} were recorded without their time of day. “Last 60 days” has them."
    return None


def past(span_seconds: int, now: float, by_day: Mapping[str, Usage], timeline: Timeline) -> dict[str, Any]:
    """Return the series for a span of `LEDGER_STEPS`, by UTC minute, hour or day. The last step is still under way."""
    step_seconds = LEDGER_STEPS[span_seconds]
    end = (int(now // step_seconds) + 1) * step_seconds
    starts, nothing = range(end - span_seconds, end, step_seconds), Usage()
    steps = [
        by_day.get(_day(start), nothing)
        if step_seconds == DAY
        else timeline.periods.get((step_seconds, start), nothing)
        for start in starts
    ]
    return {
        "step_seconds": step_seconds,
        "starts_at": starts[0],
        "rates": {name: [getattr(usage, name) / step_seconds for usage in steps] for name in SERIES},
        "note": _gap_note({_day(start) for start in starts}, step_seconds, by_day, timeline),
    }
