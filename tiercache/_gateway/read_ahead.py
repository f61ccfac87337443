"""Reading one object forwards, with a plan whose steps are its offsets.

A call to the daemon costs as much as sending a few megabytes does. So while the bytes are found in RAM, nothing is
announced, and many megabytes are looked up at once, to be copied a piece at a time as the client takes them.
"""

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ranges
from tiercache._base.rules import MAX_GET_BYTES
from tiercache._base.units import MIB
from tiercache._client.locations import SavedLocations
from tiercache._client.sinks import Flat, Sink
from tiercache._client.stream import Expected, Stream
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting

CHUNK_BYTES = MAX_GET_BYTES
MAX_AHEAD_BYTES = 256 * MIB

_STEP_BYTES = 32 * MIB
_COPY_BYTES = 2 * MIB  # it is still in the processor's cache when it is sent

Span = tuple[ObjectInfo, int, int]
"""An object's bytes from a start up to an end."""


def wanted(spans: list[Span], counting: Counting = Counting.SERVED) -> Wanted:
    infos, starts, ends = zip(*spans, strict=True)
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    return Wanted(list(infos), Ranges.of(range(len(spans)), starts, lengths), counting=counting)


class ForwardReader:
    """One thread uses it at a time. `copy` is the quick way to the next piece, and `read` the sure one."""

    def __init__(self, stream: Stream, info: ObjectInfo) -> None:
        self._stream, self._info, self._planned_end = stream, info, 0
        self._locations: SavedLocations | None = None
        self._located = range(0)
        self._was_in_ram = False
        """Whether the latest read was a cache hit in RAM."""

    def copy(self, start: int) -> memoryview | None:
        """Return the next piece without blocking, or None if it was not looked up or has been evicted since."""
        if self._locations and start in self._located:
            first = start - self._located.start
            if self._locations.copy_bytes(first, min(first + _COPY_BYTES, len(self._located)), sink := Flat()):
                return sink.result().data
        return None

    def read(self, start: int, end: int, horizon: int) -> memoryview:
        """Return the first piece of a range, and have the daemon fetch what follows it, up to `horizon`."""
        if start not in self._located:
            self._stream.passed(0, start - 1)
            if not self._was_in_ram:
                self._plan(start, horizon)
            stop = min(end, start + self._lookahead_bytes)
            if not self._was_in_ram or stop - start <= CHUNK_BYTES:
                return self._read_now(start, end, Counting.SERVED)
            self._locate(start, stop)
        return self.copy(start) or self._read_now(start, self._located.stop, Counting.REPEATED)

    def close(self) -> None:
        """End the plan. A thread may still be reading, so the socket itself is closed with the last reference."""
        self._stream.interrupt()

    @property
    def _lookahead_bytes(self) -> int:
        """How much of the RAM tier the daemon allows this reader, or one step until it has said."""
        return self._stream.lookahead_bytes or _STEP_BYTES

    def _plan(self, start: int, horizon: int) -> None:
        """Announce a little more than the daemon will fetch ahead, so that it can go deeper when reads wait."""
        self._planned_end = max(self._planned_end, start)
        end = min(horizon, start + min(2 * self._lookahead_bytes, MAX_AHEAD_BYTES))
        while (first := self._planned_end) < end:
            self._planned_end = min(first + _STEP_BYTES, horizon)
            step = wanted([(self._info, first, self._planned_end)])
            step.ranges = step.ranges.cut(CHUNK_BYTES)
            self._stream.expect(Expected(step, 0, self._planned_end - 1))

    def _read_now(self, start: int, end: int, counting: Counting) -> memoryview:
        self._read_into(sink := Flat(), wanted([(self._info, start, min(end, start + CHUNK_BYTES))], counting), start)
        return sink.result().data

    def _locate(self, start: int, end: int) -> None:
        span = wanted([(self._info, start, end)])
        self._read_into(locations := SavedLocations(span.ranges), span, start)
        self._locations, self._located = locations, range(start, end)

    def _read_into(self, sink: Sink, span: Wanted, start: int) -> None:
        hit_bytes = self._stream.spent.usage.ram_bytes  # which has no prefetched miss in it
        self._stream.read(span, sink, step=start)
        self._was_in_ram = self._stream.spent.usage.ram_bytes - hit_bytes == span.ranges.total_bytes
