"""The ledger's totals."""

import click
from tabulate import tabulate

from tiercache._base.units import format_size, format_usd
from tiercache._cli.options import json_option, print_json, with_place
from tiercache._client import control
from tiercache._client.cache import Cache
from tiercache._cost.ledger import total
from tiercache._cost.usage import Usage


def _table(usage: Usage) -> str:
    summary = usage.summary()
    rows = [
        ("hit rate", f"{summary['hit_rate']:.1%}"),
        ("served from RAM", format_size(usage.ram_bytes)),
        ("served from disk", format_size(usage.disk_bytes)),
        ("served from the store", format_size(usage.origin_bytes)),
        ("GET requests", f"{usage.get:,}"),
        ("HEAD requests", f"{usage.head:,}"),
        ("LIST requests", f"{usage.list:,}"),
        ("fetched", format_size(usage.bytes)),
        ("cost", format_usd(usage.cost_usd)),
        ("saved", format_usd(summary["saved_usd"])),
        *([("corrupt reads, fetched again", f"{usage.corrupt_reads:,}")] if usage.corrupt_reads else []),
    ]
    notes = ["Dollars are estimates from list prices. Savings are against each read sent straight to the store."]
    notes += ["An unknown endpoint is priced as S3 Standard: see TIERCACHE_PRICES."] * summary["prices_guessed"]
    return "\n".join([tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True), "", *notes])


@click.command()
@json_option
@with_place
def stats(cache: Cache, as_json: bool) -> None:
    """Show the ledger's totals: requests, bytes, hit rate and dollars."""
    usage = total(control.entries(cache._connector))
    if as_json:
        print_json(usage.summary())
    else:
        click.echo(_table(usage))
