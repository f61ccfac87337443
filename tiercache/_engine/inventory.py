"""Which objects the tiers hold, from the names that their segments keep. It makes no request to a store.

Release 0.1.0 kept no names. Its objects get theirs from the listings and manifests in the metadata store, when they
are first asked for. Of the rest, only their dataset's name is known, which is the start of their URLs.
"""

import asyncio
import contextlib
import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable, digests_of, tables_in
from tiercache._base.ranges import Ints, expand, ints
from tiercache._engine.context import Caller
from tiercache._engine.hierarchy import Hierarchy
from tiercache._tiers import names
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.disk_index import DiskIndex
from tiercache._tiers.metadata_store import MetadataStore
from tiercache._tiers.names import Ids, among, ids_of
from tiercache._tiers.tenants import UNPLANNED
from tiercache.errors import DatasetError, TiercacheError

_CHUNK_LISTS = 8
_CHUNK_ROWS = 1 << 16

Classify = Callable[[Sequence[str]], ArrayLike]
"""Gives a number for each URL. Only those numbers are kept, so that millions of names take little memory."""


@dataclass
class Inventory:
    """The arrays have a row for each named version of an object, in the order of `ids`."""

    ids: Ids
    sizes: Ints
    classes: Ints
    unnamed: dict[str, Ids]
    """The other ids, by what their URLs are known to start with."""


def metadata_files(metadata_store: MetadataStore) -> Iterator[tuple[str, ArrayFile | None]]:
    """Yield each file's name with its contents, or with None if it is damaged."""
    for name in metadata_store.files():
        try:
            if file := metadata_store.open_file(name):
                yield name, ArrayFile(os.dup(file.fd), name, verify=False)
        except DatasetError:
            yield name, None


def _joined(parts: Iterable[Ids]) -> Ids:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))


def _classified(lists: Iterator[bytes], classify: Classify) -> Inventory:
    columns = [np.empty((3, 0), np.int64)]
    while chunk := list(itertools.islice(lists, _CHUNK_LISTS)):
        ids, sizes, urls = names.decode(b"".join(chunk))
        columns.append(np.stack([ids.view(np.int64), sizes, ints(classify(urls))]))
    table = np.concatenate(columns, axis=1)
    ids, first = np.unique(table[0].view(np.uint64), return_index=True)
    return Inventory(ids, table[1, first], table[2, first], {})


async def take_inventory(
    tiers: Hierarchy, metadata_store: MetadataStore, caller: Caller, classify: Classify
) -> Inventory:
    """Name everything that the tiers hold or are fetching now. It raises `OSError` if the index cannot be read."""
    found, unnamed = await _read_names(tiers, classify)
    if len(unnamed) and tiers.disk:
        if await _name_from_metadata(tiers.disk, metadata_store, caller, unnamed):
            found, unnamed = await _read_names(tiers, classify)
        owners = await tiers.disk.read_index(lambda index: _owners(index, unnamed))
        for prefix in sorted(owners, key=len, reverse=True):
            if len(ids := unnamed[among(unnamed, owners[prefix])]):
                found.unnamed[prefix], unnamed = ids, unnamed[~among(unnamed, ids)]
    if len(unnamed):
        found.unnamed[UNPLANNED] = unnamed
    return found


async def _read_names(tiers: Hierarchy, classify: Classify) -> tuple[Inventory, Ids]:
    present = _joined(ids_of(pool.extents.everything()[0]) for pool in tiers.pools)
    in_ram, on_disk = list(map(bytes, tiers.ram.names.values())), []
    if tiers.disk and tiers.disk.pool.used_bytes:
        on_disk = await tiers.disk.read_index(DiskIndex.compressed_names)
    found = await asyncio.to_thread(_classified, itertools.chain(in_ram, map(zlib.decompress, on_disk)), classify)
    return found, present[~among(present, found.ids)]


def _owners(index: DiskIndex, ids: Ids) -> dict[str, Ids]:
    """Return, by dataset name, which of these ids each dataset wrote.

    Pixels and plain reads have no dataset. One that spans buckets has only its first bucket's name, so that is no help.
    """
    parts = defaultdict(list)
    for _, tenant, records in index.records():
        if (name := tenant.partition("\0")[0]).partition("://")[2].partition("/")[2]:
            written = ids_of(records["key"])
            parts[name].append(written[among(written, ids)])
    return {name: _joined(some) for name, some in parts.items()}


async def _name_from_metadata(disk: DiskTier, metadata_store: MetadataStore, caller: Caller, unnamed: Ids) -> bool:
    """Save the names that the metadata store's tables have for these ids, and say whether there were any."""
    keys, extents = disk.pool.extents.everything()
    is_unnamed = among(ids_of(keys), unnamed)
    ids, generations = ids_of(keys)[is_unnamed], extents["generation"][is_unnamed]
    order = ids.argsort()
    ids, generations = ids[order], generations[order]
    is_left = np.ones(len(ids), bool)
    for _, file in metadata_files(metadata_store) if len(ids) else ():
        for table in tables_in(file.arrays) if file else ():
            async for rows, wanted in _ids_in(table, caller):
                first = ids.searchsorted(wanted)
                which, place = expand(ids.searchsorted(wanted, "right") - first)
                at = first[which] + place
                which, at = which[is_left[at]], at[is_left[at]]
                is_left[at] = False
                lists: defaultdict[int, dict[bytes, None]] = defaultdict(dict)
                for generation, id_, row in zip(
                    generations[at].tolist(), ids[at].tolist(), rows[which].tolist(), strict=True
                ):
                    lists[generation][names.encode(id_, table.sizes[row], table.urls[row])] = None
                disk.add_names([(generation, b"".join(entries)) for generation, entries in lists.items()])
        await asyncio.sleep(0)
    return not is_left.all()


async def _ids_in(table: ObjectTable, caller: Caller) -> AsyncIterator[tuple[Ints, Ids]]:
    """Yield some rows at a time, with the ids that their objects have at the caller's endpoints."""
    for root, _ in table.roots():
        with contextlib.suppress(TiercacheError):  # a store that this caller cannot open leaves its objects unnamed
            salt = digests_of([(await caller.stores.origin(root)).endpoint])[0, 0]
            for first in (under := table.under(root + "/"))[::_CHUNK_ROWS]:
                rows = np.arange(first, min(first + _CHUNK_ROWS, under.stop))
                yield rows, table.digests[rows, 0] ^ salt
                await asyncio.sleep(0)
