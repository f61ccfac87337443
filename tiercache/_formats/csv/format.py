"""CSV and TSV tables, in which each row is a sample."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._formats.base import Indexing
from tiercache._formats.common import tabular
from tiercache._formats.common.scanned import ScannedFormat
from tiercache._formats.csv import values
from tiercache._formats.csv.dialects import NO_QUOTE, Dialect
from tiercache._formats.csv.scanning import DESCRIPTION, MARK, CsvMethod
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index, Manifest
from tiercache.errors import ConfigError, DatasetError

_FILES = "descriptions"
_PROBLEMS = {
    values.UNSURE: "has numbers like 1,234 or 1.234, which may have three decimals or count thousands: pass their "
    'decimal mark as decimal="," or decimal="."',
    values.STYLED: "has numbers in a style for display, such as (0.5), 0.5- or full-width digits: save them plainly",
}


class _Column(NamedTuple):
    type: str
    has_gaps: bool


def _stored(files: list[dict[str, Any]]) -> dict[str, NDArray[Any]]:
    """Return the manifest's array of the files' descriptions, or raise if those with rows differ in their columns."""
    first, *others = [file for file in files if file["has_rows"]] or [{}]
    for other in others:
        if differing := sorted(first["kinds"].keys() ^ other["kinds"].keys()):
            has, lacks = (first, other) if differing[0] in first["kinds"] else (other, first)
            raise DatasetError(
                f"the tables disagree: {has['url']} has the column {differing[0]!r}, and {lacks['url']} does not. "
                'Name only the files of one table, or pass format="files" for a sample of bytes from each file'
            )
    return {_FILES: np.frombuffer(json.dumps(files).encode(), np.uint8)}


def _columns(files: list[dict[str, Any]], options: dict[str, Any]) -> dict[str, _Column]:
    """Return all the columns. Where semicolons part the cells, a comma may be the decimal mark."""
    files = [file for file in files if file["has_rows"]]
    marks = options.get("decimal") or (".," if any(file["dialect"][0] == ";" for file in files) else ".")
    columns = {}
    for name in files[0]["kinds"] if files else ():
        kinds = {kind for file in files for kind in file["kinds"][name]}
        is_text = name in options.get("text_columns", ())
        type = values.TEXT if is_text else values.type_of(kinds, marks, "decimal" in options)
        columns[name] = _Column(type, not kinds.isdisjoint(("gap", "empty")))
    return columns


def _checked_character(value: object, name: str, example: str) -> str:
    value = "\t" if value == r"\t" else value  # as a shell passes it
    if not isinstance(value, str) or len(value) != 1 or value in "\r\n" or not value.isascii():
        raise ConfigError(f"{name} cannot be {value!r}: pass one character, such as {example}")
    return value


def _checked_encoding(value: Any) -> str:
    try:
        if b'a,"\n'.decode(value) == 'a,"\n':
            return str(value)
    except (LookupError, TypeError, ValueError):
        pass
    raise ConfigError(
        f'encoding cannot be {value!r}: pass one such as "cp1252". UTF-8, and UTF-16 with a byte order mark, need none'
    )


def _checked_names(value: object, name: str) -> list[str]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
        raise ConfigError(f'{name} cannot be {value!r}: pass a list of names, like ["id", "label"]')
    return list(value)


_CHECKS: dict[str, Any] = {
    "delimiter": lambda value, name: _checked_character(value, name, '";"'),
    "quote": lambda value, name: value if value == NO_QUOTE else _checked_character(value, name, '"\'", or "none"'),
    "encoding": lambda value, _: _checked_encoding(value),
    "decimal": lambda value, name: one_of(value, name, (".", ",")),
    "header_line": lambda value, name: whole_number(value, name, 1),
    "names": _checked_names,
    "text_columns": _checked_names,
}


class Csv(ScannedFormat):
    name = "csv"
    method = CsvMethod({})
    files_are_called = ".csv or .tsv files"

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        files, self._options = json.loads(manifest.arrays[_FILES].tobytes()), manifest.meta["options"]
        self._columns = _columns(files, self._options)
        shapes = [(Dialect(*file["dialect"]), tuple(file["names"])) for file in files]
        numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
        self._shapes, self._shape_of_file = list(numbers), np.array([numbers[shape] for shape in shapes])

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        checked = {name: _CHECKS[name](value, name) for name, value in options.items() if name in _CHECKS}
        if checked.get("delimiter") == checked.get("quote", '"'):
            raise ConfigError(f"delimiter and quote cannot both be {checked['delimiter']!r}")
        return checked | tabular.checked_columns(options)

    @staticmethod
    def identity(options: dict[str, Any]) -> object:
        return options | {"columns": sorted(options.get("columns", []))}

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
        return super().joined(parts) | _stored([file for part in parts for file in json.loads(part[_FILES].tobytes())])

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects, options = cls.objects_of(job.found), job.options
        scans = cls.scanned(job, objects, CsvMethod(options), range(len(objects)))
        files = [
            json.loads(scan.arrays[DESCRIPTION].tobytes())
            | {"url": without_query(objects.urls[row]), "has_rows": len(scan.arrays["offsets"]) > 0}
            for row, scan in sorted(scans.items())
        ]
        index = cls.index_of(job, objects, scans)
        index.arrays |= _stored(files)
        if columns := _columns(files, options):
            named = [*options.get("columns", []), *options.get("text_columns", [])]
            tabular.check_known(named, columns, job.found.description)
        for name in options.get("columns", columns) if columns else ():
            if problem := _PROBLEMS.get(columns[name].type):
                raise ConfigError(
                    f"the column {name!r} of {job.found.description} {problem}, or list it in text_columns=[...]"
                )
        return index

    def column_types(self) -> dict[str, str]:
        return {name: column.type for name, column in self._columns.items()}

    def as_written(self, name: str, indices: Ints, read: Read) -> list[str] | None:
        is_respelt = self.column_types().get(name) in (*values.FLOATS.values(), values.BOOLEANS)
        return self._cells([name], indices, read)[name] if is_respelt else None

    def _cells(self, names: Sequence[str], indices: Ints, read: Read) -> dict[str, list[str]]:
        encoding = self._options.get("encoding", "utf-8")
        # A line break inside a cell is the same in whichever system saved the file.
        texts = [row.decode(encoding).removeprefix(MARK).replace("\r\n", "\n") for row in self.records(indices, read)]
        shapes = self._shape_of_file[self.manifest.place(indices)[0]]
        cells: dict[str, list[str]] = {name: [] for name in names}
        for first, end in itertools.pairwise([*np.flatnonzero(np.diff(shapes, prepend=-1)), len(texts)]):
            dialect, own_names = self._shapes[shapes[first]]
            rows = list(map(tuple, dialect.reader(texts[first:end])))  # which the garbage collector soon ignores
            columns = dict(zip(own_names, itertools.zip_longest(*rows, fillvalue=""), strict=False))
            for name in names:
                cells[name] += columns.get(name) or [""] * len(rows)
        return cells

    def load(self, indices: Ints, read: Read) -> Columns:
        cells = self._cells(self._options.get("columns") or list(self._columns), indices, read)
        return {name: values.typed(column, *self._columns[name]) for name, column in cells.items()}
