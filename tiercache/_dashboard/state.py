"""Everything that the page shows, as one JSON value. Only the page reads it, so its shape is free to change."""

import heapq
import time
from typing import Any

import numpy as np

from tiercache._base.urls import folder_of
from tiercache._cost.usage import Usage
from tiercache._dashboard.observer import Observer
from tiercache._dashboard.sizing import hit_curve
from tiercache._engine.engine import Engine
from tiercache._tiers.tenants import UNPLANNED, Tenant

MAX_ROWS = 50
_ACTIVE_DATASET_SECONDS = 3600
_ACTIVE_JOB_SECONDS = 30
_SILENT_WARMING_SECONDS = 120
_SHOWN_WARMING_SECONDS = 3600

Json = dict[str, Any]


def page_state(engine: Engine, observer: Observer, status: Json, window_seconds: int) -> Json:
    now, jobs = time.time(), observer.jobs()
    step_seconds, rates = observer.history.rates(window_seconds)
    datasets, dataset_count = _datasets(engine, observer, now)
    return {
        "daemon": {name: status[name] for name in ("version", "uptime_seconds", "clients")},
        "tiers": {name: status[name] for name in ("ram", "disk")},
        "prices": {
            "date": engine.prices.date,
            "network": engine.settings.network,
            "gpu_usd_an_hour": engine.settings.gpu_price,
        },
        "totals": observer.totals.all.summary(),
        "history": {"step_seconds": step_seconds, "rates": rates},
        "jobs": [_job(engine, observer, name, now) for name in jobs[:MAX_ROWS]],
        "job_count": len(jobs),
        "datasets": datasets,
        "dataset_count": dataset_count,
        "warmings": _warmings(engine, now),
        "sizing": _sizing(engine, now),
    }


def _job(engine: Engine, observer: Observer, name: str, now: float) -> Json:
    waiting = None
    if noted := engine.activity.jobs.get(name):
        seconds, gpu_price = sum(noted.total.waits.values()), engine.settings.gpu_price
        waiting = {
            "seconds": seconds,
            "usd": None if gpu_price is None else seconds * gpu_price / 3600,
            "share": noted.recent.share,
            "bottleneck": noted.recent.bottleneck,
        }
    return {
        "name": name,
        "is_active": now - observer.seen_at(name) < _ACTIVE_JOB_SECONDS,
        "usage": observer.totals.by_job.get(name, Usage()).summary(),
        "waiting": waiting,
    }


def _cached_bytes(engine: Engine, tenant: Tenant, fetched_bytes: int) -> int:
    """Tiers count whole segments, and the last ones are part empty: what was ever fetched says how empty."""
    held_bytes = slack_bytes = 0
    for pool in engine.tiers.pools:
        segments = pool.segments
        sizes = segments.sizes[(segments.tenants == tenant.id) & ~segments.copies]
        held_bytes += int(sizes.sum())
        slack_bytes += int(sizes.max(initial=0))
    # A copy in RAM may have outlived its original on disk.
    held_bytes = max(held_bytes, engine.tiers.ram.pool.bytes_of(tenant))
    cached_bytes = min(held_bytes, max(fetched_bytes, held_bytes - slack_bytes))
    return min(cached_bytes, tenant.size_bytes or cached_bytes)


def _datasets(engine: Engine, observer: Observer, now: float) -> tuple[list[Json], int]:
    """The rows of those read last, then of the largest in the cache, then of the dearest; and how many there are."""
    tenants: dict[str, list[Tenant]] = {}
    for tenant in engine.tiers.tenants.all:
        if tenant.name != UNPLANNED:
            tenants.setdefault(folder_of(tenant.name), []).append(tenant)
    ledger = observer.totals.by_dataset
    held = sum(
        np.bincount(pool.segments.tenants, pool.segments.sizes, len(engine.tiers.tenants.all))
        for pool in engine.tiers.pools
    )
    ranks = {name: (0.0, 0.0, usage.cost_usd) for name, usage in ledger.items() if name}
    for name, found in tenants.items():
        if any(tenant.size_bytes for tenant in found) or name in ranks:
            seen_at = max(0.0, *(tenant.seen_at for tenant in found))
            ranks[name] = (seen_at, float(np.asarray(held)[[tenant.id for tenant in found]].sum()), 0.0)
    rows = []
    for name in sorted(heapq.nlargest(MAX_ROWS, ranks, ranks.__getitem__)):
        found, usage = tenants.get(name, []), ledger.get(name, Usage())
        rows.append(
            {
                "name": name,
                "size_bytes": sum(tenant.size_bytes for tenant in found) or None,
                "cached_bytes": sum(_cached_bytes(engine, tenant, usage.bytes) for tenant in found) if found else None,
                "is_pinned": any(tenant.pinned_until > now for tenant in found),
                "usage": usage.summary(),
            }
        )
    return rows, len(ranks)


def _warmings(engine: Engine, now: float) -> list[Json]:
    return [
        {
            "datasets": warming.datasets,
            "done_bytes": warming.done_bytes,
            "total_bytes": warming.total_bytes,
            "is_silent": now - warming.seen_at > _SILENT_WARMING_SECONDS,
        }
        for warming in engine.activity.warmings.values()
        if now - warming.seen_at < _SHOWN_WARMING_SECONDS
    ]


def _sizing(engine: Engine, now: float) -> Json:
    active = [
        (tenant.working_bytes, tenant.clock or tenant.working_bytes)
        for tenant in engine.tiers.tenants.all
        if tenant.working_bytes and now - tenant.seen_at < _ACTIVE_DATASET_SECONDS
    ]
    active = heapq.nlargest(MAX_ROWS, active)
    return {
        "curve": hit_curve(active),
        "datasets": len(active),
        "present_bytes": sum(pool.capacity_bytes for pool in engine.tiers.pools),
    }
