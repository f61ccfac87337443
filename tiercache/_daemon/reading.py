"""One connection's tables, reads and plan."""

import time
from dataclasses import replace

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges
from tiercache._cost.usage import Counting, Usage
from tiercache._daemon.link import Link
from tiercache._engine.activity import CurrentWait
from tiercache._engine.context import BlockSource, Caller, ObjectSource, Waits
from tiercache._engine.engine import Engine
from tiercache._engine.lookahead import Lookahead
from tiercache._engine.plans import Plan, Steps
from tiercache._engine.reads import Part, Reader
from tiercache._engine.reasons import Reason
from tiercache._fetch.limiter import Priority
from tiercache._protocol import messages, replies
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.tenants import UNPLANNED
from tiercache.errors import TiercacheError

_EARLIER_TOKENS = 16


async def lend(link: Link, lengths: bytes, part: Part, progress: replies.Progress | None = None) -> None:
    """Send the client locations in RAM, and return once it has released them or lost its connection."""
    pieces = messages.pack(part.positions, part.addresses, part.lengths)
    link.send(replies.Pieces(pieces, part.last, lengths, progress))
    if not isinstance((await link.receive())[0], messages.Release):
        link.close()


class Reading:
    def __init__(self, engine: Engine, link: Link, caller: Caller, current: CurrentWait) -> None:
        self._engine, self._link, self._caller = engine, link, caller
        self.tables: dict[int, ObjectSource] = {}
        self._plan: Plan | None = None
        self.current = current

    async def open(self, request: messages.Open, fd: int) -> None:
        file = self._engine.metadata_store.scratch.mapped(fd, request.dataset)
        source = await self._engine.source(
            ObjectTable.load(file.arrays), request.dataset, self._caller, request.size_bytes
        )
        if "derived.names" in file.arrays:
            source = BlockSource(source, file)
        elif not self._engine.is_embedded:
            self._engine.datasets.note_opened(source, file)
        self.tables[request.table] = source

    def close(self) -> None:
        self.end()
        self.tables.clear()

    def table(self, number: int) -> ObjectSource:
        if number not in self.tables:
            raise messages.ProtocolError(f"table {number} was never opened")
        return self.tables[number]

    async def resolve(self, target: messages.Target) -> tuple[ObjectSource, Ranges]:
        ranges, describe = Ranges.of(*messages.unpack(target.ranges, 3)), self._engine.catalog.describe
        if target.table:
            source = self.table(target.table)
        else:
            with self.current.on("store"):
                objects = target.objects or [seen.info for seen in await describe(target.urls or [], self._caller)]
            if len(ranges) and not 0 <= ranges.rows.min() <= ranges.rows.max() < len(objects):
                raise messages.ProtocolError("a range names no object")
            source, rows = await self._engine.loose_source(objects, UNPLANNED, self._caller)
            ranges.rows = rows[ranges.rows]
            if target.urls:
                sizes = source.table.sizes[ranges.rows]
                ranges.offsets = np.minimum(ranges.offsets, sizes)
                left = sizes - ranges.offsets
                ranges.lengths = np.where(ranges.lengths < 0, left, np.minimum(ranges.lengths, left))
        source.check(ranges)
        return source, ranges

    async def read(self, request: messages.Read) -> None:
        source, ranges = await self.resolve(request.target)
        lengths = messages.pack(ranges.lengths) if request.target.urls else b""
        purpose, plan = "indexing" if request.indexing else "demand", self._plan
        served, waits = Usage(), Waits()

        async def lend_part(part: Part) -> None:
            progress = None
            if part.last:
                for planner in planners:
                    planner.note_read(source, ranges.total_bytes, served, waits)
                for caller in [self._caller] if request.is_metered else [planner.caller for planner in planners]:
                    caller.waits.store += waits.store
                    caller.waits.disk += waits.disk + waits.own_disk
                    if caller is not self._caller:
                        caller.meter.tally.add(served)
                progress = self.progress() if request.step >= 0 or request.is_metered else None
            await lend(self._link, lengths, part, progress)

        reader = Reader(lend_part, self._link.close, waits, served, counting=request.counting, current=self.current)
        if request.target.table:
            reader.read_disk = self._have_read
        if plan and request.step >= 0:
            with self.current.on("store"):
                reason, planners = await plan.demand(request.epoch, request.step, purpose, waits), [plan]
            if waits.store:  # it waited for room, which a frozen client may have
                self._engine.reads.revoke_stale_leases()
            is_unannounced = request.step > plan.last_step and not request.indexing
            if request.counting is Counting.REPEATED or (request.counting is Counting.SERVED and is_unannounced):
                # It was thought to be cached, and has no runs. So it brings its neighbours, if all of them are wanted.
                reason.is_planned = source.tenant.working_bytes < source.tenant.size_bytes
        else:
            reason = Reason(Priority.DEMAND, purpose, self._engine.tiers.new_token(), Precedence.DEMAND)
            # A sampler may have planned this read on another connection, and a prefetched miss is a miss.
            planners = [other for other in self._engine.plans if other.is_for(source)]
            reader.tokens = tuple(token for other in planners for token in other.tokens)
            reader.tokens += self._earlier_tokens(source, request, reason)
        reason.is_exact = request.is_exact
        if request.counting is Counting.ELSEWHERE:
            served.add(Usage(origin_bytes=ranges.total_bytes, origin_reads=len(ranges)))
            source.meter("demand").add(served)
            ranges = ranges[:0]
        try:
            await self._engine.reads.read(source, ranges, reason, reader)
        except BaseException:
            self._engine.tiers.flights.cancel([reason])
            raise

    async def _have_read(self, directory_fd: int, positions: Ints, table: Ints) -> bool:
        self._link.send(replies.Pieces(messages.pack(positions, *table), False, on_disk=True), directory_fd)
        if not isinstance(answer := (await self._link.receive())[0], messages.Release):
            raise messages.ProtocolError("pieces must be answered by Release")
        return not answer.has_failed

    def _earlier_tokens(self, source: ObjectSource, request: messages.Read, reason: Reason) -> tuple[int, ...]:
        """Return the tokens of the unplanned reads of a block's source, so that with the block they are one miss."""
        client = self._caller.client
        if source.is_derived and request.counting is not Counting.UNCOUNTED:
            tokens, client.source_tokens = client.source_tokens, []
            return tuple(tokens)
        if request.counting is Counting.UNCOUNTED and not (source.is_derived or request.indexing):
            client.source_tokens = [*client.source_tokens[-_EARLIER_TOKENS:], reason.token]
        return ()

    def begin(self, request: messages.Begin) -> None:
        self.end()
        lookahead = Lookahead(time.monotonic(), request.is_scan)
        self._plan = Plan(self._engine.tiers, self._engine.plans, request.window_bytes, lookahead, self._caller)

    async def expect(self, request: messages.Expect) -> None:
        try:
            source, reads = await self.resolve(request.target)
            runs = Ranges(*messages.unpack(request.runs, 4)) if request.runs else None
            if runs is not None:
                if len(runs) != len(reads):
                    raise messages.ProtocolError("each read needs one run")
                runs = replace(runs, rows=reads.rows)
                source.check(runs)
        except TiercacheError:
            return  # the read itself will meet the same error, and has someone to tell
        if self._plan:
            purpose = "indexing" if request.indexing else "demand"
            steps = Steps(source, request.epoch, request.step, reads.nonempty(), runs, purpose)
            self._plan.add(steps, request.epoch_bytes)

    def advance(self, request: messages.Advance) -> None:
        if self._plan:
            self._plan.passed(request.step, request.epoch)

    def end(self) -> None:
        if self._plan:
            self._plan.close()
            self._plan = None

    def progress(self) -> replies.Progress:
        lookahead_bytes = self._plan.budget_bytes if self._plan and not self._plan.is_resident else 0
        tally, waits = self._caller.meter.tally, self._caller.waits
        return replies.Progress(tally, waits.store, waits.disk, lookahead_bytes)
