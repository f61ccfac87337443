"""Answering S3's requests."""

import contextlib
import logging
import time
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from tiercache._base.objects import PageQuery
from tiercache._gateway import objects
from tiercache._gateway.buckets import Bucket, Buckets
from tiercache._gateway.documents import S3Error, document, groups, timestamp
from tiercache._gateway.listings import list_objects
from tiercache._gateway.reading import SMALL_BYTES, Reads
from tiercache._gateway.signatures import Verifier
from tiercache.errors import NotFoundError, ObjectChangedError, TiercacheError

log = logging.getLogger("tiercache")

HOST_NAME = "localhost"
"""A client that cannot put the bucket in the path asks `BUCKET.localhost`."""

_TRIES_A_CHANGE = 3
_READ_ONLY = (
    "The tiercache gateway is read-only, since it is a cache. Write to the store's own endpoint, "
    "with the store's own credentials."
)
# Each of these asks for something other than an object or a listing.
_SUBRESOURCES = {
    *("accelerate", "acl", "analytics", "attributes", "cors", "encryption", "intelligent-tiering", "inventory"),
    *("legal-hold", "lifecycle", "logging", "metrics", "notification", "object-lock", "ownershipControls", "policy"),
    *("policyStatus", "publicAccessBlock", "replication", "requestPayment", "retention", "session", "tagging"),
    *("torrent", "uploadId", "uploads", "versionId", "versioning", "versions", "website"),
}


def _xml(body: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=body, status=status, headers=headers, content_type="application/xml")


class Service:
    def __init__(self, reads: Reads, buckets: Buckets, verifier: Verifier, region: str) -> None:
        self._reads, self._buckets, self._verifier, self._region = reads, buckets, verifier, region
        self._started_at = time.time()
        self._existing: set[str] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, _, query = request.raw_path.partition("?")
        try:
            response = await self._answer(request, path, query)
        except S3Error as error:
            response = _xml(error.document(path), error.status, error.headers)
        if request.body_exists:  # a client that waits for "100 Continue" never sends it
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, raw_path: str, raw_query: str) -> web.StreamResponse:
        try:
            (raw_path + raw_query).encode()
            path = unquote(raw_path, errors="strict")
            pairs = parse_qsl(raw_query, keep_blank_values=True, errors="strict") if raw_query else []
        except UnicodeError:
            raise S3Error(400, "InvalidURI", "The URI is not UTF-8.") from None
        headers, query = request.headers, dict(pairs)
        self._verifier.check(request.method, raw_path, pairs, lambda name: headers.getall(name, ()), time.time())
        if request.method not in ("GET", "HEAD"):
            raise S3Error(403, "AccessDenied", _READ_ONLY)
        if others := query.keys() & _SUBRESOURCES:
            message = f"The tiercache gateway has only listings and current objects: ask the store for ?{min(others)}."
            raise S3Error(501, "NotImplemented", message)
        name, is_hosted, _ = headers.get("Host", "").rpartition(f".{HOST_NAME}:")
        name, _, key = (f"{name}{path}" if is_hosted else path[1:]).partition("/")
        if not (name or key):
            return self._list_buckets()
        bucket = self._buckets.find(name)
        try:
            return await (self._object(request, query, bucket, key) if key else self._bucket(request, query, bucket))
        except TiercacheError as error:
            if key and not (isinstance(error, NotFoundError) and await self._is_absent(request, bucket)):
                failure = S3Error.of(error)
            else:
                failure = S3Error.of(error, "NoSuchBucket")
            failure.fields = {"Key": key or None, "BucketName": name}
            raise failure from None

    def _list_buckets(self) -> web.Response:
        named = ({"Name": name, "CreationDate": timestamp(self._started_at)} for name in sorted(self._buckets.named))
        return _xml(document("ListAllMyBucketsResult", f"<Buckets>{groups('Bucket', named)}</Buckets>"))

    async def _bucket(self, request: web.BaseRequest, query: Mapping[str, str], bucket: Bucket) -> web.Response:
        if request.method == "GET" and "location" not in query:
            return _xml(await list_objects(self._reads, bucket, query))
        await self._check_exists(bucket)
        if request.method == "HEAD":
            return web.Response(headers={"x-amz-bucket-region": self._region})
        return _xml(document("LocationConstraint", "" if self._region == "us-east-1" else self._region))

    async def _check_exists(self, bucket: Bucket) -> None:
        if bucket.name not in self._buckets.named and bucket.name not in self._existing:
            await self._reads.browse(PageQuery(bucket.prefix, limit=1))
            self._existing.add(bucket.name)

    async def _is_absent(self, request: web.BaseRequest, bucket: Bucket) -> bool:
        """Say whether a missing object's bucket is missing too. The reply to a HEAD has no room to say so."""
        try:
            if request.method == "GET":
                await self._check_exists(bucket)
        except TiercacheError as error:
            return isinstance(error, NotFoundError)
        return False

    async def _object(
        self, request: web.BaseRequest, query: Mapping[str, str], bucket: Bucket, key: str
    ) -> web.StreamResponse:
        for _ in range(_TRIES_A_CHANGE - 1):
            with contextlib.suppress(ObjectChangedError):  # the daemon has now forgotten the old version
                return await self._version(request, query, bucket.url_of(key))
        return await self._version(request, query, bucket.url_of(key))

    async def _version(self, request: web.BaseRequest, query: Mapping[str, str], url: str) -> web.StreamResponse:
        """Send the present version of an object. It raises only while nothing has been sent."""
        info, modified_at = await self._reads.stat(url)
        status, headers, start, end = objects.answer(request, query, info, modified_at)
        if request.method == "HEAD" or start == end:
            return web.Response(status=status, headers=headers)
        async with contextlib.aclosing(self._reads.chunks(info, start, end)) as chunks:
            first = await anext(chunks)
            if len(first) == end - start <= SMALL_BYTES:  # one write, at the price of a copy
                return web.Response(body=first, status=status, headers=headers)
            response = web.StreamResponse(status=status, headers=headers)
            try:
                await response.prepare(request)
                await response.write(first)
                async for chunk in chunks:
                    await response.write(chunk)
            except (TiercacheError, ConnectionError) as error:
                if isinstance(error, TiercacheError):
                    log.warning("tiercache: the gateway cut a reply short: %s", error)
                response.force_close()  # a body shorter than its length is the only way left to report it
            return response
