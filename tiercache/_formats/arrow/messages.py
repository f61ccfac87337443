"""The metadata of Arrow's IPC messages, which says where each column's bytes lie. pyarrow does not expose it.

Field numbers are those of Message.fbs, Schema.fbs and File.fbs in Arrow's format specification.
Damaged input raises `ValueError` or `struct.error`.
"""

import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tiercache._formats.common.tabular import Span

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
CONTINUATION = b"\xff" * 4
_MAX_PADDING_BYTES = 64
_UNION, _VIEWS, _FIFTH_VERSION = 14, (23, 24), 4
# The buffers of a type's own, by its number, where they are not two.
_BUFFERS = {1: 0, 4: 3, 5: 3, 13: 1, 16: 1, 19: 3, 20: 3, 22: 0, 25: 3, 26: 3}


@dataclass(slots=True)
class _FlatTable:
    """A table in a FlatBuffer."""

    data: bytes
    at: int

    def _number(self, code: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset points outside it")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def _place(self, field: int) -> int | None:
        layout = self.at - self._number("i", self.at)
        entry = 4 + 2 * field
        offset = self._number("H", layout + entry) if entry < self._number("H", layout) else 0
        return self.at + offset if offset else None

    def _follow(self, at: int) -> int:
        return at + self._number("I", at)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def number(self, field: int, code: str) -> int:
        return 0 if (at := self._place(field)) is None else self._number(code, at)

    def table(self, field: int) -> "_FlatTable":
        if (at := self._place(field)) is None:
            raise ValueError("a part is missing")
        return _FlatTable(self.data, self._follow(at))

    def _vector(self, field: int, item_bytes: int) -> range:
        if (at := self._place(field)) is None:
            return range(0)
        start = self._follow(at) + 4
        end = start + self._number("I", start - 4) * item_bytes
        if end > len(self.data):
            raise ValueError("a list runs past its end")
        return range(start, end, item_bytes)

    def tables(self, field: int) -> list["_FlatTable"]:
        return [_FlatTable(self.data, self._follow(at)) for at in self._vector(field, 4)]

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        positions = self._vector(field, struct.calcsize(layout))
        return list(struct.iter_unpack(layout, self.data[positions.start : positions.stop]))


def _root(data: bytes) -> _FlatTable:
    return _FlatTable(data, struct.unpack_from("<I", data)[0])


def prefix(head: bytes) -> tuple[int, int]:
    """The size of what comes before a message's metadata, and of the metadata. Arrow 0.14 wrote no marker."""
    skip = 8 if head.startswith(CONTINUATION) else 4
    return skip, struct.unpack_from("<I", head, skip - 4)[0]


def footer_blocks(footer: bytes) -> list[Span]:
    """The offset and the size of the header of each dictionary of a file, and then of each batch."""
    root = _root(footer)
    return [(offset, size) for field in (2, 3) for offset, size, _ in root.structs(field, "<qi4xq")]


class IpcMessage:
    """One IPC message's metadata, parsed from `header`, which is the prefix and the metadata found at `offset`."""

    def __init__(self, offset: int, header: bytes) -> None:
        root = _root(header[prefix(header)[0] :])
        self.offset, self.body = offset, offset + len(header)
        self.end = self.body + root.number(3, "q")
        self.kind, self._version, self._content = root.number(1, "B"), root.number(0, "h"), root.table(2)
        if self.end < self.body or self.kind not in (SCHEMA, DICTIONARY, BATCH):
            raise ValueError("it is not a schema, a dictionary or a batch")

    @property
    def rows(self) -> int:
        """The rows of a batch. Nothing else would notice a count or a length that hides rows, so both are checked."""
        rows, nodes = self._content.number(0, "q"), self._content.structs(1, "<qq")
        if rows < 0 or (nodes and nodes[0][0] != rows):
            raise ValueError(f"its columns do not have the {rows} rows that it states")
        if self.end - self.body - max(map(sum, self._content.structs(2, "<qq")), default=0) > _MAX_PADDING_BYTES:
            raise ValueError("its body is longer than its buffers")
        return rows

    @property
    def dictionary(self) -> tuple[int, bool]:
        """A dictionary's id, and whether it adds to the last one with that id."""
        return self._content.number(0, "q"), bool(self._content.number(2, "B"))

    @property
    def is_compressed(self) -> bool:
        return self._content.has(3)

    def inflated_bytes(self, body: Any, schema: "IpcMessage", chosen: Collection[int] | None = None) -> int:
        """Return what the compressed buffers of a dictionary, or of a batch's chosen columns, will inflate to."""
        spans: Sequence[tuple[int, ...]] = []
        if self.kind == DICTIONARY and (batch := self._content.table(1)).has(3):
            spans = batch.structs(2, "<qq")
        elif self.kind == BATCH and self.is_compressed:
            spans = [(offset - self.body, length) for offset, length in self.buffers(schema.buffer_counts(), chosen)]
        # Each buffer starts with its inflated size.
        return sum(max(0, struct.unpack_from("<q", body, offset)[0]) for offset, length in spans if length >= 8)

    def buffer_counts(self) -> list[tuple[int, int]]:
        """For each column of a schema: its buffers in every batch, and its fields that may have more."""
        return [self._counts(field) for field in self._content.tables(1)]

    def _counts(self, field: _FlatTable) -> tuple[int, int]:
        if field.has(4):  # the indices into a dictionary
            return 2, 0
        kind, children = field.number(2, "B"), [self._counts(child) for child in field.tables(5)]
        own = _BUFFERS.get(kind, 2)
        if kind == _UNION:
            own = 1 + field.table(3).number(0, "h") + (self._version < _FIFTH_VERSION)
        return own + sum(count for count, _ in children), (kind in _VIEWS) + sum(views for _, views in children)

    def buffers(self, counts: list[tuple[int, int]], chosen: Collection[int] | None) -> list[Span]:
        """Return the spans of the chosen columns of a batch, or with None those of all."""
        buffers, extras = self._content.structs(2, "<qq"), [count for (count,) in self._content.structs(4, "<q")]
        if not all(0 <= offset <= offset + length <= self.end - self.body for offset, length in buffers):
            raise ValueError("a buffer lies outside its body")
        spans, first, first_view = [], 0, 0
        for number, (count, views) in enumerate(counts):
            count += sum(extras[first_view : first_view + views])
            if chosen is None or number in chosen:
                spans += [(self.body + offset, length) for offset, length in buffers[first : first + count]]
            first, first_view = first + count, first_view + views
        if first != len(buffers):
            raise ValueError(f"it has {len(buffers)} buffers, but the schema needs {first}")
        return spans
