"""The ledger's file: its format, its size, and several writers."""

import asyncio
import contextlib
import datetime
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tiercache._base.settings import Settings
from tiercache._cost import ledger, rollup
from tiercache._cost.books import Books
from tiercache._cost.ledger import LedgerFile, today, total
from tiercache._cost.notes import price_note
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Account, Usage
from tiercache.errors import DaemonError

ACCOUNT = Account("train", "s3://b/d/", "demand")


def days_ago(count):
    return (datetime.date.fromisoformat(today()) - datetime.timedelta(count)).isoformat()


def execute(directory, script):
    with contextlib.closing(sqlite3.connect(directory / "ledger.sqlite")) as database:
        database.executescript(script)


def test_format_1_is_read_and_added_to(tmp_path):
    """Users' ledgers look like this. Never change the fixture: migrate from it."""
    execute(tmp_path, Path(__file__).with_name("ledger-v1.sql").read_text())
    rows = {entry[:2]: entry[2] for entry in LedgerFile(tmp_path).entries()}
    assert rows == {
        ("2026-09", Account("(other)", "(other)", "warm")): Usage(get=7, bytes=5 << 32, cost_usd=1.5),
        ("2026-12-24", ACCOUNT): Usage(
            get=1,
            head=2,
            list=3,
            bytes=4,
            cost_usd=0.5,
            guessed_requests=6,
            ram_bytes=7,
            disk_bytes=8,
            origin_bytes=9,
            ram_reads=10,
            disk_reads=11,
            origin_reads=12,
            baseline_usd=0.75,
            corrupt_reads=14,
            unread_bytes=15,
            put=16,
        ),
    }
    LedgerFile(tmp_path).add({ACCOUNT: Usage(get=2, cost_usd=0.25)})
    used = total(LedgerFile(tmp_path).entries())
    assert (used.get, used.cost_usd) == (10, 2.25)


def test_a_ledger_without_a_timeline_is_read_unchanged_and_gains_one(tmp_path):
    execute(tmp_path, Path(__file__).with_name("ledger-v1.sql").read_text())
    before = (tmp_path / "ledger.sqlite").read_bytes()
    assert LedgerFile(tmp_path).timeline() == Timeline()
    assert (tmp_path / "ledger.sqlite").read_bytes() == before
    LedgerFile(tmp_path, "new prices").add({ACCOUNT: Usage(get=2, cost_usd=0.25)})
    timeline = LedgerFile(tmp_path).timeline()
    assert [(seconds, used.get) for (seconds, _), used in timeline.periods.items()] == [(60, 2), (3600, 2)]
    last_uses = timeline.last_uses(LedgerFile(tmp_path).entries(), lambda day, _: day)
    assert last_uses[today()].startswith(f"{today()}T")
    assert last_uses["2026-09"] == "2026-09"
    note = price_note(total(LedgerFile(tmp_path).entries()), timeline)
    assert "$2.00 at prices that were not recorded; $0.250000 at new prices" in note


def test_the_timeline_stays_bounded_over_months(tmp_path, monkeypatch):
    now = time.time() - 100 * 86400
    monkeypatch.setattr(time, "time", lambda: now)
    for turn in range(20):
        file = LedgerFile(tmp_path, f"prices {turn}")
        for _ in range(5 * 48):
            now += 1800
            file.queue({ACCOUNT: Usage(get=1)})
        file.save()
    timeline = LedgerFile(tmp_path).timeline()
    assert len(timeline.periods) <= 9 * 24 + 6
    assert list(timeline.pricings) == [f"prices {turn}" for turn in range(4, 20)]
    assert total(LedgerFile(tmp_path).entries()).get == 4800


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    execute(tmp_path, "CREATE TABLE future (x); PRAGMA user_version = 99")
    before = (tmp_path / "ledger.sqlite").read_bytes()
    LedgerFile(tmp_path).add({ACCOUNT: Usage(get=1)})
    with pytest.raises(DaemonError, match="upgrade tiercache"):
        LedgerFile(tmp_path).entries()
    assert (tmp_path / "ledger.sqlite").read_bytes() == before


def test_a_ruined_file_is_put_aside_and_new_counts_are_kept(tmp_path):
    (tmp_path / "ledger.sqlite").write_bytes(b"not a database" * 100)
    file = LedgerFile(tmp_path)
    file.add({ACCOUNT: Usage(get=1)})
    file.add({ACCOUNT: Usage(get=2)})
    assert total(LedgerFile(tmp_path).entries()).get == 3
    assert len(list(tmp_path.glob("ledger.damaged-*"))) == 1


def test_counts_wait_in_memory_while_the_file_cannot_be_written(tmp_path):
    file = LedgerFile(tmp_path / "later")
    file.add({ACCOUNT: Usage(get=1)})
    assert total(file.entries()).get == 1
    (tmp_path / "later").mkdir()
    file.save()
    assert total(file.entries()).get == total(LedgerFile(tmp_path / "later").entries()).get == 1


def test_old_days_become_months(tmp_path):
    file = LedgerFile(tmp_path)
    for age in range(400):
        file.queue({ACCOUNT: Usage(get=age, cost_usd=age / 70)}, days_ago(age))
    before = total(file.entries())
    file.save()
    periods = [day for day, _, _ in LedgerFile(tmp_path).entries()]
    assert {day for day in periods if len(day) == 10} == {days_ago(age) for age in range(rollup.KEPT_DAYS)}
    assert {day for day in periods if len(day) == 7} == {days_ago(age)[:7] for age in range(rollup.KEPT_DAYS, 400)}
    assert total(file.entries()) == before


@pytest.mark.slow
def test_endless_names_stay_bounded_with_the_same_totals(tmp_path):
    file = LedgerFile(tmp_path)
    file.add({ACCOUNT: Usage(get=1, cost_usd=5.0)})
    for turn in range(4):
        names = range(turn * 5000, (turn + 1) * 5000)
        file.queue({Account(f"job{n}", f"s3://b/{n}/", "demand"): Usage(get=1, cost_usd=n * 1e-7) for n in names})
        before = total(file.entries())
        file.save()
        assert total(file.entries()) == before  # to the last bit, since a counter may never go down
        assert len(file.entries()) <= rollup.MAX_ROWS
    accounts = {account: usage for _, account, usage in LedgerFile(tmp_path).entries()}
    assert accounts[ACCOUNT].cost_usd == 5.0
    assert Account(rollup.OTHER, rollup.OTHER, "demand") in accounts
    assert Usage.sum(accounts.values()).get == 20001
    assert file.timeline().last_seen.keys() <= accounts.keys()
    assert (tmp_path / "ledger.sqlite").stat().st_size < 1 << 20


def test_processes_add_to_one_new_file_at_once(tmp_path):
    program = """
import pathlib, sys
from tiercache._cost.ledger import LedgerFile
from tiercache._cost.usage import Account, Usage
file = LedgerFile(pathlib.Path(sys.argv[1]))
for _ in range(25):
    file.add({Account("a", "b", "demand"): Usage(get=1)})
while file._unsaved:
    file.save()
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert total(LedgerFile(tmp_path).entries()).get == 75


def test_a_child_forked_during_a_save_can_write(tmp_path):
    saving, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # it runs before the ledger's own handler

    def hold(_):
        saving.set()
        forking.wait(60)
        return {}

    threading.Thread(target=LedgerFile(tmp_path).save, args=(hold,)).start()
    assert saving.wait(60)
    child = multiprocessing.get_context("fork").Process(
        target=LedgerFile(tmp_path).add, args=({ACCOUNT: Usage(get=1)},)
    )
    child.start()
    child.join()
    assert total(LedgerFile(tmp_path).entries()).get == 1


def test_polling_reads_the_file_only_after_another_writer(tmp_path, monkeypatch):
    reads, select = [], ledger._select
    monkeypatch.setattr(ledger, "_select", lambda database: reads.append(1) or select(database))

    async def poll():
        books, seen = Books(Settings(dir=tmp_path)), []
        for turn in range(6):
            books.meter("a", None, None).request("s3", "STANDARD", "get", 200, 1)
            if turn == 4:
                LedgerFile(tmp_path).add({ACCOUNT: Usage(get=100)})
            seen.append(await books.entries())
        return seen

    assert [total(entries).get for entries in asyncio.run(poll())] == [1, 2, 3, 4, 105, 106]
    assert len(reads) == 2
