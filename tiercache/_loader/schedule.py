"""A loader's position in its order."""

import copy
import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.ranges import Ints
from tiercache._datasets.base import SampleSource
from tiercache._loader import state as states
from tiercache._loader.changes import CHANGING_FACTS, Change
from tiercache._loader.courses import Course
from tiercache._loader.sampling import Sampling
from tiercache._loader.state import State, damaged, parse_state
from tiercache._order.order import Block, Order, Shuffle
from tiercache._order.ranks import Ranks
from tiercache.errors import ConfigError, StateError


class _RenumberedOrder(Order):
    """An order of single samples that began under another numbering. `indices` has the present index of each."""

    def __init__(self, plain: Order, indices: Ints) -> None:
        super().__init__(plain.layout, *plain.choices)
        self._plain, self._indices = plain, indices

    def first_position(self, epoch: int) -> int:
        return self._plain.first_position(epoch)

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        for block in self._plain.blocks(epoch, step, whole_node):
            yield replace(block, indices=self._indices[block.indices])


class Schedule:
    """A position in the order. `epoch` and `step` are the next batch's, and `steps_done` counts toward a limit."""

    def __init__(
        self,
        source: SampleSource,
        ranks: Ranks,
        batch_size: int | Mapping[Any, int],
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        limit: int | None = None,
        weights: Any = None,
        buckets: Any = None,
    ) -> None:
        self._source = source
        self.renumbering: tuple[str, Ints] | None = None
        self.limit = None if limit is None else whole_number(limit, "steps", 0)
        sampling = Sampling(len(source), batch_size, weights, buckets, seed := whole_number(seed, "seed"))
        shuffles: tuple[Shuffle, ...] = (False, True, "full")
        shuffle = one_of(shuffle, "shuffle", shuffles) or weights is not None  # draws are never in the dataset's order
        self._choices = sampling.batch_size, shuffle, seed, bool(drop_last)
        self._course = Course(source, shuffle, sampling)
        self.arrange(ranks, source.prefers_whole_objects)
        if self.limit and not self.order.steps:
            raise ConfigError(
                f"{len(source)} samples make no batch of {self.order.global_batch}, so steps cannot be met"
            )
        self.epoch = self.step = self.steps_done = 0
        self.has_delivered = self.is_restored = self.is_pinned = False
        self._pass_number: int | None = None

    def _plain(self, ranks: Ranks, whole_objects: bool) -> Order:
        return Order(self._source.layout(whole_objects), *self._choices, ranks)

    def arrange(self, ranks: Ranks, whole_objects: bool) -> None:
        self.whole_objects = whole_objects
        self.order = self._course.order(self._plain(ranks, whole_objects))
        if self.renumbering:
            self.order = _RenumberedOrder(self.order, self.renumbering[1])

    def renumber(self, renumbering: tuple[str, Ints] | None) -> None:
        """Follow the order of a dataset that numbers the same samples in another way, or with None the source's own.

        The pair is that dataset's fingerprint, which saved states then keep, and the source's index of each sample.
        """
        self.renumbering = renumbering
        self.arrange(self.order.ranks, self.whole_objects)

    def join_ranks(self) -> None:
        """Take whole global batches from now on, for a caller that divides them itself. The order is the same."""
        self._choices = (self.order.global_batch, *self._choices[1:])
        self.arrange(Ranks.given(0, 1), self.whole_objects)

    @property
    def is_placed(self) -> bool:
        """Whether `set_epoch` or a restored state has said where the next pass begins."""
        return self.is_pinned or self.is_restored

    def __len__(self) -> int:
        return self.order.steps if self.limit is None else self.limit

    @property
    def epoch_bytes(self) -> int:
        """This rank's share of the data."""
        return self.order.layout.size_bytes // self.order.ranks.world_size

    @property
    def has_next(self) -> bool:
        return self.step < self.order.steps if self.limit is None else self.steps_done < self.limit

    @property
    def place(self) -> int:
        """The next batch's number, counted across epochs."""
        return self.epoch * self.order.steps + self.step

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        first_epoch = max(0, self.place - self.steps_done) // max(1, self.order.steps)
        current: Container[int] = (self.epoch,) if self.limit is None else (self.epoch, first_epoch)
        if self.limit is not None and self._course.origin:  # its steps before the change had other epochs
            current = range(self.epoch + 1)
        if epoch not in current or not self.is_restored:
            self.restart(epoch)
        self.is_pinned = True

    def forget_changes(self) -> None:
        """Have the next `arrange` give the order of a run that was never changed."""
        self._course = replace(self._course, origin=None)

    def restart(self, epoch: int) -> None:
        if (origin := self._course.origin) and (epoch, 0) < (origin.epoch, origin.position):
            self.forget_changes()
            self.arrange(self.order.ranks, self.whole_objects)
        self.epoch, self.step, self.steps_done = epoch, 0, 0
        self.has_delivered = self.is_restored = False

    def begin_pass(self) -> None:
        """Start a new iteration. A stream of steps goes on, and otherwise a used pass gives way to the next epoch."""
        if self.limit is not None:
            if self.has_delivered:
                self.renew()
        elif self.has_delivered or (self.step and not self.has_next and not self.is_pinned):
            self.restart(self.epoch + 1)
        self.has_delivered = self.is_pinned = False

    def renew(self) -> None:
        """Start the next stream of steps, if the present one has ended."""
        if self.limit is not None and not self.has_next:
            self.steps_done = 0

    def set_pass(self, number: int) -> None:
        """Follow a trainer's count of passes, which with a limit of steps are not epochs.

        Lightning restores no state from a checkpoint at a pass's end, so the number alone must find the place.
        """
        is_next, self._pass_number = self._pass_number == whole_number(number, "epoch", 0) - 1, number
        if self.limit is None:
            self.set_epoch(number)
        elif self.place or self.is_restored:
            if is_next and self.has_delivered:  # a pass that was cut short gives up its rest, as a resumed run has it
                self.advance(self.limit - self.steps_done)
            self.renew()
        else:
            self.advance(number * self.limit)
            self.steps_done = 0

    def advance(self, count: int = 1) -> None:
        """Pass so many batches. An epoch's end stays in that epoch, until a batch of the next is passed."""
        if count and self.order.steps:
            more, last = divmod(self.step + count - 1, self.order.steps)
            self.epoch, self.step, self.steps_done = self.epoch + more, last + 1, self.steps_done + count

    def note_delivery(self) -> None:
        self.advance()
        self.has_delivered, self.is_restored = True, False

    def skip(self, count: int) -> None:
        """Move `count` steps ahead. The next pass goes on from there, as from a restored state."""
        if count := whole_number(count, "the number of steps to skip", 0):
            if self.has_delivered:
                self.renew()
            self.advance(count)
            self.has_delivered, self.is_restored = False, True

    def blocks(self, whole_node: bool = False) -> Iterator[Block]:
        """Yield every batch from the present position on, through later epochs too, as far as a limit allows."""
        left = None if self.limit is None else max(0, self.limit - self.steps_done)
        return _blocks(self.order, self.epoch, self.step, left, whole_node)

    def at(self, step: int, epoch: int) -> "Schedule":
        """Return a copy that stands `step` batches after the start of `epoch`. After a change they count on."""
        moved, step, epoch = copy.copy(self), whole_number(step, "step", 0), whole_number(epoch, "epoch", 0)
        moved.epoch, moved.step, moved.steps_done = epoch, 0, 0
        if (origin := self._course.origin) and (epoch, 0) < (origin.epoch, origin.position):
            if epoch != (origin.epoch if self.limit is None else 0) or step < origin.steps_done:
                raise ConfigError("this run was changed midway, so first load a state that was saved before that step")
            moved.epoch, moved.step = origin.epoch, self.order.step_at(origin.epoch, origin.position)
            step -= origin.steps_done
        moved.advance(step)
        return moved

    def passes(self) -> dict[str, float]:
        """Return how many passes all ranks together have made over each named source of a mix."""
        return self._course.passes(self.order, self.epoch, self.step)

    def facts(self) -> dict[str, Any]:
        """Return the fields of a state that decide the order."""
        made = self.order
        return {
            "dataset": self.renumbering[0] if self.renumbering else self._source.fingerprint,
            "samples": made.layout.samples,
            "seed": made.seed,
            "shuffle": made.shuffle,
            "global_batch": made.global_batch,
            "drop_last": made.drop_last,
            "whole_objects": self.whole_objects,
            "sampling": self._course.sampling.digest,
            "bucket_batches": [size * made.ranks.world_size for size in self._course.sampling.sizes],
        }

    def state_dict(self) -> dict[str, Any]:
        position = self.order.position_at(self.epoch, self.step)
        state = State(
            states.VERSION, 1, **self.facts(), epoch=self.epoch, position=position, steps_done=self.steps_done
        )
        saved: dict[str, Any] = msgspec.to_builtins(self._course.completed(state, self.order, self.step))
        return saved

    def load_state_dict(self, saved: Mapping[str, Any], strict: bool = True) -> None:
        state, made = parse_state(saved), self.order
        for name in ("seed", "shuffle", "drop_last"):
            if getattr(state, name) != getattr(made, name):
                raise StateError(
                    f"the state has {name}={getattr(state, name)!r}, and this loader {getattr(made, name)!r}: "
                    "make the loader with the state's value"
                )
        try:
            facts = self.facts() | {"dataset": self._source.fingerprint}
            if any(getattr(state, name) != facts[name] for name in CHANGING_FACTS):
                change = Change(state, facts, self._source, self._course.sources, made)
                if refusal := change.refusal(strict):
                    raise refusal
                state = change.carried()
            course, made = self._course.resumed(state, self._plain(made.ranks, state.whole_objects))
        except StateError:
            raise
        except ValueError as error:
            raise damaged(error) from None
        self._course, self.whole_objects = course, state.whole_objects
        self.order = _RenumberedOrder(made, self.renumbering[1]) if self.renumbering else made
        self.epoch, self.step, self.steps_done = (
            state.epoch,
            made.step_at(state.epoch, state.position),
            state.steps_done,
        )
        self.has_delivered, self.is_restored, self.is_pinned = False, True, False


def _blocks(made: Order, first_epoch: int, step: int, left: int | None, whole_node: bool) -> Iterator[Block]:
    for epoch in itertools.count(first_epoch) if made.steps else ():
        for block in made.blocks(epoch, step if epoch == first_epoch else 0, whole_node):
            if left == 0:
                return
            yield block.part(0, len(block) if left is None else left)
            left = None if left is None else max(0, left - len(block))
