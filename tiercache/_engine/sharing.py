"""Asking the store once for what several callers want at the same time."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tiercache._engine.context import Caller
from tiercache.errors import SpendingCapError, StoreError

T = TypeVar("T")

Key = tuple[str, str, object]
"""The kind of request, the store's endpoint, and what is asked for."""


@dataclass(slots=True)
class Shared:
    """A running listing or HEAD, and the callers that wait for it."""

    caller: Caller
    task: "asyncio.Task[Any]"
    waiters: list[Caller] = field(default_factory=list)
    began_at: float = field(default_factory=time.time)


class SharedRequests:
    def __init__(self) -> None:
        self.running: dict[Key, Shared] = {}

    async def once(
        self,
        key: Key,
        caller: Caller,
        asked_after: float,
        work: Callable[[], Coroutine[None, None, T]],
    ) -> T:
        """Share `work` with everyone who asks meanwhile. A caller whom another's error does not concern tries again.

        Those for whom the running work began too early wait for its end, and then share the next.
        """
        asked_after = min(asked_after, time.time())  # the clock may have been set back
        while True:
            shared = self.running.get(key)
            if shared is None or shared.task.done() or shared.task.cancelling():
                shared = self.running[key] = Shared(caller, asyncio.create_task(work()))
            elif shared.began_at <= asked_after:
                await asyncio.wait([shared.task])
                continue
            shared.waiters.append(caller)
            try:
                result: T = await asyncio.shield(shared.task)
                return result
            except (StoreError, SpendingCapError) as error:
                if caller.shares(error, shared.caller):
                    raise
            finally:
                shared.waiters.remove(caller)
                if not shared.waiters:
                    shared.task.cancel()
                    if self.running.get(key) is shared:
                        del self.running[key]
