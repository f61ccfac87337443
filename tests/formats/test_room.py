"""Shuffles of blocks that the cache cannot hold together: they run with few repeated fetches, or are refused."""

import re

import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import tiercache
from tests.datasets.helpers import fetched_bytes, gets
from tests.formats.shards import put_compressed
from tests.formats.tables import parquet_of
from tests.samples import payload
from tiercache._base.units import KIB, MIB
from tiercache._formats.reading import derived
from tiercache._order.order import Order
from tiercache._order.ranks import Ranks
from tiercache._order.spans import run_spans
from tiercache_adapters.numpy import Loader
from tiercache_adapters.torch import Sampler

SMALL = {"ram_limit": "2MiB", "disk_limit": 0}


@pytest.fixture(autouse=True)
def _scaled_down(monkeypatch):
    """Row groups of 256 KiB stand for those of 32 MiB."""
    monkeypatch.setattr(derived, "OWN_BYTES", MIB)
    monkeypatch.setattr("tiercache._order.lanes._WINDOW_BYTES", MIB)
    monkeypatch.setattr("tiercache._loader.room.CHUNK_SAMPLES", 64)
    monkeypatch.setattr("tiercache._loader.planner.CHUNK_SAMPLES", 64)


def opened(store, prefix, repeats=1):
    """25 files of one row group each, which shrink to one in `repeats`. Also the bytes stored."""
    tables = [{"x": [payload((n, row), 8 * KIB // repeats) * repeats for row in range(32)]} for n in range(25)]
    files = {f"{prefix}{n:02d}.parquet": parquet_of(pa.table(table)) for n, table in enumerate(tables)}
    store.put_many(files)
    data = tiercache.dataset(prefix)
    store.clear_log()
    return data, sum(map(len, files.values()))


def epoch(data, batch_size=16, shuffle=True):
    with Loader(data, batch_size, shuffle=shuffle, steps=-(-len(data) // batch_size)) as loader:
        return [index for batch in loader for index in batch["__index__"].tolist()]


def test_the_room_that_a_refusal_names_is_enough(make_node, store, prefix):
    make_node(**SMALL)
    data, stored_bytes = opened(store, prefix)
    with pytest.raises(tiercache.ConfigError, match=rf"{prefix} is read from 1\d row groups") as caught:
        epoch(data)
    for other in (data.select(range(1, len(data))), tiercache.mix([(data, 1), (data.select(range(99)), 1)])):
        with pytest.raises(tiercache.ConfigError, match="use shuffle=True"):
            epoch(other, shuffle="full")
    with pytest.raises(tiercache.ConfigError, match="of room"):
        next(iter(DataLoader(data, 16, sampler=Sampler(data, 16, shuffle=True))))
    assert gets(store) == []
    make_node(**SMALL | {"disk_limit": re.search(r"TIERCACHE_DISK_LIMIT=(\S+)", str(caught.value))[1]})
    assert sorted(epoch(tiercache.dataset(prefix))) == list(range(len(data)))
    assert fetched_bytes(store) <= 1.5 * stored_bytes


@pytest.mark.slow
def test_an_order_that_needs_few_blocks_at_once_runs_in_the_same_cache(make_node, store, prefix):
    make_node(**SMALL)
    data, stored_bytes = opened(store, prefix)
    for options in ({"batch_size": 64, "shuffle": False}, {"batch_size": 6}):
        store.clear_log()
        assert len(epoch(data, **options)) == len(data)
        assert fetched_bytes(store) <= 1.5 * stored_bytes


@pytest.mark.slow
def test_blocks_that_fit_only_as_they_are_stored_are_not_fetched_again(make_node, store, prefix):
    make_node(**SMALL)
    data, stored_bytes = opened(store, prefix, repeats=8)
    assert sorted(epoch(data, 64)) == list(range(len(data)))
    assert fetched_bytes(store) <= 1.5 * stored_bytes


def test_compressed_shards_are_judged_too_but_never_for_a_missing_daemon(make_node, store, prefix, monkeypatch):
    node = make_node(**SMALL)
    put_compressed(store, prefix, 12, 80, size=4 * KIB)
    data = tiercache.dataset(prefix)
    monkeypatch.setattr(derived, "OWN_BYTES", 0)
    with pytest.raises(tiercache.ConfigError, match="12 row groups or compressed shards"):
        epoch(data, shuffle="full")
    node.stop()
    with Loader(tiercache.dataset(prefix, cache=node.connect(autostart=False)), 16, shuffle="full") as loader:
        assert len(next(iter(loader))["bin"]) == 16


@pytest.mark.parametrize(("shuffle", "batch_size"), [(False, 16), (True, 16), (True, 2)])
def test_spans_follow_the_order(node, store, prefix, shuffle, batch_size):
    order = Order(opened(store, prefix)[0].layout(False), batch_size, shuffle, 3, False, Ranks.given(0, 1))
    batches = [set((row // 32).tolist()) for block in order.blocks(0) for row in block.indices]
    spans = run_spans(order)
    assert spans.samples.sum() == 800
    for index, samples, first, last in zip(*spans[:4], strict=True):
        slack = (last - first) // samples + 2
        for step in (first, last):
            assert any(index // 32 in batch for batch in batches[max(0, step - slack) : step + slack + 1])
