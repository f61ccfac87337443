"""Prefetch for a framework's own loader, which takes indices from us and reads them in its workers."""

from collections import deque
from collections.abc import Iterator

from tiercache._datasets.base import SampleSource
from tiercache._loader.planner import Chunk, Planner
from tiercache._order.order import Block

_MAX_LAG_CHUNKS = 256


class Prefetcher:
    """Yields `blocks` in parts, and announces each part to the daemon well before it is yielded."""

    def __init__(
        self,
        source: SampleSource,
        blocks: Iterator[Block],
        steps: int,
        window_bytes: int,
        epoch_bytes: int,
        job: str | None,
        seed: int | None = None,
    ) -> None:
        self._stream = source.cache.client.stream(job) if source.cache else None
        if self._stream:
            self._stream.begin(window_bytes)
        self._planner = Planner(source, self._stream, blocks, steps, epoch_bytes, looks_up=True, seed=seed)
        self._handed: deque[Chunk] = deque()
        self._handed_bytes = 0

    @property
    def is_idle(self) -> bool:
        """Whether the daemon has found that nothing needs staging."""
        return not self._planner.lookahead_bytes

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> Block:
        chunk = self._planner.peek()
        if chunk is None:
            raise StopIteration
        self._planner.pop()
        if self._stream:
            # Workers read an index some batches after it is handed out, so its bytes are kept a while longer.
            # By the time an epoch begins, they have read all of the last.
            while self._handed and (
                self._handed_bytes > self._planner.lookahead_bytes // 2
                or len(self._handed) > _MAX_LAG_CHUNKS
                or self._handed[0].block.epoch < chunk.block.epoch
            ):
                old = self._handed.popleft()
                self._handed_bytes -= old.size_bytes
                self._stream.passed(chunk.block.epoch, old.step)
            self._handed.append(chunk)
            self._handed_bytes += chunk.size_bytes
            self._stream.ask()
        return chunk.block
