"""What loaders and samplers share: a dataset, a rank, and a place in the order that can be saved."""

from collections.abc import Mapping
from typing import Any

from tiercache._data.loading.foreign import source_of
from tiercache._data.loading.schedule import Schedule
from tiercache._data.order.order import Shuffle
from tiercache._data.order.ranks import Ranks


class Scheduled:
    def __init__(
        self,
        data: object,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        steps: int | None,
        rank: int | None,
        world_size: int | None,
        job: str | None,
    ) -> None:
        self._source, self._job = source_of(data), job
        self._is_settled = rank is not None or world_size is not None
        ranks = Ranks.given(rank, world_size) if self._is_settled else Ranks.launched(self._group())
        self._schedule = Schedule(self._source, ranks, batch_size, shuffle, seed, drop_last, steps)
        self._settled()

    def _group(self) -> tuple[int, int] | None:
        """The rank and world size, once the framework's process group is up."""
        return None

    def _check_agreement(self, facts: dict[str, Any]) -> None:
        """Raise on every rank of the group unless all have the same facts."""

    def _settled(self) -> Schedule:
        """The schedule. A trainer may start its process group only after it was given the loader."""
        schedule = self._schedule
        if not self._is_settled and (group := self._group()):
            self._is_settled = True
            if (ranks := Ranks.launched(group)) != schedule.order.ranks:
                schedule.arrange(ranks, schedule.whole_objects)
            state = schedule.state_dict()
            shared = ("dataset", "samples", "shuffle", "global_batch", "drop_last", "whole_objects")
            self._check_agreement({name: state[name] for name in (*shared, *["seed"] * bool(state["shuffle"]))})
        return schedule

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Naming the epoch of a restored state keeps its position."""
        self._settled().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered. It is small, JSON-safe, and the same on every rank."""
        return self._settled().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, on any number of ranks that gives the same global batch."""
        self._settled().load_state_dict(state)
