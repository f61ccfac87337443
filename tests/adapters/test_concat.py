"""A `ConcatDataset` keeps batched reads and prefetch."""

import gzip
import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, Subset

import tiercache
from tests.adapters import folders
from tests.loader.helpers import Own, eventually, fetched, valid_indices
from tests.samples import put_files
from tiercache._client.client import Client
from tiercache_adapters.torch import ImageFolder, Loader, PrefetchSampler, Sampler

READERS = {
    "Sampler": lambda data: Sampler(data, 1),
    "PrefetchSampler": lambda data: PrefetchSampler(data, RandomSampler(data)),
    "Loader": lambda data: Loader(data, 1, shuffle=True, collate=list),
}


@pytest.fixture
def pair(node, store, prefix):
    return [ImageFolder(folders.put(store, f"{prefix}{name}/"), folders.number_of) for name in "ab"]


@pytest.fixture
def round_trips(monkeypatch):
    reads, real = [], Client.read
    monkeypatch.setattr(Client, "read", lambda self, *arguments: reads.append(1) or real(self, *arguments))
    return reads


@pytest.mark.parametrize("reader", READERS)
def test_nested_parts_of_any_kind_are_prefetched(pair, files, store, prefix, reader):
    put_files(store, f"{prefix}own/", 3)
    inner = Subset(pair[0] + pair[1], [1, 19, 12])
    data = ConcatDataset([inner, [7, 8], Own(f"{prefix}own/"), files.select([4])])
    items = iter(READERS[reader](data))
    next(items)
    eventually(lambda: len(fetched(store, prefix)) >= 7)
    assert len(list(items)) == 8
    keys = ["a/cat/10.PNG", "b/cat/z.png", "b/dog/é.png", "files/00004.dat", *(f"own/0000{n}.dat" for n in range(3))]
    assert sorted(fetched(store, prefix)) == [prefix + key for key in keys]


def test_a_data_loader_reads_each_part_once_a_batch(pair, files, round_trips):
    data = Subset(ConcatDataset([pair[0] + Subset(pair[1], [4, 2]), ["plain"], files]), [11, 0, 13, 12, 10, 9, 14])
    (batch,) = DataLoader(data, 7, collate_fn=list)
    assert len(round_trips) == 3
    assert batch == folders.pairs(data)


def test_random_transforms_draw_as_they_do_without_batched_reads(pair):
    for part in pair:
        part.transform = lambda _: torch.rand(()).item()
    data, order = pair[0] + pair[1], [0, 15, 3, 11]
    one_by_one = [data[index] for index in order]
    torch.manual_seed(0)
    assert data.__getitems__(order) == one_by_one


def test_subclasses_and_other_datasets_are_left_alone(pair):
    class Numbered(ConcatDataset):
        def __getitem__(self, index):
            return index

    assert next(iter(DataLoader(Numbered(pair), 3))).tolist() == [0, 1, 2]
    assert not hasattr(ConcatDataset([[1], [2]]), "__getitems__")
    data = ConcatDataset([folders.WithPaths(pair[0].root), pair[1]])
    assert data.__getitems__([1, 11]) == [(1, "10.PNG"), (1, 0)]


def test_the_loader_fetches_whole_shards_and_reads_whole_batches(shards, files, store, prefix, round_trips):
    data = ConcatDataset([shards, Subset(files, range(7))])
    batches = list(pickle.loads(pickle.dumps(Loader(data, 20, shuffle=True))))
    assert len(round_trips) <= 2 * len(batches)
    assert len(fetched(store, f"{prefix}files/")) == 7
    assert len(fetched(store, f"{prefix}shards/")) <= 8
    assert sorted(valid_indices(batches)) == list(range(60))
    for row, index in enumerate(batches[0]["__index__"].tolist()):
        assert all(batches[0][name][row] == value for name, value in data[index].items())


def test_a_sampler_fetches_whole_runs_of_tokens(tokens, store, prefix):
    items = iter(Sampler(ConcatDataset([tokens, tokens]), 8))
    next(items)
    eventually(lambda: sum(request.sent_bytes for request in store.log()) >= 80_000)
    assert len(fetched(store, prefix)) <= 5  # its 5,000 windows are five runs


def test_parts_that_are_decoded_whole_are_fetched_once(node, store, prefix):
    for part in (0, 1):
        lines = "".join(f'{{"id": {number}}}\n' for number in range(20 * part, 20 * part + 20))
        store.put(f"{prefix}{part}/a.jsonl.gz", gzip.compress(lines.encode()))
    data = ConcatDataset([tiercache.dataset(f"{prefix}{part}/") for part in (0, 1)])
    batches = list(Loader(data, 8, shuffle=True))
    assert all(batch["id"].tolist() == batch["__index__"].tolist() for batch in batches)
    assert sorted(valid_indices(batches)) == list(range(40))
    assert len(fetched(store, prefix)) == 2


def test_a_state_of_other_parts_is_refused(pair):
    with pytest.raises(tiercache.StateError, match="another dataset"):
        Sampler(ConcatDataset(pair), 4).load_state_dict(Sampler(ConcatDataset(pair[::-1]), 4).state_dict())
