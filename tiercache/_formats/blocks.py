"""Blocks: parts of objects that can only be decoded whole. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, Ranges, expand, ints, starts_of


class DerivedBlock(NamedTuple):
    """One block. `ranges` are offsets and lengths in the object at `row`. `size_bytes` estimates the decoded size."""

    row: int
    samples: int
    size_bytes: int
    ranges: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Blocks:
    """Blocks as arrays, by rising row. `starts` are their first samples, and `firsts` their first `ranges`."""

    rows: Ints
    starts: Ints
    sizes: Ints
    firsts: Ints
    ranges: Ints

    @classmethod
    def of(cls, blocks: Iterable[DerivedBlock]) -> "Blocks":
        blocks = list(blocks)
        return cls(
            ints([block.row for block in blocks]),
            starts_of(ints([block.samples for block in blocks])),
            ints([block.size_bytes for block in blocks]),
            starts_of(ints([len(block.ranges) for block in blocks])),
            ints([span for block in blocks for span in block.ranges]).reshape(-1, 2),
        )

    @classmethod
    def load(cls, arrays: Arrays) -> "Blocks":
        return cls(*(arrays[f"blocks.{field.name}"] for field in fields(cls)))

    def store(self) -> dict[str, NDArray[Any]]:
        return {f"blocks.{field.name}": getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def samples(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def numbers(self) -> Ints:
        """Each block's place among those of its object."""
        return np.arange(len(self)) - self.rows.searchsorted(self.rows)

    @cached_property
    def stored_sizes(self) -> Ints:
        """The bytes of each block's ranges."""
        return np.diff(starts_of(self.ranges[:, 1])[self.firsts])

    def counts(self, objects: int) -> Ints:
        """The samples of each object."""
        return np.diff(self.starts[self.rows.searchsorted(np.arange(objects + 1))])

    def place(self, indices: Ints) -> tuple[Ints, Ints]:
        """Each sample's block, and its number within that."""
        blocks = self.starts.searchsorted(indices, "right") - 1
        return blocks, indices - self.starts[blocks]

    def sources(self, blocks: Ints) -> Ranges:
        """The ranges that these blocks are made from, each tagged with its block's position in `blocks`."""
        owners, place = expand(self.firsts[blocks + 1] - self.firsts[blocks])
        spans = self.ranges[self.firsts[blocks][owners] + place]
        return Ranges(self.rows[blocks][owners], spans[:, 0], spans[:, 1], owners)
