"""A format whose samples are known only once their block is decoded, here from two ranges of an object."""

import zlib

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets
from tests.formats.shards import content, epoch_of
from tests.samples import payload
from tiercache._base.ranges import ints
from tiercache._formats import registry
from tiercache._formats.base import Format
from tiercache._formats.blocks import Blocks, DerivedBlock
from tiercache._formats.common.blocked import BlockRecords
from tiercache._formats.manifest import Index
from tiercache._formats.reading import compression
from tiercache._order.layout import Layout
from tiercache_adapters.numpy import Loader

BLOCKS, ROWS, SLOT, UNWANTED = 24, 16, 90_000, 2000


class Halves(Format):
    """Each block is a padded zlib stream, cut in two by bytes that nobody wants."""

    name = "halves"
    decoded = None

    @classmethod
    def index(cls, job):
        starts = range(0, BLOCKS * (SLOT + UNWANTED), SLOT + UNWANTED)
        blocks = Blocks.of(
            DerivedBlock(0, ROWS, 4 * SLOT, [(at, 100), (at + 100 + UNWANTED, SLOT - 100)]) for at in starts
        )
        return Index(job.found.objects, blocks.counts(1), blocks.store())

    def __init__(self, manifest, client):
        super().__init__(manifest, client)
        self.derived = BlockRecords(client, manifest.table, Blocks.load(manifest.arrays), 1, self.decode)

    def decode(self, block, parts):
        self.decoded.append(block)
        raw = compression.inflate(b"".join(parts), "zlib")
        return self.derived.with_offsets(block, ints([20_000] * (len(raw) // 20_000)), [raw])

    def layout(self, whole_objects):
        return Layout(self.derived.blocks.samples, np.ones(BLOCKS, int), BLOCKS * SLOT)

    def decoded_bytes(self):
        return int(self.derived.blocks.sizes.sum())

    def locate(self, indices, run_ends, exact):
        return [self.derived.locate(self.derived.ranges(indices, None))]

    def load(self, indices, read):
        return {"__key__": [f"{index:04d}" for index in indices], "bin": self.derived.read_ragged(indices, read)}


def stored(samples):
    stream = zlib.compress(b"".join(sample["bin"] for sample in samples), 1).ljust(SLOT, b"\0")
    return stream[:100] + payload("unwanted", UNWANTED) + stream[100:]


@pytest.fixture
def samples(store, prefix, monkeypatch):
    monkeypatch.setattr(registry, "named", lambda name: Halves)
    monkeypatch.setitem(registry.FORMATS, "halves", registry.Entry("", chooses_by_name=False))
    monkeypatch.setattr(Halves, "decoded", [])
    samples = [{"__key__": f"{number:04d}", "bin": content(number, 20_000)} for number in range(BLOCKS * ROWS)]
    store.put(prefix + "a", b"".join(stored(samples[at : at + ROWS]) for at in range(0, len(samples), ROWS)))
    return samples


def test_a_sample_fetches_only_its_block_s_ranges(node, store, prefix, samples):
    data = tiercache.dataset(prefix, "halves")
    assert (data[20], data[21]) == (samples[20], samples[21])
    assert (fetched_bytes(store), Halves.decoded) == (SLOT, [1])
    assert everything(data) == samples
    assert sorted(Halves.decoded) == list(range(BLOCKS))


def test_a_cache_that_holds_only_the_stored_bytes_decodes_once_an_epoch(make_node, store, prefix, samples, monkeypatch):
    monkeypatch.setattr("tiercache._order.lanes._WINDOW_RUNS", 4)
    make_node(ram_limit="7MiB", disk_limit=0)
    data = tiercache.dataset(prefix, "halves")
    for seed in range(2):
        store.clear_log()
        Halves.decoded.clear()
        with Loader(data, 4, shuffle=True, seed=seed, steps=len(data) // 4) as loader:
            assert epoch_of(loader) == samples
        assert np.bincount(Halves.decoded).max() == 1
        assert gets(store) == [] if seed else fetched_bytes(store) <= BLOCKS * (SLOT + UNWANTED)


def test_a_block_with_too_few_samples_is_an_error(node, store, prefix, samples):
    store.put(prefix + "a", stored(samples[:ROWS]) + stored(samples[: ROWS - 1]) * (BLOCKS - 1))
    data = tiercache.dataset(prefix, "halves")
    with pytest.raises(tiercache.DatasetError, match=f"byte {SLOT + UNWANTED} of {prefix}a has 15 samples"):
        data[ROWS]
    assert data[0] == samples[0]
