"""One type for each column of a CSV table, from the kinds of cell that a scan finds in it. No I/O.

A column has numbers only if no cell loses anything that way, so ids such as `00123` stay text.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import as_objects

TEXT, INTEGERS, FLOATS, BOOLEANS = "text", "int64", "float64", "bool"
UNSURE = "unsure"
"""The type of numbers that are all like 1,234 or 1.234, in a table whose country may group thousands so."""

_GAPS = frozenset(("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"))
_WHOLE = r"(?:0|[1-9][0-9]{0,14})"
_INTEGER = rf"-?{_WHOLE}"


def _fraction(mark: str) -> str:
    exponent = r"[eE][-+]?[0-9]{1,3}"
    return rf"[-+]?(?:(?:{_WHOLE}[{mark}][0-9]*|[{mark}][0-9]+)(?:{exponent})?|[1-9]{exponent})"


_KINDS = {
    "integer": rf"{_INTEGER}|\+[0-9]",  # a longer number with a plus is a telephone's
    "wide": r"-?[1-9][0-9]{15,18}",
    "point or group": r"-?[1-9][0-9]{0,2}\.[0-9]{3}",
    "comma or group": r"-?[1-9][0-9]{0,2},[0-9]{3}",
    "point": _fraction("."),
    "comma": _fraction(","),
    "not finite": r"(?i:[-+]?(?:nan|inf|infinity))",
    "boolean": "true|True|TRUE|false|False|FALSE",
}
_KIND = re.compile("|".join(f"({pattern})" for pattern in _KINDS.values()))
_NAMES = (None, *_KINDS)
_ALL_INTEGERS = re.compile(rf"(?:{_INTEGER}\0)*+")
_ALL_POINTS = re.compile(rf"(?:{_fraction('.')}\0)*+")


def kind_of(cell: str) -> str:
    if (cell := cell.strip(" ")) in _GAPS:
        return "gap" if cell else "empty"
    match = _KIND.fullmatch(cell)
    kind = match and _NAMES[match.lastindex or 0]
    return TEXT if not kind or (kind == "wide" and abs(int(cell)) >= 1 << 63) else kind


def add_kinds(kinds: set[str], cells: Sequence[str]) -> None:
    """Add the kinds of these cells to a column's. Once there is text, the others no longer matter."""
    if TEXT in kinds:
        return
    joined = "\0".join(cells) + "\0"
    if joined.count("\0") > len(cells):
        kinds.add(TEXT)
    elif _ALL_INTEGERS.fullmatch(joined):
        kinds.add("integer")
    elif "point" not in kinds or not _ALL_POINTS.fullmatch(joined):
        kinds.update(map(kind_of, set(cells)))


def type_of(kinds: Collection[str], marks: str) -> str:
    """Return the type of a column with these kinds of cell. `marks` are the decimal marks that it may have."""
    values = {*kinds} - {"gap", "empty"}
    if values == {"boolean"}:
        return BOOLEANS
    if values and values <= {"integer", "wide"}:
        return INTEGERS
    for mark, kind in ((".", "point"), (",", "comma")):
        if mark in marks and values - {"not finite"} and values <= {"integer", "not finite", kind, f"{kind} or group"}:
            return UNSURE if len(marks) > 1 and kind not in values and f"{kind} or group" in values else FLOATS
    return TEXT


def _float(cell: str) -> float:
    return float(cell.replace(",", "."))


def _boolean(cell: str) -> bool:
    return cell.strip(" ")[0] in "tT"


_PARSERS: dict[str, Any] = {INTEGERS: int, FLOATS: _float, BOOLEANS: _boolean}


def typed(cells: Sequence[str], type: str, has_gaps: bool) -> list[Any] | NDArray[Any]:
    """Return a column's values. Numbers with gaps anywhere in the table are a list in every batch."""
    if (parse := _PARSERS.get(type)) is None:
        return list(cells)
    if has_gaps:
        return as_objects([None if cell.strip(" ") in _GAPS else parse(cell) for cell in cells])
    return np.fromiter(map(parse, cells), type, len(cells))
