"""Finding the rows of a CSV file, and the kinds of cell in its columns, with Python's own reader."""

import csv
import itertools
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import ints
from tiercache._base.units import MIB
from tiercache._formats.common.scanned import SampleRanges
from tiercache._formats.csv import values
from tiercache._formats.csv.dialects import NO_QUOTE, dialect_of, may_have_plain_quotes
from tiercache._formats.jsonl.format import LineMethod
from tiercache._formats.manifest import digest
from tiercache._formats.reading.scanning import ReadAt, ScanError

DESCRIPTION = "description"
"""The array of a scan that has, as JSON, the file's `dialect`, the `names` of its cells, and its columns' `kinds`."""
MARK = "\ufeff"

_BLOCK_BYTES = MIB
_MAX_CELL_BYTES = 256 * MIB
_HEAD_LINES = 4096
_BATCH_ROWS, _BATCH_CELLS = 4096, 1 << 16

# The limit is the whole process's, and its default of 128 KiB is less than a long text or an encoded mask.
csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_BYTES))


class _Lines:
    """A file's lines as text. `starts` has the offset of each line so far, and `undecoded` those that are not text."""

    def __init__(self, read: ReadAt, size: int, encoding: str) -> None:
        self._read, self._size, self._encoding = read, size, encoding
        self.starts, self.undecoded = array("q", [0]), dict[int, int]()

    def again(self) -> "_Lines":
        return _Lines(self._read, self._size, self._encoding)

    def blocks(self) -> Iterator[list[str]]:
        at, unfinished = 0, b""
        while at < self._size:
            data = unfinished + self._read(at, length := min(max(_BLOCK_BYTES, len(unfinished)), self._size - at))
            at, lines = at + length, data.splitlines(keepends=True)
            if len(lines[0]) > _MAX_CELL_BYTES:
                raise ScanError(f"its line {len(self.starts)} is over 256 MiB. To read it, split the line")
            unfinished = lines.pop() if at < self._size else b""
            try:
                texts = [line.decode(self._encoding) for line in lines]
            except UnicodeDecodeError:
                texts = list(map(self._text, itertools.count(len(self.starts)), lines))
            self.starts.extend(itertools.accumulate(map(len, lines), initial=self.starts.pop()))
            yield [text.removeprefix(MARK) for text in texts] if MARK.encode() in data else texts

    def _text(self, number: int, line: bytes) -> str:
        try:
            return line.decode(self._encoding)
        except UnicodeDecodeError as error:
            self.undecoded[number] = line[error.start]
            return line.decode(self._encoding, "replace")


def _is_total(row: list[str]) -> bool:
    """Say whether a file's last row is the sum that a spreadsheet puts under a table."""
    first, *others = filter(None, map(str.strip, row))
    is_named = first.removesuffix(":") in ("Total", "Totals", "TOTAL", "Grand Total", "Grand total")
    return is_named and bool(others) and values.TEXT not in map(values.kind_of, others)


class _Scan:
    """One pass over one file."""

    def __init__(self, read: ReadAt, size: int, options: Mapping[str, Any]) -> None:
        self._size, self._encoding = size, options.get("encoding", "utf-8")
        self._lines = _Lines(read, size, self._encoding)
        lines = itertools.chain.from_iterable(self._lines.blocks())
        head = list(itertools.islice(lines, _HEAD_LINES + options.get("header_line", 0)))
        if head and "\0" in head[0]:
            raise ScanError("it has zero bytes, so it is not text. To read it, save it as CSV in UTF-8")
        if head and head[0].startswith('{"'):
            raise ScanError('it is JSON, and not CSV. To read it, pass format="jsonl"')
        self._dialect, self._header = dialect_of(head, options)
        if self._header.cells and self._header.lines in self._lines.undecoded:
            raise ScanError(f"its header {self._undecoded(self._header.lines)}")
        cells = options.get("names") or self._header.cells
        self._names = [" ".join(cell.split()) if "\n" in cell else cell.strip() for cell in cells]
        if repeated := [name for name, count in Counter(self._names).items() if name and count > 1]:
            raise ScanError(
                f"its header, line {self._header.lines}, has {repeated[0]!r} more than once. To read it, pass "
                f"names=[...] with header_line={self._header.lines}, or only names if that line is data"
            )
        self._least_cells = max((at + 1 for at, name in enumerate(self._names) if name), default=0)
        self._reader = self._dialect.reader(itertools.chain(head[self._header.lines :], lines))
        self._kinds, self._locations = [set[str]() for _ in self._names], SampleRanges()
        self._wider_rows = 0
        self._open_quotes = 0
        """How many lines have ended inside quotes, or had one that was not closed where a cell ends."""

    def has_plain_quotes(self) -> bool:
        """Say whether the whole file has shown that its quotes are just text, which its first lines could not.

        Its lines must be whole rows, and fewer of them may have a cell in proper quotes than an open quote.
        """
        if not (self._open_quotes and may_have_plain_quotes(self._rows_again(), self._dialect)):
            return False
        delimiter = re.escape(self._dialect.delimiter)
        quoted = re.compile(rf'(?:^|{delimiter})"(?:[^"]|"")*+"(?:{delimiter}|\r?$)')
        return sum(1 for line in self._rows_again() if quoted.search(line)) < self._open_quotes

    def _rows_again(self) -> Iterator[str]:
        lines = itertools.chain.from_iterable(self._lines.again().blocks())
        return itertools.islice(lines, max(0, self._header.lines - 1), None)

    def result(self) -> Arrays:
        count = max(1, min(_BATCH_ROWS, _BATCH_CELLS // max(1, len(self._names))))
        while self._add_batch(count):
            pass
        if self._wider_rows > 1 and self._header.cells and not self._locations.offsets:
            raise ScanError(
                f"its rows have more cells than its header, line {self._header.lines}, as when R writes row names. "
                f"To read it, name all its columns with names=[...], and pass header_line={self._header.lines}"
            )
        # Spreadsheets save empty columns too. One with values but no name, such as pandas' index, gets a name.
        names = [
            name or (f"column_{number}" if kinds - {"empty"} else "")
            for number, (name, kinds) in enumerate(zip(self._names, self._kinds, strict=True), start=1)
        ]
        kinds = {name: sorted(kinds) for name, kinds in zip(names, self._kinds, strict=True) if name}
        text = json.dumps({"dialect": self._dialect, "names": names, "kinds": kinds})
        return {**self._locations.store(), DESCRIPTION: np.frombuffer(text.encode(), np.uint8)}

    def _add_batch(self, count: int) -> bool:
        """Read some rows, and say whether there may be more. A row ends at the line after which the next begins."""
        reader, rows, failure = self._reader, [], None
        ends = [reader.line_num]
        try:
            for row in itertools.islice(reader, count):
                rows.append(row)
                ends.append(reader.line_num)
        except csv.Error as error:
            failure = error
        bounds = ints(ends) + self._header.lines
        self._open_quotes += bool(failure) + ends[-1] - ends[0] - len(rows)
        is_sound = np.ones(len(rows), bool)
        is_plain = not self._lines.undecoded and {*map(len, rows)} == {len(self._names)}
        if not is_plain or self._header.cells in rows or not all(map(str.strip, map("".join, rows))):
            is_sound[:] = list(map(self._is_sample, rows, bounds[:-1].tolist(), bounds[1:].tolist()))
            rows = list(itertools.compress(rows, is_sound))
        starts = ints(self._lines.starts[bounds[0] : bounds[-1] + 1])[bounds - bounds[0]]
        is_last = not failure and (len(ends) <= count or starts[-1] == self._size)
        if is_last and rows and _is_total(rows[-1]):
            is_sound[last := np.flatnonzero(is_sound)[-1]] = False
            self._flaw(int(bounds[last]), f"is a row of totals, and no sample: {rows.pop()[:8]}")
        self._locations.offsets.extend(starts[:-1][is_sound].tolist())
        self._locations.lengths.extend(np.diff(starts)[is_sound].tolist())
        for kinds, cells in zip(self._kinds, itertools.zip_longest(*rows, fillvalue=""), strict=False):
            values.add_kinds(kinds, cells)
        if failure:
            self._flaw(
                int(bounds[-1]),
                f"has a quote that is not closed where a cell ends ({failure}, in line "
                f'{reader.line_num + self._header.lines}; if no quotes enclose cells, pass quote="{NO_QUOTE}")',
            )
        return bool(failure) or len(ends) > count

    def _is_sample(self, row: list[str], before: int, last: int) -> bool:
        """Say whether the row in these lines is a sample. Empty rows and repeats of the header are no flaws."""
        if row == self._header.cells or not "".join(row).strip():
            return False
        if bad := [number for number in range(before + 1, last + 1) if number in self._lines.undecoded]:
            self._flaw(bad[0] - 1, self._undecoded(bad[0]))
        elif len(row) < self._least_cells or "".join(row[len(self._names) :]).strip():
            self._wider_rows += (is_wider := len(row) > len(self._names))
            cause = "a cell with the delimiter in it needs quotes" if is_wider else "is it cut short?"
            self._flaw(
                before,
                f"has {len(row)} cells between {self._dialect.delimiter!r}, but the table has "
                f"{len(self._names)} columns ({cause})",
            )
        else:
            return True
        return False

    def _undecoded(self, number: int) -> str:
        return (
            f"is not {self._encoding.upper()} (it has the byte {self._lines.undecoded[number]:#x}). To read it, save "
            'it as "CSV UTF-8", or pass its encoding, such as encoding="cp1252" for Excel on Windows'
        )

    def _flaw(self, lines_before: int, problem: str) -> None:
        self._locations.flaw(f"line {lines_before + 1}, at byte {self._lines.starts[lines_before]}, {problem}")


class CsvMethod(LineMethod):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {name: options[name] for name in options.keys() - {"columns", "text_columns", "decimal"}}
        self.name = f"csv 2 {digest(self._options)}"

    def scan(self, read: ReadAt, size: int) -> Arrays:
        result = (scan := _Scan(read, size, self._options)).result()
        if "quote" not in self._options and scan.has_plain_quotes():
            return _Scan(read, size, self._options | {"quote": NO_QUOTE}).result()
        return result
