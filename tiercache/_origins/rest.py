"""What the stores that take OAuth tokens share: one counted request, repeated only with a renewed token."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode, urlsplit

from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._origins.base import Origin
from tiercache._origins.body import Body
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck
from tiercache._origins.signed_reads import SignedReads, SigningOrigin
from tiercache._origins.tokens import Token, TokenSession
from tiercache._origins.transport import Transport, user_agent
from tiercache.errors import StoreError

escape = functools.partial(quote, errors="surrogateescape")


@dataclass(slots=True)
class RestRequest:
    """One request. The ledger counts it as `operation`. `path` is quoted, and follows the endpoint's own path."""

    operation: str
    url: str
    method: str
    path: str
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    body: Body = b""
    storage_class: str | None = None


class RestOrigin(Origin):
    def __init__(self, root: str, endpoint: str, environment: Mapping[str, str], tokens: TokenSession | None) -> None:
        self.root, self.endpoint, self._tokens = root, endpoint, tokens
        self._transport = Transport(endpoint, environment)
        self._base_path = urlsplit(endpoint).path

    def close(self) -> None:
        self._transport.close()

    @abstractmethod
    def _prepare(self, request: RestRequest, token: Token | None) -> None:
        """Add what every request to this store carries, but for the token itself."""

    @abstractmethod
    def _failure(self, request: RestRequest, reply: Exchange) -> StoreError: ...

    def _signed(self, request: RestRequest, token: Token | None, meter: Meter) -> tuple[str, str]:
        """Return a request's target and its header lines."""
        request.headers["User-Agent"] = user_agent(meter.account)
        if request.method in ("PUT", "POST"):
            request.headers["Content-Length"] = str(len(request.body))
        self._prepare(request, token)
        if token:
            request.headers["Authorization"] = f"Bearer {token.value}"
        query = urlencode(request.query, quote_via=quote, errors="surrogateescape")
        target = f"{self._base_path}{request.path}{'?' if query else ''}{query}"
        return target, "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())

    async def _renews(self, reply: Exchange, token: Token | None) -> bool:
        """Renew a token that was refused, and say whether there is another now."""
        return reply.status == 401 and self._tokens is not None and await self._tokens.renew(token)

    async def _call(self, request: RestRequest, meter: Meter, begin: Callable[[], Exchange] = Exchange) -> Exchange:
        for _ in range(2):
            token = await self._tokens.keys(request.url) if self._tokens else None
            reply = begin()
            try:
                await self._transport.send(request.method, *self._signed(request, token, meter), reply, request.body)
            finally:
                if reply.sent:
                    kind, operation = request.storage_class or self.storage_class, request.operation
                    meter.request(self.price_profile, kind, operation, reply.status, reply.body_bytes)
            if reply.status in ((200, 206) if request.operation == "get" else (200, 201)):
                return reply
            if not await self._renews(reply, token):
                break
        raise self._failure(request, reply)


class SigningRestOrigin(RestOrigin, SigningOrigin):
    """A store in which a read is one request, which `_range_request` describes."""

    @abstractmethod
    def _range_request(self, info: ObjectInfo, offset: int, length: int) -> tuple[RestRequest, RangeCheck]: ...

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        request, check = self._range_request(info, offset, sum(map(len, into)))
        await self._call(request, meter, lambda: Exchange(into, check))

    def signed_reads(self, meter: Meter) -> SignedReads | None:
        token = self._tokens.ready_keys() if self._tokens else None

        def sign(info: ObjectInfo, offset: int, length: int) -> tuple[str, str, RangeCheck]:
            request, check = self._range_request(info, offset, length)
            return *self._signed(request, token, meter), check

        async def recover(info: ObjectInfo, reply: Exchange) -> None:
            if not await self._renews(reply, token):
                raise self._failure(self._range_request(info, 0, info.size)[0], reply)

        return SignedReads(self._transport, sign, recover) if token or not self._tokens else None
