"""What a run fetches when its nodes are peers. No I/O.

Each byte is fetched by its owner, whichever node reads it. So shards are scanned once for all nodes, and a later
epoch fetches only what the owners together could not keep.
"""

from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._tools.estimating import CacheSize, JobModel, Traffic
from tiercache._tools.surveying import Survey


class FleetModel(JobModel):
    """A job on `nodes` of so many `members`, all of which own blocks."""

    def __init__(self, survey: Survey, batch_size: int, epochs: int, nodes: int, members: int) -> None:
        super().__init__(survey, batch_size, epochs, nodes)
        self._owned_bytes = self.size_bytes / members

    def cached(self, size: CacheSize) -> tuple[Traffic, Traffic]:
        scans_alone, alone = super().cached(size)
        in_runs = self._order.has_runs and self._whole_share(size) > 0
        scanned, scan = self.survey.scanned, Traffic(0, 0)
        if scans_alone.bytes:
            gets = -(-scanned // min(PEER_BLOCK_BYTES, size.get_bytes))
            scan = Traffic(float(gets.sum()), float(scanned.sum()))
        kept = self._kept_share(size, self._owned_bytes, in_runs)
        first_epoch = 1 - kept if scan.bytes else 1
        passes = first_epoch + (1 - kept) * (self.epochs - 1) + self._refetched_share(kept) * self.epochs
        get_bytes = alone.bytes / alone.gets if alone.gets else self._walk(size, in_runs)[0]
        borders = float((self.survey.objects.sizes // PEER_BLOCK_BYTES).sum())  # each cuts a GET in two
        return scan, Traffic(passes * (self.size_bytes / get_bytes + borders), passes * self.size_bytes)
