"""Data that could be lost or misread without a word."""

import gzip

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import npy_of, put
from tests.formats.chunk_helpers import files_of
from tests.samples import tar_of

pytestmark = pytest.mark.usefixtures("node")

SHARD = tar_of([(f"{n:02}.bin", b"x" * 20_000) for n in range(40)])


@pytest.mark.parametrize(
    "damaged",
    [bytes(51_200), SHARD[:-50_000].ljust(len(SHARD), b"\0"), SHARD[:100_000].ljust(60 * 10_240, b"\0") + SHARD],
    ids=["all", "the end", "up to a record"],
)
def test_a_long_stretch_of_zeros_in_a_tar_is_damage(store, prefix, damaged):
    put(store, prefix, {"a.tar": SHARD, "b.tar": damaged})
    with pytest.raises(tiercache.DatasetError, match=r"b\.tar: it is damaged: bytes \d+ to \d+, after .*, are zeros"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (len(data), len(data.skipped)) == (40, 1)


@pytest.mark.parametrize("record_bytes", [40 * 512, 126 * 512, 4 << 20])
def test_a_tar_may_be_padded_to_large_records(store, prefix, record_bytes):
    put(store, prefix, {"a.tar": SHARD + bytes(-len(SHARD) % record_bytes)})
    assert len(tiercache.dataset(prefix)) == 40


def test_arrays_after_the_first_in_a_npy_file_are_reported(store, prefix, caplog):
    put(store, prefix, {"a.npy": npy_of(np.arange(8, dtype="u2")) * 2})
    assert len(tiercache.dataset(prefix, seq_len=4)) == 2
    assert "a.npy ends at byte 144 of 288" in caplog.text


@pytest.mark.parametrize(("name", "options"), [("a.npy", {"seq_len": 4}), ("a.tar", {})])
def test_a_damaged_first_header_is_named_with_its_offset(store, prefix, name, options):
    put(store, prefix, {name: b"<html>" * 200})
    with pytest.raises(tiercache.DatasetError, match=rf"{name}.* header at byte 0 is damaged"):
        tiercache.dataset(prefix, **options)


def test_compressed_bytes_are_not_taken_for_tokens(store, prefix):
    put(store, prefix, {"a.bin.gz": gzip.compress(bytes(80))})
    with pytest.raises(tiercache.DatasetError, match=r"a\.bin\.gz is compressed"):
        tiercache.dataset(prefix, dtype="uint8", seq_len=4)


@pytest.mark.parametrize(
    ("format", "objects", "stray"),
    [
        ("tokens", {"a.npy": npy_of(np.arange(4)), "a.csv.gz": b"notes"}, "b.npy.zst"),
        ("jsonl", {"a.jsonl": b"{}", "dataset_info.json": b"{}"}, "b.json"),
        ("imagefolder", {"cat/a.jpg": b"a", "cat/a.txt": b"notes"}, "cat/b.jp2"),
        ("mds", files_of("mds-zstd"), "more/shard.00000.mds.zstd"),
        ("litdata", files_of("litdata-chunk"), "chunk-1-0.zstd.bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_be_data_is_reported_when_it_is_left_out(store, prefix, caplog, format, objects, stray):
    put(store, prefix, objects | {stray: b"{}"})
    tiercache.dataset(prefix, format, **({"seq_len": 4} if format == "tokens" else {}))
    (warning,) = caplog.messages
    assert warning.startswith("tiercache: 1 objects")
    assert f"left out, first: {prefix}{stray}." in warning
