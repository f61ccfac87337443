"""The cost of opening a dataset that has no job's name yet.

It enters the ledger at once, under the program's name, so nothing is lost if the program dies. The engine remembers
which counts those were, and moves them when the dataset's first loader names a job.
"""

from collections import defaultdict

from tiercache._cost.ledger import Ledger, round_dollars, today
from tiercache._cost.usage import Account, Usage


class Opening(Ledger):
    """The counts of opening one dataset. Once it has a `job`, requests that are still running are charged to that."""

    def __init__(self, whole: Ledger) -> None:
        super().__init__()
        self._whole = whole
        self.job: str | None = None
        self.by_day: defaultdict[str, defaultdict[Account, Usage]] = defaultdict(lambda: defaultdict(Usage))
        """What the whole ledger has been given so far."""

    def __getitem__(self, account: Account) -> Usage:
        self._whole.changed_parts.add(self)
        return self._fresh[account]

    def drain(self) -> dict[Account, Usage]:
        counts = super().drain()
        if self.job is not None:
            return {account._replace(job=self.job): usage for account, usage in counts.items()}
        for account, usage in counts.items():
            round_dollars(usage)  # as the file does, so that taking it out again leaves exactly nothing
            self.by_day[today()][account].add(usage)
        return counts
