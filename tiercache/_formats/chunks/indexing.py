"""From the shards that an index lists to a manifest's contents."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import ints
from tiercache._formats.base import Indexing
from tiercache._formats.chunks.items import Schema
from tiercache._formats.chunks.listing import Listed
from tiercache._formats.chunks.tables import ShardError, offsets_of, table_bytes
from tiercache._formats.common.tabular import check_known
from tiercache._formats.manifest import Index
from tiercache._formats.reading.compression import within_memory

# Up to here, reading every table takes about one round trip to the store.
_FEW_SHARDS = 256
_FEW_ITEMS = 1 << 20

Shard = tuple[ObjectInfo, Listed]
Described = Callable[[Schema, bytes], Schema]
Unpacked = Callable[[bytes, str, int, int], bytes]


def check_columns(job: Indexing, shards: Sequence[Shard]) -> None:
    kinds = dict.fromkeys((shard.schema, shard.other_columns) for _, shard in shards)
    names = dict.fromkeys(name for schema, others in kinds for name in (*dict(schema.columns), *others))
    if shards:
        check_known(job.options.get("columns", []), names, job.found.description)


def _tables(job: Indexing, shards: Sequence[Shard], described: Described) -> dict[int, NDArray[np.uint32]]:
    """The table of each plain shard that is sound, by its position."""
    tables = {}
    heads = job.read_in_turns([(info, 0, table_bytes(shard.items)) for info, shard in shards])
    for at, ((info, shard), head) in enumerate(zip(shards, heads, strict=True)):
        try:
            tables[at] = offsets_of(head, shard.items, info.size)
        except ShardError as error:
            job.damaged(f"{info.url} {error}")
    gaps = [(shards[at][0], table.nbytes + 4, int(table[0]) - table.nbytes - 4) for at, table in tables.items()]
    for at, description in zip(list(tables), job.read_in_turns(gaps), strict=True):
        try:
            described(shards[at][1].schema, description)
        except ShardError as error:
            job.damaged(f"{shards[at][0].url} {error}")
            del tables[at]
    return tables


def _unpackable(job: Indexing, shards: Sequence[Shard], described: Described, unpacked: Unpacked) -> list[Shard]:
    if not job.may_scan:
        raise job.not_indexed()
    sound, contents = [], job.read_in_turns([(info, 0, info.size) for info, _ in shards])
    for (info, shard), data in zip(shards, contents, strict=True):
        try:
            with within_memory(info.url):
                plain = unpacked(data, shard.packing, shard.items, shard.plain_bytes)
            described(shard.schema, plain[table_bytes(shard.items) : int.from_bytes(plain[4:8], "little")])
            sound.append((info, shard))
        except ShardError as error:
            job.damaged(f"{info.url} {error}")
    return sound


def index_of(job: Indexing, shards: Sequence[Shard], described: Described, unpacked: Unpacked) -> Index:
    """Return the shards' index. With `skips` each is checked now, since skipping one renumbers the later samples."""
    arrays: dict[str, NDArray[Any]] = {}
    seq_len = job.options.get("seq_len")
    if any(shard.packing for _, shard in shards):
        shards = _unpackable(job, shards, described, unpacked) if job.skips else shards
    elif job.skips or job.thorough or (len(shards) <= _FEW_SHARDS and sum(s.items for _, s in shards) <= _FEW_ITEMS):
        tables = _tables(job, shards, described)
        shards = [shards[at] for at in tables]
        if tables and not seq_len:
            arrays["offsets"] = np.concatenate(list(tables.values()))
    kinds: dict[tuple[Schema, str], int] = {}
    arrays |= {
        "kinds": ints([kinds.setdefault((shard.schema, shard.packing), len(kinds)) for _, shard in shards]),
        "items": ints([shard.items for _, shard in shards]),
        "plain_bytes": ints([shard.plain_bytes for _, shard in shards]),
    }
    counts = ints([shard.tokens // seq_len for _, shard in shards]) if seq_len else arrays["items"]
    meta = {"kinds": msgspec.json.encode(list(kinds)).decode()}
    identity = [meta, job.options.get("columns"), seq_len]
    return Index(ObjectTable.of([info for info, _ in shards]), counts, arrays, meta, identity)
