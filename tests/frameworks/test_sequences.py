"""Packed sequences with transformers' models and tokenizers, and in the docs' examples."""

import pickle

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import tiercache
from tests.frameworks.examples import run_example
from tests.pages import run_page
from tests.sequences.helpers import (
    BOS,
    EOS,
    FIELDS,
    WORDS,
    documents,
    ended,
    joined,
    parquet_of,
    put_text,
    rows_of,
    text_of,
    word_tokenizer,
)
from tiercache._base.fingerprint import fingerprint
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")
DOCS = documents(40)


def wrapped(tokenizer):
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", bos_token="<bos>", pad_token="<eos>")


def test_the_guide_runs_and_prints_what_it_shows(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("language-models.md", cli, capsys)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_have_the_loss_of_their_documents_run_one_by_one(store, prefix, attention):
    put_text(store, prefix, DOCS)
    data = tiercache.sequences(tiercache.dataset(prefix), 96, tokenizer=wrapped(word_tokenizer()), whole=True)
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=WORDS, initializer_range=0.3, use_cache=False, attn_implementation=attention, **size
    )
    model = LlamaForCausalLM(config).eval()
    with torch.no_grad(), Loader(data, len(data)) as loader:
        (batch,) = loader
        packed = model(**{name: batch[name] for name in FIELDS}).loss.item()
        leaky = model(batch["input_ids"], labels=batch["labels"]).loss.item()
        losses = [model(ids := torch.tensor([doc]), labels=ids).loss.item() for doc in ended(DOCS)]
    assert packed == pytest.approx(np.average(losses, weights=list(map(len, DOCS))), abs=1e-4)
    assert packed != pytest.approx(leaky, abs=1e-3)


def test_the_examples_cu_seqlens_and_block_mask_keep_documents_apart(store, prefix):
    put_text(store, prefix, [[3] * 4, [4] * 8, [5]], files=1)
    with Loader(tiercache.sequences(tiercache.dataset(prefix), 10, tokenizer=word_tokenizer(), eos=EOS), 2) as loader:
        (batch,) = loader
    made = run_example("sequences.md", "Attention within documents", batch=batch)
    assert (made["cu_seqlens"].tolist(), made["max_seqlen"]) == ([0, 5, 10, 14, 16, 20], 5)
    mask = made["block_mask"].mask_mod(1, 0, torch.arange(10)[:, None], torch.arange(10))
    assert torch.equal(mask, torch.block_diag(*(torch.ones(size, size) for size in (4, 2, 4))).tril().bool())


def test_a_chat_template_is_tokenized_once_and_anew_when_it_changes(store, prefix, tmp_path):
    backend = word_tokenizer()
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = wrapped(backend)
    messages = [[{"role": "w3", "content": text_of(doc)}] for doc in DOCS]
    store.put(prefix + "a.parquet", parquet_of(messages=messages))

    def chat(row):
        return tokenizer.apply_chat_template(row["messages"], tokenize=False)

    recipes = []
    for word in (8, 8, 9):
        tokenizer.chat_template = (
            f"<bos>{{% for m in messages %}} {{{{m.role}}}} w{word} {{{{m.content}}}}<eos>{{% endfor %}}"
        )
        data = tiercache.sequences(tiercache.dataset(prefix), 32, tokenizer=tokenizer, field=chat)
        assert rows_of(data) == joined(ended([BOS, 3, word, *doc] for doc in DOCS), 32)
        recipes.append(data.documents.encoder.recipe)
    assert recipes[0] == recipes[1] != recipes[2]


def test_a_function_may_call_a_tokenizer_with_several_settings(store, prefix):
    put_text(store, prefix, docs := documents(600))
    tokenizer = wrapped(word_tokenizer())

    def title_and_body(row):
        return tokenizer.encode(row["text"]) + tokenizer.encode(row["text"], truncation=True, max_length=2)

    before = fingerprint(title_and_body)
    data = tiercache.sequences(tiercache.dataset(prefix), 64, field=title_and_body, eos=EOS)
    assert rows_of(data) == joined(ended(doc + doc[:2] for doc in docs), 64)
    assert fingerprint(title_and_body) == before
    tokenizer.truncation_side = "left"
    assert fingerprint(title_and_body) != before


def test_a_tokenizer_is_the_same_in_either_library(store, prefix, cli, tmp_path):
    put_text(store, prefix, DOCS)
    (tokenizer := wrapped(word_tokenizer())).save_pretrained(tmp_path / "model")
    assert cli("index", prefix, "--tokenizer", tmp_path / "model", "-o", tmp_path / "counts").code == 0
    tokenizer(["w3", "w3 w4"], padding=True, truncation=True, max_length=1)
    data = tiercache.sequences(tiercache.dataset(tmp_path / "counts"), 16, tokenizer=tokenizer)
    assert rows_of(data) == joined(ended(DOCS), 16)


def test_a_tokenizer_in_python(store, prefix, tmp_path):
    put_text(store, prefix, DOCS)
    tokenizer = ByT5Tokenizer()
    (data := tiercache.sequences(tiercache.dataset(prefix), 64, tokenizer=tokenizer)).save(tmp_path / "rows")
    rows = joined(tokenizer(list(map(text_of, DOCS)))["input_ids"], 64, pad=tokenizer.eos_token_id)
    assert rows_of(pickle.loads(pickle.dumps(data))) == rows_of(
        tiercache.dataset(tmp_path / "rows", tokenizer=tokenizer)
    )
    assert rows_of(data) == rows
    with pytest.raises(tiercache.ConfigError, match="need tokenizer="):
        tiercache.dataset(tmp_path / "rows")[0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_stock_data_loaders_workers(store, prefix, cli, start):
    put_text(store, prefix, DOCS)
    data = tiercache.sequences(tiercache.dataset(prefix), 16, tokenizer=wrapped(word_tokenizer()))
    assert cli("evict", prefix).code == 0
    (batch,) = torch.utils.data.DataLoader(data, len(data), num_workers=1, multiprocessing_context=start)
    assert torch.stack([batch[name] for name in FIELDS], 1).tolist() == joined(ended(DOCS), 16)
