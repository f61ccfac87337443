"""A small tokenizer, corpora in each form, and packing written out plainly to compare with."""

import io
import itertools
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers

EOS, BOS, WORDS = 0, 1, 200
FIELDS = ("input_ids", "labels", "position_ids")


def word_tokenizer(shift=0):
    """The word `w7` has the id 7, unless the ids are shifted."""
    words = {f"w{number}": 3 + (number - 3 + shift) % (WORDS - 3) for number in range(3, WORDS)}
    tokenizer = Tokenizer(models.WordLevel({"<eos>": EOS, "<bos>": BOS, "<unk>": 2} | words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<eos>", "<bos>"])
    return tokenizer


def documents(count, most=40, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, WORDS, length).tolist() for length in random.integers(1, most, count)]


def text_of(ids):
    return " ".join(f"w{number}" for number in ids)


def parquet_of(group_rows=16, **columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=group_rows)
    return file.getvalue()


def put_text(store, prefix, docs, files=3, first=0):
    for number, part in enumerate(np.array_split(np.arange(len(docs)), files), first):
        store.put(f"{prefix}{number}.parquet", parquet_of(text=[text_of(docs[at]) for at in part], number=part))


def megatron_of(name, docs, sentence=7):
    """Each document is several sequences, as with `--split-sentences`."""
    cuts = [[len(doc[at : at + sentence]) for at in range(0, len(doc), sentence)] for doc in docs]
    lengths = np.array([*itertools.chain(*cuts)], "<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(docs) + 1)
    arrays = lengths, 2 * (lengths.cumsum() - lengths).astype("<i8"), np.cumsum([0, *map(len, cuts)]).astype("<i8")
    return {f"{name}.bin": _flat(docs), f"{name}.idx": header + b"".join(array.tobytes() for array in arrays)}


def datatrove_of(name, docs):
    return {f"{name}.ds": _flat(docs), f"{name}.ds.index": np.cumsum([*map(len, docs)]).astype("<u8").tobytes()}


def _flat(docs):
    return np.array([*itertools.chain(*docs)], "<u2").tobytes()


def rows_of(data):
    samples = data.__getitems__(range(len(data)))
    assert all(sample.keys() == {*FIELDS} for sample in samples)
    assert {sample[name].dtype for sample in samples for name in FIELDS} == {np.dtype(np.int64)}
    return [[sample[name].tolist() for name in FIELDS] for sample in samples]


def joined(docs, seq_len, pad=EOS, labels=None):
    """The rows of these documents, which already have their ends."""
    pairs = zip(docs, labels or docs, strict=True)
    tokens = [
        (token, label, at == 0) for doc, own in pairs for at, (token, label) in enumerate(zip(doc, own, strict=True))
    ]
    tokens += [(pad, -100, at == 0) for at in range(-len(tokens) % seq_len)]
    rows = []
    for first in range(0, len(tokens), seq_len):
        rows.append(row := [[], [], []])
        for at, (token, label, starts) in enumerate(tokens[first : first + seq_len]):
            starts |= at == 0
            row[0].append(token)
            row[1].append(-100 if starts else label)
            row[2].append(0 if starts else row[2][-1] + 1)
    return rows


def ended(docs):
    return [[*doc, EOS] for doc in docs]
