"""A connection's requests about warming: `engine.warming` has the meaning."""

import contextlib

from tiercache._base.ranges import Ranges
from tiercache._engine.context import Caller, ObjectSource
from tiercache._engine.early_fetching import EarlyFetching
from tiercache._engine.engine import Engine
from tiercache._engine.warming import Warming, absent
from tiercache._protocol import messages, replies
from tiercache.errors import SpendingCapError

_MAX_URLS = 16
_MAX_CHARACTERS = 1024


class WarmRequests:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warming: Warming | None = None
        self._only_check = True
        self._early: EarlyFetching | None = None

    @property
    def cached_bytes(self) -> int:
        return self._warming.cached_bytes if self._warming and self._warming.state == "running" else 0

    def begin(self, request: messages.BeginWarming, caller: Caller) -> replies.Done:
        self.close()
        urls = [url[:_MAX_CHARACTERS] for url in request.urls[:_MAX_URLS]]
        urls += [f"and {len(request.urls) - _MAX_URLS:,} more"] * (len(request.urls) > _MAX_URLS)
        self._warming, self._only_check = Warming(self._engine.warmings, urls), request.only_check
        if not request.only_check:
            self._engine.warmings.all.append(self._warming)
            if request.early_folders and not caller.meter.caps:  # GETs must not spend what the listing needs
                self._early = EarlyFetching(self._engine, self._warming, request.early_folders, caller)
        return replies.Done()

    def _in_state(self, state: str) -> Warming:
        if self._warming is None or self._warming.state != state:
            raise messages.ProtocolError(f"this request needs a warm that is {state}")
        return self._warming

    def _without_unused_copies(self) -> contextlib.AbstractContextManager[None]:
        copies = self._engine.local_files
        return copies.as_if_deleted() if copies and copies.room_bytes else contextlib.nullcontext()

    async def warm(self, source: ObjectSource, ranges: Ranges, only_check: bool) -> replies.Warmed:
        engine, tiers = self._engine, self._engine.tiers
        if self._early:
            await self._early.finish()
        errors = [] if only_check else await self._in_state("running").fetch(source, ranges)
        gets = absent(tiers, source, ranges)
        if self._warming and self._warming.state == "listing":
            self._warming.note_checked(source, ranges, gets)
        rates = [source.rate(engine.prices, row) for row in gets.rows.tolist()]
        sizes = gets.lengths.tolist()
        with self._without_unused_copies():
            capacity_bytes = max(pool.capacity_bytes for pool in tiers.pools)
        return replies.Warmed(
            gets.total_bytes,
            len(gets),
            sum(rate.get_usd + size * rate.byte_usd for rate, size in zip(rates, sizes, strict=True)),
            capacity_bytes,
            list(dict.fromkeys(map(str, errors))),
            any(isinstance(error, SpendingCapError) for error in errors),
        )

    def fit(self, request: messages.FitWarming) -> replies.Fitted:
        warming = self._in_state("listing")
        self._end_early_fetching()  # the warm takes its room over before anything else can run
        copies = self._engine.local_files
        with self._without_unused_copies():
            fit = warming.fit(request.derived_share)
        if not self._only_check and (fit.fits or request.best_effort):
            warming.start(request.pin_seconds)
            running = [one for one in self._engine.warmings.all if one.state == "running"]
            if copies and warming.goal_bytes > warming.cached_bytes:
                absent_bytes = sum(max(0, one.goal_bytes - one.cached_bytes) for one in running)
                copies.give_way(int(absent_bytes * (1 + request.derived_share)))
        elif not self._only_check:
            warming.note_refused()
        return replies.Fitted(fit)

    def end(self, request: messages.EndWarming) -> replies.Done:
        if self._warming:
            self._warming.end(request.outcome, request.detail[:_MAX_CHARACTERS], request.cached_bytes)
        return replies.Done()

    def _end_early_fetching(self) -> None:
        if self._early:
            self._early.close()
            self._early = None

    def close(self) -> None:
        self._end_early_fetching()
        if self._warming:
            self._warming.end("interrupted")
