"""The index of one tier: which ranges of which objects it holds, and where. No I/O.

An extent's key is its object's digest followed by its offset, big-endian, so that one sorted array
answers a whole batch of lookups. Inserts go to a small array that is merged into the large one now
and then. Freeing a segment touches neither: an extent is alive only while its segment still has the
generation number that it was written under. Callers insert only holes, so live extents never overlap.
"""

import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache import _native
from tiercache._base.ranges import Flags, Ints, Ranges, expand

KEY = np.dtype("S24")
EXTENT = np.dtype([("address", "<i8"), ("length", "<u4"), ("generation", "<u4"), ("mark", "<u4"), ("flight", "<u4")])
pack_extent = struct.Struct("<q4I").pack
_DEAD = 0xFFFFFFFF
_QUIET_LOOKUPS = 64

Keys = NDArray[np.bytes_]
Extents = NDArray[np.void]
Digests = NDArray[np.uint64]


def make_keys(digests: Digests, offsets: Ints) -> Keys:
    words = np.empty((len(offsets), 3), np.uint64)
    words[:, :2] = digests
    words[:, 2] = offsets.byteswap().view(np.uint64)
    return words.view(KEY).reshape(-1)


def split_keys(keys: Keys) -> tuple[Digests, Ints]:
    words = keys.view(np.uint64).reshape(-1, 3)
    return words[:, :2], words[:, 2].byteswap().view(np.int64)


def _same(first: Digests, second: Digests) -> Flags:
    same: Flags = (first[:, 0] == second[:, 0]) & (first[:, 1] == second[:, 1])
    return same


@dataclass(slots=True)
class Found:
    """The parts of some ranges that a tier holds, each inside one extent, and the parts that it lacks."""

    pieces: Ranges
    extents: Extents
    skipped: Ints
    """How far into its extent each piece starts."""
    holes: Ranges

    @property
    def addresses(self) -> Ints:
        addresses: Ints = self.extents["address"] + self.skipped
        return addresses

    def only(self, which: NDArray[Any] | slice) -> "Found":
        return Found(self.pieces[which], self.extents[which], self.skipped[which], self.holes)


@dataclass(slots=True)
class _Level:
    keys: Keys = field(default_factory=lambda: np.empty(0, KEY))
    extents: Extents = field(default_factory=lambda: np.empty(0, EXTENT))

    def after(self, keys: Keys) -> Ints:
        """Return how many of its keys are at most each of these."""
        if not _native.compiled:
            return self.keys.searchsorted(keys, "right")
        _native.compiled.count_keys(self.keys, keys, counts := np.empty(len(keys), np.int64))
        return counts


class ExtentMap:
    """Finds ranges in a tier. `generations` is the pool's own array, and a segment starts at `slot * stride`."""

    def __init__(self, generations: NDArray[np.uint32], stride: int) -> None:
        self._generations, self._stride = generations, stride
        self._large, self._small = _Level(), _Level()
        self._quiet_lookups = 0

    @property
    def memory_bytes(self) -> int:
        return (len(self._large.keys) + len(self._small.keys)) * (KEY.itemsize + EXTENT.itemsize)

    def _alive(self, extents: Extents) -> Flags:
        alive: Flags = self._generations[extents["address"] // self._stride] == extents["generation"]
        return alive

    def _merge(self, level: _Level, keys: Keys, extents: Extents) -> None:
        """Add sorted extents to a level, one column at a time to keep the peak low."""
        if not (alive := self._alive(level.extents)).all():
            level.keys = level.keys[alive]
            level.extents = level.extents.compress(alive)
        new = np.zeros(len(level.keys) + len(keys), bool)
        new[level.keys.searchsorted(keys) + np.arange(len(keys))] = True
        for name, added in (("keys", keys), ("extents", extents)):
            raw = np.dtype((np.void, added.itemsize))
            merged = np.empty(len(new), raw)
            merged[new], merged[~new] = added.view(raw), getattr(level, name).view(raw)
            setattr(level, name, merged.view(added.dtype))

    def compact(self) -> None:
        """Merge the levels, and forget the extents of freed segments."""
        small, self._small = self._small, _Level()
        alive = self._alive(small.extents)
        self._merge(self._large, small.keys[alive], small.extents.compress(alive))

    def insert(self, keys: Keys, extents: Extents) -> None:
        order = keys.argsort()
        order = order[self._alive(extents)[order]]
        self._merge(self._small, keys[order], extents.take(order))
        self._quiet_lookups = 0
        if len(self._small.keys) > max(1024, 16 * len(self._large.keys) ** 0.5):
            self.compact()

    def restore(self, keys: Keys, extents: Extents) -> None:
        """Fill an empty map. Where saved extents overlap, the later write wins."""
        order = keys.argsort()
        keys, extents = keys[order], extents.take(order)
        while True:
            digests, offsets = split_keys(keys)
            clash = _same(digests[1:], digests[:-1]) & (offsets[1:] < (offsets + extents["length"])[:-1])
            if not clash.any():
                break
            first = np.flatnonzero(clash)
            age = (extents["generation"].astype(np.uint64) << 32) + (extents["address"] % self._stride).view(np.uint64)
            keep = np.ones(len(keys), bool)
            keep[first + (age[first + 1] < age[first])] = False
            keys, extents = keys[keep], extents.compress(keep)
        self._large = _Level(keys, extents)

    def discard(self, keys: Keys) -> None:
        """Forget the extents that start exactly at `keys`."""
        self.set_field(keys, "generation", _DEAD)

    def set_field(self, keys: Keys, name: str, value: int) -> None:
        for level in (self._large, self._small):
            if len(level.keys):
                at = np.minimum(level.keys.searchsorted(keys), len(level.keys) - 1)
                level.extents[name][at[level.keys[at] == keys]] = value

    def everything(self) -> tuple[Keys, Extents]:
        self.compact()
        return self._large.keys, self._large.extents

    def find(self, digests: Digests, ranges: Ranges) -> Found:
        """Look up nonempty `ranges`, each of the object with the digest at the same position."""
        self._quiet_lookups += 1
        if self._quiet_lookups > _QUIET_LOOKUPS and len(self._small.keys):
            self.compact()
        keys, ends = make_keys(digests, ranges.offsets), ranges.ends
        levels = [level for level in (self._large, self._small) if len(level.keys) and len(ranges)]
        matches = [self._overlaps(level, keys, digests, ranges.offsets, ends) for level in levels]
        if not (matches := [match for match in matches if len(match[0])]):
            return Found(ranges[:0], np.empty(0, EXTENT), ends[:0], ranges)
        parents, extents, starts = matches[0] if len(matches) == 1 else map(_joined, zip(*matches, strict=True))
        offsets = np.maximum(starts, ranges.offsets[parents])
        lengths = np.minimum(starts + extents["length"], ends[parents]) - offsets
        pieces = Ranges(ranges.rows[parents], offsets, lengths, ranges.tags[parents])
        whole = pieces.total_bytes == ranges.total_bytes
        return Found(pieces, extents, offsets - starts, ranges[:0] if whole else ranges.without(parents, pieces))

    def _overlaps(
        self, level: _Level, keys: Keys, digests: Digests, offsets: Ints, ends: Ints
    ) -> tuple[Ints, Extents, Ints]:
        """Return each live extent that overlaps a range: the range's position, the extent, and its offset."""
        first = level.after(keys)
        found_digests, starts = split_keys(level.keys.take(first - 1))
        extents = level.extents.take(first - 1)
        reach = starts + extents["length"]
        hit = (first > 0) & _same(found_digests, digests) & (reach > offsets) & self._alive(extents)
        parents = np.arange(len(keys))
        unfinished = np.flatnonzero(~hit | (reach < ends))
        if not len(unfinished):
            return parents, extents, starts
        last = level.after(make_keys(digests[unfinished], ends[unfinished] - 1))
        if not (counts := last - first[unfinished]).any():  # as where each object is one extent, or absent
            return parents[hit], extents.compress(hit), starts[hit]
        which, place = expand(counts)
        later = first[unfinished][which] + place
        more = level.extents.take(later)
        alive = self._alive(more)
        return (
            np.concatenate([parents[hit], unfinished[which][alive]]),
            _joined((extents.compress(hit), more.compress(alive))),
            np.concatenate([starts[hit], split_keys(level.keys[later])[1][alive]]),
        )


def _joined(parts: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    """Concatenate as raw bytes, which NumPy does many times faster than records."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
