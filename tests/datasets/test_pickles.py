"""Pickles name only public modules, so they outlive a move of the private ones."""

import copy
import io
import pickle

import numpy as np
import PIL.Image
import pytest

import tiercache
from tiercache import decoders
from tiercache._datasets.concatenation import Concatenation


def copies_of(value):
    pickles = [pickle.dumps(value, protocol) for protocol in (2, pickle.HIGHEST_PROTOCOL)]
    assert not [each for each in pickles if b"tiercache._" in each]
    return [*map(pickle.loads, pickles), copy.copy(value), copy.deepcopy(value)]


def test_datasets_and_caches(node, store, prefix, tmp_path):
    for number in range(6):
        store.put(f"{prefix}{number}.bin", bytes([number]))
    cache = node.connect()
    data = tiercache.dataset(prefix, "files", cache=cache, job="pickled")
    mixed = tiercache.mix([(data.select([4, 0, 1]), 2), (data.select(slice(None, None, -2)), 1)])
    mixed.select(range(5)).save(tmp_path / "mix.tiercache")
    saved, joined = tiercache.dataset(tmp_path / "mix.tiercache", cache=cache), Concatenation([data, mixed], cache)
    for each in (data, data.select([]), mixed, saved, joined, joined.select([7, 1])):
        for other in copies_of(each):
            assert (other.fingerprint, list(other)) == (each.fingerprint, list(each))
    for other in copies_of(cache):
        assert other.read(f"{prefix}3.bin") == b"\3"
    info = cache.list(prefix)[0]
    assert copies_of(info) == [info] * 4


@pytest.mark.parametrize(
    "decoder",
    [
        *(getattr(decoders, name)() for name in decoders.__all__ if name != "Cached"),
        decoders.Cached(decoders.Json(), "labels"),
        decoders.Pad(decoders.Audio(16000, mono=True), length=8),
        decoders.Example({"image": decoders.Image(4), "mask": decoders.Image(4, mode="P")}),
    ],
    ids=repr,
)
def test_decoders(decoder):
    assert [repr(other) for other in copies_of(decoder)] == [repr(decoder)] * 4


def test_an_image_decoder_keeps_its_options():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    decoder = decoders.Image((8, 6), resize=10, max_side=20, mode="L", interpolation="bicubic")
    for other in copies_of(decoder):
        assert np.array_equal(other(file.getvalue()), decoder(file.getvalue()))
