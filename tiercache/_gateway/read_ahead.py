"""Reading one object forwards, with a plan whose steps are its offsets.

A call to the daemon costs as much as sending a few megabytes does. So where the plan has room to hold them, many
megabytes are looked up at once, and copied a piece at a time as the client takes them.
"""

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ranges
from tiercache._base.rules import MAX_GET_BYTES
from tiercache._base.units import MIB
from tiercache._client.locations import SavedLocations
from tiercache._client.sinks import Flat
from tiercache._client.stream import Expected, Stream
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting

CHUNK_BYTES = MAX_GET_BYTES
MAX_AHEAD_BYTES = 256 * MIB

_STEP_BYTES = 32 * MIB
_COPY_BYTES = 4 * MIB

Span = tuple[ObjectInfo, int, int]
"""An object's bytes from a start up to an end."""


def wanted(spans: list[Span], counting: Counting = Counting.SERVED) -> Wanted:
    infos, starts, ends = zip(*spans, strict=True)
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    return Wanted(list(infos), Ranges.of(range(len(spans)), starts, lengths), counting=counting)


class ForwardReader:
    """One thread uses it at a time."""

    def __init__(self, stream: Stream, info: ObjectInfo) -> None:
        self._stream, self._info, self._planned_end = stream, info, 0
        self._locations: SavedLocations | None = None
        self._located = range(0)

    def read(self, start: int, end: int, horizon: int) -> memoryview:
        """Return the first piece of a range, and have the daemon fetch what follows it, up to `horizon`."""
        if start not in self._located:
            self._plan(start, horizon)
            if end - start <= CHUNK_BYTES or (self._stream.lookahead_bytes or 0) < 2 * _STEP_BYTES:
                return self._read_now(start, end, Counting.SERVED)
            self._locate(start, min(end, start + _STEP_BYTES))
        first, sink = start - self._located.start, Flat()
        if self._locations and self._locations.copy_bytes(first, min(first + _COPY_BYTES, len(self._located)), sink):
            return sink.result().data
        return self._read_now(start, self._located.stop, Counting.REPEATED)  # it has been evicted since

    def close(self) -> None:
        """End the plan. A thread may still be reading, so the socket itself is closed with the last reference."""
        self._stream.interrupt()

    def _plan(self, start: int, horizon: int) -> None:
        """Release what lies before `start`, and announce the steps that follow it."""
        self._stream.passed(0, start - 1)
        self._planned_end = max(self._planned_end, start)
        while (first := self._planned_end) < min(horizon, start + MAX_AHEAD_BYTES):
            self._planned_end = min(first + _STEP_BYTES, horizon)
            step = wanted([(self._info, first, self._planned_end)])
            step.ranges = step.ranges.cut(CHUNK_BYTES)
            self._stream.expect(Expected(step, 0, self._planned_end - 1))

    def _read_now(self, start: int, end: int, counting: Counting) -> memoryview:
        chunk = wanted([(self._info, start, min(end, start + CHUNK_BYTES))], counting)
        self._stream.read(chunk, sink := Flat(), step=start)
        return sink.result().data

    def _locate(self, start: int, end: int) -> None:
        span = wanted([(self._info, start, end)])
        self._stream.read(span, locations := SavedLocations(span.ranges), step=start)
        self._locations, self._located = locations, range(start, end)
