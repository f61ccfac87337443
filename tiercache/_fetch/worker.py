"""Inside a fetch worker: sockets, TLS and parsing. It decides nothing, and never repeats a request."""

import asyncio
import functools
import mmap
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import uvloop

from tiercache._base.mapping import MADV_POPULATE_READ, address_of, advise
from tiercache._base.units import KIB
from tiercache._fetch.channel import (
    GATHER_SECONDS,
    MANY_REQUESTS,
    Cancel,
    Fetched,
    Get,
    OpenRoute,
    Order,
    Ping,
    Spans,
    WorkerAlive,
    WorkerChannel,
)
from tiercache._origins.base import TransientError
from tiercache._origins.connection import Exchange
from tiercache._origins.transport import Route, Transport
from tiercache.errors import TiercacheError

_ERROR_PAGE_BYTES = 64 * KIB


class Inheritance(NamedTuple):
    """What workers share with the daemon. `sent` has a byte for each job: whether its request has left."""

    arena: memoryview
    sent: mmap.mmap


class _Witnessed(Exchange):
    """An exchange whose `sent` flag is in shared memory, so the ledger counts it even if this process is killed."""

    __slots__ = ("_board", "_number")

    def __init__(self, board: mmap.mmap, order: Get, into: Sequence[memoryview]) -> None:
        self._board, self._number = board, order.number
        super().__init__(into, order.wanted)

    @property
    def sent(self) -> bool:
        return bool(self._board[self._number])

    @sent.setter
    def sent(self, value: bool) -> None:
        self._board[self._number] = value


class _Worker:
    def __init__(self, shared: Inheritance) -> None:
        self._shared, self._arena, self._base = shared, shared.arena, address_of(shared.arena)
        self._routes: dict[int, Route] = {}
        self._transports: dict[Route, Transport] = {}
        self._sending: dict[int, asyncio.Future[None]] = {}

    async def run(self, end: socket.socket) -> None:
        self._channel: WorkerChannel[Order] = WorkerChannel(Order, self._obey, lambda: os._exit(0))
        # The daemon takes the socket's closing as proof that nothing more is written, so the loop gets only a copy.
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self._channel, end.dup())
        self._channel.post(WorkerAlive(os.getpid()))
        await asyncio.Event().wait()

    def _obey(self, order: Order) -> None:
        match order:
            case Get():
                self._get(order, _Witnessed(self._shared.sent, order, self._views(order.spans)))
            case Cancel() if order.number in self._sending:
                self._sending[order.number].cancel()
            case OpenRoute():
                if order.number in self._routes:
                    self._transports.pop(self._routes[order.number], None)  # its idle connections time out
                self._routes[order.number] = order.route
            case Ping():
                self._channel.post(WorkerAlive(os.getpid()))

    def _views(self, spans: Spans) -> list[memoryview]:
        for address, length in spans:
            # Mapping pages one fault at a time costs several times as much. An old kernel just refuses.
            advise(self._base + address, length, MADV_POPULATE_READ)
        return [self._arena[address : address + length] for address, length in spans]

    def _get(self, order: Get, exchange: Exchange) -> None:
        route = self._routes[order.route]
        try:
            if (transport := self._transports.get(route)) is None:
                transport = self._transports[route] = Transport(route.url, dict(route.environment), route.ca_bundle)
            sending = transport.start(order.target, order.headers, exchange)
        except Exception as error:
            sending = asyncio.get_running_loop().create_future()
            sending.set_exception(error)
        self._sending[order.number] = sending
        sending.add_done_callback(functools.partial(self._report, order.number, exchange))

    def _report(self, number: int, exchange: Exchange, sending: "asyncio.Future[None]") -> None:
        del self._sending[number]
        done = Fetched(number, exchange.status, exchange.body_bytes)
        if not sending.cancelled() and (error := sending.exception()):
            if not isinstance(error, TiercacheError):
                error = TransientError(f"a fetch worker met {type(error).__name__}")
            done.error = type(error).__name__, str(error)
        elif exchange.status not in (200, 206):
            done.headers, done.body = exchange.headers, bytes(exchange.body[:_ERROR_PAGE_BYTES])
        self._channel.post(done, GATHER_SECONDS if len(self._sending) > MANY_REQUESTS else 0.0)


def work(shared: Inheritance, end: socket.socket) -> None:
    """Serve the daemon at the other end of the socket, until that closes."""
    uvloop.new_event_loop().run_until_complete(_Worker(shared).run(end))
