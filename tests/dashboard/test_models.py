"""What is kept of jobs and the past, and the model of cache sizes."""

import math

import pytest

from tiercache._cost.usage import Usage
from tiercache._dashboard.history import History
from tiercache._dashboard.sizing import hit_curve
from tiercache._engine.activity import MAX_JOBS, Activity


def test_the_bottleneck_is_the_recent_one():
    now = 0
    activity = Activity(lambda: now)
    for seconds, waits, bottleneck in (
        (600, {"store": 0.9}, "store"),
        (90, {"decode": 0.3}, "decode"),
        (200, {}, "none"),
    ):
        for _ in range(seconds):
            now += 1
            activity.note_waits("job", 1, waits)
        assert activity.jobs["job"].recent.bottleneck == bottleneck
    assert activity.jobs["job"].total.waits == pytest.approx({"store": 540, "disk": 0, "decode": 27, "copy": 0})


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0, 1e308])
def test_impossible_numbers_are_ignored(bad):
    activity = Activity()
    activity.note_waits("job", bad, {"store": 1})
    activity.note_waits("job", 4, {"store": bad, "disk": 1})
    assert (activity.jobs["job"].total.share, activity.jobs["job"].total.bottleneck) == (0.25, "disk")


def test_only_the_latest_names_are_kept():
    activity = Activity()
    for number in range(2 * MAX_JOBS):
        for name in (str(number), "steady"):
            activity.note_waits(name, 1, {})
    assert len(activity.jobs) == MAX_JOBS
    assert activity.jobs["steady"].total.seconds == 2 * MAX_JOBS


def test_rates_put_a_burst_where_it_happened():
    history = History()
    for now in range(0, 301, 5):
        history.note(now, Usage(bytes=10**9 + (500 if now > 100 else 0)))
    step_seconds, rates = history.rates()
    assert step_seconds == 5
    assert rates["bytes"] == [0] * 20 + [100] + [0] * 39


def test_hours_of_samples_keep_the_latest_rates():
    history = History()
    for now in range(0, 86400, 10):
        history.note(now, Usage(ram_bytes=7 * now))
    step_seconds, rates = history.rates()
    assert step_seconds == 5
    assert rates["ram_bytes"] == pytest.approx([7] * 60)


def test_a_deleted_ledger_gives_no_negative_rate():
    history = History()
    history.note(0, Usage(bytes=100))
    history.note(5, Usage())
    assert set(history.rates()[1]["bytes"]) == {0}


def test_the_curve_shares_room_fairly_and_weighs_by_reads():
    assert hit_curve([]) == []
    assert hit_curve([(100, 5)]) == [(0, 0), (100, 1)]
    assert hit_curve([(10, 300), (100, 100)]) == [(0, 0), (20, pytest.approx(0.75 + 0.25 * 0.1)), (110, 1)]
