"""Our order, with the daemon's prefetch, for a stock `DataLoader`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch.utils import data as torch_data

from tiercache._data.arguments import whole_number
from tiercache._data.loading.prefetching import Prefetcher
from tiercache._data.loading.schedule import parse_state
from tiercache.errors import StateError
from tiercache_adapters.torch._ranks import Distributed


class Sampler(Distributed, torch_data.Sampler[int]):
    """The `Loader`'s order, as indices. Give the `DataLoader` the same `batch_size`.

    Ranks are kept even by repeating samples, as `DistributedSampler` does, and nothing flags those.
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
        self._passes = 0
        self._is_running = False
        self._next_epoch: int | None = None
        self._prefetcher: Prefetcher | None = None
        self._prefetcher_key: object = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prefetcher": None, "_prefetcher_key": None}

    def __len__(self) -> int:
        return self._settled().order.samples

    def __iter__(self) -> Iterator[int]:
        return _Pass(self)

    def _begin_pass(self) -> None:
        schedule, self._is_running = self._settled(), False
        if self._next_epoch is not None:
            self.set_epoch(self._next_epoch)
        if schedule.has_delivered:
            self._offset = 0
        schedule.begin_pass()

    def _indices(self) -> Iterator[int]:
        """The rest of the epoch, until another pass begins."""
        schedule = self._settled()
        order = schedule.order
        self._passes = this_pass = self._passes + 1
        if self._prefetcher is None or self._prefetcher_key != (order, schedule.place):
            blocks = schedule.blocks()
            self._prefetcher = Prefetcher(
                self._source, blocks, order.steps, order.window_bytes, schedule.epoch_bytes, self._job
            )
        prefetcher, self._prefetcher_key, self._is_running = self._prefetcher, None, schedule.has_next
        while self._is_running:
            for batch in next(prefetcher).indices.tolist():
                for index in batch[self._offset :]:
                    self._offset, schedule.has_delivered = (self._offset + 1) % len(batch), True
                    if not self._offset:
                        schedule.note_delivery()
                    if not schedule.has_next:  # its plan already has the start of the next epoch
                        self._prefetcher_key, self._is_running = (order, schedule.place), False
                    yield index
                    if self._passes != this_pass:
                        return

    def set_epoch(self, epoch: int) -> None:
        """A pass that is under way goes on: trainers call this after the workers have taken their first indices."""
        schedule, epoch = self._settled(), whole_number(epoch, "epoch", 0)
        self._next_epoch = epoch if self._is_running else None
        if not self._is_running:
            if epoch != schedule.epoch or schedule.has_delivered:
                self._offset = 0
                schedule.restart(epoch)
            schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last index handed out. torchdata's `StatefulDataLoader` saves it at the right time."""
        return super().state_dict() | {"offset": self._offset, "world_size": self._schedule.order.ranks.world_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, order = parse_state(state).position, self._settled().order
        offset = state.get("offset", 0)
        if offset and state.get("world_size") != order.ranks.world_size:
            raise StateError(
                "the state was saved within a batch, so it fits only its own number of ranks: "
                "give the Sampler and the DataLoader the same batch_size"
            )
        left = order.samples - position // order.global_batch * order.batch_size
        if offset and not (isinstance(offset, int) and 0 < offset < min(order.batch_size, left)):
            raise StateError(f"the sampler state is damaged (offset {offset!r}): use an earlier checkpoint")
        super().load_state_dict(state)
        self._offset, self._is_running, self._next_epoch = offset, False, None
        self._passes += 1


class _Pass(Iterator[int]):
    """It begins with its first index, since a `DataLoader` makes iterators that it never reads.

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
