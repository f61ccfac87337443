"""tiercache with no framework: batches of NumPy arrays."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from tiercache._loader.loader import BaseLoader
from tiercache_adapters._arrays import NumpyArrays

__all__ = ["Loader"]


class Loader(BaseLoader):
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
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        job: str | None = None,
        processes: int = 0,
    ) -> None:
        super().__init__(data, batch_size, shuffle, seed, drop_last, steps, rank, world_size, job)
        self._set_up(NumpyArrays(), decode, transform, collate, on_error, processes)
        self.dataset = data
