"""GETs under way. A slow one gets hedges, and the first success ends them all."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiercache._cost.meter import Meter
from tiercache._fetch.hedging import TICK_SECONDS, Hedging
from tiercache.errors import StoreError

_MAX_HEDGES = 2


class HeadStart(NamedTuple):
    """An attempt that is under way: how to finish it, when it started, and for how many ticks it has run."""

    finish: Callable[[Meter], Awaitable[None]]
    started: float
    ticks: int


@dataclass(slots=True, eq=False)
class _Race:
    task: "asyncio.Task[Any]"
    call: Callable[[Meter], Awaitable[None]]
    size_bytes: int
    meter: Meter
    started: float
    ticks: int
    hedges: "tuple[asyncio.Task[None], ...]" = ()
    is_won: bool = False


class Races:
    """Runs GETs and their hedges."""

    def __init__(self, on_hedge_failure: Callable[[StoreError, float], None]) -> None:
        self.paused_until = 0.0
        """No hedge is sent before this time."""
        self._on_hedge_failure = on_hedge_failure
        self.hedging = Hedging()
        self._running: set[_Race] = set()
        self._is_ticking = False

    async def run(
        self, call: Callable[[Meter], Awaitable[None]], size_bytes: int, meter: Meter, first: HeadStart | None = None
    ) -> None:
        """Run `call`, or else `first`, in this task, and hedges in others. All have ended when this ends."""
        me = asyncio.current_task()
        assert me is not None
        first = first or HeadStart(call, time.monotonic(), 0)
        race, succeeded = _Race(me, call, size_bytes, meter, first.started, first.ticks), False
        self._running.add(race)
        if not self._is_ticking:
            self._tick()
        self.hedging.began()
        try:
            await first.finish(meter)
            succeeded = True
        except asyncio.CancelledError:
            if not race.is_won or me.uncancel():
                raise
        finally:
            self._running.remove(race)
            self.hedging.ended(race.started, time.monotonic(), succeeded)
            if race.hedges:
                await _end(race.hedges)

    def _tick(self) -> None:
        may_hedge = time.monotonic() >= self.paused_until
        for race in self._running:
            waited_seconds, race.ticks = race.ticks * TICK_SECONDS, race.ticks + 1
            may_have_hedge = may_hedge and waited_seconds and len(race.hedges) < _MAX_HEDGES and not race.is_won
            if may_have_hedge and self.hedging.try_spend(race.started, waited_seconds, race.size_bytes):
                race.hedges += (asyncio.create_task(self._run_hedge(race)),)
                race.ticks = 1
        self._is_ticking = bool(self._running)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    async def _run_hedge(self, race: _Race) -> None:
        began = time.monotonic()
        try:
            await race.call(race.meter.about("hedge"))
        except Exception as error:
            if isinstance(error, StoreError):
                self._on_hedge_failure(error, time.monotonic() - began)
            return  # the first attempt decides what the failure means
        if not race.is_won and race in self._running:
            race.is_won = True
            race.task.cancel()


async def _end(hedges: "tuple[asyncio.Task[None], ...]") -> None:
    """Cancel the hedges and wait until they have stopped writing, even if this task is cancelled meanwhile."""
    running = [hedge for hedge in hedges if hedge.cancel()]
    try:
        if running:
            await asyncio.wait(running)
    finally:
        while not all(hedge.done() for hedge in running):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(running)
