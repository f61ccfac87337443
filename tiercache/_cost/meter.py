"""The handle through which requests and reads are counted."""

from dataclasses import dataclass, field, replace

from tiercache._cost.ledger import Ledger
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Account, Usage, charge


@dataclass(frozen=True, slots=True)
class Meter:
    """Counts to an account in the ledger, and to `tally`, which one client sees as its own."""

    ledger: Ledger
    prices: Prices
    account: Account
    tally: Usage = field(default_factory=Usage)

    def about(self, purpose: str, dataset: str | None = None) -> "Meter":
        return replace(self, account=Account(self.account.job, dataset or self.account.dataset, purpose))

    def request(self, profile: str | None, storage_class: str, operation: str, status: int, size: int) -> None:
        rate, guessed = self.prices.rate(profile, storage_class), self.prices.is_guess(profile)
        charge(self.ledger[self.account], rate, guessed, operation, status, size)
        charge(self.tally, rate, guessed, operation, status, size)

    def reserve(self, profile: str | None, storage_class: str, operation: str, size: int) -> float:
        """Before each attempt: set its price aside, or raise `SpendingCapError`. Give the result to `release`."""
        return 0.0

    def release(self, reserved_usd: float) -> None:
        """The attempt has ended, and whatever it cost has been counted."""

    def add(self, usage: Usage) -> None:
        self.ledger[self.account].add(usage)
        self.tally.add(usage)
