"""The lengths of documents, and where each starts when they are laid end to end, in about two bytes a document."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, ints, starts_of

_LONG = 0xFFFF
_STEP = 64
_PASS_DOCUMENTS = _STEP << 12

Sizes = Callable[[Ints], Ints]
"""Gives the size of each of some documents."""


class Offsets:
    """The running total of `sizes`. `marks` has it at every 64th document and at the end, and the rest is added up."""

    def __init__(self, count: int, sizes: Sizes, marks: Ints | None = None) -> None:
        self.count, self.sizes = count, sizes
        if marks is None:
            firsts = range(0, count, _PASS_DOCUMENTS)
            parts = (sizes(np.arange(first, min(first + _PASS_DOCUMENTS, count))) for first in firsts)
            sums = [np.add.reduceat(part, np.arange(0, len(part), _STEP)) for part in parts]
            marks = starts_of(np.concatenate([ints([]), *sums]))
        self.marks, self.total = marks, int(marks[-1])

    def _ends(self, steps: Ints) -> Ints:
        """Return a row for each of these marks, with the ends of the documents that follow it."""
        distinct, inverse = np.unique(steps, return_inverse=True)
        documents = distinct[:, None] * _STEP + np.arange(_STEP)
        sizes = self.sizes(np.minimum(documents, self.count - 1).reshape(-1)).reshape(documents.shape)
        ends: Ints = (self.marks[distinct, None] + (sizes * (documents < self.count)).cumsum(axis=1))[inverse]
        return ends

    def starts(self, documents: Ints) -> Ints:
        """Return where each of these documents starts. The count of documents gives the total."""
        steps, places = np.divmod(np.maximum(documents - 1, 0), _STEP)
        starts = np.empty_like(documents)
        for first in range(0, len(documents), _PASS_DOCUMENTS // _STEP):
            part = slice(first, first + _PASS_DOCUMENTS // _STEP)
            starts[part] = np.take_along_axis(self._ends(steps[part]), places[part, None], 1)[:, 0]
        return np.where(documents > 0, starts, 0)

    def holders(self, offsets: Ints) -> Ints:
        """Return the document that holds each of these offsets, which are below the total."""
        steps = self.marks.searchsorted(offsets, "right") - 1
        holders: Ints = steps * _STEP + (self._ends(steps) <= offsets[:, None]).sum(axis=1)
        return holders


class Lengths(Offsets):
    """Lengths as a manifest has them: 16 bits each, and a table of the documents that are longer."""

    def __init__(self, arrays: Arrays) -> None:
        self._short, self._long = arrays["lengths.short"], arrays["lengths.long"]
        super().__init__(len(self._short), self._of, arrays.get("lengths.marks"))

    def _of(self, documents: Ints) -> Ints:
        lengths = ints(self._short[documents])
        if len(self._long[0]) and (is_long := lengths == _LONG).any():
            lengths[is_long] = self._long[1, self._long[0].searchsorted(documents[is_long])]
        return lengths

    def store(self) -> dict[str, NDArray[Any]]:
        return {"lengths.short": self._short, "lengths.long": self._long, "lengths.marks": self.marks}

    @staticmethod
    def part(lengths: Ints) -> dict[str, NDArray[Any]]:
        """Return some lengths in the form that `joined` takes."""
        long = np.flatnonzero(lengths >= _LONG)
        short = np.minimum(lengths, _LONG).astype(np.uint16)
        return {"lengths.short": short, "lengths.long": np.stack([long, lengths[long]])}

    @classmethod
    def joined(cls, parts: Iterable[Arrays]) -> "Lengths":
        """Return the lengths of several parts' documents, one part after another."""
        every: Sequence[Arrays] = [cls.part(ints([])), *parts]
        firsts = starts_of(ints([len(part["lengths.short"]) for part in every]))
        long = [part["lengths.long"] + [[first], [0]] for part, first in zip(every, firsts, strict=False)]
        short = np.concatenate([part["lengths.short"] for part in every])
        return cls({"lengths.short": short, "lengths.long": np.concatenate(long, axis=1)})
