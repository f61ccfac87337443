"""Warms, cached shares, tier fill and the size advice: the page in Chromium, against the commands."""

import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import tiercache
from tests.dashboard.test_page import browser, page, row  # noqa: F401
from tests.dashboard.web import state, url_of
from tests.datasets.helpers import everything
from tests.samples import put_files
from tiercache._base.units import KIB, MIB, parse_size

# ruff: noqa: F811

FAILING = {"error_share": 1, "error": (500, "InternalError")}


def gauge(page, url):
    return page.locator("#warmings .gauge").filter(has_text=url)


def assert_agrees(cli, address, url):
    """Returns the cached bytes."""
    cached_bytes = json.loads(cli("warm", url, "--check", "--json").out)["cached_bytes"]
    shown = state(address)
    assert [one["done_bytes"] for one in shown["warmings"] if one["datasets"] == [url]] == [cached_bytes]
    assert [one["cached_bytes"] for one in shown["datasets"] if one["name"] == url] == [cached_bytes]
    return cached_bytes


@pytest.mark.slow
def test_a_warm_shows_while_it_lists_and_runs_and_once_it_is_killed(page, make_node, store, prefix, cli):
    node = make_node(metadata_ttl=600)
    put_files(store, prefix, 30, 10 * KIB)
    page.goto(address := url_of(node))
    store.configure(**FAILING)
    with subprocess.Popen([sys.executable, "-m", "tiercache", "warm", prefix], stderr=subprocess.DEVNULL) as process:
        try:
            expect(gauge(page, prefix)).to_contain_text("listing")
            store.configure(error_prefix=prefix + "0002")
            expect(gauge(page, prefix)).to_contain_text(
                re.compile(r"running200 KiB of 300 KiB, 67%.*/s, about .* left")
            )
            expect(row(page, prefix)).to_contain_text("67% of 300 KiB")
            expect(page.locator("#tiers")).to_contain_text("RAM200 KiB of 256 MiBDisk200 KiB of 1 GiB")
            assert assert_agrees(cli, address, prefix) == 200 * KIB
        finally:
            process.kill()
    expect(gauge(page, prefix)).to_contain_text("interrupted200 KiB of 300 KiB")
    assert assert_agrees(cli, address, prefix) == 200 * KIB


def test_each_warm_ends_with_its_true_outcome(page, make_node, store, prefix, cli):
    node = make_node(ram_limit="1MiB", disk_limit="2MiB")
    address, shown = url_of(node), {}
    store.configure(denied=[prefix + "failed/00003"])
    for outcome, count, flags, words in [
        ("did not fit", 60, [], "set TIERCACHE_DISK_LIMIT="),
        ("partial", 60, ["--best-effort"], "does not fit"),
        ("failed", 5, [], "00003.dat"),
        ("capped", 20, ["--job", "capped", "--job-cap", "0.000009"], "cap"),
        ("finished", 5, [], "250 KiB of 250 KiB, 100%"),
    ]:
        put_files(store, url := f"{prefix}{outcome}/", count, 50 * KIB)
        assert cli("warm", url, *flags).code == (outcome not in ("partial", "finished"))
        share = assert_agrees(cli, address, url) / (count * 50 * KIB)
        assert (share == 0, share == 1) == (outcome == "did not fit", outcome == "finished")
        shown[url] = outcome, words
    assert cli("warm", prefix + "absent/").code == 1
    page.goto(address)
    for url, (outcome, words) in (shown | {prefix + "absent/": ("failed", "no objects at")}).items():
        expect(gauge(page, url).locator(".pill")).to_have_text(outcome)
        expect(gauge(page, url)).to_contain_text(words)
    expect(page.locator("#sizing code")).to_have_text(f"TIERCACHE_DISK_LIMIT={state(address)['sizing']['value']}")


def test_datasets_that_overlap_count_once(page, make_node, store, prefix, cli):
    node = make_node()
    for folder in ("imgs/train/", "imgs/val/", "flat/"):
        put_files(store, prefix + folder, 20, 100 * KIB)
    assert cli("warm", prefix + "imgs/").code == cli("warm", prefix + "flat/").code == 0
    advice = state(address := url_of(node))["sizing"]["value"]
    for url in ("imgs/train/", "flat/0000*", "flat/*[0-4].dat"):
        assert everything(tiercache.dataset(prefix + url))
    page.goto(address)
    for name, words in (("imgs/", "3.9 MiB"), ("imgs/train/", "2 MiB"), ("flat/", "2 MiB")):
        named = page.get_by_role("row").filter(has=page.get_by_text(prefix + name, exact=True))
        expect(named).to_contain_text(f"100% of {words}")
    assert parse_size(state(address)["sizing"]["value"]) <= parse_size(advice) + MIB  # for the manifests
