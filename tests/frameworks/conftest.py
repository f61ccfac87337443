"""Real frameworks, on the CPU."""

import os

import numpy as np
import pytest

import tiercache
from tests.samples import image_of

# These are read on import. JAX then looks for no accelerator, and has devices to shard over.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="2")


def pytest_collection_modifyitems(items):
    """Ray forks to start its processes, which is safest before JAX and TensorFlow have threads."""
    items.sort(key=lambda item: item.path.name != "test_ray.py")


@pytest.fixture(autouse=True)
def _keras_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path_factory.getbasetemp() / "keras"))


@pytest.fixture
def images_url(node, store, prefix):
    """26 images in 3 classes."""
    store.put_many({f"{prefix}images/class{n % 3}/{n:03d}.jpg": image_of(n) for n in range(26)})
    return f"{prefix}images/"


@pytest.fixture
def images(images_url):
    return tiercache.dataset(images_url, format="imagefolder")


@pytest.fixture
def windows(node, store, prefix):
    """50 windows, of which number `i` holds `4 * i` and the next three numbers."""
    store.put(f"{prefix}tokens/a.bin", np.arange(200, dtype=np.int32).tobytes())
    return tiercache.dataset(f"{prefix}tokens/", format="tokens", dtype="int32", seq_len=4)
