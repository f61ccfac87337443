"""The results of a function, whose sizes nothing foretells.

Each result is two entries. Its head is named by the function's argument, and holds the size and the hash of its body,
which is named by that hash. So one name stands for the same bytes even if the function is not deterministic.
"""

import contextlib
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, ints
from tiercache._base.rules import REUSED_FILE_BYTES
from tiercache._base.sample_errors import RecipeError
from tiercache._client.derived import Lookup, LowPriorityEntries
from tiercache._datasets.base import Dataset
from tiercache._decoders import rates
from tiercache._decoders.caching.encoding import encoded, value_of
from tiercache._decoders.decoder import decoded
from tiercache._loader.derived_entries import Derived, DerivedEntries

_PUT_BYTES = REUSED_FILE_BYTES // 2
"""Results are handed over once so much is held."""
_HEAD = struct.Struct("<qq")
_BODY = 1
_living: "weakref.WeakValueDictionary[int, CachedResults]" = weakref.WeakValueDictionary()


class Hit(NamedTuple):
    """A result that the cache had. Calling it decodes the result."""

    body: bytes

    def __call__(self, data: Any) -> Any:
        value, sample_rates = value_of(self.body)
        for rate in sample_rates:
            rates.note(rate)
        return value


class Miss(NamedTuple):
    """A result that the cache wants. Calling it computes the result, on whichever thread or worker makes the sample."""

    results: "CachedResults"
    sample: int
    name: int
    is_last: bool
    """The results of one task are handed over together, after its last."""

    def __call__(self, data: Any) -> Any:
        return self.results.computed(self, data)


class _Held(threading.local):
    def __init__(self) -> None:
        self.bodies: dict[tuple[int, int], bytes] = {}


class CachedResults(DerivedEntries):
    """One function's results for one dataset."""

    def __init__(
        self, source: Dataset, recipe: str, function: Callable[[Any], Any], on_refusal: Callable[[], None]
    ) -> None:
        super().__init__(source, recipe, on_refusal)
        self._function, self._held = function, _Held()
        _living[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A `Miss` is sent to a forked worker, which has its own copy of this object at the same address."""
        return _inherited, (id(self),)

    def find(self, indices: Ints, values: Sequence[Any]) -> Derived:
        """Return a `Hit` or a `Miss` for those of these samples' `values` whose results the cache has or wants."""
        derived, heads, source_bytes, missed = Derived(), {}, 0, list[int]()
        if not self._backoff.allows(len(values)):
            return derived
        for position, value in enumerate(values):
            if value is None:  # the field is absent
                continue
            with contextlib.suppress(TypeError):
                data, variant = (value, 0) if type(value) is bytes else (encoded(value), 2)
                heads[position], source_bytes = (self._name(data, variant), _HEAD.size), source_bytes + len(data)
        for positions, entries in self._groups(indices, heads):
            found, lookup = self._read(entries, source_bytes)
            source_bytes, wanted = 0, lookup.wanted.tolist()
            if found:
                names, sizes = ints(list(map(_HEAD.unpack, found.values()))).T
                owners = list(found)
                bodies, lookup = self._read(LowPriorityEntries(entries.table, entries.objects[owners], names, sizes), 0)
                derived.results |= {positions[owners[at]]: Hit(body) for at, body in bodies.items()}
                wanted += [owners[at] for at in lookup.wanted.tolist()]
            missed += [positions[at] for at in wanted]
        derived.hits, last = len(derived.results), max(missed, default=0)
        derived.results |= {at: Miss(self, int(indices[at]), heads[at][0], at == last) for at in missed}
        self._backoff.note(len(values), len(derived.results))
        return derived

    def _read(self, entries: LowPriorityEntries, source_bytes: int) -> tuple[dict[int, bytes], Lookup]:
        copies: dict[int, bytes] = {}

        def use(spans: dict[int, NDArray[np.uint8]]) -> None:
            copies.update((at, span.tobytes()) for at, span in spans.items())

        lookup = self._cache.read(entries, 0 * entries.sizes, entries.sizes, source_bytes, use)
        if len(lookup.unwanted):
            self._on_refusal()
        return {at: copies[at] for at in lookup.used.tolist()}, lookup

    def computed(self, miss: Miss, data: Any) -> Any:
        """Call the function, and keep its result with the rates of the sounds that it decoded."""
        noted, bodies = len(rates.current.rates or ()), self._held.bodies
        try:
            value = decoded(self._function, data, 0)
            try:
                bodies[miss.sample, miss.name] = encoded((value, list((rates.current.rates or {}).values())[noted:]))
            except TypeError as error:
                raise RecipeError(
                    f"Cached cannot keep {error}, since it stores no pickles: return arrays, CPU tensors, bytes, text "
                    "or numbers, or plain lists, tuples and dicts of them"
                ) from None
            return value
        finally:
            if bodies and (miss.is_last or sum(map(len, bodies.values())) >= _PUT_BYTES):
                self._held.bodies = {}
                self._put(bodies)

    def _put(self, bodies: dict[tuple[int, int], bytes]) -> None:
        """Each head goes before its body. One whose body had no room then says how much room to ask for."""
        named = [(self._name(body, _BODY), len(body)) for body in bodies.values()]
        indices, heads = ints(list(bodies)).T
        values = [(_HEAD.pack(*head), body) for head, body in zip(named, bodies.values(), strict=True)]
        for positions, (table, objects, names, sizes) in self._groups(indices, dict(enumerate(named))):
            pairs = heads[positions], names, 0 * sizes + _HEAD.size, sizes
            names, sizes = np.stack(pairs[:2], 1).ravel(), np.stack(pairs[2:], 1).ravel()
            parts = (memoryview(part) for position in positions for part in values[position])
            self._cache.put(LowPriorityEntries(table, objects.repeat(2), names, sizes), dict(enumerate(parts)))
        self._cache.settle()


def _inherited(address: int) -> CachedResults:
    return _living[address]
