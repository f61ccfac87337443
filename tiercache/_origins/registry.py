"""Which origin serves a URL, for one identity."""

import asyncio
import pkgutil
from collections import defaultdict

from tiercache._base.identity import Identity
from tiercache._base.stores import STORES, store_of
from tiercache._origins.base import Access, CredentialProvider, Origin
from tiercache._origins.replies import RangeCheck
from tiercache.errors import AccessError

_CLASSES: dict[str, type[Origin]] = {
    store.origin: pkgutil.resolve_name(f"{__package__}.{store.origin}") for store in STORES
}
RANGE_CHECKS = (RangeCheck, *RangeCheck.__subclasses__())
"""Those of every store, now that all are imported."""


class Stores:
    """One identity's origins, opened when first needed and shared by all of its clients."""

    def __init__(self, identity: Identity, provider: CredentialProvider | None = None) -> None:
        """With a `provider`, the origins are a guest's: it resolves credentials, and nothing local is read or run."""
        self._access = Access(identity.as_guest() if provider else identity, provider)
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

    @property
    def is_guests(self) -> bool:
        return self._access.provider is not None

    def has_opened(self, root: str) -> bool:
        return root in self._origins

    def may_share(self, root: str) -> bool:
        return _CLASSES[store_of(root).origin].may_share(root, self._access.identity)

    def serves_peers(self, root: str, is_for_guest: bool = False) -> bool:
        """Say whether nodes read this bucket for each other. A guest gets only what a daemon may share with it."""
        if is_for_guest or self.is_guests:
            return self.may_share(root)
        return _CLASSES[store_of(root).origin].serves_peers(root, self._access.identity)

    async def _open(self, root: str) -> Origin:
        kind = _CLASSES[store_of(root).origin]
        if self._access.provider and not kind.serves_guests:
            raise AccessError(
                f"the daemon is another user's, and opens no {root.partition('://')[0]}:// URL for you: "
                "read them with tiercache.connect(in_process=True), or through a daemon of your own"
            )
        return await kind.open(root, self._access)

    def close(self) -> None:
        for origin in self._origins.values():
            origin.close()


class BorrowedStores(Stores):
    """The origins of a guest with no credentials. It reads the daemon's buckets as the daemon, and others as itself."""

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
