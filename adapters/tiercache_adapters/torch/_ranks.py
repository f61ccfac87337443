"""Ranks from `torch.distributed`."""

import itertools
import json
from typing import Any

import torch.distributed as dist

from tiercache._loader.scheduled import Scheduled
from tiercache.errors import DatasetError

_checks = itertools.count()


def group() -> tuple[int, int] | None:
    """Return this process's rank and the world size, once the default process group is up."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def compare_with_rank_0(facts: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Wait for every rank's facts. Return rank 0's, and how some rank's differ from them, if any do.

    Ranks meet in the group's key-value store, since a collective would need a GPU under NCCL.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size == 1:
        return facts, None
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"tiercache/{next(_checks)}", c10d._get_default_store())
    if rank == 0:
        store.set("facts", json.dumps(facts))
    try:
        first = json.loads(store.get("facts"))
        if differences := [name for name in facts if facts[name] != first.get(name)]:
            what = "; ".join(f"{name} {facts[name]} against {first.get(name)}" for name in differences)
            store.set("problem", f"rank {rank} against rank 0: {what}")
        if store.add("arrived", 1) == world_size:
            store.set("done", "")
        store.wait(["done"])
        problem = store.get("problem").decode() if store.check(["problem"]) else None
        # Rank 0 may host the store, so it stays until the others have their answer.
        if store.add("answered", 1) == world_size:
            store.set("over", "")
        if rank == 0:
            store.wait(["over"])
    except RuntimeError as error:
        raise DatasetError(
            f"not every rank made this loader ({error}): where one rank alone reads it, pass rank=0, world_size=1"
        ) from None
    return first, problem


class Distributed(Scheduled):
    def _group(self) -> tuple[int, int] | None:
        return group()

    def _check_agreement(self, facts: dict[str, Any]) -> None:
        if problem := compare_with_rank_0(facts)[1]:
            raise DatasetError(
                f"the ranks see different manifests or loader settings ({problem}): give every rank the same seed "
                "and settings, or save one manifest with `tiercache index` and open it on every rank"
            )

    @property
    def _divides_the_job(self) -> bool:
        """Whether it takes one rank's share of the job, and not a share that the user chose for another reason."""
        world_size = self.settled_schedule().order.ranks.world_size
        job_size = (group() or (0, world_size))[1]
        return world_size > 1 and job_size % world_size == 0  # with model parallelism it is a divisor
