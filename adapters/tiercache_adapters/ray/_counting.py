"""The counting pass of `tiercache.sequences`, divided among a cluster's nodes."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiercache import Dataset, TiercacheError
from tiercache._base.arrayfile import Arrays
from tiercache._base.progress import progress
from tiercache._datasets.sequences import packed
from tiercache._datasets.text import counting
from tiercache._datasets.text.blocks import TokenBlocks
from tiercache._datasets.text.encoder import Encoder
from tiercache_adapters.ray._cluster import Parcel, live_nodes

_TASKS_A_NODE = 16


@ray.remote(num_cpus=0)  # type: ignore[untyped-decorator]
def _count_share(parcel: Parcel, plan: Arrays, encoder: Encoder, share: range) -> Arrays | TiercacheError:
    """An error is returned, since Ray would wrap one that is raised."""
    try:
        return counting.count(TokenBlocks(parcel.dataset, plan), encoder, share, shows_progress=False)
    except TiercacheError as error:
        return error


def _count(blocks: TokenBlocks, encoder: Encoder) -> Arrays:
    """Each node runs one task at a time, which uses all of its cores. It gets the same shares when it is run again."""
    if not ray.is_initialized():
        ray.init()
    ids = [node["NodeID"] for _, node in sorted(live_nodes().items())]
    shares = list(filter(None, counting.shares(blocks, _TASKS_A_NODE * len(ids))))
    arguments = Parcel.of(blocks.data), ray.put(blocks.store()), ray.put(encoder)
    running: dict[Any, int] = {}
    counts: dict[int, Arrays] = {}

    def start(number: int) -> None:
        if number < len(shares):
            place = NodeAffinitySchedulingStrategy(ids[number % len(ids)], soft=True)
            running[_count_share.options(scheduling_strategy=place).remote(*arguments, shares[number])] = number

    for number in range(len(ids)):
        start(number)
    with progress(f"counting the tokens of {blocks.name}", len(blocks.data), " documents") as bar:
        while running:
            task = ray.wait(list(running))[0][0]
            if isinstance(result := ray.get(task), TiercacheError):
                raise result  # other nodes finish their share, since `ray.cancel` can race, and end the driver
            counts[number := running.pop(task)] = result
            bar.update(len(result["lengths.short"]))
            start(number + len(ids))
    return counting.joined(counts[number] for number in range(len(shares)))


def sequences(
    data: Dataset,
    seq_len: int,
    *,
    tokenizer: Any = None,
    field: str | Callable[[dict[str, Any]], Any] | None = None,
    eos: int | str | None = None,
    whole: bool = False,
) -> Dataset:
    """Return what `tiercache.sequences` does, with its counting pass divided among the cluster's nodes.

    `data`, `seq_len`, `tokenizer`, `field`, `eos` and `whole` are as they are there. Save the result, so that no
    training node counts again. If it is interrupted, the next call counts only what is left.
    """
    return packed(data, seq_len, tokenizer, field, eos, whole, _count)
