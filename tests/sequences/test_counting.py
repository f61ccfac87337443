"""Tokens are made once, manifests keep the counts, and nothing serves the tokens of another tokenizer or function."""

import pickle

import pytest
from tokenizers import normalizers

import tiercache
from tests.datasets.helpers import gets, put
from tests.sequences.helpers import EOS, documents, ended, joined, put_text, rows_of, text_of, word_tokenizer
from tiercache import ConfigError, DatasetError
from tiercache._datasets.text.tokenizer import Tokenizer

DOCS = documents(96)
ROWS = joined(ended(DOCS), 16)


def packed(url, seq_len=16, **arguments):
    return tiercache.sequences(
        tiercache.dataset(url), seq_len, **{"tokenizer": word_tokenizer(), "eos": EOS} | arguments
    )


def with_nine(row):
    return "w9 " + row["text"]


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that were tokenized. One that is in `failing` raises instead."""

    class Texts(list):
        failing = ()

    texts, encode = Texts(), Tokenizer.encode

    def noting(self, some):
        if set(some) & set(texts.failing):
            raise KeyboardInterrupt
        texts.extend(some)
        return encode(self, some)

    monkeypatch.setattr(Tokenizer, "encode", noting)
    return texts


def test_a_node_tokenizes_each_document_once_and_again_after_eviction(store, prefix, tokenized, cli):
    put_text(store, prefix, DOCS)
    assert rows_of(data := packed(prefix)) == rows_of(pickle.loads(pickle.dumps(data))) == ROWS
    assert rows_of(packed(prefix, 24, eos=None)) == joined(DOCS, 24)
    assert len(tokenized) == len(DOCS)
    put_text(store, prefix, DOCS[:20], files=1, first=3)
    assert rows_of(packed(prefix)) == joined(ended(DOCS + DOCS[:20]), 16)
    assert len(tokenized) == len(DOCS) + 20
    assert cli("evict", prefix).code == 0
    assert rows_of(data) == ROWS
    assert len(tokenized) == 2 * len(DOCS) + 20


def test_an_interrupted_pass_goes_on(store, prefix, tokenized):
    put_text(store, prefix, DOCS)
    tokenized.failing = [text_of(DOCS[70])]
    with pytest.raises(KeyboardInterrupt):
        packed(prefix)
    tokenized.failing, tokenized[:] = (), []
    assert rows_of(packed(prefix)) == ROWS
    assert sorted(tokenized) == sorted(map(text_of, DOCS[64:]))


def test_a_manifest_opens_elsewhere_with_no_pass_and_refuses_another_tokenizer(store, prefix, make_node, tmp_path):
    put_text(store, prefix, DOCS)
    (data := packed(prefix)).save(path := tmp_path / "text.tiercache")
    make_node()
    store.clear_log()
    saved = tiercache.dataset(path)
    assert (saved.fingerprint, len(saved), store.log()) == (data.fingerprint, len(ROWS), [])
    assert rows_of(saved) == rows_of(pickle.loads(pickle.dumps(saved))) == ROWS
    assert rows_of(tiercache.dataset(path, tokenizer=word_tokenizer())) == ROWS
    assert rows_of(tiercache.sequences(saved, 24)) == joined(ended(DOCS), 24)
    for wrong in (tiercache.dataset, packed):
        with pytest.raises(ConfigError, match=r"wrong tokenizer.* digest \w{12}, and this is .* digest \w{12}"):
            wrong(path, tokenizer=word_tokenizer(shift=1))
    with pytest.raises(ConfigError, match=r"wrong field.*the column 'text'"):
        packed(path, field="number")
    subtle = word_tokenizer()
    subtle.normalizer = normalizers.Replace(text_of(DOCS[50]), "w3")
    with pytest.raises(DatasetError, match=r"wrong tokenizer or field: the documents from .*1.parquet:16 on"):
        rows_of(packed(path, tokenizer=subtle))


def test_a_manifest_needs_its_function_again(store, prefix, tmp_path):
    put_text(store, prefix, DOCS)
    data = packed(prefix, field=with_nine)
    tiercache.mix([(data, 1)]).save(path := tmp_path / "text.tiercache")
    with pytest.raises(ConfigError, match="need field=with_nine again"):
        tiercache.dataset(path)[0]
    with pytest.raises(ConfigError, match=r"wrong field.*the function with_nine"):
        tiercache.dataset(path, field=lambda row: row["text"])
    assert rows_of(pickle.loads(pickle.dumps(tiercache.dataset(path, field=with_nine)))) == rows_of(data)


def test_a_function_that_changes_only_late_rows_gets_new_tokens(store, prefix):
    put_text(store, prefix, DOCS)
    for word in (5, 6):
        data = packed(prefix, field=lambda row, word=word: row["text"] if row["number"] < 90 else f"w{word}")
        assert rows_of(data) == joined(ended(DOCS[:90] + [[word]] * 6), 16)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_parts_merge_into_what_one_machine_makes(store, prefix, cli, tmp_path, tokenized, format):
    if format == "parquet":
        put_text(store, prefix, DOCS, files=2)
    else:
        lines = [f'{{"text": "{text_of(doc)}"}}\n' for doc in DOCS]
        put(store, prefix, {f"{at}.jsonl": "".join(lines[48 * at : 48 * at + 48]).encode() for at in range(2)})
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))
    flags = prefix, "--tokenizer", tmp_path / "tokenizer.json"
    for number in range(2):
        assert cli("index", *flags, "--part", f"{number}/2", "-o", tmp_path / f"{number}.tiercache").code == 0
        assert len(tokenized) == 48 * (number + 1)
    assert "1 are missing" in cli("index", "--merge", tmp_path / "0.tiercache", "-o", tmp_path / "all").err
    merged = cli("index", "--merge", tmp_path / "1.tiercache", tmp_path / "0.tiercache", "-o", tmp_path / "all")
    assert f"{sum(map(len, DOCS)):,} tokens in 96 documents" in merged.out
    assert cli("index", *flags, "-o", tmp_path / "one").code == 0
    assert (tmp_path / "all").read_bytes() == (tmp_path / "one").read_bytes()
    assert rows_of(packed(tmp_path / "all")) == ROWS
    assert cli("index", *flags, "--seq-len", 16, "--eos", "<eos>", "-o", tmp_path / "rows").code == 0
    assert rows_of(tiercache.dataset(tmp_path / "rows")) == ROWS
    assert len(tokenized) == len(DOCS)
    chosen = tiercache.dataset(tmp_path / "all").select(slice(50, None))
    assert rows_of(tiercache.sequences(chosen, 16, eos=EOS)) == joined(ended(DOCS[50:]), 16)
    assert gets(store)


def test_a_part_may_have_only_empty_shards(store, prefix, cli, tmp_path):
    put(store, prefix, {"0.jsonl": b"", "1.jsonl": b'{"input_ids": [3, 4]}'})
    for number in range(2):
        flags = "--field", "input_ids", "--seq-len", 4, "--eos", EOS, "--part", f"{number}/2"
        assert cli("index", prefix, *flags, "-o", tmp_path / f"{number}.tiercache").code == 0
    assert cli("index", "--merge", tmp_path / "*.tiercache", "-o", tmp_path / "rows").code == 0
    assert rows_of(tiercache.dataset(tmp_path / "rows")) == joined([[3, 4, EOS]], 4)


def test_merging_heeds_its_flags_and_those_of_the_parts(store, prefix, cli, tmp_path):
    put_text(store, prefix + "text/", DOCS, files=1)
    put(store, prefix, {"lines/a.jsonl": b'{"text": "w3"}'})
    for shift in range(2):
        word_tokenizer(shift).save(str(tmp_path / f"{shift}.json"))
    flags = "--tokenizer", tmp_path / "0.json", "--seq-len", 64, "--eos", "<eos>"
    part = tmp_path / "part"
    assert cli("index", prefix + "text/", *flags, "--part", "0/1", "-o", part).code == 0
    merge = "index", "--merge", part, "-o", tmp_path / "rows"
    assert cli(*merge, "--seq-len", 16).code == 0
    assert rows_of(tiercache.dataset(tmp_path / "rows")) == ROWS
    assert "wrong tokenizer" in cli(*merge, "--tokenizer", tmp_path / "1.json").err
    assert cli("index", prefix + "lines/", "--part", "0/1", "-o", part).code == 0
    assert "no counts of tokens" in cli(*merge, *flags).err
