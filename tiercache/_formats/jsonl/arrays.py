"""JSON files that are one array of objects. A sample is one object's range, and is read like a line of JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tiercache._base.units import MIB
from tiercache._formats.common.scanned import SampleRanges
from tiercache._formats.jsonl.format import JsonLines, JsonMethod, parsed_object
from tiercache._formats.reading.scanning import ReadAt, ScanError

_BLOCK_BYTES = MIB
_MAX_ITEM_BYTES = 256 * MIB
_SPACE = re.compile(r"[ \t\r\n]*")

_value_at = json.JSONDecoder().raw_decode


class _Items:
    """Walks an array with Python's parser. The text is taken as Latin-1, so that a character is a byte."""

    def __init__(self, read: ReadAt, size: int) -> None:
        self._read, self._size = read, size
        self._text, self._start, self._at, self._lines = "", 0, 0, 1

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield each item's offset and text."""
        if self._more() and self._text.startswith(codecs.BOM_UTF8.decode("latin-1")):
            self._at = len(codecs.BOM_UTF8)
        if (first := self._next()) == "{":
            raise ScanError(
                'it starts with a JSON object, and not an array of them. To read it, pass format="jsonl" if each line '
                "is an object. If the rows lie inside, as COCO's do, make a table of them: see docs/labels.md"
            )
        if first != "[":
            raise self._damage(f"{first!r} stands where an array should begin" if first else "it is empty")
        self._at += 1
        mark = "]" if self._next() == "]" else ","
        self._at += mark == "]"
        while mark == ",":
            self._next()
            end = self._item_end()
            yield self._start + self._at, self._text[self._at : end]
            self._at = end
            if (mark := self._next()) not in (",", "]"):
                raise self._damage(f"{mark!r} stands where a comma should" if mark else "it is cut short")
            self._at += 1
        if self._next():
            raise self._damage("there is more after its array")

    def _more(self) -> bool:
        """Drop the text that has been passed, and read on. Say whether there was any more."""
        end, kept = self._start + len(self._text), self._text[self._at :]
        if end == self._size:
            return False
        if len(kept) > _MAX_ITEM_BYTES:
            raise self._damage("an item is over 256 MiB, or is not closed")
        self._lines += self._text.count("\n", 0, self._at)
        self._text = kept + self._read(end, min(max(_BLOCK_BYTES, len(kept)), self._size - end)).decode("latin-1")
        self._start, self._at = end - len(kept), 0
        return True

    def _next(self) -> str:
        """Pass over spaces, and return the character after them, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _item_end(self) -> int:
        while True:
            try:
                end: int = _value_at(self._text, self._at)[1]
                if self._text[end - 1] == "}" or len(self._text) - end > 2 or not self._more():  # a number may go on
                    return end
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < len("-Infinity ")
                if not (may_be_cut and self._more()):
                    self._at = error.pos
                    raise self._damage(error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise self._damage("an item is nested too deeply, or has too long a number") from None

    def _damage(self, problem: str) -> ScanError:
        line = self._lines + self._text.count("\n", 0, self._at)
        return ScanError(f"it is not a JSON array in line {line}, at byte {self._start + self._at} ({problem})")


class _ArrayMethod(JsonMethod):
    name = "json 1"

    def rows(self, read: ReadAt, size: int, locations: SampleRanges) -> Iterator[dict[str, Any]]:
        starts = set[str]()
        for number, (offset, text) in enumerate(_Items(read, size)):
            starts.add(text[0])
            try:
                row = parsed_object(text.encode("latin-1"))
            except ValueError as error:
                locations.flaw(f"item {number}, at byte {offset}, {error}")
                continue
            locations.offsets.append(offset)
            locations.lengths.append(len(text))
            yield row
        if starts and "{" not in starts:
            raise ScanError(
                "it is an array of plain values or lists, and not of objects. To read it, load it and pass a table "
                "that you make of it, or its list if those are URLs"
            )

    def count(self, head: bytes) -> tuple[int, int]:
        count = end = 0
        try:
            for offset, text in _Items(lambda at, length: head[at : at + length], len(head)):
                count, end = count + 1, offset + len(text)
        except ScanError:
            pass  # where the head ends
        return count, end


class JsonArrays(JsonLines):
    name = "json"
    method = _ArrayMethod()
    files_are_called = ".json files"
