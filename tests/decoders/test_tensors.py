"""Samples that are `.npz`, safetensors and `.pt` files."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import tiercache
from tests.formats.records import flipped, zip_of
from tests.formats.shards import tar_of
from tests.frameworks.examples import run_example
from tiercache import ConfigError, SampleError
from tiercache._formats.reading import compression
from tiercache.decoders import Npy, Npz, Pad, Pt, Safetensors
from tiercache_adapters.numpy import Loader

ARRAYS = {
    "image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
    "half": np.array([0.5, -np.inf], np.float16),
    "flags": np.array([True, False]),
    "label": np.array(2**40),
    "none": np.zeros((0, 3), np.float32),
}


def written(save, *arguments, **options):
    save(*arguments, file := io.BytesIO(), **options)
    return file.getvalue()


def npz_of(arrays, save=np.savez_compressed):
    return written(lambda file: save(file, **arrays))


def tensors_of(arrays):
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


WRITERS = {
    "npz": (Npz, npz_of),
    "stored npz": (Npz, lambda arrays: npz_of(arrays, np.savez)),
    "safetensors": (Safetensors, lambda arrays: safetensors.torch.save(tensors_of(arrays))),
    "pt": (Pt, lambda arrays: written(torch.save, tensors_of(arrays))),
    "old pt": (Pt, lambda arrays: written(torch.save, tensors_of(arrays), _use_new_zipfile_serialization=False)),
}
each_kind = pytest.mark.parametrize(("decoder", "write"), WRITERS.values(), ids=WRITERS)


@each_kind
def test_arrays_keep_their_values_and_collate_by_name(decoder, write):
    data = write(ARRAYS)
    np.testing.assert_equal(decoded := dict(pickle.loads(pickle.dumps(decoder()))(data)), ARRAYS)
    assert all((array.dtype, array.shape) == (ARRAYS[n].dtype, ARRAYS[n].shape) for n, array in decoded.items())
    assert decoded["image"].flags.writeable
    samples = [{"all": data, "one": write({"ids": np.arange(length)})} for length in (1, 3)]
    (batch,) = Loader(samples, 2, decode={"all": decoder(), "one": Pad(decoder("ids"), value=-1)})
    assert (batch["all"]["image"].shape, batch["all"]["label"].tolist()) == ((2, 2, 3, 4), [2**40] * 2)
    assert batch["one"].tolist() == [[0, -1, -1], [0, 1, 2]]
    with pytest.raises(SampleError, match=r"no array 'imag', only .*image"):
        decoder("imag")(data)


@each_kind
def test_a_cut_file_is_an_error_and_another_kind_names_its_decoder(decoder, write):
    data = write(ARRAYS)
    for length in (0, 3, 40, len(data) // 2, len(data) - 1):
        with pytest.raises(SampleError):
            decoder()(data[:length])
    for other in {Npy, Npz, Pt, Safetensors} - {decoder}:
        with pytest.raises(SampleError, match=rf"use decoders\.{decoder.__name__}\(\)"):
            other()(data)


@pytest.mark.parametrize("kind", ["stored npz", "pt"])
def test_a_changed_bit_fails_its_checksum(kind):
    decoder, write = WRITERS[kind]
    data = write(ARRAYS)
    with pytest.raises(SampleError, match="damaged"):
        decoder()(flipped(data, data.index(ARRAYS["image"].tobytes())))


@pytest.mark.parametrize("kind", ["safetensors", "pt"])
def test_bfloat16_becomes_float32_exactly(kind):
    decoder, write = WRITERS[kind]
    tensor = torch.tensor([[1.5, -3e38], [1e-30, 0.1]], dtype=torch.bfloat16)
    array = decoder("x")(write({"x": tensor}))
    assert (array.dtype, array.tolist()) == (np.float32, tensor.tolist())


def test_a_pt_file_may_hold_one_tensor_or_nested_values():
    weights = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    assert Pt()(written(torch.save, weights.T)).tolist() == [[0, 3], [1, 4], [2, 5]]
    value = Pt()(written(torch.save, {"pair": (weights, 7), "notes": {"text": "é", "gap": None}}))
    assert (type(value["pair"][0]), value["pair"][1], value["notes"]) == (np.ndarray, 7, {"text": "é", "gap": None})


class Touching:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickled_code_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    thing = Touching(tmp_path / "ran")
    archive = npz_of({"x": np.ones(1), "meta": np.array([thing], object)})
    old = written(torch.save, thing, _use_new_zipfile_serialization=False)
    for decoder, data in ((Npz(), archive), (Pt(), written(torch.save, {"x": thing})), (Pt(), old)):
        with pytest.raises(SampleError, match="could run any code"):
            decoder(data)
    with pytest.raises(SampleError, match=r"not a \.pt file"):
        Pt()(pickle.dumps(thing))
    assert Npz("x")(archive).tolist() == [1]
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(ConfigError, match=r"install torch 2\.10"):
        Pt()


def test_what_decodes_past_the_limit_is_refused(monkeypatch):
    with pytest.raises(SampleError, match=r"more than 1.* GiB"):
        Pt()(written(torch.save, torch.zeros(1).expand(1 << 40)))
    monkeypatch.setattr(compression, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    doubled = []
    for _ in range(60):
        doubled = [doubled, doubled]
    zeros = np.zeros(1 << 21, np.uint8)
    with zipfile.ZipFile(io.BytesIO(written(torch.save, torch.from_numpy(zeros)))) as saved:
        deflated = zip_of([(name, saved.read(name)) for name in saved.namelist()], zipfile.ZIP_DEFLATED)
    for decoder, data in ((Npz(), npz_of({"x": zeros})), (Pt(), deflated), (Pt(), written(torch.save, doubled))):
        with pytest.raises(SampleError, match="the limit for a file of"):
            decoder(data)


def test_the_documented_example_runs(node, store, prefix):
    def members(n):
        yield f"{n}.npz", npz_of({"boxes": np.ones((n + 1, 4), np.float32)})
        yield f"{n}.safetensors", safetensors.torch.save({"latent": torch.full((4, 8, 8), n, dtype=torch.bfloat16)})
        yield f"{n}.pt", written(torch.save, torch.full((16,), n))

    store.put(prefix + "0.tar", tar_of(member for n in range(3) for member in members(n)))
    names = {"tiercache": tiercache, "decoders": tiercache.decoders, "Loader": Loader}
    made = run_example("decoders.md", "Files of several arrays", {"s3://bucket/latents/": prefix}, **names)
    assert made["latents"].mean((1, 2, 3)).tolist() == made["embeddings"][:, 0].tolist() == [0, 1, 2]
    assert (made["boxes"].shape, made["counts"].tolist()) == ((3, 3, 4), [1, 2, 3])
