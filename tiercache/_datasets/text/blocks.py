"""Tokens as derived data. A block has the tokens of neighbouring documents, end to end.

It is made from one source, which is a run of the stored dataset, such as a row group. A large source has several.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import samples_of
from tiercache._base.ranges import Ints, Ranges, expand, starts_of
from tiercache._base.units import MIB
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.stored import Stored
from tiercache._datasets.text.encoder import FIRST_ROWS, Describe, Encoded, Encoder, Row
from tiercache._formats.blocks import Blocks
from tiercache._formats.located import Read
from tiercache._formats.manifest import digest
from tiercache._formats.reading.derived import Derived
from tiercache._order.layout import Layout

_VERSION = 1
_BLOCK_BYTES, _BLOCK_DOCUMENTS = 8 * MIB, 1 << 16


def _stored_runs(stored: Stored, layout: Layout, runs: Ints) -> Ranges:
    """Return the ranges of these runs, by rising tag, which is a run's position. Each run's are in one object."""
    starts, ends = layout.bounds(runs)
    ends_of_runs = np.stack([layout.index_at(starts), layout.index_at(ends - 1)])
    found = stored.locate(ends_of_runs[0], ends_of_runs)
    ranges = Ranges.join(*((part.runs or part.wanted.ranges).tagged(part.wanted.ranges.tags) for part in found))
    ranges = ranges[ranges.tags.argsort(kind="stable")]
    return ranges[ranges.rows == ranges.rows[ranges.tags.searchsorted(ranges.tags)]]


class _SelfReading(Derived):
    """A block that is a part of its source reads its rows from the decoded source, and so needs no stored bytes."""

    is_part: Callable[[int], bool]

    def _parts(self, blocks: list[int], read: Read) -> dict[int, list[bytes]]:
        return {block: [] for block in blocks} | super()._parts([*itertools.filterfalse(self.is_part, blocks)], read)


class TokenBlocks:
    """The blocks of `data`, which is a stored dataset, or a selection from one in the order of its storage.

    `sources` has the first block of each source, and then the count. `arrays` are from `store`, or else None.
    """

    def __init__(self, data: Dataset, arrays: Arrays | None = None) -> None:
        self.data = data
        self._indices: Ints | None = data.indices if isinstance(data, Selection) else None
        stored = data.base if isinstance(data, Selection) else data
        assert isinstance(stored, Stored)
        self.stored = stored
        self.sources: Ints
        self.blocks, self.sources = (Blocks.load(arrays), arrays["sources"]) if arrays else self._planned()

    def _planned(self) -> tuple[Blocks, Ints]:
        layout = self.stored.layout(self.stored.format.is_lazy)
        if self._indices is None:
            runs = np.arange(layout.runs)
            counts = np.diff(layout.bounds(runs)[0], append=layout.samples)
        else:
            runs, counts = np.unique(layout.run_at(layout.place_of(self._indices)), return_counts=True)
        ranges = _stored_runs(self.stored, layout, runs)
        firsts = ranges.tags.searchsorted(np.arange(len(runs) + 1))
        stored_bytes = np.diff(starts_of(ranges.lengths)[firsts])
        cuts = np.maximum(-(-stored_bytes // _BLOCK_BYTES), -(-counts // _BLOCK_DOCUMENTS)).clip(1, counts)
        owners, places = expand(cuts)
        starts = np.append(starts_of(counts)[owners] + places * counts[owners] // cuts[owners], len(self.data))
        range_counts = np.diff(firsts)[owners]
        blocks, numbers = expand(range_counts)
        spans = np.stack([ranges.offsets, ranges.lengths], axis=1)[firsts[owners][blocks] + numbers]
        rows, sizes = ranges.rows[firsts[:-1]][owners], (stored_bytes // cuts)[owners]
        return Blocks(rows, starts, sizes, starts_of(range_counts), spans), starts_of(cuts)

    def store(self) -> Arrays:
        return self.blocks.store() | {"sources": self.sources}

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def name(self) -> str:
        return self.stored.manifest.table.dataset

    @cached_property
    def recipe(self) -> str:
        """What decides a block's rows, apart from its object's version and its place in that."""
        meta, format = self.stored.manifest.meta, self.stored.format
        decoding = format.recipe(), format.is_lazy
        selection = self._indices is not None and self.data.fingerprint
        return digest(_VERSION, meta["format"], meta["options"], meta["root"], decoding, selection)

    def derived(self, recipe: object, sizes: Ints, decode: Callable[[int, list[bytes]], bytes]) -> Derived:
        manifest, blocks = self.stored.manifest, replace(self.blocks, sizes=sizes)
        derived = _SelfReading(self.stored.cache.client, manifest.table, blocks, recipe, decode)
        derived.is_part = self.is_part
        return derived

    def is_part(self, block: int) -> bool:
        source = int(self.sources.searchsorted(block, "right"))
        return bool(self.sources[source] - self.sources[source - 1] > 1)

    def _reader(self, is_counting: bool) -> Read:
        def read(wanted: Wanted, sink: Sink) -> None:
            self.stored.cache.client.read(replace(wanted, counting=Counting.UNCOUNTED), sink, indexing=is_counting)

        return read

    def rows(
        self, block: int, parts: list[bytes], is_counting: bool, most: int | None = None
    ) -> tuple[list[Row], Describe]:
        """Read a block's rows, and give their keys on demand. `parts` are its stored bytes, or none."""
        documents = np.arange(self.blocks.starts[block], self.blocks.starts[block + 1])[:most]
        indices = documents if self._indices is None else self._indices[documents]
        read = self._reader(is_counting)
        columns = (
            self.stored.load(indices, read)
            if self.is_part(block)
            else self.stored.format.load_once(indices, parts, read)
        )
        root = self.stored.manifest.root
        return samples_of(columns, len(indices)), lambda at: root + self.stored.keys_at(indices[at : at + 1])[0]

    def first_rows(self, block: int = 0) -> tuple[list[Row], Describe]:
        return self.rows(block, [], True, FIRST_ROWS)

    def encoded(self, encoder: Encoder, block: int, parts: list[bytes], is_counting: bool) -> Encoded:
        return encoder.encode(*self.rows(block, parts, is_counting))


def checksum_of(encoded: Encoded) -> int:
    return int(digest(encoded.tokens, encoded.lengths)[:15], 16)
