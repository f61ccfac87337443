"""The ledger: usage by day and account, counted in memory and added to a SQLite file.

Several processes may add to one file, so that reads made without a daemon are counted too.
"""

import contextlib
import logging
import os
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tiercache._cost.usage import Account, Usage
from tiercache.errors import DaemonError

log = logging.getLogger("tiercache")

_VERSION = 1
_KEYS = ("day", *Account._fields)
_COUNTS = Usage.__struct_fields__
_CREATE = (
    f"CREATE TABLE IF NOT EXISTS usage ({', '.join(f'{key} TEXT NOT NULL' for key in _KEYS)}, "
    f"{', '.join(f'{name} NUMERIC NOT NULL DEFAULT 0' for name in _COUNTS)}, "
    f"PRIMARY KEY ({', '.join(_KEYS)})) WITHOUT ROWID"
)
_ADD = (
    f"INSERT INTO usage ({', '.join(_KEYS + _COUNTS)}) VALUES ({', '.join('?' * len(_KEYS + _COUNTS))}) "
    f"ON CONFLICT DO UPDATE SET {', '.join(f'{name} = {name} + excluded.{name}' for name in _COUNTS)}"
)

Entry = tuple[str, Account, Usage]


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


class LedgerFile:
    """The durable part. Its methods block, and may be called from any thread."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "ledger.sqlite"
        self._lock = threading.Lock()
        self._unsaved: defaultdict[tuple[str, Account], Usage] = defaultdict(Usage)
        self._failing = False

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        if not self._path.exists():
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        with contextlib.closing(sqlite3.connect(self._path, timeout=5)) as database, database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > _VERSION:
                raise DaemonError(f"{self._path} has format {version}, not {_VERSION}: upgrade tiercache")
            if not version:
                database.execute(_CREATE)
                database.execute(f"PRAGMA user_version = {_VERSION}")
            yield database

    def add(self, counts: dict[Account, Usage]) -> None:
        """Save counts. Those that cannot be saved now are kept, and tried again with the next."""
        with self._lock:
            for account, usage in counts.items():
                self._unsaved[today(), account].add(usage)
            if not self._unsaved:
                return
            rows = [
                (
                    day,
                    *(name.encode(errors="replace").decode() for name in account),
                    *msgspec.structs.astuple(usage),
                )
                for (day, account), usage in self._unsaved.items()
            ]
            try:
                with self._open() as database:
                    database.executemany(_ADD, rows)
            except (OSError, sqlite3.Error, DaemonError) as error:
                self._failed(error)
            else:
                self._unsaved.clear()
                self._failing = False

    def _failed(self, error: Exception) -> None:
        if not self._failing:
            log.warning("cannot use the ledger %s (%s); counts are kept in memory meanwhile", self._path, error)
        self._failing = True
        if getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            with contextlib.suppress(OSError):
                self._path.rename(self._path.with_name(f"ledger.damaged-{int(time.time())}.sqlite"))

    def entries(self) -> list[Entry]:
        with self._lock:
            rows = []
            try:
                if self._path.exists():
                    with self._open() as database:
                        rows = database.execute(f"SELECT {', '.join(_KEYS + _COUNTS)} FROM usage").fetchall()
            except (OSError, sqlite3.Error) as error:
                self._failed(error)
            saved = [(row[0], Account(*row[1:4]), Usage(*row[4:])) for row in rows]
            return saved + [(*key, msgspec.structs.replace(usage)) for key, usage in self._unsaved.items()]


class Ledger:
    """The counts since the last flush. It belongs to the event loop."""

    def __init__(self) -> None:
        self._fresh: defaultdict[Account, Usage] = defaultdict(Usage)

    def __getitem__(self, account: Account) -> Usage:
        """The counts to add to. Do not keep them across an `await`."""
        return self._fresh[account]

    def drain(self) -> dict[Account, Usage]:
        fresh, self._fresh = self._fresh, defaultdict(Usage)
        return fresh


def total(entries: list[Entry]) -> Usage:
    summed = Usage()
    for _, _, usage in entries:
        summed.add(usage)
    return summed
