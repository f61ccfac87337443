"""MDS shards that MosaicML Streaming wrote."""

import numpy as np
import pytest
import torch

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats import chunk_samples as samples
from tests.formats.chunk_helpers import edited, files_of
from tests.formats.chunk_samples import COUNT, FIXTURES, assert_same
from tests.samples import corpus
from tiercache import DatasetError, decoders
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def test_every_encoding_gives_what_was_written():
    data, expected = tiercache.dataset(FIXTURES / "mds-all"), list(map(samples.mds_sample, range(COUNT)))
    assert_same(everything(data), expected)
    assert_same([data[n] for n in range(COUNT)], expected)
    assert_same(data.__getitems__([0, 3, 0]), [expected[0], expected[3], expected[0]])


def test_batches_keep_their_types_and_images_decode():
    data = tiercache.dataset(FIXTURES / "mds-all", "mds", columns=["fixed", "int16", "pil", "png", "str"])
    with Loader(data, COUNT, decode=dict.fromkeys(("pil", "png"), decoders.Image(2))) as loader:
        (batch,) = loader
    assert (batch["fixed"].dtype, batch["fixed"].shape) == (torch.float32, (COUNT, 2, 3))
    assert (batch["int16"].dtype, batch["int16"].tolist()) == (torch.int16, [1, 2, 3, 4, 5])
    assert np.array_equal(batch["pil"], batch["png"])
    assert batch["str"][1] == "é漢"


@pytest.mark.parametrize("codec", ["plain", "zstd", "gz", "bz2", "br", "snappy"])
def test_every_compression(store, prefix, codec):
    files = files_of(f"mds-{codec}")
    put(store, prefix + "whole/", files)
    assert everything(tiercache.dataset(prefix + "whole/")) == list(map(samples.simple, range(COUNT)))
    key = list(files)[-1]
    put(store, prefix + "zeros/", files | {key: bytes(len(files[key]))})
    with pytest.raises(DatasetError, match=key):
        everything(tiercache.dataset(prefix + "zeros/"))


def test_shards_that_were_inflated_beside_their_index_serve_instead(store, prefix):
    files = edited(
        files_of("mds-plain"),
        lambda index: index["shards"][0].update(compression="zstd", zip_data={"basename": "gone.zstd", "bytes": 9}),
    )
    put(store, prefix, files)
    assert everything(tiercache.dataset(prefix)) == list(map(samples.simple, range(COUNT)))


def test_folders_with_different_columns_and_compressions(store, prefix):
    put(store, prefix + "a/", files_of("mds-gz"))
    put(store, prefix + "b/", files_of("mds-pickled"))
    data = tiercache.dataset(prefix, allow_pickle=True)
    assert data.__getitems__([6, 1, 7]) == [samples.pickled(1), samples.simple(1), samples.pickled(2)]


def test_pickles_are_refused_unless_allowed_or_left_out():
    with pytest.raises(DatasetError, match=r"column 'thing' .* is pickled.*allow_pickle=True"):
        tiercache.dataset(FIXTURES / "mds-pickled")
    assert tiercache.dataset(FIXTURES / "mds-pickled", columns=["id"])[1] == {"id": 1}
    assert tiercache.dataset(FIXTURES / "mds-pickled", allow_pickle=True)[1] == samples.pickled(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"column_encodings": ["float64", "str"]}, r"columns id \(int\), text \(str\), but its index.json says"),
        ({"column_encodings": ["int", "mine"]}, "column 'text' .* unknown encoding 'mine'"),
        ({"column_sizes": [8]}, "one size for each column"),
        ({"format": "csv"}, "csv shards, not MDS"),
    ],
)
def test_an_index_that_cannot_be_followed(store, prefix, change, message):
    put(store, prefix, edited(files_of("mds-plain"), lambda index: index["shards"][0].update(change)))
    with pytest.raises(DatasetError, match=message):
        tiercache.dataset(prefix)


def test_a_value_that_cannot_be_decoded_names_its_column(store, prefix):
    put(store, prefix, {key: data.replace(b"word", b"\xfford") for key, data in files_of("mds-plain").items()})
    with pytest.raises(DatasetError, match=r"shard.00000.mds at byte \d+ is damaged: its column 'text'"):
        everything(tiercache.dataset(prefix))


def test_the_corpus_follows_its_merged_index():
    root = corpus("mds")
    merged, inner = (
        everything(tiercache.dataset(folder)) for folder in (root, [root / "25", root / "26", root / "27"])
    )
    assert [sample.keys() for sample in merged] == [{"dept", "id"}] * 5
    assert merged == inner[2:] + inner[:2]
    for folder, part in (("26", merged[:3]), ("25", merged[3:])):
        assert all(
            (each["dept"] + each["id"]).encode() in (root / folder / "shard.00000.mds").read_bytes() for each in part
        )
    with pytest.raises(DatasetError, match="has no mds samples"):
        tiercache.dataset(root / "27", "mds")
