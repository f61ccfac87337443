"""What a shuffled run will fetch, from cold. No I/O.

It follows the engine's rules, and tests hold it to real runs:

- A node fetches whole runs where a tier holds its share of the data, or one shuffle window. Otherwise
  it fetches as many as it has room for, and single samples of the others. Walking the start of the real
  order tells how many bytes one GET then brings.
- A cache that cannot hold the node's share keeps what it has, less the room that data needs on its
  way through. Each later epoch fetches the rest.
- Where samples are read from decoded blocks, those of one window take room from the stored bytes, in
  each tier. The blocks for which that is not enough stay in the loader's own memory.
- A loader does not know which epoch is its last, so it prefetches the start of one more.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._base.rules import (
    HELD_SHARE,
    MAX_GET_BYTES,
    SMALL_READ_BYTES,
    TIGHT_GAP_BYTES,
    WINDOW_SHARE,
    transit_bytes,
    whole_run_share,
)
from tiercache._engine import sizing
from tiercache._engine.lookahead import Lookahead
from tiercache._formats.located import Located
from tiercache._formats.reading.derived import OWN_BYTES
from tiercache._loader.planner import CHUNK_BYTES, CHUNK_SAMPLES
from tiercache._loader.schedule import Schedule
from tiercache._order.mixed import MixedOrder
from tiercache._order.order import Order
from tiercache._order.ranks import Ranks
from tiercache._tiers.disk import margin_bytes
from tiercache._tools.surveying import Survey

_WALKED_SAMPLES, _WALKED_CLIPS, _WALKED_CHUNKS = 1 << 18, 2048, 2048
# What a sample takes in a manifest and in its shard's index, at most.
_SAMPLE_INDEX_BYTES = 64


class Traffic(NamedTuple):
    gets: float
    bytes: float


@dataclass(frozen=True)
class CacheSize:
    """A node's limits, and the room that the engine makes of them."""

    ram_bytes: int
    disk_bytes: int

    @property
    def disk_room_bytes(self) -> int:
        return max(0, self.disk_bytes - margin_bytes(self.disk_bytes))

    @property
    def tier_bytes(self) -> int:
        """The most that one tier holds."""
        return max(self.ram_bytes, self.disk_room_bytes)

    @property
    def get_bytes(self) -> int:
        return min(MAX_GET_BYTES, self.ram_bytes // 8)

    def transit_bytes(self, working_bytes: float) -> int:
        return transit_bytes(self.ram_bytes, self.disk_room_bytes, working_bytes <= self.tier_bytes)

    def kept_bytes(self, working_bytes: float, window_bytes: int, sample_bytes: float) -> float:
        """What is still there in the next epoch. `window_bytes` is the runs that wait in a tier meanwhile."""
        if working_bytes <= self.tier_bytes:
            return working_bytes
        passing_bytes = self.transit_bytes(working_bytes) + window_bytes
        kept_bytes: float = self.ram_bytes + self.disk_room_bytes - passing_bytes
        waits_in_ram = 0 < window_bytes <= self.ram_bytes * WINDOW_SHARE
        if waits_in_ram and (not self.disk_bytes or sample_bytes >= SMALL_READ_BYTES):
            kept_bytes /= 1 - passing_bytes / working_bytes  # only the runs that are fetched wait
        return max(0, min(working_bytes, kept_bytes))

    def kept_beside_blocks(self, stored_bytes: float, held_bytes: float) -> float:
        """The stored bytes that stay, while decoded blocks of `held_bytes` are in use together."""
        if stored_bytes + held_bytes <= self.tier_bytes:
            return stored_bytes
        rooms = (room - min(held_bytes, room * HELD_SHARE) for room in (self.ram_bytes, self.disk_room_bytes))
        return max(0, min(stored_bytes, sum(rooms) - self.transit_bytes(stored_bytes + held_bytes)))


class JobModel:
    """Forecasts a job's traffic over all of its nodes. `batch_size` is what one node's ranks take together."""

    def __init__(self, survey: Survey, batch_size: int, epochs: int, nodes: int) -> None:
        self.survey, self.epochs, self.nodes = survey, epochs, nodes
        last = Ranks.given(nodes - 1, nodes)  # which has a sample however few there are
        self._order = Order(survey.layout, batch_size, True, 0, False, last)
        self.samples, self._epoch_bytes = survey.layout.samples, survey.layout.size_bytes
        self._sources = np.array([[self._epoch_bytes], [1.0]])
        """The bytes of each source, and an epoch's passes over it."""
        if survey.mix:
            self._order = order = Schedule(survey.mix, last, batch_size, True, 0, False).order
            assert isinstance(order, MixedOrder)
            sources = zip(order.sources, order.draws, strict=True)
            self._sources = np.array([(one.layout.size_bytes, draws / one.size) for one, draws in sources]).T
        self.size_bytes = int(self._sources[0].sum())

    def _refetched_share(self, kept: float) -> float:
        """Return the share of the data that an epoch fetches again for a mix's repeats. Small sources stay first."""
        sizes, passes = self._sources[:, self._sources[0].argsort()]
        levels = (kept * sizes.sum() - (sizes.cumsum() - sizes)) / np.arange(len(sizes), 0, -1)
        return float(np.maximum(0, sizes - levels.max()) @ (passes - 1) / max(1, sizes.sum()))

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """For each lane of each node: the lane's share of the data, and the node's share of the lane."""
        order = self._order
        lanes = order.lane_slots
        edges = np.union1d(lanes, np.arange(self.nodes + 1) * order.batch_size)
        widths = np.diff(lanes)[order.lane_of(edges[:-1])]
        return widths / order.global_batch, np.diff(edges) / widths

    @property
    def node_bytes(self) -> float:
        """All that one node comes to read, which is more than its share where nodes split a lane."""
        return float(self._shares[0].sum()) * self.size_bytes / self.nodes

    def advice(self, size: CacheSize) -> sizing.Advice:
        """The limit at which one node's `warm` fits, and its later epochs make no GET."""
        objects, share = self.survey.objects, self.node_bytes / max(1, self.size_bytes)
        stored_bytes = share * max(self.size_bytes, int(objects.sizes.sum()))
        index_bytes = 0 if self._order.layout.is_singles else min(self.samples * _SAMPLE_INDEX_BYTES, self.size_bytes)
        derived_bytes = self.node_bytes * self.survey.inflation
        need = sizing.Need(stored_bytes, len(objects), sizing.mean_url_bytes(objects), derived_bytes, index_bytes)
        return sizing.advise("disk" if size.disk_bytes else "ram", [need])

    def _chunks(self, chunk_bytes: int, with_runs: bool) -> Iterator[tuple[int, list[Located]]]:
        """The start of a node's first epoch, in the messages that its loader sends: their samples, and where."""
        order, batches, walked, chunks = self._order, 1, 0, 0
        batch_bytes = max(1, self._epoch_bytes * order.batch_size // self.samples)
        most = max(1, min(chunk_bytes // batch_bytes, CHUNK_SAMPLES // order.batch_size))
        most_walked = _WALKED_CLIPS if self.survey.overlaps else _WALKED_SAMPLES
        for block in order.blocks(0, whole_node=True):
            while len(block) and walked < most_walked and chunks < _WALKED_CHUNKS:
                chunk = block.part(0, batches)
                block, indices = block.part(len(chunk), len(block)), chunk.indices.reshape(-1)
                if len(indices):
                    yield len(indices), self.survey.locate(indices, chunk.run_ends() if with_runs else None)
                batches, walked, chunks = min(2 * batches, most), walked + len(indices), chunks + 1
            if len(block):
                return

    @cached_property
    def _reads(self) -> Traffic:
        """The count and the bytes of one epoch's reads."""
        count = reads = size_bytes = 0
        for samples, parts in self._chunks(CHUNK_BYTES, with_runs=False):
            count += samples
            reads += sum(len(part.wanted.ranges.nonempty()) for part in parts)
            size_bytes += sum(part.wanted.ranges.total_bytes for part in parts)
        is_of_files = self._order.layout.is_singles and not self.survey.overlaps
        if is_of_files and count < self.samples:  # files vary too much to go by some of them
            size_bytes = self._epoch_bytes * count // self.samples
        return Traffic(reads * self.samples / count, size_bytes * self.samples / count)

    def _walk(self, size: CacheSize, in_runs: bool) -> tuple[float, int]:
        """Simulate an empty node, and return the mean bytes of a GET and the bytes fetched before the first batch."""
        gets = size_bytes = read_bytes = ahead_bytes = 0
        lookahead_bytes = Lookahead(0).within(size.transit_bytes(self.node_bytes * (1 + self.survey.inflation)))
        seen: set[tuple[int, int, int]] = set()
        for _, parts in self._chunks(min(CHUNK_BYTES, lookahead_bytes // 2), in_runs):
            for part in parts:
                if part.runs is None:
                    fetched = part.wanted.ranges.nonempty().coalesced(TIGHT_GAP_BYTES)
                else:
                    fetched = _unseen(part.runs, getattr(part.wanted.of, "number", 0), seen).coalesced()
                gets, size_bytes = gets + len(fetched.cut(size.get_bytes)), size_bytes + fetched.total_bytes
                read_bytes += part.wanted.ranges.total_bytes
                ahead_bytes = size_bytes if read_bytes <= lookahead_bytes else ahead_bytes
        return size_bytes / gets if gets else 1.0, ahead_bytes

    def _scan(self, size: CacheSize) -> Traffic:
        """Return what one node fetches to scan every shard."""
        sizes = self.survey.scanned
        pieces = -(-sizes // MAX_GET_BYTES)
        gets = pieces * np.ceil(sizes / np.maximum(1, pieces) / size.get_bytes)
        return Traffic(float(gets.sum()), float(sizes.sum()))

    def uncached(self) -> Traffic:
        """Return the traffic if each read went straight to the store, which is the ledger's baseline too."""
        return Traffic(self._reads.gets * self.epochs, self._reads.bytes * self.epochs)

    def _kept_share(self, size: CacheSize, stored_bytes: float, in_runs: bool) -> float:
        """How much of what a node has fetched is there for the next pass."""
        window_bytes, inflation = self._order.window_bytes, self.survey.inflation
        if inflation:
            kept_bytes = size.kept_beside_blocks(stored_bytes, min(stored_bytes, window_bytes) * inflation)
        else:
            kept_bytes = size.kept_bytes(stored_bytes, window_bytes * in_runs, self._epoch_bytes / self.samples)
        return kept_bytes / max(1, stored_bytes)

    def _stays_decoded(self, size: CacheSize, stored_bytes: float) -> bool:
        """Whether the loader comes to keep all the blocks for which the cache has no room."""
        held_bytes, inflation = size.tier_bytes * HELD_SHARE, self.survey.inflation
        return held_bytes < self._order.window_bytes * inflation and stored_bytes * inflation <= held_bytes + OWN_BYTES

    def _whole_share(self, size: CacheSize) -> float:
        """Return the share of the data that is fetched in whole runs. A block always is."""
        epoch_bytes = self.size_bytes / self.nodes
        share = whole_run_share(self._order.window_bytes, epoch_bytes, size.ram_bytes, size.disk_room_bytes)
        return 1 - (1 - share) * (1 - self.survey.block_share) if self.survey.inflation else share

    def cached(self, size: CacheSize) -> tuple[Traffic, Traffic]:
        """Return what indexing the shards fetches, and what the epochs then fetch."""
        order, survey = self._order, self.survey
        whole_share = self._whole_share(size)
        in_runs = order.has_runs and whole_share > 0
        lanes, taken = self._shares
        if in_runs:  # whoever wants a sample of a run fetches all of it
            taken = np.ones_like(taken)
        all_bytes = self.size_bytes if in_runs else self._reads.bytes * self.size_bytes / max(1, self._epoch_bytes)
        all_bytes = min(all_bytes, self.size_bytes) if survey.overlaps else all_bytes
        reach_bytes = min(all_bytes, self.size_bytes) * lanes.sum() / self.nodes
        epoch_bytes = all_bytes * float((lanes * taken).sum())
        kept = 1.0 if self._stays_decoded(size, reach_bytes) else self._kept_share(size, reach_bytes, in_runs)

        scan, left_by_scan = Traffic(0, 0), 0.0
        # A shard that is scanned as it is read, and stays until it is used up, is fetched once for both.
        shares_fetch = survey.is_lazy and in_runs and (survey.prefers_whole_objects or self.nodes == 1)
        if len(survey.scanned) and not shares_fetch:
            one = self._scan(size)
            scans = float(lanes.sum()) if survey.prefers_whole_objects else self.nodes
            scan, scanned_bytes = Traffic(one.gets * scans, one.bytes * scans), one.bytes * scans / self.nodes
            left_by_scan = self._kept_share(size, scanned_bytes, in_runs)

        fetched_bytes, never_read = 0.0, (1 - left_by_scan) * lanes * taken * all_bytes
        for epoch in range(self.epochs):
            missed_bytes = max(float(never_read.sum()), epoch_bytes * (1 - kept))
            if epoch and missed_bytes <= epoch_bytes * (1 - kept) + 1:  # and so in every later epoch
                fetched_bytes += epoch_bytes * (1 - kept) * (self.epochs - epoch)
                break
            fetched_bytes, never_read = fetched_bytes + missed_bytes, never_read * (1 - taken)
        fetched_bytes += epoch_bytes * self._refetched_share(kept) * self.epochs
        get_bytes, ahead_bytes = self._walk(size, in_runs)
        fetched_bytes += ahead_bytes * self.nodes * (1 - kept)
        gets = fetched_bytes / get_bytes
        if in_runs and whole_share < 1:
            gets = whole_share * gets + (1 - whole_share) * fetched_bytes / self._walk(size, False)[0]
        return scan, Traffic(gets, fetched_bytes)


def _unseen(runs: Ranges, table: int, seen: set[tuple[int, int, int]]) -> Ranges:
    """The runs that are not in `seen`, which they then join."""
    locations = zip(runs.rows.tolist(), runs.offsets.tolist(), strict=True)
    new = {(table, *start): at for at, start in enumerate(locations) if (table, *start) not in seen}
    seen.update(new)
    return runs[np.fromiter(new.values(), np.int64, len(new))]
