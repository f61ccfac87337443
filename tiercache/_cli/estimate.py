"""Requests, bytes and dollars, before a run."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
from tabulate import tabulate

from tiercache._base import machine
from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectTable
from tiercache._base.settings import MINIMUM_RAM_BYTES, Settings
from tiercache._base.units import KIB, MIB, format_size, format_usd
from tiercache._base.urls import split_url
from tiercache._cli.options import json_option, print_json, required, with_dataset, with_settings
from tiercache._cli.stats import price_notes
from tiercache._client.cache import Cache
from tiercache._cost.prices import Prices
from tiercache._datasets.request import OpenRequest
from tiercache._tools.estimating import CacheSize, JobModel, Traffic
from tiercache._tools.fleet_estimating import FleetModel
from tiercache._tools.surveying import Survey, survey

# Of what one node reads. The advised size follows them.
_OTHER_SIZES = (0.1, 0.25, 0.5, 0.75)
_SMALL_SAMPLE_BYTES = 16 * KIB


@dataclass(frozen=True)
class _Tariff:
    """The mean prices of a dataset's objects, whose stores and storage classes may differ."""

    get_usd: float
    byte_usd: float
    is_guess: bool

    def usd(self, traffic: Traffic) -> float:
        return traffic.gets * self.get_usd + traffic.bytes * self.byte_usd


async def _profiles(settings: Settings, roots: set[str]) -> dict[str, str | None]:
    from tiercache._origins.registry import Stores

    with contextlib.closing(Stores(Identity.of_this_process(settings))) as stores:
        return {root: (await stores.origin(root)).price_profile for root in roots}


def _tariff(settings: Settings, prices: Prices, objects: ObjectTable) -> _Tariff:
    rows = np.unique(np.linspace(0, len(objects) - 1, min(len(objects), 20_000)).astype(int))
    infos = objects.take(rows).rows()
    roots = [split_url(info.url)[0] for info in infos]
    profiles = asyncio.run(_profiles(settings, set(roots)))
    rates = [prices.rate(profiles[root], info.storage_class) for root, info in zip(roots, infos, strict=True)]
    sizes = objects.sizes[rows] + 1
    get_usd = np.average([rate.get_usd for rate in rates], weights=-(-sizes // MIB))
    byte_usd = np.average([rate.byte_usd for rate in rates], weights=sizes)
    return _Tariff(float(get_usd), float(byte_usd), any(map(prices.is_guess, profiles.values())))


def _status(cache: Cache) -> dict[str, Any] | None:
    """Ask the daemon without this command's limits, which are only for the forecast."""
    place = {name: value for name, value in cache.overrides.items() if not name.endswith("_limit")}
    return Cache(place).client.status()


def _node_settings(cache: Cache, status: dict[str, Any] | None) -> dict[str, Any]:
    """Return the settings that a job would meet: a running daemon's, under this command's flags."""
    running: dict[str, Any] = {}
    if status:
        running = {f"{tier}_limit": f"{status[tier]['limit_bytes']}B" for tier in ("ram", "disk")}
        running |= {name: status[name] for name in ("network", "prices")}
    return running | {name: value for name, value in cache.overrides.items() if value is not None}


def _peer_count(cache: Cache, status: dict[str, Any] | None) -> int | None:
    """Return how many nodes this one shares its cache with, itself included, or None where peers are off."""
    if peers := (status or {}).get("peers"):
        return max(1, int(peers["members"]))
    settings = cache.client.settings
    return max(1, len((settings.peers or "").replace(",", " ").split())) if settings.has_peers else None


def _peers_serve(settings: Settings, objects: ObjectTable) -> bool:
    from tiercache._origins.registry import Stores

    stores = Stores(Identity.of_this_process(settings))
    return all(stores.serves_peers(root) for root, _ in objects.roots())


def _cache_size(settings: Settings) -> CacheSize:
    from tiercache._engine.engine import default_disk_bytes

    disk_bytes = settings.disk_limit
    if disk_bytes is None:
        disk_bytes = default_disk_bytes(settings.dir) if settings.dir.is_dir() else 0
    return CacheSize(settings.ram_limit or machine.memory_bytes() // 4, disk_bytes)


def _bill(requests: float, size_bytes: float, usd: float) -> dict[str, Any]:
    return {"requests": round(requests), "bytes": round(size_bytes), "cost_usd": usd}


def _forecast(job: JobModel, size: CacheSize, tariff: _Tariff) -> dict[str, Any]:
    opening, (scan, epochs) = job.survey.opening, job.cached(size)
    parts = {
        "listing": _bill(opening.requests * job.nodes, opening.bytes * job.nodes, opening.cost_usd * job.nodes),
        "indexing": _bill(*scan, tariff.usd(scan)),
        "epochs": _bill(*epochs, tariff.usd(epochs)),
    }
    summed = {name: sum(part[name] for part in parts.values()) for name in parts["epochs"]}
    saved = {"saved_usd": tariff.usd(job.uncached()) - summed["cost_usd"]}
    return summed | saved | {"ram_bytes": size.ram_bytes, "disk_bytes": size.disk_bytes, "parts": parts}


def _report(job: JobModel, size: CacheSize, tariff: _Tariff, prices: Prices) -> dict[str, Any]:
    others = []
    for total_bytes in (int(share * job.node_bytes) for share in _OTHER_SIZES):
        ram_bytes = max(MINIMUM_RAM_BYTES, min(size.ram_bytes, total_bytes // 4))
        if total_bytes > ram_bytes:
            others.append(_forecast(job, CacheSize(ram_bytes, total_bytes - ram_bytes), tariff))
    advice = job.advice(size)
    advised = CacheSize(size.ram_bytes, advice.limit_bytes) if size.disk_bytes else CacheSize(advice.limit_bytes, 0)
    others.append(_forecast(job, advised, tariff))
    return _forecast(job, size, tariff) | {
        "advice": str(advice),
        "without_cache": _bill(*job.uncached(), tariff.usd(job.uncached())),
        "other_sizes": others,
        "samples": job.samples,
        "size_bytes": job.size_bytes,
        "epochs": job.epochs,
        "nodes": job.nodes,
        "peers": isinstance(job, FleetModel),
        "network": prices.network,
        "prices_date": prices.date,
        "prices_guessed": tariff.is_guess,
        "notes": job.survey.notes,
    }


def _text(report: dict[str, Any], batch_size: int) -> str:
    def row(name: str, bill: dict[str, Any]) -> list[str]:
        saved = format_usd(bill["saved_usd"]) if "saved_usd" in bill else ""
        return [name, f"{bill['requests']:,}", format_size(bill["bytes"]), format_usd(bill["cost_usd"]), saved]

    def limits(bill: dict[str, Any]) -> str:
        return f"{format_size(bill['ram_bytes'])} RAM, {format_size(bill['disk_bytes'])} disk"

    rows = [
        row(f"this cache: {limits(report)}", report),
        *(row(f"- {name}", part) for name, part in report["parts"].items() if part["requests"]),
        row("no cache", report["without_cache"]),
        *(row(limits(other), other) for other in report["other_sizes"]),
    ]
    heading = (
        "{samples:,} samples in {size}, shuffled, from cold. Epochs: {epochs:,}; nodes: {nodes:,}{shared}; "
        "batch on each: {batch:,}; network: {network}"
    ).format(size=format_size(report["size_bytes"]), batch=batch_size, shared=", as peers" * report["peers"], **report)
    headers = ["each node's cache", "requests in all", "fetched", "cost", "saved"]
    table = tabulate(rows, headers, colalign=("left", *["right"] * 4), disable_numparse=True)
    advice = f"With {report['advice']} a node holds all that it reads: `warm` fits, and later epochs make no GET."
    return "\n".join([heading, "", table, "", advice, *report["notes"], *price_notes(report["prices_guessed"])])


def _usual_batch_size(found: Survey) -> int:
    return 256 if found.objects.sizes.sum() < _SMALL_SAMPLE_BYTES * found.layout.samples else 64


@click.command()
@click.option("--epochs", type=click.IntRange(1, 10**9), default=1, show_default=True, help="The run's epochs.")
@click.option("--nodes", type=click.IntRange(1, 10**5), help="Each has its own cache.  [default: 1, or the peers]")
@click.option("--peers/--no-peers", default=None, help="Whether the nodes read from each other.  [default: as set]")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1 << 20),
    help="Of one node's ranks together.  [default: 64, or 256 small samples]",
)
@json_option
@with_dataset
@with_settings
def estimate(
    cache: Cache,
    request: OpenRequest | None,
    epochs: int,
    nodes: int | None,
    peers: bool | None,
    batch_size: int | None,
    as_json: bool,
) -> None:
    """Forecast a shuffled run from cold: with this cache, with none, and with other sizes.

    It lists the data and reads headers. It starts no daemon, and leaves the cache as it is.
    """
    request, status = required(request), _status(cache)
    alone = Cache(_node_settings(cache, status), in_process=True)
    settings = alone.client.settings
    prices = Prices(settings.prices, settings.network)
    found = survey(alone, request)
    batch_size = batch_size or _usual_batch_size(found)
    members = _peer_count(cache, status)
    nodes, peers = nodes or members or 1, members is not None if peers is None else peers
    members = max(nodes, members or 1)
    job = JobModel(found, batch_size, epochs, nodes)
    if peers and members > 1 and _peers_serve(settings, found.objects):
        job = FleetModel(found, batch_size, epochs, nodes, members)
    report = _report(job, _cache_size(settings), _tariff(settings, prices, found.objects), prices)
    if as_json:
        print_json(report)
    else:
        click.echo(_text(report, batch_size))
