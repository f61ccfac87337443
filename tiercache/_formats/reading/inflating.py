"""Objects that are compressed whole. Each is one block, so a format can read it as if it were plain."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Flags, Ints, Ranges, ints
from tiercache._base.rules import SCAN_AHEAD_BYTES, UNKNOWN_OFFSET
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._client.sinks import Sink, Slices
from tiercache._client.stream import Expected
from tiercache._client.wanted import Table, Wanted
from tiercache._formats.blocks import Blocks
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Manifest
from tiercache._formats.reading import compression
from tiercache._formats.reading.derived import Derived, Made, placed, pour
from tiercache.errors import DatasetError

_AHEAD_OBJECTS = 512
GUESSED_RATIO = 3

Inflate = Callable[[str, bytes], bytes]
"""From an object's URL and bytes to its inflated bytes, or a `CompressionError`."""


def inflated(url: str, data: bytes) -> bytes:
    """Inflate an object with the codec that its first bytes show, or that its name does if it has too few."""
    return compression.inflate(data, compression.if_cut_in_magic(without_query(url), data))


def guessed_sizes(stored_sizes: Ints) -> Ints:
    """Guess the inflated sizes of objects that have not been inflated yet."""
    return stored_sizes * GUESSED_RATIO


def whole_blocks(objects: ObjectTable, rows: Ints, sizes: Ints) -> Blocks:
    """Return a block for each of the rising `rows`, which is made from all of that object and has about that size."""
    count = np.arange(len(rows) + 1)
    return Blocks(rows, count, sizes, count, np.stack([0 * rows, objects.sizes[rows]], axis=1))


def _derived(client: Client, table: Table, rows: Ints, sizes: Ints, inflate: Inflate, plain_bytes: int = 0) -> Derived:
    def decode(block: int, parts: list[bytes]) -> bytes:
        with compression.within_memory(url := table.objects.urls[int(rows[block])]):
            return inflate(url, parts[0])

    return Derived(client, table, whole_blocks(table.objects, rows, sizes), "inflated", decode, plain_bytes)


def payloads(client: Client, table: Table, rows: Sequence[int], inflate: Inflate) -> Generator[tuple[int, bytes | str]]:
    """Yield each row with its object inflated, or with what is wrong with it. The cache keeps them for the epoch."""
    chosen, order = np.unique(ints(rows), return_inverse=True)
    sizes = table.objects.sizes[chosen]
    derived = _derived(client, table, chosen, guessed_sizes(sizes), inflate)
    ends, planned = sizes[order].cumsum(), 0
    ready: Made = {}
    with contextlib.closing(client.stream(indexing=True)) as stream:
        stream.begin(is_scan=True)
        for step, (row, block) in enumerate(zip(rows, order.tolist(), strict=True)):
            horizon = min(int(ends.searchsorted(ends[step] + SCAN_AHEAD_BYTES, "right")), step + _AHEAD_OBJECTS)
            for later in range(planned, horizon):
                somewhere = Ranges.of([order[later]], [UNKNOWN_OFFSET], [1])
                stream.expect(Expected(Wanted(derived.table, somewhere), 0, later))
            planned = max(planned, horizon)
            while block not in ready:
                coming = ints([other for other in dict.fromkeys(order[step:horizon].tolist()) if other not in ready])
                # Where others are at work on the first blocks, this one makes the next, but only so far ahead.
                coming = coming[: max(1, derived.group(ints([*ready, *coming])) - len(ready))]
                ready |= derived.whole(coming, functools.partial(stream.read, step=step))
            stream.passed(0, step)
            payload = ready.pop(block)
            yield row, str(payload) if isinstance(payload, DatasetError) else payload


class Inflated:
    """The compressed objects of a table, which are the blocks of `derived`. Their ranges count inflated bytes."""

    def __init__(self, table: Table, is_compressed: Flags, derived: Derived) -> None:
        self._table, self.is_compressed, self.derived = table, is_compressed, derived
        self._block_of = is_compressed.cumsum() - 1

    @classmethod
    def of(cls, manifest: Manifest, client: Client, inflate: Inflate) -> "Inflated":
        is_compressed = manifest.arrays["inflated"] >= 0
        rows, plain_bytes = np.flatnonzero(is_compressed), int(manifest.sizes[~is_compressed].sum())
        derived = _derived(client, manifest.table, rows, manifest.sizes[rows], inflate, plain_bytes)
        return cls(manifest.table, is_compressed, derived)

    def _in_blocks(self, ranges: Ranges) -> Ranges:
        return Ranges(self._block_of[ranges.rows], ranges.offsets, ranges.lengths, ranges.tags)

    def locate(self, located: Located) -> list[Located]:
        ranges, runs = located.wanted.ranges, located.runs
        ours = self.is_compressed[ranges.rows]
        parts = [self.derived.locate(self._in_blocks(ranges[ours]))] if ours.any() else []
        if not ours.all():
            parts.append(Located(Wanted(self._table, ranges[~ours]), None if runs is None else runs[~ours]))
        return parts

    def read(self, read: Read, wanted: Wanted, sink: Sink) -> None:
        ranges = wanted.ranges
        if wanted.of is not self._table or not (ours := self.is_compressed[ranges.rows]).any():
            read(wanted, sink)
        elif ours.all():
            self.derived.read(self._in_blocks(ranges), sink, read, wanted.counting)
        else:
            ranges, plain, unpacked = placed(ranges), Slices(), Slices()
            read(Wanted(self._table, ranges[~ours], wanted.is_exact, wanted.counting), plain)
            self.derived.read(self._in_blocks(ranges[ours]), unpacked, read, wanted.counting)
            sink.start(ranges.lengths)
            pour(Ranges.join(ranges[~ours], ranges[ours]), plain.result() + unpacked.result(), sink)
