"""Tar shards that are compressed whole."""

import bz2
import gzip
import lzma
import pickle

import pytest
import zstandard

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets
from tests.formats.shards import Inflations, epoch_of, put_compressed
from tests.samples import corpus, tar_of
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")


@pytest.mark.parametrize("options", [{}, {"samples_per_shard": 20}], ids=["at once", "lazily"])
@pytest.mark.parametrize(
    ("extension", "compress"),
    [
        (".tgz", gzip.compress),
        (".tar.zst", zstandard.compress),
        (".tar.bz2", bz2.compress),
        (".tar.xz", lambda data: lzma.compress(data, preset=0)),
    ],
)
def test_a_shard_is_fetched_and_inflated_once(store, prefix, monkeypatch, tmp_path, extension, compress, options):
    samples, stored_bytes = put_compressed(store, prefix, 4, 20, extension=extension, compress=compress)
    inflations = Inflations(monkeypatch, tmp_path / "count")
    with Loader(tiercache.dataset(prefix, **options), 16, shuffle=True) as loader:
        assert epoch_of(loader) == samples
        assert (fetched_bytes(store), inflations.take()) == (stored_bytes, 4)
        store.clear_log()
        assert epoch_of(loader) == samples
    assert (gets(store), inflations.take()) == ([], 0)


def test_plain_and_compressed_shards_together(store, prefix, tmp_path):
    samples, _ = put_compressed(store, prefix, 2, 10)
    store.put(prefix + "000a.tar", tar_of([("p.bin", b"plain"), ("q.bin", b"")]))
    samples[10:10] = [{"__key__": "p", "bin": b"plain"}, {"__key__": "q", "bin": b""}]
    data = tiercache.dataset(prefix)
    data.save(tmp_path / "saved")
    for copy in (data, pickle.loads(pickle.dumps(data)), tiercache.dataset(tmp_path / "saved")):
        assert everything(copy) == samples
    with Loader(
        tiercache.mix([(data.select(range(11)), 1), (data.select(range(11, 22)), 1)]), 4, shuffle=True
    ) as loader:
        assert epoch_of(loader) == sorted(samples, key=lambda sample: sample["__key__"])


def test_a_damaged_shard_is_named_or_skipped(store, prefix):
    samples, _ = put_compressed(store, prefix, 2, 10)
    store.put(prefix + "000a.tar.gz", gzip.compress(tar_of([("p.bin", b"cut")]))[:-9])
    with pytest.raises(tiercache.DatasetError, match=r"000a\.tar\.gz.*cut short at byte"):
        tiercache.dataset(prefix)
    with pytest.raises(tiercache.DatasetError, match=r"000a\.tar\.gz.*cut short at byte"):
        everything(tiercache.dataset(prefix, samples_per_shard=10))
    data = tiercache.dataset(prefix, on_error="skip")
    assert (everything(data), len(data.skipped)) == (samples, 1)


def test_the_corpus_reads_like_its_inflated_shards(store, prefix):
    shards = [path for path in corpus("webdataset").iterdir() if path.suffix == ".tgz"]
    assert shards
    for path in shards:
        store.put_many({prefix + "a.tgz": path.read_bytes(), prefix + "a.tar": gzip.decompress(path.read_bytes())})
        cache = tiercache.connect(metadata_ttl=0)
        assert everything(tiercache.dataset(prefix + "a.tgz", cache=cache)) == everything(
            tiercache.dataset(prefix + "a.tar", cache=cache)
        )
