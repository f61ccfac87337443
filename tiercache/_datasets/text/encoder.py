"""From a dataset's rows to the tokens of their documents. No I/O."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.fingerprint import fingerprint
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._client.cache import Cache
from tiercache._datasets.text.ids import ID_DTYPE, MisfitError, is_labelled, tokens_of
from tiercache._datasets.text.tokenizer import Facts, Tokenizer
from tiercache._formats.common import tabular
from tiercache._formats.manifest import digest
from tiercache.errors import ConfigError, DatasetError

Row = dict[str, Any]
Field = str | Callable[[Row], Any]
Describe = Callable[[int], str]
"""Gives the key of the row at a position, for an error."""

FIRST_ROWS = 1024
"""How many rows `Encoder.settled` wants, since a function may leave most out."""

_PROBED_DOCUMENTS = 8
_TEXT_FIELDS, _ID_FIELDS = ("text", "txt"), ("input_ids", "tokens")
_BATCH_CHARACTERS = 1 << 18  # a tokenizer holds about 100 bytes for each token of a batch


_locks: dict[int, threading.RLock] = {}  # by process, since a fork could leave one held


class Encoded(NamedTuple):
    """The tokens of some documents, end to end, with a label beside each where they have their own."""

    tokens: NDArray[Any]
    lengths: Ints
    lasts: Ints
    """Each document's last token where that could be an `eos`, and otherwise -1."""


def _called(function: Callable[[Row], Any], row: Row) -> Any:
    """Call a user's function. Threads take turns where it could use a tokenizer of transformers.

    Such a tokenizer keeps each call's truncation and padding as its settings, so another thread's call would get them.
    """
    if "transformers" not in sys.modules:
        return function(dict(row))
    with _locks.setdefault(os.getpid(), threading.RLock()):
        return function(dict(row))


def _usual_field(columns: list[str], has_tokenizer: bool, name: str) -> str:
    usual = (*_TEXT_FIELDS, *_ID_FIELDS) if has_tokenizer else (*_ID_FIELDS, *_TEXT_FIELDS)
    own = [column for column in columns if not column.startswith("__")]
    if field := next((column for column in usual if column in own), own[0] if len(own) == 1 else None):
        return field
    raise ConfigError(f"pass field=, the column of {name} that holds the documents: it has {tabular.listed(own)}")


def _batches(texts: list[str]) -> Iterator[list[str]]:
    turns = starts_of(ints(list(map(len, texts))))[:-1] // _BATCH_CHARACTERS
    edges = [*np.flatnonzero(np.diff(turns, prepend=-1)).tolist(), len(texts)]
    return (texts[first:end] for first, end in itertools.pairwise(edges))


@dataclass(frozen=True)
class Encoder:
    """Makes documents of rows. `field` is a column or a function, and None for a function that a manifest lacks.

    The fields from `probe` on are set by `settled`, which looks at some rows.
    """

    tokenizer: Tokenizer | None
    field: Field | None
    function_recipe: str = ""
    function_name: str = ""
    probe: str = ""
    """A digest of the first documents that the function makes."""
    is_text: bool = False
    has_labels: bool = False

    @classmethod
    def of(cls, tokenizer: Any, field: Any, cache: Cache) -> "Encoder":
        if not (field is None or isinstance(field, str) or callable(field)):
            raise ConfigError(f"field cannot be {field!r}: pass a column's name, or a function that takes a row")
        ours = None if tokenizer is None else Tokenizer.of(tokenizer, cache)
        if callable(field):
            return cls(ours, field, fingerprint(field), getattr(field, "__qualname__", type(field).__name__))
        return cls(ours, field)

    @property
    def recipe(self) -> str:
        """Changes with anything that could change the tokens."""
        field = self.field if isinstance(self.field, str) else None
        return digest(self.tokenizer and self.tokenizer.recipe, field, self.function_recipe, self.probe)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        is_small = self.is_text and self.tokenizer and self.tokenizer.facts.vocabulary <= 1 << 16
        return np.dtype("<u2") if is_small else ID_DTYPE

    def settled(self, rows: list[Row], describe: Describe, name: str) -> "Encoder":
        """Return the encoder for a dataset that starts with these rows, or raise if they make no documents."""
        field, columns = self.field, list(dict.fromkeys(itertools.chain(*rows)))
        if field is None:
            field = _usual_field(columns, self.tokenizer is not None, name)
        if isinstance(field, str):
            tabular.check_known([field], columns, name)
        found = replace(self, field=field)
        documents = ((at, value) for at, value in enumerate(found._values(rows, describe)) if value is not None)
        firsts = dict(itertools.islice(documents, _PROBED_DOCUMENTS))
        is_text = isinstance(firsts[min(firsts)], str) if firsts else self.tokenizer is not None
        if is_text and not self.tokenizer:
            raise ConfigError(f"the documents of {name} are text: pass tokenizer=")
        has_labels = not is_text and (not firsts or any(map(is_labelled, firsts.values())))
        found = replace(found, is_text=is_text, has_labels=has_labels)
        if isinstance(field, str):
            return found
        once, again = (digest(*found.encode(rows[: max(firsts, default=0) + 1], describe)) for _ in range(2))
        if once != again:
            raise ConfigError(
                f"field={self.function_name} gives another result each time, but a row must always give the same "
                "document: draw any random choice from the row itself"
            )
        return replace(found, probe=once)

    def _values(self, rows: list[Row], describe: Describe) -> Iterator[Any]:
        """Yield each row's text, or a mapping with its `input_ids`, or None where it has no document."""
        field = self.field
        assert field is not None
        for at, row in enumerate(rows):
            try:
                value = row.get(field) if isinstance(field, str) else _called(field, row)
                value = value.decode("utf-8-sig") if isinstance(value, bytes) else value
            except Exception as error:
                cause = (
                    f"field={self.function_name} raised {error!r}" if callable(field) else f"it is not UTF-8 ({error})"
                )
                raise DatasetError(f"cannot make a document of {describe(at)}: {cause}") from error
            if value is None or isinstance(value, str | Mapping):
                yield value
            else:
                yield (row if isinstance(field, str) else {}) | {"input_ids": value}

    def _texts(self, texts: list[str]) -> tuple[list[NDArray[Any]], list[int]]:
        assert self.tokenizer is not None
        parts, lengths = [], []
        for batch in _batches(texts):
            try:
                every = self.tokenizer.encode(batch)
            except TypeError:  # JSON can hold half of a surrogate pair, which is no character
                every = self.tokenizer.encode(
                    [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in batch]
                )
            counts = list(map(len, every))
            parts.append(np.fromiter(itertools.chain.from_iterable(every), self.dtype, sum(counts))[:, None])
            lengths += counts
        return parts, lengths

    def encode(self, rows: list[Row], describe: Describe) -> Encoded:
        """Return the rows' documents. A row that is null or empty has no tokens."""
        values: list[Any] = []
        for at, value in enumerate(self._values(rows, describe)):
            try:
                if self.is_text and not isinstance(value, str | None):
                    raise MisfitError("it is not text, as the first rows are")
                values.append((value or "") if self.is_text else tokens_of(value, self.has_labels))
            except MisfitError as error:
                raise DatasetError(f"cannot make a document of {describe(at)}: {error}") from None
        parts, counts = self._texts(values) if self.is_text else (values, list(map(len, values)))
        tokens, lengths = np.concatenate([np.empty((0, 1 + self.has_labels), self.dtype), *parts]), ints(counts)
        lasts = np.full_like(lengths, -1)
        lasts[lengths > 0] = tokens[lengths.cumsum()[lengths > 0] - 1, 0]
        if self.is_text and self.tokenizer:
            lasts[~np.isin(lasts, self.tokenizer.facts.specials)] = -1
        return Encoded(tokens, lengths, lasts)

    def store(self) -> tuple[dict[str, Any], Arrays]:
        """Return a manifest's metadata and arrays. They hold a tokenizer's JSON, but never any code."""
        meta = {name: getattr(self, name) for name in self.__dataclass_fields__}
        meta |= {"field": self.field if isinstance(self.field, str) else None, "tokenizer": None}
        if (tokenizer := self.tokenizer) is None:
            return meta, {}
        meta["tokenizer"] = {name: getattr(tokenizer, name) for name in ("name", "recipe", "eos", "splits_specials")}
        meta["tokenizer"] |= msgspec.structs.asdict(tokenizer.facts)
        return meta, {"tokenizer": np.frombuffer(tokenizer.packed, np.uint8)}

    @classmethod
    def load(cls, meta: dict[str, Any], arrays: Arrays) -> "Encoder":
        if (saved := meta["tokenizer"]) is None:
            return cls(**meta)
        facts, packed = msgspec.convert(saved, Facts), arrays["tokenizer"].tobytes()
        tokenizer = Tokenizer(saved["name"], facts, saved["recipe"], saved["eos"], saved["splits_specials"], packed)
        return replace(cls(**meta), tokenizer=tokenizer)

    def with_given(
        self, given: "Encoder", first_rows: Callable[[], tuple[list[Row], Describe]], name: str
    ) -> "Encoder":
        """Return this encoder of a manifest with the user's own tokenizer and function, which must be the same."""
        ours, theirs = self.tokenizer, given.tokenizer
        if self.is_text and ours and theirs and ours.facts.digest != theirs.facts.digest:
            raise ConfigError(
                f"wrong tokenizer: the tokens of {name} were counted with {ours}, and this is {theirs}. "
                "Pass that tokenizer, or count the documents again with this one"
            )
        merged = replace(self, tokenizer=theirs or ours)
        if given.field is None or given.field == self.field:
            return merged
        if callable(given.field) and self.function_recipe:
            merged = replace(merged, field=given.field, function_recipe=given.function_recipe)
            if merged.missing or (given.probe or merged.settled(*first_rows(), name).probe) == self.probe:
                return merged
        raise ConfigError(
            f"wrong field: the tokens of {name} were counted with {self._field_name}, which makes other documents "
            f"than {given._field_name}. Pass that field, or count the documents again with this one"
        )

    @property
    def _field_name(self) -> str:
        return f"the function {self.function_name}" if self.function_recipe else f"the column {self.field!r}"

    @property
    def missing(self) -> Sequence[str]:
        """What a manifest could not hold, and the user has yet to pass."""
        lacks_tokenizer = self.is_text and self.tokenizer and not self.tokenizer.is_usable
        wanted = {f"field={self.function_name}": self.field is None, f"tokenizer= ({self.tokenizer})": lacks_tokenizer}
        return [name for name, is_missing in wanted.items() if is_missing]
