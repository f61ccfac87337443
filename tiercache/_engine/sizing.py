"""How much room data takes in a tier, and which limit gives that room. No I/O.

`warm`, `estimate` and the dashboard all use this one model. It errs on the large side, so that its advice is enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tiercache._base.objects import ObjectTable
from tiercache._base.rules import MAX_GET_BYTES
from tiercache._base.units import GIB, KIB, MIB
from tiercache._tiers.disk import disk_segment_bytes, margin_bytes
from tiercache._tiers.ram import FREE_OVERHEAD_BYTES, ram_segment_bytes
from tiercache._tiers.segment_files import footprint

SETTINGS = {"disk": "TIERCACHE_DISK_LIMIT", "ram": "TIERCACHE_RAM_LIMIT"}

# An object's row in a listing, a manifest or a tier's index takes about this much beside its URL.
_ROW_BYTES = 96
_MEASURED_URLS = 64
# For the indexes of shards, and for the gaps that cancelled fetches leave.
_SLACK = 1.05
_LEDGER_BYTES = 256 * KIB


def _beyond_allowance(table_bytes: float) -> int:
    """Return what the RAM tier's index and names take from its arena."""
    return max(0, int(1.25 * table_bytes) - FREE_OVERHEAD_BYTES)


class Need(NamedTuple):
    """What one dataset puts in the cache: stored bytes in so many objects, and what clients make of them."""

    stored_bytes: float
    objects: float = 0
    url_bytes: float = 0
    """The mean length of its URLs."""
    derived_bytes: float = 0
    index_bytes: float = 0
    """What says where its samples lie in its objects."""

    @property
    def table_bytes(self) -> float:
        return (self.objects + self.stored_bytes // MAX_GET_BYTES) * (_ROW_BYTES + self.url_bytes)

    def room_bytes(self, tier: str) -> int:
        """Return what it takes of a tier's capacity. The disk also has its checksums, its index and its manifest."""
        data_bytes = int(self.stored_bytes + self.derived_bytes)
        if tier == "ram":
            return data_bytes + _beyond_allowance(self.table_bytes)
        return int(footprint(data_bytes) + 2 * self.table_bytes)


class Advice(NamedTuple):
    setting: str
    limit_bytes: int

    @property
    def value(self) -> str:
        return f"{self.limit_bytes // MIB}MiB" if self.limit_bytes % GIB else f"{self.limit_bytes // GIB}GiB"

    def __str__(self) -> str:
        return f"{self.setting}={self.value}"


def mean_url_bytes(objects: ObjectTable) -> float:
    rows = range(0, len(objects), len(objects) // _MEASURED_URLS + 1)
    return sum(len(objects.urls[row].encode(errors="replace")) for row in rows) / max(1, len(rows))


def advise(tier: str, needs: Sequence[Need], metadata_bytes: int = 0, state_bytes: int = 0) -> Advice:
    """Return the limit at which a tier holds all of these, so that `warm` accepts them and later epochs make no GET.

    `metadata_bytes` is what listings and manifests take on the disk now, and `state_bytes` the ledger, the log and
    the local copies in use.
    """
    limit_bytes = _SLACK * sum(need.room_bytes(tier) for need in needs)
    table_bytes = sum(need.table_bytes for need in needs)
    # Each dataset has a part-filled segment, and another for what is derived from it.
    segments = 2 + sum(1 + bool(need.derived_bytes) for need in needs)
    if tier == "ram":
        limit_bytes += _beyond_allowance(table_bytes)
        limit_bytes += segments * ram_segment_bytes(int(1.5 * limit_bytes))
    else:
        limit_bytes += max(metadata_bytes, table_bytes + sum(need.index_bytes for need in needs))
        limit_bytes += state_bytes + _LEDGER_BYTES
        limit_bytes += segments * disk_segment_bytes(int(1.5 * limit_bytes)) + margin_bytes(int(1.5 * limit_bytes))
    unit = GIB if limit_bytes > 32 * GIB else MIB
    return Advice(SETTINGS[tier], int(-(-limit_bytes // unit)) * unit)
