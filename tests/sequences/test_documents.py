"""Each kind of document gives the rows that packing by hand does."""

import gzip
import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import processors

import tiercache
from tests.datasets.helpers import put
from tests.samples import tar_of
from tests.sequences.helpers import (
    BOS,
    EOS,
    datatrove_of,
    documents,
    ended,
    joined,
    megatron_of,
    parquet_of,
    put_text,
    rows_of,
    text_of,
    word_tokenizer,
)
from tiercache import ConfigError, DatasetError
from tiercache._datasets.text import blocks

DOCS = documents(90)
TEXTS = list(map(text_of, DOCS))
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def packed(url, seq_len=16, **arguments):
    data = url if isinstance(url, tiercache.Dataset) else tiercache.dataset(url)
    return tiercache.sequences(data, seq_len, **{"tokenizer": word_tokenizer(), "eos": EOS} | arguments)


@pytest.mark.parametrize(
    "objects",
    [
        {"a.parquet": parquet_of(text=TEXTS[:50]), "b.parquet": parquet_of(text=TEXTS[50:])},
        {"a.jsonl": LINES},
        {"a.jsonl.gz": gzip.compress(LINES)},
        {"a.txt.gz": gzip.compress("\r\n".join(TEXTS).encode("utf-8-sig"))},
        {"a.tar": tar_of({f"{at:03}.txt": text.encode() for at, text in enumerate(TEXTS)}.items())},
        {f"{at:03}.doc": text.encode("utf-8-sig") for at, text in enumerate(TEXTS)},
        {"a.parquet": parquet_of(input_ids=DOCS)},
        {"a.parquet": parquet_of(input_ids=DOCS[:40] + ended(DOCS[40:]))},
        megatron_of("a", DOCS[:50]) | megatron_of("b", ended(DOCS[50:])),
        datatrove_of("a", ended(DOCS[:50])) | datatrove_of("b", ended(DOCS[50:])),
    ],
    ids=["parquet", "jsonl", "gzip", "text", "tar", "files", "ids", "some-ended", "megatron", "datatrove"],
)
def test_documents_are_joined_and_cut(store, prefix, objects):
    put(store, prefix, objects)
    data = packed(prefix)
    assert rows_of(data) == joined(ended(DOCS), 16)
    assert len(set(data.keys)) == len(data)


def test_a_table_in_memory():
    data = packed(tiercache.dataset(pa.table({"text": TEXTS})).select(slice(None, None, -1)))
    assert rows_of(data) == joined(ended(DOCS[::-1]), 16)


def test_a_large_row_group_is_several_blocks(store, prefix, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_DOCUMENTS", 7)
    store.put(prefix + "a.parquet", parquet_of(50, text=TEXTS))
    data = packed(prefix)
    assert len(data.documents.blocks) == 14
    assert rows_of(data) == joined(ended(DOCS), 16)


@pytest.mark.parametrize("chosen", [slice(10, 80, 3), slice(None, None, -1), [5, 70, 5, 2]])
@pytest.mark.parametrize(
    "objects", [{"a.parquet": parquet_of(text=TEXTS)}, megatron_of("a", DOCS)], ids=["text", "bin"]
)
def test_a_selection_is_packed_in_its_own_order(store, prefix, objects, chosen):
    put(store, prefix, objects)
    docs = [DOCS[at] for at in np.arange(len(DOCS))[chosen]]
    assert rows_of(packed(tiercache.dataset(prefix).select(chosen))) == joined(ended(docs), 16)


@pytest.mark.parametrize(
    "objects", [{"a.parquet": parquet_of(text=TEXTS)}, megatron_of("a", DOCS)], ids=["text", "bin"]
)
def test_whole_splits_only_what_is_longer_than_a_row(store, prefix, objects):
    put(store, prefix, objects)
    found = []
    for ids, labels, positions in rows_of(packed(prefix, 32, whole=True)):
        for start, end in itertools.pairwise([*np.flatnonzero(np.array(positions) == 0), 32]):
            assert positions[start:end] == [*range(end - start)]
            is_padding = set(ids[start:end]) == {EOS}
            assert labels[start:end] == [-100] + ([-100] * (end - start - 1) if is_padding else ids[start + 1 : end])
            found += [] if is_padding else [ids[start:end]]
    pieces = [doc[at : at + 32] for doc in ended(DOCS) for at in range(0, len(doc), 32)]
    assert sorted(found) == sorted(piece for piece in pieces if piece != [EOS])


def test_a_column_of_ids_keeps_its_labels_and_loses_its_padding(store, prefix):
    labels = [[-100] * (len(doc) // 2) + doc[len(doc) // 2 :] for doc in DOCS]
    columns = {"input_ids": DOCS, "labels": labels, "attention_mask": [[1] * len(doc) for doc in DOCS]}
    store.put(
        prefix + "a.parquet", parquet_of(**{name: [[*row, 0, 0] for row in rows] for name, rows in columns.items()})
    )
    assert rows_of(packed(prefix, tokenizer=None)) == joined(ended(DOCS), 16, labels=ended(labels))
    assert rows_of(packed(prefix, tokenizer=None, eos=None)) == joined(DOCS, 16, labels=labels)


def test_a_function_makes_text_ids_or_labels(store, prefix):
    put_text(store, prefix, DOCS)
    assert rows_of(packed(prefix, field=lambda row: f"w9 {row['text']} <eos>")) == joined(
        ended([9, *doc] for doc in DOCS), 16
    )
    assert rows_of(packed(prefix, field=lambda row: [row["number"] + 1])) == joined(
        [[at + 1, EOS] for at in range(90)], 16
    )
    data = packed(prefix, field=lambda row: {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, tokenizer=None)
    assert rows_of(data) == joined([[5, 6, 7, EOS]] * 90, 16, labels=[[-100, -100, 7, EOS]] * 90)


@pytest.mark.parametrize("mask", ["assistant_masks", "completion_mask"])
def test_a_mask_of_the_answers_makes_labels_also_after_rows_that_are_left_out(store, prefix, mask):
    store.put(prefix + "a.parquet", parquet_of(100, n=range(30)))
    document = {"input_ids": np.array([[5, 6, 7, 8]]), mask: [False, False, True, True]}
    data = packed(prefix, field=lambda row: document if row["n"] >= 20 else None)
    assert rows_of(data) == joined([[5, 6, 7, 8, EOS]] * 10, 16, labels=[[-100, -100, 7, 8, EOS]] * 10)


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"tokenizer_config.json": {"eos_token": "<eos>"}, "config.json": {"eos_token_id": 7}}, [EOS]),
        ({"tokenizer_config.json": {"eos_token": {"content": "<bos>"}}}, [BOS]),
        ({"tokenizer_config.json": {}, "config.json": {"eos_token_id": 7}}, [7]),
        ({}, []),
    ],
)
def test_a_models_folder_names_its_eos(store, prefix, tmp_path, files, ends):
    store.put(url := prefix + "a.parquet", parquet_of(text=["w3 w4", "w5"]))
    texts = {name: json.dumps(value) for name, value in files.items()} | {"tokenizer.json": word_tokenizer().to_str()}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        store.put(f"{prefix}model/{name}", text.encode())
    for folder in (tmp_path, prefix + "model"):
        assert rows_of(packed(url, tokenizer=folder, eos=None)) == joined([[3, 4, *ends], [5, *ends]], 16, sum(ends))


def test_a_tokenizer_adds_its_first_token_once_and_never_cuts_or_pads(store, prefix):
    store.put(prefix + "a.parquet", parquet_of(text=["w3 w4 w5", "<bos> w6"]))
    tokenizer = word_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    assert rows_of(packed(prefix, tokenizer=tokenizer, eos="<eos>")) == joined([[BOS, 3, 4, 5, EOS], [BOS, 6, EOS]], 16)
    assert tokenizer.truncation["max_length"] == 2


def test_empty_documents_are_left_out_and_counted(store, prefix, caplog):
    store.put(prefix + "a.parquet", parquet_of(2, text=[None, "", "w3", " ", None, None, "w4 w5"]))
    store.put(prefix + "b/a.jsonl", b'{"text": "w3 \\ud83d w4"}\n')
    for whole in (False, True):
        assert rows_of(data := packed(prefix + "a.parquet", whole=whole)) == joined([[3, EOS], [4, 5, EOS]], 16)
    assert data.skipped[0].startswith("5 documents")
    assert "5 documents" in caplog.text
    assert rows_of(packed(prefix + "b/")) == joined([[3, 2, 4, EOS]], 16)


def test_token_files_as_windows_or_as_documents(store, prefix, tmp_path):
    put(store, prefix, megatron_of("corpus", ended(DOCS)))
    assert [sample["tokens"].tolist() for sample in tiercache.dataset(prefix + "corpus", "tokens")] == ended(DOCS)
    windows = tiercache.dataset(prefix + "corpus.bin", seq_len=16, eos=EOS)
    assert rows_of(windows) == joined(ended(DOCS), 16)[: len(windows)]
    assert rows_of(tiercache.sequences(windows, 24)) == joined(ended(DOCS), 24)
    tiercache.dataset(prefix, seq_len=16).save(tmp_path / "plain")
    again = tiercache.dataset(tmp_path / "plain", eos=EOS)
    assert (rows_of(again), again.fingerprint) == (rows_of(windows), windows.fingerprint)
    with pytest.raises(ConfigError, match=r"eos cannot be 65536.* are uint16"):
        tiercache.dataset(prefix, seq_len=16, eos=65536)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (megatron_of("b", DOCS) | {"b.bin": bytes(64)}, "b.bin is not a whole token file: it has 64 bytes"),
        (megatron_of("b", DOCS) | {"b.idx": megatron_of("b", DOCS)["b.idx"][:-8]}, "b.idx is cut short"),
        (datatrove_of("b", DOCS) | {"b.ds": bytes(64)}, "b.ds is not a whole token file"),
        ({"b.ds": bytes(8), "b.ds.index": np.array([3, 2, 4], "<u8").tobytes()}, "out of order"),
    ],
)
def test_damaged_token_files(store, prefix, objects, message):
    put(store, prefix, megatron_of("a", DOCS[:9]) | objects)
    with pytest.raises(DatasetError, match=message):
        tiercache.dataset(prefix)
    assert rows_of(packed(tiercache.dataset(prefix, on_error="skip"))) == joined(ended(DOCS[:9]), 16)


def test_mistakes_are_named(store, prefix):
    columns = {"text": ["w3", "w4"], "none": ["", None], "ids": [[3], [-1]], "two": [[3, 4], [5]], "n": [1, 2]}
    put(store, prefix, {"a.parquet": parquet_of(**columns, labels=[[3], [4]]), "bare.bin": bytes(64)})
    data = tiercache.dataset(prefix + "a.parquet")
    for arguments, kind, message in [
        ({"tokenizer": None}, ConfigError, "are text: pass tokenizer="),
        ({"tokenizer": 3}, ConfigError, "tokenizer cannot be 3"),
        ({"tokenizer": "./absent.json"}, ConfigError, "cannot load the tokenizer ./absent.json"),
        ({"field": "txet"}, ConfigError, "no column 'txet': did you mean 'text'"),
        ({"field": 3}, ConfigError, "field cannot be 3"),
        ({"seq_len": 0}, ConfigError, "seq_len cannot be 0"),
        ({"eos": 200}, ConfigError, "ids end at 199"),
        ({"eos": "</s>"}, ConfigError, "no such token"),
        ({"field": "none"}, DatasetError, "has no tokens"),
        ({"field": "ids"}, DatasetError, r"a.parquet:1: its ids go from -1"),
        ({"field": "two"}, DatasetError, r"a.parquet:0: it has 2 ids, and its labels has 1"),
        ({"field": "n"}, DatasetError, "must be a list of whole numbers"),
        ({"field": lambda row: row["body"]}, DatasetError, r"a.parquet:0: field=.* raised KeyError\('body'\)"),
        ({"field": lambda row: text_of(np.random.default_rng().integers(3, 99, 9))}, ConfigError, "another result"),
    ]:
        with pytest.raises(kind, match=message):
            packed(data, **arguments)
    with pytest.raises(ConfigError, match="sequences of each source first"):
        packed(tiercache.mix([(data, 1), (data, 2)]))
    with pytest.raises(ConfigError, match=r"no index of its documents.*seq_len=\.\.\., eos="):
        packed(tiercache.dataset(prefix + "bare.bin", seq_len=4, dtype="uint16"))
