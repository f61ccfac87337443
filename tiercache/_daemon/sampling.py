"""Noticing what jobs wait for while they still wait.

A loader says when its consumer waits, and the daemon adds why. Any other read holds up the thread that made it, so the
daemon counts those waits by itself: it looks at its connections ten times a second, which costs a read nothing.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection

from tiercache._engine.activity import Activity, CurrentWait
from tiercache._engine.context import ClientProcess
from tiercache._protocol import messages

_SAMPLE_SECONDS = 0.1
_PAUSE_SECONDS = 30.0
"""A job that has not read for so long is no longer timed."""
_ASKS_THE_STORE = frozenset((messages.List, messages.Browse, messages.Stat, messages.Open, messages.GetEndpoints))
_WAITS_FOR_OTHERS = frozenset((messages.GetFile, messages.ClaimDerived))
_READS = _ASKS_THE_STORE | _WAITS_FOR_OTHERS | {messages.Read}


class ServedConnection(ABC):
    """What the server and the sampler know of a `session.Session`."""

    task: asyncio.Task[None]
    job = ""
    stage: messages.Stage = "job"
    is_provider = False
    request: type | None = None
    """The kind of request that is being served, if any."""
    progress_at = -_PAUSE_SECONDS
    """When its last read began, or its listing last grew."""

    def __init__(self) -> None:
        self.client, self.current = ClientProcess(), CurrentWait()

    @abstractmethod
    def beat(self) -> None:
        """Tell a waiting client that the daemon has not hung."""

    def begin(self, request: messages.Message) -> None:
        self.request, self.client.heard_at = type(request), time.monotonic()
        if self.request in _READS:
            self.progress_at = self.client.heard_at

    def wait(self) -> tuple[str, float] | None:
        """Return what it waits for now, and since when."""
        return ("store", self.progress_at) if self.request in _ASKS_THE_STORE else self.current.wait


class WaitSampler:
    def __init__(self, activity: Activity, connections: Collection[ServedConnection]) -> None:
        self._activity, self._connections = activity, connections

    def _waits(self) -> dict[ServedConnection, tuple[str, float]]:
        """Return what each connection waits for. Waiting for a client that waits for the store counts as the store."""
        waits = {one: wait for one in self._connections if (wait := one.wait())}
        if starts := [since for cause, since in waits.values() if cause == "store"]:
            followers = (one for one in self._connections if one.request in _WAITS_FOR_OTHERS)
            waits |= {one: ("store", max(one.progress_at, min(starts))) for one in followers}
        return waits

    def note_loader_wait(self, sender: ServedConnection, request: messages.Waiting) -> str:
        """Count a part of a consumer's wait, and return its cause."""
        causes = {
            cause
            for one, (cause, _) in self._waits().items()
            if (one.job == sender.job or one.client is sender.client) and one.stage in (request.stage, "job")
        }
        cause = "store" if "store" in causes else next(iter(causes), request.otherwise)
        self._activity.note_waits(sender.job, request.seconds, {cause: request.seconds})
        if cause == "store":
            self._activity.note_stall(sender.job, request.whole_seconds)
        return cause

    def _sample(self, now: float, seconds: float) -> None:
        """Record each job's present wait. The time counts once, however many of its threads and processes wait."""
        waits, readers = self._waits(), defaultdict(list)
        at_work = (one for one in self._connections if one.stage != "command" or one.progress_at > 0)
        self._activity.connected_jobs = {one.job for one in at_work}
        for one in self._connections:
            if one.stage == "job" and (one in waits or now - one.progress_at < _PAUSE_SECONDS):
                readers[one.job].append(one)
        for job, connections in readers.items():
            found = [waits[one] for one in connections if one in waits]
            starts = [since for cause, since in found if cause == "store"]
            cause = "store" if starts else "disk" if found else None
            self._activity.note_sample(job, seconds, cause, now - max(one.progress_at for one in connections))
            if starts:
                self._activity.note_stall(job, now - min(starts))

    async def run(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_SAMPLE_SECONDS)
            now = time.monotonic()
            self._sample(now, now - before)
