"""The loader, with torch's tensors and ranks."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NoReturn

import torch

import tiercache
from tiercache._loader.user_dataset import unwrapped
from tiercache.errors import ConfigError
from tiercache_adapters.torch import _lightning
from tiercache_adapters.torch._accelerate import Accelerated
from tiercache_adapters.torch._augment import Augment
from tiercache_adapters.torch._ranks import Distributed
from tiercache_adapters.torch._sharding import sharding_of_caller
from tiercache_adapters.torch._tensors import tensors_for


class _LoaderSampler:
    """What training scripts use of a `DataLoader`'s sampler."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __len__(self) -> int:
        """Return how many samples this rank gets in a pass, with padding."""
        schedule = self._loader.present_schedule()
        order = schedule.order
        if schedule.limit is None:
            return order.samples
        epochs, steps = divmod(schedule.limit, max(1, order.steps))
        return epochs * order.samples + steps * order.batch_size

    def set_epoch(self, epoch: int) -> None:
        if is_of_lightning := _lightning.is_caller(caller := sys._getframe(1)):
            _lightning.restore_pending_states(caller)
        schedule = self._loader.settled_schedule()
        # Lightning cycles the shorter of two loaders, so a restored state of that one may be in a later epoch.
        is_ahead = schedule.is_restored and schedule.limit is None and schedule.epoch > epoch
        if not (is_ahead and is_of_lightning and _lightning.is_within_an_epoch(caller)):
            schedule.set_pass(epoch)


class Loader(Distributed, Accelerated):
    """Iterates over batches of tensors, which it prefetches and decodes in the background.

    It takes the arguments of `tiercache_adapters.numpy.Loader`, and `data` may be a `Subset` or `ConcatDataset`.

    Args:
        device: Where the tensors are delivered. By default they stay on the CPU, unless Accelerate prepares it.
        augment: Maps a field to an `Augment`, which runs on that device.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | Mapping[Any, int],
        *,
        shuffle: bool | Literal["full"] = False,
        seed: int = 0,
        drop_last: bool = False,
        steps: int | None = None,
        weights: Any = None,
        buckets: Any = None,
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
        source = unwrapped(data)
        super().__init__(source, batch_size, shuffle, seed, drop_last, steps, rank, world_size, job, weights, buckets)
        tensors = tensors_for(device, augment)
        if transform is None and collate is None and isinstance(self._source, tiercache.Dataset):
            decode = tensors.with_screens(decode)  # so that on_error covers files that are decoded on the device
        self._set_up(tensors, decode, transform, collate, on_error, processes)
        self.dataset = data

    def __len__(self) -> int:
        """Return the batches of a whole pass, which is the same on every rank."""
        return len(self.present_schedule())

    def __iter__(self) -> Iterator[Any]:
        self._with_present_samples()
        if sharding_of_caller() and self._divides_the_job:
            raise ConfigError(
                "Accelerate would divide this Loader's batches among the ranks a second time, and lose most of them: "
                "iterate the Loader itself and not a dataset around it, "
                f"or write Loader(data, {self.batch_size}, rank=0, world_size=1)"
            )
        return self._watched(super().__iter__()) if self._peers else super().__iter__()

    def _stop_reading(self) -> None:
        self.close()

    @property
    def batch_size(self) -> int:
        """The samples in a batch, for each rank. Where buckets have sizes of their own, it is the largest."""
        return self._schedule.order.batch_size

    @property
    def drop_last(self) -> bool:
        return self._schedule.order.drop_last

    @property
    def sampler(self) -> _LoaderSampler:
        """An object with `set_epoch` and this rank's length in samples, which trainers and DDP scripts use."""
        return _LoaderSampler(self)

    def __getitems__(self, indices: object) -> NoReturn:
        """A `DataLoader` calls it on what it takes for a dataset, as with `Trainer(train_dataset=loader)`."""
        raise ConfigError(
            "a Loader is no dataset, and makes batches by itself: iterate it in place of the DataLoader. "
            "For transformers, use tiercache_adapters.huggingface.Trainer"
        )
