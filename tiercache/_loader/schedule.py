"""A loader's position in its order, and the state that saves that position."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.ranges import Ints
from tiercache._datasets.base import SampleSource
from tiercache._order import order
from tiercache._order.order import Block, Order, Shuffle
from tiercache._order.ranks import Ranks
from tiercache.errors import ConfigError, StateError

_STATE_VERSION = 1
_MOST_BATCH_SIZE = 1 << 24


class _State(msgspec.Struct):
    """What `state_dict` saves. `position` counts the samples of this epoch that all ranks together have been given."""

    version: int
    order_version: int
    dataset: str
    samples: int
    seed: int
    shuffle: bool | str
    global_batch: int
    drop_last: bool
    whole_objects: bool
    epoch: int
    position: int
    steps_done: int


def parse_state(state: object) -> _State:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a tiercache loader's state: pass what state_dict() returned")
    for name, newest in (("version", _STATE_VERSION), ("order_version", order.VERSION)):
        if state.get(name, newest) != newest:
            raise StateError(f"the loader state has {name} {state[name]!r}, not {newest}: upgrade tiercache")
    try:
        return msgspec.convert(dict(state), _State)
    except msgspec.ValidationError as error:
        raise StateError(f"the loader state is damaged ({error}): use an earlier checkpoint") from None


class _RenumberedOrder(Order):
    """An order of single samples that began under another numbering. `indices` has the present index of each."""

    def __init__(self, plain: Order, indices: Ints) -> None:
        super().__init__(plain.layout, plain.batch_size, plain.shuffle, plain.seed, plain.drop_last, plain.ranks)
        self._plain, self._indices = plain, indices

    def blocks(self, epoch: int, step: int = 0, whole_node: bool = False) -> Iterator[Block]:
        for block in self._plain.blocks(epoch, step, whole_node):
            yield replace(block, indices=self._indices[block.indices])


class Schedule:
    """A position in the order. `epoch` and `step` are the next batch's, and `steps_done` counts toward a limit."""

    def __init__(
        self,
        source: SampleSource,
        ranks: Ranks,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        limit: int | None = None,
    ) -> None:
        self._source = source
        self.renumbering: tuple[str, Ints] | None = None
        self.limit = None if limit is None else whole_number(limit, "steps", 0)
        self._choices: tuple[int, Shuffle, int, bool] = (
            whole_number(batch_size, "batch_size", 1, _MOST_BATCH_SIZE),
            one_of(shuffle, "shuffle", (False, True, "full")),
            whole_number(seed, "seed"),
            bool(drop_last),
        )
        self.arrange(ranks, source.prefers_whole_objects)
        if self.limit and not self.order.steps:
            raise ConfigError(
                f"{len(source)} samples make no batch of {self.order.global_batch}, so steps cannot be met"
            )
        self.epoch = self.step = self.steps_done = 0
        self.has_delivered = self._is_restored = self._is_pinned = False

    def arrange(self, ranks: Ranks, whole_objects: bool) -> None:
        self.whole_objects = whole_objects
        self.order = Order(self._source.layout(whole_objects), *self._choices, ranks)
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
        return self._is_pinned or self._is_restored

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
        current = (self.epoch,) if self.limit is None else (self.epoch, first_epoch)
        if epoch not in current or not self._is_restored:
            self.restart(epoch)
        self._is_pinned = True

    def restart(self, epoch: int) -> None:
        self.epoch, self.step, self.steps_done = epoch, 0, 0
        self.has_delivered = self._is_restored = False

    def begin_pass(self) -> None:
        """Start a new iteration. A stream of steps goes on, and otherwise a used pass gives way to the next epoch."""
        if self.limit is not None:
            if self.has_delivered:
                self.renew()
        elif self.has_delivered or (self.step and not self.has_next and not self._is_pinned):
            self.restart(self.epoch + 1)
        self.has_delivered = self._is_pinned = False

    def renew(self) -> None:
        """Start the next stream of steps, if the present one has ended."""
        if self.limit is not None and not self.has_next:
            self.steps_done = 0

    def set_pass(self, number: int) -> None:
        """Follow a trainer's count of passes, which with a limit of steps are not epochs.

        Lightning restores no state from a checkpoint at a pass's end, so the number alone must find the place.
        """
        if self.limit is None:
            self.set_epoch(number)
        elif self.place or self._is_restored:
            self.renew()
        else:
            self.advance(whole_number(number, "epoch", 0) * self.limit)
            self.steps_done = 0

    def advance(self, count: int = 1) -> None:
        """Pass so many batches. An epoch's end stays in that epoch, until a batch of the next is passed."""
        if count and self.order.steps:
            more, last = divmod(self.step + count - 1, self.order.steps)
            self.epoch, self.step, self.steps_done = self.epoch + more, last + 1, self.steps_done + count

    def note_delivery(self) -> None:
        self.advance()
        self.has_delivered, self._is_restored = True, False

    def skip(self, count: int) -> None:
        """Move `count` steps ahead. The next pass goes on from there, as from a restored state."""
        if count := whole_number(count, "the number of steps to skip", 0):
            if self.has_delivered:
                self.renew()
            self.advance(count)
            self.has_delivered, self._is_restored = False, True

    def blocks(self, whole_node: bool = False) -> Iterator[Block]:
        """Yield every batch from the present position on, through later epochs too, as far as a limit allows."""
        left = None if self.limit is None else max(0, self.limit - self.steps_done)
        return _blocks(self.order, self.epoch, self.step, left, whole_node)

    def state_dict(self) -> dict[str, Any]:
        made = self.order
        state = _State(
            version=_STATE_VERSION,
            order_version=order.VERSION,
            dataset=self.renumbering[0] if self.renumbering else self._source.fingerprint,
            samples=made.layout.samples,
            seed=made.seed,
            shuffle=made.shuffle,
            global_batch=made.global_batch,
            drop_last=made.drop_last,
            whole_objects=self.whole_objects,
            epoch=self.epoch,
            position=min(self.step * made.global_batch, made.layout.samples),
            steps_done=self.steps_done,
        )
        return msgspec.structs.asdict(state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state, made = parse_state(saved), self.order
        if state.dataset != self._source.fingerprint:
            raise StateError(
                f"the state is from another dataset, or this one has changed ({state.samples} samples then, "
                f"{made.layout.samples} now): open the manifest that was saved with the checkpoint"
            )
        if state.global_batch != made.global_batch:
            raise StateError(_batch_mismatch(state.global_batch, made))
        for name in ("seed", "shuffle", "drop_last"):
            if getattr(state, name) != getattr(made, name):
                raise StateError(
                    f"the state has {name}={getattr(state, name)!r}, and this loader {getattr(made, name)!r}: "
                    "make the loader with the state's value"
                )
        step = -(-state.position // made.global_batch)
        is_a_place = step <= made.steps and state.position == min(step * made.global_batch, made.layout.samples)
        if min(state.epoch, state.position, state.steps_done) < 0 or not is_a_place:
            raise StateError(f"the loader state is damaged: epoch {state.epoch} has no position {state.position}")
        if state.whole_objects != self.whole_objects:
            self.arrange(made.ranks, state.whole_objects)
        self.epoch, self.step, self.steps_done = state.epoch, step, state.steps_done
        self.has_delivered, self._is_restored, self._is_pinned = False, True, False


def _blocks(made: Order, first_epoch: int, step: int, left: int | None, whole_node: bool) -> Iterator[Block]:
    for epoch in itertools.count(first_epoch) if made.steps else ():
        for block in made.blocks(epoch, step if epoch == first_epoch else 0, whole_node):
            if left == 0:
                return
            yield block.part(0, len(block) if left is None else left)
            left = None if left is None else max(0, left - len(block))


def _batch_mismatch(saved: int, made: Order) -> str:
    world = made.ranks.world_size
    remedy = (
        f"use batch_size={saved // world}" if saved % world == 0 else f"{saved} does not divide among {world} ranks"
    )
    return (
        f"the state's global batch is {saved}, and this loader's is {made.global_batch} "
        f"(batch_size {made.batch_size} on {world} ranks): {remedy}"
    )
