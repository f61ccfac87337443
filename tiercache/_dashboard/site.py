"""The daemon's HTTP side: the dashboard, the metrics and the health checks. Nothing here changes anything."""

import asyncio
import importlib
import logging
import math
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import msgspec

from tiercache._dashboard import access
from tiercache._dashboard.address import Address
from tiercache._dashboard.observer import Observer
from tiercache._dashboard.state import page_state
from tiercache._engine.engine import Engine
from tiercache.errors import ConfigError

if TYPE_CHECKING:
    from aiohttp.web import BaseRequest

log = logging.getLogger("tiercache")

_STATIC = Path(__file__).with_name("static")
_FILES = {
    "index.html": "text/html",
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
    **{script.name: "text/javascript" for script in _STATIC.glob("*.js")},
}
# How long a page counts as open after it asks. Browsers let a hidden one ask only once a minute.
_OPEN_SECONDS, _OPEN_HIDDEN_SECONDS = 4.0, 70.0


class Site:
    """Serves the pages. `status` gives what `tiercache status --json` prints; `gid` is the daemon's shared group."""

    def __init__(self, engine: Engine, status: Callable[[], dict[str, Any]], gid: int | None = None) -> None:
        self._engine, self._status, self._gid = engine, status, gid
        self._checking_access = asyncio.Lock()  # so that strangers cannot occupy the daemon's threads
        self._open_until = -math.inf
        self._observer = Observer(engine)
        self._serving: asyncio.Task[None] | None = None
        self._sampler: asyncio.Task[None] | None = None
        self._is_draining = False

    @property
    def idle_seconds(self) -> float:
        """For how long no page has been open. Scrapes and health checks do not count."""
        return max(0.0, time.monotonic() - self._open_until)

    async def start(self) -> str | None:
        """Listen, and return the dashboard's URL. Only an address that the user chose can raise ConfigError."""
        listen = self._engine.settings.listen
        if (address := Address.parse(listen)) is None:
            return None
        try:
            port_file = self._engine.settings.dir / "dashboard.port"
            listener = address.listen() if listen else address.listen_as_before(port_file)
        except ConfigError as error:
            if listen:
                raise
            log.warning("there is no dashboard: %s", error)
            return None
        self._address, self._bound = address, Address(*listener.getsockname()[:2])
        self._serving = asyncio.create_task(self._serve(listener))
        self._serving.add_done_callback(lambda _: listener.close())
        self._sampler = asyncio.create_task(self._observer.keep_history())
        url = address.url(self._bound)
        log.info("the dashboard is at %s", url, extra={"dashboard_url": url})
        return url

    def drain(self) -> None:
        """Stop looking at the engine, and answer that the daemon is not ready, since it is stopping."""
        self._is_draining = True
        if self._sampler:
            self._sampler.cancel()

    async def close(self) -> None:
        """Stop listening, and wait for no client."""
        self.drain()
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])

    async def _serve(self, listener: socket.socket) -> None:
        """Serve until cancelled. Most daemons never get a request, so aiohttp is loaded only once a client waits."""
        loop, has_client = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(listener.fileno(), has_client.set)
        try:
            await has_client.wait()
        finally:
            loop.remove_reader(listener.fileno())
        await asyncio.to_thread(importlib.import_module, "aiohttp.web")  # reads go on meanwhile
        from tiercache._dashboard.connections import HttpConnection

        connections: list[HttpConnection] = []
        server = await loop.create_server(lambda: HttpConnection(self._answer, connections), sock=listener)
        try:
            await loop.create_future()
        finally:
            server.close()
            for connection in list(connections):
                connection.abort()

    async def _is_allowed(self, request: "BaseRequest") -> bool:
        """Say whether this client may be answered. An address that the user chose is open to whoever reaches it."""
        if self._engine.settings.listen:
            return True
        client = (request.get_extra_info("peername") or ("0.0.0.0", 0))[:2]  # it may have gone already
        async with self._checking_access:
            server = self._bound.host, self._bound.port
            return await asyncio.to_thread(access.may_connect, client, server, self._gid)

    async def _answer(self, request: "BaseRequest") -> tuple[int, str] | tuple[int, bytes, str]:
        if request.method not in ("GET", "HEAD"):
            return 405, "the dashboard is read-only"
        if not await self._is_allowed(request):
            return 403, (
                "this dashboard answers only its daemon's user, root and TIERCACHE_GROUP: "
                "to open it to others, start the daemon with TIERCACHE_LISTEN"
            )
        # Only an HTTP/1.0 client may leave the header out, and no browser is one.
        if not all(self._address.answers(self._bound, host) for host in request.headers.getall("Host", ())):
            return 403, "on loopback only localhost is answered: for other names set TIERCACHE_LISTEN"
        path, _, query = request.raw_path.partition("?")
        name = path.strip("/") or "index.html"
        if name in _FILES:
            return 200, await asyncio.to_thread((_STATIC / name).read_bytes), f"{_FILES[name]}; charset=utf-8"
        if name not in ("healthz", "readyz", "metrics", "state.json", "keepalive"):
            return 404, "not found: there are /, /metrics, /healthz and /readyz"
        if self._is_draining and name != "healthz":
            return 503, "the daemon is stopping"
        if name in ("state.json", "keepalive"):
            seconds = _OPEN_HIDDEN_SECONDS if query == "hidden" else _OPEN_SECONDS
            self._open_until = max(self._open_until, time.monotonic() + seconds)
        if name in ("healthz", "readyz", "keepalive"):
            return 200, "ok"
        await self._observer.refresh()
        if name == "metrics":
            from tiercache._dashboard import metrics  # most daemons are never scraped, and need not load the library

            body = metrics.exposition(self._observer, self._engine.activity, self._status())
            return 200, body, metrics.CONTENT_TYPE
        state = page_state(self._engine, self._observer, self._status(), dict(parse_qsl(query)))
        return 200, msgspec.json.encode(state), "application/json"
