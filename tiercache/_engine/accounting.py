"""Counting the bytes of a read as hits in RAM, hits on disk, or misses.

Each extent is marked with the token of the read that loaded it. Bytes that were loaded for this same reader count
as coming from the disk or the store, although they are in RAM by now.
"""

import time
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Counting, Usage
from tiercache._engine.context import ObjectSource
from tiercache._engine.flights import FROM_DISK, Reason
from tiercache._tiers.extents import Found
from tiercache._tiers.tenants import Tenants


@dataclass(slots=True)
class ReadCounter:
    """Counts one request in the ledger and in `served`. Loads with `other_tokens` were made for its reader too."""

    tenants: Tenants
    prices: Prices
    source: ObjectSource
    request: Ranges
    reason: Reason
    counting: Counting
    other_tokens: tuple[int, ...]
    served: Usage

    def count(self, found: Found, is_on_disk: bool = False) -> None:
        """Count pieces that the client copies from RAM, or that it has read from disk."""
        source, size_bytes = self.source, found.pieces.total_bytes
        if self.counting is Counting.SERVED:
            source.tenant.clock += size_bytes
        self.tenants.note_use(source.tenant, size_bytes, time.time())
        if self.reason.purpose == "indexing" or self.counting is Counting.UNCOUNTED:
            return
        usage = self._usage(found, size_bytes, is_on_disk)
        if self.counting is Counting.REPEATED:
            usage = Usage(origin_bytes=usage.origin_bytes, origin_reads=usage.origin_reads)
        elif self.tenants.kept:
            url = source.table.urls[0 if source.is_derived else found.pieces.rows[0]]
            self.tenants.note_hits(url, size_bytes - usage.origin_bytes)
        self.served.add(usage)
        source.meter("demand").add(usage)

    def _usage(self, found: Found, size_bytes: int, is_on_disk: bool) -> Usage:
        pieces, marks = found.pieces, found.extents["mark"]
        is_first = pieces.offsets == self.request.offsets[pieces.tags]
        reads, rate = int(np.count_nonzero(is_first)), self.source.rate(self.prices, int(pieces.rows[0]))
        usage = Usage(baseline_usd=reads * rate.get_usd + size_bytes * rate.byte_usd)
        is_own = marks >> 1 == self.reason.token
        for token in self.other_tokens:
            is_own |= marks >> 1 == token
        if is_on_disk or is_own.any():
            origin = is_own & (marks & FROM_DISK == 0)
            disk = (is_own | is_on_disk) & ~origin
            usage.disk_bytes, usage.disk_reads = int(pieces.lengths[disk].sum()), int((is_first & disk).sum())
            usage.origin_bytes, usage.origin_reads = int(pieces.lengths[origin].sum()), int((is_first & origin).sum())
        usage.ram_bytes = size_bytes - usage.disk_bytes - usage.origin_bytes
        usage.ram_reads = reads - usage.disk_reads - usage.origin_reads
        return usage
