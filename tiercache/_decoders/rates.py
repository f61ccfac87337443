"""The sample rates that `Audio` meets while a loader makes a sample, also inside the user's own functions.

An array does not carry its rate, so the loader compares these before it puts samples in one batch.
"""

import logging
import threading
from collections.abc import Callable, Sequence

from tiercache._base.sample_errors import RecipeError

log = logging.getLogger("tiercache")

Rates = dict[tuple[str | None, int], int]
"""A sample's rates, by the field that was being decoded and the number of the sound within it."""

_REMEDY = "to bring them to one rate, write decoders.Audio(16000, resample=True) with the rate that you need"


class _Current(threading.local):
    rates: Rates | None = None
    field: str | None = None


current = _Current()


def note(rate: int) -> None:
    if (rates := current.rates) is not None:
        rates[current.field, sum(field == current.field for field, _ in rates)] = rate


class RateCheck:
    """Refuses a batch that mixes rates, and says once where a loader's batches differ from each other."""

    def __init__(self) -> None:
        self._first: Rates = {}
        self._has_warned = False

    def check(self, samples: Sequence[Rates], key_of: Callable[[int], str]) -> None:
        seen: dict[tuple[str | None, int], tuple[int, int]] = {}
        for row, rates in enumerate(samples):
            for place, rate in rates.items():
                other_rate, other_row = seen.setdefault(place, (rate, row))
                if rate != other_rate:
                    raise RecipeError(
                        f"a batch would mix sample rates{_within(place[0])}: {key_of(other_row)} has {other_rate} Hz, "
                        f"and {key_of(row)} has {rate} Hz; {_REMEDY}"
                    )
        for place, (rate, row) in seen.items():
            if (first := self._first.setdefault(place, rate)) != rate and not self._has_warned:
                self._has_warned = True
                message = "tiercache: the sample rate%s is %d Hz in the batch of %s, and %d Hz in another; %s"
                log.warning(message, _within(place[0]), rate, key_of(row), first, _REMEDY)


def _within(field: str | None) -> str:
    return "" if field is None else f" in the field {field!r}"
