"""Amazon S3, and the stores that speak its protocol."""

import asyncio
import functools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

from tiercache._base.identity import CA_TEXT, Identity
from tiercache._base.objects import ObjectInfo, PageQuery, dated
from tiercache._cost.meter import Meter
from tiercache._origins.aws_session import AwsKeys, AwsSession, BucketLocation
from tiercache._origins.base import Access, Page, TransientError, is_plain_bucket
from tiercache._origins.body import Body, sha256_of
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import bare_etag, first_byte, header_version, last_modified, object_size
from tiercache._origins.s3_express import ExpressSession
from tiercache._origins.s3_replies import STALE_KEYS, S3RangeCheck, error_field, parse_page, region_of, s3_failure
from tiercache._origins.signed_reads import SignedReads, SigningOrigin
from tiercache._origins.sigv4 import EMPTY_SHA256, Signer
from tiercache._origins.single_flight import SingleFlight
from tiercache._origins.transport import Transport, user_agent
from tiercache.errors import ConfigError, NotFoundError, StoreError

_DENIED = (
    "check that the credentials are right and have s3:GetObject and s3:ListBucket (without which a missing key "
    "looks like this), and for a requester-pays bucket set TIERCACHE_REQUESTER_PAYS=1"
)
_DENIED_SESSION = "check that the credentials are right and have s3express:CreateSession for the bucket"
_UNSIGNED = "it is not public: drop --no-sign-request (TIERCACHE_NO_SIGN_REQUEST)"
# A server of one's own on EC2, or behind a load balancer, also has a name under amazonaws.com.
_PRICES = {
    r"(?!.*\.elb\.)(.*\.)?s3(express)?([.-].*)?\.amazonaws\.com(\.cn)?": "s3",
    r".*\.r2\.cloudflarestorage\.com": "r2",
    r"storage\.googleapis\.com": "gcs",
}
# The stores that promise byte order, as their Server header names them. R2 and Storj list in other orders.
_SORTING_SERVERS = {"AmazonS3", "AliyunOSS", "MinIO"}
_DIRECTORY_BUCKET = re.compile(r".+--[a-z0-9]+(-[a-z0-9]+)+--x-s3")
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.~/-]*")
_WRONG_REGION_STATUSES = (301, 302, 307, 400)
_ATTEMPTS = 4
_CREATE_SESSION = "session="  # as it is signed; it is sent without the equals sign


@dataclass(slots=True)
class _S3Request:
    """One request to S3. The ledger counts it as `operation`. `query` is quoted and sorted."""

    operation: str
    method: str
    url: str
    key: str = ""
    query: str = ""
    headers: str = ""
    begin: Callable[[], Exchange] = Exchange
    storage_class: str | None = None
    body: Body = b""
    payload_sha256: str = EMPTY_SHA256


class S3Origin(SigningOrigin):
    can_browse = serves_guests = True

    @classmethod
    def may_share(cls, root: str, identity: Identity) -> bool:
        return is_plain_bucket(root)

    @classmethod
    async def open(cls, root: str, access: Access) -> "S3Origin":
        bucket, session = root.partition("://")[2], access.login(AwsSession)
        if not bucket:
            raise ConfigError("an s3:// URL needs a bucket: write it like s3://bucket/key")
        if bucket.endswith("--x-s3") and not _DIRECTORY_BUCKET.fullmatch(bucket):
            raise ConfigError(f"{root} names no zone: write a directory bucket like s3://name--usw2-az1--x-s3")
        if session.identity.anonymous and session.identity.requester_pays:
            raise ConfigError(f"an unsigned request cannot pay for {root}: drop --no-sign-request or --requester-pays")
        return cls(root, session, await session.locate(bucket))

    def __init__(self, root: str, session: AwsSession, location: BucketLocation) -> None:
        self.root, self._session = root, session
        host = urlsplit(location.endpoint).hostname or ""
        self.price_profile = next((name for hosts, name in _PRICES.items() if re.fullmatch(hosts, host)), None)
        self._encoding = "gzip" if self.price_profile == "gcs" else "identity"  # Google would inflate gzip objects
        # Bucket names are unique in a partition of AWS, whichever of its endpoints is asked.
        self.endpoint = location.partition if self.price_profile == "s3" else location.endpoint.rstrip("/")
        self._is_directory = location.service == "s3express"
        self.storage_class = "EXPRESS_ONEZONE" if self._is_directory else "STANDARD"
        self._express = ExpressSession(self._create_session) if location.uses_sessions else None
        self._moving = asyncio.Lock()
        self._region_lookup: SingleFlight[str] = SingleFlight()
        self._knows_region = False
        self._settle(location)

    def _settle(self, location: BucketLocation) -> None:
        self._location, self._path = location, urlsplit(location.url).path
        environment = self._session.identity.environment | ({CA_TEXT: location.ca_text} if location.ca_text else {})
        self._transport = Transport(location.url, environment, location.ca_bundle)
        self._signing: tuple[AwsKeys, Signer] | None = None

    def close(self) -> None:
        self._transport.close()

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        if not key:
            raise NotFoundError(f"{url} is a bucket, not an object: add a key")
        request = _S3Request("head", "HEAD", url, key)
        reply = await self._exchange(request, meter)
        if reply.status == 400:  # it may mean throttling, a wrong region or more, and only a GET's error says which
            headers = f"Range: bytes=0-0\r\nAccept-Encoding: {self._encoding}\r\n"
            reply = await self._exchange(_S3Request("get", "GET", url, key, headers=headers, begin=first_byte), meter)
        if reply.status == 416:
            raise TransientError(f"{self._transport.host} answered 400 to a HEAD of the empty object {url}")
        if reply.status not in (200, 206):
            raise self._failure(request, reply)
        if (size := object_size(reply)) is None:
            raise StoreError(f"{self._transport.host} gave no size for {url}: check that it is an S3 endpoint")
        storage_class = reply.header(b"x-amz-storage-class") or self.storage_class
        return dated(url, size, bare_etag(reply.header(b"etag")), storage_class, last_modified(reply))

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        # A directory bucket lists only whole folders, in no order.
        asked = prefix[: prefix.rfind("/") + 1] if self._is_directory else prefix
        url = f"{self.root}/{prefix}"
        page = await self._list(url, {"prefix": asked}, after, token, meter)
        if asked == prefix:
            return page
        return Page([info for info in page.objects if info.url.startswith(url)], page.token)

    async def browse(self, query: PageQuery, meter: Meter) -> Page:
        skip = len(self.root) + 1
        fields = {"prefix": query.prefix[skip:], "max-keys": str(query.limit)}
        fields |= {"delimiter": query.delimiter} if query.delimiter else {}
        return await self._list(query.prefix, fields, query.after[skip:], query.token, meter)

    async def _list(self, url: str, fields: dict[str, str], after: str | None, token: str | None, meter: Meter) -> Page:
        fields = fields | {"encoding-type": "url", "list-type": "2"}
        fields |= {"continuation-token": token} if token else {"start-after": after} if after else {}
        query = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(fields.items()))
        reply = await self._call(_S3Request("list", "GET", url, query=query), meter)
        is_sorting = self.price_profile in ("s3", "gcs") or reply.header(b"server") in _SORTING_SERVERS
        self.lists_from_key = is_sorting and not self._is_directory
        try:
            return parse_page(bytes(reply.body), self.root, self.storage_class)
        except (ElementTree.ParseError, ValueError) as error:
            raise TransientError(f"{self._transport.host} did not answer with an S3 listing ({error})") from None

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        length = sum(map(len, into))
        key, headers = info.url[len(self.root) + 1 :], self._range_headers(info, offset, length)
        begin = functools.partial(Exchange, into, S3RangeCheck(info, offset, length))
        await self._call(_S3Request("get", "GET", info.url, key, "", headers, begin, info.storage_class), meter)

    def _range_headers(self, info: ObjectInfo, offset: int, length: int) -> str:
        condition = f'If-Match: "{header_version(info)}"\r\n' if info.version else ""
        return f"Range: bytes={offset}-{offset + length - 1}\r\nAccept-Encoding: {self._encoding}\r\n{condition}"

    def signed_reads(self, meter: Meter) -> SignedReads | None:
        identity, express, location, transport = self._session.identity, self._express, self._location, self._transport
        keys = None if identity.anonymous else (express or self._session).ready_keys()
        if not (self._knows_region and (keys or identity.anonymous)):
            return None
        signer, now = keys and self._signer(keys, express is not None), time.time()
        agent, skip = f"User-Agent: {user_agent(meter.account)}\r\n", len(self.root) + 1

        def sign(info: ObjectInfo, offset: int, length: int) -> tuple[str, str, S3RangeCheck]:
            path = self._path_of(info.url[skip:])
            signature = signer.headers("GET", transport.host, path, "", identity.requester_pays, now) if signer else ""
            return (
                path,
                f"{self._range_headers(info, offset, length)}{agent}{signature}",
                S3RangeCheck(info, offset, length),
            )

        async def recover(info: ObjectInfo, reply: Exchange) -> None:
            if not await self._mend(reply, keys, location, express, True, meter):
                raise self._failure(_S3Request("get", "GET", info.url, info.url[skip:]), reply)

        return SignedReads(transport, sign, recover)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        headers, digest = f"Content-Length: {len(body)}\r\n", await asyncio.to_thread(sha256_of, body)
        url = f"{self.root}/{key}"
        await self._call(_S3Request("put", "PUT", url, key, headers=headers, body=body, payload_sha256=digest), meter)

    async def _create_session(self, meter: Meter) -> Exchange:
        """Send an S3 Express CreateSession request. It costs what a HEAD does, so the ledger counts it as one."""
        return await self._call(_S3Request("head", "GET", self.root, query=_CREATE_SESSION), meter)

    async def _call(self, request: _S3Request, meter: Meter) -> Exchange:
        reply = await self._exchange(request, meter)
        if reply.status == 200 or (reply.status == 206 and request.operation == "get"):
            return reply
        raise self._failure(request, reply)

    async def _exchange(self, request: _S3Request, meter: Meter) -> Exchange:
        """One request, sent again only to follow a region or to use renewed keys."""
        express = self._express if request.query != _CREATE_SESSION else None
        for attempt in range(_ATTEMPTS):
            keys = None
            if not self._session.identity.anonymous:
                keys = await (express.keys(meter) if express else self._session.keys(request.url))
            location = self._location
            reply = await self._send(request, keys, express is not None, meter)
            if reply.status < 300:
                self._knows_region = True
                break
            if not await self._mend(reply, keys, location, express, not attempt, meter):
                break
        return reply

    async def _mend(
        self,
        reply: Exchange,
        keys: AwsKeys | None,
        location: BucketLocation,
        express: ExpressSession | None,
        is_first: bool,
        meter: Meter,
    ) -> bool:
        """Follow the bucket's region or renew the keys, if a refusal calls for that. Return whether to ask again."""
        if reply.status in _WRONG_REGION_STATUSES and await self._follow_region(reply, location, meter):
            return True
        if keys is None or reply.status not in (400, 403):
            return False
        # A HEAD's error has no body to say whether the keys were at fault.
        code = error_field(reply, "Code")
        if express and is_first and code in ("", "AccessDenied", *STALE_KEYS):
            express.discard(keys)
            return True
        return not express and code in ("", *STALE_KEYS) and await self._session.renew(keys)

    async def _send(self, request: _S3Request, keys: AwsKeys | None, is_session: bool, meter: Meter) -> Exchange:
        key, query, transport = request.key, request.query, self._transport
        path = self._path_of(key)
        lines = f"{request.headers}User-Agent: {user_agent(meter.account)}\r\n"
        if keys is not None:
            pays = self._session.identity.requester_pays
            lines += self._signer(keys, is_session).headers(
                request.method, transport.host, path, query, pays, time.time(), request.payload_sha256
            )
        reply, target = request.begin(), f"{path}?{'session' if query == _CREATE_SESSION else query}"
        try:
            await transport.send(request.method, target if query else path, lines, reply, request.body)
        finally:
            if reply.sent:
                storage_class = request.storage_class or self.storage_class
                meter.request(self.price_profile, storage_class, request.operation, reply.status, reply.body_bytes)
        return reply

    def _path_of(self, key: str) -> str:
        if not _PLAIN_KEY.fullmatch(key):  # which takes a third of the time that quoting does
            key = quote(key, errors="surrogateescape")
        return f"{self._path}/{key}" if key else self._path or "/"

    def _signer(self, keys: AwsKeys, is_session: bool) -> Signer:
        if self._signing is None or self._signing[0] is not keys:
            where = self._location
            signer = Signer(keys.access_key, keys.secret_key, keys.token, where.region, where.service, is_session)
            self._signing = keys, signer
        return self._signing[1]

    async def _follow_region(self, reply: Exchange, location: BucketLocation, meter: Meter) -> bool:
        """Whether the bucket is in another region than the request went to. If so, requests go there from now on."""
        region = region_of(reply)
        is_vague = reply.status != 400 or error_field(reply, "Code") in ("", "IllegalLocationConstraintException")
        if not region and is_vague and not self._knows_region and not self._is_directory:
            region = await self._region_lookup.run(functools.partial(self._ask_region, meter))
        async with self._moving:
            if self._location is location and region not in ("", location.region):
                moved = await self._session.locate(self.root.partition("://")[2], region)
                self.close()
                self._settle(moved)
                self._knows_region = True
        return self._location is not location

    async def _ask_region(self, meter: Meter) -> str:
        """Find the bucket's region with an unsigned HeadBucket, which names the region even when it refuses."""
        return region_of(await self._send(_S3Request("head", "HEAD", self.root), None, False, meter))

    def _failure(self, request: _S3Request, reply: Exchange) -> StoreError:
        denied = _UNSIGNED if self._session.identity.anonymous else _DENIED_SESSION if self._is_directory else _DENIED
        return s3_failure(reply, self._transport.host, request.url, not request.key, denied)
