"""Making one blocking call for all the requests that arrive together, since a call costs far more than an item."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_PATIENCE_SECONDS = 1.0


class Batcher(Generic[Item, Result]):
    """Calls `work` on the loop's threads, with the items of one turn of the loop. It gives a result for each."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]]) -> None:
        self._work = work
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []

    def call(self, item: Item) -> "asyncio.Future[Result]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((item, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        batch, self._waiting = self._waiting, []
        self._start(batch)

    def _start(self, batch: list[tuple[Item, "asyncio.Future[Result]"]]) -> None:
        """Run a batch. If it fails or stalls, each item is tried alone, so that no object holds up the others."""
        loop, is_split = asyncio.get_running_loop(), False

        def split() -> None:
            nonlocal is_split
            if not is_split:
                is_split = True
                for entry in batch:
                    self._start([entry])

        def finish(call: "asyncio.Future[Sequence[Result]]") -> None:
            if timer:
                timer.cancel()
            if (error := call.exception()) and timer:
                return split()
            for number, (_, future) in enumerate(batch):
                if not future.done():
                    future.set_exception(error) if error else future.set_result(call.result()[number])
            return None

        timer = loop.call_later(_PATIENCE_SECONDS, split) if len(batch) > 1 else None
        loop.run_in_executor(None, self._work, [item for item, _ in batch]).add_done_callback(finish)
