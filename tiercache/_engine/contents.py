"""`tiercache ls`: what the cache holds, by folder."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tiercache._base.findings import Held
from tiercache._base.ranges import Ints, ints
from tiercache._base.urls import folder_of
from tiercache._engine.context import Caller
from tiercache._engine.engine import Engine
from tiercache._engine.hierarchy import Hierarchy
from tiercache._engine.inventory import take_inventory
from tiercache._engine.selection import UrlSelection
from tiercache._tiers.names import Ids, among, ids_of
from tiercache._tiers.tenants import UNPLANNED, Tenant
from tiercache.errors import DaemonError

_UNKNOWN = "(unknown)"

Datasets = dict[str, list[Tenant]]
"""By folder."""


def _folders_above(url: str) -> list[str]:
    return [url[: at + 1] for at in range(url.find("//") + 2, len(url)) if url[at] == "/"]


class _Rows:
    """Assigns each object to a row: that of the innermost dataset's folder that has it, or else of its own folder.

    Where one object or one folder inside a dataset was asked for, that is the row.
    """

    def __init__(self, datasets: Datasets, selection: UrlSelection | None) -> None:
        self._datasets, self._selection = datasets, selection
        self.start = selection.start if selection else ""
        self.numbers: dict[str, int] = {}

    def is_whole(self, url: str) -> bool:
        """Say whether everything under a URL was asked for."""
        return self._selection is None or bool(self._selection.matches([url])[0])

    def number(self, place: str) -> int:
        heads = (above for above in reversed(_folders_above(place)) if above in self._datasets or self._is_start(above))
        return self.numbers.setdefault(next(heads, place) if place.endswith("/") else place, len(self.numbers))

    def _is_start(self, folder: str) -> bool:
        return folder.removesuffix("/") == self.start.removesuffix("/")

    def classify(self, urls: Sequence[str]) -> list[int]:
        is_wanted = self._selection.matches(urls).tolist() if self._selection else [True] * len(urls)
        places = [url if url == self.start else folder_of(url) for url in urls]
        numbers = {place: self.number(place) for place in set(itertools.compress(places, is_wanted))}
        return [numbers[place] if wanted else -1 for place, wanted in zip(places, is_wanted, strict=True)]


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


async def contents(engine: Engine, selection: UrlSelection | None, caller: Caller) -> list[Held]:
    """Return the total, and then a row for each dataset or folder. A row includes the rows inside it, as with `du`."""
    tiers, datasets = engine.tiers, defaultdict(list)
    for tenant in tiers.tenants.all:
        if "://" in tenant.name:
            datasets[folder_of(tenant.name)].append(tenant)
    rows = _Rows(dict(datasets), selection)
    try:
        found = await take_inventory(tiers, engine.metadata_store, caller, rows.classify)
    except OSError as error:
        raise DaemonError(f"cannot read the index in {engine.settings.dir}: {error}") from None
    ids, classes = [found.ids], [found.classes]
    for prefix, unnamed in found.unnamed.items():
        if rows.is_whole(prefix):
            ids.append(unnamed)
            classes.append(np.full(len(unnamed), rows.number(folder_of(prefix) or _UNKNOWN)))
    order = np.concatenate(ids).argsort()
    numbers, sums = np.concatenate(classes)[order], _bytes_by_id(tiers, np.concatenate(ids)[order])
    is_held = (numbers >= 0) & sums.any(axis=0)
    own = np.stack([np.bincount(numbers[is_held], weights, len(rows.numbers)) for weights in (None, *sums[:, is_held])])

    figures: defaultdict[str, Ints] = defaultdict(lambda: np.zeros(len(own), np.int64))
    for url, number in rows.numbers.items():
        outer = [up for up in _folders_above(url) if up in rows.numbers or (up in datasets and rows.is_whole(up))]
        for place in {url, *outer} if own[0, number] else ():
            figures[place] += ints(own[:, number])
    held = [_held(url, figures[url]) for url in sorted(figures)]
    for row in held:
        _add_times(row, datasets, tiers.tenants.named(UNPLANNED))
        if rows.is_whole(row.url):
            tenants = datasets.get(row.url, [])
            if row.url.endswith("/"):
                row.size_bytes = engine.datasets.size_bytes(tenants) or None
            else:
                row.size_bytes = int(found.sizes[found.classes == rows.numbers[row.url]].max(initial=0)) or None
            # Where the dataset's present objects are known, old versions and others in its folder do not count.
            is_known = engine.datasets.were_opened(tenants)
            cached_bytes = engine.datasets.cached_bytes(tenants) if is_known else row.cached_bytes
            row.share = min(1.0, cached_bytes / row.size_bytes) if row.size_bytes else None
    return [_held("", ints(own.sum(axis=1))), *held]


def _held(url: str, figures: Ints) -> Held:
    objects, cached_bytes, derived_bytes, ram_bytes, disk_bytes = figures.tolist()
    return Held(url, objects, cached_bytes, derived_bytes=derived_bytes, ram_bytes=ram_bytes, disk_bytes=disk_bytes)


def _add_times(row: Held, datasets: Datasets, plain_reads: Tenant) -> None:
    now = time.time()
    around = [
        tenant
        for folder in _folders_above(row.url)
        for tenant in datasets.get(folder, [])
        if folder == row.url or row.url.startswith(tenant.name)
    ]
    inside = [tenant for folder, tenants in datasets.items() if folder.startswith(row.url) for tenant in tenants]
    pinned_until = max((tenant.pinned_until for tenant in around), default=0.0)
    waits_until = max((tenant.waits_until for tenant in around), default=0.0)
    row.pinned_until, row.waits_until = (until if until > now else None for until in (pinned_until, waits_until))
    row.last_used = max(tenant.used_at for tenant in inside or around or [plain_reads]) or None
