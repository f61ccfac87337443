"""The flags that describe a job, so that only what one node will read is warmed."""

import json
import re
from dataclasses import astuple, dataclass
from typing import Any

import click

from tiercache._cli.options import Command, read_input
from tiercache._datasets.base import Dataset
from tiercache._loader.schedule import Schedule
from tiercache._loader.state import parse_state
from tiercache._order.order import Shuffle
from tiercache._order.ranks import Ranks
from tiercache.errors import ConfigError, StateError

_SHUFFLES: dict[str, Shuffle] = {"true": True, "false": False, "full": "full"}


def job_options(command: Command) -> Command:
    for decorator in reversed(
        [
            click.option("--batch-size", type=int, help="The job's batch size, for each rank."),
            click.option("--seed", type=int, help="The job's seed.  [default: 0]"),
            click.option(
                "--shuffle",
                type=click.Choice(list(_SHUFFLES)),
                is_flag=False,
                flag_value="true",
                help="As the job has it.  [default: true]",
            ),
            click.option("--drop-last", is_flag=True, default=None, help="As the job has it."),
            click.option("--world-size", type=int, help="The job's ranks.  [default: 1]"),
            click.option("--ranks", help="This node's ranks, such as 8-15.  [default: all]"),
            click.option("--epoch", type=int, help="The epoch to start from."),
            click.option("--state", metavar="FILE", help="A loader's state_dict() as JSON, to start from."),
            click.option("--changed", is_flag=True, help="The job loads that state with strict=False."),
            click.option("--steps", type=int, help="How many steps.  [default: the rest of the epoch]"),
        ]
    ):
        command = decorator(command)
    return command


@dataclass(frozen=True)
class JobShape:
    batch_size: int | None = None
    seed: int | None = None
    shuffle: str | None = None
    drop_last: bool | None = None
    world_size: int | None = None
    ranks: str | None = None
    epoch: int | None = None
    state: str | None = None
    changed: bool = False
    steps: int | None = None

    def __bool__(self) -> bool:
        return any(value is not None and value is not False for value in astuple(self))

    def schedule(self, data: Dataset) -> Schedule:
        """What is not given comes from the state."""
        ranks, saved = self._ranks(), self._saved()
        batch_size, seed, shuffle, drop_last = self.batch_size, 0, _SHUFFLES[self.shuffle or "true"], False
        if saved is not None:
            state = parse_state(saved)
            batch_size = batch_size or max(1, state.global_batch // ranks.world_size)
            seed, shuffle, drop_last = state.seed, shuffle if self.shuffle else saved["shuffle"], state.drop_last
        if batch_size is None:
            raise ConfigError("what a node reads depends on the job's batch size: give --batch-size or --state")
        seed = seed if self.seed is None else self.seed
        schedule = Schedule(data, ranks, batch_size, shuffle, seed, self.drop_last or drop_last, self.steps)
        if saved is not None:
            try:
                schedule.load_state_dict(saved | {"steps_done": 0}, strict=not self.changed)
            except StateError as error:
                raise StateError(
                    str(error).replace("call load_state_dict(state, strict=False)", "add --changed")
                ) from None
        if self.epoch is not None:
            schedule.set_epoch(self.epoch)
        return schedule

    def _saved(self) -> dict[str, Any] | None:
        if self.state is None:
            return None
        text = read_input(self.state)
        try:
            saved: dict[str, Any] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StateError(
                f"cannot use the state {self.state} ({error}): save loader.state_dict() with json.dump"
            ) from None
        if isinstance(saved, dict) and "loader" in saved:  # as a Trainer's checkpoint has it
            saved = saved["loader"]
        return saved

    def _ranks(self) -> Ranks:
        world_size = Ranks.given(0, 1 if self.world_size is None else self.world_size).world_size
        numbers: set[int] = set()
        for part in (self.ranks or f"0-{world_size - 1}").split(","):
            match = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part)
            if not match or not int(match[1]) <= int(match[2] or match[1]) < world_size:
                raise ConfigError(f"--ranks cannot be {self.ranks!r} with --world-size {world_size}: write it like 0-7")
            numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        node = range(min(numbers), max(numbers) + 1)
        if len(node) != len(numbers):
            raise ConfigError(f"--ranks {self.ranks} are not consecutive: warm each stretch by itself")
        return Ranks(node.start, world_size, node)
