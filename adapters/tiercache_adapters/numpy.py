"""tiercache with no framework: batches of NumPy arrays."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from tiercache._loader.loader import BaseLoader
from tiercache_adapters._arrays import NumpyArrays

__all__ = ["Loader"]


class Loader(BaseLoader):
    """Iterates over batches of NumPy arrays, which it prefetches and decodes in the background.

    Each batch is a dict that is the caller's to keep. Each iteration is the next epoch, unless `steps` is given.

    Args:
        data: A tiercache dataset, or anything with `len` and `[i]`.
        batch_size: The samples in a batch, for each rank. With `buckets`, it may map each bucket to its own size.
        shuffle: True shuffles so that reads stay local. "full" is a uniform permutation, which takes more requests.
        seed: Fixes the order and the random augmentation. It must be the same on every rank.
        drop_last: Leave out an epoch's short last batch.
        steps: Yield one stream of this many batches, across epochs.
        weights: Each sample's weight. An epoch then draws `len(data)` samples in those proportions, always shuffled.
        buckets: Each sample's bucket, such as its aspect ratio or class of length. A global batch comes from one.
        decode: Maps a field to a decoder, or to any function of that field's value.
        transform: `transform(sample)` or `transform(sample, rng)` runs after `decode`, and returns the sample.
        collate: Makes a batch from a list of samples.
        rank, world_size: Give both or neither. By default they come from the framework or the launcher.
        on_error: "skip" replaces a sample that fails with a good one, whose `__valid__` is false.
        job: The name that the requests are charged to.
        processes: Decode and transform in this many worker processes, and not in threads.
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
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        job: str | None = None,
        processes: int = 0,
    ) -> None:
        super().__init__(data, batch_size, shuffle, seed, drop_last, steps, rank, world_size, job, weights, buckets)
        self._set_up(NumpyArrays(), decode, transform, collate, on_error, processes)
        self.dataset = data
