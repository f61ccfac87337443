"""One type for each column of a JSON Lines dataset.

JSON does not tell 1 from 1.0, and a line may lack a column. A scan therefore counts the kinds of value at each path,
so that a column's type in a batch does not depend on which lines the batch happens to have.
"""

import itertools
import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import ABSENT, Columns, as_objects

ARRAY_NAME = "value_counts"
MAX_PATHS = 4096
"""How many columns are followed, and how many paths inside them."""

_MAX_DEPTH = 16
_EXACT_IN_FLOAT = 1 << 53
_NUMBERS = {"int", "float", "bool"}
_WIDTHS = {"wide", "unsigned", "huge", "negative"}

_Path = tuple[str | None, ...]
"""Keys of objects, with None for the items of a list. The empty path is a whole line."""
_Tree = dict[str | None, Any]


class ValueCounts:
    """How many values of each Python type lie at each path. A column of integers also has the widths that occur."""

    def __init__(self) -> None:
        self.paths: dict[_Path, Counter[str]] = {}
        self._room = {True: MAX_PATHS + 1, False: MAX_PATHS}

    def _at(self, path: _Path) -> Counter[str] | None:
        if path not in self.paths and self._room[len(path) < 2]:
            self._room[len(path) < 2] -= 1
            self.paths[path] = Counter()
        return self.paths.get(path)

    def add(self, rows: list[dict[str, Any]]) -> None:
        todo: deque[tuple[_Path, list[Any]]] = deque([((), rows)])
        while todo:
            path, values = todo.popleft()
            if len(path) > _MAX_DEPTH or not values or (counts := self._at(path)) is None:
                continue
            types: set[Any] = set(map(type, values))
            for kind in types:
                ours: list[Any] = values if len(types) == 1 else [value for value in values if type(value) is kind]
                counts[kind.__name__] += len(ours)
                if kind is dict:
                    todo += (((*path, key), inner) for key, inner in _by_key(ours).items())
                elif kind is list and _has_only_integers(ours):  # such as tokens, for which one count will do
                    todo.append(((*path, None), [0] * any(ours)))
                elif kind is list:
                    todo.append(((*path, None), list(itertools.chain.from_iterable(ours))))
                elif kind is int and len(path) == 1:
                    counts.update(_widths(min(ours), max(ours)))

    @property
    def columns(self) -> dict[str, Counter[str]]:
        return {str(path[0]): counts for path, counts in self.paths.items() if len(path) == 1}

    def kinds(self) -> tuple[dict[_Path, set[str]], set[str]]:
        """Return all that decides the columns' types: the kinds at each path, and the columns that every line has."""
        lines = self.paths.get((), Counter())["dict"]
        totals = {name: sum(kinds[kind] for kind in kinds.keys() - _WIDTHS) for name, kinds in self.columns.items()}
        whole = {name for name, total in totals.items() if total == lines}
        return {path: set(kinds) for path, kinds in self.paths.items()}, whole

    def store(self) -> dict[str, NDArray[Any]]:
        text = json.dumps([[path, dict(sorted(counts.items()))] for path, counts in self.paths.items()])
        return {ARRAY_NAME: np.frombuffer(text.encode(), np.uint8)}

    @classmethod
    def load(cls, *parts: Arrays) -> "ValueCounts":
        """The sum of the counts of some scans or manifests."""
        total = cls()
        for part in parts:
            for path, stored in json.loads(part[ARRAY_NAME].tobytes()):
                if (counts := total._at(tuple(path))) is not None:
                    counts.update(stored)
        return total


def _by_key(objects: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for key, value in itertools.chain.from_iterable(map(dict.items, objects)):
        values[key].append(value)
    return values


def _has_only_integers(lists: list[list[Any]]) -> bool:
    """Say whether the lists hold only integers, by adding them up, which is faster than checking each type."""
    try:
        return type(sum(map(sum, lists))) is int
    except (TypeError, OverflowError):
        return False


def _widths(least: int, most: int) -> list[str]:
    occurs = {
        "negative": least < 0,
        "wide": max(most, -least) > _EXACT_IN_FLOAT,
        "unsigned": most >= 1 << 63,
        "huge": most >= 1 << 64 or least < -(1 << 63),
    }
    return [name for name in occurs if occurs[name]]


def _with_floats(value: Any, tree: _Tree) -> Any:
    """The value, with floats for the integers wherever the tree has the key `ABSENT`. No number changes."""
    kind = type(value)
    if kind is int:
        return float(value) if ABSENT in tree and abs(value) <= _EXACT_IN_FLOAT else value
    if kind is list and (items := tree.get(None)):
        return [item if type(item) is float else _with_floats(item, items) for item in value]
    if kind is dict:
        for key in tree.keys() & value.keys():
            value[key] = _with_floats(value[key], tree[key])
    return value


class ColumnTypes:
    """Makes columns of parsed lines. `chosen` are the columns to keep, or None for all."""

    def __init__(self, counts: ValueCounts, chosen: Sequence[str] | None) -> None:
        self._chosen, self._floats = chosen, _Tree()
        self._float_paths = {path for path, kinds in counts.paths.items() if kinds["float"]}
        for path, kinds in counts.paths.items():
            if kinds["int"] and kinds["float"]:
                tree = self._floats
                for key in (*path, ABSENT):
                    tree = tree.setdefault(key, {})
        whole = counts.kinds()[1]
        self._lists, self._unsigned = dict[str, None](), set[str]()
        for name, kinds in counts.columns.items():
            types, widths = kinds.keys() - _WIDTHS, kinds.keys() & _WIDTHS
            fits_integers = types == {"int"} and "huge" not in widths and not {"unsigned", "negative"} <= widths
            fits_floats = types <= {"int", "float"} and "wide" not in widths
            if not (name in whole and (fits_integers or fits_floats or types == {"bool"} or not types & _NUMBERS)):
                self._lists[name] = None
            elif "unsigned" in widths:
                self._unsigned.add(name)

    def differences(self, other: "ColumnTypes") -> list[str]:
        """Return the kept columns that have another type there."""
        names = (self._lists.keys() ^ other._lists.keys()) | (self._unsigned ^ other._unsigned)
        names |= {str(path[0]) for path in self._float_paths ^ other._float_paths}
        return sorted(names.intersection(self._chosen or names))

    def columns(self, rows: list[dict[str, Any]]) -> Columns:
        names = self._chosen or dict.fromkeys(itertools.chain(*rows, self._lists))
        missing, columns = None if self._chosen else ABSENT, Columns()
        for name in names:
            values = [row.get(name, missing) for row in rows]
            if tree := self._floats.get(name):
                values = [_with_floats(value, tree) for value in values]
            if name in self._unsigned and all(type(value) is int and 0 <= value < 1 << 64 for value in values):
                columns[name] = np.array(values, np.uint64)
            else:
                columns[name] = as_objects(values) if name in self._lists else values
        return columns
