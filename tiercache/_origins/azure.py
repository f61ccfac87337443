"""Azure Blob Storage, also where the account has a hierarchical namespace."""

import re
from email.utils import formatdate
from urllib.parse import unquote
from xml.etree import ElementTree

from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo, dated
from tiercache._cost.meter import Meter
from tiercache._origins.azure_account import find_account
from tiercache._origins.base import Access, Page, TransientError, changed
from tiercache._origins.body import Body
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck, bare_etag, failure, header_version, http_time, last_modified
from tiercache._origins.rest import RestRequest, SigningRestOrigin, escape
from tiercache._origins.tokens import AzureSession, Token
from tiercache.errors import ConfigError, NotFoundError, StoreError

_API_VERSION = "2021-08-06"
_DENIED = "check the key or the SAS token and its expiry, or that the login has the Storage Blob Data Reader role"


def _storage_class(tier: str | None) -> str:
    return "STANDARD" if not tier or tier == "Hot" else tier.upper()


class AzureRangeCheck(RangeCheck):
    def __call__(self, reply: Exchange) -> int | None:
        info = self.info
        if reply.status < 300 and bare_etag(reply.header(b"etag")) not in ("", info.version):
            raise changed(info.url)
        return RangeCheck.__call__(self, reply)


class AzureOrigin(SigningRestOrigin):
    price_profile = "azure"
    serves_guests = True

    @classmethod
    def may_share(cls, root: str, identity: Identity) -> bool:
        try:
            named = find_account(root, identity.environment)
            return named == find_account(root.partition("@")[0], identity.environment)
        except ConfigError:
            return False

    @classmethod
    async def open(cls, root: str, access: Access) -> "AzureOrigin":
        return cls(root, access.login(AzureSession))

    def __init__(self, root: str, session: AzureSession) -> None:
        container, identity = root.partition("://")[2].partition("@")[0], session.identity
        if not re.fullmatch(r"\$?[a-z0-9-]+", container):
            raise ConfigError(f"{root} does not name a container: write it like az://container/key")
        self._container = f"/{container}"
        self._account = account = find_account(root, identity.environment)
        self._anonymous = identity.anonymous or identity.environment.get("AZURE_STORAGE_ANON", "").lower() == "true"
        # Like Azure's SDK, it sends no token in the clear.
        logs_in = not (self._anonymous or account.key or account.sas) and account.endpoint.startswith("https:")
        super().__init__(root, account.endpoint, identity.environment, session if logs_in else None)

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        url = f"{self.root}/{key}"
        if not key:
            raise NotFoundError(f"{url} is a container, not an object: add a key")
        reply = await self._call(RestRequest("head", url, "HEAD", f"{self._container}/{escape(key)}"), meter)
        if reply.header(b"x-ms-meta-hdi_isfolder").lower() == "true":
            raise NotFoundError(f"{url} is a folder, not an object: add a name")
        if not (size := reply.header(b"content-length")).isdecimal():
            raise StoreError(f"{self._transport.host} gave no size for {url}: check that it is a Blob endpoint")
        version = bare_etag(reply.header(b"etag"))
        return dated(url, int(size), version, _storage_class(reply.header(b"x-ms-access-tier")), last_modified(reply))

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        fields = {"restype": "container", "comp": "list", "include": "metadata", "prefix": prefix, "marker": token}
        query = {name: value for name, value in fields.items() if value}
        reply = await self._call(RestRequest("list", f"{self.root}/{prefix}", "GET", self._container, query), meter)
        try:
            page = ElementTree.fromstring(bytes(reply.body))
            if page.tag != "EnumerationResults":
                raise ValueError(f"its root is <{page.tag}>")
            listed = list(map(self._listed, page.iterfind("Blobs/Blob")))
        except (ElementTree.ParseError, ValueError) as error:
            raise TransientError(f"{self._transport.host} did not answer with a Blob listing ({error})") from None
        objects = sorted(entry for entry in listed if isinstance(entry, ObjectInfo))
        return Page(objects, page.findtext("NextMarker") or None, [entry for entry in listed if isinstance(entry, str)])

    def _listed(self, blob: ElementTree.Element) -> ObjectInfo | str:
        """The object, or the URL of a directory."""
        name, properties = blob.find("Name"), blob.find("Properties")
        if name is None or properties is None:
            raise ValueError("a blob has no name or no properties")
        key = unquote(name.text or "") if name.get("Encoded") == "true" else name.text
        if properties.findtext("ResourceType") == "directory" or blob.findtext("Metadata/hdi_isfolder") == "true":
            return f"{self.root}/{key}/"
        return dated(
            f"{self.root}/{key}",
            int(properties.findtext("Content-Length", "")),
            bare_etag(properties.findtext("Etag", "")),
            _storage_class(properties.findtext("AccessTier")),
            http_time(properties.findtext("Last-Modified", "")),
        )

    def _range_request(self, info: ObjectInfo, offset: int, length: int) -> tuple[RestRequest, RangeCheck]:
        wanted = f"bytes={offset}-{offset + length - 1}"
        path = f"{self._container}/{escape(info.url[len(self.root) + 1 :])}"
        headers = {"x-ms-range": wanted, "If-Match": f'"{header_version(info)}"', "Accept-Encoding": "identity"}
        request = RestRequest("get", info.url, "GET", path, {}, headers, storage_class=info.storage_class)
        return request, AzureRangeCheck(info, offset, length)

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        path, headers = f"{self._container}/{escape(key)}", {"x-ms-blob-type": "BlockBlob"}
        await self._call(RestRequest("put", f"{self.root}/{key}", "PUT", path, {}, headers, body), meter)

    def _prepare(self, request: RestRequest, token: Token | None) -> None:
        request.headers |= {"x-ms-date": formatdate(usegmt=True), "x-ms-version": _API_VERSION}
        if self._anonymous:
            return
        if self._account.key:
            request.headers["Authorization"] = self._account.authorization(
                request.method, self._base_path + request.path, request.query, request.headers
            )
        else:
            request.query |= self._account.sas

    def _failure(self, request: RestRequest, reply: Exchange) -> StoreError:
        code = reply.header(b"x-ms-error-code")
        detail = "it is archived: rehydrate it first" if code == "BlobArchived" else ""
        return failure(reply, self._transport.host, request.url, request.operation == "list", code, _DENIED, detail)
