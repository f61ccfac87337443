"""What each thread's requests are for, so that the daemon can tell a job that waits from a loader that reads ahead."""

import contextlib
import threading
from collections.abc import Iterator

from tiercache._protocol.messages import Stage as Stage


class _Current(threading.local):
    stage: Stage = "job"
    job: str | None = None
    """The job of the loader that this thread works for."""


current = _Current()


@contextlib.contextmanager
def working_as(stage: Stage) -> Iterator[None]:
    before, current.stage = current.stage, stage
    try:
        yield
    finally:
        current.stage = before
