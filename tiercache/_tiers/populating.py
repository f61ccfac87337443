"""Faulting the arena's pages in ahead of the writes: in bulk, off the event loop and without the GIL.

A huge page usually costs a fifth of its small ones. It costs more than they do where memory is fragmented, or in
a virtual machine whose host takes free huge pages back. So both kinds are timed, and the cheaper is used.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tiercache._base.mapping import HUGE_PAGE_BYTES, MADV_COLLAPSE, MADV_POPULATE_WRITE, advise
from tiercache._base.units import MIB

_AHEAD_BYTES = 16 * MIB
_TRIAL_EVERY = 8
# Small pages cost more later too: when each client maps them, and when they are freed.
_SMALL_PAGES_PENALTY = 1.25


def _allows_huge_pages() -> bool:
    """Say whether huge pages are enabled. `MADV_COLLAPSE` would ignore an administrator who turned them off."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


class Populator:
    """Faults in the arena's pages from `base`, which is aligned for huge pages. On an old kernel it has no effect."""

    def __init__(self, base: int) -> None:
        self._base, self._end = base, 0
        self._allows_huge = _allows_huge_pages()
        self._turns = 0
        self._seconds_a_byte = {True: 0.0, False: 0.0}
        self._thread = ThreadPoolExecutor(1, "tiercache-populate")

    def stay_ahead(self, used_bytes: int, capacity_bytes: int) -> None:
        if used_bytes + _AHEAD_BYTES // 2 > self._end:
            end = min((used_bytes + _AHEAD_BYTES) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, capacity_bytes)
            if end > self._end:
                self._thread.submit(self._populate, self._end, end)
                self._end = end

    def _populate(self, start: int, end: int) -> None:
        costs, self._turns = self._seconds_a_byte, self._turns + 1
        # While huge pages are far cheaper, trying small ones would cost more than all the other turns together.
        is_trial = self._turns % _TRIAL_EVERY == 0 and 2 * costs[True] > costs[False]
        is_huge = self._allows_huge and (costs[True] <= costs[False]) != is_trial
        began = time.thread_time()
        if is_huge:
            # Memory files seldom get huge pages unasked, but a stretch with one small page can become one.
            for address in range(start, end, HUGE_PAGE_BYTES):
                advise(self._base + address, 1, MADV_POPULATE_WRITE)
            advise(self._base + start, end - start, MADV_COLLAPSE)
        advise(self._base + start, end - start, MADV_POPULATE_WRITE)
        costs[is_huge] = (time.thread_time() - began) / (end - start) * (1 if is_huge else _SMALL_PAGES_PENALTY)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
