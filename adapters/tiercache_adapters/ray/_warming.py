"""Filling every node's cache with the share that its tasks will read."""

from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiercache import ConfigError, StoreError, TiercacheError
from tiercache._base.units import parse_duration
from tiercache._client.warming import Work
from tiercache._loader.schedule import Schedule
from tiercache._order.ranks import Ranks
from tiercache._tools import warming
from tiercache_adapters.ray._cluster import Share, deal

_BATCH_SAMPLES = 4096
_SELECTED_SAMPLES = 1 << 22  # bounds the memory that indices take


def _warm_share(share: Share, pin_seconds: float) -> int:
    work: Work = []
    pieces = min(len(share.parts), 1 + int(np.diff(share.parts).sum()) // _SELECTED_SAMPLES)
    for parts in np.array_split(share.parts, pieces):
        data, _ = share.parcel.open(parts)
        work += warming.scheduled(data, Schedule(data, Ranks.given(0, 1), _BATCH_SAMPLES, False, 0, False), None)
    data.cache.client.require_daemon()
    outcome = data.cache.client.warm(work, pin_seconds=pin_seconds)
    if errors := outcome.errors:
        raise StoreError(f"{errors[0]}{f' (and {len(errors) - 1} more errors)' if errors[1:] else ''}")
    if outcome.absent_bytes:
        raise ConfigError(f"its share of {outcome.no_room} there, or add nodes")
    return outcome.total_bytes


@ray.remote(num_cpus=0)  # type: ignore[untyped-decorator]
def _try_to_warm(share: Share, pin_seconds: float) -> int | TiercacheError:
    """An error is returned, since Ray would wrap one that is raised."""
    try:
        return _warm_share(share, pin_seconds)
    except TiercacheError as error:
        return error


def warm(data: Any, *, pin: str | None = None, **options: Any) -> dict[str, int]:
    """Have every node fetch the share that `read` gives it, and wait. Returns the bytes cached, by Ray's node ID.

    `data` and `options` are as for `read`. `pin`, such as "12h", protects the data from eviction for that long.
    If a node fails, or lacks room, the others finish before the error is raised.
    """
    pin_seconds, shares = parse_duration(pin) if pin else 0.0, deal(data, options)
    tasks = [
        _try_to_warm.options(scheduling_strategy=NodeAffinitySchedulingStrategy(share.node_id, soft=False)).remote(
            share, pin_seconds
        )
        for share in shares
    ]
    ray.wait(tasks, num_returns=len(tasks))
    results = list(zip(shares, ray.get(tasks), strict=True))
    if failures := [(share, result) for share, result in results if isinstance(result, TiercacheError)]:
        share, error = failures[0]
        raise type(error)(f"cannot warm {len(failures)} of {len(shares)} nodes, first {share.node_name}: {error}")
    return {share.node_id: result for share, result in results}
