"""Keeping the ledger small without changing its totals. No I/O."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from tiercache._cost.usage import Account, Entry, Usage

K = TypeVar("K")

OTHER = "(other)"
KEPT_DAYS = 62
MAX_ROWS = 8000
# Days kept apart, and jobs and datasets kept by name: each step is taken only if the last left too many rows.
_STEPS = ((KEPT_DAYS, MAX_ROWS), (31, 1000), (7, 500), (7, 200), (2, 100), (2, 30), (2, 10), (2, 3))


def grouped(entries: Iterable[Entry], key: Callable[[str, Account], K]) -> dict[K, Usage]:
    groups: defaultdict[K, list[Usage]] = defaultdict(list)
    for day, account, usage in entries:
        groups[key(day, account)].append(usage)
    return {name: Usage.sum(parts) for name, parts in groups.items()}


def first_kept_day(today: str, days: int = KEPT_DAYS) -> str:
    return (datetime.date.fromisoformat(today) - datetime.timedelta(days - 1)).isoformat()


def _ranked(entries: list[Entry], field: str) -> list[str]:
    """Rank jobs or datasets by last use, so that a running job keeps its name and its cap, and then by cost."""
    worth: dict[str, tuple[str, float, int]] = {}
    for day, account, usage in entries:
        last, usd, requests = worth.get(getattr(account, field), ("", 0.0, 0))
        worth[getattr(account, field)] = max(last, day), usd + usage.cost_usd, requests + usage.requests
    return sorted(worth, key=worth.__getitem__, reverse=True)


def _merged(entries: list[Entry], first_day: str, jobs: set[str], datasets: set[str]) -> list[Entry]:
    def key(day: str, account: Account) -> tuple[str, Account]:
        job, dataset, purpose = account
        kept = Account(job if job in jobs else OTHER, dataset if dataset in datasets else OTHER, purpose)
        return day if day >= first_day else day[:7], kept

    return [(*name, usage) for name, usage in grouped(entries, key).items()]


def rolled_up(entries: list[Entry], today: str) -> list[Entry]:
    """Merge old days into months. If there are too many rows, also merge names, down to three quarters of the limit."""
    jobs, datasets = _ranked(entries, "job"), _ranked(entries, "dataset")
    most = MAX_ROWS * 3 // 4 if len(entries) > MAX_ROWS else MAX_ROWS
    for days, names in _STEPS:
        merged = _merged(entries, first_kept_day(today, days), set(jobs[:names]), set(datasets[:names]))
        if len(merged) <= most:
            break
    return merged
