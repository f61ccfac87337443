"""Accelerate and the Hugging Face `Trainer` get every sample once, on two real gloo ranks."""

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import tiercache
from tests.frameworks import accelerate_rank
from tests.frameworks.gloo import results_of_ranks
from tests.loader.helpers import eventually, fetched
from tests.samples import put_files
from tiercache_adapters.torch import Loader, PrefetchSampler, Sampler

ALL = list(range(64))


@pytest.fixture(scope="module")
def ranks(_node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    np.arange(256, dtype=np.int32).tofile(folder / "tokens.bin")
    return results_of_ranks(accelerate_rank, _node, folder, folder / "tokens.bin")


@pytest.mark.parametrize("configuration", accelerate_rank.CONFIGURATIONS)
@pytest.mark.parametrize("name", accelerate_rank.LOADERS)
def test_each_epoch_has_every_sample_once(ranks, configuration, name):
    first, second = (rank[configuration][name] for rank in ranks)
    for ours, theirs in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(ours + theirs) == ALL
    assert first["epochs"][0] != first["epochs"][1]
    assert first["length"] == second["length"] == (8 if configuration == "split" and name != "Loader" else 4)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("distributed", "write PrefetchSampler(data, RandomSampler(data))"),
        ("own list", "write PrefetchSampler(data, RandomSampler(data))"),
        ("own seed", "give every rank the same seed"),
        ("measured", "write Sampler(data, 16, rank=0, world_size=1)"),
        ("around a Loader", "write Loader(data, 8, rank=0, world_size=1)"),
    ],
)
def test_what_would_lose_samples_raises_on_every_rank(ranks, name, remedy):
    assert all(remedy in rank["refused"][name]["error"] for rank in ranks)


def test_a_dataset_around_a_whole_loader_has_every_sample_once(ranks):
    assert sorted(ranks[0]["whole Loader"] + ranks[1]["whole Loader"]) == ALL


def test_a_sampler_keeps_the_global_batches_of_plain_ddp(ranks):
    def global_batches(parts):
        return np.sort(np.hstack([np.reshape(part, (4, 8)) for part in parts])).tolist()

    prepared = global_batches(rank["default"]["Sampler"]["epochs"][0] for rank in ranks)
    assert prepared == global_batches(rank["plain"] for rank in ranks)


def test_gather_for_metrics_counts_each_sample_once(ranks):
    assert ranks[0]["evaluated"] == ranks[1]["evaluated"] == [list(range(53))] * 2


@pytest.mark.parametrize("name", ["Sampler", "random"])
def test_skipping_batches_resumes_an_epoch(ranks, name):
    assert all(rank["resumed"][name] == rank["default"][name]["epochs"][1][16:] for rank in ranks)


@pytest.mark.parametrize("name", ["Sampler", "random", "Loader"])
def test_the_trainer_sees_every_sample_once_and_resumes(ranks, name):
    (first, first_resumed), (second, second_resumed) = (rank["Trainer"][name] for rank in ranks)
    assert sorted(first[:32] + second[:32]) == sorted(first[32:] + second[32:]) == ALL
    assert first[:32] != first[32:]
    assert (first_resumed, second_resumed) == (first[48:], second[48:])


@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize("kind", ["Sampler", "indices", "batches"])
def test_a_rank_prefetches_its_own_share(node, store, prefix, kind, split_batches):
    put_files(store, prefix, 48, 10)
    data = tiercache.dataset(prefix, format="files")
    if kind == "batches":
        loader = DataLoader(data, batch_sampler=PrefetchSampler(data, BatchSampler(RandomSampler(data), 4, False)))
    elif kind == "indices":
        loader = DataLoader(data, 4, sampler=PrefetchSampler(data, RandomSampler(data)))
    else:  # unshuffled, so that what it plans of the next epoch is the same share
        loader = DataLoader(data, 4, sampler=Sampler(data, 4, shuffle=False, rank=1, world_size=2))
    batches = iter(prepare_data_loader(loader, num_processes=2, process_index=1, split_batches=split_batches))
    keys = next(batches)["__key__"]
    eventually(lambda: len(fetched(store, prefix)) >= 24)
    keys += [key for batch in batches for key in batch["__key__"]]
    assert sorted(fetched(store, prefix)) == sorted(prefix + key for key in keys)


def test_a_wrapped_sampler_resumes_an_epoch_on_one_process_too(windows):
    def prepared():
        sampler = PrefetchSampler(windows, RandomSampler(windows))
        return prepare_data_loader(
            DataLoader(range(len(windows)), 4, sampler=sampler), num_processes=1, process_index=0
        )

    unbroken, resumed = prepared(), prepared()
    first, second = ([batch.tolist() for batch in unbroken] for _ in range(2))
    resumed.set_epoch(1)
    assert [batch.tolist() for batch in skip_first_batches(resumed, 2)] == second[2:] != first[2:]


def test_generators_with_one_seed_keep_two_datasets_in_step(windows):
    def order(data, generator=None):
        sampler = PrefetchSampler(data, RandomSampler(data, generator=generator))
        loader = prepare_data_loader(DataLoader(range(20), 20, sampler=sampler), num_processes=1, process_index=0)
        return next(iter(loader)).tolist()

    first, second = windows.select(range(20)), windows.select(range(20, 40))
    assert order(first, torch.Generator().manual_seed(1)) == order(second, torch.Generator().manual_seed(1))
    assert order(first) != order(second)


def test_a_loader_given_as_the_dataset_names_the_line(windows):
    with pytest.raises(tiercache.ConfigError, match=r"huggingface\.Trainer"):
        next(iter(prepare_data_loader(DataLoader(Loader(windows, 4)), num_processes=2, process_index=0)))
