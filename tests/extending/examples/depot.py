"""A store at `DEPOT_ENDPOINT`: a web server on which each bucket lists its objects in `catalog.json`."""

import functools
import json
from collections.abc import Sequence

from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._origins.base import Access, Page, changed
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck, byte_range, failure
from tiercache._origins.rest import RestOrigin, RestRequest, escape
from tiercache._origins.tokens import Token
from tiercache.errors import NotFoundError, StoreError


class DepotRangeCheck(RangeCheck):
    def __call__(self, reply: Exchange) -> int | None:
        if reply.status < 300 and reply.header(b"last-modified") != self.info.version:
            raise changed(self.info.url)
        return RangeCheck.__call__(self, reply)


class DepotOrigin(RestOrigin):
    price_profile = "free"

    @classmethod
    async def open(cls, root: str, access: Access) -> "DepotOrigin":
        environment = access.identity.environment
        return cls(root, f"{environment['DEPOT_ENDPOINT']}/{escape(root.partition('://')[2])}", environment, None)

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        for info in (await self.list_page(key, None, None, meter)).objects:
            if info.url == f"{self.root}/{key}":
                return info
        raise NotFoundError(f"{self.root}/{key} is not in the catalog: check the key")

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        reply = await self._call(RestRequest("list", self.root, "GET", "/catalog.json"), meter)
        rows = (row for row in json.loads(reply.body) if row[0].startswith(prefix))
        return Page([ObjectInfo(f"{self.root}/{key}", size, version) for key, size, version in rows], None)

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        span, length = byte_range(offset, into)
        request = RestRequest("get", info.url, "GET", escape(info.url[len(self.root) :]), headers={"Range": span})
        await self._call(request, meter, functools.partial(Exchange, into, DepotRangeCheck(info, offset, length)))

    def _prepare(self, request: RestRequest, token: Token | None) -> None:
        """Requests to this store carry no login."""

    def _failure(self, request: RestRequest, reply: Exchange) -> StoreError:
        return failure(reply, self.endpoint, request.url, request.operation == "list", "", "ask its owner")
