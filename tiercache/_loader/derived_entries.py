"""What a loader derives from a field's values, as low-priority entries of the cache: pixels, or a function's results.

The value is always in hand, and its hash names the entry, so this works alike for every format. Whatever goes wrong
here, the value is left to be decoded as usual, which gives the same result or the same error.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tiercache._base.ranges import Ints, ints
from tiercache._client.derived import LowPriorityEntries
from tiercache._client.wanted import Table
from tiercache._datasets.base import Dataset

# Asking costs about a twentieth of what a hit saves.
_WORTHWHILE_SHARE = 0.05
_TRIAL_SAMPLES, _REST_SAMPLES = 256, 2048


@dataclass(slots=True)
class Derived:
    """The results that were made, by position, and how many of them came from the cache."""

    results: dict[int, Any] = field(default_factory=dict)
    hits: int = 0


class Group(NamedTuple):
    """The samples whose objects are in one table: their positions in the request, and their entries."""

    positions: list[int]
    entries: LowPriorityEntries


class LookupBackoff:
    """Spaces out lookups while the cache has next to none of the entries and no room for more.

    Threads may race here, which only moves the next trial.
    """

    def __init__(self) -> None:
        self._asked = self._useful = self._resting = 0

    def allows(self, samples: int) -> bool:
        resting, self._resting = self._resting, max(0, self._resting - samples)
        return not resting

    def note(self, asked: int, useful: int) -> None:
        self._asked, self._useful = self._asked + asked, self._useful + useful
        if self._asked >= _TRIAL_SAMPLES:
            self._resting = _REST_SAMPLES if self._useful < _WORTHWHILE_SHARE * self._asked else 0
            self._asked = self._useful = 0


class DerivedEntries:
    """The entries of one recipe in one dataset. Safe across threads and forks.

    `on_refusal` is called whenever the cache has no room for an entry.
    """

    def __init__(self, source: Dataset, recipe: str, on_refusal: Callable[[], None]) -> None:
        self._on_refusal = on_refusal
        self._source, self._cache = source, source.cache.client.low_priority_cache(recipe)
        self._seed, self._backoff = xxhash.xxh3_64_intdigest(recipe.encode()), LookupBackoff()

    def _name(self, data: bytes, variant: int = 0) -> int:
        """Return the name of the entry that these bytes decide, as a signed number."""
        return xxhash.xxh3_64_intdigest(data, self._seed ^ variant) - 2**63

    def _groups(self, indices: Ints, wanted: Mapping[int, tuple[int, int]]) -> Iterator[Group]:
        """Find the source objects of the entries with these positions, names and sizes."""
        left = dict(wanted)
        for located in self._source.locate(indices) if left else []:
            table, ranges = located.wanted.of, located.wanted.ranges
            assert isinstance(table, Table)
            # A sample that lies in several objects goes by the first.
            tags, firsts = np.unique(ranges.tags, return_index=True)
            ours = {tag: first for tag, first in zip(tags.tolist(), firsts.tolist(), strict=True) if tag in left}
            if ours:
                names, sizes = ints(list(map(left.pop, ours))).T
                yield Group(list(ours), LowPriorityEntries(table, ranges.rows[list(ours.values())], names, sizes))
