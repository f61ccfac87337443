"""What the engine asks of a store.

An origin makes one attempt at each call and counts every request that it sends. It classifies
failures once: `TransientError` means that another attempt may work, and any other error is final.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo, PageQuery
from tiercache._cost.meter import Meter
from tiercache._origins.body import Body
from tiercache.errors import ObjectChangedError, StoreError

T = TypeVar("T")
CredentialProvider = Callable[[str, Mapping[str, object]], Awaitable[dict[str, Any]]]
"""Puts a question on a topic to a guest, which answers as `guest_credentials.answer` does."""


class TransientError(StoreError):
    """A failure that is worth retrying."""

    kind = "other"
    """What the metrics count it as."""


class NoConnectionError(TransientError):
    """A connection could not be made, or ended early."""

    kind = "connection"


class NoAnswerError(TransientError):
    """The store stayed silent for too long."""

    kind = "timeout"


class ServerError(TransientError):
    """The store answered that it has a fault."""

    kind = "server"


class ThrottledError(ServerError):
    """The store answered that it wants fewer requests."""

    kind = "throttled"

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


def changed(url: str) -> ObjectChangedError:
    return ObjectChangedError(
        f"{url} changed in the store after it was opened or indexed: "
        "open it again for the new version, or restore the old one"
    )


def scatter(data: bytes, into: Sequence[memoryview], at: int) -> int:
    """Copy `data` to position `at` of the buffers, taken end to end. Returns its length."""
    rest = memoryview(data)
    for view in into:
        if rest and at < len(view):
            count = min(len(view) - at, len(rest))
            view[at : at + count], rest = rest[:count], rest[count:]
        at = max(0, at - len(view))
    return len(data)


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a listing, in the store's order. It may be empty and still have a `token` for the next."""

    objects: list[ObjectInfo]
    token: str | None
    folders: Sequence[str] = ()
    """The URLs of directories, each with its slash, in a store that has them apart from objects."""


@dataclass
class Access:
    """What origins are opened with. With a `provider` the identity is a guest's, so nothing local is read or run."""

    identity: Identity
    provider: CredentialProvider | None
    _logins: dict[object, Any] = field(default_factory=dict, repr=False)

    def login(self, kind: Callable[[Identity, CredentialProvider | None], T]) -> T:
        """Return the identity's one login of this class, which all of a store's buckets share."""
        if kind not in self._logins:
            self._logins[kind] = kind(self.identity, self.provider)
        login: T = self._logins[kind]
        return login


def is_plain_bucket(root: str) -> bool:
    """Whether `root` has only a bucket's name, and nothing that could choose an endpoint, as an ARN does."""
    return bool(re.fullmatch(r"\w[\w.-]*", root.partition("://")[2], re.ASCII))


class Origin(ABC):
    """One bucket, as one identity reaches it."""

    root: str
    """The URL of the bucket, with no slash at its end."""
    endpoint: str
    """What tells this store from another with the same bucket names. It is part of cache keys."""
    price_profile: str | None = None
    """The store's profile in `prices.toml`, or None where the store is not known."""
    storage_class = "STANDARD"
    """The class whose prices apply to requests that read no object."""
    lists_from_key = False
    """Whether the store guarantees to list in byte order and honours `after`, which lets a listing run in parallel.

    An origin may learn this from the first page.
    """

    can_browse: ClassVar[bool] = False
    """Whether it has `browse`. Otherwise a `PageQuery` is answered from a listing of the whole prefix."""
    serves_guests: ClassVar[bool] = False
    """Whether a daemon may open it for another user. It must then read no local file and run no program."""

    @classmethod
    @abstractmethod
    async def open(cls, root: str, access: Access) -> "Origin":
        """Return the origin of a bucket, or raise `ConfigError` if `root` names none."""

    @classmethod
    def may_share(cls, root: str, identity: Identity) -> bool:
        """Whether a daemon may read `root` for a guest with its own identity.

        That is safe only if the identity alone, and nothing in `root`, decides the endpoint and the account.
        """
        return False

    @classmethod
    def serves_peers(cls, root: str, identity: Identity) -> bool:
        """Whether a daemon may read `root` for another node. Nothing in `root` may then choose the endpoint."""
        return cls.may_share(root, identity)

    async def prepare(self, meter: Meter) -> None:  # noqa: B027
        """Find out once what the bucket's prices depend on. It is called before each listing, lookup and write."""

    @abstractmethod
    async def stat(self, key: str, meter: Meter) -> ObjectInfo: ...

    @abstractmethod
    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        """Return one page of the keys under `prefix`: those above `after`, or those that `token` continues with."""

    async def browse(self, query: PageQuery, meter: Meter) -> Page:
        """Return the store's own answer to a query, with its folder markers. Only for an origin that `can_browse`."""
        raise NotImplementedError

    @abstractmethod
    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        """Fill `into` from exactly this version, or raise.

        Only right bytes may ever be written, since a hedged request shares the buffers, and nothing
        may be written once the call has ended or been cancelled.
        """

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        """Store an object, so that readers see all of it or none."""
        raise StoreError(f"tiercache cannot write to {self.root}: save to a local file and copy that")

    def throttled_as(self, url: str) -> str:
        """The bucket or host whose rate limit the next request for this URL counts against."""
        return self.root

    def close(self) -> None:  # noqa: B027
        """Drop idle connections."""

    @contextlib.contextmanager
    def _counted(self, operation: str, meter: Meter) -> Iterator[None]:
        """Count a call that has no HTTP status of its own as one request."""
        status = 500
        try:
            yield
            status = 200
        finally:
            meter.request(self.price_profile, "STANDARD", operation, status, 0)
