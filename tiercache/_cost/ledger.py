"""The ledger: usage by day and account, counted in memory and added to a SQLite file.

Several processes may add to one file, so that reads made without a daemon are counted too. The
file's `user_version` is the format's. `usage` is the ledger itself; `holds` has the dollars that
engines have set aside under a cap; and `revision` changes whenever `usage` does. The
module `timeline` adds tables that say when the counts were made.
"""

import contextlib
import logging
import os
import secrets
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from tiercache._cost import rollup
from tiercache._cost.timeline import Timeline, add_missing_counts, add_statement, counts_in, forget_merged_accounts
from tiercache._cost.usage import Account, Entry, Usage
from tiercache.errors import DaemonError

log = logging.getLogger("tiercache")

WHOLE_DAY = "day"
"""A cap's scope is this, or "job " and a job's name."""

_VERSION = 1
_BUSY_SECONDS = 5
_HOLD_SECONDS = 30
# Multiples of this add up exactly (to $8,192), so no order of adding and no roll-up moves a total's last digit.
_GRAIN_USD = 2.0**-40
_KEYS = ("day", *Account._fields)
_COUNTS = Usage.__struct_fields__
_CREATE = (
    f"CREATE TABLE IF NOT EXISTS usage ({', '.join(f'{key} TEXT NOT NULL' for key in _KEYS)}, "
    + "".join(f"{name} {'REAL' if name.endswith('_usd') else 'INTEGER'} NOT NULL DEFAULT 0, " for name in _COUNTS)
    + f"PRIMARY KEY ({', '.join(_KEYS)})) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS holds (owner TEXT NOT NULL, scope TEXT NOT NULL, usd REAL NOT NULL, at REAL NOT NULL)",
    "CREATE TABLE IF NOT EXISTS revision AS SELECT '' AS token",
    f"PRAGMA user_version = {_VERSION}",
)
_ADD = add_statement("usage", _KEYS)
_DROP_EMPTY = "DELETE FROM usage WHERE " + " AND ".join(
    [*(f"{key} = ?" for key in _KEYS), *(f"{name} = 0" for name in _COUNTS)]
)

_Rows = dict[tuple[str, Account], Entry]

# A child that was forked during a transaction would inherit SQLite's note of the lock, and find the file busy for ever.
_in_use = threading.RLock()
os.register_at_fork(before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release)


class Standings:
    """What each scope has spent in all, and what other engines have set aside for it."""

    def __init__(self, spending: Iterable[tuple[str, str, float]], holds: Iterable[tuple[str, float]]) -> None:
        self.spent_usd, self.held_usd = defaultdict[str, float](float), defaultdict[str, float](float)
        day_now = today()
        for day, job, usd in spending:
            for scope in (f"job {job}", WHOLE_DAY) if day == day_now else (f"job {job}",):
                self.spent_usd[scope] += usd
        for scope, usd in holds:
            self.held_usd[scope] += usd


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def total(entries: Iterable[Entry]) -> Usage:
    return Usage.sum(usage for _, _, usage in entries)


def _merge(rows: _Rows, entries: Iterable[Entry]) -> None:
    """Add entries to the rows. No `Usage` is changed in place, since callers may still hold it."""
    for day, account, usage in entries:
        old = rows.get((day, account))
        rows[day, account] = day, account, (summed := Usage.sum((old[2], usage)) if old else usage)
        if old and summed == Usage():  # all of it has moved to another job
            del rows[day, account]


def round_dollars(usage: Usage) -> None:
    usage.cost_usd = round(usage.cost_usd / _GRAIN_USD) * _GRAIN_USD
    usage.baseline_usd = round(usage.baseline_usd / _GRAIN_USD) * _GRAIN_USD


def _insert(database: sqlite3.Connection, entries: Iterable[Entry]) -> None:
    rows = [((day, *account), msgspec.structs.astuple(usage)) for day, account, usage in entries]
    database.executemany(_ADD, (keys + counts for keys, counts in rows))
    database.executemany(_DROP_EMPTY, (keys for keys, counts in rows if min(counts) < 0))


def _select(database: sqlite3.Connection) -> list[Entry]:
    rows = database.execute(f"SELECT {', '.join(_KEYS)}, {counts_in(database, 'usage')} FROM usage")
    return [(row[0], Account(*row[1:4]), Usage(*row[4:])) for row in rows]


class LedgerFile:
    """The ledger's SQLite file. Any thread may call its methods, and all but `queue` block.

    `pricing` describes the prices of the counts that it is given.
    """

    def __init__(self, directory: Path, pricing: str | None = None) -> None:
        self._path, self._pricing = directory / "ledger.sqlite", pricing
        self._lock = threading.RLock()
        self._owner = secrets.token_hex(8)
        self._queued: deque[tuple[Entry, float | None]] = deque()
        self._unsaved_timeline = Timeline()
        self._unsaved: _Rows = {}
        self._saved: _Rows = {}
        self._saved_revision: str | None = None
        self._holds_some = self._failing = False
        self._aged_on = ""

    def queue(self, counts: dict[Account, Usage], day: str | None = None) -> None:
        """Queue counts for the next save, and take ownership of them. They are dated now, unless a day is given."""
        for account, usage in counts.items():
            round_dollars(usage)
            names = Account(*(name.encode(errors="replace").decode() for name in account))
            self._queued.append(((day or today(), names, usage), None if day else time.time()))

    def add(self, counts: dict[Account, Usage], day: str | None = None) -> None:
        self.queue(counts, day)
        self.save()

    def save(self, hold: Callable[[Standings], dict[str, float]] | None = None) -> None:
        """Write what is queued. What cannot be written now is kept, and tried again the next time.

        `hold` gets the spending of every scope, and returns the dollars that this engine reserves from now on.
        It runs inside the transaction, so no other process can write meanwhile.
        """
        with self._lock:
            self._take_queued()
            if not (self._unsaved or hold or self._holds_some):
                return
            try:
                with self._transaction("IMMEDIATE") as database:
                    revision = self._write(database)
                    holds_some = self._set_aside(database, hold)
            except (OSError, sqlite3.Error, DaemonError) as error:
                self._failed(error)
                if hold:
                    hold(self._standings_alone())
                return
            if revision is not None:
                _merge(self._saved, self._unsaved.values())
            self._saved_revision, self._holds_some, self._failing = revision, holds_some, False
            self._unsaved.clear()
            self._unsaved_timeline = Timeline()

    def entries(self) -> list[Entry]:
        """Return every row, which the caller must not change. The file is read again only if it has changed."""
        with self._lock:
            self._take_queued()
            try:
                if self._path.exists():
                    self._refresh()
            except (OSError, sqlite3.Error) as error:
                self._failed(error)
            return [*self._saved.values(), *self._unsaved.values()]

    def timeline(self) -> Timeline:
        """Return when the saved counts were made, or an empty timeline while the file cannot be read."""
        with self._lock:
            try:
                if self._path.exists():
                    with self._transaction("DEFERRED") as database:
                        return Timeline.read(database)
            except (OSError, sqlite3.Error) as error:
                self._failed(error)
            return Timeline()

    def _take_queued(self) -> None:
        while self._queued:
            (day, account, usage), at = self._queued.popleft()
            _merge(self._unsaved, [(day, account, usage)])
            if at:
                self._unsaved_timeline.add(account, usage, at, self._pricing)

    def _refresh(self) -> None:
        with self._transaction("DEFERRED") as database:
            (revision,) = database.execute("SELECT token FROM revision").fetchone()
            if revision != self._saved_revision:
                self._saved = {entry[:2]: entry for entry in _select(database)}
                self._saved_revision = revision

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        if not self._path.exists():
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        with (
            _in_use,
            contextlib.closing(sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)) as database,
        ):
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise DaemonError(f"{self._path} has format {version}, not {_VERSION}: upgrade tiercache")
            if not version:
                database.execute("PRAGMA auto_vacuum = FULL")  # so that rolling up gives the space back
            database.execute(f"BEGIN {kind if version else 'IMMEDIATE'}")
            for statement in () if version else _CREATE:
                database.execute(statement)
            yield database
            database.execute("COMMIT")

    def _write(self, database: sqlite3.Connection) -> str | None:
        """Write the unsaved rows. Return the new revision, or None if the rows in memory must be read again."""
        (revision,) = database.execute("SELECT token FROM revision").fetchone()
        is_known = revision == self._saved_revision
        if self._unsaved:
            revision = secrets.token_hex(8)
            database.execute("UPDATE revision SET token = ?", (revision,))
            add_missing_counts(database, "usage")
            _insert(database, self._unsaved.values())
            self._unsaved_timeline.write(database)
            if self._is_overgrown(database):
                entries, is_known = rollup.rolled_up(_select(database), today()), False
                database.execute("DELETE FROM usage")
                _insert(database, entries)
                forget_merged_accounts(database)
        return revision if is_known else None

    def _is_overgrown(self, database: sqlite3.Connection) -> bool:
        if self._aged_on != today():
            self._aged_on = today()
            query = "SELECT 1 FROM usage WHERE day < ? AND length(day) > 7"
            if database.execute(query, (rollup.first_kept_day(today()),)).fetchone():
                return True
        return bool(database.execute("SELECT count(*) FROM usage").fetchone()[0] > rollup.MAX_ROWS)

    def _set_aside(self, database: sqlite3.Connection, hold: Callable[[Standings], dict[str, float]] | None) -> bool:
        """Replace this engine's holds, drop the expired ones of dead processes, and say whether it now has any."""
        now = time.time()
        database.execute("DELETE FROM holds WHERE owner = ? OR abs(at - ?) > ?", (self._owner, now, _HOLD_SECONDS))
        if hold is None:
            return False
        query = "SELECT max(day), job, total(cost_usd) FROM usage GROUP BY job, day = ?"
        standings = Standings(database.execute(query, (today(),)), database.execute("SELECT scope, usd FROM holds"))
        holds = [(self._owner, scope, usd, now) for scope, usd in hold(standings).items() if usd > 0]
        database.executemany("INSERT INTO holds VALUES (?, ?, ?, ?)", holds)
        return bool(holds)

    def _standings_alone(self) -> Standings:
        try:
            entries = self.entries()
        except DaemonError:
            entries = list(self._unsaved.values())
        return Standings(((day, account.job, usage.cost_usd) for day, account, usage in entries), [])

    def _failed(self, error: Exception) -> None:
        if not self._failing:
            log.warning("cannot use the ledger %s (%s); counts are kept in memory meanwhile", self._path, error)
        self._failing = True
        if getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            with contextlib.suppress(OSError):
                self._path.rename(self._path.with_name(f"ledger.damaged-{int(time.time())}.sqlite"))


class Ledger:
    """The counts in memory that have not been queued for the file yet. Only the event loop may use it."""

    def __init__(self) -> None:
        self._fresh: defaultdict[Account, Usage] = defaultdict(Usage)
        self.changed_parts: set[Ledger] = set()
        """Ledgers whose counts belong to this one too, and that have some."""

    def __getitem__(self, account: Account) -> Usage:
        """Return an account's counts, to add to. Do not keep them across an `await`, since `drain` takes them."""
        return self._fresh[account]

    def drain(self) -> dict[Account, Usage]:
        while self.changed_parts:
            for account, usage in self.changed_parts.pop().drain().items():
                self._fresh[account].add(usage)
        fresh, self._fresh = self._fresh, defaultdict(Usage)
        return fresh
