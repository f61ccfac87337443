"""What the daemon and a fetch worker say to each other. Both are forks of one program, so it has no version."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Union, cast

import msgspec

from tiercache._origins.registry import RANGE_CHECKS
from tiercache._origins.replies import RangeCheck
from tiercache._origins.transport import Route

if TYPE_CHECKING:
    AnyRangeCheck = RangeCheck
else:
    AnyRangeCheck = Union[RANGE_CHECKS]  # noqa: UP007
Spans = list[tuple[int, int]]
"""Addresses in the arena, and lengths."""
MANY_REQUESTS, GATHER_SECONDS = 32, 0.002
"""With more requests than this under way, answers are gathered for so long, since a turn of the loop costs several."""


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class OpenRoute(_Message):
    """Tells a worker which route a number stands for in later `Get` messages."""

    number: int
    route: Route


class Get(_Message):
    """Asks a worker to send one GET. `number` identifies the job, and is not reused before its `Fetched` arrives."""

    number: int
    route: int
    target: str
    headers: str
    wanted: AnyRangeCheck
    spans: Spans


class Cancel(_Message):
    number: int


class Ping(_Message):
    pass


class WorkerAlive(_Message):
    """A worker's first message, and its answer to a `Ping`."""

    pid: int


class Fetched(_Message):
    """The worker has finished with a job's spans. `error` is a class's name and a message.

    Only a reply that is not the object comes with its headers and body.
    """

    number: int
    status: int = 0
    body_bytes: int = 0
    error: tuple[str, str] | None = None
    headers: dict[bytes, bytes] | None = None
    body: bytes = b""


Order = OpenRoute | Get | Cancel | Ping
Report = WorkerAlive | Fetched
M = TypeVar("M", Order, Report)

_encode = msgspec.msgpack.Encoder().encode


class WorkerChannel(asyncio.Protocol, Generic[M]):
    """One end of the socket to a fetch worker. Messages posted in one turn of the event loop leave in one write."""

    def __init__(self, incoming: Any, on_message: Callable[[M], None], on_end: Callable[[], None]) -> None:
        self._decode = msgspec.msgpack.Decoder(list[incoming]).decode
        self._on_message: Callable[[M], None] = on_message
        self._on_end = on_end
        self._received = bytearray()
        self._posted: list[msgspec.Raw] = []
        self._loop = asyncio.get_running_loop()  # asking for it is a system call

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end()

    def post(self, message: _Message, delay_seconds: float = 0.0) -> None:
        """Queue a message. For a name that is not valid Unicode, raise UnicodeEncodeError and queue nothing.

        The first message of a write says how long that may wait for more.
        """
        self._posted.append(msgspec.Raw(_encode(message)))
        if len(self._posted) == 1:
            self._loop.call_later(delay_seconds, self._flush)

    def _flush(self) -> None:
        batch, self._posted = _encode(self._posted), []
        if not self._transport.is_closing():
            self._transport.write(len(batch).to_bytes(4) + batch)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := 4 + int.from_bytes(received[:4])):
            batch = self._decode(received[4:end])
            del received[:end]
            for message in batch:
                self._on_message(message)
