"""Selections and mixes."""

import collections
import itertools
import pickle

import numpy as np
import pytest

import tiercache
from tests.loader.helpers import fetched, indices, valid_indices
from tests.samples import payload, put_shards
from tiercache import ConfigError
from tiercache_adapters.torch import Loader

CHOICES = {
    "sorted": range(5, 40),
    "reversed": range(52, -1, -1),
    "shuffled": np.random.default_rng(0).permutation(53),
    "sparse": [50, 2],
    "duplicates": [3, 3, 20, 3, 52, 20],
    "empty": [],
}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_selection_loads_exactly_its_samples(shards, choice):
    data, keys = shards.select(CHOICES[choice]), [shards.keys[index] for index in CHOICES[choice]]
    assert list(data.keys) == list(pickle.loads(pickle.dumps(data)).keys) == keys
    for shuffle in (False, True, "full"):
        batches = [b for rank in (0, 1) for b in Loader(data, 3, shuffle=shuffle, rank=rank, world_size=2)]
        assert sorted(valid_indices(batches)) == list(range(len(keys)))
        for batch in batches:
            assert batch["bin"] == [payload(keys[index], 100) for index in batch["__index__"]]


def test_a_sparse_selection_does_not_fetch_its_neighbours(node, store, prefix):
    store.put(f"{prefix}a.bin", bytes(8 << 20))
    data = tiercache.dataset(prefix, format="tokens", dtype="uint8", seq_len=4096).select(range(0, 2048, 128))
    assert len(valid_indices(Loader(data, 4, shuffle=True))) == 16
    assert len(fetched(store, prefix)) == 16
    assert sum(request.sent_bytes for request in store.log() if request.url.startswith(prefix)) == 16 * 4096


@pytest.fixture
def other_tokens(node, store, prefix):
    store.put_many({f"{prefix}other/{n}.bin": np.full(1000, -1, np.int32).tobytes() for n in range(3)})
    return tiercache.dataset(f"{prefix}other/", format="tokens", dtype="int32", seq_len=4)


@pytest.mark.parametrize(("shuffle", "slack"), [(False, 1), (True, 16), ("full", 32)])
def test_weights_hold_in_every_batch_and_an_epoch_has_every_sample(tokens, other_tokens, shuffle, slack):
    data = tiercache.mix([(tokens, 3), (other_tokens, 1)])
    batches = [batch["tokens"][:, 0] for batch in Loader(data, 256, shuffle=shuffle)]
    assert max(abs(int((batch < 0).sum()) - 64) for batch in batches[:-1]) <= slack
    seen = collections.Counter(value for batch in batches for value in batch.tolist())
    assert seen == {-1: 1667} | dict.fromkeys(range(0, 20_000, 4), 1)


def test_a_mix_of_formats_repeats_resumes_pickles_and_saves(files, shards, images, tmp_path):
    inner = tiercache.mix([(shards.select(range(52, 10, -1)), 0.7), (files, 0.3)])
    data = tiercache.mix([(inner, 2), (images, 1), (files, 0)])
    data.save(tmp_path / "mix")
    assert set(data.keys) == {*shards.keys[11:], *files.keys, *images.keys}
    assert {type(sample.get("label", 0)) for sample in data.__getitems__(range(9))} == {int}
    batches = list(Loader(data, 16, shuffle=True))
    assert len(valid_indices(batches)) == len(data)
    assert {key for batch in batches for key in batch["__key__"]} == set(data.keys)
    for row, index in enumerate(batches[0]["__index__"]):
        assert all(batches[0][name][row] == value for name, value in data[index].items())
    loader = Loader(data, 16, shuffle=True)
    list(itertools.islice(loader, 3))
    for copy in (pickle.loads(pickle.dumps(data)), tiercache.dataset(tmp_path / "mix")):
        new = Loader(copy, 16, shuffle=True)
        new.load_state_dict(loader.state_dict())
        assert [batch["__key__"] for batch in new] == [batch["__key__"] for batch in batches[3:]]


def test_any_weights_give_an_epoch_with_every_sample(node, store, prefix):
    for name, counts in {"a": [9, 1, 14], "b": [3], "c": [20, 20]}.items():
        put_shards(store, f"{prefix}{name}/", counts, 10)
    parts = [tiercache.dataset(f"{prefix}{name}/") for name in "abc"]
    for seed in range(8):
        data = tiercache.mix(zip(parts, np.random.default_rng(seed).uniform(0.2, 1, 3), strict=True))
        data = data.select(range(0, len(data), 2)) if seed % 2 else data
        batches = list(Loader(data, 5 + seed, shuffle=True, seed=seed))
        order = list(itertools.chain(*indices(batches)))
        assert len(order) == len(data)
        assert {data.keys[index] for index in order} == set(data.keys)
        assert [value for batch in batches for value in batch["bin"]] == [payload(data.keys[i], 10) for i in order]


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "1", None, 0])
def test_a_bad_weight_is_refused(files, weight):
    with pytest.raises(ConfigError, match="weight"):
        tiercache.mix([(files, weight)])


def test_mix_takes_pairs(files):
    with pytest.raises(ConfigError, match="pairs"):
        tiercache.mix([files])
