"""How many requests run at once, and which go first."""

import asyncio
import enum
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
    """A request's place in the queue. `turn` exists only while a task waits for it."""

    priority: Priority
    size_bytes: int
    turn: "asyncio.Future[None] | None" = None
    is_queued: bool = False
    admitted: bool = False
    admitted_at: float = 0.0
    on_promotion: Callable[[], None] | None = None


class Limiter:
    """Admits requests in order of priority. Lower priorities leave slots free, so demand does not wait for them.

    `on_admission` gets those that no task waits for.
    """

    def __init__(
        self, concurrency: Concurrency | Throttle, on_admission: Callable[[list[Any]], None] = lambda tickets: None
    ) -> None:
        self._concurrency, self._on_admission = concurrency, on_admission
        self._queues: tuple[deque[Ticket], ...] = tuple(deque() for _ in Priority)
        self.in_flight = self._bytes = 0
        self.taskless = 0
        """How many of the queued requests no task waits for."""

    @property
    def is_backlogged(self) -> bool:
        return len(self._queues[Priority.PREFETCH]) > self.in_flight

    def queue(self, tickets: Sequence[Ticket]) -> None:
        """Queue requests for `on_admission`. Call `leave` for each that was admitted."""
        for ticket in tickets:
            ticket.is_queued = True
            self._queues[ticket.priority].append(ticket)
        self.taskless += len(tickets)
        self._call_next()

    def withdraw(self, ticket: Ticket) -> bool:
        """Undo `queue`, and say whether the request was still waiting."""
        was_queued, ticket.is_queued = ticket.is_queued, False
        self.taskless -= was_queued
        return was_queued

    async def enter(self, ticket: Ticket) -> None:
        """Wait for a slot. Call `leave` afterwards, also when this is cancelled."""
        ticket.turn = asyncio.get_running_loop().create_future()
        self._queues[ticket.priority].append(ticket)
        self._call_next()
        await ticket.turn

    def leave(self, *tickets: Ticket) -> None:
        now, is_queued = time.monotonic(), any(self._queues) and self._bytes < _MAX_BYTES
        for ticket in tickets:
            ticket.turn = None
            if ticket.admitted:
                ticket.admitted = False
                self._concurrency.note(ticket.admitted_at, now, self.in_flight, is_queued)
                self.in_flight -= 1
                self._bytes -= ticket.size_bytes
        self._call_next()

    def promote(self, ticket: Ticket) -> None:
        """Raise a request to the priority of demand, because a read now waits for it."""
        if ticket.priority is not Priority.DEMAND:
            ticket.priority = Priority.DEMAND
            if ticket.is_queued or (ticket.turn is not None and not ticket.turn.done()):
                self._queues[Priority.DEMAND].append(ticket)
                if self.in_flight < self._concurrency.limit * _SHARES[Priority.DEMAND]:
                    self._call_next()
            if ticket.on_promotion:
                ticket.on_promotion()

    def _call_next(self) -> None:
        taskless, now = [], time.monotonic()
        for priority, queue in enumerate(self._queues):
            most = self._concurrency.limit * _SHARES[priority]
            while queue and self.in_flight < most and (not priority or self._bytes < _MAX_BYTES):
                ticket = queue.popleft()
                if ticket.is_queued:
                    ticket.is_queued = False
                    taskless.append(ticket)
                elif ticket.turn is not None and not ticket.turn.done():
                    ticket.turn.set_result(None)
                else:  # it has left, or was promoted
                    continue
                ticket.admitted, ticket.admitted_at = True, now
                self.in_flight += 1
                self._bytes += ticket.size_bytes
        if taskless:
            self.taskless -= len(taskless)
            self._on_admission(taskless)
