"""`tiercache.sequences`: checking its arguments, and finding the documents in whatever dataset it is given."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from tiercache._base.arguments import one_of, whole_number
from tiercache._client.finding import FoundObjects
from tiercache._datasets.attached import Attached
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.in_memory import InMemory
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import Stored
from tiercache._datasets.text.counted import Count, Counted
from tiercache._datasets.text.encoder import Encoder
from tiercache._datasets.text.held import Held
from tiercache._datasets.text.packed import Sequences
from tiercache._datasets.text.tokenizer import Tokenizer
from tiercache._formats.tokens.documents import TokenDocuments
from tiercache._formats.tokens.fields import MOST_SEQ_LEN, checked_eos
from tiercache._formats.tokens.format import Tokens
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")


def _of_windows(windows: Stored) -> Dataset:
    """Open the files of token windows again, as the documents that their indexes list."""
    saved = windows.manifest
    found = FoundObjects(saved.table.dataset, saved.objects, saved.root, [], set(), {})
    options = {"dtype": saved.meta["dtype"]}
    return open_dataset(
        windows.cache, OpenRequest(tuple(saved.objects.urls), TokenDocuments.name, "raise", options), found
    )


def _counted(stored: Stored, data: Dataset, encoder: Encoder, count: Count | None) -> Dataset:
    """Count each of the samples that `data` has of a stored dataset once, in the order of their storage."""
    layout = stored.layout(stored.format.is_lazy)
    if data is stored and layout.index_at is Layout.index_at:
        return Counted.of(stored, encoder, count)
    indices = data.indices if isinstance(data, Selection) else np.arange(len(stored))
    places, ranks = np.unique(layout.place_of(indices), return_inverse=True)
    counted = Counted.of(stored.select(layout.index_at(places)), encoder, count)
    return counted if np.array_equal(ranks, np.arange(len(ranks))) else counted.select(ranks)


def documents_of(data: Dataset, encoder: Encoder, count: Count | None = None) -> Dataset:
    """Return the dataset as `Sequences` takes it, and count its documents where their lengths are not known."""
    data = data.base if isinstance(data, Sequences) else data
    inner = data.base if isinstance(data, Selection) else data
    if not len(data):
        raise ConfigError(f"{data!r} has no documents to pack")
    if isinstance(inner, Counted | Held):
        inner = inner.with_encoder(encoder)
        return inner.select(data.indices) if isinstance(data, Selection) else inner
    if isinstance(inner, InMemory | Attached):
        return Held.of(data, encoder)
    if not isinstance(inner, Stored) or (isinstance(inner.format, Tokens) and data is not inner):
        raise ConfigError(
            f"cannot pack {data!r}: pass one dataset of documents, or a selection of them. "
            "Make sequences of each source first, and then mix those or select from them"
        )
    if not isinstance(inner.format, Tokens | TokenDocuments):
        return _counted(inner, data, encoder, count)
    data = _of_windows(inner) if isinstance(inner.format, Tokens) else data
    if encoder.field in (None, "tokens"):
        return data
    return _counted(next(part for part in data.stored_parts() if isinstance(part, Stored)), data, encoder, count)


def eos_of(eos: Any, tokenizer: Tokenizer | None) -> int | None:
    if eos is None or eos is False:
        return tokenizer.eos if tokenizer and eos is None else None
    if isinstance(eos, str):
        if not (tokenizer and tokenizer.is_usable) or (number := tokenizer.id_of(eos)) is None:
            lack = "the tokenizer has no such token" if tokenizer else "there is no tokenizer"
            raise ConfigError(f"eos cannot be {eos!r}, since {lack}: pass the token's id")
        return number
    number = checked_eos(eos)
    if tokenizer and number >= tokenizer.facts.vocabulary:
        raise ConfigError(f"eos cannot be {number}: the tokenizer's ids end at {tokenizer.facts.vocabulary - 1}")
    return number


def packed(data: Any, seq_len: Any, tokenizer: Any, field: Any, eos: Any, whole: Any, count: Count | None) -> Dataset:
    """Do the work of `sequences`. With `count`, that does the counting pass."""
    if not isinstance(data, Dataset):
        raise ConfigError(f"cannot pack {data!r}: pass a dataset, such as tiercache.dataset(url)")
    seq_len, whole = whole_number(seq_len, "seq_len", 1, MOST_SEQ_LEN), one_of(whole, "whole", (False, True))
    with data.cache.client.opening():
        encoder = Encoder.of(tokenizer, field, data.cache)
        if eos is None and isinstance(data, Sequences):
            eos = False if data.eos is None else data.eos
        elif eos is None and isinstance(data, Stored):
            eos = data.manifest.meta["options"].get("eos")
        if tokenizer is not None or not isinstance(eos, str):
            eos_of(eos, encoder.tokenizer)  # so that a mistake shows before the counting pass
        documents = documents_of(data, encoder, count)
        inner = documents.base if isinstance(documents, Selection) else documents
        if len(skipped := documents.skipped) > len(data.skipped):
            log.warning("tiercache: %s, and are left out", skipped[-1])
        known = inner.encoder.tokenizer if isinstance(inner, Counted | Held) else encoder.tokenizer
        return Sequences(documents, seq_len, eos_of(eos, known), whole)


def sequences(
    data: Dataset,
    seq_len: int,
    *,
    tokenizer: Any = None,
    field: str | Callable[[dict[str, Any]], Any] | None = None,
    eos: int | str | None = None,
    whole: bool = False,
) -> Dataset:
    """Pack the documents of `data` into rows for a causal language model, as transformers takes them.

    A row has int64 `input_ids`, `labels` and `position_ids`, each `seq_len` long. Positions restart at each document.
    Labels are not shifted, and are -100 at each document's first token and at padding. The first call on a node counts
    the documents' tokens, unless `data` is a manifest that has the counts, or Megatron's or datatrove's files.

    Args:
        data: A dataset, or a selection of one, with a document in each sample.
        seq_len: The number of tokens in a row.
        tokenizer: For text: a tokenizer of `tokenizers` or transformers, or the path or Hub name of one.
        field: The column of text or of ids, by default `text` or `input_ids`. Or a function from a sample to its text,
            its ids, or a dict with `input_ids` and `labels`.
        eos: The token, or its id, that ends each document and pads. None is the tokenizer's own, if it names one,
            and False adds none. A document that ends in it already gets no second one.
        whole: Keep documents whole, and pack them best-fit. By default they are joined and cut.
    """
    return packed(data, seq_len, tokenizer, field, eos, whole, None)
