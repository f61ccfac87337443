"""Batches on their way to the consumer."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tiercache._base.ranges import Flags
from tiercache._loader.batches import Batch
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.reader import Loaded


@dataclass(slots=True)
class Delivery:
    """One batch, and the times by which its stages were done."""

    read_at: float
    store_share: float = 0.0
    disk_share: float = 0.0
    decoded_at: float = 0.0
    samples: int = 0
    skipped: list[Exception] = field(default_factory=list)
    pixel_reads: tuple[int, int] = (0, 0)
    valid: Flags | None = None
    sources: Sequence[str] = ()
    sent: Any = None
    error: BaseException | None = None
    is_done: bool = False

    @classmethod
    def of(cls, loaded: Loaded) -> "Delivery":
        return cls(loaded.read_at, loaded.store_share, loaded.disk_share)

    def finish(self, pipeline: Pipeline, batch: Batch, caught: type[BaseException] = BaseException) -> None:
        """Collate and send the batch. An error of the `caught` kind is kept for the consumer."""
        try:
            if self.error is None:
                made = batch.finish()
                self.decoded_at = time.monotonic() if pipeline.has_work else self.read_at
                self.samples, self.skipped, self.pixel_reads = batch.samples, batch.skipped, batch.pixel_reads
                self.valid, self.sources = batch.valid, batch.sources
                self.sent = pipeline.framework.deliver(made, batch.device_seeds)
                if pipeline.framework.computes_in_delivery:
                    self.decoded_at = time.monotonic()
        except caught as error:
            self.error = error
        self.is_done = True

    def fail(self, error: BaseException) -> None:
        self.error, self.is_done = error, True
