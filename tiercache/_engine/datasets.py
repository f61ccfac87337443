"""Which objects the datasets that clients opened consist of, so that those which overlap count once.

Of each table it keeps only digests and sizes. A table with more than `_SAMPLE_OBJECTS` keeps a priority sample
(Duffield, Lund and Thorup): the objects with the largest size over a random number. That number comes from the
digest, so tables that share objects sample the same ones, and samples can be joined and compared.
"""

import asyncio
import sys
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tiercache._base import mapping
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._engine import sizing
from tiercache._engine.context import ObjectSource
from tiercache._engine.hierarchy import Hierarchy
from tiercache._tiers.extents import Digests
from tiercache._tiers.tenants import Tenant

_SAMPLE_OBJECTS = 1 << 16
_ALL_SAMPLED_OBJECTS = 1 << 19
_MAX_TABLES = 1024
_PROBES = 16
# A table that was last opened this long before the dataset's latest is taken for an earlier state of it.
_OUTDATED_SECONDS = 3600.0
# A job that reads more of a dataset than this is given room for all of it.
_WHOLE_SHARE = 2 / 3


def _priorities(digests: Digests, sizes: Ints) -> NDArray[np.float64]:
    return np.asarray(sizes * 2.0**64 / (digests[:, 0] + 1.0), np.float64)


@dataclass(eq=False)
class _DatasetTable:
    tenant: Tenant
    file_digest: str
    objects: int
    url_bytes: float
    file_bytes: int
    opened_at: float
    probes: dict[str, int]
    """The digests of a few of its objects, by URL."""
    size_bytes: int = 0
    digests: Digests = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    sizes: Ints = field(default_factory=lambda: ints([]))
    threshold: float = 0.0
    """The highest priority that was left out. Each object in the sample stands for at least so many bytes."""

    def is_outdated_by(self, objects: ObjectTable) -> bool:
        """Say whether a later table has another version of one of its probes."""
        rows = {url: min(objects.urls.search(url), len(objects) - 1) for url in self.probes}
        return any(
            objects.urls[row] == url and objects.digests[row, 0] != self.probes[url] for url, row in rows.items()
        )

    def add(self, source: ObjectSource, first: int) -> None:
        rows = np.arange(first, min(first + _SAMPLE_OBJECTS, self.objects))
        self.size_bytes += int(source.sizes[rows].sum())
        digests = np.concatenate([self.digests, source.digests(rows)])
        sizes = np.concatenate([self.sizes, source.sizes[rows]])
        priorities = _priorities(digests, sizes)
        if (surplus := len(sizes) - _SAMPLE_OBJECTS) > 0:
            self.threshold = max(self.threshold, float(np.partition(priorities, surplus - 1)[surplus - 1]))
        self.digests, self.sizes = digests[priorities > self.threshold], sizes[priorities > self.threshold]


class _Union:
    """The sampled objects of some tables, each once. `new_bytes` is what each table adds to those before it."""

    def __init__(self, tables: Sequence[_DatasetTable]) -> None:
        threshold = max(table.threshold for table in tables)
        digests = np.concatenate([table.digests for table in tables])
        sizes = np.concatenate([table.sizes for table in tables])
        owners = np.arange(len(tables)).repeat([len(table.sizes) for table in tables])
        weights = np.maximum(sizes, threshold) * (_priorities(digests, sizes) > threshold)
        first = np.unique(digests[:, 0], return_index=True)[1]
        self.digests, self.sizes, self.weights = digests[first], sizes[first], weights[first]
        new, whole = np.bincount(owners[first], self.weights, len(tables)), np.bincount(owners, weights, len(tables))
        shares = np.divide(new, whole, out=np.ones(len(tables)), where=whole > 0)
        self.new_bytes: list[float] = (shares * [table.size_bytes for table in tables]).tolist()


class Datasets:
    def __init__(self, tiers: Hierarchy) -> None:
        self._tiers = tiers
        self._tables: OrderedDict[tuple[Tenant, str, str], _DatasetTable] = OrderedDict()
        self._sampling: set[asyncio.Task[None]] = set()
        self.expected_shares: dict[Tenant, float] = {}
        """What the latest warm of each dataset expected its `derived_share` to be."""

    def derived_share(self, tenant: Tenant) -> float:
        """Return the decoded bytes for each stored byte: as its jobs have them, or until then as a warm expects."""
        return tenant.expansion - 1 or (0.0 if tenant.is_running else self.expected_shares.get(tenant, 0.0))

    def note_opened(self, source: ObjectSource, file: ArrayFile) -> None:
        """Record a table. It replaces the one with the same first and last URL, and those that it shows to be old."""
        if not (count := len(source.table)):
            return
        key = source.tenant, source.table.urls[0], source.table.urls[count - 1]
        table = self._tables.pop(key, None)
        if table is None or table.file_digest != file.digest:
            file_bytes = max(len(file.data), table.file_bytes if table else 0)
            objects, rows = source.table, {*range(0, count, count // _PROBES + 1), count - 1}
            for other, old in list(self._tables.items()):
                if old.tenant is source.tenant and old.is_outdated_by(objects):
                    del self._tables[other]
            probes = {objects.urls[row]: int(objects.digests[row, 0]) for row in rows}
            url_bytes = sizing.mean_url_bytes(objects)
            table = _DatasetTable(source.tenant, file.digest, count, url_bytes, file_bytes, 0.0, probes)
            table.add(source, 0)
            if count > _SAMPLE_OBJECTS:
                self._sampling.add(task := asyncio.create_task(self._sample(table, source, file)))
                task.add_done_callback(self._sampling.discard)
        self._tables[key], table.opened_at = table, time.time()
        while len(self._tables) > _MAX_TABLES or self._sampled_objects > _ALL_SAMPLED_OBJECTS:
            self._tables.popitem(last=False)

    @property
    def _sampled_objects(self) -> int:
        return sum(len(table.sizes) for table in self._tables.values())

    async def _sample(self, table: _DatasetTable, source: ObjectSource, file: ArrayFile) -> None:
        for first in range(_SAMPLE_OBJECTS, table.objects, _SAMPLE_OBJECTS):
            table.add(source, first)
            mapping.unmap_pages(file.data)  # or the whole table would count as the daemon's memory
            await asyncio.sleep(0)

    def close(self) -> None:
        for task in self._sampling:
            task.cancel()

    def _of(self, tenants: Iterable[Tenant]) -> list[_DatasetTable]:
        """Return the present tables of these datasets, the largest first."""
        latest = dict.fromkeys(tenants, 0.0)
        tables = [table for table in self._tables.values() if table.tenant in latest]
        latest |= {table.tenant: table.opened_at for table in tables}
        present = (table for table in tables if table.opened_at > latest[table.tenant] - _OUTDATED_SECONDS)
        return sorted(present, key=lambda table: -table.size_bytes)

    def were_opened(self, tenants: Sequence[Tenant]) -> bool:
        """Say whether this daemon knows which objects any of these datasets has."""
        return bool(self._of(tenants))

    def size_bytes(self, tenants: Sequence[Tenant]) -> int:
        """Return the size of these datasets together, or 0 where that is not known."""
        known_bytes = max((tenant.known_bytes for tenant in tenants), default=0)
        return round(sum(_Union(tables).new_bytes)) if (tables := self._of(tenants)) else known_bytes

    def cached_bytes(self, tenants: Sequence[Tenant]) -> int:
        """Return how much of these datasets has arrived in some tier, under whichever name it was fetched."""
        tiers = self._tiers
        if not (tables := self._of(tenants)):  # none was opened under this daemon, so go by whose the segments are
            segments = tiers.pools[-1].segments
            is_theirs = np.isin(segments.tenants, [tenant.id for tenant in tenants]) & ~segments.derived
            return min(int(segments.filled[is_theirs].sum()), self.size_bytes(tenants) or sys.maxsize)
        union = _Union(tables)
        lacking = Ranges.of(np.arange(len(union.sizes)), 0 * union.sizes, union.sizes)
        if tiers.disk:
            lacking = tiers.disk.pool.extents.find(union.digests, lacking).holes
        found = tiers.ram.pool.extents.find(union.digests[lacking.rows], lacking)
        pending = tiers.flights.pending(found.extents)
        lacking = found.holes if pending is None else Ranges.join(found.holes, found.pieces[pending])
        lacking_weight = (lacking.lengths * (union.weights / union.sizes)[lacking.rows]).sum()
        return round(sum(union.new_bytes) * (1 - float(lacking_weight) / max(1.0, float(union.weights.sum()))))

    def needs(self, tenants: Sequence[Tenant]) -> dict[Tenant, sizing.Need]:
        """Return what each dataset adds to the room that those before it need."""
        places = {tenant: place for place, tenant in enumerate(tenants)}
        tables = sorted(self._of(tenants), key=lambda table: places[table.tenant])
        new_bytes = dict(zip(tables, _Union(tables).new_bytes, strict=True)) if tables else {}
        needs = {}
        for tenant in tenants:
            own, working_bytes = [table for table in tables if table.tenant is tenant], tenant.working_bytes
            stored_bytes = working_bytes / tenant.expansion
            if not own:
                needs[tenant] = sizing.Need(
                    stored_bytes or tenant.known_bytes, derived_bytes=working_bytes - stored_bytes
                )
                continue
            share = stored_bytes / max(1, tenant.size_bytes)
            share = 1.0 if share > _WHOLE_SHARE else share
            table_bytes = sum(sizing.Need(0, table.objects, table.url_bytes).table_bytes for table in own)
            needs[tenant] = sizing.Need(
                share * sum(new_bytes[table] for table in own),
                sum(table.objects * new_bytes[table] / max(1, table.size_bytes) for table in own),
                own[0].url_bytes,
                share * own[0].size_bytes * self.derived_share(tenant),
                2 * max(0.0, sum(table.file_bytes for table in own) - table_bytes),
            )
        return needs
