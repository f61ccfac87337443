"""Recognising a dataset's earlier shards among its present ones, from a summary that fits in a loader's state.

The summary has a 32-bit sum for each group of neighbouring shards. While a group is one shard, the others may have been
added anywhere. Larger groups are still found if new shards split some of them once, but no two in a row.
"""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Flags, Ints
from tiercache._order.hashing import GOLDEN_GAMMA, Words

_MOST_GROUPS = 4096
_MOST_GROUPS_OF_FILES = 64
_MARKS = 4
_SUM = np.dtype("<u4")


@dataclass(frozen=True)
class Shards:
    """A digest of each object's name and version, and where its samples start, or None if each is one sample."""

    digests: Words
    starts: Ints | None
    packed_from: Words | None = None
    """For packed rows, a digest of each shard's documents. It stays the same when other shards move its rows."""
    classes: Sequence[str] = ()

    def samples_before(self, rows: Ints) -> Ints:
        return rows if self.starts is None else self.starts[rows]

    def _samples_sum(self, rows: Ints) -> Words:
        return self.samples_before(rows).astype(np.uint64) * GOLDEN_GAMMA

    @cached_property
    def summary(self) -> str:
        count = len(self.digests)
        size = -(-count // (_MOST_GROUPS_OF_FILES if self.starts is None else _MOST_GROUPS))
        edges = np.append(np.arange(0, count, size), count)
        sums = np.add.reduceat(self.digests, edges[:-1]) + np.diff(self._samples_sum(edges))
        marks = [] if self.packed_from is None else np.sort(self.packed_from)[:_MARKS].tolist()
        marks += [self._classes_mark(len(self.classes))] if self.classes else []
        return " ".join(map(str, [count, size, base64.b85encode(sums.astype(_SUM).tobytes()).decode(), *marks]))

    def _classes_mark(self, count: int) -> str:
        return f"{count}:{zlib.crc32(ascii(list(self.classes[:count])).encode()):x}"

    def renumbers(self, summary: str) -> bool:
        """Say whether some class of an earlier `summary` has another label now."""
        marks = [mark for mark in summary.split(" ")[3:] if ":" in mark]
        return any(mark != self._classes_mark(int(mark.partition(":")[0])) for mark in marks)

    def repacks(self, summary: str) -> bool:
        """Say whether these rows and those of an earlier `summary` were packed from some of the same shards."""
        marks = summary.split(" ")[3:]
        return self.packed_from is not None and not {*marks}.isdisjoint(map(str, self.packed_from.tolist()))

    def find(self, summary: str, among: Flags | None = None) -> tuple[Flags, bool]:
        """Flag the shards of an earlier `summary`, and say whether that is all of them.

        It raises `ValueError` for a damaged summary.
        """
        count_text, size_text, text = summary.split(" ")[:3]
        count, size, sums = int(count_text), int(size_text), np.frombuffer(base64.b85decode(text), _SUM)
        if not 0 < size <= count or len(sums) != -(-count // size):
            raise ValueError("the summary of the shards is cut short")
        rows = np.arange(len(self.digests)) if among is None else np.flatnonzero(among)
        terms = self.digests[rows] + self._samples_sum(rows + 1) - self._samples_sum(rows)
        totals = np.append(np.uint64(0), terms).cumsum().astype(_SUM)
        is_old, flags = np.zeros(len(rows), bool), np.zeros(len(self.digests), bool)
        sizes = [size] * (len(sums) - 1) + [count - size * (len(sums) - 1)]
        windows = {length: _Windows(totals, length) for length in set(sizes)}
        passed, split = 0, None
        for length, wanted in zip(sizes, sums, strict=True):
            if (first := windows[length].first(wanted, passed)) is None:
                split = length, wanted
                continue
            if split:
                _flag_split(is_old[passed:first], totals[passed : first + 1], *split)
            is_old[first : first + length], passed, split = True, first + length, None
        if split:
            _flag_split(is_old[passed:], totals[passed:], *split)
        flags[rows] = is_old
        return flags, int(is_old.sum()) == count


class _Windows:
    """The sums of every `length` neighbours, sorted for searching."""

    def __init__(self, totals: NDArray[np.uint32], length: int) -> None:
        sums = totals[length:] - totals[:-length]
        self._rows = sums.argsort(kind="stable")
        self._sums = sums[self._rows]

    def first(self, wanted: np.uint32, least: int) -> int | None:
        rows = self._rows[self._sums.searchsorted(wanted) : self._sums.searchsorted(wanted, "right")]
        return next((row for row in rows.tolist() if row >= least), None)


def _flag_split(is_old: Flags, totals: NDArray[np.uint32], length: int, wanted: np.uint32) -> None:
    """Flag a group of `length` shards that lies at both ends of this stretch, with new ones between."""
    if len(is_old) > length:
        sums = totals[: length + 1] - totals[0] + totals[-1] - totals[-length - 1 :]
        for head in np.flatnonzero(sums == wanted)[:1].tolist():
            is_old[:head] = is_old[len(is_old) - length + head :] = True
