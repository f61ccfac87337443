"""One HTTP/1.1 connection that receives bodies straight into the caller's buffers.

llhttp (through httptools) parses the protocol. A body of known length bypasses it, because the
copies that a general client makes are most of the cost of a GET.
"""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import httptools

from tiercache._base.units import KIB, MIB
from tiercache._origins.base import NoConnectionError, TransientError
from tiercache._origins.body import PIECE_BYTES, Body

_ACKNOWLEDGED_SECONDS = 0.25
_SCRATCH_BYTES = 16 * KIB
_HEAD_BYTES = 2 * KIB
_MAX_HEADER_BYTES = 64 * KIB
_MAX_DOCUMENT_BYTES = 32 * MIB


@dataclass(slots=True)
class Exchange:
    """One request's reply, as far as it has come.

    `accept` sees the status and headers. It returns how many bytes of the body precede those
    wanted in `into`, or None to have the body collected in `body`, or raises to refuse the reply.
    """

    into: Sequence[memoryview] = ()
    accept: Callable[["Exchange"], int | None] | None = None
    sent: bool = False
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    body_bytes: int = 0

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Connection(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.reusable = False
        self._loop = asyncio.get_running_loop()  # asking for it is a system call
        self._events = 0
        self._scratch = self._head_room = memoryview(bytearray(_SCRATCH_BYTES))
        self._exchange, self._sent_at = Exchange(), 0.0
        self._done: asyncio.Future[None] | None = None
        self._head: bytes | None = None
        self._bodiless = False
        self._parser: httptools.HttpResponseParser | None = None
        self._targets: list[memoryview] | None = None
        self._skip_bytes = 0
        self._left_bytes = -1
        self._direct = False
        self._keep_alive = False
        self._body: Body = b""
        self._sent_bytes = 0
        self._is_paused = False

    @property
    def progress(self) -> int:
        """Grows while a reply arrives, or a long request leaves."""
        return self._events - (0 if self.transport.is_closing() else self.transport.get_write_buffer_size())

    def send(self, request: bytes, exchange: Exchange, body: Body = b"") -> "asyncio.Future[None]":
        self._exchange, self._head, self._targets = exchange, b"", None
        self._bodiless = request.startswith((b"HEAD", b"CONNECT"))
        # What comes with the head is copied, so that is kept short unless it saves a system call.
        is_long = exchange.into and len(exchange.into[0]) > _SCRATCH_BYTES
        self._head_room = self._scratch[:_HEAD_BYTES] if is_long else self._scratch
        self.reusable = False
        self._events += 1
        self._done = done = self._loop.create_future()
        self.transport.write(request)
        exchange.sent, self._sent_at = True, time.monotonic()
        if body:
            self._body, self._sent_bytes = body, 0
            self._send_body()
        return done

    def _send_body(self) -> None:
        """One piece at each turn of the loop, and only as fast as the store takes them."""
        if not self._body or self._is_paused or self.transport.is_closing():
            return
        piece = self._body[self._sent_bytes : self._sent_bytes + PIECE_BYTES]
        self._sent_bytes += PIECE_BYTES
        self._events += len(piece)
        if self._sent_bytes >= len(self._body):
            self._body = b""
        self.transport.write(piece)
        self._loop.call_soon(self._send_body)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._loop.call_soon(self._send_body)

    def abort(self, error: Exception | None = None) -> None:
        """Close at once. Nothing is written to the caller's buffers after this."""
        done, self._done, self._targets, self._parser = self._done, None, None, None
        self.reusable, self._body = False, b""
        if done is not None and self._head == b"" and time.monotonic() - self._sent_at > _ACKNOWLEDGED_SECONDS:
            self._withdraw()
        self.transport.abort()
        if done is not None and not done.done() and error is not None:
            done.set_exception(error)

    def _withdraw(self) -> None:
        """A request that the store's kernel never took is reset, so that it never arrives, and is not counted."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            raw = self.transport.get_extra_info("socket")
            if struct.unpack("i", fcntl.ioctl(raw.fileno(), termios.TIOCOUTQ, bytes(4)))[0]:
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._exchange.sent = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        framed = {b"content-length", b"transfer-encoding"} & self._exchange.headers.keys()
        if self._done and self._head is None and not framed and exc is None:
            self.on_message_complete()
        self.abort(NoConnectionError(f"the connection closed before the reply was whole{f' ({exc})' if exc else ''}"))

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._targets and not self._skip_bytes and self._left_bytes > 0:
            self._direct = True
            return self._targets[-1]
        self._direct = False
        return self._scratch if self._head is None else self._head_room

    def buffer_updated(self, nbytes: int) -> None:
        self._events += 1
        if self._done is None:
            self.abort()
            return
        try:
            if self._direct:
                self._advance(nbytes)
                self._received(nbytes)
            elif self._head is not None:
                self._read_head(self._head + self._scratch[:nbytes])
            else:
                self._read_body(self._scratch[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort(TransientError(f"the reply is not valid HTTP ({error})"))
        except Exception as error:
            self.abort(error)

    def _read_head(self, data: bytes) -> None:
        end = data.find(b"\r\n\r\n") + 4
        if end < 4:
            self._head = data
            if len(data) > _MAX_HEADER_BYTES:
                raise TransientError("the reply's headers are over 64 KiB")
            return
        exchange = self._exchange
        self._parser = parser = httptools.HttpResponseParser(self)
        parser.feed_data(data[:end])
        if parser.get_status_code() < 200:
            exchange.headers.clear()
            self._read_head(data[end:])
            return
        exchange.status, self._head = parser.get_status_code(), None
        self._left_bytes = int(exchange.headers.get(b"content-length", -1))
        skip_bytes = exchange.accept(exchange) if exchange.accept else None
        if skip_bytes is not None:
            self._skip_bytes, self._targets = skip_bytes, list(reversed(exchange.into))
        if self._bodiless or exchange.status in (204, 304) or not self._left_bytes:
            self._left_bytes = 0
            self.on_message_complete()
        elif end < len(data):
            self._read_body(memoryview(data)[end:])

    def _read_body(self, data: memoryview) -> None:
        if self._left_bytes >= 0:
            self.on_body(data[: self._left_bytes])
        elif self._parser is not None:
            self._parser.feed_data(data)

    def _advance(self, count: int) -> None:
        assert self._targets
        rest = self._targets.pop()[count:]
        if rest:
            self._targets.append(rest)

    def _received(self, count: int) -> None:
        self._exchange.body_bytes += count
        if self._left_bytes > 0:
            self._left_bytes -= count
            if self._left_bytes and self._targets == []:
                self._keep_alive = False  # the rest is unwanted: hanging up is cheaper than reading it
                self._left_bytes = 0
            if not self._left_bytes:
                self.on_message_complete()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._exchange.headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        self._keep_alive = self._parser is not None and self._parser.should_keep_alive()

    def on_body(self, data: bytes | memoryview) -> None:
        if self._targets is None:
            self._exchange.body += data
            if len(self._exchange.body) > _MAX_DOCUMENT_BYTES:
                self.abort(TransientError("the reply is over 32 MiB, and is not an object"))
        else:
            rest = memoryview(data)[self._skip_bytes :]
            self._skip_bytes = max(0, self._skip_bytes - len(data))
            while rest and self._targets:
                count = min(len(rest), len(self._targets[-1]))
                self._targets[-1][:count] = rest[:count]
                self._advance(count)
                rest = rest[count:]
            if rest and self._left_bytes < 0:  # a body of unknown length runs on past the range
                self._keep_alive = False
                self.on_message_complete()
        self._received(len(data))

    def on_message_complete(self) -> None:
        if self._head is not None or self._done is None:
            return
        if self._targets:
            self.abort(TransientError("the reply is shorter than the range that was asked for"))
            return
        done, self._done, self._targets, self._parser = self._done, None, None, None
        self.reusable = self._keep_alive and not self._body  # a refusal may come before the body has left
        if not done.done():
            done.set_result(None)
