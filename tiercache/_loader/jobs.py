"""Which job a loader's reads are charged to."""

import itertools
from collections.abc import Iterator

from tiercache._client.client import Client, job_name
from tiercache._datasets.base import Dataset, SampleSource
from tiercache._loader.user_dataset import UserDataset

_WRAPPERS = 5
_HELD_VALUES = 1024


def _held_datasets(holder: object, depth: int, seen: set[int]) -> Iterator[Dataset]:
    """The opened datasets in a dataset of ours, or among the attributes of the user's own."""
    if isinstance(holder, Dataset):
        yield from holder.stored_parts()
    elif depth and id(holder) not in seen:
        seen.add(id(holder))
        for value in list(getattr(holder, "__dict__", {}).values()):
            values = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            for inner in itertools.islice(values, _HELD_VALUES):
                if hasattr(type(inner), "__getitem__"):
                    yield from _held_datasets(inner, depth - 1, seen)


def _clients(source: SampleSource) -> list[Client]:
    holders = (source.inner, source.data) if isinstance(source, UserDataset) else (source,)
    parts = (part for holder in holders for part in _held_datasets(holder, _WRAPPERS, set()))
    return list(dict.fromkeys(part.cache.client for part in parts))


def claim(source: SampleSource, job: str | None) -> str | None:
    """Return a new loader's job, and charge that for opening those of its datasets that have no job yet.

    A loader with no name of its own has that of its first named dataset, or else the program's.
    """
    job, clients = job_name(job), _clients(source)
    if not clients:
        return job
    job = job or next((one for one in clients if one.settings.job), clients[0]).default_job
    for client in clients:
        client.assign_opening(job)
    return job
