"""Formats with one sample a line: JSON Lines, and plain text."""

import codecs
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._base.units import MIB
from tiercache._base.urls import without_query
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._formats.base import Indexing
from tiercache._formats.common import tabular
from tiercache._formats.common.counted import CountedFormat
from tiercache._formats.common.scanned import SampleRanges
from tiercache._formats.jsonl import json_types
from tiercache._formats.jsonl.json_types import ColumnTypes, ValueCounts
from tiercache._formats.located import Read
from tiercache._formats.reading import compression
from tiercache._formats.reading.scanning import Method, ReadAt, ScanError

log = logging.getLogger("tiercache")

T = TypeVar("T")

_BLOCK_BYTES = 8 * MIB
_MAX_LINE_BYTES = 256 * MIB
_COUNTED_BYTES = MIB // 8
_SAMPLED_BYTES, _SAMPLED_OBJECTS = 16 * MIB, 4
_OTHER_FORMATS = re.compile(
    rb"(?P<parquet>PAR1\x15)|(?P<arrow>ARROW1\0|\xff{4}..\0\0)|(?P<hdf5>\x89HDF)|(?P<zip>PK\x03\x04)"
    rb"|(?P<webdataset>.{257}ustar(?:\x0000|  \0))",
    re.DOTALL,
)
_MAGIC_BYTES = 265
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def _lines(read: ReadAt, size: int) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and content of each line that is not blank. Only LF, CRLF and CR end a line."""
    at, number, unfinished = 0, 0, b""
    for start in range(0, size, _BLOCK_BYTES):
        lines = (unfinished + read(start, min(_BLOCK_BYTES, size - start))).splitlines(keepends=True)
        if len(lines[0]) > _MAX_LINE_BYTES:
            raise ScanError(f"line {number + 1}, at byte {at}, is over 256 MiB. To read it, split the line")
        unfinished = lines.pop() if start + _BLOCK_BYTES < size else b""
        for line in lines:
            number += 1
            content = line.removeprefix(codecs.BOM_UTF8)  # on any line, since `cat` leaves them there
            if content and not content.isspace():
                yield number, at + len(line) - len(content), content.rstrip(b"\r\n")
            at += len(line)


def parsed_object(line: bytes) -> dict[str, Any]:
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


def _is_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and parsed_object(line) is not None
    except ValueError:
        return False


def _text(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 (its byte {error.start + 1} is {line[error.start]:#x})") from None


class LineMethod(Method):
    remedy = Method.remedy + ", or give samples_per_shard"

    def is_packed(self, head: bytes) -> bool:
        return super().is_packed(head) or head.startswith(_UTF16_MARKS)

    def inflate(self, url: str, data: bytes) -> bytes:
        data = super().inflate(url, data)
        try:
            return data.decode("utf-16").encode() if data.startswith(_UTF16_MARKS) else data
        except UnicodeDecodeError as error:
            raise compression.CompressionError(f"its UTF-16 is damaged at byte {error.start}") from None

    def _check_start(self, lines: list[bytes]) -> None:
        """Raise `ScanError` if an object that starts with these two lines is not in this format at all."""

    def _values(self, read: ReadAt, size: int, parse: Callable[[bytes], T], locations: SampleRanges) -> Iterator[T]:
        """Add each good line to `locations`, and yield its value. `parse` raises `ValueError` for the others."""
        if size and (other := _OTHER_FORMATS.match(read(0, min(size, _MAGIC_BYTES)))):
            raise ScanError(f'it is not lines of text. To read it, pass format="{other.lastgroup}"')
        lines = _lines(read, size)
        first = list(itertools.islice(lines, 2))
        self._check_start([line.strip() for _, _, line in first])
        for number, offset, line in itertools.chain(first, lines):
            try:
                value = parse(line)
            except ValueError as error:
                locations.flaw(f"line {number}, at byte {offset}, {error}")
                continue
            locations.offsets.append(offset)
            locations.lengths.append(len(line))
            yield value

    def count(self, head: bytes) -> tuple[int, int]:
        return sum(bool(line.strip()) for line in head.splitlines()), len(head)


class _TextMethod(LineMethod):
    name = "text 1"

    def scan(self, read: ReadAt, size: int) -> Arrays:
        for _ in self._values(read, size, _text, locations := SampleRanges()):
            pass
        return locations.store()


class JsonMethod(LineMethod):
    name = "jsonl 2"

    def _check_start(self, lines: list[bytes]) -> None:
        if not lines or (lines[0] != b"[" and any(map(_is_object, lines))):
            return
        if lines[0].startswith(b"["):
            raise ScanError('it is a JSON array, and not JSON Lines. To read it, pass format="json"')
        if len(lines) > 1 and lines[0].startswith(b"{") and lines[0].endswith((b"{", b"[", b",")):
            raise ScanError(
                "it is JSON that is printed over several lines, and not JSON Lines. To read it, write one object on "
                "each line, as `jq -c '.'` does, or pass format=\"files\" for its bytes"
            )

    def rows(self, read: ReadAt, size: int, locations: SampleRanges) -> Iterator[dict[str, Any]]:
        """Add each sound row to `locations`, and yield it."""
        return self._values(read, size, parsed_object, locations)

    def scan(self, read: ReadAt, size: int) -> Arrays:
        locations, counts, rows, counted_to = SampleRanges(), ValueCounts(), [], 0
        for row in self.rows(read, size, locations):
            rows.append(row)
            if locations.offsets[-1] > counted_to + _COUNTED_BYTES:
                counts.add(rows)
                rows, counted_to = [], locations.offsets[-1]
        counts.add(rows)
        if not locations.offsets and size:
            start = read(0, min(size, _MAGIC_BYTES)).removeprefix(codecs.BOM_UTF8).lstrip()
            if start and not start.startswith((b"{", b"[", b"\0")):
                raise ScanError(
                    f"none of its lines is a JSON object, and it starts with {start[:40]!r} at byte 0. To read it, "
                    'pass the format that it is in, or format="text" for its lines as they are'
                )
        return {**locations.store(), **counts.store()}


class TextLines(CountedFormat):
    name = "text"
    method = _TextMethod()

    def load(self, indices: Ints, read: Read) -> Columns:
        return {"text": list(map(bytes.decode, self.records(indices, read)))}


class JsonLines(CountedFormat):
    name = "jsonl"
    method = JsonMethod()
    _types: ColumnTypes | None = None
    _has_warned = False

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return super().checked_options(options) | tabular.checked_columns(options)

    @classmethod
    def learned(cls, job: Indexing, scans: Sequence[Arrays], is_complete: bool) -> Arrays:
        counts, where = ValueCounts.load(*scans), job.found.description
        if not is_complete:
            where = f"{where}, as far as it is read without `tiercache index`,"
        # Some lines may lack a column, but one that all of them lack is misspelt.
        if 0 < len(known := sorted(counts.columns)) < json_types.MAX_PATHS:
            tabular.check_known(job.options.get("columns", []), known, where)
        return counts.store()

    def remembered(self, row: int, scan: Arrays) -> Arrays:
        """A shard keeps its counts of values where it has other kinds than the shards that were scanned at opening."""
        known, kept = self.manifest.arrays, super().remembered(row, scan)
        before, after = ValueCounts.load(known), ValueCounts.load(known, scan)
        if before.kinds() == after.kinds():
            return kept
        changed = self._types_of(after).differences(self._types_of(before))
        if changed and not self._has_warned:
            self._has_warned = True
            log.warning(
                "tiercache: in %s, the column %r has other types or gaps than in the first shard, so its type varies "
                "among batches. For one type, open the manifest that `tiercache index` makes",
                *(without_query(self.manifest.objects.urls[row]), changed[0]),
            )
        return {**kept, json_types.ARRAY_NAME: scan[json_types.ARRAY_NAME]}

    def column_types(self) -> dict[str, str] | None:
        if self.is_lazy or json_types.ARRAY_NAME not in self.manifest.arrays:
            return None
        names = ValueCounts.load(self.manifest.arrays).columns
        return dict.fromkeys(names, "JSON") if len(names) < json_types.MAX_PATHS else None

    def _types_of(self, counts: ValueCounts) -> ColumnTypes:
        return ColumnTypes(counts, self.manifest.meta["options"].get("columns"))

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
        has_counts = parts and all(json_types.ARRAY_NAME in part for part in parts)
        return super().joined(parts) | (dict(ValueCounts.load(*parts).store()) if has_counts else {})

    def load(self, indices: Ints, read: Read) -> Columns:
        arrays = self.manifest.arrays
        if self._types is None:
            is_counted = json_types.ARRAY_NAME in arrays
            self._types = self._types_of(ValueCounts.load(arrays) if is_counted else self._sampled_counts(read))
        scans = self._scans(np.unique(self.manifest.place(indices)[0])).values() if self._shards else ()
        others = [scan for scan in scans if json_types.ARRAY_NAME in scan]
        types = self._types_of(ValueCounts.load(arrays, *others)) if others else self._types
        return types.columns(list(map(parsed_object, self.records(indices, read))))

    def _sampled_counts(self, read: Read) -> ValueCounts:
        """A manifest of version 0.1.0 has no counts. All of a small dataset is read for them, or else some heads."""
        manifest, counts = self.manifest, ValueCounts()
        assert manifest.starts is not None
        rows, head_bytes = np.flatnonzero(np.diff(manifest.starts)), _SAMPLED_BYTES
        if manifest.sizes.sum() > _SAMPLED_BYTES:
            rows = np.unique(rows[np.linspace(0, len(rows) - 1, _SAMPLED_OBJECTS).astype(int)])
            head_bytes //= len(rows)
        for first, end in zip(manifest.starts[rows].tolist(), manifest.starts[rows + 1].tolist(), strict=True):
            count = manifest.arrays["offsets"][first:end].searchsorted(head_bytes)
            head = self.spans(first + np.arange(count))
            read(Wanted(manifest.table, head, counting=Counting.UNCOUNTED), lines := Slices())
            counts.add(list(map(parsed_object, lines.result())))
        return counts
