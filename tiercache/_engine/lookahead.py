"""How far ahead a plan stages. No I/O: callers supply the time.

It doubles when the reader has had to wait for loads, unless loads are queueing already. It halves,
when the reader has not waited for a long while, and half would still last it a second: any machine
pauses now and then. A level that proved too low is left alone for twice as long the next time.
"""

from tiercache._base.rules import SCAN_AHEAD_BYTES
from tiercache._base.units import MIB

_FLOOR_BYTES = 16 * MIB
_WAIT_SHARE = 0.02
_COVER_SECONDS = 1.0
_FIRST_CALM_SECONDS = 10.0
_MAX_CALM_SECONDS = 640.0


class Lookahead:
    """The depth of one plan. That of a scan stays the same, and all others tune themselves."""

    def __init__(self, now: float, is_scan: bool = False) -> None:
        self._bytes = SCAN_AHEAD_BYTES if is_scan else 4 * _FLOOR_BYTES
        self._is_scan = is_scan
        self._floor_bytes = _FLOOR_BYTES
        self._limit_bytes = self._bytes
        self._last_read_at = self._calm_since = now
        self._calm_seconds = _FIRST_CALM_SECONDS
        self._shrunk = False
        self._settle_bytes = self._calm_bytes = 0

    def within(self, limit_bytes: int) -> int:
        self._limit_bytes = limit_bytes
        return min(self._bytes, limit_bytes)

    def note_planned(self, size_bytes: int) -> None:
        """Keep the depth large enough for two reads of this size."""
        if not self._is_scan:
            self._floor_bytes = max(self._floor_bytes, 2 * size_bytes)
            self._bytes = max(self._bytes, self._floor_bytes)

    def note_read(self, size_bytes: int, waited_seconds: float, is_backlogged: bool, now: float) -> None:
        elapsed, self._last_read_at = now - self._last_read_at, now
        if self._is_scan:
            return
        self._settle_bytes -= size_bytes
        self._calm_bytes += size_bytes
        if waited_seconds > _WAIT_SHARE * elapsed:
            self._calm_since, self._calm_bytes = now, 0
            if self._settle_bytes <= 0 and self._bytes < self._limit_bytes and not is_backlogged:
                if self._shrunk:
                    self._calm_seconds = min(2 * self._calm_seconds, _MAX_CALM_SECONDS)
                # What is already staged was started at the old depth, and says nothing about the new.
                self._settle_bytes, self._bytes, self._shrunk = self._bytes, 2 * self._bytes, False
        elif (calm_seconds := now - self._calm_since) > self._calm_seconds:
            half_bytes = max(self._floor_bytes, self._bytes // 2)
            if _COVER_SECONDS * self._calm_bytes / calm_seconds <= half_bytes < self._bytes:
                self._bytes, self._shrunk = half_bytes, True
            self._calm_since, self._calm_bytes = now, 0
