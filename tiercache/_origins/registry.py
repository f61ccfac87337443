"""Which origin serves a URL, for one identity."""

import asyncio

from tiercache._base.identity import Identity
from tiercache._origins.aws_session import AwsSession
from tiercache._origins.base import Origin
from tiercache._origins.local import LocalOrigin
from tiercache._origins.s3 import S3Origin
from tiercache.errors import ConfigError


class Stores:
    """One identity's origins, opened when first needed and shared by all of its clients."""

    def __init__(self, identity: Identity) -> None:
        self._aws = AwsSession(identity)
        self._origins: dict[str, Origin] = {}
        self._opening = asyncio.Lock()

    async def origin(self, root: str) -> Origin:
        if root not in self._origins:
            async with self._opening:
                if root not in self._origins:
                    self._origins[root] = await self._open(root)
        return self._origins[root]

    async def _open(self, root: str) -> Origin:
        scheme = root.partition("://")[0]
        if scheme in ("s3", "s3a"):
            return await S3Origin.open(root, self._aws)
        if scheme == "file":
            return LocalOrigin(root)
        raise ConfigError(f"tiercache cannot read {scheme}:// URLs such as {root}: use s3://")

    def close(self) -> None:
        for origin in self._origins.values():
            origin.close()
