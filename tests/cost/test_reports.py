"""`tiercache cost` and `tiercache stats`, on a ledger whose contents are known."""

import csv
import io
import json
import re

import pytest
from click.testing import CliRunner

from tiercache._cli import stats
from tiercache._cli.main import cli
from tiercache._cost.ledger import LedgerFile, today
from tiercache._cost.usage import Account, Usage
from tiercache.errors import ConfigError


@pytest.fixture
def run(tmp_path):
    def invoke(*arguments):
        result = CliRunner().invoke(cli, [*arguments, "--dir", str(tmp_path)], catch_exceptions=False, color=True)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


@pytest.fixture
def filled(tmp_path):
    file = LedgerFile(tmp_path)
    file.add({Account("old", "s3://b/x/", "warm"): Usage(get=1, bytes=10, cost_usd=4.0)}, "2020-03")
    file.add(
        {
            Account("train", "s3://b/x/", "prefetch"): Usage(get=5, bytes=500, cost_usd=1.0, unread_bytes=100),
            Account("train", "s3://b/x/", "demand"): Usage(ram_bytes=1200, origin_bytes=400, baseline_usd=3.0),
            Account("eval", "s3://b/y/", "listing"): Usage(list=2, cost_usd=0.5, guessed_requests=2),
        }
    )


def test_each_grouping_adds_up_to_the_totals(run, filled):
    expected = {
        "job": {"old": 4, "train": 1, "eval": 0.5},
        "dataset": {"s3://b/x/": 5, "s3://b/y/": 0.5},
        "day": {"2020-03": 4, today(): 1.5},
        "purpose": {"warm": 4, "prefetch": 1, "listing": 0.5, "demand": 0},
    }
    for key, costs in expected.items():
        report = json.loads(run("cost", "--by", key, "--json"))
        assert [(row[key], row["cost_usd"]) for row in report["rows"]] == list(costs.items())
        assert (report["requests"], report["bytes"], report["cost_usd"], report["saved_usd"]) == (8, 510, 5.5, -2.5)


@pytest.mark.parametrize(
    ("flags", "cost_usd"),
    [
        (["--job", "train"], 1),
        (["--dataset", "s3://b/y"], 0.5),
        (["--since", "7d"], 1.5),
        (["--since", "today"], 1.5),
        (["--since", "2020-03-15"], 5.5),
        (["--since", "2020-04"], 1.5),
        (["--until", "2020-03-02"], 4),
        (["--until", "2020-02"], 0),
    ],
)
def test_filters(run, filled, flags, cost_usd):
    assert json.loads(run("cost", "--json", *flags))["cost_usd"] == cost_usd


def test_the_overview_states_its_baseline_and_its_guess(run, filled):
    text = run("cost")
    assert ["train", "5", "500", "B", "100", "B", "$1.00", "$2.00", "75.0%"] in map(str.split, text.splitlines())
    for words in ("s3://b/y/", "2020-03", "prefetch", "-$2.50 saved", "straight to the store", "priced as S3"):
        assert words in text


def test_totals_have_their_dates_and_rows_their_last_use(run, filled):
    assert f"2020-03 to {today()} (UTC)" in run("cost")
    assert f"2020-03 to {today()} (UTC)" in run("stats")
    assert f"covers {today()} (UTC)" in run("cost", "--job", "train")
    report = json.loads(run("cost", "--by", "job", "--json"))
    assert (report["first_day"], report["last_day"]) == ("2020-03", today())
    assert [row["last_seen"][:11] for row in report["rows"]] == ["2020-03", f"{today()}T", f"{today()}T"]
    assert re.search(rf"train .* {today()} \d\d:\d\d", run("cost", "--by", "job"))


def test_an_empty_ledger(run):
    assert "empty" in run("cost")
    assert json.loads(run("cost", "--json"))["rows"] == []
    assert run("cost", "--by", "day,job", "--csv").startswith("day,job,requests,")
    assert json.loads(run("stats", "--json"))["origin"] == {"get": 0, "head": 0, "list": 0, "bytes": 0}


def test_names_stay_text(run, tmp_path):
    written = {
        "=1+1": "'=1+1",
        " +1": "' +1",
        "-2": "'-2",
        "@SUM(A1)": "'@SUM(A1)",
        "\t=1": "\\t=1",
        "a;=1": "a;'=1",
        'a,"b"\r\n=1': 'a,"b"\\r\\n=1',
        "\x1b[2J\x9b\u202e": "\\x1b[2J\\x9b\\u202e",
        "données": "données",
    }
    LedgerFile(tmp_path).add({Account(name, name, "demand"): Usage(get=1, cost_usd=4e-7) for name in written})
    rows = list(csv.DictReader(io.StringIO(run("cost", "--csv"))))
    assert {row["job"] for row in rows} == {row["dataset"] for row in rows} == set(written.values())
    assert {round(float(row["saved_usd"]), 10) for row in rows} == {-4e-7}
    assert run("cost").replace("\n", "").isprintable()
    assert {row["job"] for row in json.loads(run("cost", "--json"))["rows"]} == set(written)


@pytest.mark.parametrize(
    "arguments",
    [
        ("cost", "--by", "user"),
        ("cost", "--since", "12/25/2026"),
        ("cost", "--until", "2026-13"),
        ("cost", "--since", "99999999999d"),
        ("stats", "--interval", "0"),
        ("stats", "--interval", "nan"),
    ],
)
def test_bad_flags_are_named(run, arguments):
    with pytest.raises(ConfigError, match=arguments[1]):
        run(*arguments)


def test_an_interval_shows_what_changed(run, filled, tmp_path, monkeypatch):
    def meanwhile(seconds):
        usage = Usage(get=3, ram_bytes=1, origin_bytes=3, cost_usd=1.0)
        LedgerFile(tmp_path).add({Account("train", "s3://b/x/", "demand"): usage})

    monkeypatch.setattr(stats.time, "sleep", meanwhile)
    lines = [json.loads(line) for line in run("stats", "--interval", "1s", "--count", "2", "--json").splitlines()]
    assert [(line["origin"]["get"], line["change"]["origin"]["get"]) for line in lines] == [(9, 3), (12, 3)]
    heading, line = run("stats", "--interval", "0.5", "--count", "1").splitlines()
    assert "hit rate" in heading
    assert [line.split()[at] for at in (1, -2, -1)] == ["25.0%", "$1.00", "$8.50"]
