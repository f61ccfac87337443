"""The page's history and tables, in Chromium, against the commands."""

import contextlib
import datetime
import json
import re
import sqlite3
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.dashboard.test_page import browser, page, row  # noqa: F401
from tests.dashboard.web import eventually, get, url_of
from tests.samples import put_files
from tiercache._cost.ledger import LedgerFile, today
from tiercache._cost.usage import Account, Usage


def days_ago(count):
    return (datetime.date.fromisoformat(today()) - datetime.timedelta(count)).isoformat()


def names(page, table):  # noqa: F811
    return page.locator(f"#{table} tbody th")


def dollars(page, table):  # noqa: F811
    cells = page.locator(f"#{table} td[data-label=Spent]").all_inner_texts()
    return sum(float(text.strip("$").replace(",", "")) for text in cells)


@pytest.mark.slow
def test_the_past_outlives_the_daemon_at_the_same_address(page, make_node, store, prefix, cli):  # noqa: F811
    node, files = make_node(network="internet"), put_files(store, prefix, 4, 1024)
    for key in [*files, *files]:
        node.connect(job="train").read(prefix + key)
    url = url_of(node)
    page.goto(url)
    page.get_by_label("Time span").select_option(label="Last day")
    expect(row(page, re.compile("^train$"))).to_be_visible()  # the page is too short to scroll until it has data
    node.stop()
    page.evaluate("scrollTo(0, 5000)")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 200

    LedgerFile(node.dir).add({Account("old", "s3://b/x/", "warm"): Usage(get=7, cost_usd=2.0)}, days_ago(40))
    node = make_node(dir=node.dir, network="same-region")
    assert url_of(node) == url
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.get_by_label("Time span")).to_have_value("86400")
    requests = len(store.log())
    expect(page.get_by_role("img", name="Bytes by hour: To jobs 8 KiB, From the store 4 KiB")).to_be_visible()
    expect(page.get_by_role("img", name=re.compile(f"Spending by hour: .* on {requests} requests"))).to_be_visible()
    page.get_by_label("Time span").select_option(label="Last 60 days")
    expect(page.get_by_role("img", name=f"Spending by day: $2.00 on {requests + 7} requests")).to_be_visible()
    page.get_by_label("Time span").select_option(label="Last 5 minutes")
    expect(page.get_by_text("This span begins when the daemon started")).to_be_visible()

    expect(row(page, re.compile("^old$"))).to_contain_text(days_ago(40))
    expect(row(page, re.compile("^train$"))).to_contain_text(re.compile("just now|s ago"))
    expect(page.locator("#totals")).to_contain_text(f"{requests + 7} requests to the store")
    assert json.loads(cli("stats", "--json").out)["requests"] == requests + 7
    for text in (page.locator("#prices").inner_text(), cli("stats").out, cli("cost").out):
        assert re.search(rf"{days_ago(40)} to {today()} \(UTC\)", text)
        assert re.search(r"\$2.00 at prices that were not recorded; \$0.0000\d+ at list .* internet network", text)


def test_reads_whose_hour_is_unknown_are_not_passed_over_in_silence(make_node, tmp_path):
    LedgerFile(tmp_path).add({Account("old", "s3://b/x/", "warm"): Usage(get=7)})
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:  # as 0.1.0 leaves it
        database.executescript("DROP TABLE periods; DROP TABLE last_seen; DROP TABLE pricings")
    url = url_of(make_node(dir=tmp_path))
    by_hour, by_day = (json.loads(get(url, f"/state.json?window={days * 86400}").text)["history"] for days in (1, 60))
    assert "without their time of day" in by_hour["note"]
    assert (by_day["note"], sum(by_day["rates"]["requests"]) * 86400) == (None, pytest.approx(8))


@pytest.mark.slow
def test_after_a_sweep_the_tables_sort_fold_and_add_up(page, make_node, tmp_path, cli):  # noqa: F811
    file = LedgerFile(tmp_path)
    file.add({Account("pretrain", "s3://b/" + "corpus/" * 12, "warm"): Usage(get=1, cost_usd=900.0)}, days_ago(9))
    file.add({Account("unnamed", "", "listing"): Usage(list=1, cost_usd=0.25)}, days_ago(8))
    file.add({Account(f"try-{n:03}", f"s3://b/{n}/", "demand"): Usage(bytes=n, cost_usd=0.5) for n in range(120)})
    node = make_node(dir=tmp_path, prices="free")
    page.goto(url_of(node))
    total = json.loads(cli("cost", "--json").out)["cost_usd"]
    expect(names(page, "jobs")).to_have_count(51)
    expect(names(page, "jobs").first).to_have_text("pretrain")
    expect(names(page, "jobs").last).to_have_text("The rest: 73 jobs")
    assert dollars(page, "jobs") == dollars(page, "datasets") == total == 960.25

    page.locator("#jobs thead").get_by_text("Fetched").click()
    expect(names(page, "jobs").first).to_have_text("try-119")
    assert dollars(page, "jobs") == total
    page.reload()
    expect(page.locator("#jobs [aria-sort=descending]")).to_have_text("Fetched")
    page.locator("#jobs thead").get_by_role("button", name="Job").press("Enter")
    expect(names(page, "jobs").nth(2)).to_have_text(re.compile("try-00[01]"))

    page.set_viewport_size({"width": 900, "height": 800})
    assert names(page, "datasets").first.bounding_box()["width"] > 700
    page.set_viewport_size({"width": 390, "height": 800})
    expect(names(page, "datasets")).to_have_count(6)
    assert dollars(page, "jobs") == dollars(page, "datasets") == total
    page.locator("#datasets > button", has_text="Show more").click()
    expect(names(page, "datasets")).to_have_count(51)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert json.loads(get(url_of(node), "/state.json?jobs=x.up.%C2%B2&datasets=..&window=-1").text)["other_jobs"]


@pytest.mark.slow
def test_the_empty_pages_snippet_runs_and_the_page_keeps_the_daemon(page, make_node, store):  # noqa: F811
    put_files(store, "s3://bucket/prefix/", 3)
    node = make_node(idle_seconds=0.5)
    with node.connect():
        page.goto(url := node.status()["dashboard_url"])
        expect(page.get_by_text("Nothing has been read yet")).to_be_visible()
    snippet = page.locator("pre").last.inner_text() + "\n"
    pasted = subprocess.run([sys.executable, "-i"], input=snippet, capture_output=True, text=True)
    assert "3 samples" in pasted.stdout, pasted.stderr
    expect(page.locator("#datasets")).to_contain_text("s3://bucket/prefix/")

    page.get_by_role("button", name="Pause").click()
    for _ in range(2):  # well past the daemon's idle time
        with page.expect_response("**/keepalive") as answer:
            pass
        assert answer.value.status == 200
    page.close()

    def has_left():
        try:
            return not get(url, "/metrics")  # scrapes do not keep it
        except ConnectionError:
            return True

    eventually(has_left)
