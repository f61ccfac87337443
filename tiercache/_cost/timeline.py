"""When the ledger's counts were made, and at which prices: totals by minute and hour, and each account's last use.

These tables stand beside the ledger's own and never change its totals. A file may lack them, or have counts that
they do not cover, because tiercache 0.1 wrote it. Each has a bounded size.
"""

import sqlite3
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from tiercache._cost.usage import Account, Entry, Usage

K = TypeVar("K")

MINUTE, HOUR, DAY = 60, 3600, 86400
_KEPT_SECONDS = {MINUTE: 2 * HOUR, HOUR: 9 * DAY}
_KEPT_PRICINGS = 16
_COUNTS = Usage.__struct_fields__
_CREATE = (
    f"CREATE TABLE IF NOT EXISTS periods (seconds, start, {', '.join(_COUNTS)}, PRIMARY KEY (seconds, start)) "
    "WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS last_seen (job, dataset, purpose, at, PRIMARY KEY (job, dataset, purpose)) "
    "WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS pricings (pricing PRIMARY KEY, requests, cost_usd, last_at) WITHOUT ROWID",
)
_ADD_PRICING = (
    "INSERT INTO pricings VALUES (?, ?, ?, ?) ON CONFLICT (pricing) DO UPDATE SET "
    "requests = requests + excluded.requests, cost_usd = cost_usd + excluded.cost_usd, last_at = excluded.last_at"
)


class Timeline(msgspec.Struct):
    """Usage over time. `periods` maps a period's length and start, in seconds, to its totals. `pricings` has the
    requests and dollars under each description of prices, with the latest last.
    """

    periods: dict[tuple[int, int], Usage] = {}
    last_seen: dict[Account, float] = {}
    pricings: dict[str, Usage] = {}

    def add(self, account: Account, usage: Usage, at: float, pricing: str | None) -> None:
        for seconds in _KEPT_SECONDS:
            self.periods.setdefault((seconds, int(at // seconds) * seconds), Usage()).add(usage)
        self.last_seen[account] = at
        if pricing and usage.requests:
            self.pricings.setdefault(pricing, Usage()).add(usage)

    def write(self, database: sqlite3.Connection) -> None:
        """Add this to the file's timeline, and drop what has become too old."""
        now = time.time()
        for statement in _CREATE:
            database.execute(statement)
        add_missing_counts(database, "periods")
        periods = (key + msgspec.structs.astuple(used) for key, used in self.periods.items())
        database.executemany(add_statement("periods", ("seconds", "start")), periods)
        for seconds, kept_seconds in _KEPT_SECONDS.items():
            database.execute("DELETE FROM periods WHERE seconds = ? AND start < ?", (seconds, now - kept_seconds))
        database.executemany(
            "REPLACE INTO last_seen VALUES (?, ?, ?, ?)", ((*account, at) for account, at in self.last_seen.items())
        )
        database.executemany(
            _ADD_PRICING, ((pricing, used.requests, used.cost_usd, now) for pricing, used in self.pricings.items())
        )
        database.execute(
            "DELETE FROM pricings WHERE pricing NOT IN (SELECT pricing FROM pricings ORDER BY last_at DESC LIMIT ?)",
            (_KEPT_PRICINGS,),
        )

    @classmethod
    def read(cls, database: sqlite3.Connection) -> "Timeline":
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'periods'").fetchone():
            return cls()
        periods = database.execute(f"SELECT seconds, start, {counts_in(database, 'periods')} FROM periods")
        seen = database.execute("SELECT job, dataset, purpose, at FROM last_seen")
        pricings = database.execute("SELECT pricing, requests, cost_usd FROM pricings ORDER BY last_at")
        return cls(
            {row[:2]: Usage(*row[2:]) for row in periods},
            {Account(*row[:3]): row[3] for row in seen},
            {pricing: Usage(get=requests, cost_usd=usd) for pricing, requests, usd in pricings},
        )

    def last_uses(self, entries: Iterable[Entry], key: Callable[[str, Account], K]) -> dict[K, str]:
        """Return when each group of rows was last used: a `utc_text` if that is known, or else its day or month."""
        exact = {account: utc_text(at) for account, at in self.last_seen.items()}
        found: dict[K, str] = {}
        for day, account, _ in entries:
            name, text = key(day, account), exact.get(account, "")
            found[name] = max(found.get(name, ""), text if text.startswith(day) else day)
        return found


def _missing_counts(database: sqlite3.Connection, table: str) -> list[str]:
    """Return the fields of `Usage` that are newer than the file."""
    present = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
    return [name for name in _COUNTS if name not in present]


def add_missing_counts(database: sqlite3.Connection, table: str) -> None:
    for name in _missing_counts(database, table):
        database.execute(f"ALTER TABLE {table} ADD COLUMN {name} INTEGER NOT NULL DEFAULT 0")


def counts_in(database: sqlite3.Connection, table: str) -> str:
    """Return the SQL that selects the fields of a `Usage`, with zero for those that the file lacks."""
    missing = _missing_counts(database, table)
    return ", ".join("0" if name in missing else name for name in _COUNTS)


def add_statement(table: str, keys: tuple[str, ...]) -> str:
    """Return the SQL that adds the fields of a `Usage` to the row with these keys."""
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTS)
    names, marks = ", ".join(keys + _COUNTS), ", ".join("?" * len(keys + _COUNTS))
    return f"INSERT INTO {table} ({names}) VALUES ({marks}) ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {sums}"


def utc_text(at: float) -> str:
    """Format a time like 2026-12-25T10:00:00Z, which sorts correctly among the ledger's days and months."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def forget_merged_accounts(database: sqlite3.Connection) -> None:
    """Delete the last-use times of accounts that a roll-up has merged, which keeps that table bounded."""
    database.execute(
        "DELETE FROM last_seen WHERE (job, dataset, purpose) NOT IN (SELECT job, dataset, purpose FROM usage)"
    )
