"""Judging the samples of shards that nobody has indexed, from the first bytes of a few."""

import bisect
import contextlib
from typing import NamedTuple

import numpy as np

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.units import KIB, MIB
from tiercache._formats.base import Indexing
from tiercache._formats.reading import compression
from tiercache._formats.reading.scanning import Method, ScanError
from tiercache.errors import DatasetError

_SHARDS = 4
_SHARE = 0.04
_LEAST_BYTES, _MOST_BYTES = 64 * KIB, 16 * MIB
_FEWEST_SAMPLES = 3
_CUTS = 32
_MAX_INFLATED_BYTES = 64 * MIB


class Sampled(NamedTuple):
    """How many samples were read from the start of how many shards, and their stored and inflated bytes."""

    shards: int
    samples: int
    stored_bytes: float
    inflated_bytes: float


def _inflated_start(head: bytes) -> tuple[bytes, int]:
    """Return what the start of a stream inflates to, or else that start, and how many of its bytes that took."""
    with contextlib.suppress(compression.CompressionError):
        return compression.inflate_start(head, _MAX_INFLATED_BYTES)
    return head, len(head)


def _one(job: Indexing, shard: ObjectInfo, method: Method, head_bytes: int) -> Sampled:
    (head,) = job.read([(shard, 0, head_bytes)], exact=True)
    is_packed = method.is_packed(head)

    def read(offset: int, length: int) -> bytes:
        inside = offset + length <= len(head)
        return head[offset : offset + length] if inside else job.read([(shard, offset, length)])[0]

    try:
        if not is_packed and (counted := method.count_by_headers(read, shard.size, len(head), _FEWEST_SAMPLES)):
            return Sampled(1, *counted, counted[1])
    except ScanError as error:
        job.damaged(f"cannot read the shard {shard.url}: {error}")
        return Sampled(1, 0, 0, 0)
    while True:
        start, used = _inflated_start(head) if is_packed else (head, len(head))
        count, size_bytes = method.count(start)
        if count >= _FEWEST_SAMPLES or len(head) >= min(shard.size, _MOST_BYTES // _SHARDS):
            break
        (head,) = job.read([(shard, 0, min(2 * len(head), _MOST_BYTES // _SHARDS))], exact=True)
    if not count and len(head) < shard.size and is_packed:  # its first sample is longer than all that
        count, size_bytes = 1, len(start)
    if is_packed and used:  # zstd and bzip2 give nothing for a block until all of it has come
        ends = range(used, 0, -max(1, used // _CUTS))[::-1]
        used = ends[bisect.bisect_left(ends[:-1], len(start), key=lambda end: len(_inflated_start(head[:end])[0]))]
    return Sampled(1, count, size_bytes * used / max(1, len(start)), size_bytes)


def sampled(job: Indexing, shards: ObjectTable, method: Method) -> Sampled:
    filled = np.flatnonzero(shards.sizes)
    rows = np.unique(filled[np.linspace(0, len(filled) - 1, min(len(filled), _SHARDS)).astype(int)]).tolist()
    head_bytes = int(np.clip(shards.sizes.sum() * _SHARE, _LEAST_BYTES, _MOST_BYTES)) // max(1, len(rows))
    parts = [_one(job, shards[row], method, head_bytes) for row in rows]
    if not any(part.samples for part in parts):
        raise DatasetError(f"the first shards of {job.found.description} have no samples: check the format")
    return Sampled._make(map(sum, zip(*parts, strict=True)))
