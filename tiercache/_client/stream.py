"""A reader that says what it will read. It has a connection of its own, which holds its plan."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tiercache._base.ranges import Ranges
from tiercache._client.channel import Channel, DisconnectedError, spent_of
from tiercache._client.connector import Connector
from tiercache._client.metering import Spent
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._protocol import messages, replies
from tiercache.errors import TiercacheError

T = TypeVar("T")

_TELLING_SECONDS = 1.0


class InterruptedStreamError(Exception):
    """Another thread has ended the stream."""


@dataclass(slots=True)
class Expected:
    """Reads that are due by `step`, and optionally the run of each, tagged with the step that ends it."""

    wanted: Wanted
    epoch: int
    step: int
    runs: Ranges | None = None
    epoch_bytes: int = 0


class Stream:
    """One thread uses it at a time. It remembers its plan, and tells it again to a new daemon."""

    def __init__(self, connector: Connector, job: str | None = None, indexing: bool = False) -> None:
        self._connector, self._job, self._indexing = connector, job, indexing
        self._channel: Channel | None = None
        self._begin = messages.Begin()
        self._expected: deque[Expected] = deque()
        self._unsent: deque[Expected] = deque()
        self._advance: messages.Advance | None = None
        self._waited: deque[messages.Waited] = deque(maxlen=16)
        self._is_planning = self._interrupted = False
        self._earlier = Spent()
        self._progress: replies.Progress | None = None

    @property
    def lookahead_bytes(self) -> int | None:
        """How far ahead the daemon stages: 0 while none of the data needs staging, and None before it has said."""
        return self._progress.lookahead_bytes if self._progress else None

    @property
    def spent(self) -> Spent:
        return self._earlier.plus(spent_of(self._progress) if self._progress else Spent())

    def begin(self, window_bytes: int = 0, is_scan: bool = False) -> None:
        """Start a new plan, whose steps count from zero."""
        self._begin = messages.Begin(window_bytes, is_scan)
        self._expected.clear()
        self._unsent.clear()
        self._advance, self._is_planning = None, False

    def expect(self, expected: Expected) -> None:
        """Add to the plan. It is sent with the next call that reaches the daemon."""
        self._expected.append(expected)
        self._unsent.append(expected)

    def passed(self, epoch: int, step: int) -> None:
        while self._expected and self._expected[0].step <= step:
            self._expected.popleft()
        self._advance = messages.Advance(epoch, step)

    def note_waits(self, seconds: float, waits: dict[str, float]) -> None:
        """From any thread: tell the dashboard, with the next call, what the consumer has waited for."""
        self._waited.append(messages.Waited(seconds, waits))

    def tell_waiting(self, seconds: float, whole_seconds: float, stage: messages.Stage, otherwise: str) -> str | None:
        """From any thread: send `messages.Waiting` on another connection, since this one's read may be what waits.

        Returns the cause that the daemon counted, or None where no daemon heard.
        """
        if (own := self._channel) and not own.is_embedded:
            with contextlib.suppress(TiercacheError, DisconnectedError, OSError):
                if channel := self._connector.find(self._job, _TELLING_SECONDS):
                    with contextlib.closing(channel):
                        request = messages.Waiting(seconds, whole_seconds, stage, otherwise)
                        return channel.call(request, replies.Done).text
        return None

    def flush(self) -> None:
        """Send what has been added to the plan."""
        if self._unsent or self._expected:
            self._run(Channel.flush)

    def ask(self) -> None:
        """Flush, and learn how the plan stands."""
        self._progress = self._run(lambda channel: channel.call(messages.GetProgress(), replies.Progress))

    def read(self, wanted: Wanted, sink: Sink, epoch: int = 0, step: int = 0) -> None:
        self._progress = self._run(lambda channel: channel.read(wanted, sink, self._indexing, epoch, step))

    def interrupt(self) -> None:
        """From any thread: make this and every later call raise `InterruptedStreamError`."""
        self._interrupted = True
        if channel := self._channel:
            channel.interrupt()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.meter_prefetches()
            self._channel.close()
        self._earlier, self._progress, self._channel = self.spent, None, None

    def _run(self, work: Callable[[Channel], T]) -> T:
        return self._connector.retry(lambda: self._attempt(work))

    def _attempt(self, work: Callable[[Channel], T]) -> T:
        try:
            if self._channel is None or not self._connector.is_current(self._channel):
                self.close()
                self._channel = self._connector.open(self._job)
                self._unsent, self._is_planning = self._expected.copy(), False
            if self._interrupted:
                raise InterruptedStreamError
            self._catch_up(self._channel)
            return work(self._channel)
        except DisconnectedError:
            if self._interrupted:
                raise InterruptedStreamError from None
            raise

    def _catch_up(self, channel: Channel) -> None:
        if not self._is_planning:
            channel.post(self._begin)
            self._is_planning = True
        if self._advance:
            channel.post(self._advance)
            self._advance = None
        while self._waited:
            channel.post(self._waited.popleft())
        while self._unsent:
            new = self._unsent.popleft()
            runs = b"" if new.runs is None else messages.pack_ranges(new.runs) + messages.pack(new.runs.tags)
            target = channel.target(new.wanted)
            channel.post(messages.Expect(target, new.epoch, new.step, new.epoch_bytes, runs, self._indexing))
