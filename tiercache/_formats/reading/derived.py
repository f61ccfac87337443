"""Derived data: blocks that one client of the node decodes, and all of them then read from the cache.

A read of blocks brings what the cache has of them. For the rest the reader claims the blocks, decodes them from
their source ranges, and hands them over, or it waits for whoever has claimed them. A block that the cache cannot
keep stays in its maker's memory for a while, so a read always makes progress. So do its source bytes if they are much
smaller: when even that memory is too small for the decoded blocks, they are then decoded again, but not fetched again.
"""

import contextlib
import logging
import mmap
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from tiercache._base import machine
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.units import MIB, format_size
from tiercache._client.client import Client
from tiercache._client.sinks import Sink, Slices
from tiercache._client.wanted import Table, Wanted
from tiercache._cost.usage import Counting
from tiercache._formats.blocks import Blocks
from tiercache._formats.located import BlockReads, Located, Read
from tiercache._formats.manifest import digest
from tiercache._formats.reading.compression import CompressionError
from tiercache._order.hashing import hash_of
from tiercache.errors import DatasetError

log = logging.getLogger("tiercache")

T = TypeVar("T")

_VERSION = 1
OWN_BYTES = 512 * MIB
"""How much a process keeps of the blocks that the cache cannot, in each form. One read may need up to twice that."""
# Small blocks are made many at a time. Large ones are made one to a thread, so that other ranks get some to make.
_SMALL_GROUP_BYTES, _GROUP_BYTES = 32 * MIB, 512 * MIB
_MAX_THREADS = 8
_FRUITLESS_ROUNDS = 2

Decode = Callable[[int, list[bytes]], bytes]
Made = dict[int, bytes | DatasetError]


def is_worth_keeping_stored(stored_bytes: Any, decoded_bytes: Any) -> Any:
    """Return whether a block's source is much smaller than the block. The sizes may be arrays."""
    return 5 * stored_bytes < 4 * decoded_bytes


class _Own(Generic[T]):
    """Values by block, of which the least recently used are dropped beyond `OWN_BYTES`. Threads may share it."""

    def __init__(self, size_of: Callable[[T], int]) -> None:
        self.values: OrderedDict[int, T] = OrderedDict()
        self._size_of = size_of

    def add(self, values: Mapping[int, T], in_use: Container[int]) -> None:
        """Add values. Those `in_use` get twice the room, since dropping one would cost a fetch in every read."""
        self.values.update(values)
        held = list(self.values.items())
        size_bytes = sum(self._size_of(value) for _, value in held)
        for block, value in held[:-1]:
            if size_bytes <= OWN_BYTES * (2 if block in in_use else 1):
                break
            self.values.pop(block, None)
            size_bytes -= self._size_of(value)

    def touch(self, block: int) -> None:
        with contextlib.suppress(KeyError):
            self.values.move_to_end(block)


class _Watched:
    """Passes a read on to a sink, and tells afterwards what the cache did not have."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def start(self, lengths: Ints) -> None:
        self._parts: list[tuple[Ints, Ints]] = []
        self._sink.start(lengths)

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        self._parts.append((positions, lengths))
        self._sink.take(arena, positions, addresses, lengths)

    def absent(self, ranges: Ranges) -> Ranges:
        if sum(int(lengths.sum()) for _, lengths in self._parts) == ranges.total_bytes:
            return ranges[:0]
        if not self._parts:
            return ranges.nonempty()
        positions, lengths = np.concatenate(self._parts, axis=1)
        starts = starts_of(ranges.lengths)
        parents = starts.searchsorted(positions, "right") - 1
        offsets = ranges.offsets[parents] + positions - starts[parents]
        return ranges.without(parents, Ranges(ranges.rows[parents], offsets, lengths, parents))


def placed(ranges: Ranges) -> Ranges:
    """Return the ranges, tagged so that a tag plus an offset is that byte's place in the whole read."""
    return ranges.tagged(starts_of(ranges.lengths)[:-1] - ranges.offsets)


def pour(ranges: Ranges, values: Sequence[bytes], sink: Sink) -> None:
    """Give a sink that has started the bytes of some `placed` ranges."""
    pieces = Ranges(ranges.rows, starts_of(ranges.lengths)[:-1], ranges.lengths, ranges.tags + ranges.offsets)
    if len(pieces := pieces.nonempty()):
        sink.take(b"".join(values), pieces.tags, pieces.offsets, pieces.lengths)


class Derived:
    """The `blocks` of the objects in `table`. Safe across threads and forks.

    `decode` makes a block from its source ranges' bytes. For one `recipe`, which is JSON, it must always give
    the same bytes: the cache may join the parts of a block that different processes made. `plain_bytes` is how much
    of the dataset is read with no decoding.
    """

    def __init__(
        self, client: Client, table: Table, blocks: Blocks, recipe: object, decode: Decode, plain_bytes: int = 0
    ) -> None:
        self._client, self._sources, self.blocks = client, table, blocks
        self._recipe, self._decode = recipe, decode
        self._own, self._own_sources = _Own[bytes](len), _Own[list[bytes]](lambda parts: sum(map(len, parts)))
        self._plain_bytes, self._has_warned = plain_bytes, False

    @cached_property
    def table(self) -> Table:
        """A table whose rows are the blocks, in the form that `engine.context.BlockSource` reads."""
        blocks = self.blocks
        sources = blocks.sources(np.arange(len(blocks)))
        names = hash_of(int(digest(_VERSION, self._recipe)[:15], 16), blocks.numbers)
        np.add.at(names, sources.tags, hash_of(sources.offsets, sources.lengths))
        arrays = {"names": names, "rows": blocks.rows, "firsts": blocks.firsts, "ranges": blocks.ranges}
        file = ArrayFile.build(
            {"expansion": 1 + int(blocks.sizes.sum()) / max(1, sources.total_bytes + self._plain_bytes)},
            self._sources.objects.store() | {f"derived.{name}": array for name, array in arrays.items()},
        )
        return Table(file, self._sources.dataset, self._sources.size_bytes)

    def locate(self, ranges: Ranges) -> Located:
        """Return where these ranges of blocks come from. Their tags carry over."""
        sources = self.blocks.sources(ranges.rows)
        bare = np.flatnonzero(np.bincount(sources.tags, minlength=len(ranges)) == 0)
        if len(bare):  # each needs some range to carry its tag
            sources = Ranges.join(sources, Ranges(self.blocks.rows[ranges.rows[bare]], 0 * bare, 0 * bare, bare))
        anchors = np.empty(len(ranges), np.int64)
        anchors[sources.tags] = np.arange(len(sources))
        own = [*list(self._own.values), *list(self._own_sources.values)]
        asked = ~np.isin(ranges.rows, own) if own else slice(None)
        wanted = Wanted(self.table, ranges[asked])
        reads = BlockReads(wanted, anchors[asked], ranges.total_bytes, self.blocks, ranges.rows, anchors)
        return Located(Wanted(self._sources, sources.tagged(ranges.tags[sources.tags])), sources, reads)

    def read(self, ranges: Ranges, sink: Sink, read: Read, counting: Counting = Counting.SERVED) -> None:
        """Fill `sink` with ranges of blocks. `counting` says how the ledger counts them."""
        todo, watched, fruitless = placed(ranges), _Watched(sink), 0
        read(Wanted(self.table, todo, counting=counting), watched)
        todo = watched.absent(todo)
        own: list[Ranges] = []
        while len(todo := self._from_memory(todo, self._own.values, sink, own)):
            left_bytes = todo.total_bytes
            blocks = ints(list(dict.fromkeys(todo.rows.tolist())))
            sources: dict[int, list[bytes]] = {}
            _, outcomes, unkept = self._make(blocks, read, fruitless >= _FRUITLESS_ROUNDS, sources)
            made = {}
            for block, outcome in outcomes.items():
                if isinstance(outcome, DatasetError):
                    raise outcome
                made[block] = outcome
            self._hold_on_to(made, sources, unkept, ranges.rows)
            # The maker asks the cache too, which knows whether the source bytes were a hit or a miss.
            values, absent = self._from_cache(todo, read, counting)
            whole = np.flatnonzero(~absent)
            pour(todo[whole], [values[at] for at in whole.tolist()], sink)
            todo = self._from_memory(todo[absent], made, sink, own)
            fruitless = fruitless + 1 if todo.total_bytes == left_bytes else 0
        if own and counting is Counting.SERVED:
            read(Wanted(self.table, Ranges.join(*own), counting=Counting.ELSEWHERE), Slices())

    def whole(self, blocks: Ints, read: Read) -> Made:
        """Return at least one of these blocks: the whole of each, or the error that making it gave."""
        for fruitless in range(_FRUITLESS_ROUNDS + 1):
            lengths, found, _ = self._make(blocks, read, fruitless == _FRUITLESS_ROUNDS, {})
            if len(cached := np.flatnonzero(lengths >= 0)):
                ranges = Ranges.of(blocks[cached], 0 * cached, lengths[cached])
                values, absent = self._from_cache(ranges, read, Counting.UNCOUNTED)
                found |= {int(blocks[cached[at]]): values[at] for at in np.flatnonzero(~absent).tolist()}
            if found:
                break
        return found

    def group(self, blocks: Ints) -> int:
        """Return how many of the first of these blocks to make together."""
        ends = self.blocks.sizes[blocks].cumsum()
        few, most = ends.searchsorted([_SMALL_GROUP_BYTES, _GROUP_BYTES], "right").tolist()
        return int(max(1, few, min(most, _threads())))

    def _from_cache(self, ranges: Ranges, read: Read, counting: Counting) -> tuple[list[bytes], np.ndarray]:
        """Return each range's bytes, and whether the cache lacked any of them."""
        watched = _Watched(sink := Slices())
        read(Wanted(self.table, ranges, counting=counting), watched)
        absent = np.zeros(len(ranges), bool)
        absent[watched.absent(ranges.tagged(np.arange(len(ranges)))).tags] = True
        return sink.result(), absent

    def _from_memory(self, todo: Ranges, payloads: Mapping[int, bytes], sink: Sink, served: list[Ranges]) -> Ranges:
        """Serve what `payloads` has, add that to `served`, and return the rest."""
        if not payloads or not len(todo):
            return todo
        order, left = todo.rows.argsort(kind="stable"), np.ones(len(todo), bool)
        blocks, firsts = np.unique(todo.rows[order], return_index=True)
        for block, positions in zip(blocks.tolist(), np.split(order, firsts[1:]), strict=True):
            if (payload := payloads.get(block)) is None:
                continue
            part, left[positions] = todo[positions], False
            if part.ends.max() > len(payload):
                raise DatasetError(
                    f"{self._describe(block)} decodes to {len(payload)} bytes, but its index has a sample that ends "
                    f"at {part.ends.max()}: index the data again"
                )
            sink.take(payload, part.tags + part.offsets, part.offsets, part.lengths)
            served.append(part)
            self._own.touch(block)
            self._own_sources.touch(block)
        return todo[left]

    def _hold_on_to(
        self, made: dict[int, bytes], sources: dict[int, list[bytes]], unkept: list[int], in_use: Ints
    ) -> None:
        for block in made.keys() - unkept:
            self._own_sources.values.pop(block, None)
        if not unkept:
            return
        needed = set(in_use.tolist())
        self._own_sources.add({block: sources[block] for block in unkept if block in sources}, needed)
        self._own.add({block: made[block] for block in unkept}, () if self._own_sources.values else needed)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "tiercache: the cache cannot hold the decoded blocks of %s that are in use together. Each process "
                "decodes the rest for itself and keeps about %s of them; beyond that, they are decoded again for every "
                "batch. Raise TIERCACHE_DISK_LIMIT or TIERCACHE_RAM_LIMIT",
                *(self._sources.dataset, format_size(OWN_BYTES)),
            )

    def _make(
        self, blocks: Ints, read: Read, insists: bool, sources: dict[int, list[bytes]]
    ) -> tuple[Ints, Made, list[int]]:
        """Make some of the blocks, unless other clients have.

        Return the lengths of those that were cached before, those made here, and those that the cache did not keep.
        `sources` gets the source bytes of the blocks that are worth keeping as they are stored.
        """
        made: Made = {}

        def make(claimed: list[int]) -> dict[int, bytes]:
            made.update(self._decoded([block for block in claimed if block not in made], read, sources))
            return {block: payload for block, payload in made.items() if not isinstance(payload, DatasetError)}

        lengths, unkept = self._client.make_blocks(self.table, blocks, self.group(blocks), make, insists)
        return lengths, made, unkept

    def _parts(self, blocks: list[int], read: Read) -> dict[int, list[bytes]]:
        """Return the bytes of each block's source ranges."""
        parts = {block: self._own_sources.values.get(block, []) for block in blocks}
        if absent := [block for block in blocks if not parts[block]]:
            ranges, sink = self.blocks.sources(ints(absent)), Slices()
            read(Wanted(self._sources, ranges, is_exact=True, counting=Counting.UNCOUNTED), sink)
            for owner, part in zip(ranges.tags.tolist(), sink.result(), strict=True):
                parts[absent[owner]].append(part)
        return parts

    def _decoded(self, blocks: list[int], read: Read, sources: dict[int, list[bytes]]) -> Made:
        if not blocks:
            return {}
        parts = self._parts(blocks, read)

        def decode(block: int) -> bytes | DatasetError:
            try:
                payload = self._decode(block, source := parts.pop(block))
                if is_worth_keeping_stored(sum(map(len, source)), len(payload)):
                    sources[block] = source
                return payload
            except CompressionError as error:
                return DatasetError(f"cannot read {self._describe(block)}: {error}")
            except DatasetError as error:
                return error

        if len(blocks) == 1:
            return {blocks[0]: decode(blocks[0])}
        with ThreadPoolExecutor(min(len(blocks), _threads()), "tiercache-derive") as threads:
            return dict(zip(blocks, threads.map(decode, blocks), strict=True))

    def _describe(self, block: int) -> str:
        sources = self.blocks.sources(ints([block]))
        url, offsets = self._sources.objects.urls[int(self.blocks.rows[block])], sources.offsets
        return f"the block at byte {offsets.min()} of {url}" if offsets.any() else url


def _threads() -> int:
    return min(_MAX_THREADS, machine.core_count())
