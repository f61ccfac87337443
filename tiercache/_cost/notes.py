"""The notes on dates and prices that the dashboard and the commands print beside dollars. No I/O."""

from collections.abc import Collection

from tiercache._base.units import format_usd
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Usage

SAVINGS = "Savings are against each read sent straight to the store."
_UNRECORDED = "prices that were not recorded"


def dates_of(days: Collection[str]) -> str | None:
    """Describe the span of the ledger's days and months in words."""
    if not days:
        return None
    first, last = min(days), max(days)
    return f"{first} (UTC)" if first == last else f"{first} to {last} (UTC)"


def price_note(total: Usage, timeline: Timeline, present: str | None = None) -> str:
    """Say at which prices the ledger's dollars were counted. `present` describes the prices that apply now."""
    parts = {pricing: used.cost_usd for pricing, used in timeline.pricings.items()}
    if total.requests > sum(used.requests for used in timeline.pricings.values()):
        parts = {_UNRECORDED: max(0.0, total.cost_usd - sum(parts.values()))} | parts
    if len(parts) > 1:
        amounts = "; ".join(f"{format_usd(usd)} at {pricing}" for pricing, usd in parts.items())
        note = f"Dollars are estimates, and each request keeps the price of its time. The ledger has {amounts}."
    else:
        note = f"Dollars are estimates from {next(iter(parts), present or 'list prices')}."
    if present and parts and list(parts) != [present]:
        note += f" New requests are counted at {present}."
    return f"{note} {SAVINGS}"


def guess_note(used: Usage) -> str | None:
    if not used.guessed_requests:
        return None
    return (
        f"Some prices are guessed: {used.guessed_requests:,} of the requests went to an unknown endpoint, and were "
        "priced as S3 Standard. TIERCACHE_PRICES sets the prices of later ones: free, another profile or a price file."
    )
