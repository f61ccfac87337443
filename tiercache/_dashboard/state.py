"""Everything that the page shows, as one JSON value. Only the page reads it, so its shape is free to change."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from tiercache._base.urls import folder_of
from tiercache._cost.notes import dates_of, guess_note, price_note
from tiercache._cost.timeline import utc_text
from tiercache._dashboard import history
from tiercache._dashboard.observer import Observer
from tiercache._dashboard.rows import PageTable, TableView
from tiercache._engine.engine import Engine
from tiercache._tiers.tenants import UNPLANNED, Tenant

_ACTIVE_JOB_SECONDS = 30

Json = dict[str, Any]


def page_state(engine: Engine, observer: Observer, status: Json, query: Mapping[str, str]) -> Json:
    """Return what the page shows. `query` has the charts' `window` in seconds, and views of `jobs` and `datasets`."""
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
        "totals": totals.all.summary(with_peers="peers" in status),
        "dates": dates_of(totals.by_day),
        "history": _history(observer, query.get("window", ""), status["uptime_seconds"], now),
        **_jobs(engine, observer, TableView.parse(query.get("jobs", "")), now),
        **_datasets(engine, observer, TableView.parse(query.get("datasets", "")), now),
        "stores": observer.stores.views(),
        "warmings": observer.holdings.warmings(),
        "sizing": observer.holdings.sizing(),
    }


def _history(observer: Observer, window: str, uptime_seconds: float, now: float) -> Json:
    if window in map(str, history.LEDGER_STEPS):
        return history.past(int(window), now, observer.totals.by_day, observer.totals.timeline)
    step_seconds, rates = observer.history.rates()
    has_restarted = uptime_seconds < history.LIVE_SECONDS and observer.has_earlier_reads
    note = "This span begins when the daemon started. The longer ones have the reads before that."
    return {"step_seconds": step_seconds, "starts_at": None, "rates": rates, "note": note if has_restarted else None}


def _jobs(engine: Engine, observer: Observer, view: TableView, now: float) -> Json:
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

    table = PageTable(last_uses, totals.by_job, keys)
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


def _datasets(engine: Engine, observer: Observer, view: TableView, now: float) -> Json:
    totals = observer.totals
    tenants: dict[str, list[Tenant]] = {}
    for tenant in engine.tiers.tenants.all:
        if tenant.name != UNPLANNED:
            tenants.setdefault(folder_of(tenant.name), []).append(tenant)
    last_uses = dict(totals.dataset_last_uses)
    for name, found in tenants.items():
        if any(tenant.known_bytes for tenant in found):
            last_uses.setdefault(name, "")

    def held(name: str) -> Json:
        return observer.holdings.dataset(name, tenants.get(name, []))

    table = PageTable(last_uses, totals.by_dataset, {"cached": lambda name: held(name)["cached_bytes"] or 0})
    names = table.chosen(view)
    rows = [
        {"name": name, "last_use": last_uses[name], "usage": table.usage(name).summary(), **held(name)}
        for name in names
    ]
    return {"datasets": rows, "other_datasets": table.rest(names)}
