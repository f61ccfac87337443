"""torchdata's `StatefulDataLoader` resumes our samplers exactly."""

import io

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful

from tiercache_adapters.torch import PrefetchSampler, Sampler

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")

WRAPPED = {
    "random": RandomSampler,
    "seeded": lambda data: RandomSampler(data, generator=torch.Generator().manual_seed(torch.initial_seed())),
    "distributed": lambda data: DistributedSampler(data, 1, 0),
    "stateful random": stateful.RandomSampler,
    "stateful distributed": lambda data: stateful.StatefulDistributedSampler(data, 1, 0),
    "batches": lambda data: BatchSampler(WRAPPED["seeded"](data), 8, False),
    "stateful batches": lambda data: stateful.BatchSampler(stateful.RandomSampler(data), 8, False),
}


def loader_of(data, kind, workers, seed):
    torch.manual_seed(seed)
    sampler = Sampler(data, 8) if kind == "ours" else PrefetchSampler(data, WRAPPED[kind](data))
    options = {"batch_sampler": sampler} if "batches" in kind else {"sampler": sampler, "batch_size": 8}
    if workers:
        options |= {"num_workers": workers, "multiprocessing_context": "fork", "persistent_workers": kind == "ours"}
    return StatefulDataLoader(data, **options)


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in ("ours", *WRAPPED)), ("ours", 2), ("seeded", 2), ("distributed", 2)]
)
def test_a_resume_goes_on_as_the_unbroken_run_did(shards, kind, workers):
    def keys(loader, epoch, states=None):
        if "distributed" in kind:
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        made = []
        if states is not None:
            states.append(saved(loader))
        for batch in batches:
            made.append(batch["__key__"])
            if states is not None:
                states.append(saved(loader))
        return made

    loader, states = loader_of(shards, kind, workers, 0), []
    keys(loader, 0)
    second = keys(loader, 1, states)
    after = saved(loader)
    third = keys(loader, 2)
    assert sorted(key for batch in second for key in batch) == list(shards.keys)
    assert second != third
    is_own_order = kind != "random"  # its next epoch comes from torch's global generator, which is the user's to save
    for step in (0, 3, 7) if is_own_order else (3, 7):
        new = loader_of(shards, kind, workers, 1)
        new.load_state_dict(states[step])
        assert keys(new, 1) == second[step:], step
        if is_own_order and (step == 7 or not workers):
            assert keys(new, 2) == third, step
    new = loader_of(shards, kind, workers, 1)
    new.load_state_dict(after)
    made = keys(new, 2)
    assert made == third if is_own_order else len(made) == 7
