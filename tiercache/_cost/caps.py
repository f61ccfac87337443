"""Spending caps.

A request's price is reserved before it is sent, so requests in flight count. Engines that share a
ledger take allowances from it, and spend only those: together they stay under a cap without asking
the file at each request. An allowance is at most an eighth of what is left, and at most about what
its engine has spent so far, so that little lies unused in one engine while another is refused.
"""

import asyncio
import time
import weakref
from dataclasses import dataclass

from tiercache._base.units import format_usd
from tiercache._cost.ledger import WHOLE_DAY, Ledger, LedgerFile, Standings
from tiercache.errors import SpendingCapError

_SHARE_OF_REST = 1 / 8
_FIRST_REQUESTS = 64
_RECHECK_SECONDS = 0.25
# Stopping this much short keeps rounding from ever showing a total above the cap.
_MARGIN_USD = 1e-10


@dataclass(eq=False)
class Scope:
    """A job's spending or a day's, as one engine knows it.

    `own_usd` is what the engine has spent since it began to keep count, and with `reserved_usd` it
    may reach `allowed_usd`. `other_usd` is all other spending, and `held_usd` other engines' allowances.
    """

    name: str
    own_usd: float = 0.0
    reserved_usd: float = 0.0
    in_flight: int = 0
    allowed_usd: float = 0.0
    other_usd: float = 0.0
    held_usd: float = 0.0
    asked_at: float = -_RECHECK_SECONDS

    def left_usd(self, cap_usd: float) -> float:
        return cap_usd - _MARGIN_USD - self.other_usd - self.held_usd - self.own_usd - self.reserved_usd

    def learn(self, standings: Standings, saved_usd: float) -> None:
        """Note what other engines have spent and reserved. `saved_usd` is this engine's part of the standings."""
        self.other_usd = standings.spent_usd[self.name] - saved_usd
        self.held_usd = standings.held_usd[self.name]


@dataclass(frozen=True, slots=True)
class Cap:
    scope: Scope
    usd: float
    is_daemons: bool

    def refusal(self, price_usd: float) -> SpendingCapError:
        scope, where = self.scope, " where the daemon starts, and restart it" * self.is_daemons
        if scope.name == WHOLE_DAY:
            who, remedy = "today's reads have", f"TIERCACHE_DAY_CAP{where}, or wait for midnight UTC"
        else:
            who = f"the job {scope.name.removeprefix('job ')!r} has"
            remedy = f"TIERCACHE_JOB_CAP{where}, or give a new job its own TIERCACHE_JOB"
        pending_usd = scope.reserved_usd + scope.held_usd + price_usd
        return SpendingCapError(
            f"stopped fetching at the spending cap of {format_usd(self.usd)}: {who} cost "
            f"{format_usd(scope.other_usd + scope.own_usd)}, and the requests under way would pass it"
            f"{f' with {format_usd(pending_usd)} more' * (pending_usd >= 1e-6)}. Cached data still serves. "
            f"Raise {remedy}"
        )


class Budget:
    """Enforces the spending caps of one engine's clients. Only the event loop may use it."""

    def __init__(self, ledger: Ledger, file: LedgerFile) -> None:
        self._ledger, self._file = ledger, file
        self._scopes: weakref.WeakValueDictionary[str, Scope] = weakref.WeakValueDictionary()
        self._holds: dict[str, float] = {}
        self.is_used = False

    def scope(self, name: str) -> Scope:
        self.is_used = True
        return self._scopes.setdefault(name, Scope(name))

    def charge(self, job: str, usd: float) -> None:
        """Add spending to the job's scope and the day's, also for a client that has no cap itself."""
        for name in (WHOLE_DAY, f"job {job}"):
            if scope := self._scopes.get(name):
                scope.own_usd += usd

    def reserve(self, caps: tuple[Cap, ...], price_usd: float) -> None:
        """Reserve a request's price, or raise `SpendingCapError`. Taking a new allowance blocks on the ledger."""
        for cap in caps:
            scope = cap.scope
            if scope.left_usd(cap.usd) < price_usd:
                if time.monotonic() - scope.asked_at >= _RECHECK_SECONDS:
                    self._ask(caps, price_usd)
            elif scope.own_usd + scope.reserved_usd + price_usd > scope.allowed_usd:
                self._ask(caps, price_usd)
        for cap in caps:
            if cap.scope.left_usd(cap.usd) < price_usd:
                raise cap.refusal(price_usd)
        for cap in caps:
            cap.scope.reserved_usd += price_usd
            cap.scope.in_flight += 1

    def release(self, caps: tuple[Cap, ...], price_usd: float) -> None:
        for cap in caps:
            cap.scope.in_flight -= 1
            cap.scope.reserved_usd = cap.scope.reserved_usd - price_usd if cap.scope.in_flight else 0.0

    def _ask(self, caps: tuple[Cap, ...], price_usd: float) -> None:
        def hold(standings: Standings) -> dict[str, float]:
            for cap in caps:
                scope = cap.scope
                scope.learn(standings, scope.own_usd)
                used_usd, left_usd = scope.own_usd + scope.reserved_usd, scope.left_usd(cap.usd)
                more_usd = min(left_usd * _SHARE_OF_REST, used_usd + _FIRST_REQUESTS * price_usd)
                scope.allowed_usd = used_usd + (max(price_usd, more_usd) if left_usd >= price_usd else 0.0)
                scope.asked_at = time.monotonic()
            self._holds = self._unspent()
            return self._holds

        self._file.queue(self._ledger.drain())
        self._file.save(hold)

    async def save(self) -> None:
        """Write the ledger, renew the allowances that are in use, and learn what others have spent."""
        self._file.queue(self._ledger.drain())
        saved = {scope: scope.own_usd for scope in self._scopes.values()}
        for scope in saved:
            if not scope.in_flight:
                scope.allowed_usd = scope.own_usd
        holds = self._holds = self._unspent()
        seen = []

        def hold(standings: Standings) -> dict[str, float]:
            seen.append(standings)
            return self._holds  # newer than `holds`, if a request asked before this thread ran

        await asyncio.to_thread(self._file.save, hold if saved else None)
        if seen and self._holds is holds:
            for scope, saved_usd in saved.items():
                scope.learn(seen[-1], saved_usd)

    def save_now(self) -> None:
        """Write the ledger, blocking, and give back all allowances but what the requests in flight may cost."""
        for scope in self._scopes.values():
            scope.allowed_usd = scope.own_usd + scope.reserved_usd
        holds = self._holds = self._unspent()
        self._file.queue(self._ledger.drain())
        self._file.save((lambda _: holds) if any(holds.values()) else None)

    def _unspent(self) -> dict[str, float]:
        return {name: scope.allowed_usd - scope.own_usd for name, scope in self._scopes.items()}
