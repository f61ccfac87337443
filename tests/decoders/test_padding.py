"""Ragged batches."""

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.decoders.test_values import noise, npy_of, sound_of
from tests.samples import tar_of
from tiercache import ConfigError, SampleError, decoders
from tiercache.decoders import Pad
from tiercache_adapters.torch import Loader


def batch_of(data, decode, **options):
    with Loader(data, len(data), decode=decode, **options) as loader:
        return next(iter(loader))


def padded(values, pad, **options):
    batch = batch_of([{"x": value} for value in values], {"x": pad}, **options)
    return batch["x"], batch["x_length"].tolist()


def test_a_shard_of_speech(node, store, prefix):
    lengths = [300, 100, 200]
    members = [
        (f"{n}.{extension}", data)
        for n, frames in enumerate(lengths)
        for extension, data in {
            "flac": sound_of(noise(frames, 2), format="FLAC"),
            "npy": npy_of(np.full((n + 1, 2), n + 1, np.float16)),
            "cls": b"%d\n" % n,
            "json": b'{"n": %d}' % n,
            "txt": b"a" * n,
        }.items()
    ]
    store.put(f"{prefix}a.tar", tar_of(members))
    decode = {"flac": Pad(decoders.Audio(16000)), "npy": Pad(decoders.Npy()), "txt": decoders.Text()}
    batch = batch_of(node.dataset(prefix), decode | {"cls": decoders.Json(), "json": decoders.Json()})
    assert (batch["flac"].shape, batch["flac"].dtype) == ((3, 2, 300), torch.float32)
    assert (batch["flac_length"].dtype, batch["flac_length"].tolist()) == (torch.int64, lengths)
    for row, frames in zip(batch["flac"], lengths, strict=True):
        assert np.array_equal(row, np.pad(noise(frames, 2).T / 32768, ((0, 0), (0, 300 - frames))))
    assert (batch["npy"].dtype, batch["npy"][..., 1].tolist()) == (torch.float16, [[1, 0, 0], [2, 2, 0], [3, 3, 3]])
    assert (batch["cls"].tolist(), batch["txt"]) == ([0, 1, 2], ["", "a", "aa"])
    assert batch["json"] == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_lists_with_empty_and_missing_ones():
    tensor, lengths = padded([[], [1, 2], None, np.array([3])], Pad(value=-100))
    assert (tensor.dtype, lengths) == (torch.int64, [0, 2, 0, 1])
    assert tensor.tolist() == [[-100, -100], [1, 2], [-100, -100], [3, -100]]
    assert padded([[], []], Pad())[0].shape == (2, 0)


def test_list_columns(node, tmp_path):
    table = pyarrow.table({"ids": [[1, 2, 3], None, [4]], "points": [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]})
    parquet.write_table(table, tmp_path / "a.parquet")
    batch = batch_of(node.dataset(tmp_path), {"ids": Pad(), "points": Pad()})
    assert (batch["ids"].tolist(), batch["ids_length"].tolist()) == ([[1, 2, 3], [0, 0, 0], [4, 0, 0]], [3, 0, 1])
    assert batch["points"].tolist() == [[[1, 2], [0, 0]], [[0, 0], [0, 0]], [[3, 4], [5, 6]]]


def test_a_fixed_length_pads_and_cuts():
    tensor, lengths = padded(["a", "abcd"], Pad(lambda text: list(text.encode()), length=3))
    assert (tensor.tolist(), lengths) == ([[97, 0, 0], [97, 98, 99]], [1, 3])


def test_another_axis():
    tensor, lengths = padded([np.ones((2, 1, 3)), np.ones((2, 4, 3))], Pad(axis=1))
    assert (tensor.shape, tensor.sum((1, 3)).tolist(), lengths) == ((2, 2, 4, 3), [[6, 0, 0, 0], [6] * 4], [1, 4])


def test_padding_follows_the_transform():
    tensor, lengths = padded([[1, 2, 3], [4, 5]], Pad(), transform=lambda sample: {"x": torch.tensor(sample["x"][1:])})
    assert (tensor.tolist(), lengths) == ([[2, 3], [5, 0]], [2, 1])


def test_a_skipped_sample_has_its_stand_in_s_length(node, store, prefix):
    store.put_many({f"{prefix}{n}": data for n, data in enumerate([b"[1]", b"[2, ", b"[3, 4]"])})
    batch = batch_of(node.dataset(prefix, "files"), {"data": Pad(decoders.Json())}, on_error="skip")
    assert (batch["data"].tolist(), batch["data_length"].tolist()) == ([[1, 0], [1, 0], [3, 4]], [1, 1, 2])
    assert batch["__valid__"].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("values", "pad", "message"),
    [
        ([b"ab"], Pad(), "cannot pad a bytes"),
        ([[[1], [2, 3]]], Pad(), "several lengths"),
        ([np.ones((1, 5)), np.ones((2, 6))], Pad(axis=-1), r"'x': its shapes \(\(1, 5\), \(2, 6\)\)"),
        ([[1]], Pad(axis=1), "no axis 1"),
        ([np.ones(1, np.uint16)], Pad(value=-100), "uint16 cannot hold the value -100"),
    ],
)
def test_what_cannot_be_padded_is_named(values, pad, message):
    with pytest.raises(SampleError, match=message):
        padded(values, pad)


def test_the_lengths_replace_no_field():
    with pytest.raises(SampleError, match="'x_length' already"):
        batch_of([{"x": [1], "x_length": 9}], {"x": Pad()})


def test_a_decoder_s_class_is_refused():
    with pytest.raises(ConfigError, match=r"decoders\.Json\(\)"):
        batch_of([{"x": b"1"}], {"x": decoders.Json})
