"""Noticing a framework that divides a sampler's indices among ranks, which would lose samples if we did so too.

Accelerate and Lightning wrap a sampler without telling it, so the sampler looks for their wrappers among its callers.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from tiercache._base.ranges import Flags, Ints

_LIGHTNING_MODULES = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")


@dataclass(frozen=True)
class Sharding:
    """How a framework divides what it draws from a sampler.

    `shard` is Accelerate's `BatchSamplerShard`, where that does the dividing. With `is_dispatched`, rank 0 reads
    every sample and sends the others their batches. `epoch` is the count of Accelerate's data loader.
    """

    is_lightning: bool = False
    is_dispatched: bool = False
    shard: Any = None
    epoch: int | None = None

    @property
    def cycle(self) -> int:
        """The number of indices after which every rank has had its turn, or 1 where that is not known."""
        if self.shard is None or not isinstance(self.shard.batch_sampler, BatchSampler):
            return 1
        return int(self.shard.batch_size * (1 if self.shard.split_batches else self.shard.num_processes))

    def reads_indices(self, positions: Ints) -> Flags:
        """Return whether this rank reads the indices that a sampler yields at these positions."""
        if (cycle := self.cycle) == 1:
            return np.ones(len(positions), bool)
        is_read: Flags = positions % cycle * self.shard.num_processes // cycle == self.shard.process_index
        return is_read

    def part_of_batch(self, position: int, indices: list[int]) -> list[int]:
        """Return what this rank reads of the batch that a batch sampler yields at this position."""
        if self.shard is None:
            return indices
        rank, world_size = self.shard.process_index, self.shard.num_processes
        if not self.shard.split_batches:
            return indices if position % world_size == rank else []
        size = self.shard.batch_size // world_size
        return indices[rank * size : (rank + 1) * size]


def sharding_of_caller(counts_one_rank: bool = False) -> Sharding | None:
    """Return how the framework that is calling, if there is one, divides the samples among several ranks.

    With `counts_one_rank`, Accelerate on one process counts too, as a rank 0 that reads every sample.
    """
    callers: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in ("accelerate.data_loader", *_LIGHTNING_MODULES):
            caller = frame.f_locals.get("self")
            callers.setdefault(type(caller).__name__, caller)
    if "_DatasetSamplerWrapper" in callers:
        return Sharding(is_lightning=True)
    epoch = getattr(callers.get("DataLoaderShard", callers.get("DataLoaderDispatcher")), "iteration", None)
    alone = Sharding(is_dispatched=True, epoch=epoch) if counts_one_rank and epoch is not None else None
    if "DataLoaderDispatcher" in callers:
        return Sharding(is_dispatched=True, epoch=epoch) if _dispatches(callers["DataLoaderDispatcher"]) else alone
    if getattr(callers.get("BatchSamplerShard"), "num_processes", 1) > 1:
        return Sharding(shard=callers["BatchSamplerShard"], epoch=epoch)
    return Sharding(epoch=epoch) if getattr(callers.get("IterableDatasetShard"), "num_processes", 1) > 1 else alone


def _dispatches(dispatcher: Any) -> bool:
    """A dispatcher that is still being made has no state yet, and may already draw indices."""
    return "state" not in vars(dispatcher) or dispatcher.state.num_processes > 1
