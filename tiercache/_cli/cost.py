"""Commands about money. This one explains the ledger."""

import csv
import datetime
import io
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from tabulate import tabulate

from tiercache._base.units import format_size, format_usd
from tiercache._cli.options import json_option, print_json, with_place
from tiercache._cli.stats import chosen_ledger, fleet_notes, hit_rate, ledger_notes, nothing_read, peers_option
from tiercache._client.cache import Cache
from tiercache._cost.ledger import today, total
from tiercache._cost.notes import dates_of
from tiercache._cost.rollup import first_kept_day, grouped
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Account, Entry, Usage
from tiercache.errors import ConfigError

_KEYS = ("job", "dataset", "day", "purpose")
_OVERVIEW_ROWS = 10
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# A spreadsheet whose separator is the semicolon starts a cell after each, even inside a quoted name.
_INNER_FORMULA = re.compile(r"(?<=;)(?=[\s\"]*[=+\-@])")

_Row = tuple[tuple[str, ...], Usage]


def printable(name: str) -> str:
    """Escape the control characters in a name, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def _csv_text(name: str) -> str:
    text = _INNER_FORMULA.sub("'", printable(name))
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _day(text: str | None, flag: str) -> str | None:
    """Return a day or a month as the ledger writes it."""
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"([1-9][0-9]*)d|today", text):
            return first_kept_day(today(), int(ago[1] or 1))
        if re.fullmatch(r"[0-9]{4}-[0-9]{1,2}", text):
            return time.strftime("%Y-%m", time.strptime(text, "%Y-%m"))
        return datetime.date.fromisoformat(text).isoformat()
    except (ValueError, OverflowError):
        raise ConfigError(f"{flag} cannot be {text!r}: write 2026-12-25, 2026-12, today or 7d") from None


def _chosen(
    entries: list[Entry], job: str | None, dataset: str | None, since: str | None, until: str | None
) -> list[Entry]:
    """Return the entries that pass the filters. A rolled-up month is taken whole if any of its days is wanted."""
    return [
        (day, account, usage)
        for day, account, usage in entries
        if job in (None, account.job)
        and account.dataset.startswith(dataset or "")
        and (since is None or day >= since[: len(day)])
        and (until is None or day[: len(until)] <= until)
    ]


def _names(keys: Sequence[str]) -> Callable[[str, Account], tuple[str, ...]]:
    return lambda day, account: tuple(getattr(account, key, day) for key in keys)


def _rows(entries: list[Entry], keys: Sequence[str]) -> list[_Row]:
    """Group the entries by `keys`, and sort them by day if that comes first, and then by falling cost."""
    groups = grouped(entries, _names(keys))
    return sorted(
        groups.items(), key=lambda row: (row[0][0] if keys[0] == "day" else "", -row[1].cost_usd, -row[1].bytes, row[0])
    )


def _facts(usage: Usage, with_peers: bool) -> dict[str, Any]:
    summary = usage.summary(with_peers)
    return {
        "requests": usage.requests,
        **{name: getattr(usage, name) for name in ("get", "head", "list", "put", "bytes", "unread_bytes")},
        **{f"served_{tier}_bytes": size for tier, size in summary["served_bytes"].items()},
        **{name: summary[name] for name in ("hit_rate", "cost_usd", "baseline_usd", "saved_usd")},
    }


def _csv(rows: list[_Row], keys: Sequence[str], with_peers: bool) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*keys, *_facts(Usage(), with_peers)])
    for names, usage in rows:
        numbers = (
            f"{value:.12f}" if isinstance(value, float) else value for value in _facts(usage, with_peers).values()
        )
        writer.writerow([*map(_csv_text, names), *numbers])
    return file.getvalue()


def _table(rows: list[_Row], keys: Sequence[str], last_uses: Mapping[tuple[str, ...], str] | None = None) -> str:
    """Format the rows. By purpose it shows no savings or hit rate, since all reads count as demand."""
    headers = [*keys, "requests", "fetched", "unread", "cost", *(() if "purpose" in keys else ("saved", "hit rate"))]
    cells = [
        [
            *map(printable, names),
            *(f"{usage.requests:,}", format_size(usage.bytes), format_size(usage.unread_bytes)),
            *(format_usd(usage.cost_usd), format_usd(usage.baseline_usd - usage.cost_usd), hit_rate(usage)),
        ][: len(headers)]
        for names, usage in rows
    ]
    if last_uses:
        headers.append("last seen (UTC)")
        cells = [[*row, last_uses[names][:16].replace("T", " ")] for row, (names, _) in zip(cells, rows, strict=True)]
    aligned = ["left" if name in (*keys, "last seen (UTC)") else "right" for name in headers]
    return tabulate(cells, headers, colalign=aligned, disable_numparse=True)


def _overview(entries: list[Entry], key: str) -> str:
    """Return the dearest rows, or the latest days."""
    rows = _rows(entries, [key])
    if len(rows) > _OVERVIEW_ROWS + 1:
        rows = rows[::-1] if key == "day" else rows
        rest = rows[_OVERVIEW_ROWS:]
        rows = [*rows[:_OVERVIEW_ROWS], ((f"{len(rest):,} more",), Usage.sum(usage for _, usage in rest))]
        rows = rows[::-1] if key == "day" else rows
    return _table(rows, [key])


def _keys(texts: Sequence[str]) -> list[str]:
    keys = list(dict.fromkeys(key.strip().lower() for text in texts for key in text.split(",")))
    for key in keys:
        if key not in _KEYS:
            raise ConfigError(f"--by cannot be {key!r}: use {', '.join(_KEYS)}, or several with commas")
    return keys


@click.command()
@click.option("--by", multiple=True, metavar="KEY", help="job, dataset, day or purpose; or several, such as day,job.")
@click.option("--job", "only_job", metavar="NAME", help="Only this job.")
@click.option("--dataset", metavar="URL", help="Only the datasets under this URL.")
@click.option("--since", metavar="DAY", help="From this UTC day: 2026-12-25, 2026-12, today or 7d.")
@click.option("--until", metavar="DAY", help="Up to and including this day.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@peers_option
@json_option
@with_place
def cost(
    cache: Cache,
    by: tuple[str, ...],
    only_job: str | None,
    dataset: str | None,
    since: str | None,
    until: str | None,
    as_csv: bool,
    of_peers: bool,
    as_json: bool,
) -> None:
    """Explain the bill: the ledger by job, dataset, day and purpose."""
    if as_csv and as_json:
        raise click.UsageError("pass --csv or --json, not both")
    keys, days = _keys(by) or _KEYS, (_day(since, "--since"), _day(until, "--until"))
    everything, timeline, fleet = chosen_ledger(cache, of_peers)
    with_peers = of_peers or total(everything).has_peers
    entries = _chosen(everything, only_job, dataset, *days)
    used, last_uses = total(entries), (timeline or Timeline()).last_uses(entries, _names(keys))
    dates = {day for day, _, _ in entries}
    if as_csv:
        click.echo(_csv(_rows(entries, keys), keys, with_peers), nl=False)
    elif as_json:
        rows = [
            dict(zip(keys, names, strict=True)) | _facts(usage, with_peers) | {"last_seen": last_uses[names]}
            for names, usage in _rows(entries, keys)
        ]
        span = {"first_day": min(dates, default=None), "last_day": max(dates, default=None)}
        print_json(
            {
                "by": keys,
                "rows": rows,
                **_facts(used, with_peers),
                **span,
                **fleet,
                "prices_guessed": used.guessed_requests > 0,
            }
        )
    elif not entries:
        click.echo("nothing in the ledger matches" if everything else nothing_read(cache))
    else:
        tables = [_table(_rows(entries, keys), keys, last_uses)] if by else [_overview(entries, key) for key in keys]
        summed = (
            f"In all: {used.requests:,} requests, {format_size(used.bytes)} fetched, {format_usd(used.cost_usd)} "
            f"spent, {format_usd(used.baseline_usd - used.cost_usd)} saved. That covers {dates_of(dates)}."
        )
        click.echo(
            "\n\n".join([*tables, "\n".join([summed, *fleet_notes(fleet), *ledger_notes(used, everything, timeline)])])
        )
