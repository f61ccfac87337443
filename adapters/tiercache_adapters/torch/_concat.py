"""Batched reads for torch's `ConcatDataset`, which unlike `Subset` does not pass `__getitems__` on to its parts."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

import tiercache
from tiercache._order.seeding import renumbered
from tiercache_adapters.torch._image_folder import DatasetFolder


def _is_plain(data: Any, kind: type[Any]) -> bool:
    return isinstance(data, kind) and type(data).__getitem__ is kind.__getitem__


def _holds_ours(data: Any) -> bool:
    if _is_plain(data, ConcatDataset):
        return any(map(_holds_ours, data.datasets))
    return _holds_ours(data.dataset) if type(data) is Subset else isinstance(data, tiercache.Dataset | DatasetFolder)


def _samples(data: Any, indices: Sequence[int]) -> Iterator[Any]:
    """Return the samples, read together where they are ours. User code runs only as each is taken."""
    if isinstance(data, tiercache.Dataset):
        return iter(data.__getitems__(indices))
    if _is_plain(data, DatasetFolder):
        samples: Iterator[Any] = data._samples_at(indices)
        return samples
    if type(data) is Subset:
        return _samples(data.dataset, [renumbered(index, data.indices[index]) for index in indices])
    if _is_plain(data, ConcatDataset) and all(0 <= index < len(data) for index in indices):
        starts = [0, *data.cumulative_sizes]
        owners = [bisect.bisect_right(starts, index) - 1 for index in indices]
        own: dict[int, list[int]] = {}
        for owner, index in zip(owners, indices, strict=True):
            own.setdefault(owner, []).append(renumbered(index, index - starts[owner]))
        parts = {owner: _samples(data.datasets[owner], part) for owner, part in own.items()}
        return (next(parts[owner]) for owner in owners)  # in order, so random transforms draw as they would have
    return (data[index] for index in indices)


def _listed_samples(data: ConcatDataset[Any], indices: Sequence[int]) -> list[Any]:
    return list(_samples(data, indices))


class _BatchedReads:
    """A method that exists only on a `ConcatDataset` of our datasets, so that no other is affected."""

    def __get__(self, data: ConcatDataset[Any] | None, _: type) -> Callable[[Sequence[int]], list[Any]]:
        if data is None or not _holds_ours(data):
            raise AttributeError("__getitems__")
        return functools.partial(_listed_samples, data)


def add_batched_reads() -> None:
    if not hasattr(ConcatDataset, "__getitems__"):
        ConcatDataset.__getitems__ = _BatchedReads()  # type: ignore[attr-defined]
