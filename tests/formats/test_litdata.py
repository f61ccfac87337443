"""Chunks that LitData wrote."""

import struct

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats import chunk_samples as samples
from tests.formats.chunk_helpers import edited, files_of
from tests.formats.chunk_samples import COUNT, FIXTURES, assert_same
from tiercache import ConfigError, DatasetError
from tiercache._formats.chunks import leaves

pytestmark = pytest.mark.usefixtures("node")

PAIRS = [dict(zip("01", samples.pair(n), strict=True)) for n in range(COUNT)]
ARRAYED = list(map(samples.arrayed, range(COUNT)))
ZSTD = b"\x28\xb5\x2f\xfd"


def test_every_kind_of_leaf_gives_what_was_written():
    data, expected = tiercache.dataset(FIXTURES / "litdata-tree"), list(map(samples.tree, range(COUNT)))
    assert_same(everything(data), expected)
    assert_same([data[n] for n in range(COUNT)], expected)
    chosen = tiercache.dataset(FIXTURES / "litdata-tree", columns=["nested"])
    assert_same([chosen[1]], [{"nested": expected[1]["nested"]}])


@pytest.mark.parametrize("order", "<>")
def test_tensors_of_earlier_and_later_writers(order):
    raw = struct.pack(f"{order}4I", 0, 2, 1, 2) + np.float32([1, 2]).tobytes()
    assert leaves.decoder("tensor")(raw).tolist() == [[1, 2]]


@pytest.mark.parametrize(("level", "sign"), [("chunk", ZSTD), ("sample", ZSTD), ("batch", b"LDFZ01")])
def test_every_compression(level, sign):
    assert sign in next(iter(files_of(f"litdata-{level}").values()))
    assert_same(everything(tiercache.dataset(FIXTURES / f"litdata-{level}")), ARRAYED)


@pytest.mark.parametrize("name", ["plain", "misstated"])
def test_tuples_which_the_writer_leaves_uncompressed_whatever_its_index_says(name):
    assert everything(tiercache.dataset(FIXTURES / f"litdata-{name}")) == PAIRS


@pytest.mark.parametrize("says_types", [True, False])
def test_arrow_rows(store, prefix, says_types):
    files = files_of("litdata-rows")
    assert files["chunk-0-0.bin"].endswith(b"LDARW01\0")
    put(store, prefix, files if says_types else edited(files, lambda index: index["config"].pop("types")))
    assert_same(everything(tiercache.dataset(prefix)), map(samples.row, range(COUNT)))
    if says_types:
        chosen = tiercache.dataset(prefix, columns=["late", "id"])
        assert chosen.__getitems__([4, 0]) == [{"late": 1.5, "id": 4}, {"id": 0}]


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("batch", 8),
        ("batch", 20),
        ("batch", 30),
        ("batch", 44),
        ("batch", 88),
        ("sample", 24),
        ("rows", -10),
        ("rows", -18),
    ],
)
def test_a_damaged_packing_is_named_with_its_offset(store, prefix, name, at):
    files = files_of(f"litdata-{name}")
    chunk = bytearray(files["chunk-0-0.bin"])
    chunk[at] ^= 0x55
    put(store, prefix, files | {"chunk-0-0.bin": chunk})
    with pytest.raises(DatasetError, match=r"chunk-0-0.bin .*byte \d+"):
        tiercache.dataset(prefix)[0]


def test_token_chunks_give_documents_or_windows():
    documents = list(map(samples.document, range(COUNT)))
    assert_same(everything(tiercache.dataset(FIXTURES / "litdata-tokens")), [{"tokens": each} for each in documents])
    first, second = np.concatenate(documents[:3]), np.concatenate(documents[3:])
    windows = [{"tokens": each} for each in (first[:5], first[5:10], second[:5], second[5:10])]
    assert_same(everything(tiercache.dataset(FIXTURES / "litdata-tokens", "litdata", seq_len=5)), windows)
    row = tiercache.dataset(FIXTURES / "litdata-tokens", seq_len=5, eos=int(first[2]))[0]
    assert (row["input_ids"].tolist(), row["position_ids"].tolist()) == (first[:5].tolist(), [0, 1, 2, 0, 1])
    with pytest.raises(DatasetError, match="no chunk with 99 tokens"):
        tiercache.dataset(FIXTURES / "litdata-tokens", "litdata", seq_len=99)
    with pytest.raises(ConfigError, match="leave seq_len out"):
        tiercache.dataset(FIXTURES / "litdata-plain", "litdata", seq_len=5)


def test_pickles_are_refused_unless_allowed_or_left_out():
    with pytest.raises(DatasetError, match=r"column 'thing' .* is pickled.*allow_pickle=True"):
        tiercache.dataset(FIXTURES / "litdata-pickled")
    assert tiercache.dataset(FIXTURES / "litdata-pickled", columns=["id"])[1] == {"id": 1}
    assert tiercache.dataset(FIXTURES / "litdata-pickled", allow_pickle=True)[1] == samples.pickled(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encryption": {"algorithm": "fernet", "level": "sample"}}, "are encrypted"),
        ({"item_loader": "ParquetLoader"}, 'format="parquet"'),
        ({"compression": "lz9"}, "unknown compression 'lz9'"),
        ({"data_format": ["bytes", "mine"]}, "column '1' .* unknown encoding 'mine'"),
        ({"data_format": ["bytes"]}, "data_spec does not match"),
    ],
)
def test_an_index_that_cannot_be_followed(store, prefix, change, message):
    put(store, prefix, edited(files_of("litdata-plain"), lambda index: index["config"].update(change)))
    with pytest.raises(DatasetError, match=message):
        tiercache.dataset(prefix)


def test_early_writers_did_not_count_the_table(store, prefix):
    def uncounted(index):
        for chunk in index["chunks"]:
            chunk["chunk_bytes"] -= 8 + 4 * chunk["chunk_size"]

    for packing in ("plain", "chunk"):
        put(store, f"{prefix}{packing}/", edited(files_of(f"litdata-{packing}"), uncounted))
    assert_same(everything(tiercache.dataset(prefix)), ARRAYED + PAIRS)
