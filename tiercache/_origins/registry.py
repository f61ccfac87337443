"""Which origin serves a URL, for one identity."""

import asyncio
import re
from collections import defaultdict

from tiercache._base.identity import Identity
from tiercache._origins.aws_session import AwsSession
from tiercache._origins.azure import AzureOrigin
from tiercache._origins.azure_account import find_account
from tiercache._origins.base import Origin
from tiercache._origins.credentials import CredentialProvider
from tiercache._origins.filesystems import FsspecOrigin
from tiercache._origins.gcs import GcsOrigin
from tiercache._origins.local import LocalOrigin
from tiercache._origins.s3 import S3Origin
from tiercache._origins.tokens import AzureSession, GoogleSession
from tiercache._origins.web import WebOrigin
from tiercache.errors import AccessError, ConfigError


class Stores:
    """One identity's origins, opened when first needed and shared by all of its clients."""

    def __init__(self, identity: Identity, provider: CredentialProvider | None = None) -> None:
        """With a `provider` they are a guest's: it resolves the credentials, and nothing local is read or run."""
        self._identity = identity = identity.as_guest() if provider else identity
        self._provider = provider
        self._aws = AwsSession(identity, provider)
        self._google, self._azure = GoogleSession(identity, provider), AzureSession(identity, provider)
        self._origins: dict[str, Origin] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # a slow store delays no other

    async def origin(self, root: str) -> Origin:
        if root not in self._origins:
            async with self._opening[root]:
                if root not in self._origins:
                    self._origins[root] = await self._open(root)
        return self._origins[root]

    async def origin_to_write(self, root: str) -> Origin:
        return await self.origin(root)

    def may_share(self, root: str) -> bool:
        """Whether this identity alone, and nothing in `root`, decides the endpoint and the account."""
        scheme, _, name = root.partition("://")
        if scheme in ("s3", "s3a", "gs", "gcs"):
            return bool(re.fullmatch(r"\w[\w.-]*", name, re.ASCII))  # not an ARN
        if scheme not in ("az", "abfs", "abfss"):
            return False
        environment = self._identity.environment
        try:
            return find_account(root, environment) == find_account(root.partition("@")[0], environment)
        except ConfigError:
            return False

    async def _open(self, root: str) -> Origin:
        match root.partition("://")[0]:
            case "s3" | "s3a":
                return await S3Origin.open(root, self._aws)
            case "gs" | "gcs":
                return GcsOrigin(root, self._google)
            case "az" | "abfs" | "abfss":
                return AzureOrigin(root, self._azure)
            case "http" | "https":
                return await WebOrigin.open(root, self._identity, self._provider)
            case scheme if self._provider:
                raise AccessError(
                    f"the daemon is another user's, and opens no {scheme}:// URL for you: "
                    "read them with tiercache.connect(in_process=True), or through a daemon of your own"
                )
            case "file":
                return LocalOrigin(root)
            case _:
                return await FsspecOrigin.open(root, self._identity.environment)

    def close(self) -> None:
        for origin in self._origins.values():
            origin.close()


class BorrowedStores(Stores):
    """For a guest that names no store. It reads the daemon's own buckets as the daemon, and the rest as itself."""

    def __init__(self, identity: Identity, provider: CredentialProvider, daemons: Stores) -> None:
        super().__init__(identity, provider)
        self._daemons = daemons

    async def origin(self, root: str) -> Origin:
        if self._daemons.may_share(root):
            return await self._daemons.origin(root)
        return await super().origin(root)

    async def origin_to_write(self, root: str) -> Origin:
        if self._daemons.may_share(root):
            raise AccessError(
                f"the daemon is another user's, and lends its credentials for {root} only to read: "
                "give this job credentials of its own, or save to a local file"
            )
        return await super().origin(root)
