"""Columns of small, plain values as the arrays of a file, so that processes share them and nothing is pickled."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import ABSENT, Columns, as_objects
from tiercache._base.ranges import Ints
from tiercache._base.strings import Strings

_NAMES = "columns.names"
_TEXT, _BYTES, _JSON, _ABSENT = range(4)
_NUMBER_TYPES = {int: np.int64, float: np.float64, bool: np.bool_}


class UnstorableError(Exception):
    """The values are too large, or would not come back exactly as they are."""


class _Texts(NamedTuple):
    """Values as strings, with a tag that says how to read each."""

    strings: Strings
    tags: NDArray[np.uint8]


def _encoded(value: Any) -> tuple[str, int]:
    if value is ABSENT:
        return "", _ABSENT
    if type(value) is bytes:
        return value.decode(errors="surrogateescape"), _BYTES
    if type(value) is str and value.isascii():
        return value, _TEXT
    try:
        text = json.dumps(value)
    except (TypeError, ValueError):
        raise UnstorableError from None
    if isinstance(value, list | tuple | dict) and json.loads(text) != value:  # a tuple, or a key that is no string
        raise UnstorableError
    return text, _JSON


def _decoded(text: str, tag: int) -> Any:
    if tag == _JSON:
        return json.loads(text)
    return text if tag == _TEXT else text.encode(errors="surrogateescape") if tag == _BYTES else ABSENT


def _texts(values: Sequence[Any]) -> _Texts:
    texts, tags = zip(*map(_encoded, values), strict=True)
    return _Texts(Strings.of(texts), np.array(tags, np.uint8))


def _block(column: list[Any] | NDArray[Any]) -> NDArray[Any] | _Texts:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return column
    if not (column.dtype.kind == "O" if isinstance(column, np.ndarray) else type(column) is list):
        raise UnstorableError
    values = list(column)
    kind, *others = set(map(type, values))
    try:
        if not others and kind in _NUMBER_TYPES:
            return np.array(values, _NUMBER_TYPES[kind])
        if not others and kind is str:
            "".join(values).encode()  # lone surrogates need JSON
            return _Texts(Strings.of(values), np.zeros(len(values), np.uint8))
    except (OverflowError, UnicodeEncodeError):
        pass
    return _texts(values)


class ColumnWriter:
    """Collects columns, a block of rows at a time. It raises `UnstorableError` above a mean of `row_bytes` a row."""

    def __init__(self, row_bytes: float) -> None:
        self._row_bytes, self._size_bytes = row_bytes, 0
        self._counts: list[int] = []
        self._blocks: dict[str, dict[int, NDArray[Any] | _Texts]] = {}
        self._objects: set[str] = set()

    def add(self, columns: Columns, count: int) -> None:
        self._counts.append(count)
        for name, column in columns.items():
            self._blocks.setdefault(name, {})[len(self._counts) - 1] = block = _block(column)
            arrays = [block] if isinstance(block, np.ndarray) else block.strings.store("").values()
            self._size_bytes += sum(array.nbytes for array in arrays)
            if isinstance(column, np.ndarray) and column.dtype == object:
                self._objects.add(name)
        if self._size_bytes > self._row_bytes * sum(self._counts):
            raise UnstorableError

    def store(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that `StoredColumns` reads. The writer is empty afterwards."""
        names = [[name, name in self._objects] for name in self._blocks]
        arrays: dict[str, NDArray[Any]] = {_NAMES: np.frombuffer(json.dumps(names).encode(), np.uint8)}
        for number, name in enumerate(list(self._blocks)):
            found = self._blocks.pop(name)
            blocks = [found[at] if at in found else _texts([ABSENT] * count) for at, count in enumerate(self._counts)]
            numbers = [block for block in blocks if isinstance(block, np.ndarray)]
            if len(numbers) == len(blocks) and len({(block.dtype, block.shape[1:]) for block in numbers}) == 1:
                arrays[f"columns.{number}"] = np.concatenate(numbers)
                continue
            texts = [_texts(block.tolist()) if isinstance(block, np.ndarray) else block for block in blocks]
            arrays |= Strings.join([block.strings for block in texts]).store(f"columns.{number}")
            if (tags := np.concatenate([block.tags for block in texts])).any():
                arrays[f"columns.{number}.tags"] = tags
        return arrays


class StoredColumns:
    """The columns that a `ColumnWriter` has put among some arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._names = arrays, json.loads(arrays[_NAMES].tobytes())

    @staticmethod
    def are_in(arrays: Arrays) -> bool:
        return _NAMES in arrays

    def take(self, rows: Ints) -> Columns:
        columns = Columns()
        for number, (name, is_objects) in enumerate(self._names):
            if (numbers := self._arrays.get(f"columns.{number}")) is not None:
                columns[name] = as_objects(numbers[rows].tolist()) if is_objects else numbers[rows]
                continue
            values = Strings.load(self._arrays, f"columns.{number}").pick(rows)
            if (tags := self._arrays.get(f"columns.{number}.tags")) is not None:
                values = list(map(_decoded, values, tags[rows].tolist()))
            columns[name] = as_objects(values) if is_objects else values
        return columns
