"""Many strings in two arrays, so that ten million keys are not ten million objects."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays, StreamedArray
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

    @staticmethod
    def columns(name: str, blocks: Callable[[], Iterable[tuple["Strings", Ints]]]) -> dict[str, StreamedArray]:
        """Return what `store` would for these rows of these strings, as columns that hold one block at a time."""
        count = text_bytes = 0
        for strings, rows in blocks():
            count, text_bytes = count + len(rows), text_bytes + int(strings._lengths(rows).sum())

        def texts() -> Iterator[NDArray[np.uint8]]:
            return (strings._text_of(rows) for strings, rows in blocks())

        def starts() -> Iterator[Ints]:
            yield (ends := ints([0]))
            for strings, rows in blocks():
                yield (ends := ends[-1] + strings._lengths(rows).cumsum())

        return {
            f"{name}.text": StreamedArray(np.dtype(np.uint8), (text_bytes,), texts),
            f"{name}.starts": StreamedArray(np.dtype(np.int64), (count + 1,), starts),
        }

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
        """Return the strings at `rows`, each without its first `skip_bytes` bytes."""
        view = self._view
        bounds = zip((self._starts[rows] + skip_bytes).tolist(), self._starts[rows + 1].tolist(), strict=True)
        return [str(view[start:end], "utf-8", "surrogateescape") for start, end in bounds]

    def take(self, rows: Ints) -> "Strings":
        blocks = [self._text_of(rows[first : first + _BLOCK]) for first in range(0, len(rows), _BLOCK)]
        return Strings(np.concatenate([self._text[:0], *blocks]), starts_of(self._lengths(rows)))

    def _lengths(self, rows: Ints) -> Ints:
        return self._starts[rows + 1] - self._starts[rows]

    def _text_of(self, rows: Ints) -> NDArray[np.uint8]:
        """Return the bytes of some rows end to end. There must be at least one."""
        if (np.diff(rows) == 1).all():
            return self._text[self._starts[rows[0]] : self._starts[rows[-1] + 1]]
        which, place = expand(self._lengths(rows))
        return self._text.take(self._starts[rows][which] + place)

    def search(self, value: str) -> int:
        """Return the first row that is not below `value`. The strings must be sorted.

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
