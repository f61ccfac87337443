"""One run of some work at a time, shared by all who need it meanwhile."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, work: Callable[[], Coroutine[None, None, T]]) -> "asyncio.Task[T]":
        """Return the run that is under way, or else begin one."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(work())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # all may have left
        return self._task

    async def run(self, work: Callable[[], Coroutine[None, None, T]]) -> T:
        """Wait for the result of `start`. Cancelling a caller does not end the run."""
        return await asyncio.shield(self.start(work))
