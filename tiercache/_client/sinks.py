"""Where a read's bytes go. No I/O.

The daemon lends pieces of the arena in any order, in one part or several, and each piece says where
it belongs in the request's ranges laid end to end. No piece spans two ranges. A sink copies
them out once, into their final form.
"""

import mmap
from collections import defaultdict
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, starts_of

_ALIGNMENT = 64


class Sink(Protocol):
    def start(self, lengths: Ints) -> None:
        """Begin a read of ranges with these lengths, and forget any earlier attempt at it."""

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None: ...


class Slices:
    """Collects real `bytes`: one for each range, or for each of `cuts` (starts and lengths) through them."""

    def __init__(self, cuts: tuple[Ints, Ints] | None = None) -> None:
        self._cuts = cuts

    def start(self, lengths: Ints) -> None:
        self._starts, self._lengths = self._cuts or (starts_of(lengths)[:-1], lengths)
        self._values = [b""] * len(self._starts)
        self._fragments: defaultdict[int, list[tuple[int, bytes]]] = defaultdict(list)

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        if self._cuts:
            self._take_cuts(arena, positions, addresses, lengths)
        else:
            bounds = zip(addresses.tolist(), (addresses + lengths).tolist(), strict=True)
            self.put(positions, lengths, [arena[start:stop] for start, stop in bounds])

    @property
    def is_uncut(self) -> bool:
        return self._cuts is None

    def put(self, positions: Ints, lengths: Ints, pieces: list[bytes]) -> None:
        """Take pieces that need no copying. There must be no cuts."""
        numbers, values = self._starts.searchsorted(positions, "right") - 1, self._values
        for number, piece in zip(numbers.tolist(), pieces, strict=True):
            if piece:
                values[number] = piece
        for at in (lengths != self._lengths[numbers]).nonzero()[0].tolist():
            if pieces[at]:
                self._fragments[numbers[at]].append((positions[at], pieces[at]))

    def _take_cuts(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        order = positions.argsort()
        positions, shifts, ends = positions[order], (addresses - positions)[order], (positions + lengths)[order]
        starts, stops = self._starts, self._starts + self._lengths
        first, after = ends.searchsorted(starts, "right"), positions.searchsorted(stops)
        touched = np.flatnonzero((first < after) & (stops > starts))
        first, after, starts, stops = first[touched], after[touched], starts[touched], stops[touched]
        whole = (positions[first] <= starts) & (stops <= ends[first])
        bounds = ((starts + shifts[first])[whole].tolist(), (stops + shifts[first])[whole].tolist())
        values = self._values
        for number, start, stop in zip(touched[whole].tolist(), *bounds, strict=True):
            values[number] = arena[start:stop]
        for at in np.flatnonzero(~whole).tolist():
            for piece in range(first[at], after[at]):
                start, stop = max(starts[at], positions[piece]), min(stops[at], ends[piece])
                self._fragments[touched[at]].append((start, arena[start + shifts[piece] : stop + shifts[piece]]))

    def result(self) -> list[bytes]:
        while self._fragments:
            number, fragments = self._fragments.popitem()
            self._values[number] = b"".join([data for _, data in sorted(fragments)])
        return self._values


def _gathered(source: NDArray[np.uint8], windows: NDArray[np.uint8], addresses: Ints) -> NDArray[np.uint8]:
    """Return the windows at these addresses, end to end.

    TensorFlow and JAX copy an array again unless it is aligned. NumPy gathers into memory of our choice only
    from rows that do not overlap.
    """
    width = windows.shape[1]
    rows, skews = np.divmod(addresses, width)
    if skews.any():
        return windows[addresses].reshape(-1)
    room = np.empty(len(rows) * width + _ALIGNMENT, np.uint8)
    result = room[-room.ctypes.data % _ALIGNMENT :][: len(rows) * width]
    table = source[: len(source) // width * width].reshape(-1, width)
    table.take(rows, 0, result.reshape(-1, width), "clip")  # the mode that needs no second buffer
    return result


class Flat:
    """Fills one buffer, `into` or its own. Ranges of one length are gathered with no loop in Python."""

    def __init__(self, into: memoryview | None = None) -> None:
        self._into = into

    def start(self, lengths: Ints) -> None:
        self._total_bytes = int(lengths.sum())
        self._row_bytes = int(lengths[0]) if len(lengths) > 8 and (lengths == lengths[0]).all() else 0
        self._buffer = None if self._into is None else np.frombuffer(self._into, np.uint8)

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        source, width = np.frombuffer(arena, np.uint8), self._row_bytes
        if 0 < width <= len(source):
            windows = np.ndarray((len(source) - width + 1, width), np.uint8, source, strides=(1, 1))
            whole = lengths == width
            if self._buffer is None:
                # Rows that this part lacks are filled from anywhere, and overwritten when they come.
                picks = np.zeros(self._total_bytes // width, np.int64)
                picks[positions[whole] // width] = addresses[whole]
                self._buffer = _gathered(source, windows, picks)
            else:
                rows = self._buffer[: self._total_bytes].reshape(-1, width)
                rows[positions[whole] // width] = windows[addresses[whole]]
            positions, addresses, lengths = positions[~whole], addresses[~whole], lengths[~whole]
        buffer = self.result()
        for position, address, length in zip(positions.tolist(), addresses.tolist(), lengths.tolist(), strict=True):
            buffer[position : position + length] = source[address : address + length]

    def result(self) -> NDArray[np.uint8]:
        if self._buffer is None:
            self._buffer = np.empty(self._total_bytes, np.uint8)
        return self._buffer
