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

from tiercache import _native
from tiercache._base.ranges import Ints, starts_of

_ALIGNMENT = 64
_FEW_PIECES = 8


class Sink(Protocol):
    def start(self, lengths: Ints) -> None:
        """Begin a read of ranges with these lengths, and forget any earlier attempt at it."""

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None: ...


def _slices(arena: mmap.mmap | bytes, addresses: Ints, lengths: Ints) -> list[bytes]:
    if _native.compiled:
        return _native.compiled.slices(arena, *map(np.ascontiguousarray, (addresses, lengths)))
    return [arena[start:stop] for start, stop in zip(addresses.tolist(), (addresses + lengths).tolist(), strict=True)]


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
            self.put(positions, lengths, _slices(arena, addresses, lengths))

    @property
    def is_uncut(self) -> bool:
        return self._cuts is None

    def put(self, positions: Ints, lengths: Ints, pieces: list[bytes]) -> None:
        """Take pieces that need no copying. There must be no cuts."""
        if (
            len(pieces) == len(self._values)
            and positions.tobytes() == self._starts.tobytes()
            and lengths.tobytes() == self._lengths.tobytes()
        ):
            self._values = pieces  # nearly always: each range is one piece, and they come in order
            return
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
        pieces, values = _slices(arena, (starts + shifts[first])[whole], (stops - starts)[whole]), self._values
        for number, value in zip(touched[whole].tolist(), pieces, strict=True):
            values[number] = value
        for at in np.flatnonzero(~whole).tolist():
            for piece in range(first[at], after[at]):
                start, stop = max(starts[at], positions[piece]), min(stops[at], ends[piece])
                self._fragments[touched[at]].append((start, arena[start + shifts[piece] : stop + shifts[piece]]))

    def result(self) -> list[bytes]:
        while self._fragments:
            number, fragments = self._fragments.popitem()
            self._values[number] = b"".join([data for _, data in sorted(fragments)])
        return self._values


class Flat:
    """Fills one buffer, `into` or its own."""

    def __init__(self, into: memoryview | None = None) -> None:
        self._into = into

    def start(self, lengths: Ints) -> None:
        self._total_bytes = int(lengths.sum())
        self._buffer = None if self._into is None else np.frombuffer(self._into, np.uint8)

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        buffer = self.result()
        if _native.compiled:
            positions, addresses, lengths = map(np.ascontiguousarray, (positions, addresses, lengths))
            _native.compiled.scatter(buffer, positions, arena, addresses, lengths)
            return
        source = np.frombuffer(arena, np.uint8)
        if len(lengths) > _FEW_PIECES and (width := int(lengths.max())):  # such as token windows, nearly all whole
            whole = lengths == width
            _windows(buffer, width)[positions[whole]] = _windows(source, width)[addresses[whole]]
            positions, addresses, lengths = positions[~whole], addresses[~whole], lengths[~whole]
        for position, address, length in zip(positions.tolist(), addresses.tolist(), lengths.tolist(), strict=True):
            buffer[position : position + length] = source[address : address + length]

    def result(self) -> NDArray[np.uint8]:
        if self._buffer is None:  # TensorFlow and JAX copy an array again unless it is aligned
            room = np.empty(self._total_bytes + _ALIGNMENT, np.uint8)
            self._buffer = room[-room.ctypes.data % _ALIGNMENT :][: self._total_bytes]
        return self._buffer


def _windows(data: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    """Return a view in which each row is the `width` bytes from one position."""
    return np.ndarray((len(data) - width + 1, width), np.uint8, data, strides=(1, 1))
