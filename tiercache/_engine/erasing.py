"""`tiercache evict`: removing every trace of some objects from RAM and disk, with no request to a store."""

import asyncio
import time

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import tables_in
from tiercache._base.units import format_size
from tiercache._engine.context import Caller
from tiercache._engine.engine import Engine
from tiercache._engine.inventory import metadata_files, take_inventory
from tiercache._engine.selection import UrlSelection
from tiercache._tiers.names import Ids
from tiercache.errors import DaemonError

_TIMEOUT_SECONDS = 10.0
_FETCH_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 0.02


async def evict(engine: Engine, selection: UrlSelection | None, caller: Caller) -> int:
    """Erase what the selection means, or everything, and return the bytes freed. It raises if any are left."""
    tiers = engine.tiers
    if engine.unusable_disk:
        raise DaemonError(f"cannot erase from {engine.unusable_disk}, where the disk tier did not start: delete it")
    filled_before, left = tiers.cached_tenants(), list[str]()
    try:
        ids = await _ids(engine, selection, caller) if selection else None
        await _erase_metadata(engine, selection)
        freed_bytes = await _erase_extents(engine, ids)
        if engine.local_files:
            copied_bytes, left = await engine.local_files.erase(
                lambda urls: selection is None or bool(selection.matches(urls).any())
            )
            freed_bytes += copied_bytes
        engine.metadata_store.scratch.sweep()
        if tiers.disk:
            await tiers.disk.shrink_index()
    except OSError as error:
        raise DaemonError(
            f"cannot erase from {engine.settings.dir} ({error}): mend the disk, and evict again"
        ) from None
    emptied = filled_before - tiers.cached_tenants()
    for tenant in tiers.tenants.kept:
        if selection is None or tenant in emptied or selection.matches([tenant.name])[0]:
            tenant.pinned_until = tenant.waits_until = 0.0
    tiers.save_datasets()
    if left:
        raise DaemonError(
            f"freed {format_size(freed_bytes)}, but a process still uses a local copy of {left[0] or 'some object'}: "
            "evict again after the end of that process's `with cache.local(...)` block"
        )
    return freed_bytes


async def _ids(engine: Engine, selection: UrlSelection, caller: Caller) -> Ids:
    """Return the objects that the selection means, and the unnamed ones that it may mean."""
    found = await take_inventory(engine.tiers, engine.metadata_store, caller, selection.matches)
    unnamed = [ids for prefix, ids in found.unnamed.items() if selection.may_match(prefix)]
    return np.unique(np.concatenate([found.ids[found.classes > 0], *unnamed]))


def _describes(file: ArrayFile, selection: UrlSelection) -> bool:
    """Say whether a file of the metadata store may say something about a selected object."""
    if tables := list(tables_in(file.arrays)):
        return any(map(selection.touches, tables))
    # Release 0.1.0 did not say which shard an index is of.
    return "url" not in file.meta or bool(selection.matches([file.meta["url"]])[0])


async def _erase_metadata(engine: Engine, selection: UrlSelection | None) -> None:
    if selection is None:
        engine.catalog.clear()
        engine.metadata_store.clear()
        return
    kept, copies = {}, set()
    for name, file in metadata_files(engine.metadata_store):
        if file is None or await asyncio.to_thread(_describes, file, selection):
            engine.metadata_store.drop_file(name)
            copies.add(file and file.meta.get("copy"))  # a note says which file is a copy of the manifest at its URL
        else:
            kept[name] = file.digest
    for name in [name for name, digest in kept.items() if digest in copies]:
        engine.metadata_store.drop_file(name)
    engine.catalog.erase(selection.touches, selection.matches)


async def _erase_extents(engine: Engine, ids: Ids | None) -> int:
    """Erase the objects' extents, and wait for segments that are in use. What a job fetches meanwhile stays."""
    ram, disk = engine.tiers.ram, engine.tiers.disk
    last_generations = [pool.last_generation for pool in engine.tiers.pools]
    deadline, ram_bytes, disk_bytes = time.monotonic() + _TIMEOUT_SECONDS, 0, 0
    cancel_at = time.monotonic() + _FETCH_TIMEOUT_SECONDS
    while True:
        if disk:
            await disk.flushed()
        in_ram = ram.erase(ids, last_generations[0])
        ram.wipe()
        ram_bytes, is_complete = ram_bytes + in_ram.size_bytes, in_ram.is_complete
        if disk:
            on_disk = disk.pool.erase(ids, last_generations[1])
            disk_bytes, is_complete = disk_bytes + on_disk.size_bytes, is_complete and on_disk.is_complete
            await disk.wipe(on_disk, ids)
        if is_complete:
            return max(ram_bytes, disk_bytes)
        if time.monotonic() > deadline:
            raise DaemonError(
                f"freed {format_size(max(ram_bytes, disk_bytes))}, but the rest is still being read: "
                "stop the job or the warm, and evict again"
            )
        if time.monotonic() > cancel_at:  # the store is slow or down, and whoever wants those bytes will ask again
            engine.tiers.flights.cancel()
            cancel_at = deadline
        await engine.reads.wait_for_room()  # which takes leases back from clients that have stopped
        await asyncio.sleep(_RETRY_SECONDS)
