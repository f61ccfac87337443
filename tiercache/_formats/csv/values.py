"""One type for each column of a CSV table, from the kinds of cell that a scan finds in it. No I/O.

A column has numbers only if no cell loses anything that way, so ids such as `00123` stay text.
"""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TEXT, INTEGERS, BOOLEANS = "text", "int64", "bool"
FLOATS = {".": "float64", ",": "float64 with a decimal comma"}
UNSURE = "unsure"
"""The type of numbers like 1,234, where nothing shows whether that has three decimals or counts thousands."""
STYLED = "styled"
"""The type of numbers among which some are in a style for display, such as (0.5) for -0.5."""

_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?")
_GAPS = frozenset(("", "NA", "N/A", "n/a", "NULL", "null", "None", "\\N", *_ERRORS))
_MINUS, _SPACES = "\N{MINUS SIGN}", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_WHOLE = r"(?:0|[1-9][0-9]{0,14})"
_FIRST_GROUP = rf"[-{_MINUS}]?[1-9][0-9]{{0,2}}"


def _fraction(mark: str, group: str) -> str:
    exponent, grouped = r"[eE][-+]?[0-9]{1,3}", rf"{_FIRST_GROUP}(?:[{group}{_SPACES}][0-9]{{3}})+[{mark}][0-9]+"
    plain = rf"(?:{_WHOLE}[{mark}][0-9]*|[{mark}][0-9]+)(?:{exponent})?|[1-9]{exponent}"
    return rf"(?:[-+{_MINUS}]?(?:{plain})|{grouped})"


_KINDS = {
    "integer": rf"[-{_MINUS}]?{_WHOLE}|\+[0-9]",  # a longer number with a plus is a telephone's
    "wide": r"-?[1-9][0-9]{15,18}",
    "one .": rf"{_FIRST_GROUP}\.[0-9]{{3}}",
    "one ,": rf"{_FIRST_GROUP},[0-9]{{3}}",
    "groups .": rf"{_FIRST_GROUP}(?:\.[0-9]{{3}}){{2}}",  # three would be like an IP address
    "groups ,": rf"{_FIRST_GROUP}(?:,[0-9]{{3}}){{2,4}}",
    ".": _fraction(".", ","),
    ",": _fraction(",", "."),
    "not finite": r"(?i:[-+]?(?:nan|inf|infinity))",
    "boolean": "true|True|TRUE|false|False|FALSE",
    STYLED: r"\([0-9][0-9.,]*\)|[0-9][0-9.,]*-|-?[\uff0d\uff0e\uff10-\uff19]+",
}
_KIND = re.compile("|".join(f"({pattern})" for pattern in _KINDS.values()))
_NAMES = (None, *_KINDS)
_ALL_INTEGERS = re.compile(rf"(?:-?{_WHOLE}\0)*+")
_ALL_POINTS = re.compile(rf"(?:{_fraction('.', ',')}\0)*+")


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
    elif "." not in kinds or not _ALL_POINTS.fullmatch(joined):
        kinds.update(map(kind_of, set(cells)))


def type_of(kinds: Collection[str], marks: str, is_stated: bool = False) -> str:
    """Return the type of a column with these kinds of cell. `marks` are the decimal marks that it may have."""
    values = {*kinds} - {"gap", "empty"}
    if values == {"boolean"}:
        return BOOLEANS
    if values and values <= {"integer", "wide"}:
        return INTEGERS
    for mark in marks if values - {"not finite", STYLED} else ():
        other = "," if mark == "." else "."
        unsure = {f"one {other}", f"groups {other}", *[f"one {mark}"] * (len(marks) > 1)}
        if values <= {"integer", "not finite", STYLED, mark, f"one {mark}", *unsure}:
            is_sure = is_stated or mark in values or not values & unsure
            return STYLED if STYLED in values else FLOATS[mark] if is_sure else UNSURE
    return TEXT


_PLAIN = {
    type: str.maketrans(_MINUS + mark, "-.", _SPACES + ".,".replace(mark, ""))
    for mark, type in [*FLOATS.items(), (".", INTEGERS)]
}


def _parsed(cells: Sequence[str], type: str) -> NDArray[Any]:
    if type == BOOLEANS:
        return np.array([cell.strip(" ")[0] in "tT" for cell in cells], bool)
    parse: Any = int if type == INTEGERS else float
    if type != FLOATS[","]:
        with contextlib.suppress(ValueError):
            return np.fromiter(map(parse, cells), parse, len(cells))
    return np.fromiter((parse(cell.translate(_PLAIN[type])) for cell in cells), parse, len(cells))


def typed(cells: list[str], type: str, has_gaps: bool) -> list[Any] | NDArray[Any]:
    """Return a column's values. Numbers with gaps anywhere in the table are a list in every batch."""
    if type in (TEXT, UNSURE, STYLED):
        return cells
    if not has_gaps:
        return _parsed(cells, type)
    column, filled = np.full(len(cells), None), [at for at, cell in enumerate(cells) if cell.strip(" ") not in _GAPS]
    column[filled] = _parsed([cells[at] for at in filled], type).tolist()
    return column
