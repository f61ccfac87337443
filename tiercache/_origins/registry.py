"""Which origin serves a URL, for one identity."""

import asyncio
from collections import defaultdict

from tiercache._base.identity import Identity
from tiercache._origins.aws_session import AwsSession
from tiercache._origins.azure import AzureOrigin
from tiercache._origins.base import Origin
from tiercache._origins.filesystems import FsspecOrigin
from tiercache._origins.gcs import GcsOrigin
from tiercache._origins.local import LocalOrigin
from tiercache._origins.s3 import S3Origin
from tiercache._origins.tokens import AzureSession, GoogleSession
from tiercache._origins.web import WebOrigin


class Stores:
    """One identity's origins, opened when first needed and shared by all of its clients."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._aws, self._google, self._azure = AwsSession(identity), GoogleSession(identity), AzureSession(identity)
        self._origins: dict[str, Origin] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # a slow store delays no other

    async def origin(self, root: str) -> Origin:
        if root not in self._origins:
            async with self._opening[root]:
                if root not in self._origins:
                    self._origins[root] = await self._open(root)
        return self._origins[root]

    async def _open(self, root: str) -> Origin:
        match root.partition("://")[0]:
            case "s3" | "s3a":
                return await S3Origin.open(root, self._aws)
            case "gs" | "gcs":
                return GcsOrigin(root, self._google)
            case "az" | "abfs" | "abfss":
                return AzureOrigin(root, self._azure)
            case "http" | "https":
                return await WebOrigin.open(root, self._identity)
            case "file":
                return LocalOrigin(root)
            case _:
                return await FsspecOrigin.open(root, self._identity.environment)

    def close(self) -> None:
        for origin in self._origins.values():
            origin.close()
