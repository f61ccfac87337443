import gzip
import itertools
import tarfile

import pytest
import webdataset
import zstandard
from torch.utils.data import DataLoader

import tiercache
from tests.frameworks.examples import run_example
from tests.samples import payload, put_shards, tar_of
from tiercache_adapters.webdataset import WebDataset


@pytest.fixture
def keys(store, node, prefix):
    return put_shards(store, prefix, [5, 3, 4, 6])


@pytest.fixture
def pattern(prefix):
    return prefix + "shard-{0000..0003}.tar"


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


def test_the_examples(keys, prefix):
    urls = {"s3://bucket/train/": prefix}
    samples = run_example("integrations.md", "WebDataset", urls)["samples"]
    assert sorted(samples) == [(key, int(key[1:5])) for key in keys]
    assert [key for key, _ in run_example("integrations.md", "In a DataPipeline", urls)["pipeline"]] == keys


def test_large_shards_are_fetched_once_with_no_index(store, node, prefix, pattern):
    keys = put_shards(store, prefix, [40, 1, 1, 40], size=100_000)
    data = WebDataset(pattern, shardshuffle=False)
    assert [(sample["__key__"], sample["bin"]) for sample in data] == [(key, payload(key, 100_000)) for key in keys]
    assert store.totals()["bytes"] == sum(info.size for info in node.connect().list(prefix))
    assert store.totals()["get"] < 20
    store.clear_log()
    assert keys_of(data) == keys
    assert store.totals()["get"] == 0


def test_shuffling_is_webdatasets_own(keys, pattern, node, tmp_path):
    for info in node.connect().list(pattern.partition("{")[0]):
        (tmp_path / info.key.rpartition("/")[2]).write_bytes(node.connect().read(info.url))
    options = {"shardshuffle": 10, "detshuffle": True, "seed": 3}
    ours, theirs = (
        WebDataset(pattern, **options),
        webdataset.WebDataset(f"{tmp_path}/{pattern.rpartition('/')[2]}", **options),
    )
    epochs = [keys_of(ours) for _ in range(3)]
    assert epochs == [keys_of(theirs) for _ in range(3)]
    assert len(set(map(tuple, epochs))) > 1


def test_resampling(keys, pattern):
    drawn = keys_of(itertools.islice(WebDataset(pattern, resampled=True, shardshuffle=False), 100))
    assert len(drawn) == 100
    assert set(drawn) <= set(keys)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers(store, keys, pattern, method, workers):
    data = WebDataset(pattern, shardshuffle=10)
    assert sorted(keys_of(data)) == keys
    store.clear_log()
    assert sorted(keys_of(DataLoader(data, None, num_workers=workers, multiprocessing_context=method))) == keys
    assert sorted(keys_of(data)) == keys
    assert store.totals()["get"] == 0


def test_a_prefix_with_clutter_and_a_compressed_shard(store, keys, prefix):
    more = {"z.tar.gz": gzip.compress(tar_of([("z.bin", b"z")])), "._z.tar": b"junk", "_SUCCESS": b""}
    store.put_many({prefix + key: data for key, data in more.items()})
    assert keys_of(WebDataset(prefix, shardshuffle=False)) == [*keys, "z"]


def test_a_prefix_loses_no_shard_for_its_compression(store, keys, prefix):
    store.put(prefix + "z.tar.zst", zstandard.compress(tar_of([("z.bin", b"z")])))
    data = WebDataset(prefix, shardshuffle=False)
    if "zst" in tarfile.TarFile.OPEN_METH:
        assert keys_of(data) == [*keys, "z"]
    else:
        with pytest.raises(tarfile.ReadError, match=r"z\.tar\.zst"):
            list(data)


def test_a_missing_shard_goes_to_the_handler(keys, prefix):
    urls = [prefix + "absent.tar", prefix + "shard-0000.tar"]
    with pytest.raises(tiercache.NotFoundError, match=r"absent\.tar"):
        list(WebDataset(urls, shardshuffle=False))
    assert keys_of(WebDataset(urls, webdataset.ignore_and_continue, shardshuffle=False)) == keys[:5]


def test_bad_input(store, node, prefix, tmp_path):
    store.put(prefix + "notes.txt", b"no shard")
    with pytest.raises(tiercache.NotFoundError, match="no tar shards"):
        WebDataset(prefix, shardshuffle=False)
    with pytest.raises(tiercache.ConfigError, match="cache_dir"):
        WebDataset(prefix + "a.tar", shardshuffle=False, cache_dir=str(tmp_path))
    with pytest.raises(tiercache.ConfigError, match="not an object URL"):
        list(WebDataset("pipe:cat a.tar", shardshuffle=False))
