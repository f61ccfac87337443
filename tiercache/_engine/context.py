"""What a request brings with it: who asks, and which objects its ranges refer to."""

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable, digests_of
from tiercache._base.ranges import Ints, Ranges, expand
from tiercache._base.rules import BLOCK_SPAN_BYTES
from tiercache._base.urls import folder_of
from tiercache._cost.meter import Meter
from tiercache._cost.prices import Prices, Rate
from tiercache._origins.base import Origin
from tiercache._origins.registry import Stores
from tiercache._tiers import names
from tiercache._tiers.extents import Digests, Found
from tiercache._tiers.pool import Pool
from tiercache._tiers.tenants import Tenant
from tiercache.errors import ConfigError, SpendingCapError


@dataclass(slots=True)
class Waits:
    """Seconds that reads waited, by what they waited for."""

    store: float = 0.0
    disk: float = 0.0
    own_disk: float = 0.0
    """For reads that the client made itself, which no look-ahead would shorten."""


@dataclass(eq=False)
class ClientProcess:
    """One process, which may have many connections. It is forgotten with the last of them."""

    heard_at: float = field(default_factory=time.monotonic)
    source_tokens: list[int] = field(default_factory=list)
    """The tokens of the source bytes that it read without a plan since it was last served a derived block."""
    page_listeners: dict[str, Callable[[str, list[ObjectInfo]], None]] = field(default_factory=dict)
    """By prefix, what is given the prefix and each page of objects while this process waits for that listing."""


@dataclass(slots=True)
class Caller:
    """One connection's identity and preferences."""

    stores: Stores
    meter: Meter
    metadata_ttl: float | None
    """None where the user has set none, so that the default rules for opens and local files apply."""
    timeout_seconds: float
    client: ClientProcess
    on_listed: Callable[[int], None]
    waits: Waits = field(default_factory=Waits)
    reads_disk_from: float = math.inf
    """From when, on the monotonic clock, it may read the disk tier's files itself."""
    is_peer: bool = False

    def shares(self, error: BaseException, other: "Caller") -> bool:
        """Say whether another's failure would be this caller's too. One identity's 403 or one job's cap is not.

        Nor is a peer's, whose requests give up early.
        """
        if other.is_peer:
            return self is other
        return self.meter is other.meter if isinstance(error, SpendingCapError) else self.stores is other.stores


class ObjectSource:
    """A table of objects as one caller reaches them. `buckets` has each bucket's origin and first row."""

    is_derived = False

    def __init__(self, table: ObjectTable, tenant: Tenant, buckets: list[tuple[Origin, int]], caller: Caller):
        self.table, self.tenant, self.caller = table, tenant, caller
        self.sizes = table.sizes
        self._origins = [origin for origin, _ in buckets]
        self._first_rows = [row for _, row in buckets]
        self._salts = digests_of([origin.endpoint for origin in self._origins])
        self._meters: dict[str, Meter] = {}

    def digests(self, rows: Ints) -> Digests:
        """Return what the tiers know these objects by: endpoint, bucket, key and version."""
        salts = (
            self._salts if len(self._salts) == 1 else self._salts[np.searchsorted(self._first_rows, rows, "right") - 1]
        )
        return self.table.digests.take(rows, axis=0) ^ salts

    def object_name(self, row: int, digest: bytes) -> bytes:
        """The entry for a segment's list of names: of the object at this row, or that the row is derived from."""
        return names.encode(int.from_bytes(digest[:8], "little"), self.table.sizes[row], self.table.urls[row])

    def origin(self, row: int) -> Origin:
        return self._origins[bisect.bisect_right(self._first_rows, row) - 1]

    def find(self, pool: Pool, ranges: Ranges) -> Found:
        return pool.extents.find(self.digests(ranges.rows), ranges)

    def meter(self, purpose: str) -> Meter:
        if purpose not in self._meters:
            dataset = folder_of(self.tenant.name) or (self._origins[0].root + "/" if self._origins else "")
            self._meters[purpose] = self.caller.meter.about(purpose, dataset)
        return self._meters[purpose]

    def rate(self, prices: Prices, row: int) -> Rate:
        return prices.rate(self.origin(row).price_profile, self.table.classes[row] or "STANDARD")

    def check(self, ranges: Ranges) -> None:
        if not len(ranges):
            return
        inside = ranges.rows.min() >= 0 and ranges.rows.max() < len(self.sizes)
        if (
            not inside
            or (ranges.offsets | ranges.lengths | (self.sizes[ranges.rows] - ranges.ends) | ranges.ends).min() < 0
        ):
            raise ConfigError("a range lies outside its object: the manifest is damaged, so index the data again")


class DerivedSource(ObjectSource):
    """A table of the entries that clients derive from the `parent`'s objects. The store has none of them.

    Each entry has a row in `objects`, and a name among that object's entries. Its digest shares its first half with
    its object's, so evicting the object finds the entry too.
    """

    is_derived = True

    def __init__(
        self, parent: ObjectSource, tenant: Tenant, objects: Ints, names: NDArray[np.uint64], sizes: Ints
    ) -> None:
        super().__init__(parent.table, tenant, [], parent.caller)
        self.parent, self._objects, self._names, self.sizes = parent, objects, names, sizes

    def digests(self, rows: Ints) -> Digests:
        digests = self.parent.digests(self._objects[rows])
        digests[:, 1] ^= self._names[rows]
        return digests

    def names(self, rows: Ints) -> list[bytes]:
        """Return each entry's digest as bytes."""
        raw = self.digests(rows).tobytes()
        return [raw[at : at + 16] for at in range(0, len(raw), 16)]

    def object_name(self, row: int, digest: bytes) -> bytes:
        return self.parent.object_name(int(self._objects[row]), digest)

    def origin(self, row: int) -> Origin:
        return self.parent.origin(int(self._objects[row]))

    def meter(self, purpose: str) -> Meter:
        return self.parent.meter(purpose)

    def rate(self, prices: Prices, row: int) -> Rate:
        return self.parent.rate(prices, int(self._objects[row]))


class BlockSource(DerivedSource):
    """The derived blocks that a client's table lists, with the ranges that each is made from."""

    def __init__(self, parent: ObjectSource, file: ArrayFile) -> None:
        names, objects, self._firsts, self._ranges = (
            file.arrays[f"derived.{name}"] for name in ("names", "rows", "firsts", "ranges")
        )
        sizes = np.broadcast_to(np.int64(BLOCK_SPAN_BYTES), len(objects))
        super().__init__(parent, parent.tenant, objects, names, sizes)
        parent.check(self.sources(np.arange(len(objects))))
        self.tenant.expansion = float(file.meta["expansion"])

    def sources(self, blocks: Ints) -> Ranges:
        """Return the parent's ranges that these blocks are made from, tagged with positions in `blocks`."""
        owners, place = expand(self._firsts[blocks + 1] - self._firsts[blocks])
        spans = self._ranges[self._firsts[blocks][owners] + place]
        return Ranges(self._objects[blocks][owners], spans[:, 0], spans[:, 1], owners)
