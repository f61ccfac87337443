"""Lightning's own division among ranks is never made on top of a sampler's."""

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import RandomSampler

from tiercache import ConfigError
from tiercache_adapters.torch import PrefetchSampler, Sampler


def test_a_ranks_sampler_names_the_trainers_setting(files):
    with pytest.raises(ConfigError, match=r"Trainer\(use_distributed_sampler=False\)"):
        list(DistributedSamplerWrapper(Sampler(files, 5, rank=0, world_size=2), num_replicas=2, rank=0))


@pytest.mark.parametrize(
    "make", [lambda data: Sampler(data, 5, world_size=1), lambda data: PrefetchSampler(data, RandomSampler(data))]
)
def test_a_sampler_of_the_whole_gives_every_sample_once(files, make):
    seen = []
    for rank in (0, 1):
        torch.manual_seed(rank)
        seen += DistributedSamplerWrapper(make(files), num_replicas=2, rank=rank)
    assert sorted(seen) == list(range(50))
