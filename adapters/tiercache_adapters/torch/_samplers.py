"""Samplers that give a stock `DataLoader` the daemon's prefetch."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from torch.utils import data as torch_data

from tiercache._data.base import checked_indices
from tiercache._data.loading.foreign import source_of
from tiercache._data.loading.prefetching import Prefetcher
from tiercache._data.order.order import Block
from tiercache.errors import ConfigError
from tiercache_adapters.torch._ranks import Distributed

_GROUP_INDICES = 64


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
        self._is_spent = False
        self._prefetcher: Prefetcher | None = None
        self._prefetcher_key: object = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prefetcher": None, "_prefetcher_key": None}

    def __len__(self) -> int:
        return self._settled().order.samples

    def __iter__(self) -> Iterator[int]:
        # A StatefulDataLoader that was saved at an epoch's end asks for the empty rest of it, then anew.
        is_spent, self._is_spent = self._is_spent, False
        return iter(()) if is_spent else self._indices()

    def _indices(self) -> Iterator[int]:
        schedule = self._settled()
        if schedule.has_delivered:
            self._offset = 0
        schedule.begin_pass()
        order = schedule.order
        if self._prefetcher is None or self._prefetcher_key != (order, schedule.place):
            blocks = schedule.blocks()
            self._prefetcher = Prefetcher(
                self._source, blocks, order.steps, order.window_bytes, schedule.epoch_bytes, self._job
            )
        prefetcher, self._prefetcher_key = self._prefetcher, None
        while schedule.has_next:
            for batch in next(prefetcher).indices.tolist():
                for index in batch[self._offset :]:
                    self._offset, schedule.has_delivered = (self._offset + 1) % len(batch), True
                    if not self._offset:
                        schedule.note_delivery()
                    if not schedule.has_next:  # its plan already has the start of the next epoch
                        self._prefetcher_key = order, schedule.place
                    yield index

    def set_epoch(self, epoch: int) -> None:
        schedule = self._settled()
        if epoch != schedule.epoch or schedule.has_delivered:
            self._offset, self._is_spent = 0, False
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last index handed out. torchdata's `StatefulDataLoader` saves it at the right time."""
        return super().state_dict() | {"offset": self._offset}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._offset, self._is_spent = int(state.get("offset", 0)), not self._schedule.has_next


class PrefetchSampler(torch_data.Sampler[Any]):
    """Wraps a sampler or a batch sampler over `data`, and yields the same. It draws from it ahead of time.

    Other attributes, such as `set_epoch`, are the wrapped sampler's.
    """

    def __init__(self, data: Any, sampler: Iterable[Any], *, job: str | None = None) -> None:
        self._source, self.sampler, self._job = source_of(data), sampler, job
        if self._source._cache is None:
            raise ConfigError(
                f"{data!r} does not say what it reads: call PrefetchSampler(data, sampler) "
                "with a tiercache dataset, or with your own that has reads(i)"
            )
        self._prefetcher: Prefetcher | None = None
        self._start_state: Any = None
        self._yielded = self._replayed = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "sampler":
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prefetcher": None}

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self._yielded, self._replayed = self._replayed, 0
        self._start_state = self.sampler.state_dict() if hasattr(self.sampler, "state_dict") else None
        return self._items(self._yielded)

    def _items(self, skipped: int) -> Iterator[Any]:
        groups: deque[list[Any]] = deque()
        size_bytes = self._source._layout(False).size_bytes
        blocks = self._blocks(itertools.islice(self.sampler, skipped, None), groups)
        # It is kept after the last index, which the workers have yet to read.
        self._prefetcher = Prefetcher(self._source, blocks, 0, size_bytes, size_bytes, self._job)
        for _ in self._prefetcher:
            for item in groups.popleft():
                self._yielded += 1
                yield item

    def _blocks(self, items: Iterator[Any], groups: deque[list[Any]]) -> Iterator[Block]:
        layout = self._source._layout(False)
        for step in itertools.count():
            group, flat = [], list[int]()
            for item in items:
                is_batch = isinstance(item, Iterable) and getattr(item, "ndim", 1) > 0
                group.append(item)
                flat += map(int, item if is_batch else [item])
                if len(flat) >= _GROUP_INDICES:
                    break
            if not group:
                return
            groups.append(group)
            indices = checked_indices(flat, len(self._source))[None]
            runs = None
            if layout.dense and not layout.is_singles:  # fetched whole only where the whole dataset fits
                runs = np.stack([*layout.run_ends(indices[0]), np.full(len(flat), 1 << 40)])[:, None]
            yield Block(0, step, indices, np.ones(indices.shape, bool), runs)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped sampler's state when this pass began, if it has one, and how much has been yielded."""
        return {"version": 1, "sampler": self._start_state, "yielded": self._yielded}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["sampler"] is not None:
            self.sampler.load_state_dict(state["sampler"])  # type: ignore[attr-defined]
        self._yielded = self._replayed = state["yielded"]
