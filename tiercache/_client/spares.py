"""The client's side of spares: small derived values that the cache keeps only in room that nothing else wants."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import sealed_memfd
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._client.channel import Channel
from tiercache._client.connector import Connector
from tiercache._client.wanted import Table, Wanted
from tiercache._protocol import messages
from tiercache.errors import TiercacheError

T = TypeVar("T")

UNANSWERED = 0
"""The state of a spare while there is no daemon to ask."""

Use = Callable[[int, NDArray[np.uint8]], None]
"""Takes a spare's position and its span's bytes, which it must not keep. It may be given that position again."""


class OwnChannels(threading.local):
    """A channel for each thread, which closes when that ends. A connector keeps too few for many threads."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._channel: Channel | None = None

    def run(self, work: Callable[[Channel], T]) -> T:
        """As `Connector.run`."""
        return self._connector.retry(lambda: work(self._current()))

    def _current(self) -> Channel:
        if self._channel is None or not self._connector.is_current(self._channel):
            self._channel = self._connector.open()
        return self._channel


class _Lent:
    """A sink that has each span used where it lies in the arena. Only a span in several pieces is copied."""

    def __init__(self, use: Use, positions: list[int]) -> None:
        self._use, self._positions = use, positions

    def start(self, lengths: Ints) -> None:
        self._lengths = np.maximum(lengths, 0)
        self.states = np.where(lengths > 0, messages.UNSTAGED, lengths)

    def take(self, arena: mmap.mmap | bytes, places: Ints, addresses: Ints, lengths: Ints) -> None:
        memory, order = np.frombuffer(arena, np.uint8), places.argsort()
        owners = starts_of(self._lengths).searchsorted(places[order], "right") - 1
        pieces: dict[int, list[NDArray[np.uint8]]] = {}
        for owner, address, length in np.stack([owners, addresses[order], lengths[order]], axis=1).tolist():
            pieces.setdefault(owner, []).append(memory[address : address + length])
        for owner, parts in pieces.items():
            if (size_bytes := sum(map(len, parts))) == self._lengths[owner]:
                self._use(self._positions[owner], parts[0] if len(parts) == 1 else np.concatenate(parts))
                self.states[owner] = size_bytes


@dataclass(frozen=True)
class Spares:
    """Some spares. Each is made from one of the `objects` in `table`, and has a name among that object's and a size.

    One name must always stand for the same bytes. Spares of one `recipe` come and go together. A failure of
    the cache is never an error here, since the caller can make any spare itself.
    """

    channels: OwnChannels
    table: Table
    recipe: str
    objects: Ints
    names: Ints
    sizes: Ints

    def recall(self, offsets: Ints, lengths: Ints, source_bytes: int, use: Use) -> Ints:
        """Have a span of each cached spare used. Gives their states, as `messages.Recall` has them.

        What `use` made is right only where the state is a length.
        """
        states, todo = np.full_like(self.sizes, messages.UNSTAGED), np.arange(len(self.sizes))
        while len(todo):
            states[todo] = self._ask(todo, messages.pack(offsets[todo], lengths[todo]), source_bytes, use)
            if not (states[todo] > 0).any():
                break
            todo, source_bytes = todo[states[todo] == messages.UNSTAGED], 0
        return states

    def look(self, source_bytes: int) -> Ints:
        """The spares' states: `UNSTAGED` for those that are cached whole."""
        return self._ask(np.arange(len(self.sizes)), b"", source_bytes, lambda position, span: None)

    def offer(self, positions: Sequence[int], values: Sequence[memoryview]) -> None:
        """Hand over the spares at these positions, all in one file."""

        def hand_over(channel: Channel) -> None:
            request = messages.Offer(channel.table_number(self.table), self.recipe, self._packed(ints(positions)))
            channel.call(request, messages.Done, fd)

        with contextlib.suppress(TiercacheError, OSError):
            fd = sealed_memfd(values)
            try:
                self.channels.run(hand_over)
            finally:
                os.close(fd)

    def _packed(self, positions: Ints) -> bytes:
        return messages.pack(self.objects[positions], self.names[positions], self.sizes[positions])

    def _ask(self, positions: Ints, spans: bytes, source_bytes: int, use: Use) -> Ints:
        unanswered = np.full_like(positions, UNANSWERED)

        def ask(channel: Channel) -> Ints:
            if channel.is_embedded:  # every process would fill an arena of its own
                return unanswered
            number = channel.table_number(self.table)
            channel.send(messages.Recall(number, self.recipe, self._packed(positions), spans, source_bytes))
            channel.finish_read(Wanted(self.table, Ranges.of([], [], [])), sink := _Lent(use, positions.tolist()))
            return sink.states

        try:
            return self.channels.run(ask)
        except TiercacheError:
            return unanswered
