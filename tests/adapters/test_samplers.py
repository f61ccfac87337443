"""The stock `DataLoader`, with our samplers and `ImageFolder`."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Subset, random_split

from tests.loader.helpers import Own, eventually, fetched, indices
from tests.samples import image_of, payload, put_files
from tiercache import ConfigError, SampleError, StateError
from tiercache_adapters.torch import ImageFolder, Loader, PrefetchSampler, Sampler


@pytest.fixture(params=["ours", "ImageFolder", "own"])
def data(request, images, prefix):
    return {"ours": lambda _: images, "ImageFolder": ImageFolder, "own": Own}[request.param](f"{prefix}images/")


WRAPS = {
    "Sampler": lambda data: Sampler(data, 2),
    "indices": lambda data: PrefetchSampler(data, RandomSampler(data)),
    "batches": lambda data: PrefetchSampler(data, BatchSampler(RandomSampler(data), 2, False)),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_sampler_fetches_what_nobody_has_read_yet(data, store, prefix, wrap):
    sampler = WRAPS[wrap](data)
    items = iter(sampler)
    first = next(items)
    eventually(lambda: len(fetched(store, prefix)) == 26)
    order = np.ravel([first, *items]).tolist()
    assert sorted(order) == list(range(26))
    assert all(data[index] for index in order)
    assert len(fetched(store, prefix)) == 26
    assert store.totals()["head"] == 0


def test_the_loader_prefetches_for_any_dataset(data, store, prefix):
    with Loader(data, 1, collate=list) as loader:
        next(iter(loader))
        eventually(lambda: len(fetched(store, prefix)) == 26)


@pytest.mark.parametrize("reader", [Sampler, lambda data: Loader(data, 1, collate=list)], ids=["Sampler", "Loader"])
def test_a_split_prefetches_its_own_samples(data, images, store, prefix, reader):
    split = random_split(data, [20, 6])[0]
    part = Subset(split, torch.arange(5, 20))
    items = iter(reader(part))
    next(items)
    eventually(lambda: len(fetched(store, prefix)) >= 15)
    assert len(list(items)) == 14
    assert set(fetched(store, prefix)) == {f"{prefix}images/{images.keys[index]}" for index in split.indices[5:]}


def test_prefetch_sampler_takes_its_arguments_in_any_way(files):
    order = [3, 1, 2]
    for sampler in (
        PrefetchSampler(files, order),
        PrefetchSampler(order, files),
        PrefetchSampler(order, data=files),
        PrefetchSampler(files, sampler=order),
        PrefetchSampler(data=files, sampler=order),
    ):
        assert (len(sampler), list(sampler), list(sampler)) == (3, order, order)
    with pytest.raises(ConfigError, match=r"reads\(i\)"):
        PrefetchSampler([1, 2, 3], order)
    with pytest.raises(ConfigError, match="a dataset and a sampler"):
        PrefetchSampler(files)


def test_prefetch_sampler_yields_what_its_sampler_would(shards):
    plain, wrapped = DistributedSampler(shards, 2, 1), PrefetchSampler(shards, DistributedSampler(shards, 2, 1))
    for sampler in (plain, wrapped):
        sampler.set_epoch(3)
    assert list(wrapped) == list(plain)
    orders = []
    for sampler in (RandomSampler(shards), PrefetchSampler(shards, RandomSampler(shards))):
        torch.manual_seed(0)
        loader = DataLoader(shards, 8, sampler=sampler)
        orders.append([batch["__key__"] for _ in range(2) for batch in loader])
    assert orders[0] == orders[1]


def test_sampler_has_the_loaders_order(shards):
    options = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2}
    sampler, loader = Sampler(shards, 4, **options), Loader(shards, 4, **options)
    for _ in range(2):
        assert list(BatchSampler(sampler, 4, False)) == indices(loader)
    assert len(sampler) == len(list(sampler)) == 27


def test_set_epoch_leaves_a_pass_under_way_alone(shards):
    fresh, sampler = Sampler(shards, 4), Sampler(shards, 4)
    expected = [list(fresh) for _ in range(3)]
    items = iter(sampler)
    head = list(itertools.islice(items, 9))
    sampler.set_epoch(2)
    assert head + list(items) == expected[0]
    assert list(sampler) == expected[2]


@pytest.mark.parametrize("count", [0, 6, 8, 53])
def test_sampler_resumes_at_any_index(shards, count):
    fresh, sampler, new = (Sampler(shards, 4) for _ in range(3))
    expected = [*fresh, *fresh]
    list(itertools.islice(sampler, count))
    new.load_state_dict(sampler.state_dict())
    assert list(new) == (expected[count:53] or expected[53:])


def test_sampler_refuses_a_place_that_it_cannot_have(shards):
    sampler = Sampler(shards, 4)
    next(iter(sampler))
    with pytest.raises(StateError, match="within a batch"):
        Sampler(shards, 2, rank=0, world_size=2).load_state_dict(sampler.state_dict())
    with pytest.raises(StateError, match="damaged"):
        sampler.load_state_dict(sampler.state_dict() | {"offset": 4})
    with pytest.raises(StateError, match="PrefetchSampler"):
        PrefetchSampler(shards, [1]).load_state_dict(sampler.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_persistent_workers_read_each_object_once(files, store, prefix, method, workers):
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": method}
    loader = DataLoader(files, 8, sampler=Sampler(files, 8), **options)
    reference = Sampler(files, 8)
    for _ in range(2):
        batches = list(loader)
        keys = [key for batch in batches for key in batch["__key__"]]
        assert keys == [files.keys[index] for index in reference]
        assert [data for batch in batches for data in batch["data"]] == [payload(key, 100) for key in keys]
    assert len(fetched(store, prefix)) == 50


def test_a_second_epoch_through_a_sampler_counts_as_hits(make_node, store, prefix):
    put_files(store, prefix, 20, 100)
    node = make_node()
    data = node.dataset(prefix, format="files")
    loader = DataLoader(data, 4, sampler=Sampler(data, 4))
    assert len([*loader, *loader]) == 10
    assert node.stats()["served_bytes"] == {"ram": 2000, "disk": 0, "origin": 2000}


def test_image_folder_is_like_torchvisions(images, prefix):
    data = ImageFolder(root=f"{prefix}images", transform=np.array, target_transform=float)
    assert data.class_to_idx == {"class0": 0, "class1": 1, "class2": 2}
    assert data.targets == [0] * 9 + [1] * 9 + [2] * 8
    assert data.samples[9] == (f"{prefix}images/class1/001.jpg", 1)
    assert np.array_equal(data[9][0], Image.open(io.BytesIO(image_of(1))))
    stock = DataLoader(data, 8, sampler=Sampler(data, 8), num_workers=1, multiprocessing_context="fork")
    for theirs, ours in zip(stock, Loader(data, 8, shuffle=True), strict=True):
        assert all(map(torch.equal, theirs, ours))


def test_image_folder_names_a_bad_image(node, store, prefix):
    store.put(f"{prefix}a/bad.jpg", b"not an image")
    with pytest.raises(SampleError, match=r"a/bad\.jpg"):
        ImageFolder(prefix)[0]
