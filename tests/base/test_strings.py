"""Many strings in two arrays behave as a list of them does."""

import bisect

import pytest

from tiercache._base import strings
from tiercache._base.strings import Strings


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 15, 16, 17, 24, 100])
@pytest.mark.parametrize("letters", ["abc", "aé語😀"])
def test_a_search_agrees_with_bisect_before_and_after_it_has_signposts(monkeypatch, count, letters):
    monkeypatch.setattr(strings, "_SIGNPOSTS", 8)
    values = sorted(letters[number % len(letters)] + str(number // 7) for number in range(count))  # some are equal
    made = Strings.of(values)
    probes = ["", "\U0010ffff", *letters, *values, *(value + "!" for value in values)]
    probes *= 2 + strings._SEARCHES_BEFORE_SIGNPOSTS // len(probes)
    assert [made.search(probe) for probe in probes] == [bisect.bisect_left(values, probe) for probe in probes]
    assert bool(made._signposts) == bool(count)


@pytest.mark.parametrize(
    "values",
    [
        [],
        [""] * 5,
        ["a", "", "bc", "d"],
        ["a", "bc", "d", "ef", "é", "語😀", "", "g", "h"],
        ["a\udcc3", "\udca9b", "c"],  # bytes that are UTF-8 only when joined
    ],
)
def test_iteration_gives_each_string_back(monkeypatch, values):
    monkeypatch.setattr(strings, "_BLOCK", 4)
    assert list(Strings.of(values)) == values
