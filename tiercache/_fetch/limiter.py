"""How many requests run at once, and which go first."""

import asyncio
import enum
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tiercache._base.units import MIB
from tiercache._fetch.concurrency import Concurrency
from tiercache._fetch.throttle import Throttle

_MAX_BYTES = 256 * MIB
_SHARES = (1.25, 1.0, 0.9)


class Priority(enum.IntEnum):
    DEMAND = 0
    PREFETCH = 1
    WARM = 2


@dataclass(slots=True, eq=False)
class Ticket:
    """A request's place in the queue. `turn` exists only while it waits."""

    priority: Priority
    size_bytes: int
    turn: "asyncio.Future[None] | None" = None
    admitted: bool = False
    admitted_at: float = 0.0
    on_promotion: Callable[[], None] | None = None


class Limiter:
    """Admits requests in order of priority. Lower priorities leave slots free, so demand does not wait for them."""

    def __init__(self, concurrency: Concurrency | Throttle) -> None:
        self._concurrency = concurrency
        self._queues: tuple[deque[Ticket], ...] = tuple(deque() for _ in Priority)
        self._requests = self._bytes = 0

    @property
    def is_backlogged(self) -> bool:
        return len(self._queues[Priority.PREFETCH]) > self._requests

    @property
    def in_flight(self) -> int:
        return self._requests

    async def enter(self, ticket: Ticket) -> None:
        """Wait for a slot. Call `leave` afterwards, also when this is cancelled."""
        if not any(self._queues[: ticket.priority + 1]) and self._has_room(ticket.priority):
            self._admit(ticket)
            return
        ticket.turn = asyncio.get_running_loop().create_future()
        self._queues[ticket.priority].append(ticket)
        self._call_next()
        await ticket.turn

    def leave(self, ticket: Ticket) -> None:
        ticket.turn = None
        if ticket.admitted:
            ticket.admitted = False
            is_queued = any(self._queues) and self._bytes < _MAX_BYTES
            self._concurrency.note(ticket.admitted_at, time.monotonic(), self._requests, is_queued)
            self._requests -= 1
            self._bytes -= ticket.size_bytes
            self._call_next()

    def promote(self, ticket: Ticket) -> None:
        """Raise a request to the priority of demand, because a read now waits for it."""
        if ticket.priority is not Priority.DEMAND:
            ticket.priority = Priority.DEMAND
            if ticket.turn is not None and not ticket.turn.done():
                self._queues[Priority.DEMAND].append(ticket)
                self._call_next()
            if ticket.on_promotion:
                ticket.on_promotion()

    def _has_room(self, priority: int) -> bool:
        return self._requests < self._concurrency.limit * _SHARES[priority] and (
            not priority or self._bytes < _MAX_BYTES
        )

    def _admit(self, ticket: Ticket) -> None:
        ticket.admitted, ticket.admitted_at = True, time.monotonic()
        self._requests += 1
        self._bytes += ticket.size_bytes

    def _call_next(self) -> None:
        for priority, queue in enumerate(self._queues):
            while queue and self._has_room(priority):
                ticket = queue.popleft()
                if ticket.turn is not None and not ticket.turn.done():
                    self._admit(ticket)
                    ticket.turn.set_result(None)
