"""The `.idx` files that DALI's `wds2idx` leaves beside tar shards.

The first line has the version and the count of samples. Each later line is a sample: for every member its extension,
the offset and size of its data, and since v1.2 its name. Without names there are no keys, so v1.1 gives only a count.

Nothing ties such a file to its tar. So the tar's two ends, and each unusual gap between members, are checked when it
is indexed, and every member's header when the member is read.
"""

import itertools
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import ints
from tiercache._base.units import KIB, MIB
from tiercache._base.urls import without_query
from tiercache._formats.base import Indexing
from tiercache._formats.reading import compression
from tiercache._formats.webdataset import tar
from tiercache._formats.webdataset.shard_index import ShardIndex, grouped

log = logging.getLogger("tiercache")

_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?v1\.([12]) +(\d{1,12})")
_MAX_FILE_BYTES = 256 * MIB
_MAX_KINDS = 64
# With more or longer gaps than these to check, a scan costs less.
_MAX_GAPS, _MAX_GAP_BYTES = 16, 256 * KIB


class _WrongError(Exception):
    """The file is no index of its tar."""


class _Gap(NamedTuple):
    """The bytes before a member's data that no earlier member takes, or with None those after the last."""

    start: int
    end: int
    member: tar.Member | None


def _urls(shard: str) -> list[str]:
    if compression.by_extension(shard) or without_query(shard) != shard:
        return []
    return [shard.removesuffix(".tar") + ".idx", shard + ".idx"]


def files(job: Indexing, shards: ObjectTable) -> list[ObjectInfo]:
    """Find `name.idx`, or else `name.tar.idx`, for each uncompressed shard."""
    choices = list(filter(None, map(_urls, shards.urls)))
    search = len(choices) > 1
    return job.beside([urls[0] for urls in choices], search) or job.beside([urls[1] for urls in choices], search)


def _parsed(raw: bytes) -> list[tar.Member] | int:
    """Return the members of a v1.2 file, or a v1.1 file's count of samples, which is 0 if it cannot be trusted."""
    first, *lines = [line.strip() for line in raw.splitlines() if line.strip()] or [b""]
    if not (header := _FIRST_LINE.fullmatch(first)):
        raise _WrongError("it does not start like a v1.1 or v1.2 file of wds2idx")
    if int(header[2]) != len(lines) or not lines:
        raise _WrongError(f"it says {int(header[2])} samples, and lists {len(lines)}")
    if header[1] == b"1":
        # Two lines with no extension in common may be the halves of a sample whose members lie apart.
        kinds = list({frozenset(line.split()[::3]) for line in lines})[:_MAX_KINDS]
        return 0 if any(one.isdisjoint(other) for one, other in itertools.combinations(kinds, 2)) else len(lines)
    members = []
    for number, line in enumerate(lines, 2):
        words = line.split()
        if len(words) % 4 or not all(word.isdigit() and len(word) < 18 for word in words[1::4] + words[2::4]):
            raise _WrongError(f"its line {number} is not extensions, offsets, sizes and names")
        for offset, size, name in zip(words[1::4], words[2::4], words[3::4], strict=True):
            members.append(tar.Member(name.decode(errors="surrogateescape"), int(offset), int(size)))
    return members


def _gaps(members: list[tar.Member], shard_bytes: int) -> list[_Gap] | None:
    """The gaps to check, or None where that is too much work."""
    offsets, sizes = ints([member[1:] for member in members]).T
    starts, ends = np.append(0, offsets + -(-sizes // tar.BLOCK) * tar.BLOCK), np.append(offsets, shard_bytes)
    if (offsets % tar.BLOCK).any() or (ends - starts).min() < tar.BLOCK:
        raise _WrongError("its members overlap, or do not fit in the shard")
    lengths = (ends - starts)[:-1]
    chosen = sorted({0, int(lengths.argmin()), *np.flatnonzero(lengths > lengths.min()).tolist(), len(members) - 1})
    chosen.append(len(members))
    if len(chosen) > _MAX_GAPS or (ends - starts)[chosen].max() > _MAX_GAP_BYTES:
        return None
    return [_Gap(int(starts[at]), int(ends[at]), members[at] if at < len(members) else None) for at in chosen]


def _check(gap: _Gap, data: bytes, shard_bytes: int) -> None:
    """Raise unless the gap's member is the first file after its start, apart from files that belong to no sample."""

    def read(offset: int, length: int) -> bytes:
        if offset >= gap.end:
            raise _WrongError(f"the shard has no such member at byte {gap.end}")
        return data[offset - gap.start : offset - gap.start + length]

    try:
        for found in tar.members(read, shard_bytes, gap.start):
            if found == gap.member:
                return
            if grouped([found]):
                raise _WrongError(f"it does not list {found.name}, of {found.size} bytes at byte {found.offset}")
    except tar.LinkError:
        raise
    except tar.TarError:
        raise _WrongError(f"the shard has no header at or after byte {gap.start}") from None
    if gap.member:
        raise _WrongError(f"the shard has no {gap.member.name} at byte {gap.end}")


def _ignore(info: ObjectInfo, error: Exception) -> None:
    log.warning("tiercache: %s is stale or damaged (%s), so its shard is scanned: run wds2idx again", info.url, error)


def indexes(job: Indexing, shards: ObjectTable) -> Iterator[tuple[int, ShardIndex | int]]:
    """The rows that have a sound `.idx` among the job's side files, each with its index or only its count."""
    known = {info.url: info for info in job.side_files}
    found = [(row, known[url]) for row, shard in enumerate(shards.urls) for url in _urls(shard) if url in known]
    texts, listed = job.read_in_turns([(info, 0, min(info.size, _MAX_FILE_BYTES)) for _, info in found]), []
    for (row, info), text in zip(found, texts, strict=True):
        try:
            if info.size > _MAX_FILE_BYTES:
                raise _WrongError("it is over 256 MiB")
            if isinstance(members := _parsed(text), int):
                yield row, members
            elif gaps := _gaps(members, int(shards.sizes[row])):
                listed.append((row, info, ShardIndex.of_shard(members), gaps))
        except (_WrongError, tar.TarError) as error:
            _ignore(info, error)
    reads = [(shards[row], gap.start, gap.end - gap.start) for row, _, _, gaps in listed for gap in gaps]
    contents = job.read_in_turns(reads)
    for row, info, index, gaps in listed:
        try:
            for gap, data in [(gap, next(contents)) for gap in gaps]:
                _check(gap, data, int(shards.sizes[row]))
        except tar.LinkError:  # `wds2idx` lists no hard links, so only a scan finds them
            continue
        except _WrongError as error:
            _ignore(info, error)
        else:
            yield row, index
