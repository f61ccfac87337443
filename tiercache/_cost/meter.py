"""The handle through which requests and reads are counted."""

from dataclasses import dataclass, field, replace

from tiercache._cost.caps import Budget, Cap
from tiercache._cost.ledger import Ledger
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Account, Usage, charge


@dataclass(frozen=True, slots=True)
class Meter:
    """Adds counts to an account in the ledger, and to `tally`, which holds one client's own totals."""

    ledger: Ledger
    prices: Prices
    account: Account
    tally: Usage = field(default_factory=Usage)
    budget: Budget | None = None
    caps: tuple[Cap, ...] = ()

    def about(self, purpose: str, dataset: str | None = None) -> "Meter":
        return replace(self, account=Account(self.account.job, dataset or self.account.dataset, purpose))

    def request(
        self, profile: str | None, storage_class: str, operation: str, status: int, size: int, count: int = 1
    ) -> None:
        """Count requests that were sent. Of their `size` in all, only objects count, not listings or error pages."""
        rate, guessed = self.prices.rate(profile, storage_class), self.prices.is_guess(profile)
        size_bytes = size if operation == "get" and 200 <= status < 300 else 0
        usd = count * rate.request_usd(operation, status) + size_bytes * rate.byte_usd
        charge(self.ledger[self.account], operation, size_bytes, usd, guessed, count)
        charge(self.tally, operation, size_bytes, usd, guessed, count)
        if self.budget and self.budget.is_used:
            self.budget.charge(self.account.job, usd)

    def reserve(self, profile: str | None, storage_class: str, operation: str, size: int) -> float:
        """Reserve an attempt's price under the caps, or raise `SpendingCapError`. Give the result to `release`."""
        if not (self.caps and self.budget):
            return 0.0
        rate = self.prices.rate(profile, storage_class)
        price_usd = rate.request_usd(operation, 200) + size * rate.byte_usd
        if price_usd:
            self.budget.reserve(self.caps, price_usd)
        return price_usd

    def release(self, reserved_usd: float) -> None:
        """Give back a reservation, once its attempt has ended and its real cost has been counted."""
        if reserved_usd and self.budget:
            self.budget.release(self.caps, reserved_usd)

    def add(self, usage: Usage) -> None:
        self.ledger[self.account].add(usage)
        self.tally.add(usage)
