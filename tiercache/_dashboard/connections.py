"""The dashboard's aiohttp server. A connection carries one request, and is limited in size, time and number."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import HttpVersion11, web

log = logging.getLogger("tiercache")

MAX_CONNECTIONS = 64
DEADLINE_SECONDS = 15.0
_MAX_REQUEST_BYTES = 64 * 1024  # every other site on localhost adds its cookies
_TOO_LONG = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Allow": "GET, HEAD",
    "Server": "tiercache",
}


def _response(status: int, body: str | bytes, content_type: str = "text/plain; charset=utf-8") -> web.Response:
    content = f"{body}\n".encode() if isinstance(body, str) else body
    response = web.Response(status=status, body=content, headers=_HEADERS | {"Content-Type": content_type})
    response.force_close()
    return response


def _request(message: Any, payload: Any, protocol: web.RequestHandler, writer: Any, task: Any) -> web.BaseRequest:
    """Answer in HTTP/1.1 whatever was asked. aiohttp would refuse a malformed request in HTTP/1.0."""
    message = message._replace(version=HttpVersion11)
    return web.BaseRequest(message, payload, protocol, writer, task, asyncio.get_running_loop())


class HttpConnection(web.RequestHandler):
    """One connection. `answer` returns a status with a line of text, or a status with a body and its content type.

    `others` holds the open connections, oldest first. aiohttp itself limits neither their number nor a request's size.
    """

    def __init__(self, answer: Callable[[web.BaseRequest], Awaitable[Any]], others: list["HttpConnection"]) -> None:
        super().__init__(
            web.Server(self._respond, request_factory=_request, handler_cancellation=True),
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=_MAX_REQUEST_BYTES,
            max_field_size=_MAX_REQUEST_BYTES,
            auto_decompress=False,
        )
        self._answer, self._others = answer, others
        self._received_bytes, self._is_answering = 0, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._others) >= MAX_CONNECTIONS:  # idle connections must not lock a health check out
            min(self._others, key=lambda other: other._is_answering).abort()
        self._others.append(self)
        self._socket = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(DEADLINE_SECONDS, self.abort)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._deadline.cancel()
        self.abort()
        super().connection_lost(exc)

    def abort(self) -> None:
        if self in self._others:
            self._others.remove(self)
            self._socket.abort()

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes < _MAX_REQUEST_BYTES:
            super().data_received(data)
        else:
            self._socket.write(_TOO_LONG)
            self._socket.close()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open after a request, since a client such as `nc` shuts its side down and then waits for the answer."""
        return self._received_bytes > 0

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if status == 400:  # aiohttp would log the request, and quote it in the answer
            return _response(400, "this is not an HTTP request with one Host header")
        log.error("a request to the dashboard failed", exc_info=exc)
        return _response(500, "the daemon could not answer: see its log")

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        self._is_answering = True
        try:
            return _response(*await self._answer(request))
        finally:
            self._is_answering = False
