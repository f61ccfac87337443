"""What loaders and samplers share: a dataset, a rank, and a place in the order that can be saved."""

from collections.abc import Mapping
from typing import Any

from tiercache._loader import jobs
from tiercache._loader.schedule import Schedule
from tiercache._loader.user_dataset import UserDataset, fingerprint_in_first_release, source_of
from tiercache._order.order import Shuffle
from tiercache._order.ranks import Ranks
from tiercache.errors import ConfigError


class Scheduled:
    def __init__(
        self,
        data: object,
        batch_size: int | Mapping[Any, int],
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        steps: int | None,
        rank: int | None,
        world_size: int | None,
        job: str | None,
        weights: Any = None,
        buckets: Any = None,
    ) -> None:
        self._source = source_of(data)
        self._job = jobs.claim(self._source, job)
        self._is_settled = self._has_agreed = rank is not None or world_size is not None
        ranks = Ranks.given(rank, world_size) if self._is_settled else Ranks.launched(self._group())
        self._schedule = Schedule(self._source, ranks, batch_size, shuffle, seed, drop_last, steps, weights, buckets)
        self.settled_schedule()

    def _group(self) -> tuple[int, int] | None:
        """The rank and world size, once the framework's process group is up."""
        return None

    def _check_agreement(self, facts: dict[str, Any]) -> None:
        """Raise on every rank of the group unless all have the same facts."""

    def schedule_of_this_rank(self) -> Schedule:
        """Return the schedule, without waiting for other ranks. A trainer may start its process group late."""
        schedule = self._schedule
        if not self._is_settled and (group := self._group()):
            self._is_settled = True
            if (ranks := Ranks.launched(group)) != schedule.order.ranks:
                schedule.arrange(ranks, schedule.whole_objects)
        return schedule

    def settled_schedule(self) -> Schedule:
        """Return the schedule, once all ranks have been found to agree on it."""
        schedule = self.schedule_of_this_rank()
        if self._is_settled and not self._has_agreed:
            self._has_agreed = True
            self._check_agreement(self._shared_facts())
        return schedule

    def _superseded(self) -> ConfigError:
        return ConfigError(
            f"another iterator of this {type(self).__name__} began its next pass, so the rest of this pass would be "
            "lost: to look at batches or to evaluate in the middle of a pass, make a second one of the same data"
        )

    def _shared_facts(self) -> dict[str, Any]:
        """Return what decides the order, and so must be the same on every rank."""
        facts = self._schedule.facts()
        return {name: value for name, value in facts.items() if name != "seed" or facts["shuffle"]}

    def _with_present_samples(self) -> Schedule:
        """Return the schedule, after taking in any edit of an `ImageFolder`'s samples."""
        schedule, source = self.settled_schedule(), self._source
        if isinstance(source, UserDataset) and (self._is_resized or source.is_outdated):
            self._stop_reading()
            source.update()
            schedule.forget_changes()
            schedule.renumber(None)
        return schedule

    def present_schedule(self) -> Schedule:
        """Return the schedule, after taking in an edit that changed the length. It is cheap enough for each step."""
        return self._with_present_samples() if self._is_resized else self.schedule_of_this_rank()

    @property
    def _is_resized(self) -> bool:
        return isinstance(self._source, UserDataset) and not self._source.has_length(
            self._schedule.order.layout.samples
        )

    def _stop_reading(self) -> None:
        """Stop whatever reads the source in the background."""

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. Naming the epoch of a restored state keeps its position."""
        self.settled_schedule().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. It is small, JSON-safe, and the same on every rank."""
        return self.schedule_of_this_rank().state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Resume from a `state` that `state_dict` returned, on any number of ranks with the same global batch size.

        `strict=False` also accepts another global batch, added shards, and a mix's new weights and sources. Every
        source goes on where it was, and nothing in its pass is repeated or lost.
        """
        schedule, ours = self._with_present_samples(), self._source.fingerprint
        saved = state.get("dataset", ours) if isinstance(state, Mapping) else ours
        renumbering = None
        if saved != ours:  # it may be tiercache 0.1.0's name for these very samples
            in_key_order = getattr(getattr(self._source, "data", None), "_tiercache_in_key_order", None)
            if in_key_order and in_key_order[0] == saved and len(in_key_order[1]) == len(self._source):
                renumbering = in_key_order
            if renumbering or saved == fingerprint_in_first_release(self._source):
                state = {**state, "dataset": ours}
        schedule.load_state_dict(state, strict)
        if renumbering or schedule.renumbering:
            schedule.renumber(renumbering)
