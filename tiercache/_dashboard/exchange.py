"""HTTP for a handful of read-only pages: one request a connection, bounded in size, time and number.

It shares the engine's event loop, and a web framework would double the daemon's start time.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

import httptools

log = logging.getLogger("tiercache")

MAX_CONNECTIONS = 64
_MAX_HEAD_BYTES = 64 * 1024  # every other site on localhost adds its cookies
_DEADLINE_SECONDS = 15.0
_HEADERS = (
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Cross-Origin-Resource-Policy: same-origin\r\n"
    "Referrer-Policy: no-referrer\r\n"
    "Cache-Control: no-store\r\n"
    "Allow: GET, HEAD\r\n"
    "Connection: close\r\n"
)


@dataclass(frozen=True)
class Request:
    """`host` is None only from an HTTP/1.0 client, which no browser is."""

    target: str
    host: str | None
    client: tuple[str, int]


@dataclass(frozen=True)
class Response:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: int = 200

    @classmethod
    def text(cls, status: int, message: str) -> "Response":
        return cls(f"{message}\n".encode(), status=status)

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\nContent-Type: {self.content_type}\r\n"
            f"Content-Length: {len(self.body)}\r\n{_HEADERS}\r\n"
        ).encode()


class Exchanges:
    """The open connections. Call it for the protocol of a new one."""

    def __init__(self, answer: Callable[[Request], Awaitable[Response]]) -> None:
        self.answer = answer
        self.open: dict[_Exchange, None] = {}

    def __call__(self) -> "_Exchange":
        return _Exchange(self)

    def admit(self, exchange: "_Exchange") -> None:
        """The oldest makes room, so that idle connections cannot lock a health check out."""
        if len(self.open) >= MAX_CONNECTIONS:
            min(self.open, key=lambda other: other.is_answering).abort()
        self.open[exchange] = None

    def close(self) -> None:
        for exchange in list(self.open):
            exchange.abort()


class _Exchange(asyncio.Protocol):
    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges
        self._parser = httptools.HttpRequestParser(self)
        self._received_bytes = 0
        self._target = b""
        self._hosts: list[str] = []
        self._is_heard = False
        self._answering: asyncio.Task[None] | None = None

    @property
    def is_answering(self) -> bool:
        return self._answering is not None and not self._answering.done()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(_DEADLINE_SECONDS, self.abort)
        self._exchanges.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchanges.open.pop(self, None)
        self._deadline.cancel()
        if self._answering:
            self._answering.cancel()
        del self._parser  # it refers back to this, and the daemon collects cycles rarely

    def abort(self) -> None:
        self._exchanges.open.pop(self, None)
        self._transport.abort()

    def eof_received(self) -> bool:
        return self._is_heard

    def data_received(self, data: bytes) -> None:
        room_bytes = _MAX_HEAD_BYTES - self._received_bytes
        self._received_bytes += len(data)
        try:
            self._parser.feed_data(data[:room_bytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, "this is not an HTTP request")
        if self._received_bytes >= _MAX_HEAD_BYTES:
            self._refuse(431, "the request is too long")
        if self._is_heard and not self._transport.is_closing():
            self._transport.pause_reading()

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"host":
            self._hosts.append(value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        method = self._parser.get_method()
        if method not in (b"GET", b"HEAD"):
            self._refuse(405, "the dashboard is read-only")
        elif len(self._hosts) != 1 and (self._hosts or self._parser.get_http_version() != "1.0"):
            self._refuse(400, "a request needs one Host header")
        elif not self._is_heard:
            self._is_heard = True
            client = (self._transport.get_extra_info("peername") or ("0.0.0.0", 0))[:2]  # it may have gone already
            request = Request(self._target.decode("latin-1"), self._hosts[0] if self._hosts else None, client)
            self._answering = asyncio.create_task(self._answer(request, with_body=method == b"GET"))

    async def _answer(self, request: Request, with_body: bool) -> None:
        try:
            response = await self._exchanges.answer(request)
        except Exception:
            log.exception("a request to the dashboard failed")
            response = Response.text(500, "the daemon could not answer: see its log")
        self._send(response.head() + (response.body if with_body else b""))

    def _refuse(self, status: int, reason: str) -> None:
        if not self._is_heard:
            self._is_heard = True
            response = Response.text(status, reason)
            self._send(response.head() + response.body)

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
            self._transport.close()
