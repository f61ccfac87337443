"""Carrying a saved state over to a run with other weights, sources, shards or global batch, or saying what changed."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tiercache._datasets.base import Dataset, SampleSource
from tiercache._datasets.mixing import Source
from tiercache._datasets.stored import stored_parts
from tiercache._formats.manifest import digest
from tiercache._loader.state import SourceState, State
from tiercache._order.lanes import MAX_LANES, window_runs_of
from tiercache._order.legs import Leg, pool_after
from tiercache._order.mixed import last_position_with
from tiercache._order.order import VERSION, Order
from tiercache._order.passes import first_leg
from tiercache.errors import StateError

CHANGING_FACTS = ("dataset", "global_batch", "sampling", "bucket_batches")
_SHOWN = 4
_SAME_WEIGHT = 1e-3
_OVERLAP_SHARE = 0.1
_OTHER_SAMPLING = (
    "the state was saved within an epoch of other weights=, buckets= or samples than this loader has: make the loader "
    "with the same ones. Between two epochs, strict=False accepts new ones"
)


def summary_of(data: SampleSource) -> str:
    return shards.summary if (shards := data.shards()) else ""


def _location_of(data: SampleSource) -> str:
    inner = getattr(data, "inner", data)  # a user's dataset may wrap one
    urls = [part.manifest.objects.urls[0] for part in stored_parts(inner)] if isinstance(inner, Dataset) else []
    return digest(urls)[:12] if urls else ""


def state_of(source: Source, legs: list[Leg]) -> SourceState:
    name, _, data, draws, _ = source
    return SourceState(name, data.fingerprint, len(data), draws, summary_of(data), legs, _location_of(data))


def first_legs(sources: Sequence[Source]) -> list[Leg]:
    """Return the leg with which each source of a mix begins a new run."""
    return [_usual_leg(one, sources, number, one.data.prefers_whole_objects) for number, one in enumerate(sources, 1)]


def _usual_leg(source: Source, sources: Sequence[Source], number: int, whole: bool) -> Leg:
    all_draws = sum(one.draws for one in sources)
    return first_leg(source.data.layout(whole), number, whole, source.draws, all_draws, len(sources))


def _share_found(old: SourceState, new: Source) -> float:
    """Return the share of the old source's shards that the new one has. It is 1 only if that has more besides."""
    if not old.shards or not (shards := new.data.shards()):
        return 0.0
    flags, is_whole = shards.find(old.shards)
    return 1.0 if is_whole and not flags.all() else min(0.5, int(flags.sum()) / int(old.shards.split()[0]))


def _overlaps(old: SourceState, new: Source) -> bool:
    is_same_location = bool(old.location) and old.location == _location_of(new.data)
    return is_same_location or _share_found(old, new) > _OVERLAP_SHARE


def _matches(olds: Sequence[SourceState], news: Sequence[Source]) -> dict[int, int]:
    """Map each present source's number to that of the saved one that it is, perhaps renamed or with more shards."""
    found: dict[int, int] = {}
    tests: list[Callable[[SourceState, Source], bool]] = [
        lambda old, new: old.dataset == new.data.fingerprint,
        lambda old, new: _share_found(old, new) == 1,
    ]
    for needs_name in (True, False):
        for is_same in tests:
            for number, new in enumerate(news):
                for at, old in enumerate(olds):
                    may_be = number not in found and (old.name == new.name or not needs_name)
                    if may_be and at not in found.values() and is_same(old, new):
                        found[number] = at
    return found


def _called(name: str, number: int) -> str:
    return repr(name) if name else f"number {number + 1}"


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_SHOWN]) + f" and {len(items) - _SHOWN} more" * (len(items) > _SHOWN)


def _batch_change(saved: int, made: Order) -> str:
    world = made.ranks.world_size
    remedy = (
        f"use batch_size={saved // world}" if saved % world == 0 else f"{saved} does not divide among {world} ranks"
    )
    return (
        f"the state's global batch is {saved}, and this loader's is {made.global_batch} "
        f"(batch_size {made.batch_size} on {world} ranks; to keep it, {remedy})"
    )


def _has_ended(state: State) -> bool:
    least = state.global_batch if state.drop_last and not state.bucket_batches else 1
    return state.position > 0 and state.samples - state.position < least


def _alone(state: State, data: SampleSource) -> SourceState:
    """Return the state of a dataset that was read alone, as that of a source."""
    batch, whole = state.global_batch, state.whole_objects
    window_runs = state.window_runs or window_runs_of(data.layout(whole), min(MAX_LANES, batch))  # 0.1.0 saved none
    leg = Leg(state.epoch, state.position, batch, window_runs=window_runs, whole_objects=whole)
    legs = [Leg(state.epoch + 1)] if _has_ended(state) else state.legs or [leg]
    return SourceState("", state.dataset, state.samples, state.samples, state.shards, legs)


class _Pair(NamedTuple):
    number: int
    old: SourceState
    new: Source

    @property
    def has_grown(self) -> bool:
        return self.old.dataset != self.new.data.fingerprint


class Change:
    """How a loader differs from a saved `state`. It has these `facts` and this order, and perhaps a mix's `sources`."""

    def __init__(
        self, state: State, facts: dict[str, Any], data: SampleSource, sources: Sequence[Source], order: Order
    ) -> None:
        self._state, self._facts, self._data, self._order = state, facts, data, order
        self._is_other_sampling = state.sampling != facts["sampling"]
        self._is_other_data, self._was_mix = state.dataset != data.fingerprint, any(s.draws for s in state.sources)
        self._is_mix = bool(sources) and (self._is_other_data or state.is_mixed or self._is_other_sampling)
        self._news = list(sources) if self._is_mix else [Source("", "", data, len(data))]
        is_by_source = self._was_mix and (self._is_other_data or state.is_mixed)
        dormant = [old for old in state.sources if not old.draws]
        self._olds = state.sources if is_by_source else [_alone(state, data), *dormant]
        matches = _matches(self._olds, self._news)
        self._pairs = {number: _Pair(number, self._olds[at], self._news[number]) for number, at in matches.items()}
        self._gone = {at: old for at, old in enumerate(self._olds) if at not in matches.values()}

    def _data_changes(self) -> Iterator[str]:
        state, pairs = self._state, [pair for _, pair in sorted(self._pairs.items()) if pair.old.draws]
        if not (self._is_mix or self._was_mix):
            yield f"shards were added to the dataset ({state.samples} samples then, {len(self._data)} now)"
            return
        kept = {pair.number for pair in pairs}
        if added := [_called(new.name, number) for number, new in enumerate(self._news) if number not in kept]:
            yield f"sources were added that the state does not have ({_listed(added)})"
        if gone := [_called(old.name, at) for at, old in self._gone.items() if old.draws]:
            yield f"sources were removed, so the state's are unknown to this loader ({_listed(gone)})"
        if grown := [
            f"{_called(new.name, number)}: {old.samples} samples then, {len(new.data)} now"
            for number, old, new in pairs
            if old.dataset != new.data.fingerprint
        ]:
            yield f"shards were added ({_listed(grown)})"
        then, now = sum(pair.old.draws for pair in pairs), sum(pair.new.draws for pair in pairs)
        if weights := [
            f"{_called(new.name, number)} from {old.draws / state.samples:.2%} to {new.draws / len(self._data):.2%}"
            for number, old, new in pairs
            if not math.isclose(old.draws / then, new.draws / now, rel_tol=_SAME_WEIGHT, abs_tol=1 / then + 1 / now)
        ]:
            yield f"the weights changed ({_listed(weights)})"
        elif not (added or gone or grown):
            yield "the order of the sources changed, or their weights did slightly"

    def _repacked(self) -> str | None:
        """Name a source whose documents were being read in other rows. One with a new name starts afresh."""
        for number, new in enumerate(self._news):
            if number not in self._pairs and (shards := new.data.shards()):
                olds = (old for old in self._gone.values() if old.name == new.name or not (old.name and new.name))
                if any(shards.repacks(old.shards) for old in olds):
                    return f"the source {_called(new.name, number)}" if self._is_mix else "the dataset"
        return None

    def _obstacle(self) -> str | None:
        """Return why the state cannot be carried over, if it cannot."""
        state, is_between = self._state, _has_ended(self._state) or not self._state.position
        if state.sampling or self._is_other_sampling:
            return None if is_between or not (self._is_other_data or self._is_other_sampling) else _OTHER_SAMPLING
        if not self._is_other_data:
            return None
        other = (
            f"the state is from another dataset, or this one has changed ({state.samples} samples then, "
            f"{len(self._data)} now): open the manifest that was saved with the checkpoint. "
        )
        if not (state.window_runs or state.sources):
            return other + (
                "It is from tiercache 0.1.0, so for strict=False first load it with that dataset, and save it again"
            )
        if repacked := self._repacked():
            return (
                f"{repacked} is packed from shards that the state knows, but into other rows, so even strict=False "
                "cannot tell what was read. Added shards must sort after the others, or with whole=True lie beside "
                "shards of 200 rows or more, and seq_len, eos and whole must stay the same. "
                "Open its saved manifest, and mix any new shards in as a source of their own"
            )
        if not (self._pairs or (self._is_mix and self._was_mix)):
            return other + "With strict=False a dataset may gain shards, but not lose or change any"
        if not (is_between or all(old.legs for old in self._olds if old.draws)):
            return (
                "the state is in an epoch of a mix that tiercache 0.1.0 began, whose sources have no passes of their "
                "own: finish that epoch with the same mix. After it, strict=False can change the mix"
            )
        return next(filter(None, itertools.starmap(self._obstacle_in, enumerate(self._news))), None)

    def _obstacle_in(self, number: int, new: Source) -> str | None:
        """Return why one of the present sources can neither go on nor start afresh, if it cannot."""
        called = f"the source {_called(new.name, number)}" if self._is_mix else "the dataset"
        if (pair := self._pairs.get(number)) is None:
            for old in self._gone.values():
                if old.name == new.name if old.name and new.name else _overlaps(old, new):
                    return (
                        f"{called} has changed ({old.samples} samples then, {len(new.data)} now), and not only by "
                        "added shards, so even strict=False cannot tell what was read: open its saved manifest, or "
                        "give it a new name to start it afresh"
                    )
        elif pair.has_grown:
            if (shards := new.data.shards()) and shards.renumbers(pair.old.shards):
                return (
                    f"{called} has gained classes that change the labels of the others, so even strict=False does not "
                    "go on: open it with classes=[...], the earlier ones first and in their order"
                )
            for at, old in self._gone.items():
                if _share_found(old, new) > _OVERLAP_SHARE:
                    return (
                        f"{called} has gained the shards of the source {_called(old.name, at)}, which even "
                        "strict=False would read again: keep the two apart"
                    )
        return None

    def refusal(self, strict: bool) -> StateError | None:
        state, plain, obstacle = self._state, self._order, self._obstacle()
        if obstacle or not strict:
            return StateError(obstacle) if obstacle else None
        changes = list(self._data_changes()) if self._is_other_data else []
        if self._is_other_sampling:
            changes.append("it has other weights= or buckets=")
        elif len({*(then := state.bucket_batches)}) > 1 or len({*self._facts["bucket_batches"]}) > 1:
            changes.append(f"the buckets' global batches were {then}, and are {self._facts['bucket_batches']}")
        elif state.global_batch != plain.global_batch:
            changes.append(_batch_change(state.global_batch, plain))
        return StateError(
            f"this loader is not the one that the state was saved from: {'; '.join(changes)}. "
            "To go on with these changes, call load_state_dict(state, strict=False)"
        )

    def _legs_of(self, pair: _Pair) -> list[Leg]:
        """Return the legs in which the source has read anything of its present pass."""
        old, legs = pair.old, list(pair.old.legs)
        if legs and pair.has_grown:
            legs[-1] = replace(legs[-1], shards=old.shards)
        return legs if any(leg.taken for leg in legs) else []

    def carried(self) -> State:
        """Return the state as this loader would have saved it, had it taken over at that moment."""
        state, plain, data = self._state, self._order, self._data
        base = replace(
            state,
            **{name: self._facts[name] for name in CHANGING_FACTS},
            samples=len(data),
            position=len(data) if _has_ended(state) else 0,
            bucket_positions=[],
            legs=[],
            sources=[replace(old, draws=0) for old in self._gone.values() if old.legs],
        )
        if self._is_other_data:
            base.whole_objects = data.prefers_whole_objects
        if state.bucket_positions and 0 < state.position < state.samples:
            return replace(base, position=state.position, bucket_positions=state.bucket_positions)
        if base.position:
            base.position = plain.position_at(state.epoch, plain.steps)
        return self._mixed(base) if self._is_mix else self._single(base)

    def _single(self, state: State) -> State:
        plain = self._order
        legs = self._legs_of(self._pairs[0]) if self._pairs and not self._is_other_sampling else []
        if legs:
            state.epoch += bool(state.position)  # the mix's epoch had ended, but not this source's pass
            state.position = state.samples - pool_after(self._data, legs, False, plain.shuffle, plain.seed).samples
            return replace(state, order_version=VERSION, legs=[*legs, Leg()])
        return replace(state, order_version=1)

    def _mixed(self, state: State) -> State:
        plain, sources, lefts = self._order, [], []
        number = max((leg.number for old in self._olds for leg in old.legs), default=0)
        for at, new in enumerate(self._news):
            pair, whole = self._pairs.get(at), new.data.prefers_whole_objects
            last = pair.old.legs[-1] if pair and pair.old.legs else Leg()
            whole = last.whole_objects if pair and last.number and not pair.has_grown else whole
            number += not last.number
            leg = replace(_usual_leg(new, self._news, last.number or number, whole), turn=last.turn)
            legs = self._legs_of(pair) if pair else []
            if legs and replace(legs[-1], taken=0) == leg:
                leg = legs.pop()
            lefts.append(pool_after(new.data, legs, whole, plain.shuffle, plain.seed).samples - leg.taken)
            sources.append(state_of(new, [*legs, leg]))
        if self._state.position and not _has_ended(self._state):
            # The epoch lasts until every source has finished its pass.
            ends = last_position_with([new.draws for new in self._news], lefts)
            state.position = ends if self._is_other_data else self._state.position
        slot = state.position if self._is_other_data else state.slot
        return replace(state, order_version=VERSION, sources=sources + state.sources, slot=slot)
