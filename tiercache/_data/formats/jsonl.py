"""Formats with one sample a line: JSON Lines, and plain text."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints
from tiercache._base.strings import Strings
from tiercache._base.units import MIB
from tiercache._data.base import Read
from tiercache._data.columns import ABSENT, Columns
from tiercache._data.formats import compression, tabular
from tiercache._data.formats.base import Indexing
from tiercache._data.formats.scanned import Places, RecordMethod, ScannedFormat
from tiercache._data.formats.scanning import ReadAt, Scan, ScanError
from tiercache._data.manifest import Index

_BLOCK_BYTES = 8 * MIB
_MAX_LINE_BYTES = 256 * MIB
_MAX_NAMES = 4096
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def _lines(read: ReadAt, size: int) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and content of each line that is not blank. Only LF, CRLF and CR end a line."""
    at, number, unfinished = 0, 0, b""
    for start in range(0, size, _BLOCK_BYTES):
        lines = (unfinished + read(start, min(_BLOCK_BYTES, size - start))).splitlines(keepends=True)
        if len(lines[0]) > _MAX_LINE_BYTES:
            raise ScanError(f"line {number + 1}, at byte {at}, is over 256 MiB")
        unfinished = lines.pop() if start + _BLOCK_BYTES < size else b""
        for line in lines:
            number += 1
            content = line.removeprefix(codecs.BOM_UTF8)  # on any line, since `cat` leaves them there
            if content and not content.isspace():
                yield number, at + len(line) - len(content), content.rstrip(b"\r\n")
            at += len(line)


def _parsed(line: bytes) -> dict[str, Any]:
    """It raises `ValueError` with what the line is instead."""
    try:
        return _decode_object(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass  # Python writes NaN, Infinity and lone surrogates, which only its own parser takes back
    try:
        value = json.loads(_text(line))
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}: character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    return value


def _text(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 (its byte {error.start + 1} is {line[error.start]:#x})") from None


class _LineMethod(RecordMethod):
    def __init__(self, name: str, names_in: Callable[[bytes], Iterable[str]]) -> None:
        """`names_in` gives a line's columns, or raises `ValueError`."""
        self.name, self._names_in = name, names_in

    def is_packed(self, head: bytes) -> bool:
        return super().is_packed(head) or head.startswith(_UTF16_MARKS)

    def inflate(self, url: str, data: bytes) -> bytes:
        data = super().inflate(url, data)
        try:
            return data.decode("utf-16").encode() if data.startswith(_UTF16_MARKS) else data
        except UnicodeDecodeError as error:
            raise compression.CompressionError(f"its UTF-16 is damaged at byte {error.start}") from None

    def scan(self, read: ReadAt, size: int) -> Arrays:
        places, names = Places(), set[str]()
        for number, offset, line in _lines(read, size):
            try:
                found = self._names_in(line)
            except ValueError as error:
                places.flaw(f"line {number}, at byte {offset}, {error}")
                continue
            places.offsets.append(offset)
            places.lengths.append(len(line))
            if len(names) < _MAX_NAMES:
                names.update(found)
        return {**places.store(), **Strings.of(map(json.dumps, sorted(names))).store("names")}

    def count(self, head: bytes) -> tuple[int, int]:
        return sum(bool(line.strip()) for line in head.splitlines()), len(head)


def _text_names(line: bytes) -> tuple[()]:
    _text(line)
    return ()


class Text(ScannedFormat):
    name = "text"
    method = _LineMethod("text 1", _text_names)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = cls.objects_of(job.found)
        return cls.index_of(job, objects, cls.scanned(job, objects, cls.method, range(len(objects))))

    def load(self, indices: Ints, read: Read) -> Columns:
        return {"text": list(map(bytes.decode, self.records(indices, read)))}


class JsonLines(ScannedFormat):
    name = "jsonl"
    option_names = ("columns",)
    method = _LineMethod("jsonl 1", _parsed)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return tabular.checked_columns(options)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = cls.objects_of(job.found)
        scans = cls.scanned(job, objects, cls.method, range(len(objects)))
        _check_columns(job, list(scans.values()))
        return cls.index_of(job, objects, scans)

    def load(self, indices: Ints, read: Read) -> Columns:
        rows = list(map(_parsed, self.records(indices, read)))
        if columns := self.manifest.meta["options"].get("columns"):
            return {name: [row.get(name) for row in rows] for name in columns}
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name, ABSENT) for row in rows] for name in names}


def _check_columns(job: Indexing, scans: Sequence[Scan]) -> None:
    """Some lines may lack a column, but one that all of them lack is misspelt."""
    found = [Strings.load(scan.arrays, "names") for scan in scans]
    if "columns" not in job.options or any(len(names) >= _MAX_NAMES for names in found):
        return
    if known := sorted(map(json.loads, {name for names in found for name in names})):
        tabular.check_known(job.options["columns"], known, job.found.description)
