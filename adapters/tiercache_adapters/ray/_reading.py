"""The datasource. Ray gives all tasks of one read the same placement, so each node has a read of its own."""

import functools
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiercache._base.extras import require
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.units import GIB, MIB
from tiercache_adapters.numpy import Loader
from tiercache_adapters.ray._cluster import Parcel, Share, deal

_BATCH_BYTES = 16 * MIB
_BATCH_SAMPLES = 4096
_TASK_BYTES = 128 * MIB

_arrow = require("pyarrow", "ray")
_seeds = random.Random()


def _column(values: list[Any]) -> Any:
    """Build an Arrow column of `bytes` in one copy. Arrow's own conversion takes over twice as long."""
    if not all(isinstance(value, bytes) for value in values):
        return values
    offsets = starts_of(ints([len(value) for value in values]))
    if offsets[-1] >= 2 * GIB:
        return values
    buffers = [None, _arrow.py_buffer(offsets.astype(np.int32)), _arrow.py_buffer(b"".join(values))]
    return _arrow.Array.from_buffers(_arrow.binary(), len(values), buffers)


def _columns(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Turn samples into columns, and leave arrays of different shapes to Ray, which can hold them."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: _column([sample.get(name) for sample in samples]) for name in names}


def _blocks(parcel: Parcel, parts: Ints, batch_size: int, seed: int) -> Iterator[Any]:
    data, indices = parcel.open(parts)
    steps = -(-len(indices) // batch_size)
    with Loader(data, batch_size, seed=seed, steps=steps, collate=_columns, rank=0, world_size=1) as loader:
        for batch in loader:
            del batch["__valid__"]
            yield BlockAccessor.batch_to_block(batch | {"__index__": indices[batch["__index__"]]})


class TiercacheDatasource(ray.data.Datasource):  # type: ignore[misc]
    """One node's share. Any node can run its tasks, through its own daemon."""

    def __init__(self, share: Share) -> None:
        super().__init__()
        self._share = share
        self.tasks = min(len(share.parts), max(1, share.cpus, self.estimate_inmemory_data_size() // _TASK_BYTES))

    def _metadata(self, parts: Ints) -> Any:
        samples = int(np.diff(parts).sum())
        size_bytes = int(samples * self._share.sample_bytes)
        return BlockMetadata(num_rows=samples, size_bytes=size_bytes, input_files=None, exec_stats=None)

    def estimate_inmemory_data_size(self) -> int:
        return int(self._metadata(self._share.parts).size_bytes)

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_: Any) -> list[Any]:
        share = self._share
        batch_size = max(1, min(_BATCH_SAMPLES, int(_BATCH_BYTES / max(1, share.sample_bytes))))

        def reading(parts: Ints) -> Any:
            """Ray asks for tasks at each execution, so each has other random clips, and a retry the same."""
            blocks = functools.partial(_blocks, share.parcel, parts, batch_size, _seeds.getrandbits(32))
            return functools.update_wrapper(blocks, _blocks)

        return [
            ray.data.ReadTask(
                reading(parts),
                self._metadata(parts),
                per_task_row_limit=per_task_row_limit,
            )
            for parts in np.array_split(share.parts, min(parallelism, len(share.parts)))
        ]


def _read_share(share: Share) -> Any:
    source = TiercacheDatasource(share)
    placement = {"scheduling_strategy": NodeAffinitySchedulingStrategy(share.node_id, soft=True)}
    with warnings.catch_warnings():  # Ray's named parameters have no soft affinity
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return ray.data.read_datasource(source, override_num_blocks=source.tasks, ray_remote_args=placement)


def read(data: Any, **options: Any) -> Any:
    """Return a `ray.data.Dataset` with a row for each sample, and its `__index__`, in no set order.

    `data` is a `tiercache.Dataset`, or else it and `options` are given to `tiercache.dataset`.
    Each task waits for the node that holds its samples, and runs on another only if that one has gone.
    """
    first, *others = [_read_share(share) for share in deal(data, options)] or [ray.data.from_items([])]
    return first.union(*others) if others else first
