"""Announcing a loader's reads to the daemon ahead of time, so that the daemon can prefetch them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from tiercache._base.units import MIB
from tiercache._client.stream import Expected, Stream
from tiercache._datasets.base import SampleSource
from tiercache._datasets.mixing import Mix
from tiercache._loader.user_dataset import GUESSED_READ_BYTES
from tiercache._order import seeding
from tiercache._order.order import Block, joined

_FIRST_AHEAD_BYTES = 4 * MIB  # whatever else is fetched at first delays the first batch
CHUNK_BYTES = 16 * MIB
_RESIDENT_CHUNK_BYTES = 32 * MIB  # more would outgrow the freed memory that the allocator keeps
CHUNK_SAMPLES = 4096
_LOOKUP_BYTES, _LOOKUP_SAMPLES = 256 * MIB, 16384
_MOST_LOOKUP_SCALE = 8
_MAX_AHEAD_SAMPLES = 1 << 17
_MAX_AHEAD_CHUNKS = 1024
NEVER_STEP = 1 << 40


@dataclass(slots=True)
class Chunk:
    """Batches that are planned and read together. `step` is the last one's, counted across epochs."""

    block: Block
    step: int
    size_bytes: int
    is_lookup: bool = False
    """Whether it is cached, and too large to copy at once."""
    seed: int | None = None


class Planner:
    """Cuts `blocks` into chunks, and announces each to `stream` well before handing it out.

    With `looks_up`, its reader copies data that is all cached only later, and so takes larger chunks of that.
    `seed` is the loader's, for samples whose ranges depend on it.
    """

    def __init__(
        self,
        source: SampleSource,
        stream: Stream | None,
        blocks: Iterator[Block],
        steps: int,
        epoch_bytes: int,
        looks_up: bool = False,
        seed: int | None = None,
    ) -> None:
        self._looks_up, self._seed = looks_up, seed
        self._source, self._stream, self._blocks = source, stream, blocks
        self._steps, self._epoch_bytes = steps, epoch_bytes
        self._block: Block | None = None
        self._chunks: deque[Chunk] = deque()
        self._ahead_bytes = self._ahead_samples = self._sample_bytes = 0
        self._batches = 0
        # A lookup has a message for each source of a mix.
        self._lookup_scale = min(_MOST_LOOKUP_SCALE, len(source.parts())) if isinstance(source, Mix) else 1
        self._loadable_samples = _RESIDENT_CHUNK_BYTES // max(1, source.loaded_bytes())

    @property
    def lookahead_bytes(self) -> int:
        """How far ahead reads are announced, as the daemon has asked. Nothing is announced while this is 0."""
        said = self._stream.lookahead_bytes if self._stream else 0
        return _FIRST_AHEAD_BYTES if said is None else said

    def peek(self) -> Chunk | None:
        """The next chunk, with the plan topped up behind it. The daemon hears of it with the next call."""
        wanted_bytes = self.lookahead_bytes * 5 // 4
        while not self._chunks or (
            self._ahead_bytes - self._chunks[0].size_bytes < wanted_bytes
            and self._ahead_samples < _MAX_AHEAD_SAMPLES
            and len(self._chunks) < _MAX_AHEAD_CHUNKS
            and self._chunks[-1].block.epoch <= self._chunks[0].block.epoch + 1
        ):
            if not self._plan_one():
                break
        if len(self._chunks) > 1 and self._looks_up and self._lookup_scale > 1 and not wanted_bytes:
            self._join_first_chunks()
        return self._chunks[0] if self._chunks else None

    def _join_first_chunks(self) -> None:
        """Make one lookup of the small chunks that were announced before the data proved to be cached."""
        first = self._chunks[0].block
        shape = first.epoch, first.indices.shape[1]
        alike = list(takewhile(lambda one: (one.block.epoch, one.block.indices.shape[1]) == shape, self._chunks))
        block, size_bytes = joined([one.block for one in alike]), sum(self._chunks.popleft().size_bytes for _ in alike)
        self._chunks.appendleft(Chunk(block, alike[-1].step, size_bytes, True, self._seed))
        self._batches = len(block)

    def pop(self) -> None:
        chunk = self._chunks.popleft()
        self._ahead_bytes -= chunk.size_bytes
        self._ahead_samples -= chunk.block.indices.size

    def _plan_one(self) -> bool:
        if not self._block:
            self._block = next(self._blocks, None)
            if self._block is None:
                return False
        is_lookup = self._looks_up and not self.lookahead_bytes
        self._batches = self._next_batches(self._block.indices.shape[1], is_lookup)
        block = self._block.part(0, self._batches)
        self._block = self._block.part(len(block), len(self._block))
        step = block.epoch * self._steps + block.step + len(block) - 1
        with seeding.of_block(self._seed, block):
            chunk = Chunk(block, step, self._announce(block, step), is_lookup, self._seed)
        self._chunks.append(chunk)
        self._ahead_bytes += chunk.size_bytes
        self._ahead_samples += block.indices.size
        self._sample_bytes = chunk.size_bytes // max(1, block.indices.size)
        return True

    def _next_batches(self, width: int, is_lookup: bool) -> int:
        """The first batch comes alone, and so soonest. Later ones share a message, which costs as much as a batch."""
        most_bytes, samples = min(CHUNK_BYTES, self.lookahead_bytes // 2) or _RESIDENT_CHUNK_BYTES, CHUNK_SAMPLES
        growth = 1 + self._lookup_scale if is_lookup else 2
        if is_lookup:
            most_bytes, samples = _LOOKUP_BYTES * self._lookup_scale, _LOOKUP_SAMPLES * self._lookup_scale
        samples = min(samples, most_bytes // max(1, self._sample_bytes), self._loadable_samples)
        return max(1, min(growth * self._batches, samples // max(1, width)))

    def _announce(self, block: Block, step: int) -> int:
        if self._stream is None or not self.lookahead_bytes:
            return block.indices.size * self._sample_bytes
        size_bytes, runs = 0, None if block.runs is None else block.runs.reshape(3, -1)
        for located in self._source.locate(block.indices.reshape(-1), block.run_ends()):
            wanted, ranges, their_runs = located.wanted, located.wanted.ranges, located.runs
            positions = ranges.tags
            if derived := located.blocks:
                wanted, positions, their_runs = derived.wanted, positions[derived.anchors], derived.wanted.ranges
                size_bytes += derived.size_bytes
            else:
                size_bytes += int(np.where(ranges.lengths < 0, GUESSED_READ_BYTES, ranges.lengths).sum())
            if their_runs is None or (runs is None and (derived or located.runs is None)):
                their_runs = None
            elif runs is None:  # the source gave runs that the order knows nothing of, so any step may need them
                their_runs = their_runs.tagged((block.epoch + 1) * self._steps or NEVER_STEP)
            else:
                their_runs = their_runs.tagged(np.maximum(block.epoch * self._steps + runs[2, positions], step))
            self._stream.expect(Expected(wanted, block.epoch, step, their_runs, self._epoch_bytes))
            if derived and self._stream.lookahead_bytes is None:
                self._stream.ask()  # a chunk needs all of its blocks at once, so its size must suit the cache
        return size_bytes
