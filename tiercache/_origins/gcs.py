"""Google Cloud Storage, through its JSON API. A version is a generation."""

import functools
import re
from typing import TypeVar

import msgspec

from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo, dated
from tiercache._cost.meter import Meter
from tiercache._cost.prices import MULTI_REGIONAL
from tiercache._origins.base import (
    Access,
    NoAnswerError,
    NoConnectionError,
    Page,
    ThrottledError,
    TransientError,
    changed,
    is_plain_bucket,
)
from tiercache._origins.body import Body
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck, failure, iso_time, refuse_transcoded
from tiercache._origins.rest import RestRequest, SigningRestOrigin, escape
from tiercache._origins.single_flight import SingleFlight
from tiercache._origins.tokens import GoogleSession, Token
from tiercache.errors import AccessError, ConfigError, NotFoundError, StoreError

T = TypeVar("T")

_FIELDS = "name,size,generation,storageClass,timeCreated"
_STANDARD = {"STANDARD", "REGIONAL", "MULTI_REGIONAL", "DURABLE_REDUCED_AVAILABILITY"}
_PROJECTS = ("GOOGLE_CLOUD_QUOTA_PROJECT", "GOOGLE_CLOUD_PROJECT")


class _Object(msgspec.Struct, rename="camel"):
    name: str
    size: int
    generation: int
    storage_class: str = "STANDARD"
    time_created: str = ""
    """When this generation was written."""


class _GcsListing(msgspec.Struct, rename="camel"):
    items: list[_Object] = []
    next_page_token: str | None = None


class _Bucket(msgspec.Struct, rename="camel"):
    location_type: str


class GcsRangeCheck(RangeCheck):
    def __call__(self, reply: Exchange) -> int | None:
        info = self.info
        if reply.status < 300 and reply.header(b"x-goog-generation") not in ("", info.version):
            raise changed(info.url)
        refuse_transcoded(reply, info.url)
        return RangeCheck.__call__(self, reply)


class GcsOrigin(SigningRestOrigin):
    price_profile = "gcs"
    lists_from_key = serves_guests = True

    @classmethod
    def may_share(cls, root: str, identity: Identity) -> bool:
        return is_plain_bucket(root)

    @classmethod
    async def open(cls, root: str, access: Access) -> "GcsOrigin":
        return cls(root, access.login(GoogleSession))

    def __init__(self, root: str, session: GoogleSession) -> None:
        self._identity, self._bucket = session.identity, root.partition("://")[2]
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise ConfigError(f"{root} does not name a bucket: write it like gs://bucket/key")
        environment = self._identity.environment
        emulator = environment.get("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        endpoint = emulator or environment.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")
        endpoint = (endpoint or "https://storage.googleapis.com").rstrip("/").removesuffix("/storage/v1")
        super().__init__(root, endpoint, environment, None if emulator or self._identity.anonymous else session)
        self._objects = f"/storage/v1/b/{self._bucket}/o"
        self._location_type: str | None = None
        self._location_lookup: SingleFlight[None] = SingleFlight()

    async def prepare(self, meter: Meter) -> None:
        if self._location_type is None:
            await self._location_lookup.run(functools.partial(self._ask_location, meter))

    async def _ask_location(self, meter: Meter) -> None:
        """Find out whether the bucket is multi-region, where reads pay for transfer even for STANDARD objects.

        Whoever may list objects may ask for the layout. Where nothing tells, objects' classes alone decide.
        """
        try:
            if self._tokens:
                await self._tokens.keys(self.root)
        except AccessError:
            return  # the request itself reports that, and the next one asks again
        bucket, found = self._objects.removesuffix("/o"), ""
        for path in (f"{bucket}/storageLayout", bucket):
            try:
                reply = await self._call(RestRequest("head", self.root, "GET", path, {"fields": "locationType"}), meter)
                found = self._parse(reply, _Bucket).location_type
                break
            except (ThrottledError, NoConnectionError, NoAnswerError):
                raise
            except StoreError:
                continue
        self._location_type = found
        self.storage_class = MULTI_REGIONAL if found == "multi-region" else "STANDARD"

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        if not key:
            raise NotFoundError(f"{url} is a bucket, not an object: add a key")
        request = RestRequest("head", url, "GET", f"{self._objects}/{escape(key, safe='')}", {"fields": _FIELDS})
        return self._info(self._parse(await self._call(request, meter), _Object), key)

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        fields = {"prefix": prefix, "startOffset": after, "pageToken": token, "prettyPrint": "false"}
        query = {name: value for name, value in fields.items() if value}
        query["fields"] = f"nextPageToken,items({_FIELDS})"
        reply = await self._call(RestRequest("list", f"{self.root}/{prefix}", "GET", self._objects, query), meter)
        page = self._parse(reply, _GcsListing)
        # startOffset is inclusive.
        objects = [self._info(item, item.name) for item in page.items if item.name > (after or "")]
        return Page(sorted(objects), page.next_page_token or None)

    def _range_request(self, info: ObjectInfo, offset: int, length: int) -> tuple[RestRequest, RangeCheck]:
        wanted = f"bytes={offset}-{offset + length - 1}"
        path = f"/download{self._objects}/{escape(info.url[len(self.root) + 1 :], safe='')}"
        query = {"alt": "media", "ifGenerationMatch": info.version}
        headers = {"Range": wanted, "Accept-Encoding": "gzip"}  # or an object stored with gzip arrives inflated
        request = RestRequest("get", info.url, "GET", path, query, headers, storage_class=info.storage_class)
        return request, GcsRangeCheck(info, offset, length)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        query, headers = {"uploadType": "media", "name": key}, {"Content-Type": "application/octet-stream"}
        path = f"/upload{self._objects}"
        await self._call(RestRequest("put", f"{self.root}/{key}", "POST", path, query, headers, body), meter)

    def _info(self, item: _Object, key: str) -> ObjectInfo:
        storage_class = "STANDARD" if item.storage_class in _STANDARD else item.storage_class
        if self._location_type == "multi-region" or (not self._location_type and item.storage_class == MULTI_REGIONAL):
            storage_class = f"{MULTI_REGIONAL}_{storage_class}".removesuffix("_STANDARD")
        return dated(f"{self.root}/{key}", item.size, str(item.generation), storage_class, iso_time(item.time_created))

    def _parse(self, reply: Exchange, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(reply.body, type=kind, strict=False)  # the API's numbers are strings
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise TransientError(f"{self._transport.host} did not answer as Cloud Storage does ({error})") from None

    def _prepare(self, request: RestRequest, token: Token | None) -> None:
        if self._identity.requester_pays:
            project = next(filter(None, map(self._identity.environment.get, _PROJECTS)), token and token.project)
            if not isinstance(project, str):
                raise ConfigError(f"requester pays needs a project to bill for {self.root}: set GOOGLE_CLOUD_PROJECT")
            request.query["userProject"] = project

    def _failure(self, request: RestRequest, reply: Exchange) -> StoreError:
        text = reply.body[:4096].decode(errors="replace")
        match = re.search(r'"message":\s*"((?:[^"\\]|\\.)*)"', text)
        detail = " ".join((match[1] if match else text).split())[:300]
        if reply.status == 400 and "requester pays" in detail.lower():
            return AccessError(f"{request.url} is in a requester-pays bucket: set TIERCACHE_REQUESTER_PAYS=1")
        denied = f"{detail} Check that the credentials have the Storage Object Viewer role".strip()
        reason = re.search(r'"reason":\s*"(\w*[rR]ateLimitExceeded)"', text)
        code = reason[1] if reason else ""
        return failure(reply, self._transport.host, request.url, request.operation == "list", code, denied, detail)
