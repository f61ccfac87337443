"""Finds the keys of an LMDB file, and where each value lies, by reading only the pages of its tree.

The library would need a local copy of the whole file, and trusts it so far that a damaged one kills the process.
Layouts are those of `mdb.c` in LMDB 0.9 and 1.0, on 64-bit little-endian machines.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Flags, Ints, expand, ints, starts_of
from tiercache._base.strings import Strings
from tiercache._base.units import KIB, MIB
from tiercache._formats.common.tabular import DamageError, OtherFormatError, UnsupportedError, Walk

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_VERSIONS = {16: 1, 24: 3}  # by the size of a page's header
_META = struct.Struct("<4sI16xI44x4xHH24xQq8xQ")
_META_BYTES = max(_VERSIONS) + _META.size
_PAGE_SIZES = [1 << bits for bits in range(8, 17)]
_MAX_DEPTH = 32
_BRANCH, _LEAF = 1, 2
_NODE_BYTES = 8
_ON_OWN_PAGES = 1
_DUPLICATE_KEYS = 4
_MOST_BYTES, _LEAST_BYTES = 32 * MIB, 256 * KIB


class LmdbEntries(NamedTuple):
    keys: Strings
    offsets: Ints
    lengths: Ints


class _Meta(NamedTuple):
    header_bytes: int
    page_bytes: int
    flags: int
    depth: int
    entries: int
    root: int
    transaction: int


def _meta(page: bytes, offset: int) -> _Meta:
    for header_bytes, expected in _VERSIONS.items():
        if len(page) == _META_BYTES and page[header_bytes:].startswith(_MAGIC):
            _, version, *fields = _META.unpack_from(page, header_bytes)
            meta = _Meta(header_bytes, *fields)
            if version == expected and meta.page_bytes in _PAGE_SIZES and meta.depth <= _MAX_DEPTH:
                return meta
    raise (DamageError if offset else OtherFormatError)(
        f"it has no header of a 64-bit LMDB 0.9 or 1.0 file at byte {offset}"
    )


class _Nodes:
    """All the nodes of some pages of one kind, in order. `at` is where each starts in the pages laid end to end."""

    def __init__(self, meta: _Meta, numbers: Ints, data: bytes, kind: int) -> None:
        self._meta, self._numbers, self._data = meta, numbers, np.frombuffer(data, np.uint8)
        size, header = meta.page_bytes, meta.header_bytes
        base = 0 if _VERSIONS[header] == 1 else header  # what positions in a page are counted from
        self._pages = np.arange(len(numbers))
        starts = self._pages * size
        counts = (self.numbers(starts + header - 4, 2) + base - header) // 2
        is_sound = (self.numbers(starts, 8) == numbers) & (self.numbers(starts + header - 6, 2) == kind)
        self.check(is_sound & (counts > 0) & (header + 2 * counts <= size), "is damaged")
        self._pages, positions = expand(counts)
        self._starts = starts[self._pages]
        self.at = self._starts + base + self.numbers(self._starts + header + 2 * positions, 2)
        self.check(self.at >= self._starts + header + 2 * counts[self._pages], "is damaged")
        self.check_inside(self.at + _NODE_BYTES)

    def numbers(self, at: Ints, width: int) -> Ints:
        digits = np.zeros((len(at), 8), np.uint8)
        digits[:, :width] = self._data[at[:, None] + np.arange(width)]
        return ints(digits.view("<i8")[:, 0])

    def check(self, is_sound: Flags, problem: str) -> None:
        if not is_sound.all():
            offset = self._numbers[self._pages[is_sound.argmin()]] * self._meta.page_bytes
            raise DamageError(f"its page at byte {offset} {problem}")

    def check_inside(self, ends: Ints) -> None:
        self.check(ends <= self._starts + self._meta.page_bytes, "is damaged")

    def entries(self, file_bytes: int) -> LmdbEntries:
        meta, at = self._meta, self.at
        lengths, flags, key_lengths = self.numbers(at, 4), self.numbers(at + 4, 2), self.numbers(at + 6, 2)
        self.check(flags <= _ON_OWN_PAGES, "names a sub-database, and only an environment's main database is read")
        is_apart = flags == _ON_OWN_PAGES
        values = at + _NODE_BYTES + key_lengths + (key_lengths & 1) * (_VERSIONS[meta.header_bytes] > 1)
        self.check_inside(values + np.where(is_apart, 8, lengths))
        offsets = self._numbers[self._pages] * meta.page_bytes + values - self._starts
        pages = self.numbers(values[is_apart], 8).clip(0, file_bytes)
        offsets[is_apart] = np.where(pages > 1, pages * meta.page_bytes + meta.header_bytes, file_bytes + 1)
        self.check(offsets + lengths <= file_bytes, f"has a value beyond the file's end, at byte {file_bytes}")
        owners, positions = expand(key_lengths)
        text: NDArray[np.uint8] = self._data[at[owners] + _NODE_BYTES + positions]
        return LmdbEntries(Strings(text, starts_of(key_lengths)), offsets, lengths)


def entries(files: int, info: ObjectInfo) -> Walk[LmdbEntries]:
    """Find the main database's last committed entries, in key order. `files` is how many are being read at once."""
    meta = _meta((yield [(0, _META_BYTES)])[0], 0)
    other = _meta((yield [(meta.page_bytes, _META_BYTES)])[0], meta.page_bytes)
    meta = max(meta, other, key=lambda meta: meta.transaction)
    if meta.flags & _DUPLICATE_KEYS:
        raise UnsupportedError(
            "its header at byte 0 allows several values for a key (dupsort), and a sample has one. "
            "To read it, copy it to a database with one key for each value"
        )
    size, found = meta.page_bytes, list[LmdbEntries]()
    level, step = ints([meta.root]), max(_LEAST_BYTES, _MOST_BYTES // files) // size
    for depth in range(meta.depth, 0, -1):
        if len(beyond := level[(level < 2) | (level >= info.size // size)]):
            raise DamageError(f"it ends at byte {info.size}, but its tree has a page at byte {int(beyond[0]) * size}")
        distinct, uses = np.unique(level, return_counts=True)
        if uses.max() > 1:
            raise DamageError(f"its tree has the page at byte {distinct[uses.argmax()] * size} twice")
        children = []
        for numbers in np.split(level, range(step, len(level), step)):
            pages = yield [(number * size, size) for number in numbers.tolist()]
            nodes = _Nodes(meta, numbers, b"".join(pages), _BRANCH if depth > 1 else _LEAF)
            if depth > 1:
                children.append(nodes.numbers(nodes.at, 6))
            else:
                found.append(nodes.entries(info.size))
        level = np.concatenate([level[:0], *children])
    result = join(found)
    if len(result.keys) != meta.entries:
        raise DamageError(f"its tree at byte {meta.root * size} has {len(result.keys)} keys, not {meta.entries}")
    return result


def join(parts: list[LmdbEntries]) -> LmdbEntries:
    offsets, lengths = [part.offsets for part in parts], [part.lengths for part in parts]
    keys = Strings.join([part.keys for part in parts])
    return LmdbEntries(keys, np.concatenate([ints([]), *offsets]), np.concatenate([ints([]), *lengths]))
