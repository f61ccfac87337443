"""Amazon S3, and the stores that speak its protocol."""

import asyncio
import functools
import re
import time
from collections.abc import Sequence
from urllib.parse import quote, unquote_plus, urlsplit
from xml.etree import ElementTree

from tiercache._base.identity import CA_TEXT
from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._origins.aws_session import AwsSession, Keys, Location
from tiercache._origins.base import Origin, Page, TransientError, changed
from tiercache._origins.body import Body, sha256_of
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import Wanted, bare_etag, failure, header_version, transcoded
from tiercache._origins.sigv4 import EMPTY_SHA256, Signer
from tiercache._origins.transport import Transport, user_agent
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError

_STALE_KEYS = {
    "ExpiredToken",
    "InvalidToken",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_ADVICE = {
    "InvalidObjectState": "it is archived: restore it first",
    "RequestTimeTooSkewed": "this machine's clock is over 15 minutes off: set it right",
    **dict.fromkeys(_STALE_KEYS, "the credentials are wrong or have expired: renew them"),
}
_DENIED = (
    "check that the credentials are right and have s3:GetObject and s3:ListBucket (without which a missing key "
    "looks like this), and for a requester-pays bucket set TIERCACHE_REQUESTER_PAYS=1"
)
_UNSIGNED = "it is not public: drop --no-sign-request (TIERCACHE_NO_SIGN_REQUEST)"
# A server of one's own on EC2, or behind a load balancer, also has a name under amazonaws.com.
_PRICES = {
    r"(?!.*\.elb\.)(.*\.)?s3([.-].*)?\.amazonaws\.com(\.cn)?": "s3",
    r".*\.r2\.cloudflarestorage\.com": "r2",
    r"storage\.googleapis\.com": "gcs",
}
# The stores that document their byte order, as their Server header names them. R2 and Storj list in other orders.
_SORTING_SERVERS = {"AmazonS3", "AliyunOSS"}


def _tag(reply: Exchange, name: str) -> str:
    match = re.search(f"<{name}>([^<]*)<".encode(), reply.body)
    return match[1].decode(errors="replace") if match else ""


class S3Wanted(Wanted):
    def __call__(self, reply: Exchange) -> int | None:
        info = self.info
        etag = reply.header(b"etag")
        if reply.status < 300 and etag and info.version and bare_etag(etag) != info.version:
            raise changed(info.url)  # the store ignored If-Match
        if reply.status == 200 and b"content-length" not in reply.headers and not etag.startswith('"'):
            raise transcoded(info.url)  # R2 and Google inflate gzip objects, with a weak ETag and no length
        return Wanted.__call__(self, reply)


class S3Origin(Origin):
    @classmethod
    async def open(cls, root: str, session: AwsSession) -> "S3Origin":
        bucket = root.partition("://")[2]
        if not bucket:
            raise ConfigError("an s3:// URL needs a bucket: write it like s3://bucket/key")
        if bucket.endswith("--x-s3"):
            raise ConfigError(f"{root} is a directory bucket, which tiercache cannot read: use a general one")
        if session.identity.anonymous and session.identity.requester_pays:
            raise ConfigError(f"an unsigned request cannot pay for {root}: drop --no-sign-request or --requester-pays")
        return cls(root, session, await session.locate(bucket))

    def __init__(self, root: str, session: AwsSession, location: Location) -> None:
        self.root, self._session = root, session
        host = urlsplit(location.endpoint).hostname or ""
        self.price_profile = next((name for hosts, name in _PRICES.items() if re.fullmatch(hosts, host)), None)
        self._encoding = "gzip" if self.price_profile == "gcs" else "identity"  # Google would inflate gzip objects
        # Bucket names are unique in a partition of AWS, whichever of its endpoints is asked.
        self.endpoint = location.partition if self.price_profile == "s3" else location.endpoint.rstrip("/")
        self._moving = asyncio.Lock()
        self._settle(location)

    def _settle(self, location: Location) -> None:
        self._location, self._path = location, urlsplit(location.url).path
        environment = self._session.identity.environment | ({CA_TEXT: location.ca_text} if location.ca_text else {})
        self._transport = Transport(location.url, environment, location.ca_bundle)
        self._signing: tuple[Keys, Signer] | None = None

    def close(self) -> None:
        self._transport.close()

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        if not key:
            raise NotFoundError(f"{url} is a bucket, not an object: add a key")
        reply = await self._call("head", url, key, meter)
        storage_class = reply.header(b"x-amz-storage-class") or "STANDARD"
        if not reply.header(b"content-length").isdigit():
            raise StoreError(f"{self._transport.host} gave no size for {url}: check that it is an S3 endpoint")
        return ObjectInfo(url, int(reply.header(b"content-length")), bare_etag(reply.header(b"etag")), storage_class)

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        fields = {"encoding-type": "url", "list-type": "2", "prefix": prefix}
        fields |= {"continuation-token": token} if token else {"start-after": after} if after else {}
        query = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(fields.items()))
        reply = await self._call("list", f"{self.root}/{prefix}", "", meter, query=query)
        self.lists_from_key = self.price_profile in ("s3", "gcs") or reply.header(b"server") in _SORTING_SERVERS
        try:
            return self._parse_page(ElementTree.fromstring(bytes(reply.body)))
        except (ElementTree.ParseError, KeyError, ValueError) as error:
            raise TransientError(f"{self._transport.host} did not answer with an S3 listing ({error})") from None

    def _parse_page(self, page: ElementTree.Element) -> Page:
        space, _, name = page.tag.rpartition("}")
        space += "}" if space else ""
        if name != "ListBucketResult":
            raise ValueError(f"its root is <{name}>")
        decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str
        key, size, etag, kind = (space + name for name in ("Key", "Size", "ETag", "StorageClass"))
        objects = [
            ObjectInfo(
                f"{self.root}/{decode(entry.findtext(key, ''))}",
                int(entry.findtext(size, "")),
                bare_etag(entry.findtext(etag, "")),
                entry.findtext(kind) or "STANDARD",
            )
            for entry in page.iterfind(f"{space}Contents")
        ]
        token = page.findtext(f"{space}NextContinuationToken") or None
        truncated = page.findtext(f"{space}IsTruncated", "").lower() == "true"
        if truncated and not token:
            raise ValueError("it is cut short and has no continuation token")
        return Page(objects, token if truncated else None)

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        length = sum(map(len, into))
        accept = S3Wanted(info, offset, length)
        headers = f"Range: bytes={offset}-{offset + length - 1}\r\nAccept-Encoding: {self._encoding}\r\n"
        headers += f'If-Match: "{header_version(info)}"\r\n' if info.version else ""
        key = info.url[len(self.root) + 1 :]
        begin = functools.partial(Exchange, into, accept)
        await self._call("get", info.url, key, meter, headers=headers, begin=begin, kind=info.storage_class)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        await self._call("put", f"{self.root}/{key}", key, meter, f"Content-Length: {len(body)}\r\n", body=body)

    async def _call(
        self,
        operation: str,
        url: str,
        key: str,
        meter: Meter,
        headers: str = "",
        query: str = "",
        begin: "functools.partial[Exchange] | type[Exchange]" = Exchange,
        kind: str = "STANDARD",
        body: Body = b"",
    ) -> Exchange:
        """One request, sent again only to follow a region or to use renewed keys."""
        method = "GET" if operation == "list" else operation.upper()
        identity = self._session.identity
        payload = await asyncio.to_thread(sha256_of, body) if body else EMPTY_SHA256
        for _ in range(3):
            keys = None if identity.anonymous else await self._session.keys(url)
            location, transport = self._location, self._transport
            path = f"{self._path}/{quote(key, errors='surrogateescape')}" if key else self._path or "/"
            lines = f"{headers}User-Agent: {user_agent(meter.account.job)}\r\n"
            if keys is not None:
                lines += self._signer(keys).headers(
                    method, transport.host, path, query, identity.requester_pays, time.time(), payload
                )
            reply = begin()
            try:
                await transport.send(method, f"{path}?{query}" if query else path, lines, reply, body)
            finally:
                if reply.sent:
                    meter.request(self.price_profile, kind, operation, reply.status, reply.body_bytes)
            if reply.status == 200 or (reply.status == 206 and operation == "get"):
                return reply
            if not await self._can_repeat(reply, location, keys):
                break
        raise self._failure(reply, url, operation)

    def _signer(self, keys: Keys) -> Signer:
        if self._signing is None or self._signing[0] is not keys:
            where = self._location
            self._signing = (
                keys,
                Signer(keys.access_key, keys.secret_key, keys.token, where.region, where.service),
            )
        return self._signing[1]

    async def _can_repeat(self, reply: Exchange, location: Location, keys: Keys | None) -> bool:
        region = reply.header(b"x-amz-bucket-region") or _tag(reply, "Region")
        if reply.status in (301, 302, 307, 400) and region and region != location.region:
            async with self._moving:
                if self._location is location:
                    moved = await self._session.locate(self.root.partition("://")[2], region)
                    self.close()
                    self._settle(moved)
            return True
        # A HEAD's error has no body to say whether the keys were at fault.
        if keys and reply.status in (400, 403) and (not reply.body or _tag(reply, "Code") in _STALE_KEYS):
            return await self._session.renew(keys)
        return False

    def _failure(self, reply: Exchange, url: str, operation: str) -> StoreError:
        code = _tag(reply, "Code")
        denied = _ADVICE.get(code, _UNSIGNED if self._session.identity.anonymous else _DENIED)
        if code in _STALE_KEYS:
            return AccessError(f"access to {url} was denied ({reply.status} {code}): {denied}")
        detail = _tag(reply, "Message") or "check the URL, the endpoint, the region and the credentials"
        return failure(reply, self._transport.host, url, operation == "list", code, denied, detail)
