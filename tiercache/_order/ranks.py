"""Which of a job's ranks this is, and which others share its node."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tiercache._base.arguments import whole_number
from tiercache._base.ranges import Ints
from tiercache.errors import ConfigError

# srun sets a step's task count; a batch script that starts one process has only the job's.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Ranks:
    """A process's rank in its job. `node` has the ranks that share its cache, or only its own if those are unknown."""

    rank: int
    world_size: int
    node: range

    def share(self, batches: Ints, lanes: Ints | None, whole_node: bool) -> Ints:
        """Return this rank's or this node's columns of some global batches, in the order that they have there.

        With the `lanes` of their samples, the nodes get those in rising order.
        """
        width, node = batches.shape[1], self.node
        columns = np.arange(node.start * width // self.world_size, node.stop * width // self.world_size)
        columns = columns if whole_node else columns[node.index(self.rank) :: len(node)]
        if lanes is None or len(columns) == width:
            return batches[:, columns]
        return np.take_along_axis(batches, np.sort(lanes.argsort(axis=1, kind="stable")[:, columns], axis=1), axis=1)

    @classmethod
    def given(cls, rank: object, world_size: object) -> "Ranks":
        rank = 0 if rank is None and world_size == 1 else rank
        if rank is None or world_size is None:
            raise ConfigError("rank and world_size go together: give both, or neither")
        size, number = whole_number(world_size, "world_size", 1), whole_number(rank, "rank", 0)
        if number >= size:
            raise ConfigError(f"rank cannot be {number} with a world_size of {size}: ranks count from 0")
        return cls(number, size, range(number, number + 1))

    @classmethod
    def launched(cls, known: tuple[int, int] | None = None, environment: Mapping[str, str] = os.environ) -> "Ranks":
        """Read the ranks from the launcher's variables. A rank and world size that a framework knows come first."""

        def numbers(*names: str) -> list[int] | None:
            if not all(environment.get(name) for name in names):
                return None
            for name in names:
                if not environment[name].strip().isdecimal():
                    raise ConfigError(f"{name} cannot be {environment[name]!r}: it must be a whole number")
            return [int(environment[name]) for name in names]

        found = known or next(filter(None, (numbers(*names) for names in _LAUNCHERS)), (0, 1))
        alone = cls.given(*found)
        if local := numbers("LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            node = range(alone.rank - local[0], alone.rank - local[0] + local[1])
            if node.start >= 0 and node.stop <= alone.world_size and alone.rank in node:
                return cls(alone.rank, alone.world_size, node)
        return alone
