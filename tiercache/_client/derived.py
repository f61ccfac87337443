"""The client's side of derived data. `engine.derived` explains its two kinds: blocks and low-priority entries."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base import linux
from tiercache._base.arrayfile import sealed_memfd
from tiercache._base.descriptors import Descriptor
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._base.rules import REUSED_FILE_BYTES
from tiercache._client.channel import Channel, DisconnectedError
from tiercache._client.connector import Connector
from tiercache._client.wanted import Table, Wanted
from tiercache._protocol import messages, replies
from tiercache.errors import TiercacheError

MakeBlocks = Callable[[list[int]], Mapping[int, bytes]]
"""Takes the blocks that this client has claimed, and returns the bytes of those that it could make."""
Use = Callable[[dict[int, NDArray[np.uint8]]], None]
"""Takes the bytes of spans by their entries' positions, and must not keep them. It may be given a position again."""


def _put(channel: Channel, entries: messages.DerivedEntries, values: Iterable[bytes | memoryview]) -> list[int]:
    """Hand entries over, all in one file. Return the rows that the cache has no room for."""
    fd = sealed_memfd([*values, b"\0"])
    try:
        return channel.call(messages.PutDerived(entries), replies.Counts, fd).values
    finally:
        os.close(fd)


def _reusable_file() -> Descriptor:
    file = Descriptor(linux.memory_file("tiercache-entries"))
    os.ftruncate(file.fd, REUSED_FILE_BYTES)
    linux.add_seals(file.fd, linux.SEAL_SHRINK)
    return file


def make_blocks(
    channel: Channel, table: Table, blocks: Ints, count: int, make: MakeBlocks, insists: bool
) -> tuple[Ints, list[int]]:
    """Do the work of `Client.make_blocks` on one channel."""
    if insists:
        states = np.where(np.arange(len(blocks)) < count, messages.YOURS, messages.NOT_YOURS)
    else:
        request = messages.ClaimDerived(messages.DerivedEntries(channel.table_number(table), blocks.tolist()), count)
        states = ints(channel.call(request, replies.Counts).values)
    made = make(claimed := blocks[states == messages.YOURS].tolist())
    if not (claimed or made):
        return states, []
    entries = messages.DerivedEntries(channel.table_number(table), list(made), list(map(len, made.values())))
    return states, _put(channel, entries, made.values())


class LowPriorityEntries(NamedTuple):
    """Each entry is made from one of the `objects` in `table`, and has a size and a name among that object's entries.

    One name must always stand for the same bytes.
    """

    table: Table
    objects: Ints
    names: Ints
    sizes: Ints


class Lookup(NamedTuple):
    """The positions of the entries with each outcome. All are empty while there is no daemon to ask."""

    used: Ints
    """What `use` made is right only for these."""
    cached: Ints
    """These are cached, but were not read."""
    wanted: Ints
    """These are absent, and the cache has room for them."""
    unwanted: Ints

    @classmethod
    def of(cls, states: Ints) -> "Lookup":
        outcomes = states > 0, states == messages.UNSTAGED, states == messages.YOURS, states == messages.NOT_YOURS
        return cls(*(outcome.nonzero()[0] for outcome in outcomes))


class _InPlace:
    """A sink that has each span used where it lies in the arena. Only a span in several pieces is copied."""

    def __init__(self, use: Use, positions: list[int]) -> None:
        self._use, self._positions = use, positions

    def start(self, lengths: Ints) -> None:
        self._lengths = np.maximum(lengths, 0)
        self.states = np.where(lengths > 0, messages.UNSTAGED, lengths)

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        memory, order = np.frombuffer(arena, np.uint8), positions.argsort()
        owners = starts_of(self._lengths).searchsorted(positions[order], "right") - 1
        pieces: dict[int, list[NDArray[np.uint8]]] = {}
        for owner, address, length in np.stack([owners, addresses[order], lengths[order]], axis=1).tolist():
            pieces.setdefault(owner, []).append(memory[address : address + length])
        sizes = self._lengths.tolist()
        whole = {owner: parts for owner, parts in pieces.items() if sum(map(len, parts)) == sizes[owner]}
        self._use({self._positions[at]: np.concatenate(some) if some[1:] else some[0] for at, some in whole.items()})
        self.states[list(whole)] = self._lengths[list(whole)]


class LowPriorityCache(threading.local):
    """Reads and stores the low-priority entries of one recipe. A failure of the cache is never an error here.

    `source_bytes` says how much data the entries are made from, by which the cache tells when an epoch has passed.
    Each thread has a channel that closes when the thread ends, since a connector keeps too few for many threads.
    """

    def __init__(self, connector: Connector, recipe: str) -> None:
        self._connector, self._recipe = connector, recipe
        self._channel: Channel | None = None
        self._file: Descriptor | None = None
        """Entries are handed over in this, since a new file's pages cost several times as much as copying into them."""
        self._is_put_unanswered = False

    def read(self, entries: LowPriorityEntries, offsets: Ints, lengths: Ints, source_bytes: int, use: Use) -> Lookup:
        """Call `use` with one span of each cached entry, in place and under the lease."""
        states, todo = np.full_like(entries.sizes, messages.UNSTAGED), np.arange(len(entries.sizes))
        while len(todo):
            states[todo] = self._ask(entries, todo, messages.pack(offsets[todo], lengths[todo]), source_bytes, use)
            if not (states[todo] > 0).any():
                break
            todo, source_bytes = todo[states[todo] == messages.UNSTAGED], 0
        return Lookup.of(states)

    def look(self, entries: LowPriorityEntries, source_bytes: int) -> Lookup:
        """Find out which entries are cached whole, without reading them."""
        return Lookup.of(self._ask(entries, np.arange(len(entries.sizes)), b"", source_bytes, lambda spans: None))

    def put(self, entries: LowPriorityEntries, values: Mapping[int, memoryview]) -> None:
        """Hand over the values of the entries at these positions. Others can read them once `settle` has returned."""

        def put() -> None:
            channel = self._current_channel()
            named = self._named(channel, entries, ints(list(values)))
            if sum(named.lengths) > REUSED_FILE_BYTES:
                _put(channel, named, values.values())
                return
            file, self._file = self._file or _reusable_file(), None
            with open(file.fd, "wb", closefd=False) as writer:
                writer.seek(0)
                writer.writelines(values.values())
            channel.send(messages.PutDerived(named, is_reused=True), file.fd)
            self._file, self._is_put_unanswered = file, True

        with contextlib.suppress(TiercacheError, OSError):
            self._connector.retry(put)

    def settle(self) -> None:
        """Wait until the daemon has stored what this thread has handed over."""
        if self._is_put_unanswered:
            file, self._file, self._is_put_unanswered = self._file, None, False  # only an answer says that it is free
            if self._channel and self._channel.is_open:
                with contextlib.suppress(DisconnectedError, TiercacheError):
                    self._channel.receive(replies.Counts)
                    self._file = file

    def _current_channel(self) -> Channel:
        self.settle()
        if self._channel is None or not self._connector.is_current(self._channel):
            self._channel, self._file = self._connector.open(), None  # after a fork, the file is still the parent's
        return self._channel

    def _named(self, channel: Channel, entries: LowPriorityEntries, positions: Ints) -> messages.DerivedEntries:
        objects, names, sizes = (column[positions].tolist() for column in entries[1:])
        return messages.DerivedEntries(channel.table_number(entries.table), objects, sizes, self._recipe, names)

    def _ask(self, entries: LowPriorityEntries, positions: Ints, spans: bytes, source_bytes: int, use: Use) -> Ints:
        """Return the entries' states, as `messages.ReadDerived` has them, or zeros where no daemon answers."""

        def ask() -> Ints:
            if (channel := self._current_channel()).is_embedded:  # every process would fill an arena of its own
                return 0 * positions
            channel.send(messages.ReadDerived(self._named(channel, entries, positions), spans, source_bytes))
            channel.finish_read(Wanted(entries.table, Ranges.of([], [], [])), sink := _InPlace(use, positions.tolist()))
            if not (sink.states == messages.YOURS).any():
                self._file = None
            return sink.states

        try:
            return self._connector.retry(ask)
        except TiercacheError:
            return 0 * positions
