"""Our order, with the daemon's prefetch, for a stock `DataLoader`."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from torch.utils import data as torch_data

from tiercache._base.arguments import whole_number
from tiercache._datasets.base import SampleSource
from tiercache._loader.prefetching import Prefetcher
from tiercache._loader.room import check_room
from tiercache._loader.schedule import Schedule
from tiercache._loader.state import parse_state
from tiercache._order import seeding
from tiercache._order.order import Block
from tiercache.errors import ConfigError, StateError
from tiercache_adapters.torch._ranks import Distributed, group
from tiercache_adapters.torch._sharding import Sharding, sharding_of_caller


def _batches(source: SampleSource, schedule: Schedule, sharding: Sharding, job: str | None) -> Iterator[list[int]]:
    """Yield every batch from the schedule's place on, and prefetch the part of each that this rank will read."""
    order, rows, is_seeded = schedule.order, deque[list[int]](), source.is_seeded()
    is_regular = sharding.cycle > 1 and order.batch_size % sharding.cycle == 0

    def own_part(block: Block) -> Block:
        if is_seeded:
            seeds = seeding.sample_seeds(order.seed, block.epoch, block.indices, block.repeats)
            rows.extend(map(seeding.seeded, block.indices.tolist(), seeds.reshape(block.indices.shape)))
        else:
            rows.extend(block.indices.tolist())
        own = np.flatnonzero(sharding.reads_indices(np.arange(block.indices.shape[1])))
        if not (is_regular and len(own)):
            return block
        return block.at(slice(None), own, block.step)

    check_room(source, order)
    epoch_bytes = schedule.epoch_bytes // (sharding.shard.num_processes if is_regular else 1)
    blocks = map(own_part, schedule.blocks())
    for block in Prefetcher(
        source, blocks, order.steps, order.window_bytes, epoch_bytes, job, order.seed if is_seeded else None
    ):
        for _ in range(len(block)):
            yield rows.popleft()


class Sampler(Distributed, torch_data.Sampler[int]):
    """A sampler for a stock `DataLoader`, which yields the `Loader`'s order as indices and prefetches those samples.

    Its arguments are as in `tiercache_adapters.numpy.Loader`. Give the `DataLoader` the same `batch_size`.
    Ranks are kept even by repeating samples, as `DistributedSampler` does, and nothing flags those.
    Once Accelerate has prepared the `DataLoader`, it yields all ranks' batches, for Accelerate to divide.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 64,
        *,
        shuffle: bool | Literal["full"] = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        job: str | None = None,
    ) -> None:
        super().__init__(data, batch_size, shuffle, seed, drop_last, None, rank, world_size, job)
        self._offset = 0
        self._passes = self._loads = 0
        self._is_running = False
        self._next_epoch: int | None = None
        self._batches: Iterator[list[int]] | None = None
        self._batches_key: object = None
        self._has_told_a_ranks_length = False
        self._has_checked_order = rank is None and world_size is None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_batches": None, "_batches_key": None}

    def __len__(self) -> int:
        self._make_way(sharding_of_caller())
        self._has_told_a_ranks_length |= self._divides_the_job
        return self.present_schedule().order.samples

    def __iter__(self) -> Iterator[int]:
        return _IndexPass(self)

    def _make_way(self, sharding: Sharding | None) -> None:
        """Leave the division among ranks to a framework that makes its own, or refuse."""
        if sharding is None or not self._divides_the_job:
            return
        if sharding.is_lightning:
            raise ConfigError(
                "Lightning would divide this Sampler's samples among the ranks a second time, and lose most of them: "
                "write Trainer(use_distributed_sampler=False)"
            )
        schedule = self.settled_schedule()
        if self._has_told_a_ranks_length:
            raise ConfigError(
                "len() of this Sampler or its DataLoader was taken before accelerator.prepare, and gave one rank's "
                "share, where Accelerate's learning rate schedules expect all ranks': "
                f"write Sampler(data, {schedule.order.global_batch}, rank=0, world_size=1)"
            )
        schedule.join_ranks()
        self._is_settled = True

    def _begin_pass(self) -> None:
        self._make_way(sharding := sharding_of_caller())
        schedule, self._is_running = self._with_present_samples(), False
        if sharding and not (self._has_checked_order or sharding.is_dispatched) and schedule.order.shuffle and group():
            self._check_agreement(self._shared_facts())
            self._has_checked_order = True
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)
        elif sharding and sharding.epoch and not schedule.is_placed:
            self.set_epoch(sharding.epoch)  # a loader that skips batches, to resume, does not pass its epoch on
        if schedule.has_delivered:
            self._offset = 0
        schedule.begin_pass()

    def _indices(self) -> Iterator[int]:
        """The rest of the epoch, until another pass begins."""
        self._make_way(sharding := sharding_of_caller())
        schedule = self.settled_schedule()
        order = schedule.order
        self._passes = this_pass = self._passes + 1
        if self._batches is None or self._batches_key != (order, schedule.place):
            self._batches = _batches(self._source, schedule, sharding or Sharding(), self._job)
        batches, self._batches_key, self._is_running = self._batches, None, schedule.has_next
        while self._is_running:
            batch = next(batches)
            for index in batch[self._offset :]:
                self._offset, schedule.has_delivered = (self._offset + 1) % len(batch), True
                if not self._offset:
                    schedule.note_delivery()
                if not schedule.has_next:  # its plan already has the start of the next epoch
                    self._batches_key, self._is_running = (order, schedule.place), False
                has_more, loads = schedule.has_next, self._loads
                yield index
                if self._loads != loads or (self._passes != this_pass and not has_more):
                    return
                if self._passes != this_pass:
                    raise self._superseded()

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. A pass that a `DataLoader`'s workers have begun goes on."""
        schedule, epoch = self.settled_schedule(), whole_number(epoch, "epoch", 0)
        self._next_epoch = epoch if self._is_running else None
        if not self._is_running:
            if epoch != schedule.epoch or schedule.has_delivered:
                self._offset = 0
                schedule.restart(epoch)
            schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last index yielded. torchdata's `StatefulDataLoader` calls it for you."""
        return super().state_dict() | {"offset": self._offset, "world_size": self._schedule.order.ranks.world_size}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        saved, schedule = parse_state(state), self._with_present_samples()
        offset, order = state.get("offset", 0), schedule.order
        is_changed = not strict and any(state[name] != value for name, value in schedule.facts().items())
        if offset and (is_changed or state.get("world_size") != order.ranks.world_size):
            raise StateError(
                "the state was saved within a batch, so it fits only its own number of ranks, and an unchanged run: "
                "give the Sampler and the DataLoader the same batch_size"
            )
        left = -(-(saved.samples - saved.position) // order.ranks.world_size)
        if offset and not (isinstance(offset, int) and 0 < offset < min(order.batch_size, left)):
            raise StateError(f"the sampler state is damaged (offset {offset!r}): use an earlier checkpoint")
        super().load_state_dict(state, strict)
        self._offset, self._is_running, self._next_epoch = offset, False, None
        self._loads += 1


class _IndexPass(Iterator[int]):
    """One pass of a sampler. It begins at the first `next`, since a `DataLoader` makes iterators that it never reads.

    A `StatefulDataLoader` saves it too. Restored, it is the rest of that pass, even if that is nothing.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._indices: Iterator[int] | None = None

    def __next__(self) -> int:
        if self._indices is None:
            self._sampler._begin_pass()
            self._indices = self._sampler._indices()
        return next(self._indices)

    def state_dict(self) -> dict[str, Any]:
        if self._indices is None:
            self._sampler._begin_pass()
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        self._indices = self._sampler._indices()
