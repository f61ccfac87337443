"""Rows of a fixed length that are packed from documents."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.columns import Columns
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._client.sinks import Flat
from tiercache._datasets.base import UNPICKLERS, Dataset, Selection
from tiercache._datasets.stored import Reopener, Stored
from tiercache._datasets.text.counted import Counted, Saved
from tiercache._datasets.text.documents import Documents, IndexedDocuments
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._formats.tokens.fields import IGNORED, TOKEN_BYTES, fields_of
from tiercache._order.hashing import hash_of
from tiercache._order.layout import Layout
from tiercache._order.lengths import Offsets
from tiercache._order.packing import BestFit, Division, Joined, Pieces
from tiercache._order.shards import Shards
from tiercache.errors import DatasetError

_VERSION = 1


class Sequences(Dataset):
    """The rows that `tiercache.sequences` makes of `base`: counted or indexed documents, or a selection of them.

    `plan` is a manifest with the arrays that the packing needs. Without one, the node works those out once.
    """

    gathers = True

    def __init__(
        self,
        base: Dataset,
        seq_len: int,
        eos: int | None,
        whole: bool,
        plan: ArrayFile | None = None,
        reopener: Reopener | None = None,
    ) -> None:
        self.base, self.seq_len, self.eos, self.whole = base, seq_len, eos, whole
        self.cache, self._reopener = base.cache, reopener
        self._indices: Ints | None = base.indices if isinstance(base, Selection) else None
        inner = base.base if isinstance(base, Selection) else base
        assert isinstance(inner, Stored | Documents)
        self.documents: Documents = IndexedDocuments(inner) if isinstance(inner, Stored) else inner
        self._is_in_order = self._indices is None or bool((np.diff(self._indices) > 0).all())
        self._first_tokens = self.documents.lengths.starts(self.documents.containers)
        self.fingerprint = manifest.digest("sequences", _VERSION, base.fingerprint, seq_len, eos, whole)
        self._plan = plan or self.cache.client.get_or_make_metadata(f"packing {self.fingerprint}", self._planned)
        sizes = Offsets(len(base), self._sizes, self._plan.arrays["marks"])
        self._packing = BestFit(sizes, seq_len, self._plan.arrays) if whole else Joined(sizes, seq_len)
        self.tokens, self.tokens_per_sample = sizes.total, sizes.total / max(1, self._packing.rows)

    def _own(self, documents: Ints) -> Ints:
        return documents if self._indices is None else self._indices[documents]

    def _sizes(self, documents: Ints) -> Ints:
        """Return the tokens that documents take in rows, with any `eos` that is added."""
        lengths = self.documents.lengths.sizes(own := self._own(documents))
        return lengths if self.eos is None else lengths + ((lengths > 0) & ~self.documents.end_in(self.eos, own))

    @cached_property
    def _division(self) -> Division:
        whole, indices = self.documents.division, self._indices
        if indices is None:
            return whole
        if not self._is_in_order:
            return Division(ints([0, len(indices)]), whole.shard_bytes.sum(keepdims=True), None)
        shards = indices.searchsorted(whole.shards)
        shard_bytes = ints(whole.shard_bytes * (np.diff(shards) / np.maximum(1, np.diff(whole.shards))))
        return Division(
            shards, shard_bytes, None if whole.sources is None else np.unique(indices.searchsorted(whole.sources))
        )

    def _planned(self) -> ArrayFile:
        sizes, packs = Offsets(len(self.base), self._sizes), dict[str, Any]()
        if not sizes.total:
            raise DatasetError(
                f"{self.base!r} has no tokens, since all of its documents are null or empty: check field"
            )
        if self.whole:
            with progress("packing", sizes.count, " documents") as bar:
                packs |= BestFit.planned(sizes, self.seq_len, self._division, bar.update)
        return ArrayFile.build({}, packs | {"marks": sizes.marks})

    def with_base(self, base: Dataset) -> "Sequences":
        """Return the same rows, read through another form of the same documents."""
        return Sequences(base, self.seq_len, self.eos, self.whole, self._plan, self._reopener)

    def __reduce__(self) -> tuple[Any, ...]:
        saved = Saved(self._reopener, self.fingerprint) if self._reopener else None
        return Dataset.from_pickle, ("sequences", self.base, self.seq_len, self.eos, self.whole, saved)

    def __repr__(self) -> str:
        full = self.tokens / (len(self) * self.seq_len)
        return (
            f"<tiercache.Dataset of {len(self):,} sequences of {self.seq_len:,} tokens, {full:.1%} full, "
            f"from {len(self.base):,} documents in {self.documents.name}>"
        )

    def __len__(self) -> int:
        return self._packing.rows

    def loaded_bytes(self) -> int:
        return self.seq_len * TOKEN_BYTES

    def parts(self) -> list[Dataset]:
        return [self.base]

    def decoded_sizes(self) -> dict[Dataset, int]:
        size_bytes = self.tokens * self.documents.token_bytes
        return dict.fromkeys(self.stored_parts(), size_bytes) if isinstance(self.documents, Counted) else {}

    def layout(self, whole_objects: bool) -> Layout:
        layout = self._packing.layout(self._division)
        if not self._is_in_order:
            return Layout.of_singles(len(self), layout.size_bytes)
        is_sparse = self._division.sources is None and 2 * len(self.base) < self.documents.lengths.count
        return replace(layout, dense=not is_sparse)

    def shards(self) -> Shards | None:
        if self._indices is not None or (digests := self.documents.shard_digests()) is None:
            return None
        stretches = self._packing.stretches(self._division.shards)
        recipe = int(manifest.digest(_VERSION, self.seq_len, self.eos, self.whole)[:15], 16)
        sums = np.add.reduceat(digests, stretches.shards[:-1])
        return Shards(sums ^ hash_of(recipe, stretches.phases), stretches.rows, digests)

    def _stored(self, pieces: Pieces) -> tuple[Ints, Ranges]:
        """Return the tokens of each piece apart from an added `eos`, and their ranges, joined where a row's touch."""
        documents, own = self.documents, self._own(pieces.documents)
        counts = np.minimum(pieces.lengths, documents.lengths.sizes(own) - pieces.offsets)
        containers = documents.containers.searchsorted(own, "right") - 1
        offsets = documents.lengths.starts(own) + pieces.offsets - self._first_tokens[containers]
        ranges = Ranges(
            containers, offsets * documents.token_bytes, counts * documents.token_bytes, pieces.rows
        ).nonempty()
        is_apart = (ranges.offsets[1:] != ranges.ends[:-1]) | (np.diff(ranges.rows) != 0) | (np.diff(ranges.tags) != 0)
        firsts = np.flatnonzero(np.append(True, is_apart))[: len(ranges)]
        joined = ranges[firsts]
        joined.lengths = np.diff(starts_of(ranges.lengths)[np.append(firsts, len(ranges))])
        return counts, joined

    def _runs(self, ranges: Ranges, run_ends: Ints) -> Ranges:
        """Return, for each range, the part of its file that its row's run reads."""
        first, last = map(self._own, self._packing.documents_between(*run_ends))
        starts, width = self.documents.lengths.starts, self.documents.token_bytes
        low, high = self._first_tokens[ranges.rows], self._first_tokens[ranges.rows + 1]
        offsets = np.minimum((np.maximum(starts(first)[ranges.tags], low) - low) * width, ranges.offsets)
        ends = np.maximum((np.minimum(starts(last + 1)[ranges.tags], high) - low) * width, ranges.ends)
        return Ranges.of(ranges.rows, offsets, ends - offsets)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        if not (len(indices) and len(ranges := self._stored(self._packing.pieces(indices))[1])):
            return []
        has_runs = self._is_in_order and self._division.sources is None
        runs = self._runs(ranges, run_ends) if has_runs and run_ends is not None else None
        return self.documents.locate_tokens(ranges, runs)

    def load(self, indices: Ints, read: Read) -> Columns:
        documents, shape = self.documents, (len(indices), self.seq_len)
        pieces = self._packing.pieces(indices)
        counts, ranges = self._stored(pieces)
        (sink := Flat()).start(ranges.lengths)
        if len(ranges):
            documents.read_tokens(ranges, sink, read)
        tokens = sink.result().view(documents.dtype).reshape(-1, 1 + documents.has_labels)

        ends = starts_of(pieces.lengths)
        row_ends = ends[pieces.rows.searchsorted(np.arange(len(indices) + 1))]
        starts, filled = ends[:-1] + pieces.rows * self.seq_len - row_ends[pieces.rows], np.diff(row_ends)
        is_padding = np.arange(self.seq_len) >= filled[:, None]
        is_stored = ~is_padding
        is_stored.reshape(-1)[(starts + counts)[counts < pieces.lengths]] = False
        ids = np.full(shape, self.eos or 0, np.int64)
        ids[is_stored] = tokens[:, 0]
        labels = ids.copy()
        if documents.has_labels:
            labels[is_stored] = tokens[:, 1]
        if len(short := np.flatnonzero(filled < self.seq_len)):
            labels[is_padding] = IGNORED
            starts = np.sort(np.append(starts, short * self.seq_len + filled[short]))
        return fields_of(ids, labels, starts)

    def keys_at(self, indices: Ints) -> list[str]:
        """A row's key is that of its first document, and the token of that at which the row starts."""
        if not len(indices):
            return []
        pieces = self._packing.pieces(indices)
        firsts = pieces.rows.searchsorted(np.arange(len(indices)))
        keys = self.base.keys_at(pieces.documents[firsts])
        return [f"{key}+{offset}" for key, offset in zip(keys, pieces.offsets[firsts].tolist(), strict=True)]

    def to_file(self) -> ArrayFile:
        arrays: Arrays = {name: array for name, array in self._plan.arrays.items() if name != "part0"}
        with self.cache.client.opening():
            meta = {"seq_len": self.seq_len, "eos": self.eos, "whole": self.whole}
            return manifest.composite("sequences", [self.base.to_file()], arrays, meta)


def _unpickled(base: Dataset, seq_len: int, eos: int | None, whole: bool, saved: Sequences | None) -> Sequences:
    return Sequences(base, seq_len, eos, whole) if saved is None else saved.with_base(base)


UNPICKLERS["sequences"] = _unpickled
