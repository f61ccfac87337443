"""The ledger's totals over time, in a fixed amount of memory. No I/O: callers supply the time."""

import math

import numpy as np

from tiercache._cost.usage import Usage

SERIES = ("ram_bytes", "disk_bytes", "origin_bytes", "ram_reads", "disk_reads", "origin_reads", "bytes")
_SAMPLES = 2048
_STEPS = 60
_KEPT_SECONDS = 86400


class History:
    """Samples are running totals, so dropping some of the old ones loses detail and no counts."""

    def __init__(self) -> None:
        self._samples = np.zeros((_SAMPLES, 1 + len(SERIES)))
        self._count = 0

    def note(self, now: float, total: Usage) -> None:
        values = [getattr(total, name) for name in SERIES]
        if self._count >= 2 and (self._samples[self._count - 2 : self._count, 1:] == values).all():
            self._count -= 1  # an idle stretch needs only its ends
        if self._count == _SAMPLES:
            self._thin(now)
        self._samples[self._count] = now, *values
        self._count += 1

    def _thin(self, now: float) -> None:
        """Keep the newest quarter, and one of the others for each 90 seconds of the last day."""
        ticks = np.maximum(self._samples[:, 0], now - _KEPT_SECONDS) // 90
        is_kept = np.diff(ticks, append=math.inf) > 0
        is_kept[-_SAMPLES // 4 :] = True
        self._count = int(is_kept.sum())
        self._samples[: self._count] = self._samples[is_kept]

    def rates(self, window_seconds: int) -> tuple[float, dict[str, list[float]]]:
        """The length of a step, and each series' rate a second in the steps up to the last sample.

        The steps cover the window, or a shorter history, but at least a minute. It needs one sample.
        """
        times, *series = self._samples[: self._count].T
        step_seconds = min(window_seconds, max(60, 6 * math.ceil((times[-1] - times[0]) / 6))) / _STEPS
        edges = times[-1] - step_seconds * np.arange(_STEPS, -1, -1)
        return step_seconds, {
            # A ledger that was deleted starts again from nothing.
            name: (np.diff(np.interp(edges, times, totals)).clip(0) / step_seconds).round(3).tolist()
            for name, totals in zip(SERIES, series, strict=True)
        }
