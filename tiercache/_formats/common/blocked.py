"""Formats whose samples can be told apart only once their block is decoded, such as the rows of a row group.

A decoded block is cached as the offsets of its records, and then the records. A batch reads its samples' offsets,
and then just their records, so its cost does not depend on the size of the blocks.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.rules import UNKNOWN_OFFSET
from tiercache._client.client import Client
from tiercache._client.sinks import Flat, Slices
from tiercache._cost.usage import Counting
from tiercache._formats.base import Format
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Manifest
from tiercache._formats.reading.blocks import Blocks, Records, layout_of
from tiercache._formats.reading.derived import Derived
from tiercache._order.layout import Layout
from tiercache.errors import DatasetError

_VERSION = 1
_OFFSET = np.dtype("<i8")


class BlockFormat(Format):
    """The base of formats that decode a block at a time. The format's index must store `Blocks`."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.blocks = Blocks.load(manifest.arrays)
        self._block_samples = np.diff(self.blocks.starts)

    @abstractmethod
    def recipe(self) -> object:
        """Everything that decides what `decode` gives, as a JSON value: a version, the options and the library's."""

    @abstractmethod
    def decode(self, block: int, parts: list[bytes]) -> Sequence[bytes] | Records:
        """A record for each sample, from the bytes of the block's ranges. Several threads call it at once."""

    @abstractmethod
    def parse(self, records: list[bytes], indices: Ints) -> Columns:
        """The samples at `indices`, from their records."""

    @cached_property
    def _derived(self) -> Derived:
        manifest, recipe = self.manifest, [_VERSION, self.name, self.recipe()]
        return Derived(manifest.table, manifest.objects, self._client, self.blocks, recipe, self._payload)

    def _payload(self, block: int, parts: list[bytes]) -> bytes:
        records = self.decode(block, parts)
        if isinstance(records, Records):
            body, starts = [records.data], ints(records.starts)
        else:
            body, starts = list(records), starts_of(ints(list(map(len, records))))
        if len(starts) - 1 != self._block_samples[block]:
            url, sources = self.manifest.objects.urls[int(self.blocks.rows[block])], self.blocks.sources(ints([block]))
            raise DatasetError(
                f"the block at byte {min(sources.offsets, default=0)} of {url} has {len(starts) - 1} samples, but "
                f"its index says {self._block_samples[block]}: mend the file"
            )
        return b"".join([(starts + len(starts) * _OFFSET.itemsize).astype(_OFFSET).data, *body])

    def load(self, indices: Ints, read: Read) -> Columns:
        blocks, numbers = self.blocks.place(indices)
        pairs = Ranges.of(blocks, numbers * _OFFSET.itemsize, np.full_like(numbers, 2 * _OFFSET.itemsize))
        self._derived.read(pairs, offsets := Flat(), read, counting=Counting.UNCOUNTED)
        starts, ends = offsets.result().view(_OFFSET).reshape(-1, 2).T
        self._derived.read(Ranges.of(blocks, starts, ends - starts), records := Slices(), read)
        return self.parse(records.result(), indices)

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        blocks = self.blocks.place(indices)[0]
        lengths = np.maximum(1, self.blocks.sizes[blocks] // self._block_samples[blocks])
        return [self._derived.locate(Ranges.of(blocks, np.full_like(blocks, UNKNOWN_OFFSET), lengths))]

    def layout(self, whole_objects: bool) -> Layout:
        return layout_of(self._block_samples, self.stored_ranges().total_bytes)

    def stored_ranges(self) -> Ranges:
        sources = self.blocks.sources(np.flatnonzero(self._block_samples))
        return Ranges.of(sources.rows, sources.offsets, sources.lengths)

    def decoded_bytes(self) -> int:
        return int(self.blocks.sizes.sum())

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        """Return, for each sample, the range from the first byte of its block to the last."""
        blocks = self.blocks.place(indices)[0]
        sources, ends = self.blocks.sources(blocks), np.zeros_like(blocks)
        np.maximum.at(ends, sources.tags, sources.ends)
        starts = ends.copy()
        np.minimum.at(starts, sources.tags, sources.offsets)
        return Ranges.of(self.blocks.rows[blocks], starts, ends - starts)
