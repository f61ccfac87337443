"""Showing what the cache holds, and erasing from it."""

import glob
import time
from datetime import datetime
from typing import Any

import click
import msgspec
from tabulate import tabulate

from tiercache._base import signatures
from tiercache._base.findings import Held
from tiercache._base.units import format_size
from tiercache._base.urls import is_url
from tiercache._cli.cost import printable
from tiercache._cli.options import json_option, print_json, with_dataset, with_settings
from tiercache._client.cache import Cache
from tiercache._datasets.request import OpenRequest
from tiercache._tools.selecting import selected, selected_split
from tiercache.errors import ConfigError

_TIMES = ("pinned_until", "waits_until", "last_used")


def _refuse_typos(texts: tuple[str, ...]) -> None:
    """Refuse a mistyped URL. These commands ask no store, so it would select nothing, or every bucket."""
    for text in texts:
        if text.rstrip("/").endswith(":") and is_url(text) and not text.startswith("file:"):
            raise ConfigError(f"{text} names no bucket: write it like s3://bucket/prefix/")
        if not (is_url(text) or text.startswith(("/", "~", ".")) or glob.glob(text.partition("/")[0])):
            raise ConfigError(
                f"{signatures.hidden(text)!r} is neither a URL like s3://bucket/prefix/ nor a path that exists: "
                "start a deleted path with ./"
            )


def _as_json(row: Held) -> dict[str, Any]:
    fields = msgspec.structs.asdict(row)
    return fields | {
        name: datetime.fromtimestamp(fields[name]).astimezone().isoformat(timespec="seconds")
        for name in _TIMES
        if fields[name]
    }


def _when(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else "-"


def _share(row: Held) -> str:
    if row.share is None or not row.size_bytes:
        return "-"
    return f"{int(round(100 * row.share, 6))}% of {format_size(row.size_bytes)}"


def _table(rows: list[Held]) -> str:
    def kept(row: Held) -> str:
        if row.pinned_until:
            return f"pinned until {_when(row.pinned_until)}"
        return f"waits for its job until {_when(row.waits_until)}" if row.waits_until else "-"

    cells = [
        [
            *(printable(row.url), f"{row.objects:,}", format_size(row.cached_bytes), _share(row)),
            *(format_size(row.derived_bytes) if row.derived_bytes else "-", _when(row.last_used), kept(row)),
        ]
        for row in rows
    ]
    headers = ["URL", "objects", "cached", "share", "derived", "last used", "kept"]
    return tabulate(cells, headers, colalign=("left", *["right"] * 4, "left", "left"), disable_numparse=True)


@click.command()
@click.argument("urls", metavar="[URL]...", nargs=-1)
@json_option
@with_settings
def ls(cache: Cache, urls: tuple[str, ...], as_json: bool) -> None:
    """Show what is cached, how much of it, pins and last use.

    With a prefix, an object, a glob or a manifest, it counts only those objects. It makes no request to the store.
    """
    _refuse_typos(urls)
    client, request = cache.client, OpenRequest.of(urls, "auto", "raise", {}) if urls else None
    client.require_daemon()
    total, rows = client.contents(selected(cache, request.urls) if request else None)
    if as_json:
        sums = ("objects", "cached_bytes", "derived_bytes", "ram_bytes", "disk_bytes")
        print_json({name: getattr(total, name) for name in sums} | {"datasets": list(map(_as_json, rows))})
    elif rows:
        click.echo(f"{_table(rows)}\n")
        derived = f", and {format_size(total.derived_bytes)} derived from them" if total.derived_bytes else ""
        click.echo(f"In all: {format_size(total.cached_bytes)} of {total.objects:,} objects{derived}.")
    else:
        under = f" under {', '.join(map(signatures.hidden, urls))}" if urls else ""
        click.echo(f"Nothing{under} is cached in {client.settings.dir}.")


@click.command()
@click.option("--all", "everything", is_flag=True, help="Erase every cached byte, listing and index.")
@with_dataset
@with_settings
def evict(cache: Cache, request: OpenRequest | None, everything: bool) -> None:
    """Erase data from the cache: every version, and all that was derived from it.

    It takes prefixes, objects, globs and manifests, and makes no request to the store unless --split needs a listing
    that the cache lacks. It exits 1 if some of the data could not be erased. The ledger stays.
    """
    if everything == (request is not None):
        raise click.UsageError("name a URL, or pass --all")
    _refuse_typos(click.get_current_context().params["urls"])
    cache.client.require_daemon()
    freed_bytes = cache.client.evict(selected_split(cache, request) if request else None)
    click.echo(f"freed {format_size(freed_bytes)}")
