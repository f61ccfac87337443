"""Byte ranges in bulk: merging, cutting and subtracting, with no I/O."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, dtype=np.int64)


def starts_of(lengths: NDArray[Any]) -> Ints:
    """Return where each of `lengths` starts when they are laid end to end, and then where the last ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def expand(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """For groups of `counts` members, return each member's group and its position in that group."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - starts_of(counts)[group]


def scaled(values: Ints, times: int, over: int, plus: int = 0) -> Ints:
    """Return `(values * times + plus) // over` for values that are not negative, even if the product passes 64 bits."""
    if (int(values.max(initial=0)) + 1) * times + abs(plus) < 1 << 63:
        return (values * times + plus) // over
    guess = ints(values * (times / over))
    return guess + (values * times + plus - guess * over) // over  # the products wrap, but their difference is small


@dataclass(slots=True)
class Ranges:
    """Byte ranges, stored as columns. `rows` says which object of the caller's table each range is in.

    A tag is the caller's own number for a range. Parts of a range keep its tag, and merged ranges
    take the largest.
    """

    rows: Ints
    offsets: Ints
    lengths: Ints
    tags: Ints

    @classmethod
    def of(cls, rows: ArrayLike, offsets: ArrayLike, lengths: ArrayLike) -> "Ranges":
        """Make ranges that are tagged with their own positions."""
        rows = ints(rows)
        return cls(rows, ints(offsets), ints(lengths), np.arange(len(rows)))

    @classmethod
    def join(cls, *parts: "Ranges") -> "Ranges":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__slots__))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: NDArray[Any] | slice) -> "Ranges":
        return Ranges(self.rows[which], self.offsets[which], self.lengths[which], self.tags[which])

    @property
    def ends(self) -> Ints:
        return self.offsets + self.lengths

    @property
    def total_bytes(self) -> int:
        return int(self.lengths.sum())

    def equals(self, other: "Ranges") -> bool:
        """Say whether both have the same ranges in the same order, ignoring their tags."""
        names = "rows", "offsets", "lengths"
        return all(getattr(self, name).tobytes() == getattr(other, name).tobytes() for name in names)

    def tagged(self, tags: Ints | int) -> "Ranges":
        return Ranges(self.rows, self.offsets, self.lengths, np.zeros_like(self.rows) + tags)

    def nonempty(self) -> "Ranges":
        return self if self.lengths.all() else self[self.lengths > 0]

    def split_at(self, budget_bytes: int) -> tuple["Ranges", "Ranges"]:
        """Return the leading ranges that fit the budget (at least one), and the rest."""
        count = max(1, int(self.lengths.cumsum().searchsorted(budget_bytes, "right")))
        return self[:count], self[count:]

    def coalesced(self, gap_bytes: int = 0) -> "Ranges":
        """Merge ranges that overlap or lie within a gap, ordered by their earliest member."""
        if len(self) < 2:
            return self
        order = np.lexsort((self.offsets, self.rows))
        ranges = self[order]
        # Lay the objects out on one line, further apart than any gap, so one running maximum serves all.
        new_object = np.flatnonzero(np.diff(ranges.rows, prepend=-1))
        extents = np.maximum.reduceat(ranges.ends, new_object) + gap_bytes + 1
        shift = starts_of(extents)[:-1].repeat(np.diff(new_object, append=len(ranges)))
        reach = np.maximum.accumulate(ranges.ends + shift)
        first = np.flatnonzero(np.append(True, (ranges.offsets + shift)[1:] > reach[:-1] + gap_bytes))
        offsets = ranges.offsets[first]
        lengths = np.maximum.reduceat(ranges.ends, first) - offsets
        merged = Ranges(ranges.rows[first], offsets, lengths, np.maximum.reduceat(ranges.tags, first))
        return merged[np.minimum.reduceat(order, first).argsort()]

    def cut(self, limit_bytes: int) -> "Ranges":
        """Split every range longer than the limit into near-equal parts."""
        if not len(self) or self.lengths.max() <= limit_bytes:
            return self
        counts = np.maximum(1, -(-self.lengths // limit_bytes))
        whole, place = expand(counts)
        parts = self[whole]
        size = (-(-self.lengths // counts))[whole]
        parts.offsets += place * size
        parts.lengths = np.minimum(size, parts.lengths - place * size)
        return parts.nonempty()

    def aligned(self, block_bytes: int, object_sizes: Ints) -> "Ranges":
        """Widen to whole blocks, but not past the end of each range's object."""
        offsets = self.offsets // block_bytes * block_bytes
        ends = np.minimum(-(-self.ends // block_bytes) * block_bytes, object_sizes)
        return Ranges(self.rows, offsets, ends - offsets, self.tags)

    def without(self, parents: Ints, pieces: "Ranges") -> "Ranges":
        """Return what is left when disjoint `pieces`, each inside the range at `parents`, are taken out."""
        if not len(pieces):
            return self
        own = np.arange(len(self))
        owners = np.concatenate([own, parents])
        starts = np.concatenate([self.offsets, pieces.ends])
        ends = np.concatenate([self.ends, pieces.offsets])
        by_start, by_end = np.lexsort((starts, owners)), np.lexsort((ends, owners))
        lengths = ends[by_end] - starts[by_start]
        kept = by_start[lengths > 0]
        return Ranges(self.rows[owners[kept]], starts[kept], lengths[lengths > 0], self.tags[owners[kept]])
