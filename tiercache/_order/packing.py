"""Which tokens of which documents make each row of `seq_len`. No I/O.

A source is some documents that are only fetched together, such as a row group. Runs follow the sources, so that a
shuffle uses each up while it is cached. A saved state depends on the rows and the runs, so they must never change.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, expand, ints, starts_of
from tiercache._base.units import MIB
from tiercache._order.layout import Layout
from tiercache._order.lengths import Offsets

# The last row of a run of joined rows needs the next source too. Several sources to a run make that a small share.
_RUN_SOURCES, _RUN_BYTES = 8, 32 * MIB
# Each pack leaves about half a row empty.
_PACK_ROWS, _PACK_DOCUMENTS = 400, 1 << 15
_REMEMBERED_PACKS = 1024  # twice the runs of a shuffle window
_ROW_BITS = 20


class Pieces(NamedTuple):
    """The parts of documents that fill some rows, in order. `rows` are positions in the request."""

    rows: Ints
    documents: Ints
    offsets: Ints
    lengths: Ints


class Division(NamedTuple):
    """How documents are stored. `shards` and `sources` have the first document of each, and then the count."""

    shards: Ints
    shard_bytes: Ints
    sources: Ints | None
    """None where any range of tokens can be fetched."""


class Stretches(NamedTuple):
    """Shards whose rows stay the same as others are added, if their `phases` do. The first two end with the counts."""

    shards: Ints
    rows: Ints
    phases: Ints


class Packing(ABC):
    """The rows of `seq_len` that documents of these `sizes` make."""

    rows: int

    def __init__(self, sizes: Offsets, seq_len: int) -> None:
        self._sizes, self._seq_len = sizes, seq_len

    @abstractmethod
    def pieces(self, rows: Ints) -> Pieces: ...

    @abstractmethod
    def documents_between(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        """Return the first document that the rows from each `first` to each `last` may use, and the last."""

    @abstractmethod
    def layout(self, division: Division) -> Layout: ...

    @abstractmethod
    def stretches(self, shards: Ints) -> Stretches: ...


class Joined(Packing):
    """Documents are laid end to end and cut, so only the last row has padding."""

    def __init__(self, sizes: Offsets, seq_len: int) -> None:
        super().__init__(sizes, seq_len)
        self.rows = -(-sizes.total // seq_len)

    def documents_between(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        ends = np.minimum((last + 1) * self._seq_len, self._sizes.total)
        return self._sizes.holders(first * self._seq_len), self._sizes.holders(ends - 1)

    def pieces(self, rows: Ints) -> Pieces:
        first, last = self.documents_between(rows, rows)
        owners, places = expand(last - first + 1)
        documents = first[owners] + places
        sizes = self._sizes.sizes(documents)
        starts = starts_of(sizes)[:-1]
        starts += (self._sizes.starts(first) - rows * self._seq_len - starts[places == 0])[owners]  # now in its row
        offsets = np.maximum(0, -starts)
        lengths = np.minimum(sizes, self._seq_len - starts) - offsets
        return Pieces(*(column[lengths > 0] for column in (owners, documents, offsets, lengths)))

    def _rows_before(self, documents: Ints) -> Ints:
        return -(-self._sizes.starts(documents) // self._seq_len)

    def layout(self, division: Division) -> Layout:
        shards, sources = division.shards, division.sources
        if sources is None:
            return Layout.of_objects(np.diff(self._rows_before(shards)), division.shard_bytes, False)
        firsts = sources.searchsorted(shards)
        counts = np.diff(firsts)
        runs = np.maximum(-(-counts // _RUN_SOURCES), division.shard_bytes // _RUN_BYTES).clip(max=counts)
        owners, places = expand(runs)
        run_starts = sources[firsts[owners] + places * counts[owners] // runs[owners]]
        rows = np.diff(self._rows_before(run_starts), append=self.rows)
        return Layout(rows, np.minimum(rows, 1), int(division.shard_bytes.sum()))

    def stretches(self, shards: Ints) -> Stretches:
        """A row belongs to the shard in which it starts, so only shards that are added at the end change no others."""
        return Stretches(
            np.arange(len(shards)), self._rows_before(shards), self._sizes.starts(shards[:-1]) % self._seq_len
        )


def best_fit(sizes: Ints, room: int) -> Ints:
    """Return a bin of `room` for each size. The largest go first, each to the fullest bin that holds it."""
    order = (-sizes).argsort(kind="stable")
    values, counts = np.unique(sizes, return_counts=True)
    unfilled: list[int] = []  # sorted numbers, with a bin's free room in the high bits and the bin in the low
    bins, takes, opened = [], [], 0
    for size, count in zip(values[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while count:
            if (at := bisect_left(unfilled, size << _ROW_BITS)) < len(unfilled):
                free, chosen = divmod(unfilled.pop(at), 1 << _ROW_BITS)
            else:
                free, chosen, opened = room, opened, opened + 1
            taken = min(count, free // size)  # the bin stays the best for this size until it is too full
            bins.append(chosen)
            takes.append(taken)
            count -= taken
            if free := free - taken * size:
                insort(unfilled, free << _ROW_BITS | chosen)
    assigned = np.empty_like(sizes)
    assigned[order] = ints(bins).repeat(ints(takes))
    return assigned


class _Pack(NamedTuple):
    """Each row's first entry, and for each entry its document within the pack and the rows that precede it there."""

    firsts: Ints
    documents: NDArray[Any]
    numbers: NDArray[Any]


def _packed(sizes: Ints, seq_len: int) -> _Pack:
    """A document that is longer than a row fills rows of its own, and what is left of it is packed like the others."""
    documents, numbers = expand(-(-sizes // seq_len))
    lengths = np.minimum(sizes[documents] - numbers * seq_len, seq_len)
    bins, is_short = -1 - np.arange(len(lengths)), lengths < seq_len
    bins[is_short] = best_fit(lengths[is_short], seq_len)
    _, leaders, inverse = np.unique(bins, return_index=True, return_inverse=True)
    order = leaders[inverse].argsort(kind="stable")  # rows go by their first documents, and so not by length
    firsts = starts_of(np.bincount(inverse)[leaders.argsort()])
    small = (column[order].astype(np.min_scalar_type(column.max(initial=0))) for column in (documents, numbers))
    return _Pack(firsts, *small)


def _units(sizes: Offsets, shards: Ints, seq_len: int) -> list[int]:
    """Return the shards at which packing starts afresh, and their count. Only small shards are packed together."""
    tokens, chosen, count = sizes.starts(shards), [0], len(shards) - 1
    large = np.append(np.flatnonzero(np.diff(tokens) >= _PACK_ROWS // 2 * seq_len), count)
    while (first := chosen[-1]) < count:
        filled = tokens.searchsorted(tokens[first] + _PACK_ROWS * seq_len)
        chosen.append(max(first + 1, int(min(filled, large[large.searchsorted(first)]))))
    return chosen


def _groups(sizes: Offsets, division: Division, seq_len: int) -> Ints:
    """Join neighbouring sources until each group fills a pack. Return each group's first document, and the count."""
    sources, units = division.sources, np.unique(division.shards[_units(sizes, division.shards, seq_len)])
    if sources is None:
        return units
    tokens, chosen = sizes.starts(sources), []
    for first, end in itertools.pairwise(sources.searchsorted(units).tolist()):
        own = [first]
        while own[-1] <= end:
            by_tokens = tokens.searchsorted(tokens[own[-1]] + _PACK_ROWS * seq_len)
            own.append(int(min(by_tokens, sources.searchsorted(sources[own[-1]] + _PACK_DOCUMENTS))))
        chosen += own[:-2] or [first]  # a short rest joins the group before it
    return np.append(sources[chosen], sizes.count)


class BestFit(Packing):
    """Neighbouring documents form a pack, whose rows are worked out when needed. `arrays` are from `planned`."""

    def __init__(self, sizes: Offsets, seq_len: int, arrays: Arrays) -> None:
        super().__init__(sizes, seq_len)
        self._documents, self._rows, self._groups = (
            arrays[f"packs.{name}"] for name in ("documents", "rows", "groups")
        )
        self.rows, documents = int(self._rows[-1]), self._documents

        @functools.lru_cache(_REMEMBERED_PACKS)
        def pack(number: int) -> _Pack:
            return _packed(sizes.sizes(np.arange(documents[number], documents[number + 1])), seq_len)

        self._pack = pack

    @staticmethod
    def planned(sizes: Offsets, seq_len: int, division: Division, done: Callable[[int], object]) -> Arrays:
        """Divide the documents into packs, and count the rows of each. `done` is told of documents."""
        groups = _groups(sizes, division, seq_len)
        counts, tokens = np.diff(groups), np.diff(sizes.starts(groups))
        packs = np.maximum(tokens // (_PACK_ROWS * seq_len), counts // _PACK_DOCUMENTS).clip(1, counts)
        owners, places = expand(packs)
        size, longer = np.divmod(counts[owners], packs[owners])
        documents, rows = np.append(groups[owners] + places * size + np.minimum(places, longer), sizes.count), []
        for first, end in zip(documents[:-1].tolist(), documents[1:].tolist(), strict=True):
            whole, rests = np.divmod(sizes.sizes(np.arange(first, end)), seq_len)
            rows.append(whole.sum() + best_fit(rests[rests > 0], seq_len).max(initial=-1) + 1)
            done(end - first)
        return {"packs.documents": documents, "packs.rows": starts_of(ints(rows)), "packs.groups": starts_of(packs)}

    def _pack_of(self, rows: Ints) -> Ints:
        return self._rows.searchsorted(rows, "right") - 1

    def documents_between(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        return self._documents[self._pack_of(first)], self._documents[self._pack_of(last) + 1] - 1

    def pieces(self, rows: Ints) -> Pieces:
        packs, members, numbers = self._pack_of(rows), [], []
        for number, row in zip(packs.tolist(), (rows - self._rows[packs]).tolist(), strict=True):
            pack = self._pack(number)
            entries = slice(pack.firsts[row], pack.firsts[row + 1])
            members.append(pack.documents[entries])
            numbers.append(pack.numbers[entries])
        owners = np.arange(len(rows)).repeat(list(map(len, members)))
        documents = self._documents[packs][owners] + np.concatenate(members)
        offsets = ints(np.concatenate(numbers)) * self._seq_len
        return Pieces(owners, documents, offsets, np.minimum(self._sizes.sizes(documents) - offsets, self._seq_len))

    def layout(self, division: Division) -> Layout:
        counts = np.diff(self._rows if division.sources is None else self._rows[self._groups])
        return Layout(counts, np.minimum(counts, 1), int(division.shard_bytes.sum()))

    def stretches(self, shards: Ints) -> Stretches:
        units = ints(_units(self._sizes, shards, self._seq_len))
        return Stretches(units, self._rows[self._documents.searchsorted(shards[units])], 0 * units[1:])
