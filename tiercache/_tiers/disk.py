"""The disk tier. One thread writes and deletes, in order, so the limit holds at every moment.

A failing disk costs speed only: writes pause for a while, and reads that fail are reported as misses.
"""

import asyncio
import contextlib
import errno
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from tiercache._base import machine
from tiercache._base.ranges import Flags, Ints, Ranges
from tiercache._base.units import KIB, MIB
from tiercache._tiers.disk_index import RECORD, DiskIndex, Saved
from tiercache._tiers.disk_reads import STRIDE, DiskReads
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import EXTENT, KEY
from tiercache._tiers.names import Ids
from tiercache._tiers.pool import Erased, Pool, Space, segment_size
from tiercache._tiers.segment_files import SegmentFiles, StoredExtent, footprint
from tiercache._tiers.tenants import Tenant, Tenants
from tiercache._tiers.write_queue import DiskWrite, WriteQueue

T = TypeVar("T")

# Late writes go through the page cache. They may be later while RAM has room for them, but a kill would lose them.
_LAG_SECONDS, _ROOMY_LAG_SECONDS = 0.05, 0.5
_PAUSE_SECONDS = 2.0
_VERIFY_BYTES = 16 * MIB
_STUCK_SECONDS = 5.0
# Failures closer together than this are one incident, as on a disk that stays nearly full.
_INCIDENT_SECONDS = 300.0
# Readers spend much of their time with the GIL, so more of them pay only where cores are idle.
_CORES_A_READER, _MOST_READERS = 4, 4
# In the index, this follows the tenant's name for a segment of derived data.
_DERIVED = "\0derived"
# And this for one of bytes that a peer owns.
_COPY = "\0copy"


def disk_segment_bytes(limit_bytes: int) -> int:
    return segment_size(limit_bytes, 16 * KIB, 64 * MIB)


def margin_bytes(limit_bytes: int) -> int:
    """Room for what grows between two measurements: the index, the ledger with its journal, and the log."""
    return 80 * KIB + min(limit_bytes // 32, 4 * MIB)


class DiskTier:
    """`backlog_bytes` is how much of the RAM tier may wait for the disk without holding up any read."""

    def __init__(
        self, tenants: Tenants, directory: Path, limit_bytes: int, warn: Callable[[str], None], backlog_bytes: int = 0
    ) -> None:
        self.directory, self.limit_bytes, self._warn = directory, limit_bytes, warn
        self._files = SegmentFiles(directory / "segments")
        self._index = DiskIndex(directory / "index.lmdb")
        self._writer = ThreadPoolExecutor(1, "tiercache-write")
        readers = min(-(-machine.core_count() // _CORES_A_READER), _MOST_READERS)
        self._readers = ThreadPoolExecutor(readers, "tiercache-read")
        self._queue = WriteQueue(self._write_batch, backlog_bytes)
        self._writing_since: float | None = None
        self._paused_until = 0.0
        self._failed_at = float("-inf")
        self.overheads: dict[object, int] = {}
        self._spoilt: set[int] = set()
        self._has_run_out = False
        self.problem: str | None = None
        """The warning, for as long as writes fail."""
        sizes, saved = {}, []
        try:
            self._files.open()
            sizes = self._files.sizes()
            self._index.open()
            saved = list(self._index.records())
        except OSError as error:
            self._index.close()
            self.failed(error)
        segment_bytes = disk_segment_bytes(limit_bytes)
        slots = 2 * (limit_bytes // segment_bytes) + len(sizes) + 1  # erasing leaves smaller segments
        self.pool = Pool(tenants, np.zeros(slots, np.uint32), segment_bytes, STRIDE, footprint, self._delete)
        self._restore(tenants, sizes, saved)
        self.overheads["margin"] = margin_bytes(limit_bytes)
        if sum(sizes.values()) + self._index.size_bytes() > limit_bytes:
            # The limit was lowered, and the index may be larger than all that is left of it.
            self.set_overhead("index", 0)
            with contextlib.suppress(OSError):
                self._writer.submit(self._index.shrink).result()
        self.set_overhead("index", self._index.size_bytes())

    def _restore(self, tenants: Tenants, sizes: dict[int, int], saved: list[Saved]) -> None:
        slots: dict[int, int] = {}
        orphans, parts, generations = set(sizes), [], []
        owners = {generation: name for generation, name, _ in saved}  # a segment's last record says whose it is
        for generation, _, records in saved:
            if generation not in sizes:
                orphans.add(generation)
                continue
            if generation not in slots:
                orphans.discard(generation)
                is_copy, is_derived = (owners[generation].endswith(suffix) for suffix in (_COPY, _DERIVED))
                tenant = tenants.named(owners[generation].removesuffix(_DERIVED).removesuffix(_COPY))
                slots[generation] = self.pool.occupy(tenant, generation, sizes[generation], is_copy, is_derived)
            parts.append(records.view(np.uint8))
            generations.append((generation, slots[generation], len(records)))
        for generation in orphans:
            self._delete(generation)
        if parts:
            records = np.concatenate(parts).view(RECORD)
            generation_of, slot_of, counts = np.array(generations).T
            extents = np.zeros(len(records), EXTENT)
            extents["address"] = slot_of.repeat(counts) * STRIDE + records["position"]
            extents["length"], extents["generation"] = records["length"], generation_of.repeat(counts)
            self.pool.extents.restore(np.ascontiguousarray(records["key"]), extents)
            np.add.at(self.pool.segments.filled, extents["address"] // STRIDE, extents["length"].astype(np.int64))

    def set_overhead(self, what: object, size_bytes: int) -> None:
        """Count something other than segments against the limit. Segments give way to it."""
        self.overheads[what] = size_bytes
        if not size_bytes:
            del self.overheads[what]
        self.pool.resize(self.limit_bytes - sum(self.overheads.values()))

    def do_housekeeping(self) -> None:
        """Call this about once a second, to give back the room that failed writes took.

        Once the disk has been full, the tier is as large as the disk lets it be, so that eviction works.
        """
        if self._spoilt:
            self._free(list(self._spoilt))
            self._spoilt &= set(self.pool.segments.generations.tolist())
        if self._has_run_out:
            with contextlib.suppress(OSError):
                room_bytes = self.pool.used_bytes + shutil.disk_usage(self.directory).free
                others_bytes = sum(self.overheads.values()) - self.overheads.get("shortfall", 0)
                self.set_overhead("shortfall", max(0, self.limit_bytes - others_bytes - room_bytes))

    def _free(self, generations: list[int]) -> None:
        """Free those of these segments that nobody is using."""
        segments = self.pool.segments
        for slot in np.flatnonzero(np.isin(segments.generations, generations) & (segments.pins == 0)).tolist():
            self.pool.free(slot)

    def in_order(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """Run `work` on the writing thread, after the deletions that are already queued."""
        return asyncio.wrap_future(self._writer.submit(work))

    def wait_for_deletions(self) -> None:
        """Block until the files are within the limit."""
        self._writer.submit(int).result()

    async def shrink_index(self) -> None:
        """Once the queued deletions are done, drop what the index's free pages remember of them."""
        await self.flushed()
        try:
            await self.in_order(self._index.shrink)
        except OSError as error:
            self.failed(error)
        self.set_overhead("index", self._index.size_bytes())

    @property
    def is_writable(self) -> bool:
        now = time.monotonic()
        return now >= self._paused_until and now - (self._writing_since or now) < _STUCK_SECONDS

    def append(
        self, tenant: Tenant, size_bytes: int, precedence: Precedence, derived: bool = False, copy: bool = False
    ) -> list[Space] | None:
        return self.pool.append(tenant, size_bytes, precedence, copy, derived) if self.is_writable else None

    def release(self, spaces: Sequence[Space]) -> None:
        for space in spaces:
            self.pool.segments.pins[space.slot] -= 1

    def write(self, writes: Sequence[DiskWrite]) -> None:
        """Queue writes. Their spaces are released, and become readable, when they are on disk."""
        self._queue.add(writes)

    async def flushed(self) -> None:
        """Wait for the writes and deletions that are queued now."""
        await self._queue.flushed()
        await self.in_order(lambda: None)

    async def _write_batch(self, batch: list[DiskWrite]) -> None:
        self._writing_since = time.monotonic()
        try:
            index_bytes = await self.in_order(lambda: self._store(batch))
        except OSError as error:
            self.failed(error)
            self._spoilt |= {write.space.generation for write in batch if not write.space.address % STRIDE}
        else:
            self.problem = None if batch else self.problem
            rows = [(w.space.address, w.space.length, w.space.generation, w.mark, 0) for w in batch]
            self.pool.extents.insert(np.array([write.key for write in batch], KEY), np.array(rows, EXTENT))
            for write in batch:
                self.pool.segments.filled[write.space.slot] += write.space.length
            self.overheads["index"] = index_bytes
        self._writing_since = None
        self.release([write.space for write in batch])
        self.set_overhead("index", self.overheads.get("index", 0))

    def _store(self, batch: list[DiskWrite]) -> int:
        by_segment: defaultdict[int, list[DiskWrite]] = defaultdict(list)
        for write in sorted(batch, key=lambda write: write.space.address):
            by_segment[write.space.generation].append(write)
        records, named, queued_at = [], [], min((write.queued_at for write in batch), default=0.0)
        late_at = queued_at + (_ROOMY_LAG_SECONDS if self._queue.room_bytes > 0 else _LAG_SECONDS)
        for generation, writes in by_segment.items():
            stored = [StoredExtent(generation, w.space.address % STRIDE, w.space.length, w.key) for w in writes]
            extents = [(where, w.views) for where, w in zip(stored, writes, strict=True)]
            self._files.write(generation, extents, may_wait=time.monotonic() < late_at)
            rows = np.array([(where.key, where.position, where.length) for where in stored], RECORD)
            segments, slot = self.pool.segments, writes[0].space.slot
            suffix = _DERIVED if segments.derived[slot] else _COPY if segments.copies[slot] else ""
            records.append((generation, writes[0].tenant.name + suffix, rows))
            named.append((generation, b"".join(dict.fromkeys(write.name for write in writes))))
        self._index.add(records, named)
        return self._index.size_bytes()

    async def read_index(self, read: Callable[[DiskIndex], T]) -> T:
        """Call `read` on the one thread that may use the index, once the queued writes are in it."""
        await self.flushed()
        return await self.in_order(lambda: read(self._index))

    def add_names(self, named: Sequence[tuple[int, bytes]]) -> None:
        """Save the names of objects that were stored without them, in the segments with these generations."""
        alive = set(self.pool.segments.generations.tolist())
        self._writer.submit(
            self._index.add, [], [(generation, entries) for generation, entries in named if generation in alive]
        )

    def hand_over(self, slots: Ints, tenant: Tenant) -> None:
        """Make segments of stored bytes another dataset's, also after a restart."""
        self.pool.hand_over(slots, tenant)
        self.pool.segments.copies[slots] = False
        records = [
            (generation, tenant.name, np.empty(0, RECORD))
            for generation in self.pool.segments.generations[slots].tolist()
        ]
        self._writer.submit(self._index.add, records)

    async def wipe(self, erased: Erased, ids: Ids | None) -> None:
        """Remove from the files what the pool has erased, and all other bytes that no extent uses.

        A segment whose bytes cannot be removed in place is deleted. It raises `OSError` where that fails too.
        """
        segments = self.pool.segments
        gaps = self.pool.gaps(np.flatnonzero((segments.generations > 0) & (segments.pins == 0)))
        todo = defaultdict(list)
        for generation, *gap in np.stack(
            [segments.generations[gaps.rows], gaps.offsets, gaps.lengths], axis=1
        ).tolist():
            todo[generation].append(gap)
        changed = dict(zip(segments.generations[erased.slots].tolist(), erased.slots.tolist(), strict=True))

        def wipe_segments() -> dict[int, int]:
            sizes = {}
            for generation, some in todo.items():
                with contextlib.suppress(OSError):
                    if generation in changed and ids is not None:
                        self._index.forget(generation, ids)
                    sizes[generation] = self._files.wipe(generation, some)
            return sizes

        sizes = await self.in_order(wipe_segments)
        for generation in changed.keys() & sizes.keys():
            if segments.generations[changed[generation]] == generation:
                self.pool.shrink(changed[generation], sizes[generation])
        self._free(list(failed := todo.keys() - sizes.keys()))
        kept = set(segments.generations.tolist()) - failed

        def delete_the_rest() -> None:
            for generation in self._files.sizes().keys() - kept:
                self._files.delete(generation)

        await self.in_order(delete_the_rest)

    def failed(self, error: OSError) -> None:
        now = time.monotonic()
        self._paused_until = max(self._paused_until, now + _PAUSE_SECONDS)
        self._has_run_out |= error.errno == errno.ENOSPC
        if now - self._failed_at > _INCIDENT_SECONDS:
            self.problem = f"the disk tier in {self.directory} failed ({error}); caching there resumes when it can"
            self._warn(self.problem)
        self._failed_at = now

    def _delete(self, generation: int) -> None:
        def delete() -> None:
            with contextlib.suppress(OSError):  # the next start removes what this leaves
                self._files.delete(generation)
                self._index.delete(generation)

        self._writer.submit(delete)

    @property
    def directory_fd(self) -> int:
        """The open directory of segments, which clients that read them are given."""
        return self._files.directory_fd

    async def read(self, reads: DiskReads, drop_segments: bool = False) -> tuple[Flags, int]:
        """Say of each read whether it was filled, and how many met damage rather than an eviction.

        Damaged extents are forgotten. Dropping their segments too keeps them from coming back at a restart.
        """
        outcomes, errors = await asyncio.wrap_future(self._readers.submit(reads.run, self.directory_fd))
        if outcomes.all():
            return outcomes, 0
        for error in errors.values():
            if not isinstance(error, FileNotFoundError):  # which an eviction causes too
                self.failed(error)
        generations = reads.extents["generation"]
        damaged = ~outcomes & np.isin(generations, self.pool.segments.generations)
        self.pool.extents.discard(reads.keys[damaged])
        self._free([*errors, *(generations[damaged].tolist() if drop_segments else ())])
        return outcomes, len(np.unique(reads.keys[damaged]))

    async def verify(self) -> tuple[int, int]:
        """Read the whole tier, and drop what is damaged. Return the bytes read and the extents dropped."""
        await self.flushed()
        keys, extents = self.pool.extents.everything()
        order = extents["address"].argsort()
        keys, extents = keys[order], extents.take(order)
        scratch = memoryview(bytearray(int(extents["length"].max(initial=0))))
        todo, damaged = Ranges.of(np.arange(len(order)), order, extents["length"]), 0
        while len(todo):
            now, todo = todo.split_at(_VERIFY_BYTES)
            reads = DiskReads(keys[now.rows], extents[now.rows], 0 * now.rows, now.lengths, 0 * now.rows, scratch)
            damaged += (await self.read(reads, drop_segments=True))[1]
        return int(extents["length"].sum()), damaged

    async def mend(self) -> None:
        """If the files were deleted, or could never be made, forget everything and make them anew."""

        def reopen() -> None:
            self._files.open()
            self._index.clear()

        def is_missing() -> bool:
            return self._files.is_missing() or self._index.is_missing()

        # The second look comes after a rewrite of the index that may be under way.
        if not (is_missing() and await self.in_order(is_missing)):
            return
        self.failed(FileNotFoundError("its files were deleted"))
        await self.flushed()
        self._free([generation for generation in self.pool.segments.generations.tolist() if generation])
        with contextlib.suppress(OSError):
            await self.in_order(reopen)
            self._paused_until = 0.0

    def abandon(self) -> None:
        """Never write again: the directory now belongs to another daemon."""
        self._paused_until = float("inf")

    async def close(self) -> None:
        await self.flushed()
        self.shut_down()

    def shut_down(self) -> None:
        """Block until the threads have done what they were given, and close the files."""
        self._readers.shutdown()
        self._writer.shutdown()
        self._index.close()
        self._files.close()
