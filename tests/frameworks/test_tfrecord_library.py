"""The TFRecord reader, against TensorFlow's own writer and reader."""

import pytest

import tiercache
from tests.datasets.helpers import everything
from tests.formats.records import flipped
from tests.samples import corpus, payload

pytestmark = pytest.mark.usefixtures("node")

PAYLOADS = [payload(number, size) for number, size in enumerate([10, 0, 1, 70_000, 300_000, 5] * 3)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def ours(url):
    return [sample["data"] for sample in everything(tiercache.dataset(url))]


def theirs(tf, path, compression=""):
    return list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())


def write(tf, path, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for data in PAYLOADS:
            writer.write(data)
    return path.read_bytes()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_what_tensorflow_writes(tf, store, prefix, tmp_path, compression):
    store.put(prefix + "train-00000-of-00001", write(tf, tmp_path / "shard", compression))
    assert ours(prefix) == theirs(tf, tmp_path / "shard", compression) == PAYLOADS


@pytest.mark.parametrize("name", ["example.tfrecord", "sequence_example.tfrecord"])
def test_the_corpus(tf, name):
    assert ours(corpus("tfrecord") / name) == theirs(tf, corpus("tfrecord") / name)


@pytest.mark.parametrize("at", [0, 9, 15, 23, 1000], ids=["length", "its-crc", "payload", "its-own-crc", "later"])
def test_both_refuse_the_same_damage(tf, store, prefix, tmp_path, at):
    damaged = flipped(write(tf, tmp_path / "shard"), at)
    (tmp_path / "shard").write_bytes(damaged)
    store.put(prefix + "a.tfrecord", damaged)
    with pytest.raises(tf.errors.DataLossError):
        theirs(tf, tmp_path / "shard")
    with pytest.raises(tiercache.DatasetError, match=r"a\.tfrecord.* at byte"):
        ours(prefix)
