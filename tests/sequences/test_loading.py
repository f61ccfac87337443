"""Sequences get all that other datasets do."""

import json
from collections import Counter

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import fetched_bytes, gets, put
from tests.sequences.helpers import EOS, FIELDS, documents, megatron_of, parquet_of, put_text, rows_of, word_tokenizer
from tiercache.errors import ConfigError, DatasetError, StateError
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


@pytest.mark.slow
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


@pytest.mark.parametrize("whole", [False, True])
def test_added_shards_that_move_rows_are_refused_by_name(store, prefix, whole):
    def forms():
        data = packed(prefix + "web/", whole=whole)
        return data, tiercache.mix([(other, 1), (data, 1)]), tiercache.mix({"other": (other, 1), "web": (data, 1)})

    put_text(store, prefix + "other/", DOCS[:20], 1)
    put_text(store, prefix + "web/", DOCS[20:60], 2, first=5)
    other = packed(prefix + "other/")
    loaders = [Loader(data, 4, shuffle=True) for data in forms()]
    assert all(read(loader, steps=2) for loader in loaders)
    put_text(store, prefix + "web/", [[3] * 40], 1)
    for before, data, name in zip(loaders, forms(), ("dataset", "number 2", "'web'"), strict=True):
        with Loader(data, 4, shuffle=True) as after, pytest.raises(StateError, match=f"{name} is packed .* sort after"):
            after.load_state_dict(json.loads(json.dumps(before.state_dict())), strict=False)


def test_a_mix_refuses_different_tokenizers(store, prefix, tmp_path):
    put_text(store, prefix, DOCS[:20], 1)
    tiercache.sequences(tiercache.dataset(prefix), 32, tokenizer=word_tokenizer(1)).save(tmp_path / "rows.tiercache")
    inner = tiercache.mix([(tiercache.dataset(tmp_path / "rows.tiercache").select([0, 1]), 1)])
    with pytest.raises(ConfigError, match=r"different tokenizers made: the source 'web' has .* the source 'code' has"):
        tiercache.mix({"web": (packed(prefix), 1), "code": (inner, 1)})


def test_an_error_names_the_document_of_a_single_file(store, prefix):
    store.put(url := prefix + "ids.parquet", parquet_of(input_ids=[[3], [-1]]))
    with pytest.raises(DatasetError, match=f"document of {url}:1: "):
        tiercache.sequences(tiercache.dataset(url), 8)
