"""The engine puts the tiers, the catalog and the ledger together. It runs in a daemon, or in a client."""

import contextlib
import logging
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from tiercache._base import machine
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints
from tiercache._base.settings import Settings
from tiercache._base.urls import split_url
from tiercache._cost.books import Books
from tiercache._engine import sizing
from tiercache._engine.activity import Activity
from tiercache._engine.catalog import Catalog
from tiercache._engine.context import Caller, ObjectSource
from tiercache._engine.datasets import Datasets
from tiercache._engine.derived import DerivedStore
from tiercache._engine.fetchers import Fetchers
from tiercache._engine.flights import Flights
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.plans import Plan
from tiercache._engine.reads import Reads
from tiercache._engine.warming import Warmings
from tiercache._origins.body import Body
from tiercache._origins.registry import Stores
from tiercache._peers.fleet import Fleet
from tiercache._tiers import pins
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.local_files import LocalFiles
from tiercache._tiers.metadata_store import MetadataStore
from tiercache._tiers.ram import RamTier
from tiercache._tiers.tenants import UNPLANNED, Tenants
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")

# The disk format's version is in the name, so that a later release can migrate beside it.
_DISK_FOLDER = "cache-v1"
_IDENTITIES = 64
_REPEAT_WARNING_SECONDS = 30
_SAVE_DATASETS_SECONDS = 30


def default_disk_bytes(directory: Path) -> int:
    """Return half of the room that there would be without what is cached already."""
    cached_bytes = machine.allocated_bytes(directory.glob(f"{_DISK_FOLDER}/segments/*"))
    return (shutil.disk_usage(directory).free + cached_bytes) // 2


class Engine:
    """The cache of one node. An embedded engine runs in a client, has no disk tier, and leaves logging to it."""

    def __init__(self, settings: Settings, is_embedded: bool = False) -> None:
        self.settings, self.is_embedded = settings, is_embedded
        self.listeners: set[Callable[[str], None]] = set()
        self.books, self.activity = Books(settings), Activity()
        self.prices = self.books.prices
        self._warned: dict[str, float] = {}
        self.fleet = Fleet(settings, self.warn) if settings.has_peers and not is_embedded else None
        tenants = Tenants()
        ram = RamTier(tenants, settings.ram_limit or machine.memory_bytes() // 4)
        self.fetchers = fetchers = Fetchers(self.warn, ram, 0 if is_embedded else settings.fetch_processes)
        disk, self.local_files = None, None
        self.unusable_disk: Path | None = None
        """The disk tier's folder, where it has one and could not start."""
        try:
            limit_bytes = default_disk_bytes(settings.dir) if settings.disk_limit is None else settings.disk_limit
            if limit_bytes:
                disk = DiskTier(tenants, settings.dir / _DISK_FOLDER, limit_bytes, self.warn, ram.size_bytes // 4)
            self.metadata_store = MetadataStore(disk)
            pins.load(tenants, settings.dir / _DISK_FOLDER)
            if disk:
                self.local_files = LocalFiles(disk, tenants)
                disk.set_overhead("state", _state_bytes(settings.dir))
                disk.wait_for_deletions()
            elif not is_embedded:
                _delete_disk_tier(settings.dir / _DISK_FOLDER)
        except OSError as error:
            self.warn(f"the disk tier in {settings.dir} cannot start ({error}), so only RAM is used")
            disk, self.metadata_store, self.local_files = None, MetadataStore(None), None
            self.unusable_disk = folder if os.path.isdir(folder := settings.dir / _DISK_FOLDER) else None
        self.catalog = Catalog(fetchers, self.metadata_store, self.warn)
        self.tiers = Hierarchy(tenants, ram, disk, Flights(ram, disk, tenants, fetchers, self.catalog, self.fleet))
        self.reads = Reads(self.tiers, self.prices)
        self.datasets, self._datasets_saved = Datasets(self.tiers), (time.monotonic(), 0.0)
        self.warmings = Warmings(self.tiers, self.datasets, self.reads, self.advise)
        self.plans: set[Plan] = set()
        self.derived = DerivedStore(self.tiers, lambda: (plan.needs for plan in self.plans))
        self._stores: OrderedDict[Hashable, Stores] = OrderedDict()

    def warn(self, message: str) -> None:
        """Log a problem, and tell the clients, whose users would not see the log."""
        now, subject = time.monotonic(), message[:60]
        self._warned = {old: at for old, at in self._warned.items() if now - at < _REPEAT_WARNING_SECONDS}
        if subject not in self._warned:
            self._warned[subject] = now
            if not self.is_embedded:
                log.warning("%s", message)
            for listener in list(self.listeners):
                listener(message)

    def stores(self, key: Hashable, make: Callable[[], Stores]) -> Stores:
        """The stores that all clients with this key share."""
        if key not in self._stores:
            self._stores[key] = make()
            if len(self._stores) > _IDENTITIES:
                self._stores.popitem(last=False)[1].close()
        self._stores.move_to_end(key)
        return self._stores[key]

    async def source(self, table: ObjectTable, name: str, caller: Caller, size_bytes: int = 0) -> ObjectSource:
        """Make a table that is sorted by URL readable. A named one is a dataset, of `size_bytes`."""
        tenant = self.tiers.tenants.named(name)
        if name != UNPLANNED:
            tenant.size_bytes = max(tenant.size_bytes, size_bytes)
        buckets = [(await caller.stores.origin(root), row) for root, row in table.roots()]
        return ObjectSource(table, tenant, buckets, caller)

    async def loose_source(self, objects: Sequence[ObjectInfo], name: str, caller: Caller) -> tuple[ObjectSource, Ints]:
        """A source of objects that come in any order, and the row that each has in it."""
        rows = {info: row for row, info in enumerate(sorted(set(objects)))}
        source = await self.source(ObjectTable.of(list(rows)), name, caller)
        return source, np.fromiter(map(rows.__getitem__, objects), np.int64, len(objects))

    async def write(self, url: str, body: Body, caller: Caller) -> None:
        """Store a manifest or a shard."""
        root, key = split_url(url)
        if not key or key.endswith("/"):
            raise ConfigError(f"cannot write to {url}, which is a folder: add a name")
        origin, meter = await caller.stores.origin_to_write(root), caller.meter.about("indexing", root + "/")
        await self.fetchers[origin].ask(
            origin, "put", url, lambda meter: origin.write(key, body, meter), meter, caller.timeout_seconds
        )
        self.catalog.forget(origin, url)

    def advise(self, needs: Sequence[sizing.Need], tier: str | None = None) -> sizing.Advice:
        """The limit at which a tier would hold all of these. By default it is the disk's, unless that is off."""
        disk = self.tiers.disk
        state_bytes = disk.overheads.get("state", 0) if disk else 0
        state_bytes += self.local_files.in_use_bytes() if self.local_files else 0
        return sizing.advise(tier or ("disk" if disk else "ram"), needs, self.metadata_store.size_bytes, state_bytes)

    async def do_housekeeping(self) -> None:
        """Call this about once a second."""
        tiers = self.tiers
        index_bytes = sum(pool.extents.memory_bytes for pool in tiers.pools)
        index_bytes += index_bytes // 2  # merging copies half an index
        index_bytes += sum(map(len, tiers.ram.names.values()))
        tiers.ram.make_way(index_bytes + self.metadata_store.scratch.memory_bytes + self.fetchers.memory_bytes)
        self.metadata_store.scratch.sweep()
        self.derived.do_housekeeping()
        if tiers.disk and self.local_files:
            self.local_files.sweep()
            tiers.disk.do_housekeeping()
            tiers.disk.set_overhead("state", _state_bytes(self.settings.dir))
        tiers.review_kept()
        if time.monotonic() - self._datasets_saved[0] > _SAVE_DATASETS_SECONDS:
            self._save_datasets()
        await self._save_books()

    def _save_datasets(self) -> None:
        """Save the datasets' facts if any was used since the last time, so that an idle daemon writes nothing."""
        used_at = max((tenant.seen_at for tenant in self.tiers.tenants.all), default=0.0)
        if used_at > self._datasets_saved[1]:
            self.tiers.save_datasets()
        self._datasets_saved = time.monotonic(), max(0.0, used_at)

    async def _save_books(self) -> None:
        if self.is_embedded:  # its process may be exiting, and then has no worker threads
            self.books.save_now()
        else:
            await self.books.save()

    async def close(self) -> None:
        self.catalog.clear()
        self.datasets.close()
        self._save_datasets()
        if self.fleet:
            self.fleet.close()
        self.tiers.flights.cancel()
        await self.tiers.flights.wait(self.tiers.flights.active.values())
        await self._save_books()
        if self.tiers.disk:
            await self.tiers.disk.close()
        for stores in self._stores.values():
            stores.close()
        self.fetchers.close()
        self.metadata_store.close()
        self.tiers.ram.close()


def _delete_disk_tier(directory: Path) -> None:
    """Delete what an earlier daemon cached, since a limit of zero is as hard as any other."""
    if directory.is_dir():
        disk = DiskTier(Tenants(), directory, 0, log.warning)
        MetadataStore(disk)
        LocalFiles(disk, Tenants())
        disk.shut_down()


def _state_bytes(directory: Path) -> int:
    """Return the room that the ledger and the log take, which counts against the disk limit too."""
    with contextlib.suppress(OSError):
        return machine.allocated_bytes([*directory.glob("ledger.*"), *directory.glob("daemon.log*")])
    return 0
