"""The loader, with torch's tensors and ranks."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import Subset

import tiercache
from tiercache._data.loading.loader import BaseLoader
from tiercache_adapters.torch._augment import Augment
from tiercache_adapters.torch._ranks import Distributed
from tiercache_adapters.torch._tensors import tensors_for


def _plain(data: Any) -> Any:
    """A `Subset` of one of our datasets as a selection, which is read a batch at a time."""
    if type(data) is Subset and isinstance(base := _plain(data.dataset), tiercache.Dataset):
        return base.select(data.indices)
    return data


class _Epochs:
    """Hears a trainer's count of passes."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader._settled().set_pass(epoch)


class Loader(Distributed, BaseLoader):
    """Batches of a dataset, staged by the daemon before they are needed and decoded in threads.

    `batch_size` is for each rank. Each batch is the caller's to keep. docs/loading.md has the arguments.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool | Literal["full"] = False,
        seed: int = 0,
        drop_last: bool = False,
        steps: int | None = None,
        decode: Mapping[str, Callable[[Any], Any]] | None = None,
        transform: Callable[..., Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        device: torch.device | str | int | None = None,
        augment: Mapping[Any, Augment] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        job: str | None = None,
        processes: int = 0,
    ) -> None:
        super().__init__(_plain(data), batch_size, shuffle, seed, drop_last, steps, rank, world_size, job)
        tensors = tensors_for(device, augment)
        if transform is None and collate is None and isinstance(self._source, tiercache.Dataset):
            decode = tensors.with_screens(decode)  # so that on_error covers files that are decoded on the device
        self._set_up(tensors, decode, transform, collate, on_error, processes)
        self.dataset = data

    @property
    def sampler(self) -> _Epochs:
        """Trainers and DDP scripts call `loader.sampler.set_epoch`."""
        return _Epochs(self)
