"""Grain's pipelines over the loader and over the source."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np
import pytest

import tiercache
from tests.frameworks.examples import run_example
from tests.loader.helpers import eventually, fetched
from tests.samples import payload, put_files, put_shards
from tiercache._loader.lookups import Lookup
from tiercache_adapters.grain import Loader, Source

ONE_THREAD = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def test_the_loaders_example(images_url):
    made = run_example("frameworks.md", "Grain", {"s3://bucket/train/": images_url})
    assert made["first"].shape == (8, 3, 32, 32)
    rest = list(made["batches"])
    made["batches"].set_state(made["state"])
    assert len(rest) == 9
    np.testing.assert_equal(list(made["batches"]), rest)


def test_the_sources_example_with_its_workers_fetches_each_image_once(images_url, store):
    made = run_example("frameworks.md", "Grain's own order and workers", {"s3://bucket/train/": images_url})
    assert made["count"] == 52
    assert len(fetched(store, images_url)) == 26


def test_an_iterator_resumes_from_every_step(windows):
    dataset = Loader(windows, 12, shuffle=True).to_dataset().map(lambda batch: batch["tokens"].tolist())
    list(dataset)
    iterator = iter(dataset)
    states, batches = [iterator.get_state()], []
    for batch in iterator:
        batches.append(batch)
        states.append(iterator.get_state())
    assert [state["epoch"] for state in states] == [1] * 6
    for step, state in enumerate(states):
        iterator = iter(dataset)
        iterator.set_state(state)
        assert list(iterator) == batches[step:]


def test_a_source_gives_the_orders_samples_also_when_pickled(node, store, prefix):
    keys = put_shards(store, prefix, [30, 7, 20], 100)
    order = grain.MapDataset.range(57).shuffle(seed=1).repeat(2)
    source = Source(tiercache.dataset(prefix), order)
    source[0]
    pickled = pickle.dumps(source)
    assert len(pickled) < 10_000
    samples = list(grain.MapDataset.source(pickle.loads(pickled)).to_iter_dataset())
    assert [(s["__key__"], s["bin"]) for s in samples] == [(keys[i], payload(keys[i], 100)) for i in order]


@pytest.mark.parametrize("stride", [1, 3, 100])
def test_a_long_order_is_read_in_blocks_by_a_worker_of_any_stride(windows, monkeypatch, stride):
    order = np.random.default_rng(2).integers(50, size=20_001)
    source, sizes, read = Source(windows, order), [], windows.__getitems__
    monkeypatch.setattr(windows, "__getitems__", lambda indices: sizes.append(len(indices)) or read(indices))
    positions = range(len(order))[::stride][-1300:]
    assert [source[position]["tokens"][0] for position in positions] == [4 * order[p] for p in positions]
    assert sum(sizes) == len(positions)
    assert len(sizes) < 40


def test_a_source_that_is_read_in_order_is_prefetched(node, store, prefix):
    put_files(store, prefix, 300, 100)
    order = grain.MapDataset.range(300).shuffle(seed=1).repeat()
    samples = iter(grain.MapDataset.source(Source(tiercache.dataset(prefix), order)).to_iter_dataset(ONE_THREAD))
    for _ in range(20):
        next(samples)
    eventually(lambda: len(fetched(store, prefix)) == 300)


def test_a_source_that_is_read_at_random_fetches_nothing_else(node, store, prefix):
    put_files(store, prefix, 300, 100)
    source = Source(tiercache.dataset(prefix), np.arange(100_000) % 300)
    positions = [number * 5_003 % 100_000 for number in range(40)]
    assert [source[position]["__key__"] for position in positions] == [f"{p % 300:05d}.dat" for p in positions]
    assert len(fetched(store, prefix)) == len({position % 300 for position in positions})


def test_grains_data_loader_resumes_on_the_dataset_opened_anew(windows, prefix):
    def iterator():
        data = tiercache.dataset(f"{prefix}tokens/", format="tokens", dtype="int32", seq_len=4)
        sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, num_epochs=1, seed=2)
        return iter(grain.DataLoader(data_source=Source(data), sampler=sampler))

    first, second = iterator(), iterator()
    seen = [next(first) for _ in range(20)]
    second.set_state(first.get_state())
    assert sorted(int(sample["tokens"][0]) for sample in seen + list(second)) == list(range(0, 200, 4))


def test_bad_arguments_are_named(windows):
    with pytest.raises(tiercache.ConfigError, match=r"pass a tiercache\.dataset"):
        Source("s3://bucket/train/")
    with pytest.raises(tiercache.ConfigError, match="order cannot be"):
        Source(windows, iter(range(3)))
    with pytest.raises(tiercache.ConfigError, match="no sample 50"):
        Source(windows, [50])[0]


def test_a_worker_reads_its_own_positions_and_fails_only_at_a_missing_one(node, store, prefix):
    files = put_files(store, prefix, 120, 100)
    source, keys = Source(tiercache.dataset(prefix, format="files")), list(files)
    store.delete(prefix + keys[100])
    assert [source[position]["data"] for position in range(1, 100, 3)] == [files[key] for key in keys[1:100:3]]
    with pytest.raises(tiercache.StoreError, match=keys[100]):
        source[100]
    assert source[103]["data"] == files[keys[103]]


def test_every_pass_over_a_source_reads_in_blocks(windows, monkeypatch):
    source, sizes, read = Source(windows), [], windows.__getitems__
    monkeypatch.setattr(windows, "__getitems__", lambda indices: sizes.append(len(indices)) or read(indices))
    for _ in range(2):
        sizes.clear()
        assert [source[position]["tokens"][0] for position in range(50)] == list(range(0, 200, 4))
        assert sum(sizes) == 50
        assert max(sizes) > 30


class Warm:
    """A source that has been read until the daemon found all of it in RAM, so that it looks samples up."""

    COUNT, SIZE = 600, 16_000

    def __init__(self, node, store, prefix, monkeypatch):
        self.node, self.files = node, list(put_files(store, prefix, self.COUNT, self.SIZE).items())
        self.order = np.random.default_rng(3).integers(self.COUNT, size=1_000_000)
        self.source, self.position, self.copies = Source(node.dataset(prefix, "files"), self.order), 0, []
        load = Lookup.load

        def watched(*arguments):
            self.copies.append((columns := load(*arguments)) is not None)
            return columns

        monkeypatch.setattr(Lookup, "load", watched)

    def check(self, position):
        sample = self.source[position]
        assert (sample["__key__"], sample["data"]) == self.files[self.order[position]]

    def read(self, count, stride=1, mapper=map):
        start, self.position = self.position, self.position + count * stride
        list(mapper(self.check, range(start, self.position, stride)))

    def settle(self, stride=1):
        while not self.copies:
            self.read(1, stride)


def test_a_warm_source_is_looked_up_at_any_stride_and_by_many_threads(make_node, store, prefix, monkeypatch):
    warm = Warm(make_node(disk_limit="0"), store, prefix, monkeypatch)
    warm.settle(6)
    for stride in (6, 3, 1):  # which changes in the middle of a lookup
        warm.copies.clear()
        warm.read(1500, stride)
        assert len(warm.copies) > 15
    with ThreadPoolExecutor(8) as threads:
        warm.read(3000, mapper=threads.map)
    assert all(warm.copies)


def test_samples_that_are_evicted_after_their_lookup_are_read_again_once(make_node, store, prefix, monkeypatch, cli):
    warm = Warm(make_node(ram_limit="64MiB", disk_limit="0"), store, prefix, monkeypatch)
    warm.settle()
    assert cli("evict", "--all").code == 0
    before = warm.node.stats()["served_bytes"]
    warm.read(900)
    after = warm.node.stats()["served_bytes"]
    assert warm.copies.count(False) == 14
    assert after["ram"] == before["ram"]
    assert after["origin"] > before["origin"]
    warm.read(1500)
