"""`tiercache warm --best-effort`, which fetches while it lists."""

import json
import subprocess
import sys

import pytest

import tiercache
from tests.datasets.helpers import fetched_bytes, gets, put
from tests.samples import put_files

MIB = 1 << 20


def list_slowly(store):
    store.configure(page_size=4, latency_seconds=0.1)
    store.clear_log()


def early_gets(store):
    """The URLs that were asked for before the last page was."""
    log = store.log()
    last_page = max(at for at, request in enumerate(log) if request.operation == "list")
    return [request.url for request in log[:last_page] if request.operation == "get"]


@pytest.mark.parametrize("ending", ["/", ""])
def test_each_object_is_fetched_once_and_some_during_the_listing(store, prefix, cli, make_node, ending):
    make_node()  # the shared one may have no free room left
    files = put_files(store, prefix + "train/", 28)
    put(store, prefix, {"train/.DS_Store": b"clutter", "train/.git/HEAD": b"clutter", "train2/a.dat": b"another's"})
    list_slowly(store)
    assert cli("warm", f"{prefix}train{ending}", "--best-effort").code == 0
    assert early_gets(store)
    assert [sample["data"] for sample in tiercache.dataset(prefix + "train/", "files")] == list(files.values())
    assert sorted(request.url for request in gets(store)) == [f"{prefix}train/{key}" for key in files]


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [
        ("", ()),
        ("", ("--best-effort", "--dry-run")),
        ("", ("--best-effort", "--check")),
        ("", ("--best-effort", "--bytes", "2000B")),
        ("", ("--best-effort", "--batch-size", 2, "--world-size", 2, "--ranks", 1, "--format", "files")),
        ("*1.dat", ("--best-effort",)),
    ],
)
def test_a_warm_that_may_refuse_or_takes_a_part_waits_for_the_listing(store, prefix, cli, node, pattern, flags):
    put_files(store, prefix, 16)
    list_slowly(store)
    assert cli("warm", prefix + pattern, *flags).code == ("--check" in flags)
    assert early_gets(store) == []


def test_nothing_is_fetched_in_vain_or_displaced_where_only_a_part_fits(store, prefix, cli, make_node):
    make_node(ram_limit="16MiB", disk_limit="32MiB")
    put_files(store, prefix + "pinned/", 8, MIB)
    put_files(store, prefix + "large/", 48, MIB)
    assert cli("warm", prefix + "pinned/", "--pin", "1h").code == 0
    list_slowly(store)
    report = json.loads(cli("warm", prefix + "large/", "--best-effort", "--json").out)
    assert early_gets(store)
    assert not report["fits"]
    assert 16 * MIB <= report["cached_bytes"] == fetched_bytes(store)
    assert cli("warm", prefix + "pinned/", "--check").code == 0


def test_what_only_just_fits_is_all_warmed_and_pinned(store, prefix, cli, make_node):
    make_node(ram_limit="8MiB", disk_limit="32MiB")
    put_files(store, prefix + "all/first/", 26, MIB)
    put_files(store, prefix + "other/", 32, MIB)
    list_slowly(store)
    assert cli("warm", prefix + "all/", "--best-effort", "--pin", "1h").code == 0
    assert early_gets(store)
    store.reset()
    assert cli("warm", prefix + "other/", "--best-effort").code == 0
    assert cli("warm", prefix + "all/", "--check").code == 0


def test_a_refusal_ends_the_early_fetching_and_is_reported(store, prefix, cli, make_node):
    make_node()
    files = put_files(store, prefix, 32)
    list_slowly(store)
    store.configure(denied=[prefix + "0"])
    report = json.loads(cli("warm", prefix, "--best-effort", "--json").out)
    assert (report["cached_bytes"], bool(report["errors"])) == (0, True)
    assert 0 < len(early_gets(store)) < len(files) - 4


def test_what_the_warm_wants_too_is_not_evicted(store, prefix, cli, make_node):
    make_node(ram_limit="8MiB", disk_limit="32MiB")
    for name, count in {"cached": 8, "old": 20, "new": 8, "newer": 8}.items():
        put_files(store, f"{prefix}{name}/", count, MIB)
    for name in ("cached", "old"):
        assert len(list(tiercache.dataset(f"{prefix}{name}/", "files"))) >= 8
    list_slowly(store)
    urls = [f"{prefix}{name}/" for name in ("new", "newer", "cached")]
    absent_bytes = json.loads(cli("warm", *urls, "--dry-run", "--json").out)["bytes"]
    assert cli("warm", *urls, "--best-effort").code == 0
    assert fetched_bytes(store) == absent_bytes == 16 * MIB


@pytest.mark.slow
def test_two_warms_that_do_not_both_fit_fetch_nothing_twice(store, prefix, make_node):
    make_node(ram_limit="16MiB", disk_limit="48MiB")
    for name in "ab":
        put_files(store, f"{prefix}{name}/", 40, MIB)
    list_slowly(store)
    command = [sys.executable, "-m", "tiercache", "warm", "--best-effort"]
    warms = [subprocess.Popen([*command, f"{prefix}{name}/"]) for name in "ab"]
    assert [warm.wait() for warm in warms] == [0, 0]
    assert len({request.url for request in gets(store)}) == len(gets(store)) >= 40


def test_the_listing_comes_first_under_a_spending_cap(store, prefix, cli, make_node):
    make_node(day_cap=1)
    put_files(store, prefix, 16)
    list_slowly(store)
    assert cli("warm", prefix, "--best-effort").code == 0
    assert (early_gets(store), len(gets(store))) == ([], 16)


def test_many_folders_stay_one_dataset(store, prefix, cli, make_node):
    make_node()
    urls = [f"{prefix}c{number:02d}/" for number in range(17)]
    put(store, prefix, {f"c{number:02d}/{name}.dat": b"data" for number in range(17) for name in "abc"})
    store.configure(page_size=1)
    assert cli("warm", *urls, "--best-effort").code == 0
    assert (early_gets(store), len(gets(store))) == ([], 51)
