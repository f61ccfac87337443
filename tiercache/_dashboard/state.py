"""Everything that the page shows, as one JSON value. Only the page reads it, so its shape is free to change."""

import heapq
import time
from collections.abc import Callable, Mapping
from typing import Any

from tiercache._base.urls import folder_of
from tiercache._cost.notes import dates_of, guess_note, price_note
from tiercache._cost.timeline import utc_text
from tiercache._dashboard import history
from tiercache._dashboard.observer import Observer
from tiercache._dashboard.rows import MAX_ROWS, Table, View
from tiercache._dashboard.sizing import hit_curve
from tiercache._engine.engine import Engine
from tiercache._tiers.tenants import UNPLANNED, Tenant

_ACTIVE_DATASET_SECONDS = 3600
_ACTIVE_JOB_SECONDS = 30
_SILENT_WARMING_SECONDS = 120
_SHOWN_WARMING_SECONDS = 3600

Json = dict[str, Any]


def page_state(engine: Engine, observer: Observer, status: Json, query: Mapping[str, str]) -> Json:
    """`query` has the page's choices: the charts' `window` in seconds, and a `View` of `jobs` and of `datasets`."""
    now, totals = time.time(), observer.totals
    return {
        "now": now,
        "daemon": {name: status[name] for name in ("version", "uptime_seconds", "clients", "dir")},
        "tiers": {name: status[name] for name in ("ram", "disk")},
        "prices": {
            "note": price_note(totals.all, totals.timeline, engine.books.pricing),
            "guess_note": guess_note(totals.all),
            "gpu_usd_an_hour": engine.settings.gpu_price,
        },
        "totals": totals.all.summary(),
        "dates": dates_of(totals.by_day),
        "history": _history(observer, query.get("window", ""), status["uptime_seconds"], now),
        **_jobs(engine, observer, View.parse(query.get("jobs", "")), now),
        **_datasets(engine, observer, View.parse(query.get("datasets", "")), now),
        "stores": observer.stores(),
        "warmings": _warmings(engine, now),
        "sizing": _sizing(engine, now),
    }


def _history(observer: Observer, window: str, uptime_seconds: float, now: float) -> Json:
    if window in map(str, history.LEDGER_STEPS):
        return history.past(int(window), now, observer.totals.by_day, observer.totals.timeline)
    step_seconds, rates = observer.history.rates()
    has_restarted = uptime_seconds < history.LIVE_SECONDS and observer.has_earlier_reads
    note = "This span begins when the daemon started. The longer ones have the reads before that."
    return {"step_seconds": step_seconds, "starts_at": None, "rates": rates, "note": note if has_restarted else None}


def _jobs(engine: Engine, observer: Observer, view: View, now: float) -> Json:
    totals, noted = observer.totals, engine.activity.jobs
    active = {name for name in engine.activity.connected_jobs if now - observer.seen_at(name) < _ACTIVE_JOB_SECONDS}
    waits = {name: job.present(now) if name in active else job.total for name, job in noted.items()}
    stalls = {name: seconds for name in active & noted.keys() if (seconds := noted[name].stalled_seconds(now)) >= 2}
    last_uses = dict(totals.job_last_uses)
    for name, job in noted.items():
        # A program that only opened data may have passed that cost on to a loader's job, and is then no job itself.
        if name in last_uses or job.reported_at > 0 or job.stalled_seconds(now):
            last_uses[name] = max(last_uses.get(name, ""), utc_text(job.seen_at))
    keys: dict[str, Callable[[str], Any]] = {
        "waiting": lambda name: waits[name].share if name in waits else -1,
        "bottleneck": lambda name: waits[name].bottleneck if name in waits else "",
    }

    def waiting(name: str) -> Json:
        seconds, gpu_price = sum(noted[name].total.waits.values()), engine.settings.gpu_price
        return {
            "seconds": seconds,
            "usd": None if gpu_price is None else seconds * gpu_price / 3600,
            "share": waits[name].share,
            "bottleneck": "store" if name in stalls else waits[name].bottleneck,
            "stalled_seconds": stalls.get(name, 0),
            "has_loader": noted[name].reported_at > 0,
        }

    table = Table(last_uses, totals.by_job, keys)
    names = table.chosen(view, urgent=[*sorted(stalls), *sorted(active & last_uses.keys())[: view.most // 2]])
    rows = [
        {
            "name": name,
            "is_active": name in active,
            "last_use": last_uses[name],
            "usage": table.usage(name).summary(),
            "waiting": waiting(name) if name in noted else None,
        }
        for name in names
    ]
    return {"jobs": rows, "other_jobs": table.rest(names)}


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


def _datasets(engine: Engine, observer: Observer, view: View, now: float) -> Json:
    totals = observer.totals
    tenants: dict[str, list[Tenant]] = {}
    for tenant in engine.tiers.tenants.all:
        if tenant.name != UNPLANNED:
            tenants.setdefault(folder_of(tenant.name), []).append(tenant)
    last_uses = dict(totals.dataset_last_uses)
    for name, found in tenants.items():
        if any(tenant.size_bytes for tenant in found):
            last_uses.setdefault(name, "")

    def held(name: str) -> Json:
        found, fetched_bytes = tenants.get(name, []), table.usage(name).bytes
        return {
            "size_bytes": sum(tenant.size_bytes for tenant in found) or None,
            "cached_bytes": sum(_cached_bytes(engine, tenant, fetched_bytes) for tenant in found) if found else None,
            "is_pinned": any(tenant.pinned_until > now for tenant in found),
        }

    table = Table(last_uses, totals.by_dataset, {"cached": lambda name: held(name)["cached_bytes"] or 0})
    names = table.chosen(view)
    rows = [
        {"name": name, "last_use": last_uses[name], "usage": table.usage(name).summary(), **held(name)}
        for name in names
    ]
    return {"datasets": rows, "other_datasets": table.rest(names)}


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
