"""The members of a tar archive, from its headers. No I/O: the caller supplies the bytes.

The standard library's `tarfile` takes a damaged header for the end of the archive, which would
silently lose samples. Tests hold this reader to `tarfile`'s results on whole archives.
"""

import posixpath
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tiercache._base.units import GIB, MIB
from tiercache._formats.reading.scanning import ReadAt, ScanError

BLOCK = 512
_RECORD = 20 * BLOCK
_LARGER_RECORDS = (126 * BLOCK, *(1 << bits for bits in range(15, 25)))  # what `tar -b` and `dd` are given
# The large blocking factors that people choose. If every factor counted, one would explain any zeros.
_ROUND_FACTORS = (640, *range(600, 4097, 100), *range(768, 4097, 256), *range(1000, 32768, 1000))
_MAX_PADDING_BYTES = 16 * MIB + 3 * BLOCK
_LAST_BYTES = 64
_ZEROS = bytes(BLOCK)
_MAX_EXTENSION_BYTES = MIB
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"LKxXg"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}


class TarError(ScanError):
    """The archive is damaged, or holds something that cannot be read by ranges."""


class LinkError(TarError):
    """A hard link's target is not among the members before it."""


class Member(NamedTuple):
    name: str
    offset: int
    size: int


class HardLink(Member):
    """A hard link, with the offset and size of its target's data."""


class Padding(NamedTuple):
    """More zeros at an archive's end than the default blocking factor leaves. `text` says where they are.

    They are `is_suspect` if, by this archive alone, they could as well have taken the place of members.
    """

    text: str
    size_bytes: int
    is_suspect: bool


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _stated_size(block: bytes) -> int:
    """Return the size that a header states, or a negative number if the block is no header."""
    try:
        stated, size = _number(block[148:156]) - 256, _number(block[124:136])
    except ValueError:
        return -1
    summed = block[:148] + block[156:]
    # The low half of an Adler-32 is the sum of up to 256 bytes, and takes half the time of `sum`.
    total = (zlib.adler32(summed[:256], 0) & 0xFFFF) + (zlib.adler32(summed[256:], 0) & 0xFFFF)
    # Some old programs summed signed bytes.
    return size if stated == total or stated == sum(byte - (byte & 128) * 2 for byte in summed) else -1


def is_header_of(block: bytes, key: str, size: int) -> bool:
    """Whether this can be the header of a member of this size, whose name is the key and an extension."""
    if block[124:135] == b"%011o" % size and block.startswith(f"{key}.".encode(errors="surrogateescape")):
        return True
    # A name that is long or not ASCII, or a size of 8 GiB, may be in an extended header instead.
    is_named = len(key) > 64 or not key.isascii() or f"{key.rpartition('/')[2]}.".encode() in block[:100]
    return (stated := _stated_size(block)) >= 0 and is_named and (stated == size or size >= 8 * GIB)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits) + 2:
            raise ValueError
        key, _, value = data[at + len(digits) + 1 : at + int(digits) - 1].partition(b"=")
        records[key] = value
        at += int(digits)
    if not records.get(b"size", b"0").isdigit():
        raise ValueError
    return records


def _not_a_header(block: bytes, at: int, previous: str) -> TarError:
    if at:
        return TarError(f"the header at byte {at}, after {previous}, is damaged")
    kind = next((kind for magic, kind in _COMPRESSIONS.items() if block.startswith(magic)), None)
    if kind:
        return TarError(f"it is compressed with {kind}, so it cannot be read by ranges")
    return TarError("it is not a tar, or its header at byte 0 is damaged")


def _is_usual_padding(blocks: int, end: int) -> bool:
    """Whether so many zero blocks can be an end marker and its padding, under the commonest blocking factors."""
    return (blocks - 2) * BLOCK < max((record for record in _LARGER_RECORDS if end % record == 0), default=2 * _RECORD)


def _zeros(blocks: int, end: int, previous: str) -> str:
    return f"bytes {end - blocks * BLOCK} to {end}, after {previous}, are zeros"


def _check_end(blocks: int, end: int, previous: str, ends_in_zeros: bool) -> Padding | None:
    """Tell the padding of `tar -b` from zeros that have taken the place of members, as in a broken download.

    Padding fills the last record, so some blocking factor must divide the archive's blocks and exceed the padding.
    Damage seldom starts exactly between two members, so it shows as a last member that, unlike the others,
    `ends_in_zeros`.
    """
    if (padding_bytes := (blocks - 2) * BLOCK) < _RECORD:
        return None

    def explains(factor: int) -> bool:
        return not ends_in_zeros and blocks - 2 < factor and end % (factor * BLOCK) == 0

    has_default_records = end % _RECORD == 0
    factor = next(filter(explains, [*_ROUND_FACTORS, *range(1, 513 if has_default_records else 32769)]), 0)
    if not factor and not _is_usual_padding(blocks, end):
        raise TarError(f"it is damaged: {_zeros(blocks, end, previous)}")
    is_odd = factor > 4096 and factor not in _ROUND_FACTORS and not _is_usual_padding(blocks, end)
    return Padding(_zeros(blocks, end, previous), padding_bytes, has_default_records or is_odd)


def members(read: ReadAt, size: int, start: int = 0, on_padding: Callable[[Padding], Any] = bool) -> Iterator[Member]:
    """Yield the regular files and the hard links to them, from the header at `start` on.

    `read(offset, length)` is only asked for rising offsets. `on_padding` is told of long padding at the end.
    """
    at, name, zero_blocks = start, "the start", 0
    ends_in_zeros, zeros_are_usual = not start, False
    overrides: dict[bytes, bytes] = {}
    earlier: dict[str, Member | None] = {}
    while at < size:
        block = read(at, min(BLOCK, size - at))
        if not overrides and (block == _ZEROS or (zero_blocks and not block.strip(b"\0"))):
            at, zero_blocks = at + BLOCK, zero_blocks + 1  # another archive may follow, as after `cat`
            continue
        if len(block) < BLOCK and at:
            raise TarError(f"it is cut short at byte {size}, in the header after {name}")
        # An archive that another follows ends on a record.
        if zero_blocks and (zero_blocks == 1 or at % _RECORD or not _is_usual_padding(zero_blocks, at)):
            raise TarError(f"it is damaged: {_zeros(zero_blocks, at, name)}")
        if len(block) < BLOCK or (length := _stated_size(block)) < 0:
            raise _not_a_header(block, at, name)
        kind, zero_blocks = block[156:157], 0
        if kind in _EXTENSIONS:
            if length > _MAX_EXTENSION_BYTES or at + BLOCK + length > size:
                raise TarError(f"the extended header at byte {at}, after {name}, is cut short or over 1 MiB")
            try:
                if kind in b"xX" and length:
                    overrides |= _pax_records(read(at + BLOCK, length))
                elif kind in b"LK" and length:
                    overrides[b"path" if kind == b"L" else b"linkpath"] = read(at + BLOCK, length).partition(b"\0")[0]
            except ValueError:
                raise _not_a_header(block, at + BLOCK, name) from None
        else:
            raw = block[:100].partition(b"\0")[0]
            if block[345] and block[257:263] == b"ustar\0":
                raw = block[345:500].partition(b"\0")[0] + b"/" + raw
            raw = overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or raw
            name = raw.decode(errors="surrogateescape")
            length = 0 if kind in _WITHOUT_DATA else int(overrides.get(b"size", length))
            if kind == b"S" or (overrides and any(key.startswith(b"GNU.sparse.") for key in overrides)):
                raise TarError(f"{name} at byte {at} is a sparse member. To read it, pack the shard without --sparse")
            if at + BLOCK + length > size:
                raise TarError(f"it is cut short at byte {size}, in {name}, which ends at {at + BLOCK + length}")
            member = Member(name, at + BLOCK, length) if kind in _REGULAR and not name.endswith("/") else None
            if kind == b"1":
                member = _link(name, overrides.get(b"linkpath") or block[157:257].partition(b"\0")[0], at, earlier)
            else:
                earlier[posixpath.normpath(name)] = member
            if member:
                yield member
            last = min(length, _LAST_BYTES) if size - at - length <= _MAX_PADDING_BYTES else 0
            zeros_are_usual |= ends_in_zeros and len(earlier) > 1
            ends_in_zeros, overrides = last > 0 and not any(read(at + BLOCK + length - last, last)), {}
        at += BLOCK + -(-length // BLOCK) * BLOCK
    if not zero_blocks:
        raise TarError(f"it is cut short at byte {size}, after {name}: it lacks a tar's end marker")
    if padding := _check_end(zero_blocks, at, name, ends_in_zeros and not zeros_are_usual):
        on_padding(padding)


def _link(name: str, raw_target: bytes, at: int, earlier: dict[str, Member | None]) -> HardLink | None:
    """The hard link at this byte, which joins the `earlier` entries. It is None if it adds no regular file."""
    path, target = posixpath.normpath(name), posixpath.normpath(raw_target.decode(errors="surrogateescape"))
    if target not in earlier:
        raise LinkError(f"{name} at byte {at} is a hard link to {target}, which is missing from the members before it")
    is_new, earlier[path] = earlier.get(path) is not earlier[target], earlier[target]
    # Given a file twice, as by `find | tar -T -`, GNU tar stores the second as a link.
    return HardLink(name, *found[1:]) if is_new and (found := earlier[target]) else None
