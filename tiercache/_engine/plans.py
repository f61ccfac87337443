"""A plan is a reader's next reads. The engine stages them in RAM before they are asked for.

Plans count in steps. Each read has the step at which it is due, and a run: the neighbouring bytes
that the same reader will want by some later step. Whole runs are fetched only where a tier can
hold them that long. For the others exact ranges are, so a small cache costs requests but no repeated bytes.

The run of a read of derived data is its block. Where the block is absent, its source bytes are staged instead.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Ints, Ranges
from tiercache._base.rules import MIN_WINDOWS, SMALL_READ_BYTES, TIGHT_GAP_BYTES, WINDOW_SHARE
from tiercache._base.units import MIB
from tiercache._cost.usage import Usage
from tiercache._engine.admission import RunAdmission
from tiercache._engine.blocks import Needs, lengths_of
from tiercache._engine.context import BlockSource, Caller, ObjectSource, Waits
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.lookahead import Lookahead
from tiercache._engine.reasons import Reason, tokens_in
from tiercache._fetch.limiter import Priority
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import Found
from tiercache._tiers.pool import Holds, Pool
from tiercache._tiers.tenants import UNPLANNED, Tenant

_RETRY_SECONDS = 0.02
_RESIDENT_PROOF_BYTES = 16 * MIB
_RESIDENT_SHARE = 0.98
_TIMEOUT_SECONDS = 2.0
_SLICE_BYTES = 16 * MIB


@dataclass(slots=True)
class Steps:
    """Reads that are due by `step`, and the run of each, tagged with the step at which it is finished."""

    source: ObjectSource
    epoch: int
    step: int
    reads: Ranges
    runs: Ranges | None
    purpose: str
    has_sources: bool = False
    """Whether the source bytes of its absent blocks have been put in the queue."""


def _blocks_of(steps: Steps, reads: Ranges) -> tuple[Ints, Ints]:
    """The blocks of some of the steps' reads, in the order of their first, and the step until which each is needed."""
    until = steps.step if steps.runs is None else steps.runs.tags[reads.tags]
    blocks = Ranges(reads.rows, 0 * reads.rows, 0 * reads.rows, reads.tags).tagged(until).coalesced()
    return blocks.rows, blocks.tags


class Plan:
    """One reader's coming reads, which it prefetches. `window_bytes` is how much of its runs the node needs at once."""

    def __init__(
        self, tiers: Hierarchy, peers: set["Plan"], window_bytes: int, lookahead: Lookahead, caller: Caller
    ) -> None:
        self._tiers, self._peers, self._window_bytes = tiers, peers, window_bytes
        self._lookahead, self.caller = lookahead, caller
        self.tenants: set[Tenant] = set()
        self._tightest: Tenant | None = None
        """The one that may stage least. It is not sought at each message, since a mix may have hundreds."""
        self.last_step = -1
        """The latest that has been announced."""
        self._resident_at = -1
        """The last step at which all tenants were found cached. A mix asks with each source's read."""
        self._holds = [Holds(len(pool.segments.generations)) for pool in tiers.pools]
        for pool, holds in zip(tiers.pools, self._holds, strict=True):
            pool.holds.add(holds)
        self.needs = Needs(tiers, self._holds)
        self._admission = RunAdmission()
        self._working_bytes = self._epoch_bytes = 0
        self._sourced: dict[bytes, int] = {}
        self._reasons: dict[int, Reason] = {}
        self._queue: deque[Steps] = deque()
        self._staged: deque[tuple[int, int]] = deque()
        self._staged_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._last_source: ObjectSource | None = None
        self._fetched_bytes = self._missed_bytes = self._hit_bytes = 0
        self._was_backlogged = self._leaves_on_disk = False
        peers.add(self)

    @property
    def tokens(self) -> list[int]:
        return [reason.token for reason in self._reasons.values()]

    @property
    def budget_bytes(self) -> int:
        """How far ahead it may stage: what its waiting calls for, within its share of the RAM."""
        tenant = self._tightest
        transit_bytes = self._tiers.transit_bytes(tenant) if tenant else self._tiers.ram.size_bytes // 2
        return self._lookahead.within(transit_bytes // len(self._peers))

    @property
    def is_resident(self) -> bool:
        """Whether all that it reads seems to be where it is read from, so that announcing would only cost time.

        If that proves wrong, one read waits for the store, and the announcements start again.
        """
        if self._hit_bytes < _RESIDENT_PROOF_BYTES:
            return False
        if self._resident_at != (position := self._holds[0].position):
            pool = self._tiers.pools[-1 if self._leaves_on_disk else 0]
            for tenant in self.tenants:
                if tenant.name == UNPLANNED or pool.bytes_of(tenant) < _RESIDENT_SHARE * tenant.working_bytes:
                    return False
            self._resident_at = position
        return True

    def add(self, steps: Steps, epoch_bytes: int) -> None:
        tenant = steps.source.tenant
        is_news = tenant not in self.tenants or steps.step > self.last_step
        self.tenants.add(tenant)
        self.last_step, self._epoch_bytes = max(self.last_step, steps.step), epoch_bytes
        if tenant.name != UNPLANNED:
            tenant.epoch_bytes[self] = epoch_bytes
        if is_news:
            self._working_bytes = sum(tenant.working_bytes for tenant in self.tenants)
            self._tightest = min(self.tenants, key=self._tiers.transit_bytes)
        if steps.step >= self._holds[0].position and len(steps.reads):
            self._last_source = steps.source
            self._lookahead.note_planned(steps.reads.total_bytes)
            if isinstance(steps.source, BlockSource):
                self.needs.add(steps.source, *_blocks_of(steps, steps.reads))
            self._queue.append(steps)
            self._stage()

    async def demand(self, epoch: int, step: int, purpose: str, waits: Waits) -> Reason:
        """The reader asks for what is due by `step`. Runs that still wait their turn go first, for as long
        as room keeps coming: fetching their samples singly would take many times the requests.
        """
        self._stage(overdue=step)
        started = progress_at = time.monotonic()
        while self._has_overdue_runs(step) and time.monotonic() - progress_at < _TIMEOUT_SECONDS:
            fetched_bytes = self._all_fetched_bytes
            await asyncio.sleep(_RETRY_SECONDS / 4)
            progress_at = time.monotonic() if self._all_fetched_bytes > fetched_bytes else progress_at
            self._stage(overdue=step)
            waits.store = time.monotonic() - started
            if not self._tiers.is_loading:
                break
        self._was_backlogged = self._last_source is not None and self._tiers.flights.is_backlogged(self._last_source)
        ahead = self._reason(epoch, purpose)
        return Reason(Priority.DEMAND, purpose, ahead.token, Precedence.DEMAND, ahead.disk_precedence, is_planned=True)

    def passed(self, step: int, epoch: int) -> None:
        """Note that everything due by `step` has been read, release its holds, and prefetch more."""
        for holds in self._holds:
            holds.position = step + 1
        self.needs.passed(step)
        self._admission.passed(step)
        self._sourced = {name: due for name, due in self._sourced.items() if due > step}
        while self._staged and self._staged[0][0] <= step:
            self._staged_bytes -= self._staged.popleft()[1]
        while self._queue and self._queue[0].step <= step:
            self._queue.popleft()
        for old in [old for old in self._reasons if old < epoch]:
            self._fetched_bytes += self._reasons.pop(old).fetched_bytes
        self._stage()

    def is_for(self, source: ObjectSource) -> bool:
        """Whether reads of this source on other connections are likely the ones that it has planned."""
        ours, theirs = self.caller, source.caller
        return source.tenant in self.tenants and (
            ours.meter.account.job == theirs.meter.account.job or ours.client is theirs.client
        )

    def note_read(self, source: ObjectSource, size_bytes: int, served: Usage, waits: Waits) -> None:
        # A scan's reads are not counted as served, and it reads all that it fetches.
        is_scan = not served.served_bytes
        if not source.is_derived:
            self._missed_bytes += size_bytes if is_scan else served.peer_bytes + served.origin_bytes
        waited_seconds = waits.store + waits.disk
        self._hit_bytes = 0 if waited_seconds else self._hit_bytes
        self._lookahead.note_read(size_bytes, waited_seconds, self._was_backlogged, time.monotonic())

    def note_absent(self) -> None:
        """A block that it reads had to be made, so not all of its data is in RAM."""
        self._hit_bytes = 0

    def close(self) -> None:
        self._peers.discard(self)
        self._queue.clear()
        if self._timer:
            self._timer.cancel()
        self._tiers.flights.cancel(list(self._reasons.values()))
        for pool, holds in zip(self._tiers.pools, self._holds, strict=True):
            pool.holds.discard(holds)
        for tenant in self.tenants:
            tenant.epoch_bytes.pop(self, None)
        fetched_bytes = self._all_fetched_bytes
        if self._last_source and fetched_bytes > self._missed_bytes:
            self._last_source.meter("prefetch").add(Usage(unread_bytes=fetched_bytes - self._missed_bytes))

    @property
    def _all_fetched_bytes(self) -> int:
        return self._fetched_bytes + sum(reason.fetched_bytes for reason in self._reasons.values())

    def _has_overdue_runs(self, step: int) -> bool:
        return bool(self._queue) and self._queue[0].step <= step and self._takes_runs(self._queue[0])

    def _reason(self, epoch: int, purpose: str) -> Reason:
        if epoch not in self._reasons:
            ram_holds, disk_holds = self._holds[0], self._holds[-1] if self._tiers.disk else None
            purpose = "prefetch" if purpose == "demand" else purpose
            token = self._tiers.new_token()
            self._reasons[epoch] = Reason(
                Priority.PREFETCH, purpose, token, Precedence.STAGE, Precedence.KEEP, ram_holds, disk_holds
            )
        return self._reasons[epoch]

    def _stage(self, overdue: int = -1) -> None:
        budget_bytes = self.budget_bytes
        while self._queue:
            steps = self._queue[0]
            if isinstance(steps.source, BlockSource) and not steps.has_sources:
                self._queue_sources(steps, steps.source)
                budget_bytes = self.budget_bytes
                continue
            room_bytes = budget_bytes - self._staged_bytes
            if steps.step <= overdue and self._takes_runs(steps):
                room_bytes = steps.reads.total_bytes
            elif room_bytes < min(steps.reads.total_bytes, _SLICE_BYTES, budget_bytes // 4) or room_bytes <= 0:
                return
            now, later = steps.reads.split_at(room_bytes)
            if now.total_bytes > room_bytes + budget_bytes:  # one read larger than the budget: demand streams it
                now = now[:0]
            elif not self._start(steps, now):
                self._timer = self._timer or asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._retry)
                return
            self._staged.append((steps.step, now.total_bytes))
            self._staged_bytes += now.total_bytes
            steps.reads = later
            if not len(later):
                self._queue.popleft()

    def _queue_sources(self, steps: Steps, source: BlockSource) -> None:
        """Queue the source bytes of absent blocks. Call it late, since another rank may make the blocks meanwhile."""
        steps.has_sources, (blocks, until) = True, _blocks_of(steps, steps.reads)
        if not (absent := lengths_of(self._tiers, source, blocks) < 0).any():
            return
        blocks, until = blocks[absent], until[absent]
        self.note_absent()
        names = source.names(blocks)
        reads = source.sources(blocks[[name not in self._sourced for name in names]]).nonempty()
        # Once for as long as it is needed: a block that stays absent is in its maker's own memory.
        self._sourced.update(zip(names, until.tolist(), strict=True))
        if len(reads):
            self._lookahead.note_planned(reads.total_bytes)
            reads = reads.coalesced().cut(self._tiers.flights.max_bytes)
            self._queue.appendleft(Steps(source.parent, steps.epoch, steps.step, reads, None, steps.purpose))

    def _retry(self) -> None:
        self._timer = None
        if self._tiers.flights.is_crowded:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._retry)
        else:
            self._stage()

    def _run_tier(self, steps: Steps) -> Pool | None:
        """The fastest tier that can hold whole runs for as long as they are needed."""
        if steps.runs is not None:
            window_bytes, working_bytes = self._window_bytes * steps.source.tenant.expansion, self._working_bytes
            if not self._holds[0].position:  # the first batch may have shown only some of a mix's datasets
                working_bytes = max(working_bytes, self._epoch_bytes)
            for pool in self._tiers.pools:
                room_bytes = self._tiers.capacity_for(pool, steps.source.tenant) // self._sharers
                if working_bytes <= room_bytes or window_bytes <= room_bytes * WINDOW_SHARE:
                    return pool
        return None

    @property
    def _sharers(self) -> int:
        """Into how many shares the tiers are divided: this plan's, and one for each dataset that others read."""
        busy = {tenant for plan in self._peers if plan._queue or plan._staged for tenant in plan.tenants}
        return len(busy - self.tenants) + 1

    def _takes_runs(self, steps: Steps) -> bool:
        """Whether it fetches whole runs: all of them, or as many as it has room for."""
        has_many_windows = self._epoch_bytes >= MIN_WINDOWS * self._window_bytes and not steps.source.is_derived
        return steps.runs is not None and (has_many_windows or self._run_tier(steps) is not None)

    def _room_for_runs(self, tenant: Tenant) -> int:
        """What is left of this plan's share of both tiers, less the RAM through which samples pass."""
        room_bytes = sum(self._tiers.capacity_for(pool, tenant) for pool in self._tiers.pools)
        share_bytes, ours = (room_bytes - 2 * self.budget_bytes) // self._sharers, [one.id for one in self.tenants]
        for pool in self._tiers.pools:
            segments = pool.segments
            share_bytes -= int(segments.sizes[pool.held() & ~segments.copies & np.isin(segments.tenants, ours)].sum())
        return share_bytes

    def _start(self, steps: Steps, reads: Ranges) -> bool:
        tiers, source, runs = self._tiers, steps.source, steps.runs
        reason, run_tier = self._reason(steps.epoch, steps.purpose), self._run_tier(steps)
        tiers.tenants.note_use(source.tenant, 0, time.time())
        if isinstance(source, BlockSource):
            return self._start_blocks(steps, source, reads, reason, whole=run_tier is tiers.ram.pool)
        found = source.find(tiers.ram.pool, reads)
        until = runs.tags if runs is not None and run_tier is tiers.ram.pool else None
        self._keep(found, reason, until[found.pieces.tags] if until is not None else steps.step)
        if len(holes := found.holes):
            on_disk = tiers.left_on_disk(source, holes)
            holes, self._leaves_on_disk = on_disk.holes if on_disk else holes, on_disk is not None
        self._hit_bytes = 0 if len(holes) else self._hit_bytes + reads.total_bytes
        if not len(holes):
            return True
        if runs is not None and run_tier is None and self._takes_runs(steps):
            return self._start_some_runs(steps, runs, holes, reason)
        if runs is None or run_tier is None:
            return tiers.load(
                source, holes.tagged(steps.step), reason, lambda missing: missing.coalesced(TIGHT_GAP_BYTES)
            )
        # Whole runs come from disk too where they will stay, or where their samples are too small to read singly.
        stays = self._working_bytes <= tiers.capacity_for(tiers.ram.pool, source.tenant)
        if run_tier is tiers.ram.pool and (stays or not tiers.disk or reads.lengths.mean() < SMALL_READ_BYTES):
            whole = runs[holes.tags].coalesced()
            holes = whole if whole.equals(holes) else source.find(run_tier, whole).holes  # a loose file is its own run
            return tiers.load(source, holes, reason, lambda missing: missing.coalesced())
        # Otherwise each read is staged from disk when its turn comes.
        wanted = runs[source.find(tiers.pools[-1], holes).holes.tags]
        if run_tier is not tiers.ram.pool:
            reason.disk_precedence = Precedence.RECYCLE
        return tiers.load(source, holes.tagged(steps.step), reason, lambda missing: wanted.coalesced())

    def _start_some_runs(self, steps: Steps, runs: Ranges, holes: Ranges, reason: Reason) -> bool:
        """Fetch whole only the runs that there is room for, on disk and then in RAM, and single reads of the rest."""
        tiers, source = self._tiers, steps.source
        absent = tiers.missing(source, holes)
        is_admitted = self._admission.admits(source.tenant, runs[absent.tags], self._room_for_runs(source.tenant))
        reason.disk_precedence = Precedence.RECYCLE
        gets = tiers.flights.as_gets(source, tiers.missing(source, runs[absent.tags[is_admitted]].coalesced()), reason)
        if tiers.flights.from_store(source, gets, reason) < len(gets):
            return False
        holes = source.find(tiers.ram.pool, holes).holes.tagged(steps.step)
        return tiers.load(source, holes, reason, lambda missing: missing.coalesced(TIGHT_GAP_BYTES))

    def _start_blocks(self, steps: Steps, source: BlockSource, reads: Ranges, reason: Reason, whole: bool) -> bool:
        """Load cached blocks from disk: whole if RAM can hold them, and otherwise only the ranges that are read."""
        ranges = reads.tagged(steps.step)
        if whole:
            blocks, until = _blocks_of(steps, reads)
            lengths = lengths_of(self._tiers, source, blocks)
            ranges = Ranges(blocks, 0 * blocks, lengths, until)[lengths > 0]
        found = source.find(self._tiers.ram.pool, ranges)
        self._keep(found, reason, found.pieces.tags)
        self._hit_bytes = 0 if len(found.holes) or self._sourced else self._hit_bytes + reads.total_bytes
        return not len(found.holes) or self._tiers.load(source, found.holes, reason, lambda missing: missing)

    def _keep(self, found: Found, reason: Reason, until: Ints | int) -> None:
        """Hold the RAM hits that are passing through. Holding settled ones too would hold everything."""
        pool = self._tiers.ram.pool
        slots = found.extents["address"] // pool.stride
        staged = (tokens_in(found.extents["mark"]) == reason.token) | pool.held()[slots]
        if staged.any():
            np.maximum.at(self._holds[0].until, slots[staged], until if isinstance(until, int) else until[staged])
