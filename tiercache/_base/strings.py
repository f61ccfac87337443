"""Many strings in two arrays, so that ten million keys are not ten million objects."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, expand, ints, starts_of

_BLOCK = 16384
_SIGNPOSTS = 4096
_SEARCHES_BEFORE_SIGNPOSTS = 256


def _decode(raw: memoryview) -> str:
    return str(raw, "utf-8", "surrogateescape")


class Strings:
    def __init__(self, text: NDArray[np.uint8], starts: Ints) -> None:
        self._text, self._starts = text, starts
        self._view = text.data
        self._searches = 0
        self._signposts: list[str] = []

    @classmethod
    def of(cls, values: Iterable[str]) -> "Strings":
        encoded = [value.encode("utf-8", "surrogateescape") for value in values]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), starts_of(ints([len(raw) for raw in encoded])))

    @classmethod
    def join(cls, parts: Sequence["Strings"]) -> "Strings":
        parts = parts or [cls.of([])]
        lengths = np.concatenate([np.diff(part._starts) for part in parts])
        return cls(np.concatenate([part._text for part in parts]), starts_of(lengths))

    @classmethod
    def load(cls, arrays: Arrays, name: str) -> "Strings":
        return cls(arrays[f"{name}.text"], arrays[f"{name}.starts"])

    def store(self, name: str) -> dict[str, NDArray[Any]]:
        return {f"{name}.text": self._text, f"{name}.starts": self._starts}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        return _decode(self._view[self._starts[row] : self._starts[row + 1]])

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _BLOCK):
            starts = self._starts[first : first + _BLOCK + 1]
            text = _decode(self._view[starts[0] : starts[-1]])
            if text.isascii():  # then a byte is a character, and cutting is quicker than decoding each
                yield from [text[start:end] for start, end in pairwise((starts - starts[0]).tolist())]
            else:
                yield from [_decode(self._view[start:end]) for start, end in pairwise(starts.tolist())]

    def pick(self, rows: Ints, skip_bytes: int = 0) -> list[str]:
        """The strings at `rows`, less their first bytes."""
        view = self._view
        bounds = zip((self._starts[rows] + skip_bytes).tolist(), self._starts[rows + 1].tolist(), strict=True)
        return [str(view[start:end], "utf-8", "surrogateescape") for start, end in bounds]

    def take(self, rows: Ints) -> "Strings":
        lengths = self._starts[rows + 1] - self._starts[rows]
        blocks = [self._text[:0]]
        for first in range(0, len(rows), _BLOCK):
            which, place = expand(lengths[first : first + _BLOCK])
            blocks.append(self._text[self._starts[rows[first : first + _BLOCK]][which] + place])
        return Strings(np.concatenate(blocks), starts_of(lengths))

    def search(self, value: str) -> int:
        """The first row not below `value`. The strings must be sorted.

        Once they are searched often, some evenly spaced ones are kept decoded, which saves a dozen slow steps.
        """
        rows, stride = range(len(self)), len(self) // _SIGNPOSTS + 1
        self._searches += 1
        if self._searches == _SEARCHES_BEFORE_SIGNPOSTS:
            self._signposts = self.pick(ints(rows[::stride]))
        if self._signposts:
            after = bisect.bisect_left(self._signposts, value) * stride
            return bisect.bisect_left(
                rows, value, max(0, after - stride + 1), min(after, len(rows)), key=self.__getitem__
            )
        return bisect.bisect_left(rows, value, key=self.__getitem__)
