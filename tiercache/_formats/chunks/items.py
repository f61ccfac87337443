"""Items, many at a time: each is a u32 size for every field that has no fixed one, and then its fields. No I/O."""

import mmap
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._client.sinks import Flat, Slices
from tiercache._formats.chunks.values import Arrays, Decode
from tiercache.errors import DatasetError

_Stored: TypeAlias = list[bytes] | NDArray[np.uint8]
_Column: TypeAlias = list[Any] | NDArray[Any]


class Field(msgspec.Struct, frozen=True, array_like=True):
    """One field of an item. `size` is None if each item states its own."""

    encoding: str
    size: int | None = None


class Nest(msgspec.Struct, frozen=True, array_like=True):
    """A "dict", "list" or "tuple" of fields, by number, and of other nests."""

    kind: str
    members: "tuple[int | Nest, ...]"
    keys: tuple[Any, ...] = ()


class Schema(msgspec.Struct, frozen=True, array_like=True):
    """An item's fields, and the columns that they make. One that `is_bare` is a single field with no size before it."""

    fields: tuple[Field, ...]
    columns: tuple[tuple[str, int | Nest], ...]
    is_bare: bool = False

    @classmethod
    def flat(cls, names: Sequence[str], fields: Sequence[Field]) -> "Schema":
        return cls(tuple(fields), tuple(zip(names, range(len(fields)), strict=True)))


class ItemError(Exception):
    """The item at `position` in a read is damaged."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def _fields_in(tree: int | Nest) -> list[int]:
    return [tree] if isinstance(tree, int) else [number for member in tree.members for number in _fields_in(member)]


def _assembled(tree: int | Nest, fields: dict[int, _Column], count: int) -> _Column:
    if isinstance(tree, int):
        return fields[tree]
    members = [_assembled(member, fields, count) for member in tree.members]
    members = [each.tolist() if isinstance(each, np.ndarray) and each.ndim == 1 else each for each in members]
    rows = zip(*members, strict=True) if members else [()] * count
    if tree.kind == "dict":
        return [dict(zip(tree.keys, row, strict=True)) for row in rows]
    return list(map(list, rows)) if tree.kind == "list" else list(rows)


class _BorrowedItems:
    """A read's ranges laid end to end, all of which are in pieces of `memory`."""

    def __init__(self, memory: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        order = positions.argsort()
        self._memory, self._pieces = memory, (positions[order], addresses[order], lengths[order])

    def slices(self, starts: Ints, lengths: Ints) -> list[bytes]:
        sink = Slices((starts, lengths))
        sink.start(lengths)
        if lengths.any():
            sink.take(self._memory, *self._pieces)
        return sink.result()

    def rows(self, starts: Ints, width: int) -> NDArray[np.uint8]:
        positions, addresses, lengths = self._pieces
        piece = positions.searchsorted(starts, "right") - 1
        within = starts - positions[piece]
        is_cut = within + width > lengths[piece]
        source = np.frombuffer(self._memory, np.uint8)
        if width > len(source):
            rows = np.empty((len(starts), width), np.uint8)
        else:
            windows = np.ndarray((len(source) - width + 1, width), np.uint8, source, strides=(1, 1))
            rows = windows[np.where(is_cut, 0, addresses[piece] + within)]
        if is_cut.any():
            joined = b"".join(self.slices(starts[is_cut], np.full(is_cut.sum(), width)))
            rows[is_cut] = np.frombuffer(joined, np.uint8).reshape(-1, width)
        return rows


class _Chosen(NamedTuple):
    column: str
    decode: Decode


class Parser:
    """Reads the chosen columns of one schema. `decoder` gives `bytes` for an encoding that needs no decoding,
    `pickle.loads` for one that is pickled, and None for one that it does not know.
    """

    def __init__(
        self, schema: Schema, decoder: Callable[[str], Decode | None], options: dict[str, Any], url: str
    ) -> None:
        self._schema, columns = schema, dict(schema.columns)
        self._columns = {name: columns[name] for name in options.get("columns", columns) if name in columns}
        self._chosen: dict[int, _Chosen] = {}
        for name, tree in self._columns.items():
            for number in _fields_in(tree):
                encoding = schema.fields[number].encoding
                if (decode := decoder(encoding)) is None:
                    raise DatasetError(
                        f"the column {name!r} of {url} has the unknown encoding {encoding!r}: leave it out with columns"
                    )
                if decode is pickle.loads and not options.get("allow_pickle"):
                    raise DatasetError(
                        f"the column {name!r} of {url} is pickled, and loading it could run any code: "
                        "leave it out with columns, or pass allow_pickle=True if you trust the data"
                    )
                self._chosen[number] = _Chosen(name, decode)
        self._fixed = ints([field.size or 0 for field in schema.fields])
        self._stated = np.flatnonzero([field.size is None and not schema.is_bare for field in schema.fields])

    def cut(self, lent: _BorrowedItems, lengths: Ints) -> dict[int, _Stored]:
        """Copy out each chosen field: as the rows of a matrix where it is arrays of one length."""
        starts, header_bytes = starts_of(lengths)[:-1], 4 * len(self._stated)
        sizes = lengths[:, None] if self._schema.is_bare else np.tile(self._fixed, (len(lengths), 1))
        if lengths.min() < header_bytes:
            raise ItemError(int(lengths.argmin()), f"it has {lengths.min()} bytes, too few for its fields' sizes")
        if header_bytes:
            sizes[:, self._stated] = lent.rows(starts, header_bytes).view("<u4")
        ends = sizes.cumsum(axis=1) + header_bytes
        if len(wrong := np.flatnonzero(ends[:, -1] != lengths)):
            at = int(wrong[0])
            raise ItemError(at, f"it has {lengths[at]} bytes, but its fields add up to {ends[at, -1]}")
        stored: dict[int, _Stored] = {}
        for number, chosen in self._chosen.items():
            size = sizes[:, number]
            first = starts + ends[:, number] - size
            is_matrix = isinstance(chosen.decode, Arrays) and size[0] and (size == size[0]).all()
            stored[number] = lent.rows(first, int(size[0])) if is_matrix else lent.slices(first, size)
        return stored

    def columns(self, stored: dict[int, _Stored], count: int) -> Columns:
        fields = {number: _decoded(stored[number], chosen) for number, chosen in self._chosen.items()}
        return {name: _assembled(tree, fields, count) for name, tree in self._columns.items()}


def _decoded(stored: _Stored, chosen: _Chosen) -> _Column:
    decode, values = chosen.decode, []
    if decode is bytes:
        return stored
    try:
        if isinstance(stored, np.ndarray):
            assert isinstance(decode, Arrays)
            if (stacked := decode.stacked(stored)) is not None:
                return stacked
        for raw in stored:
            values.append(decode(bytes(raw)))
    except MemoryError:
        raise
    except Exception as error:
        problem = f"its column {chosen.column!r} cannot be decoded ({type(error).__name__}: {error})"
        raise ItemError(len(values), problem) from error
    return values


class Items:
    """A sink for whole items. When they come in one part, as cached ones do, each value is copied once."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser

    def start(self, lengths: Ints) -> None:
        self._lengths, self._total_bytes = lengths, int(lengths.sum())
        self._outcome: dict[int, _Stored] | ItemError | None = None
        self._gathered: tuple[mmap.mmap, Flat] | None = None

    def take(self, arena: mmap.mmap | bytes, positions: Ints, addresses: Ints, lengths: Ints) -> None:
        if lengths.sum() < self._total_bytes:
            self._gathering()[1].take(arena, positions, addresses, lengths)
            return
        try:
            self._outcome = self._parser.cut(_BorrowedItems(arena, positions, addresses, lengths), self._lengths)
        except ItemError as error:  # kept for later: only a read that ends well proves that these were the bytes
            self._outcome = error.with_traceback(None)

    def _gathering(self) -> tuple[mmap.mmap, Flat]:
        if self._gathered is None:
            memory = mmap.mmap(-1, max(1, self._total_bytes), mmap.MAP_PRIVATE)
            self._gathered = memory, Flat(memoryview(memory))
            self._gathered[1].start(self._lengths)
        return self._gathered

    def result(self) -> Columns:
        """Return the items as columns, or raise `ItemError` for a damaged one."""
        if isinstance(self._outcome, ItemError):
            raise self._outcome
        if self._outcome is None:
            whole = _BorrowedItems(self._gathering()[0], ints([0]), ints([0]), ints([self._total_bytes]))
            self._outcome = self._parser.cut(whole, self._lengths)
        return self._parser.columns(self._outcome, len(self._lengths))
