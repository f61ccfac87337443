"""The loader with no framework."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tiercache
from tests.frameworks.examples import run_example
from tests.loader.helpers import indices
from tiercache import decoders
from tiercache_adapters import torch as torch_adapter
from tiercache_adapters.numpy import Loader


def test_its_batches_are_torchs_as_arrays(images):
    options = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 3}
    options["decode"] = {"image": decoders.Image(16, crop="random", flip=True)}
    for ours, theirs in zip(Loader(images, 4, **options), torch_adapter.Loader(images, 4, **options), strict=True):
        assert list(ours) == list(theirs)
        assert ours.pop("__key__") == theirs["__key__"]
        for name, array in ours.items():
            assert type(array) is np.ndarray
            np.testing.assert_array_equal(array, theirs[name].numpy(), strict=True)


def test_arrays_are_writable_and_in_the_machines_byte_order(tokens):
    batch = next(iter(Loader(tokens, 2)))
    batch["tokens"] += 1
    assert batch["tokens"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    swapped = next(iter(Loader(tokens, 2, decode={"tokens": lambda row: row.astype(">i4")})))["tokens"]
    assert swapped.dtype.isnative
    assert swapped.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_another_librarys_arrays_are_stacked_and_text_is_not(tokens):
    import torch

    def transform(sample):
        return {"tokens": torch.tensor(sample["tokens"]), "word": np.str_("a")}

    batch = next(iter(Loader(tokens, 2, transform=transform)))
    np.testing.assert_array_equal(batch["tokens"], np.arange(8, dtype=np.int32).reshape(2, 4), strict=True)
    assert batch["word"] == ["a", "a"]


def test_a_pickled_copy_and_torchs_loader_go_on_from_its_place(shards):
    whole = indices(Loader(shards, 8, shuffle=True))
    loader, other = Loader(shards, 8, shuffle=True), torch_adapter.Loader(shards, 8, shuffle=True)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    assert indices(other) == whole[1:]
    assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


def test_the_example(images, prefix):
    made = run_example("frameworks.md", "NumPy", {"s3://bucket/train/": f"{prefix}images/"})
    assert len(made["means"]) == 4
    assert made["loader"].report()["samples"] == 26


def test_it_imports_no_framework():
    program = "import sys, tiercache_adapters.numpy; assert not {'torch', 'jax', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("adapter", "module"), [("jax", "jax"), ("grain", "grain"), ("tensorflow", "tensorflow"), ("dali", "nvidia.dali")]
)
def test_a_missing_framework_names_its_extra(adapter, module, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"tiercache_adapters.{adapter}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tiercache.TiercacheError, match=rf"pip install 'tiercache\[{adapter}\]'") as caught:
        __import__(f"tiercache_adapters.{adapter}")
    assert isinstance(caught.value, ImportError)
