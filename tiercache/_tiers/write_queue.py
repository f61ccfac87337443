"""The writes that wait for the disk tier, which takes them in order and in batches. No I/O."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from tiercache._base.units import MIB
from tiercache._tiers.pool import Space
from tiercache._tiers.tenants import Tenant

_BATCH_SECONDS = 0.005
_BATCH_EXTENTS = 1024
_BATCH_BYTES = 16 * MIB  # an index that is being stored waits for one batch


@dataclass(slots=True)
class DiskWrite:
    """Bytes on their way into `space`. `done` is called when `views` are no longer needed."""

    key: bytes
    space: Space
    views: Sequence[memoryview]
    tenant: Tenant
    mark: int
    name: bytes = b""
    """Its object's entry in the segment's list of names."""
    done: Callable[[], None] | None = None
    queued_at: float = field(default_factory=time.monotonic)


class WriteQueue:
    """Passes writes to `write_batch`, one batch at a time. A batch that is not full waits a moment for more."""

    def __init__(self, write_batch: Callable[[list[DiskWrite]], Awaitable[None]], backlog_bytes: int) -> None:
        self._write_batch = write_batch
        self.room_bytes = backlog_bytes
        """What the queued writes leave of `backlog_bytes`."""
        self._writes: list[DiskWrite] = []
        self._flusher: asyncio.Task[None] | None = None

    def add(self, writes: Sequence[DiskWrite]) -> None:
        self._writes += writes
        self.room_bytes -= sum(write.space.length for write in writes)
        if self._flusher is None:
            self._flusher = asyncio.create_task(self._flush())

    async def flushed(self) -> None:
        """Wait for the writes that are queued or under way now."""
        if self._flusher:
            done = asyncio.Event()
            self._writes.append(DiskWrite(b"", Space(-1, 0, 0, 0), (), Tenant("", 0), 0, done=done.set))
            await done.wait()

    async def _flush(self) -> None:
        try:
            while self._writes:
                if self._batch_length() == len(self._writes):
                    await asyncio.sleep(_BATCH_SECONDS)
                count = self._batch_length()
                batch, self._writes = self._writes[:count], self._writes[count:]
                await self._write_batch([write for write in batch if write.views])
                for write in batch:
                    self.room_bytes += write.space.length
                    if write.done:
                        write.done()
        finally:
            self._flusher = None

    def _batch_length(self) -> int:
        sizes = itertools.accumulate(write.space.length for write in self._writes[:_BATCH_EXTENTS])
        return max(1, sum(size_bytes <= _BATCH_BYTES for size_bytes in sizes))
