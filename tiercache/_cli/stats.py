"""The ledger's totals, and how they move."""

import itertools
import json
import math
import time
from typing import Any

import click
from tabulate import tabulate

from tiercache._base.units import format_size, format_usd, parse_duration
from tiercache._cli.directories import why_no_cache
from tiercache._cli.options import json_option, print_json, with_place
from tiercache._client.cache import Cache
from tiercache._cost.ledger import total
from tiercache._cost.notes import SAVINGS, dates_of, guess_note, price_note
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Entry, Usage
from tiercache.errors import ConfigError, DaemonError

_COLUMNS = (
    "time",
    "hit rate",
    "RAM/s",
    "disk/s",
    "peers/s",
    "store/s",
    "fetched/s",
    "requests/s",
    "cost",
    "total cost",
)
_LINES_A_HEADING = 20
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 86400


def price_notes(guessed: bool) -> list[str]:
    """Return the notes that go under a forecast in dollars."""
    notes = [f"Dollars are estimates from list prices. {SAVINGS}"]
    return notes + ["An unknown endpoint is priced as S3 Standard: see TIERCACHE_PRICES."] * guessed


def ledger_notes(shown: Usage, everything: list[Entry], timeline: Timeline | None) -> list[str]:
    """Return the notes that go under a report of past spending. A fleet's has no timeline."""
    of_fleet = f"Dollars are estimates from each node's own prices. {SAVINGS}"
    prices = of_fleet if timeline is None else price_note(total(everything), timeline)
    return list(filter(None, [prices, guess_note(shown)]))


def nothing_read(cache: Cache) -> str:
    settings = cache.client.settings
    if why_no_cache(settings):
        return f"there is no ledger in {settings.dir}"
    return f"the ledger in {settings.dir} is empty: nothing has been read yet"


peers_option = click.option("--peers", "of_peers", is_flag=True, help="Add up the ledgers of all the peer nodes.")


def chosen_ledger(cache: Cache, of_peers: bool) -> tuple[list[Entry], Timeline | None, dict[str, Any]]:
    """Return this node's ledger and timeline, or the fleet's ledger and which nodes that covers."""
    if not of_peers:
        return *cache.client.ledger_and_timeline(), {}
    entries, nodes, unreachable = cache.client.fleet_ledger()
    for address, why in unreachable.items():
        click.echo(f"tiercache: the totals leave out the peer {address}: {why}", err=True)
    return entries, None, {"nodes": nodes, "unreachable": sorted(unreachable)}


def fleet_notes(fleet: dict[str, Any]) -> list[str]:
    return [f"They add up {fleet['nodes']:,} of {fleet['nodes'] + len(fleet['unreachable']):,} nodes."] if fleet else []


def hit_rate(usage: Usage) -> str:
    summary = usage.summary()
    return f"{summary['hit_rate']:.1%}" if any(summary["served_bytes"].values()) else "-"


def _table(entries: list[Entry], timeline: Timeline | None, fleet: dict[str, Any], peers: dict[str, Any] | None) -> str:
    usage = total(entries)
    summary = usage.summary()
    rows = [
        ("hit rate", hit_rate(usage)),
        ("served from RAM", format_size(usage.ram_bytes)),
        ("served from disk", format_size(usage.disk_bytes)),
        *([("served from peers", format_size(usage.peer_bytes))] if peers or usage.has_peers else []),
        ("served from the store", format_size(usage.origin_bytes)),
        ("requests to the store", f"{usage.requests:,}"),
        ("GET requests", f"{usage.get:,}"),
        ("HEAD requests", f"{usage.head:,}"),
        ("LIST requests", f"{usage.list:,}"),
        *([("PUT requests", f"{usage.put:,}")] if usage.put else []),
        ("fetched", format_size(usage.bytes)),
        *([("prefetched, and not read", format_size(usage.unread_bytes))] if usage.unread_bytes else []),
        ("cost", format_usd(usage.cost_usd)),
        ("saved", format_usd(summary["saved_usd"])),
        *([("corrupt reads, fetched again", f"{usage.corrupt_reads:,}")] if usage.corrupt_reads else []),
    ]
    if peers:
        rows.append(("sent to peers", format_size(usage.peer_sent_bytes)))
    if peers and not fleet:
        rows.append(("times that a peer failed", f"{sum(peers['failures'].values()):,}"))
        rows.append(("connections refused", f"{peers['refused']:,}"))
    table = tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)
    dates = dates_of({day for day, _, _ in entries})
    return "\n".join(
        [
            table,
            "",
            *[f"These totals cover {dates}."] * bool(dates),
            *fleet_notes(fleet),
            *ledger_notes(usage, entries, timeline),
        ]
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = parse_duration(text)
    if math.isnan(seconds) or not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise ConfigError(f"--interval cannot be {text!r}: give from {_SHORTEST_SECONDS} seconds to a day, such as 2")
    return seconds


def _line(change: Usage, seconds: float, so_far: Usage, has_peers: bool) -> tuple[str, ...]:
    sizes = (change.ram_bytes, change.disk_bytes, *[change.peer_bytes] * has_peers, change.origin_bytes, change.bytes)
    return (
        *(time.strftime("%H:%M:%S"), hit_rate(change)),
        *(format_size(size / seconds) for size in sizes),
        *(f"{change.requests / seconds:,.0f}", format_usd(change.cost_usd), format_usd(so_far.cost_usd)),
    )


def _peers(cache: Cache) -> dict[str, Any] | None:
    """Return the running daemon's view of its peers, if it has any."""
    return (cache.client.status() or {}).get("peers")


def _watch(cache: Cache, seconds: float, count: int | None, as_json: bool, of_peers: bool) -> None:
    def totals() -> Usage:
        return total(chosen_ledger(cache, True)[0] if of_peers else cache.client.ledger())

    before, before_at, has_peers = totals(), time.monotonic(), bool(_peers(cache))
    for number in itertools.islice(itertools.count(), count):
        if not as_json and number % _LINES_A_HEADING == 0:
            click.echo(" ".join(f"{name:>11}" for name in _COLUMNS if has_peers or name != "peers/s"))
        time.sleep(seconds)
        try:
            now = totals()
        except DaemonError as error:  # it may be restarting
            click.echo(f"tiercache: {error}", err=True)
            now = before
        change, elapsed = now.since(before), time.monotonic() - before_at
        if as_json:
            click.echo(
                json.dumps(
                    now.summary(has_peers)
                    | {"time": time.time(), "seconds": elapsed, "change": change.summary(has_peers)}
                )
            )
        else:
            click.echo(" ".join(f"{cell:>11}" for cell in _line(change, elapsed, now, has_peers)))
        before, before_at = now, before_at + elapsed


@click.command()
@click.option("--interval", metavar="SECONDS", help="Print a line of rates this often, until interrupted.")
@click.option("--count", type=click.IntRange(min=1), help="With --interval: stop after so many lines.")
@peers_option
@json_option
@with_place
def stats(cache: Cache, interval: str | None, count: int | None, of_peers: bool, as_json: bool) -> None:
    """Show the ledger's totals: requests, bytes, hit rate and dollars."""
    if interval is not None:
        _watch(cache, _seconds(interval), count, as_json, of_peers)
    elif count:
        raise click.UsageError("--count goes with --interval")
    elif as_json:
        (entries, _, fleet), peers = chosen_ledger(cache, of_peers), _peers(cache)
        print_json(total(entries).summary(bool(peers)) | (fleet or ({"peers": peers} if peers else {})))
    elif not of_peers and why_no_cache(cache.client.settings):
        click.echo(nothing_read(cache))
    else:
        click.echo(_table(*chosen_ledger(cache, of_peers), _peers(cache)))
