"""FASTA files. A sample is a line that starts with `>` and has its name, and then the lines of its sequence."""

import re

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._formats.common.scanned import SampleRanges, ScannedFormat
from tiercache._formats.located import Read
from tiercache._formats.reading.scanning import Method, ReadAt, ScanError

_RECORD = re.compile(rb">[^\n]*\n[^>]*")


class _FastaMethod(Method):
    name = "fasta 1"

    def scan(self, read: ReadAt, size: int) -> Arrays:
        data, found = read(0, size), SampleRanges()  # a real format reads a piece at a time
        if not data.startswith(b">"):
            raise ScanError("it does not start with >")
        for record in _RECORD.finditer(data):
            found.offsets.append(record.start())
            found.lengths.append(len(record[0]))
        return found.store()

    def count(self, head: bytes) -> tuple[int, int]:
        return len(_RECORD.findall(head)), len(head)


class Fasta(ScannedFormat):
    name = "fasta"
    method = _FastaMethod()

    def load(self, indices: Ints, read: Read) -> Columns:
        records = [record[1:].split(b"\n") for record in self.records(indices, read)]
        return {"name": [lines[0].decode() for lines in records], "bases": [b"".join(lines[1:]) for lines in records]}
