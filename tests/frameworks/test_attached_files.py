"""A table with `files=` keeps each file beside its label in the other frameworks' adapters."""

import pickle

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import put
from tiercache_adapters import grain, jax, tensorflow


def number_in(file):
    return np.array([int(file)], np.int32)


@pytest.fixture
def labelled(node, store, prefix):
    table = "id,label\n" + "".join(f"{number:03d},{number}\n" for number in reversed(range(11)))
    put(store, prefix, {"train.csv": table.encode()} | {f"files/{n:03d}.bin": b"%d" % n for n in range(10)})
    return tiercache.dataset(prefix + "train.csv", files={"file": "files/{id}.bin"}, on_error="skip")


@pytest.mark.parametrize("adapter", [grain, jax, tensorflow])
def test_batches_in_buckets(labelled, adapter):
    buckets, decode = labelled.column("label") % 2, {"file": number_in}
    with adapter.Loader(labelled, {0: 2, 1: 3}, shuffle=True, buckets=buckets, decode=decode) as loader:
        batches = loader if adapter is jax else loader.to_dataset()
        pairs = [(np.asarray(batch["label"]), np.asarray(batch["file"])[:, 0]) for batch in batches]
    assert all(np.array_equal(labels, files) and len({*(labels % 2)}) == 1 for labels, files in pairs)
    assert sorted(np.concatenate([labels for labels, _ in pairs])) == list(range(10))


def test_grains_source(labelled):
    source = pickle.loads(pickle.dumps(grain.Source(labelled, [9, 2])))
    assert [(source[at]["id"], source[at]["file"]) for at in range(2)] == [("000", b"0"), ("007", b"7")]
