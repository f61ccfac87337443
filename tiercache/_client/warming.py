"""Asking the daemon to fetch ranges ahead of a job, or only how much of them it has."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from tiercache._base.findings import Fit, WarmingOutcome
from tiercache._base.progress import progress
from tiercache._base.ranges import Ranges
from tiercache._base.units import MIB, format_size
from tiercache._client.channel import Channel, DisconnectedError
from tiercache._client.connector import Connector
from tiercache._client.wanted import Table, Wanted
from tiercache._protocol import messages, replies
from tiercache.errors import SpendingCapError, TiercacheError

MESSAGE_BYTES = 512 * MIB
_MESSAGE_RANGES = 4096
# What another reader had cached, or had asked for, may go during the first pass.
_PASSES = 3

Work = list[tuple[Table, Ranges]]
"""Ranges in the order in which they will be read."""


@dataclass
class Outcome:
    """How much of some work is absent from the cache, and what fetching that would take."""

    total_bytes: int = 0
    absent_bytes: int = 0
    requests: int = 0
    cost_usd: float = 0.0
    capacity_bytes: int = 0
    fit: Fit = field(default_factory=lambda: Fit(True, False, ""))
    errors: list[str] = field(default_factory=list)
    is_capped: bool = False

    @property
    def cached_bytes(self) -> int:
        return self.total_bytes - self.absent_bytes

    @property
    def no_room(self) -> str:
        """Why the absent bytes were not fetched, where no error says so, and what to change."""
        if self.fit.fits:
            return "the cache did not keep all of the data: see `tiercache status` and the daemon's log, and warm again"
        beside = " beside what is in use or pinned" if self.fit.is_crowded else ""
        return (
            f"{format_size(self.total_bytes)} does not fit{beside} in the cache's {format_size(self.capacity_bytes)}: "
            f"set {self.fit.advice} and run `tiercache stop`"
        )


def _messages(work: Work) -> Iterator[Wanted]:
    for table, ranges in work:
        rest = ranges.cut(MESSAGE_BYTES)
        while len(rest):
            now = rest[:_MESSAGE_RANGES].split_at(MESSAGE_BYTES)[0]
            rest = rest[len(now) :]
            yield Wanted(table, now)


def ask(channel: Channel, work: Work, only_check: bool) -> Outcome:
    """Have the daemon fetch the work, or only check it, one message at a time, and add up its replies."""
    outcome = Outcome()
    for wanted in _messages(work):
        reply = channel.call(messages.Warm(channel.target(wanted), only_check), replies.Warmed)
        outcome.total_bytes += wanted.ranges.coalesced().total_bytes
        outcome.absent_bytes += reply.absent_bytes
        outcome.requests += reply.requests
        outcome.cost_usd += reply.cost_usd
        outcome.capacity_bytes = reply.capacity_bytes
        outcome.errors += reply.errors
        outcome.is_capped |= reply.is_capped
    return outcome


class Warmer:
    """One warm, which the dashboard shows from the start of its `with` block, unless it is `only_check`.

    It has a connection of its own. If that closes before `end`, the daemon takes the warm for interrupted.
    """

    def __init__(
        self, connector: Connector, urls: Sequence[str], only_check: bool, early_folders: Sequence[str]
    ) -> None:
        self._connector, self._begin = connector, messages.BeginWarming(list(urls), only_check, list(early_folders))
        self._channel: Channel | None = None

    def __enter__(self) -> Self:
        self._connector.retry(self._connected)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Exception):
            self._tell(messages.EndWarming("capped" if isinstance(error, SpendingCapError) else "failed", str(error)))
        if self._channel:
            self._channel.close()

    def _connected(self) -> Channel:
        if self._channel is None or not self._channel.is_open:
            self._channel = self._connector.open()
            self._channel.call(self._begin, replies.Done)
        return self._channel

    def _tell(self, end: messages.EndWarming) -> None:
        if self._channel and self._channel.is_open:
            with contextlib.suppress(DisconnectedError, TiercacheError):
                self._channel.call(end, replies.Done)

    def run(self, work: Work, pin_seconds: float = 0, best_effort: bool = False, derived_share: float = 0) -> Outcome:
        """Fetch what is absent if all of it fits, or with `best_effort` the part that fits. A check fetches nothing."""
        request = messages.FitWarming(pin_seconds, best_effort, derived_share)
        return self._connector.retry(lambda: self._run(self._connected(), work, request))

    def _run(self, channel: Channel, work: Work, request: messages.FitWarming) -> Outcome:
        outcome = ask(channel, work, only_check=True)
        outcome.fit = fit = channel.call(request, replies.Fitted).fit
        if self._begin.only_check or not (fit.fits or request.best_effort):
            return outcome
        before = outcome.cached_bytes
        with progress("warming", outcome.absent_bytes, "B", delay_seconds=0) as bar:
            channel.on_progress = lambda cached_bytes: bar.update(cached_bytes - before - bar.n)  # type: ignore[assignment]
            for _ in range(_PASSES):
                fetched, outcome = ask(channel, work, only_check=False), ask(channel, work, only_check=True)
                outcome.fit, outcome.errors, outcome.is_capped = fit, fetched.errors, fetched.is_capped
                bar.update(outcome.cached_bytes - before - bar.n)
                if outcome.errors or not (outcome.absent_bytes and fit.fits):
                    break
        return outcome

    def end(self, outcome: Outcome, best_effort: bool = False, lacks: str = "") -> None:
        """Tell the daemon how the warm ended. `lacks` is anything else that was asked for and is not cached."""
        detail = outcome.errors[0] if outcome.errors else outcome.no_room if outcome.absent_bytes else lacks
        state: WarmingOutcome = "finished"
        if outcome.is_capped:
            state = "capped"
        elif detail and outcome.cached_bytes and (best_effort or lacks):
            state = "partial"
        elif detail:
            state = "failed" if outcome.errors or outcome.fit.fits else "did not fit"
        self._tell(messages.EndWarming(state, detail, outcome.cached_bytes))
