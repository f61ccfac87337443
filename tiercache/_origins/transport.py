"""A pool of HTTP connections to one host, with TLS and proxies."""

import asyncio
import base64
import functools
import os
import re
import socket
import ssl
import time
import urllib.request
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from tiercache._base.identity import CA_TEXT, CA_VARIABLES
from tiercache._base.version import __version__
from tiercache._cost.usage import Account
from tiercache._origins.base import NoAnswerError, NoConnectionError
from tiercache._origins.body import Body
from tiercache._origins.connection import Connection, Exchange
from tiercache._origins.secure import secured
from tiercache.errors import AccessError, ConfigError, StoreError

_CONNECT_SECONDS = 5
_SILENCE_SECONDS = 10
_QUEUED_SECONDS = 40
_FEW_REQUESTS = 6
_KEEP_ALIVE_SECONDS = 15
_ADDRESS_SECONDS = 2
_KEPT_BETWEEN_JOBS = 4
_VARIABLES = {"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", CA_TEXT, *CA_VARIABLES}

_transports: "weakref.WeakSet[Transport]" = weakref.WeakSet()


class Route(NamedTuple):
    """All that it takes to make a transport again in another process. A proxy's URL may hold a password."""

    url: str
    environment: tuple[tuple[str, str], ...]
    ca_bundle: str | None


class SharedBuffers(list[memoryview]):
    """Buffers that other processes can fill too.

    `delegate` completes a GET in one of them, as `Transport.send` would, or returns False with nothing sent.
    """

    __slots__ = ("delegate",)

    def __init__(
        self, views: Iterable[memoryview], delegate: Callable[[Route, str, str, Exchange], Awaitable[bool]]
    ) -> None:
        super().__init__(views)
        self.delegate = delegate


@functools.lru_cache(maxsize=256)
def user_agent(account: Account) -> str:
    """Name the job and mark a hedged request, so that a store's access log can be checked against the ledger."""
    job = re.sub(r"[^A-Za-z0-9._-]", "_", account.job)[:64]
    return f"tiercache/{__version__} job/{job}{' hedge' if account.purpose == 'hedge' else ''}"


@functools.lru_cache(maxsize=8)
def _tls_context(ca_bundle: str | None, ca_text: str | None) -> ssl.SSLContext:
    try:
        if ca_bundle and os.path.isdir(ca_bundle):
            return ssl.create_default_context(capath=ca_bundle)
        return ssl.create_default_context(cafile=ca_bundle, cadata=ca_text)
    except OSError as error:
        name = ca_bundle or "of this job"
        raise ConfigError(f"cannot load the CA bundle {name} ({error}): name a file of PEM certificates") from None


def _address_of(url: str, what: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and parts.hostname.encode("idna"):
            return parts
    except ValueError:
        pass
    shown = re.sub(r"//.*@", "//", url)
    raise ConfigError(f"{what} {shown} is not valid: write it like https://host:port or http://host:port")


def _port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _authority(url: SplitResult) -> str:
    host = (url.hostname or "").encode("idna").decode()
    return f"[{host}]:{_port_of(url)}" if ":" in host else f"{host}:{_port_of(url)}"


def _proxy_for(url: SplitResult, environment: Mapping[str, str]) -> SplitResult | None:
    def setting(name: str) -> str:
        return environment.get(name) or environment.get(name.upper(), "")

    proxy = setting(f"{url.scheme}_proxy")
    bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    if not proxy or bypass(_authority(url), {"no": setting("no_proxy")}):
        return None
    return _address_of(proxy if "://" in proxy else f"http://{proxy}", "the proxy")


def shrink_pools() -> None:
    """Close all but a few of each host's idle connections. Only a process with one event loop may call this."""
    for transport in list(_transports):
        transport.close(keep=_KEPT_BETWEEN_JOBS)


class Transport:
    """Sends requests to the host of `url`. The caller bounds how many run at once."""

    def __init__(self, url: str, environment: Mapping[str, str], ca_bundle: str | None = None) -> None:
        self._url = _address_of(url, "the address")
        self.route = Route(url, tuple(item for item in environment.items() if item[0].upper() in _VARIABLES), ca_bundle)
        secure = self._url.scheme == "https"
        self.host = _authority(self._url).removesuffix(":443" if secure else ":80")
        ca_bundle = ca_bundle or next(filter(None, map(environment.get, CA_VARIABLES)), None)
        trust = ca_bundle, environment.get(CA_TEXT)
        self._tls = _tls_context(*trust) if secure else None
        self._proxy = _proxy_for(self._url, environment)
        self._proxy_tls = _tls_context(*trust) if self._proxy and self._proxy.scheme == "https" else None
        self._proxy_headers = ""
        if self._proxy and self._proxy.username:
            login = f"{unquote(self._proxy.username)}:{unquote(self._proxy.password or '')}"
            self._proxy_headers = f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
        self._idle: list[tuple[Connection, float]] = []
        self._busy: dict[Connection, tuple[int | None, float]] = {}
        self._watch: asyncio.TimerHandle | None = None
        self._lookup: asyncio.Future[list[str]] | None = None
        self._looked_up_at = self._answered_at = self._queueing_until = 0.0
        self._opened = 0
        _transports.add(self)

    async def send(self, method: str, target: str, headers: str, exchange: Exchange, body: Body = b"") -> None:
        """Complete `exchange`. `target` is already quoted, and each header line ends in CRLF."""
        into = exchange.into
        if isinstance(into, SharedBuffers) and await into.delegate(self.route, target, headers, exchange):
            return
        await self._begin(self._take_idle() or await self._connect(), method, target, headers, exchange, body)

    def start(self, target: str, headers: str, exchange: Exchange) -> "asyncio.Future[None]":
        """Send a GET as `send` does, but without a task if a connection is idle. Cancel the result to end it."""
        if connection := self._take_idle():
            return self._begin(connection, "GET", target, headers, exchange, b"")
        return asyncio.create_task(self.send("GET", target, headers, exchange))

    def _begin(
        self, connection: Connection, method: str, target: str, headers: str, exchange: Exchange, body: Body
    ) -> "asyncio.Future[None]":
        if self._proxy and not self._tls:
            target, headers = f"http://{self.host}{target}", headers + self._proxy_headers
        try:
            request = f"{method} {target} HTTP/1.1\r\nHost: {self.host}\r\n{headers}\r\n".encode("latin-1")
            done = connection.send(request, exchange, body)
        except BaseException:
            connection.abort()
            raise
        self._busy[connection] = (None, 0.0)
        if self._watch is None:
            self._watch = asyncio.get_running_loop().call_later(1, self._sweep)
        # As the first callback, this stops all writing before anybody hears of the end.
        done.add_done_callback(functools.partial(self._finish, connection))
        return done

    def _finish(self, connection: Connection, done: "asyncio.Future[None]") -> None:
        del self._busy[connection]
        now = time.monotonic()
        if not (done.cancelled() or done.exception()):
            self._answered_at = now
        if connection.reusable:
            self._idle.append((connection, now))
        else:
            connection.abort()

    def close(self, keep: int = 0) -> None:
        """Close the idle connections, except for the `keep` that were used last."""
        while len(self._idle) > keep:
            self._idle.pop(0)[0].abort()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.pop()
            if connection.reusable and not connection.transport.is_closing():
                return connection
        return None

    def _sweep(self) -> None:
        """One timer for all connections: end the silent ones, and those idle for too long."""
        now = time.monotonic()
        for connection, (progress, _) in self._busy.items():
            if connection.progress != progress:
                self._busy[connection] = (connection.progress, now)
        silent = {connection: now - since for connection, (_, since) in self._busy.items() if now - since > 2}
        # A store that answers some while many wait is working through a queue, which retrying would lengthen.
        if len(silent) > _FEW_REQUESTS and now - self._answered_at < 2:
            self._queueing_until = now + _QUEUED_SECONDS
        limit_seconds = _QUEUED_SECONDS if now < self._queueing_until else _SILENCE_SECONDS
        for connection, seconds in silent.items():
            if seconds > limit_seconds:
                connection.abort(NoAnswerError(f"{self.host} sent nothing for {limit_seconds} s"))
        while self._idle and now - self._idle[0][1] > _KEEP_ALIVE_SECONDS:
            self._idle.pop(0)[0].abort()
        active = self._busy or self._idle
        self._watch = asyncio.get_running_loop().call_later(1, self._sweep) if active else None

    async def _address(self, host: str) -> str:
        """Return one of the host's addresses, each in turn. Connections that open together share one DNS lookup."""

        async def look_up() -> list[str]:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return [str(entry[4][0]) for entry in found]

        if self._lookup is None or time.monotonic() - self._looked_up_at > _ADDRESS_SECONDS:
            self._lookup, self._looked_up_at = asyncio.ensure_future(look_up()), time.monotonic()
        addresses = await asyncio.shield(self._lookup)
        self._opened += 1
        return addresses[self._opened % len(addresses)]

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await (self._tunnel(self._proxy) if self._proxy else self._dial())
        except AccessError:
            raise
        except ssl.SSLCertVerificationError as error:
            raise StoreError(
                f"the certificate of {self.host}{' or its proxy' if self._proxy_tls else ''} is not trusted "
                f"({error.verify_message}): check the name, or set SSL_CERT_FILE (for S3, or AWS_CA_BUNDLE) "
                "to its authority's certificate"
            ) from None
        except OSError as error:
            reason = os.strerror(error.errno) if type(error).__module__ == "builtins" and error.errno else error
            through = f" through the proxy {_authority(self._proxy)}" if self._proxy else ""
            raise NoConnectionError(f"cannot connect to {self.host}{through} ({str(reason) or 'timed out'})") from None

    async def _dial(self) -> Connection:
        host = self._url.hostname or ""
        dial = functools.partial(asyncio.get_running_loop().create_connection, Connection, port=_port_of(self._url))
        connection: Connection
        try:
            _, connection = await dial(host=await self._address(host))
        except OSError as error:
            if isinstance(error, socket.gaierror):
                raise
            _, connection = await dial(host=host)  # tries every address, such as both of `localhost`
        return await secured(connection, self._tls, host) if self._tls else connection

    async def _tunnel(self, proxy: SplitResult) -> Connection:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            Connection, proxy.hostname or "", _port_of(proxy), ssl=self._proxy_tls
        )
        if self._tls is None:
            return connection
        try:
            authority, reply = _authority(self._url), Exchange()
            request = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{self._proxy_headers}\r\n"
            await connection.send(request.encode(), reply)
            if reply.status in (403, 407):
                raise AccessError(
                    f"the proxy {_authority(proxy)} refused {authority} ({reply.status}): "
                    "put user:password@ in the proxy's URL, or the host in no_proxy"
                )
            if reply.status != 200:
                raise OSError(f"it answered {reply.status}")
            if self._proxy_tls is None:
                return await secured(connection, self._tls, self._url.hostname or "")
            nested = await loop.start_tls(
                connection.transport, connection, self._tls, server_hostname=self._url.hostname
            )
            assert nested is not None
            connection.transport = nested
        except BaseException:
            connection.abort()
            raise
        return connection
