"""Sequences get all that other datasets do."""

import json
from collections import Counter

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import fetched_bytes, gets, put
from tests.sequences.helpers import EOS, FIELDS, documents, megatron_of, put_text, rows_of, word_tokenizer
from tiercache_adapters.numpy import Loader

DOCS = documents(400)


def put_corpus(store, prefix, kind, docs=DOCS, first=0):
    if kind == "text":
        put_text(store, prefix, docs, 2, first)
    else:
        put(store, prefix, megatron_of(f"{first}", docs[::2]) | megatron_of(f"{first + 1}", docs[1::2]))


def packed(prefix, seq_len=32, whole=False):
    return tiercache.sequences(tiercache.dataset(prefix), seq_len, tokenizer=word_tokenizer(), eos=EOS, whole=whole)


def read(loader, steps=None):
    with loader:
        batches = [batch for _, batch in zip(range(steps or len(loader)), loader, strict=False)]
    return [
        [batch[name][at].tolist() for name in FIELDS] for batch in batches for at in np.flatnonzero(batch["__valid__"])
    ]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", ["text", "megatron"])
def test_a_shuffled_epoch_resumes_on_other_ranks(store, prefix, kind, whole):
    put_corpus(store, prefix, kind)
    data = packed(prefix, whole=whole)
    rows = read(first := Loader(data, 8, shuffle=True), steps=5)
    for rank in range(2):
        loader = Loader(packed(prefix, whole=whole), 4, shuffle=True, rank=rank, world_size=2)
        loader.load_state_dict(first.state_dict())
        rows += read(loader)
    assert rows != rows_of(data)
    assert sorted(rows) == sorted(rows_of(data))


@pytest.mark.parametrize("kind", ["text", "megatron"])
def test_estimate_and_warm_cover_what_an_epoch_fetches(store, prefix, cli, tmp_path, kind):
    put_corpus(store, prefix, kind)
    packed(prefix).save(path := tmp_path / "rows.tiercache")
    assert cli("evict", path).code == 0
    store.clear_log()
    rows = read(Loader(tiercache.dataset(path), 8, shuffle=True))
    cold_bytes = fetched_bytes(store)
    assert 0 < cold_bytes <= sum(info.size for info in tiercache.connect().list(prefix))
    estimate = cli("estimate", path, "--epochs", 1, "--json")
    assert json.loads(estimate.out)["bytes"] == pytest.approx(cold_bytes, rel=0.3)
    for shape in ((), ("--batch-size", 8)):
        assert cli("evict", path).code == cli("warm", path, *shape).code == 0
        store.clear_log()
        assert read(Loader(tiercache.dataset(path), 8, shuffle=True)) == rows
        assert gets(store) == []


def test_a_mix_weighs_by_tokens(store, prefix):
    put_text(store, prefix + "full/", [[3] * 15] * 200)
    put_text(store, prefix + "half/", [[4] * 16] * 100)
    mixed = tiercache.mix([(packed(prefix + name, whole=True), 1) for name in ("full/", "half/")])
    counts = Counter(token for ids, _, _ in read(Loader(mixed, 8, shuffle=True)) for token in ids)
    assert counts[3] * 16 / 15 == pytest.approx(counts[4] * 17 / 16, rel=0.02)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", ["text", "megatron"])
def test_added_shards_join_a_pass(store, prefix, kind, whole):
    put_corpus(store, prefix, kind, documents(800))
    with Loader(packed(prefix, whole=whole), 8, shuffle=True) as before:
        indices = [batch["__index__"] for _, batch in zip(range(9), before, strict=False)]
    put_corpus(store, prefix, kind, documents(50, seed=1), first=2)
    with Loader(data := packed(prefix, whole=whole), 8, shuffle=True) as after:
        after.load_state_dict(before.state_dict(), strict=False)
        indices += [batch["__index__"] for batch in after]
    assert sorted(np.concatenate(indices)) == [*range(len(data))]
