"""Telling the daemon of a consumer's wait while it lasts, and not again when the batch has come."""

import time
from collections import defaultdict

from tiercache._client.stages import Stage
from tiercache._client.stream import Stream

TELL_EVERY_SECONDS = 0.5
_STARTUP_SECONDS = 5.0


class LongWaits:
    """Reports a wait that is still going on, and remembers how much it has reported. Only the consumer calls it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._told_until = self._told_seconds = 0.0
        self._told: defaultdict[str, float] = defaultdict(float)

    def tell(self, asked_at: float, stage: Stage, is_first: bool) -> None:
        """The consumer asked for a batch at `asked_at`, and still waits for this stage of it.

        As in the report, the computing of a first batch is start-up and no waiting, unless it goes on for long.
        """
        now = time.monotonic()
        seconds, whole_seconds = now - max(asked_at, self._told_until), now - asked_at
        otherwise = "" if is_first and whole_seconds < _STARTUP_SECONDS else "decode" if stage == "decode" else "copy"
        cause = self._stream.tell_waiting(seconds, whole_seconds, stage, otherwise)
        if cause is not None:
            self._told_until, self._told_seconds = now, self._told_seconds + seconds
            self._told[cause] += seconds if cause else 0.0

    def untold(self, seconds: float, waits: dict[str, float]) -> tuple[float, dict[str, float]]:
        """Return the seconds and the waits of the loader's latest report, less what `tell` has sent of them."""
        told, seconds = self._told, seconds - self._told_seconds
        self._told, self._told_seconds = defaultdict(float), 0.0
        rest = {cause: max(0.0, wait - told[cause]) for cause, wait in waits.items()}
        # The loader may put a wait down to another cause than the daemon did.
        kept = max(0.0, sum(waits.values()) - sum(told.values())) / max(sum(rest.values()), 1e-9)
        return seconds, {cause: wait * kept for cause, wait in rest.items()}
