"""`tiercache ls`: what the cache holds, by folder."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tiercache._base.ranges import Ints, ints
from tiercache._base.urls import folder_of
from tiercache._engine.context import Caller
from tiercache._engine.findings import Held
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.inventory import take_inventory
from tiercache._engine.selection import Selection
from tiercache._tiers.names import Ids, among, ids_of
from tiercache._tiers.tenants import UNPLANNED, Tenant
from tiercache.errors import DaemonError

if TYPE_CHECKING:
    from tiercache._engine.engine import Engine

_UNKNOWN = "(unknown)"


def _folders_above(url: str) -> list[str]:
    return [url[: at + 1] for at in range(url.find("//") + 2, len(url)) if url[at] == "/"]


class _Rows:
    """Numbers the rows. An object belongs to the innermost dataset's folder that has it, or else to its own."""

    def __init__(self, datasets: dict[str, list[Tenant]], selection: Selection | None) -> None:
        self._datasets, self._selection = datasets, selection
        self.numbers: dict[str, int] = {}

    def number(self, folder: str) -> int:
        row = next((above for above in reversed(_folders_above(folder)) if above in self._datasets), folder)
        return self.numbers.setdefault(row, len(self.numbers))

    def classify(self, urls: Sequence[str]) -> list[int]:
        is_wanted = self._selection.matches(urls).tolist() if self._selection else [True] * len(urls)
        folders = [folder_of(url) if wanted else None for url, wanted in zip(urls, is_wanted, strict=True)]
        numbers = {folder: -1 if folder is None else self.number(folder) for folder in set(folders)}
        return [numbers[folder] for folder in folders]


def _bytes_by_id(tiers: Hierarchy, ids: Ids) -> Ints:
    """Return four rows, with a column for each of the sorted ids: stored bytes, derived bytes, RAM's and the disk's."""
    sums = np.zeros((2, 2, 2, len(ids)), np.int64)  # by tier, by whether it is a copy, and by whether it is derived
    for tier, pool in enumerate(tiers.pools):
        keys, extents = pool.extents.everything()
        is_counted = among(ids_of(keys), ids)
        if pool is tiers.ram.pool and (pending := tiers.flights.pending(extents)) is not None:
            is_counted &= ~pending
        extents, places = extents.compress(is_counted), ids.searchsorted(ids_of(keys)[is_counted])
        slots, segments = extents["address"] // pool.stride, pool.segments
        where = ints(segments.copies[slots]), ints(segments.derived[slots]), places
        np.add.at(sums[tier], where, ints(extents["length"]))
    # A copy in RAM may have outlived its original on disk.
    once = np.maximum(sums[0].sum(axis=0), sums[:, 0].sum(axis=0))
    return np.vstack([once, sums.sum(axis=(1, 2))])


async def contents(engine: "Engine", selection: Selection | None, caller: Caller) -> list[Held]:
    """The total, and then a row for each dataset or folder. A row includes the rows inside it, as with `du`."""
    tiers, datasets = engine.tiers, defaultdict(list)
    for tenant in tiers.tenants.all:
        if "://" in tenant.name:
            datasets[folder_of(tenant.name)].append(tenant)
    rows = _Rows(dict(datasets), selection)
    try:
        found = await take_inventory(tiers, engine.shelf, caller, rows.classify)
    except OSError as error:
        raise DaemonError(f"cannot read the index in {engine.settings.dir}: {error}") from None
    ids, classes = [found.ids], [found.classes]
    for prefix, unnamed in found.unnamed.items():
        if selection is None or selection.matches([prefix])[0]:
            ids.append(unnamed)
            classes.append(np.full(len(unnamed), rows.number(folder_of(prefix) or _UNKNOWN)))
    order = np.concatenate(ids).argsort()
    numbers, sums = np.concatenate(classes)[order], _bytes_by_id(tiers, np.concatenate(ids)[order])
    is_held = (numbers >= 0) & sums.any(axis=0)
    columns = [np.bincount(numbers[is_held], weights, len(rows.numbers)) for weights in (None, *sums[:, is_held])]

    total, held = Held(""), {url: Held(url) for url, number in rows.numbers.items() if columns[0][number]}
    for url in held:
        objects, cached_bytes, derived_bytes, ram_bytes, disk_bytes = (int(one[rows.numbers[url]]) for one in columns)
        for row in [total, *(held[above] for above in {url, *_folders_above(url)} if above in held)]:
            row.objects, row.cached_bytes = row.objects + objects, row.cached_bytes + cached_bytes
            row.derived_bytes += derived_bytes
            row.ram_bytes, row.disk_bytes = row.ram_bytes + ram_bytes, row.disk_bytes + disk_bytes
    for url, row in held.items():
        _add_dataset_facts(engine, row, datasets)
        if selection is None or selection.matches([url])[0]:
            row.size_bytes = engine.datasets.size_bytes(datasets.get(url, [])) or None
        elif total.objects == 1 and len(sizes := found.sizes[among(found.ids, np.concatenate(ids)[order][is_held])]):
            row.size_bytes = int(sizes[0])
    return [total, *(held[url] for url in sorted(held))]


def _add_dataset_facts(engine: "Engine", row: Held, datasets: dict[str, list[Tenant]]) -> None:
    now = time.time()
    around = [tenant for folder in _folders_above(row.url) for tenant in datasets.get(folder, [])]
    inside = [tenant for folder, tenants in datasets.items() if folder.startswith(row.url) for tenant in tenants]
    pinned_until = max((tenant.pinned_until for tenant in around), default=0.0)
    waits_until = max((tenant.waits_until for tenant in around), default=0.0)
    row.pinned_until, row.waits_until = (until if until > now else None for until in (pinned_until, waits_until))
    row.last_used = max(tenant.used_at for tenant in inside or [engine.tiers.tenants.named(UNPLANNED)]) or None
