"""Named mixes, changed runs, weights and buckets, through a daemon."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest

import tiercache
from tests.loader.helpers import fetched, valid_indices
from tests.pages import run_page
from tests.samples import put_shards
from tiercache import ConfigError, StateError
from tiercache_adapters.numpy import Loader
from tiercache_adapters.torch import Sampler


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def test_named_sources_are_in_batches_reports_reprs_pickles_and_manifests(shards, files, images, tmp_path):
    data = tiercache.mix({"tars": (shards, 0.5), "loose": (tiercache.mix([(files, 1), (images, 1)]), 0.5)})
    data.save(tmp_path / "mix")
    for each in (data, pickle.loads(pickle.dumps(data)), tiercache.dataset(tmp_path / "mix")):
        assert "tars: 50.00% of the samples, 1.89x in an epoch" in repr(each)
        assert list(each.sources["tars"].keys) == list(shards.keys)
        loader = Loader(each, 20, shuffle=True, transform=lambda sample: {"is_tar": "bin" in sample})
        batches = list(loader)
        assert all(batch["__source__"] == [("loose", "tars")[int(n)] for n in batch["is_tar"]] for batch in batches)
        report = loader.report()
        assert (report["samples/tars"], report["samples/loose"], report["passes/tars"]) == (100, 100, 100 / 53)
        assert "tars: 100 samples (50.0%), 1.89 passes" in str(report)
    assert {sample["__source__"] for sample in data.select([0, 1]).__getitems__([0, 1])} == {"tars", "loose"}
    with pytest.raises(ConfigError, match="no source 'tar': its sources are tars, loose"):
        data.sources["tar"]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (-1, "negative"),
        (float("nan"), "not a number"),
        ("0.3", "not a number"),
        (True, "not a number"),
        (("s3://b/", 1), "pairs"),
    ],
)
def test_a_bad_source_is_named(files, pair, message):
    with pytest.raises(ConfigError, match=message) as caught:
        tiercache.mix({"web": (files, 1), "code": pair if isinstance(pair, tuple) else (files, pair)})
    assert "'code'" in str(caught.value)


def test_weights_sources_shards_batch_and_ranks_change_together(node, store, prefix, shards, files, images):
    first = Loader(tiercache.mix({"tars": (shards, 3), "old": (images, 1)}), 12, shuffle=True, steps=20)
    before = keys(itertools.islice(first, 3))
    put_shards(store, f"{prefix}shards/more/", [9, 4], 100)
    grown = tiercache.dataset(f"{prefix}shards/", cache=node.connect(metadata_ttl=0))
    data, state = tiercache.mix({"new": (files, 1), "tars": (grown, 1)}), json.loads(json.dumps(first.state_dict()))
    ranks = [Loader(data, 13, shuffle=True, steps=6, rank=rank, world_size=2) for rank in (0, 1)]
    with pytest.raises(StateError, match=r"added.*'new'.*removed.*'old'.*shards.*53.*66.*batch is 12.*strict=False"):
        ranks[0].load_state_dict(state)
    for loader in ranks:
        loader.load_state_dict(state, strict=False)
    after = [key for loader in ranks for key in keys(loader)]
    assert Counter(key for key in before + after if key in set(grown.keys)) == Counter(grown.keys)
    assert len(set(after) & set(files.keys)) == 39


def test_a_sampler_changes_its_batch_too(shards):
    first = Sampler(shards, 8)
    before = list(itertools.islice(first, 16))
    sampler = Sampler(shards, 5)
    sampler.load_state_dict(first.state_dict(), strict=False)
    assert sorted(before + list(sampler)) == list(range(53))


def test_each_repeat_of_a_sample_is_augmented_in_its_own_way(files, shards):
    options = {"shuffle": True, "transform": lambda sample, rng: {"noise": rng.random()}}
    for data, weights in ((tiercache.mix([(files, 1.5), (shards, 1)]), None), (files, [9] + [1] * 49)):
        noise = np.concatenate([batch["noise"] for batch in Loader(data, 16, weights=weights, **options)])
        assert len(set(noise)) == len(data)


@pytest.mark.parametrize("kind", ["weights", "buckets"])
def test_sampled_shards_are_fetched_in_runs(node, store, prefix, kind):
    store.put(f"{prefix}a.bin", np.arange(1 << 20, dtype=np.int32).tobytes())
    data = tiercache.dataset(prefix, format="tokens", dtype="int32", seq_len=1024)
    size = {1: 16, 2: 48} if kind == "buckets" else 32
    batches = list(Loader(data, size, shuffle=True, **{kind: 1 + np.arange(1024) % 2}))
    assert all((batch["tokens"][:, 0] == 1024 * batch["__index__"]).all() for batch in batches)
    assert np.mean(np.array(valid_indices(batches)) % 2) == pytest.approx(2 / 3 if kind == "weights" else 0.5, abs=0.01)
    assert len(fetched(store, prefix)) < 20


@pytest.mark.parametrize("page", ["mixing.md", "sampling.md"])
def test_the_docs_run_and_print_what_they_show(node, page, cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, cli, capsys)
