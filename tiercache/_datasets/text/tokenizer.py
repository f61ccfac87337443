"""A user's tokenizer, in one form whichever library made it."""

import functools
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tiercache._base.extras import require
from tiercache._client.cache import Cache
from tiercache._datasets.text import tokenizer_files
from tiercache._formats.manifest import digest
from tiercache.errors import ConfigError

# A manifest's digest of a tokenizer covers its ids for these texts, so they must never change.
_PROBES = (
    "The Quick brown fox doesn't jump over 1234567 lazy dogs, naïvely.",
    "  def f(x):\n\n\treturn  x**2  # ok \r\n",
    "Ünïcödé e\u0301 \ufb01 Привет 你好 🙂",
)
_PROBED_TOKENS = 256


class Facts(msgspec.Struct, frozen=True):
    """What a manifest records of a tokenizer.

    `digest` covers its vocabulary and what it makes of some texts, so it is the same in any library and version.
    `prefix` and `suffix` are the special tokens that it puts around a text.
    """

    digest: str
    vocabulary: int
    prefix: list[int]
    suffix: list[int]
    specials: list[int]


def _facts(vocabulary: dict[str, int], encode: Callable[[str, bool], list[int]], specials: list[int]) -> Facts:
    def attempt(text: str, with_specials: bool = False) -> list[int]:
        try:
            return encode(text, with_specials)
        except Exception:  # all that a tokenizer with no unknown token raises for a word that it lacks
            return []

    entries = sorted((number, token) for token, number in vocabulary.items())
    if not entries:
        raise ConfigError("the tokenizer has no vocabulary: train it, or load one that is trained")
    ordinary = sorted({token for _, token in entries[:: len(entries) // _PROBED_TOKENS + 1]})
    texts = [*_PROBES, " ".join(ordinary), *ordinary]
    probed = list(map(attempt, texts))
    inner, outer = next(((ids, attempt(text, True)) for text, ids in zip(texts, probed, strict=True) if ids), ([], []))
    at = next((at for at in range(len(outer)) if outer[at : at + len(inner)] == inner), None)
    prefix, suffix = ([], []) if at is None else (outer[:at], outer[at + len(inner) :])
    return Facts(digest(entries, probed, prefix, suffix), entries[-1][0] + 1, prefix, suffix, sorted(specials))


@functools.lru_cache(maxsize=4)
def _backend(packed: bytes, splits_specials: bool) -> Any:
    """A copy of our own, which neither cuts nor pads whatever the user's does, and which many threads may share."""
    backend = require("tokenizers", "text").Tokenizer.from_str(zlib.decompress(packed).decode())
    backend.encode_special_tokens = splits_specials
    return backend


@functools.lru_cache(maxsize=4)
def _from_json(text: str, splits_specials: bool) -> "Tokenizer":
    parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    packed = zlib.compress(msgspec.json.encode(parts | {"truncation": None, "padding": None}), 1)
    backend = _backend(packed, splits_specials)
    if getattr(backend.model, "dropout", None):
        raise ConfigError("the tokenizer has BPE dropout, but a document must always give the same tokens: turn it off")
    facts = _facts(
        backend.get_vocab(),
        lambda text, with_specials: backend.encode(text, add_special_tokens=with_specials).ids,
        list(backend.get_added_tokens_decoder()),
    )
    recipe = digest(np.frombuffer(zlib.decompress(packed), np.uint8), splits_specials)
    return Tokenizer("", facts, recipe, None, splits_specials, packed)


@dataclass(frozen=True)
class Tokenizer:
    """It is either `packed`, which is a compressed `tokenizer.json`, or a transformers tokenizer that is `in_python`.

    `recipe` changes with any detail of it. One that came from a manifest may have neither form.
    """

    name: str
    facts: Facts
    recipe: str
    eos: int | None
    splits_specials: bool = False
    packed: bytes = b""
    in_python: Any = None

    @classmethod
    def of(cls, given: Any, cache: Cache) -> "Tokenizer":
        name, eos = getattr(given, "name_or_path", ""), getattr(given, "eos_token_id", None)
        if isinstance(given, str | os.PathLike):
            given, eos = tokenizer_files.load(cache, name := os.fspath(given))
        name = str(name).partition("?")[0]
        backend = getattr(given, "backend_tokenizer", given)
        if hasattr(backend, "to_str") and hasattr(backend, "encode_batch"):
            splits = getattr(given, "split_special_tokens", getattr(backend, "encode_special_tokens", False))
            return replace(_from_json(backend.to_str(), bool(splits)), name=name, eos=eos)
        if not (callable(given) and hasattr(given, "get_vocab") and hasattr(given, "all_special_ids")):
            raise ConfigError(
                f"tokenizer cannot be {given!r}: pass a tokenizer of `tokenizers` or transformers, or the path of a "
                "tokenizer.json. To use another library, pass a function that returns a row's ids as field"
            )
        facts = _facts(
            given.get_vocab(),
            lambda text, with_specials: given(text, add_special_tokens=with_specials, verbose=False)["input_ids"],
            list(given.all_special_ids),
        )
        recipe = digest(facts.digest, type(given).__name__, getattr(given, "split_special_tokens", False))
        return cls(name, facts, recipe, eos, in_python=pickle.loads(pickle.dumps(given)))

    def __str__(self) -> str:
        name = f"{self.name} " if self.name else "a tokenizer "
        return f"{name}with {self.facts.vocabulary:,} tokens and the digest {self.facts.digest[:12]}"

    @property
    def is_usable(self) -> bool:
        return bool(self.packed) or self.in_python is not None

    @cached_property
    def _fast(self) -> Any:
        return _backend(self.packed, self.splits_specials)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fast"}

    def id_of(self, token: str) -> int | None:
        number: int | None = self._fast.token_to_id(token) if self.packed else self.in_python.get_vocab().get(token)
        return number

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, with the special tokens around it that it does not already have. It frees the GIL."""
        if self.packed:
            every = [encoding.ids for encoding in self._fast.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            every = self.in_python(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        prefix, suffix = self.facts.prefix, self.facts.suffix
        for ids in filter(None, every) if prefix or suffix else ():
            if ids[: len(prefix)] != prefix:
                ids[:0] = prefix
            if suffix and ids[-len(suffix) :] != suffix:
                ids += suffix
        return every
