"""The arena gets whichever kind of page is cheaper, on a clock that only the faults advance."""

import types

from tests.helpers import MIB
from tiercache._base.mapping import MADV_COLLAPSE
from tiercache._tiers import populating


def test_it_follows_the_cheaper_kind_and_seldom_tries_the_other(monkeypatch):
    advices, clock = [], [0.0]
    monkeypatch.setattr(populating, "_allows_huge_pages", lambda: True)
    monkeypatch.setattr(populating, "advise", lambda address, size, advice: advices.append(advice))
    populator = populating.Populator(0)

    def huge_turns(huge_seconds, small_seconds):
        def thread_time():
            clock[0] += huge_seconds if MADV_COLLAPSE in advices else small_seconds
            return clock[0]

        monkeypatch.setattr(populating, "time", types.SimpleNamespace(thread_time=thread_time))
        count = 0
        for _ in range(64):
            advices.clear()
            populator._populate(0, 8 * MIB)
            count += MADV_COLLAPSE in advices
        return count

    assert [huge_turns(1, 8), huge_turns(20, 8), huge_turns(1, 8), huge_turns(1, 8)] == [63, 9, 57, 64]
    populator.close()
