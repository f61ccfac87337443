"""MDS and LitData against their own libraries, which write the files and read them too."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

import tiercache
from tests.datasets.helpers import everything
from tests.formats import chunk_samples as samples
from tests.formats.chunk_samples import assert_same, write_litdata, write_mds
from tests.samples import corpus, image_of

pytestmark = pytest.mark.usefixtures("node")

COUNT = 300  # more than a frame or an Arrow batch


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def mds_samples(folder):
    data = samples.streaming().LocalDataset(str(folder))
    return [data[n] for n in range(len(data))]


def litdata_samples(folder, **options):
    from litdata import StreamingDataset

    copy = shutil.copytree(folder, folder.with_name("copy"))  # it inflates chunks beside themselves
    return list(StreamingDataset(str(copy), **options))


@pytest.mark.parametrize("codec", [None, *samples.MDS_CODECS])
def test_mds(folder, tmp_path, codec):
    for directory, compression in ((folder, codec), (tmp_path / "plain", None)):
        written = (samples.mds_sample(n % 100) | {"thing": {n}} for n in range(COUNT))
        columns = samples.MDS_COLUMNS | {"thing": "pkl"}
        write_mds(directory, columns, written, compression=compression, size_limit=1 << 16, hashes=["sha1"])
    assert_same(everything(tiercache.dataset(folder, allow_pickle=True)), mds_samples(tmp_path / "plain"))


def test_mds_jpegs(folder):
    image = Image.open(io.BytesIO(image_of(0))).copy()
    columns = {"one": "jpeg", "listed": "list[jpeg]", "array": "jpeg_array"}
    write_mds(folder, columns, [{"one": image, "listed": [image] * 2, "array": [image_of(1), image_of(2)]}])
    assert_same(everything(tiercache.dataset(folder)), mds_samples(folder))


def test_the_mds_corpus():
    assert everything(tiercache.dataset(corpus("mds"))) == mds_samples(corpus("mds"))


@pytest.mark.parametrize("level", [None, "chunk", "sample", "batch"])
@pytest.mark.parametrize("kind", ["tree", "row"])
def test_litdata(folder, kind, level):
    import torch

    make = samples.row if kind == "row" else lambda n: samples.tree(n, torch.from_numpy)
    options = {"compression": "zstd", "compression_level": level} if level else {}
    write_litdata(folder, (make(n % 9) for n in range(COUNT)), chunk_size=280, **options)
    assert_same(everything(tiercache.dataset(folder)), litdata_samples(folder))


def test_litdata_keeps_its_order_beyond_ten_chunks(folder):
    write_litdata(folder, range(25))
    assert [sample["data"] for sample in everything(tiercache.dataset(folder))] == litdata_samples(folder)


def test_litdata_jpegs_are_their_files(folder, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(image_of(0))
    write_litdata(folder, [{"image": Image.open(path), "frames": [Image.open(path)] * 2}])
    assert everything(tiercache.dataset(folder)) == [{"image": image_of(0), "frames": [image_of(0)] * 2}]


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "compression_level": "chunk"}])
def test_litdata_tokens(folder, options):
    import torch
    from litdata import TokensLoader

    documents = (torch.from_numpy(samples.document(n).astype(np.int32)) for n in range(40))
    write_litdata(folder, documents, chunk_size=200, item_loader=TokensLoader(), **options)
    theirs = litdata_samples(folder, item_loader=TokensLoader(block_size=17))
    assert_same(everything(tiercache.dataset(folder, "litdata", seq_len=17)), [{"tokens": each} for each in theirs])


def test_litdata_encryption_is_refused(folder):
    from litdata.utilities.encryption import FernetEncryption

    write_litdata(folder, map(samples.pair, range(3)), encryption=FernetEncryption(password="test", level="chunk"))
    with pytest.raises(tiercache.DatasetError, match="encrypted"):
        tiercache.dataset(folder)
