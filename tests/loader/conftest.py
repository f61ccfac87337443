import numpy as np
import pytest

import tiercache
from tests.samples import image_of, put_files, put_shards


@pytest.fixture
def files(node, store, prefix):
    put_files(store, f"{prefix}files/", 50, 100)
    return tiercache.dataset(f"{prefix}files/", format="files")


@pytest.fixture
def shards(node, store, prefix):
    put_shards(store, f"{prefix}shards/", [17, 1, 30, 5], 100)
    return tiercache.dataset(f"{prefix}shards/", format="webdataset")


@pytest.fixture
def images(node, store, prefix):
    store.put_many({f"{prefix}images/class{n % 3}/{n:03d}.jpg": image_of(n) for n in range(26)})
    return tiercache.dataset(f"{prefix}images/", format="imagefolder")


@pytest.fixture
def tokens(node, store, prefix):
    """Window `i` holds `4 * i` and the next three numbers."""
    store.put(f"{prefix}tokens/a.bin", np.arange(20_000, dtype=np.int32).tobytes())
    return tiercache.dataset(f"{prefix}tokens/", format="tokens", dtype="int32", seq_len=4)
