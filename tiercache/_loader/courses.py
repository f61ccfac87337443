"""Which kind of order a run follows, and what a state must hold to find that order again."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap

import msgspec

from tiercache._base.ranges import ints
from tiercache._datasets.base import SampleSource
from tiercache._datasets.mixing import Indexer, Mix, Source
from tiercache._loader.changes import first_legs, state_of, summary_of
from tiercache._loader.sampling import Sampling
from tiercache._loader.state import State
from tiercache._order.bucketed import BucketedOrder
from tiercache._order.legs import Leg, pool_after
from tiercache._order.mixed import MixedOrder, Origin, draws_before
from tiercache._order.order import VERSION, Order, Shuffle
from tiercache._order.passes import Passes
from tiercache._order.rest import RestOrder


@dataclass(frozen=True)
class Course:
    """`origin` is a state from which the order goes on, where a change has taken it off that of a new run."""

    data: SampleSource
    shuffle: Shuffle
    sampling: Sampling
    is_version_1: bool = False
    origin: State | None = None

    @property
    def _mix(self) -> Mix | None:
        data = getattr(self.data, "inner", self.data)  # a user's dataset may wrap one
        return data if isinstance(data, Mix) and not self.sampling else None

    @cached_property
    def sources(self) -> list[Source]:
        return self._mix.all_sources(is_flat=bool(self.shuffle)) if self._mix else []

    def order(self, plain: Order) -> Order:
        origin = self.origin
        if self.sampling:
            return self.sampling.order(plain, origin)
        if origin and origin.legs:
            pool = pool_after(self.data, origin.legs[:-1], origin.whole_objects, plain.shuffle, plain.seed)
            return RestOrder(plain, origin.epoch, pool)
        if origin and origin.is_mixed:
            saved = [source.legs for source in origin.sources if source.draws]
            return self._mixed(plain, saved, Origin(origin.epoch, origin.position, origin.slot))
        if self.sources and self.shuffle and not self.is_version_1:
            return self._mixed(plain, [[leg] for leg in first_legs(self.sources)], Origin())
        return plain

    def _mixed(self, plain: Order, legs: list[list[Leg]], origin: Origin) -> Order:
        if not self._mix or len(legs) != len(self.sources) or not all(legs):
            raise ValueError("its sources are not those of its dataset")
        passes = [
            Passes(source.data, earlier, leg, plain.shuffle, plain.seed)
            for source, (*earlier, leg) in zip(self.sources, legs, strict=True)
        ]
        draws = [source.draws for source in self.sources]
        return MixedOrder(plain, Indexer(self._mix, self.sources), draws, passes, origin)

    def resumed(self, state: State, plain: Order) -> tuple["Course", Order]:
        """Return the course and the order that a state is in. It raises `ValueError` if the state is damaged."""
        course = replace(self, is_version_1=not state.is_mixed, origin=None)
        order = course.order(plain)
        step = order.step_at(state.epoch, state.position)
        is_usual = not state.legs and all(source.draws for source in state.sources)
        if is_usual and (state.is_mixed or state.bucket_positions):
            is_usual = step <= order.steps and state.position == order.position_at(state.epoch, step)
            is_usual = is_usual and course.completed(state, order, step) == state
        if not is_usual:
            course = replace(course, origin=state)
            order = course.order(plain)
            step = order.step_at(state.epoch, state.position)
        is_within = order.first_step(state.epoch) <= step <= order.steps
        if not is_within or state.position != order.position_at(state.epoch, step):
            raise ValueError(f"epoch {state.epoch} has no position {state.position}")
        return course, order

    def completed(self, state: State, order: Order, step: int) -> State:
        """Return the state with what this course adds to it."""
        sources = list(starmap(state_of, zip(self.sources, self._legs(order, state.epoch, step), strict=True)))
        sources += [source for source in self.origin.sources if not source.draws] if self.origin else []
        if isinstance(order, MixedOrder):
            slot = order.slot_at(state.epoch, step) % state.samples
            return msgspec.structs.replace(state, order_version=VERSION, sources=sources, slot=slot)
        state = msgspec.structs.replace(state, order_version=1, shards=summary_of(self.data), sources=sources)
        if isinstance(order, BucketedOrder):
            state.bucket_positions = order.taken_at(state.epoch, step) if 0 < state.position < state.samples else []
            return state
        state.window_runs = order.window_runs
        if self.origin and self.origin.legs and self.origin.epoch == state.epoch:
            taken, rest = state.position - order.first_position(state.epoch), getattr(order, "rest", order)
            leg = Leg(state.epoch, taken, state.global_batch, 0, 0, rest.window_runs, whole_objects=state.whole_objects)
            state.order_version, state.legs = VERSION, [*self.origin.legs[:-1], leg]
        return state

    def _draws(self, order: Order, epoch: int, step: int) -> list[int]:
        """Return each source's next draw, counted from the run's start in a mixed order, and else from the epoch's."""
        if isinstance(order, MixedOrder):
            draws = order.draws_at(ints([order.slot_at(epoch, step)]))
        else:
            draws = draws_before([source.draws for source in self.sources], ints([order.position_at(epoch, step)]))
        return list(draws[:, 0].tolist())

    def _legs(self, order: Order, epoch: int, step: int) -> list[list[Leg]]:
        draws = self._draws(order, epoch, step)
        if isinstance(order, MixedOrder):
            return [passes.legs_at(draw) for passes, draw in zip(order.sources, draws, strict=True)]
        if self.shuffle:
            return [[] for _ in draws]
        legs = []
        for source, draw in zip(self.sources, draws, strict=True):
            (turn, taken), (whole, extra) = divmod(draw, len(source.data)), divmod(source.draws, len(source.data))
            legs.append([Leg(epoch * (whole + bool(extra)) + turn, taken, thinned=extra * (turn == whole))])
        return legs

    def passes(self, order: Order, epoch: int, step: int) -> dict[str, float]:
        draws, sizes = dict[str, int](), dict[str, int]()
        for source, draw in zip(self.sources, self._draws(order, epoch, step), strict=True):
            earlier = 0 if isinstance(order, MixedOrder) else epoch * source.draws
            draws[source.label] = draws.get(source.label, 0) + earlier + draw
            sizes[source.label] = sizes.get(source.label, 0) + len(source.data)
        return {label: draws[label] / sizes[label] for label in draws if label}
