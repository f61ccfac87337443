"""Counting the bytes of a read as hits in RAM, hits on disk, or misses that a peer or the store served.

Each extent is marked with the token of the read that loaded it. Bytes that were loaded for this same reader count
as coming from the disk, a peer or the store, although they are in RAM by now.
"""

import time
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tiercache._base.ranges import Ranges
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Counting, Usage
from tiercache._engine.context import ObjectSource
from tiercache._engine.reasons import FROM_DISK, FROM_PEER, Reason, tokens_in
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
            usage = replace(usage, ram_bytes=0, ram_reads=0, disk_bytes=0, disk_reads=0, baseline_usd=0.0)
        elif self.tenants.kept:
            url = source.table.urls[0 if source.is_derived else found.pieces.rows[0]]
            self.tenants.note_hits(url, usage.ram_bytes + usage.disk_bytes)
        self.served.add(usage)
        source.meter("demand").add(usage)

    def _usage(self, found: Found, size_bytes: int, is_on_disk: bool) -> Usage:
        pieces, marks = found.pieces, found.extents["mark"]
        is_first = pieces.offsets == self.request.offsets[pieces.tags]
        reads, rate = int(np.count_nonzero(is_first)), self.source.rate(self.prices, int(pieces.rows[0]))
        usage = Usage(baseline_usd=reads * rate.get_usd + size_bytes * rate.byte_usd)
        is_own = (tokens := tokens_in(marks)) == self.reason.token
        for token in self.other_tokens:
            is_own |= tokens == token
        if is_on_disk or is_own.any():
            origin = is_own & (marks & FROM_DISK == 0)
            disk = (is_own | is_on_disk) & ~origin
            if marks.max() >= FROM_PEER:
                peer, origin = origin & (marks >= FROM_PEER), origin & (marks < FROM_PEER)
                usage.peer_bytes, usage.peer_reads = int(pieces.lengths[peer].sum()), int((is_first & peer).sum())
            usage.disk_bytes, usage.disk_reads = int(pieces.lengths[disk].sum()), int((is_first & disk).sum())
            usage.origin_bytes, usage.origin_reads = int(pieces.lengths[origin].sum()), int((is_first & origin).sum())
        usage.ram_bytes = size_bytes - usage.disk_bytes - usage.peer_bytes - usage.origin_bytes
        usage.ram_reads = reads - usage.disk_reads - usage.peer_reads - usage.origin_reads
        return usage
