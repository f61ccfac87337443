"""Ranks from `torch.distributed`."""

import itertools
import json
from typing import Any

import torch.distributed as dist

from tiercache._data.loading.scheduled import Scheduled
from tiercache.errors import DatasetError

_checks = itertools.count()


class Distributed(Scheduled):
    def _group(self) -> tuple[int, int] | None:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None

    def _check_agreement(self, facts: dict[str, Any]) -> None:
        """Ranks meet in the group's key-value store, since a collective would need a GPU under NCCL."""
        rank, world_size = dist.get_rank(), dist.get_world_size()
        if world_size == 1:
            return
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore(f"tiercache/{next(_checks)}", c10d._get_default_store())
        if rank == 0:
            store.set("facts", json.dumps(facts))
        try:
            first = json.loads(store.get("facts"))
            if differences := [name for name in facts if facts[name] != first.get(name)]:
                what = "; ".join(f"{name} {facts[name]} against {first.get(name)}" for name in differences)
                store.set("problem", f"rank {rank} and rank 0 see different manifests or loader settings ({what})")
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
        if problem:
            raise DatasetError(f"{problem}: save one manifest with `tiercache index`, and open it on every rank")
