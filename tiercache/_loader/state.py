"""The state that saves a loader's position."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from tiercache._order import order
from tiercache._order.legs import Leg
from tiercache.errors import StateError

VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Positive = Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]


class SourceState(msgspec.Struct, omit_defaults=True):
    """Where a mix's source stands. One that has left the mix has no `draws`, and is kept in case it comes back."""

    name: str
    dataset: str
    samples: _Positive
    draws: _Count
    shards: str = ""
    legs: list[Leg] = []
    """Those of its present pass. There are none in a mix that is shuffled in the order of version 1."""
    location: str = ""
    """A digest of where it is stored, by which a source with no name is known again after any change."""


class State(msgspec.Struct, omit_defaults=True):
    """What `state_dict` saves. `position` counts the samples of this epoch that all ranks together have been given."""

    version: int
    order_version: int
    dataset: str
    samples: _Count
    seed: int
    shuffle: bool | str
    global_batch: _Positive
    drop_last: bool
    whole_objects: bool
    epoch: _Count
    position: _Count
    steps_done: _Count
    shards: str = ""
    window_runs: _Count = 0
    legs: list[Leg] = []
    """Those of this epoch, if its order was changed. The last is the present one."""
    sources: list[SourceState] = []
    slot: _Count = 0
    """The next slot of a mix's stream."""
    sampling: str = ""
    """A digest of the loader's `weights` and `buckets`."""
    bucket_batches: list[_Positive] = []
    bucket_positions: list[_Count] = []

    @property
    def is_mixed(self) -> bool:
        """Whether it is of a mix whose sources have their own passes."""
        return self.order_version > 1 and not self.legs and any(source.draws for source in self.sources)


def damaged(cause: object) -> StateError:
    return StateError(f"the loader state is damaged ({cause}): use an earlier checkpoint")


def parse_state(state: object) -> State:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a tiercache loader's state: pass what state_dict() returned")
    for name, newest in (("version", VERSION), ("order_version", order.VERSION)):
        if state.get(name, newest) not in range(1, newest + 1):
            raise StateError(f"the loader state has {name} {state[name]!r}, and {newest} is known: upgrade tiercache")
    try:
        parsed = msgspec.convert(dict(state), State)
    except msgspec.ValidationError as error:
        raise damaged(error) from None
    if parsed.order_version > 1 and not (parsed.legs or parsed.is_mixed):
        raise damaged("it has order_version 2, but no sources or legs; if a newer release saved it, upgrade tiercache")
    return parsed
