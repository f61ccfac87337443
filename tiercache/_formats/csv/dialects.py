"""How one CSV file is written: its delimiter, its quotes, and which line is its header. No I/O.

`csv.Sniffer` gives up on a file that has a title, and does not say where the header is. So each delimiter is
tried on the first rows, and the later half of those, which is surely data, shows what a header has to look like.
"""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tiercache._formats.csv import values
from tiercache._formats.reading.scanning import ScanError

NO_QUOTE = "none"

_DELIMITERS = "\t;,|"
_SAMPLED_ROWS = 200
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')  # which Excel reads and writes
_EXTENSION, _NUMBER = re.compile(r"(?<=\w)\.[A-Za-z][A-Za-z0-9]{1,3}$"), re.compile(r"\d+")
_NAME_FOR_FILES = re.compile(r"\w*(?:file|name|path|ur[il]|id|image|img|photo|mask|audio|wav|video|clip)\w*", re.I)


class Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'
    skips_spaces: bool = False

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        quoting: Any = {"quoting": csv.QUOTE_NONE} if self.quote == NO_QUOTE else {"quotechar": self.quote}
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.skips_spaces, strict=strict, **quoting)


class Header(NamedTuple):
    """The header's cells as they are written, and how many lines come before the data."""

    cells: list[str]
    lines: int


class _Row(NamedTuple):
    """A row that is not empty, with its first and last line, counted from 1."""

    cells: list[str]
    first: int
    last: int

    @property
    def filled(self) -> set[int]:
        return {at for at, cell in enumerate(self.cells) if cell.strip()}

    def kinds(self, columns: Iterable[int]) -> set[str]:
        return {values.kind_of(self.cells[at]) if at < len(self.cells) else "empty" for at in columns}

    def pattern(self, column: int) -> str | None:
        """Return a cell's extension if it is a file's name, or else its text around its digits, if it has any."""
        cell = "".join(self.cells[column : column + 1]).strip()
        if extension := _EXTENSION.search(cell):
            return extension[0].lower()
        return "~" + _NUMBER.sub("0", cell) if _NUMBER.search(cell) else None


def _rows(lines: Sequence[str], dialect: Dialect, skipped: int) -> list[_Row]:
    reader, rows, last = dialect.reader(lines[skipped:], strict=False), list[_Row](), skipped
    with contextlib.suppress(csv.Error):
        while len(rows) < _SAMPLED_ROWS and (cells := next(reader, None)) is not None:
            row = _Row(cells, last + 1, last := skipped + reader.line_num)
            rows += [row] if row.filled else []
    return rows


def _body(rows: list[_Row]) -> list[_Row]:
    return rows[(len(rows) + 1) // 2 :] or rows


def _width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in _body(rows)).most_common(1)[0][0] if rows else 0


def _fit(lines: Sequence[str], dialect: Dialect, skipped: int) -> int:
    """Return how many rows a delimiter cuts alike, if it cuts most of them."""
    width = _width(rows := _rows(lines, dialect, skipped))
    count = sum(len(row.cells) == width for row in rows)
    return count if width > 1 and count >= min(len(rows), max(2, len(rows) // 2)) else 0


def may_have_plain_quotes(lines: Iterable[str], dialect: Dialect) -> bool:
    """Say whether quotes may be just text, as in many TSV files. Each line is then a whole row."""
    counts = (line.count(dialect.delimiter) for line in lines if line.strip())
    return dialect.delimiter not in ",;" and len(set(itertools.dropwhile(lambda count: not count, counts))) == 1


def _has_plain_quotes(lines: Sequence[str], dialect: Dialect) -> bool:
    """Say whether each line is a whole row, but would not be if quotes enclosed cells."""
    if not may_have_plain_quotes(lines, dialect):
        return False
    try:
        return sum(1 for _ in dialect.reader(lines)) < len(lines)
    except csv.Error:
        return True


def _numeric(rows: Sequence[_Row]) -> list[int]:
    """Return the columns in which these rows have numbers."""
    columns = enumerate(itertools.zip_longest(*(row.cells for row in rows), fillvalue=""))
    types = {at: values.type_of({*map(values.kind_of, cells)}, ".,") for at, cells in columns}
    return [at for at, type in types.items() if type not in (values.TEXT, values.BOOLEANS)]


def _patterns(rows: Sequence[_Row]) -> dict[int, str]:
    """Return the pattern of each column in which these rows all have one."""
    shared = {at: {row.pattern(at) for row in rows} for at in rows[0].filled} if len(rows) > 1 else {}
    return {at: pattern for at, some in shared.items() if len(some) == 1 and (pattern := some.pop())}


def _is_header_too(after: _Row, row: _Row, below: Sequence[_Row]) -> bool:
    """Say whether the row after this one has words above numbers, or is the first to name a column of files."""
    if numeric := _numeric(below):
        return after.kinds(numeric) == {values.TEXT}
    files = [at for at, pattern in _patterns(below).items() if pattern.startswith(".")]

    def names_files(one: _Row) -> bool:
        return any(_NAME_FOR_FILES.fullmatch("_".join(one.cells[at].split())) for at in one.filled.intersection(files))

    return names_files(after) and not names_files(row)


def _is_data(row: _Row, below: Sequence[_Row], by_digits: bool) -> bool:
    """Say whether a row has numbers or file names like those below it, or with `by_digits` the same numbered text."""
    if numeric := _numeric(below):
        return bool((kinds := row.kinds(numeric)) - {"empty"}) and values.TEXT not in kinds
    patterns = _patterns(below).items()
    return any(row.pattern(at) == pattern for at, pattern in patterns if by_digits or pattern.startswith("."))


def _no_header(row: _Row, only_column: str | None) -> ScanError:
    return ScanError(
        f"it seems to have no header, since its line {row.first} is like the rest: {row.cells[:8]}. "
        f"To read it, name its columns with names=[...], or pass header_line={row.first} if that is its header"
        + (f", or a delimiter= that it lacks if {only_column!r} is its only column" if only_column else "")
    )


def _header(rows: list[_Row]) -> _Row:
    """Return the first row that is no title, or raise where it may be something else."""
    used, width = set[int]().union(*(row.filled for row in _body(rows))), _width(rows)
    # Python's writer leaves an empty line after every row on Windows, unless its file was opened for that.
    usual_gap = min((after.first - row.last for row, after in itertools.pairwise(rows)), default=1)
    for at, row in enumerate(rows[:-1]):
        after, filled = rows[at + 1], row.filled
        names_all = used - {0} <= filled and (len(used) > 1 or used <= filled)  # pandas leaves its index unnamed
        stands_apart = after.first > row.last + (usual_gap if len(rows) > 2 else 1)
        if not names_all and (len(filled) <= max(1, len(used) // 2) or stands_apart):
            continue
        if after.cells != row.cells and _is_header_too(after, row, rows[at + 2 :]):
            if stands_apart or not names_all or len(row.cells) != width:
                continue
            if len(rows) > at + 4:
                raise ScanError(
                    f"its lines {row.first} and {after.first} both look like a header, with words above a column of "
                    f"numbers or file names. To read it, pass header_line={after.first} if the first is a title, or "
                    f"header_line={row.first} if the second is data"
                )
        only_column = rows[0].cells[0] if at == 1 and len(rows[0].cells) == 1 else None  # if that is no title
        if _is_data(row, rows[at + 1 :], by_digits=only_column is not None):
            raise _no_header(row, only_column)
        return row
    if len(rows) > 1 and not used - {0} <= rows[-1].filled:
        return rows[0]
    return rows[-1]


def dialect_of(lines: Sequence[str], options: Mapping[str, Any]) -> tuple[Dialect, Header]:
    """Return how a file that starts with these lines is written, where the user's options do not say."""
    stated = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    skipped = options["header_line"] - 1 if "header_line" in options else int(bool(stated))
    delimiters = options.get("delimiter") or (stated[1] if stated else _DELIMITERS)
    candidates = [Dialect(delimiter, options.get("quote", '"')) for delimiter in delimiters]
    if "quote" not in options:
        plain = {dialect for dialect in candidates if _has_plain_quotes(lines[skipped:], dialect)}
        candidates = [dialect._replace(quote=NO_QUOTE) if dialect in plain else dialect for dialect in candidates]
    fits = {dialect: _fit(lines, dialect._replace(skips_spaces=True), skipped) for dialect in candidates}
    dialect = max(fits, key=lambda one: (fits[one], not fits[one] and one.delimiter == ","))
    if not (rows := _rows(lines, dialect._replace(skips_spaces=dialect.delimiter != " "), skipped)):
        if "header_line" in options or "".join(lines[skipped:]).strip(f" \r\n{_DELIMITERS}"):
            raise ScanError(f"it has no row from line {skipped + 1} on. To read it, check header_line and its quotes")
        return dialect, Header([], skipped)
    if "names" in options and "header_line" not in options:
        return dialect, Header([], skipped)
    header = rows[0] if "header_line" in options else _header(rows)
    written = next(dialect.reader(lines[header.first - 1 :], strict=False))
    if len(written) > 1 and all(cell.startswith(" ") for cell in written[1:]):  # as in "id, label"
        return dialect._replace(skips_spaces=True), Header(header.cells, header.last)
    return dialect, Header(written, header.last)
