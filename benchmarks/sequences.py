"""Packed sequences: how full they are, their loss, their rate beside other loaders, and the counting pass.

It downloads GPT-2's tokenizer. Zephon is measured where it is installed.
"""

import functools
import importlib.util
import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tiercache
from benchmarks.harness import Row, drain, seconds_of
from tiercache._datasets.sequences import packed
from tiercache._datasets.text import counting
from tiercache_adapters.torch import Loader

_SEQ_LEN, _BATCH, _EOS = 2048, 16, 50256
_TEXT, _DOCUMENTS, _FILES, _GROUP_ROWS = "s3://bench/text/", 16_000, 4, 1000
_FIRST_BATCH = """
import json, sys, time
started = time.perf_counter()
import tiercache
from tiercache_adapters.numpy import Loader
with Loader(tiercache.dataset(sys.argv[1]), int(sys.argv[2]), shuffle=True) as loader:
    batches, most = iter(loader), 0
    for step in range(int(sys.argv[3])):
        next(batches)
        seconds = seconds if step else time.perf_counter() - started
        status = dict(line.split(":") for line in open("/proc/self/status"))
        most = max(most, int(status["RssAnon"].split()[0]) * 1024)
print(json.dumps([seconds, most]))
"""


def _web_lengths(count, seed):
    """Log-normal, with a median of 490 tokens and a mean of 900. One document in ten is longer than a row."""
    return np.random.default_rng(seed).lognormal(6.2, 1.1, count).astype(np.int64) + 1


@functools.cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=1 << 30)


def _text_files(bench):
    """GPT-2's own words with Zipf's frequencies. One in ten is joined to the next, and so is rare."""
    paths = [bench.directory / "text" / f"{number}.parquet" for number in range(_FILES)]
    if not all(path.exists() for path in paths):
        vocabulary = sorted(_tokenizer().get_vocab().items(), key=lambda item: item[1])
        words = np.array([word[1:] for word, _ in vocabulary if word[0] == "Ġ" and word[1:].isascii()], object)
        odds = 1 / np.arange(3, len(words) + 3)
        paths[0].parent.mkdir(exist_ok=True)
        for number, path in enumerate(paths):
            random, lengths = np.random.default_rng(number), _web_lengths(_DOCUMENTS // _FILES, number)
            chosen = random.choice(words, lengths.sum(), p=odds / odds.sum())
            chosen += np.where(random.random(len(chosen)) < 0.1, "", " ").astype(object)
            texts = ["".join(part) for part in np.split(chosen, lengths.cumsum()[:-1])]
            pq.write_table(pa.table({"text": texts}), path.with_suffix(".partial"), row_group_size=_GROUP_ROWS)
            path.with_suffix(".partial").rename(path)
    bench.store.mount(_TEXT, paths[0].parent)
    return paths


def _megatron(stem, lengths):
    """A corpus whose tokens are all zero, in a file with no blocks."""
    with open(f"{stem}.idx", "wb") as index, open(f"{stem}.bin", "wb") as tokens:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        for array in (lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)):
            index.write(array.data)
        tokens.truncate(2 * int(lengths.sum()))


def fullness(bench):
    _text_files(bench)
    with bench.node() as node:
        for whole, target in ((False, 1.0), (True, 0.99)):
            data = tiercache.sequences(node.dataset(_TEXT), _SEQ_LEN, tokenizer=_tokenizer(), whole=whole)
            padding = []
            with Loader(data, 256) as loader:
                for batch in loader:
                    padding += ((batch["input_ids"] == _EOS) & (batch["labels"] == -100)).sum(1).tolist()
            full = 1 - sum(padding) / (len(padding) * _SEQ_LEN)
            yield Row(
                f"packing web-like lengths into 2,048{', with `whole=True`' * whole}",
                f"{target:.0%} full",
                f"{full:.2%} of {len(padding):,} rows; {sum(count > 1 for count in padding):,} have padding",
                round(full, 3) >= target,
            )


def packed_loss(bench):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=500, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    config.initializer_range, config.use_cache = 0.3, False  # large weights, so that a wrong context shows
    model, random = LlamaForCausalLM(config).eval(), np.random.default_rng(0)
    documents = [[*random.integers(1, 500, length).tolist(), 0] for length in (90, 7, 40, 100)]
    with bench.node() as node, bench.scratch() as folder, torch.no_grad():
        pq.write_table(pa.table({"input_ids": documents}), folder / "ids.parquet")
        row = tiercache.sequences(node.dataset(folder / "ids.parquet"), 256, eos=0, whole=True)[0]
        together = model(**{name: torch.from_numpy(value)[None] for name, value in row.items()}).loss.item()
        losses = [model(ids := torch.tensor([one]), labels=ids).loss.item() for one in documents]
    alone = np.average(losses, weights=[len(one) - 1 for one in documents])
    yield Row(
        "a tiny Llama on a packed row",
        "the loss of its documents run one by one",
        f"{together:.6f} against {alone:.6f}",
        abs(together - alone) < 1e-4,
    )


def _datasets_batches(paths):
    import datasets
    from torch.utils.data import DataLoader

    def pack(rows):
        """It returns arrays, since `with_format` would convert lists a token at a time, and triple the work."""
        documents = _tokenizer()(rows["text"], return_attention_mask=False)["input_ids"]
        ids = np.concatenate([[*one, _EOS] for one in documents])
        return {"input_ids": list(ids[: len(ids) - len(ids) % _SEQ_LEN].reshape(-1, _SEQ_LEN))}

    stream = datasets.IterableDataset.from_parquet(list(map(str, paths)), columns=["text"])
    return DataLoader(stream.map(pack, batched=True, remove_columns=["text"]), _BATCH)


def _grain_batches(paths):
    import grain

    class Unbatched(grain.experimental.FlatMapTransform):
        max_fan_out = 256

        def flat_map(self, rows):
            documents = _tokenizer()(rows["text"].tolist(), return_attention_mask=False)["input_ids"]
            return [{"input_ids": np.array([*ids, _EOS])} for ids in documents]

    files = [grain.experimental.ParquetIterDataset(str(path)) for path in paths]
    rows = grain.experimental.InterleaveIterDataset(files, cycle_length=1)
    rows = rows.batch(256, batch_fn=lambda some: {"text": np.array([row["text"] for row in some], object)})
    documents = grain.experimental.FlatMapIterDataset(rows, Unbatched())
    return grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"input_ids": _SEQ_LEN}).batch(_BATCH)


def _zephon_batches(paths):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    (folder := paths[0].parent.with_name("text-first")).mkdir(exist_ok=True)  # it reads whole folders
    for path in paths:
        shutil.copy(path, folder)
    source = StaticMixtureWorkSource([Dataset.from_path("text", str(folder))], {"text": 1.0}, chunk_size=50)
    pipeline = Pipeline(source).tokenize(_tokenizer(), field="text", add_attention_mask=False, special_tokens="eos")
    return (batch.to_training() for batch in pipeline.pack_flat(_SEQ_LEN, algorithm="wrap").batch(_BATCH))


def _rate(batches):
    """Rows a second over one epoch."""
    started = time.perf_counter()
    rows = sum(len(batch["input_ids"]) for batch in batches)
    return rows / (time.perf_counter() - started)


def packed_text(bench):
    paths = _text_files(bench)[:1]
    with bench.node() as node:
        data = tiercache.sequences(node.dataset(_TEXT + paths[0].name), _SEQ_LEN, tokenizer=_tokenizer())
        with Loader(data, _BATCH, shuffle=True) as loader:
            drain(loader)
            ours = float(np.median([_rate(loader) for _ in range(5)]))
    peers = {"datasets": _datasets_batches, "grain": _grain_batches, "zephon": _zephon_batches}
    for name, batches in peers.items():
        if importlib.util.find_spec(name):
            theirs, has_target = _rate(batches(paths)), name == "datasets"
            yield Row(
                f"packed rows of 2,048 from Parquet text, later epochs, against `{name}` on local files",
                "10x" * has_target,
                f"{ours / theirs:.0f}x ({ours:,.0f} rows a second against {theirs:,.0f})",
                ours >= 10 * theirs if has_target else None,
            )


def counting_pass(bench):
    paths, backend = _text_files(bench)[:2], _tokenizer().backend_tokenizer
    texts, urls, counts = pq.read_table(paths)["text"].to_pylist(), [_TEXT + path.name for path in paths], []

    def bare():
        batches = (texts[at : at + _GROUP_ROWS] for at in range(0, len(texts), _GROUP_ROWS))
        counts.append(sum(len(one) for batch in batches for one in backend.encode_batch_fast(batch)))

    def ours():
        with bench.node() as node:
            return seconds_of(lambda: tiercache.sequences(node.dataset(urls), _SEQ_LEN, tokenizer=_tokenizer()))

    bare_seconds, our_seconds = np.min([(seconds_of(bare), ours()) for _ in range(2)], axis=0)
    tokens = counts[0]
    yield Row(
        f"the counting pass over {len(texts):,} documents, cold, with opening and caching the tokens",
        "80% of the bare tokenizer's rate",
        f"{bare_seconds / our_seconds:.0%} ({tokens / our_seconds:,.0f} tokens a second against "
        f"{tokens / bare_seconds:,.0f} for `encode_batch_fast` on texts in memory)",
        bare_seconds / our_seconds >= 0.8,
    )


def _large_manifest(bench, count, files, whole):
    """The corpus and its manifests are kept, since packing it best-fit takes minutes."""
    (folder := bench.directory / f"documents-{count}-{files}").mkdir(exist_ok=True)
    if not (folder / "one.idx").exists():
        _megatron(folder / "partial", _web_lengths(count // files, 0))
        for suffix in (".bin", ".idx"):
            (folder / f"partial{suffix}").rename(folder / f"one{suffix}")
    names = itertools.product(range(files), (".bin", ".idx"))
    bench.store.mount_files({f"s3://bench/corpus/{number}{end}": folder / f"one{end}" for number, end in names})
    if not (path := folder / f"{whole}.tiercache").exists():
        with bench.node() as node:
            tiercache.sequences(node.dataset("s3://bench/corpus/"), _SEQ_LEN, eos=1, whole=whole).save(path)
    return path


def _text_manifest(bench, count):
    """Copies of one file. Only the first is tokenized, since the others have the same counts."""
    copies, path = count * _FILES // _DOCUMENTS, bench.directory / f"text-{count}.tiercache"
    bench.copies("s3://bench/much-text/", _text_files(bench)[:1], copies)

    def repeated(blocks, encoder):
        return counting.joined([counting.count(blocks, encoder, range(len(blocks) // copies))] * copies)

    if not path.exists():
        with bench.node() as node:
            packed(node.dataset("s3://bench/much-text/"), _SEQ_LEN, _tokenizer(), None, None, False, repeated).save(
                path
            )
    return path


def _first_batch(bench, work, path, batch_size, steps):
    with bench.node() as node:
        command = [sys.executable, "-c", _FIRST_BATCH, *map(str, (path, batch_size, steps))]
        seconds, private_bytes = json.loads(subprocess.check_output(command, env=os.environ | node.environment()))
    return Row(
        work,
        "first batch within 10 s; under 300 MB of private memory",
        f"{seconds:.1f} s; {private_bytes / 1e6:.0f} MB over {steps} batches of {batch_size}; "
        f"a manifest of {path.stat().st_size / 1e6:.0f} MB",
        seconds < 10 and private_bytes < 300e6,
    )


def many_documents(bench, count=100_000_000, files=50):
    for whole in (False, True):
        work = f"{count:,} of Megatron's documents from a manifest, cold{', with `whole=True`' * whole}"
        yield _first_batch(bench, work, _large_manifest(bench, count, files, whole), 256, 20)


def many_texts(bench, count=100_000_000):
    work = f"{count:,} documents of Parquet text from a manifest, on a node that has no tokens yet"
    yield _first_batch(bench, work, _text_manifest(bench, count), 8, 2)


CASES = (fullness, packed_loss, packed_text, counting_pass, many_documents, many_texts)
