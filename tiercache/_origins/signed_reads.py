"""GETs that an origin signs without waiting, so that the fetcher can send them in batches, with no task for each."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tiercache._base.objects import ObjectInfo
from tiercache._cost.meter import Meter
from tiercache._origins.base import Origin
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck
from tiercache._origins.transport import Transport


class SignedReads(NamedTuple):
    """How to read from a bucket with the credentials of this moment. Whoever sends a request counts it."""

    transport: Transport
    sign: Callable[[ObjectInfo, int, int], tuple[str, str, RangeCheck]]
    """Gives the target, the header lines and the check for an offset and a length in an object."""
    recover: Callable[[ObjectInfo, Exchange], Awaitable[None]]
    """Takes a reply that is not the object. It raises its error, unless a new region or new keys may mend that."""


class SigningOrigin(Origin):
    @abstractmethod
    def signed_reads(self, meter: Meter) -> SignedReads | None:
        """Return None where a read would first have to wait, as for credentials. `read` then does that."""
