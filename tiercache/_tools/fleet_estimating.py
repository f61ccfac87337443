"""What a run fetches when its nodes are peers. No I/O.

Each byte is fetched by its owner, whichever node reads it. So shards are scanned once for all nodes, and a later
epoch fetches only what the owners together could not keep.
"""

from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._tools.estimating import CacheSize, JobModel, Traffic


class FleetModel(JobModel):
    def cached(self, size: CacheSize) -> tuple[Traffic, Traffic]:
        scans_alone, alone = super().cached(size)
        in_runs, scanned, scan = self._order.has_runs, self.survey.scanned, Traffic(0, 0)
        owned_bytes = self.size_bytes / self.nodes
        lost = 1 - self._kept_share(size, owned_bytes, in_runs)
        if scans_alone.bytes:
            gets = -(-scanned // min(PEER_BLOCK_BYTES, size.get_bytes))
            scan = Traffic(float(gets.sum()), float(scanned.sum()))
        fetched_bytes = self.size_bytes * ((lost if scan.bytes else 1) + lost * (self.epochs - 1))
        get_bytes = alone.bytes / alone.gets if alone.gets else self._walk(size, in_runs)[0]
        borders = float((self.survey.objects.sizes // PEER_BLOCK_BYTES).sum())  # each cuts a GET in two
        return scan, Traffic(
            fetched_bytes / get_bytes + borders * fetched_bytes / max(1, self.size_bytes), fetched_bytes
        )
