"""Plain HTTP and HTTPS servers. A key is a URL's path and query, as a browser would send them."""

import base64
import functools
import io
import netrc
import os
import secrets
from collections.abc import Callable, Sequence
from urllib.parse import quote, urljoin, urlsplit

import webencodings

from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo, dated
from tiercache._base.urls import without_query
from tiercache._cost.meter import Meter
from tiercache._origins.base import Access, Origin, Page, TransientError, changed
from tiercache._origins.connection import Exchange
from tiercache._origins.redirects import Redirects, RedirectTarget
from tiercache._origins.replies import (
    RangeCheck,
    byte_range,
    failure,
    first_byte,
    header_version,
    last_modified,
    object_size,
    refuse_transcoded,
    retry_after_seconds,
)
from tiercache._origins.threads import Threads
from tiercache._origins.transport import Transport, user_agent
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError

_MAX_REDIRECTS = 10
_MAX_HOSTS = 32
_NETRC_SECONDS = 10
_UNESCAPED = "%/:?@!$&'()*+,;=[]"
_DENIED = "check that the link has not expired, or put the host's login in ~/.netrc"
_UNKNOWN = "unknown "


def netrc_login(path: str, host: str) -> str:
    """Return the header line for a host's entry in a netrc file, if there is one."""
    try:
        with open(path, "rb") as file:
            text, _ = webencodings.decode(file.read(), "utf-8", "strict")
        # The constructor takes only a path, and fails on a byte order mark. So its parser is given the text.
        logins = netrc.netrc(os.devnull)
        logins._parse(path, io.StringIO(text, newline=None), False)  # type: ignore[attr-defined]
        entry = logins.hosts.get(host)
    except OSError:
        return ""
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    except netrc.NetrcParseError:  # its message can quote a password
        raise ConfigError(f"{path} is not a netrc file: write `machine HOST login USER password SECRET`") from None
    return f"Authorization: Basic {base64.b64encode(f'{entry[0]}:{entry[2]}'.encode()).decode()}\r\n" if entry else ""


def _version(reply: Exchange) -> str:
    """Return a strong ETag, or else `Last-Modified|weak ETag`, or else nothing."""
    etag, modified = reply.header(b"etag"), reply.header(b"last-modified")
    if etag and not etag.startswith("W/"):
        return f"={etag}"
    return f"{modified}|{etag}" if modified or etag else ""


def _condition(version: str) -> str:
    if version.startswith("="):
        return f"If-Match: {version[1:]}\r\n"
    modified, bar, _ = version.partition("|")  # a weak ETag never satisfies If-Match
    return f"If-Unmodified-Since: {modified}\r\n" if modified and bar else ""


class WebRangeCheck(RangeCheck):
    def __call__(self, reply: Exchange) -> int | None:
        info = self.info
        if reply.status in (200, 206):
            other = not info.version.startswith(_UNKNOWN) and _version(reply) not in ("", info.version)
            if other or object_size(reply) not in (None, info.size):
                raise changed(without_query(info.url))
        refuse_transcoded(reply, without_query(info.url))
        return RangeCheck.__call__(self, reply)


class WebOrigin(Origin):
    price_profile = "free"
    serves_guests = True

    @classmethod
    async def open(cls, root: str, access: Access) -> "WebOrigin":
        identity, provider = access.identity, access.provider
        if "@" in root:
            host = root.rpartition("@")[2]
            raise ConfigError(f"a login in a URL of {host} would be saved with the cache: put it in ~/.netrc")
        if "?" in root or "#" in root:
            raise ConfigError(f"{without_query(root)} has no path: put a slash after the host")
        origin, path = cls(root, identity), identity.path("NETRC", ".netrc")
        host = urlsplit(root).hostname or ""
        if identity.anonymous:
            return origin
        if provider is None:
            origin._login = await Threads(1, _NETRC_SECONDS).run(lambda: netrc_login(path, host), path)
        elif "error" in (answer := await provider("netrc", {"host": host})):
            raise ConfigError(f"cannot look up the login for {host}: {answer['error']}")
        else:
            origin._login = str(answer["login"])
        return origin

    def __init__(self, root: str, identity: Identity) -> None:
        self.root = self.endpoint = root
        self._environment, self._login = identity.environment, ""
        self._transports = {root: Transport(root, self._environment)}
        self._answers_head = True
        self._redirects = Redirects()

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url, size = f"{self.root}/{key}", None
        if self._answers_head:
            reply = await self._follow("HEAD", url, "", meter, Exchange)
            size = object_size(reply)
            if size is None and reply.status not in (200, 400, 401, 403, 405, 501):
                raise self._failure(reply, url)
        if size is None:  # a presigned URL, for one, allows nothing but GET
            reply = await self._follow("GET", url, "Range: bytes=0-0\r\n", meter, first_byte)
            size = 0 if reply.status == 416 else object_size(reply)
            if size is None:
                raise self._failure(reply, url)
            self._answers_head = False
        # With nothing to tell versions apart, what was cached before this look cannot be trusted.
        return dated(url, size, _version(reply) or _UNKNOWN + secrets.token_hex(8), "STANDARD", last_modified(reply))

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        raise AccessError(
            f"cannot list {without_query(f'{self.root}/{prefix}')}, since HTTP has no listings: "
            "name the files in a list, or with a pattern like shard-{0000..0146}.tar"
        )

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        wanted, length = byte_range(offset, into)
        accept = WebRangeCheck(info, offset, length)
        headers = f"Range: {wanted}\r\n{_condition(header_version(info))}"
        begin = functools.partial(Exchange, into, accept)
        reply = await self._get_remembered(info, headers, meter, begin)
        reply = reply or await self._get_anew(info, headers, meter, begin)
        if reply.status not in (200, 206):
            raise self._failure(reply, info.url)

    def throttled_as(self, url: str) -> str:
        return self._redirects.root_of(url) or self.root

    async def _get_remembered(
        self, info: ObjectInfo, headers: str, meter: Meter, begin: Callable[[], Exchange]
    ) -> Exchange | None:
        """Return the reply from where this object was redirected to, or None if the server must be asked again."""
        for _ in range(2):  # another request may find a new target while this one is refused
            if (target := self._redirects.get(info)) is None:
                if throttled := await self._redirects.wait_for_lookup(info.url):
                    return throttled
                if (target := self._redirects.get(info)) is None:
                    break
            try:
                reply = await self._follow("GET", info.url, headers, meter, begin, target)
                if reply.status in (200, 206, 429) or (reply.status == 503 and retry_after_seconds(reply)):
                    return reply
            except TransientError:
                self._redirects.forget(info, target)
                raise
            except StoreError:  # such as a page that says "expired" with a 200; the server decides what it means
                pass
            self._redirects.forget(info, target)
        return None

    async def _get_anew(self, info: ObjectInfo, headers: str, meter: Meter, begin: Callable[[], Exchange]) -> Exchange:
        """Return the reply by way of the object's own URL. Other reads of the object wait to learn where that leads."""
        is_awaited, throttled = self._redirects.begin_lookup(info.url), None

        def on_hop(target: RedirectTarget) -> None:
            nonlocal is_awaited
            self._redirects.remember(info, target)
            if is_awaited and target.root != self.root:
                is_awaited = False
                self._redirects.end_lookup(info.url)

        try:
            reply = await self._follow("GET", info.url, headers, meter, begin, on_hop=on_hop)
            throttled = reply if reply.status in (429, 503) else None
            return reply
        finally:
            if is_awaited:
                self._redirects.end_lookup(info.url, throttled)

    async def _follow(
        self,
        method: str,
        url: str,
        headers: str,
        meter: Meter,
        begin: Callable[[], Exchange],
        start: RedirectTarget | None = None,
        on_hop: Callable[[RedirectTarget], None] | None = None,
    ) -> Exchange:
        """Return the reply at the end of the redirects from `start`, or else from `url`. Each hop is a request."""
        headers += f"Accept-Encoding: identity\r\nUser-Agent: {user_agent(meter.account)}\r\n"
        target = start or RedirectTarget(self.root, quote(url[len(self.root) :], _UNESCAPED, errors="surrogateescape"))
        for _ in range(_MAX_REDIRECTS + 1):
            reply = begin()
            try:
                login = self._login if target.root == self.root else ""
                await self._transport(target.root).send(method, target.path, headers + login, reply)
            finally:
                if reply.sent:
                    meter.request(self.price_profile, "STANDARD", method.lower(), reply.status, reply.body_bytes)
            if reply.status not in (301, 302, 303, 307, 308) or b"location" not in reply.headers:
                return reply
            target = self._next_hop(*target, reply.headers[b"location"], without_query(url))
            self._redirects.are_usual = True
            if on_hop:
                on_hop(target)
        raise StoreError(f"{without_query(url)} redirects more than {_MAX_REDIRECTS} times: use the final URL")

    @staticmethod
    def _next_hop(root: str, target: str, location: bytes, url: str) -> RedirectTarget:
        try:
            hop = urlsplit(urljoin(root + target, quote(location, f"{_UNESCAPED}#")))
        except ValueError:
            raise StoreError(f"{url} redirects to something that is not a URL: use the final URL") from None
        if hop.scheme not in ("https", root.partition(":")[0]):
            raise StoreError(f"{url} redirects to a {hop.scheme}: URL, which is less safe: use the final URL")
        query = f"?{hop.query}" if hop.query else ""
        return RedirectTarget(f"{hop.scheme}://{hop.netloc.rpartition('@')[2]}", f"{hop.path or '/'}{query}")

    def _transport(self, root: str) -> Transport:
        if root not in self._transports:
            if len(self._transports) >= _MAX_HOSTS:
                self._transports.pop(next(iter(self._transports))).close()
            self._transports[root] = Transport(root, self._environment)
        return self._transports[root]

    def _failure(self, reply: Exchange, url: str) -> StoreError:
        if reply.status in (200, 206):
            return StoreError(f"the server gives no size for {without_query(url)}: download it, and read the file")
        if reply.status in (404, 410):
            return NotFoundError(f"{without_query(url)} does not exist ({reply.status}): check the URL")
        return failure(reply, urlsplit(self.root).netloc, without_query(url), False, "", _DENIED)
