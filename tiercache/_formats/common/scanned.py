"""Formats in which only a scan of each object tells where its samples are."""

import contextlib
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import ints
from tiercache._base.strings import Strings
from tiercache._base.units import GIB
from tiercache._client.client import Client
from tiercache._client.finding import FoundObjects
from tiercache._client.wanted import Table
from tiercache._formats import registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.diagnosis import diagnosed
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.reading.scanning import Method, Scan, Scanning
from tiercache.errors import DatasetError

MAX_RECORD_BYTES = 2 * GIB
_NAMED_FLAWS = 1000


class SampleRanges:
    """One object's records, and the flaws for which others are left out, as a scan comes upon them."""

    def __init__(self) -> None:
        self.offsets, self.lengths = array("q"), array("I")
        self._flaws: list[str] = []
        self._unnamed_flaws = 0

    def flaw(self, problem: str) -> None:
        if len(self._flaws) < _NAMED_FLAWS:
            self._flaws.append(problem)
        else:
            self._unnamed_flaws += 1

    def store(self) -> Arrays:
        rest = [f"{self._unnamed_flaws:,} more records are damaged"] if self._unnamed_flaws else []
        flaws = Strings.of(self._flaws + rest).store("flaws")
        return {"offsets": ints(self.offsets), "lengths": np.asarray(self.lengths, np.uint32), **flaws}


class ShardedFormat(Format):
    """A format whose objects are scanned one by one. It can be indexed in parts, and estimated from a few heads."""

    method: ClassVar[Method]
    files_are_called: ClassVar[str | None] = None
    sample_gap_bytes: ClassVar[int] = 0
    """About how many bytes lie between two samples."""
    warms_whole_objects = True

    @classmethod
    def objects_of(cls, found: FoundObjects) -> ObjectTable:
        if not len(objects := registry.objects_of(found, cls.name)):
            files = cls.files_are_called or f"{cls.name} files"
            raise DatasetError(f"{found.description} has no {files}: check the prefix and the format")
        return objects

    @classmethod
    def inflate(cls, url: str, data: bytes) -> bytes:
        return cls.method.inflate(url, data)

    @staticmethod
    def identity(options: dict[str, Any]) -> object:
        """Return what the options decide about the samples, for `Index.identity`."""
        return sorted(options.get("columns", []))

    @classmethod
    @abstractmethod
    def joined(cls, parts: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
        """Return the format's own arrays of several manifests as those of one."""

    @classmethod
    def is_estimated_by_opening(cls, job: Indexing) -> bool:
        """Whether `estimate` should try to open the data, before it judges by the shards' counts or heads."""
        return True


class ScannedFormat(ShardedFormat):
    """A sample is one range of an object. The `scan` of its `method` gives at least the arrays of `SampleRanges`."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.loads_what_it_locates = self._inflated is None

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
        parts = parts or [SampleRanges().store()]
        return {name: np.concatenate([part[name] for part in parts]) for name in ("offsets", "lengths")}

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = cls.objects_of(job.found)
        return cls.index_of(job, objects, cls.scanned(job, objects, cls.method, range(len(objects))))

    @classmethod
    def scanned(cls, job: Indexing, objects: ObjectTable, method: Method, rows: Sequence[int]) -> dict[int, Scan]:
        """The scans of these rows, less the objects that are damaged and skipped."""
        if not rows:
            return {}
        scanning = Scanning(job.client, Table.of(objects), method)
        if not job.may_scan and not all(map(scanning.has_scanned, rows)):
            raise job.not_indexed()
        scans: dict[int, Scan] = {}
        problems: dict[int, list[str]] = {}
        # Closed at once on an error, so that the daemon stops fetching ahead.
        with contextlib.closing(scanning.results(rows, announces=True)) as results:
            for row, result in results:
                if isinstance(result, str):
                    problems[row] = [result]
                else:
                    scans[row], where = result, place_of(objects.urls[row], result.inflated_bytes)
                    problems[row] = [f"{where}, {flaw}" for flaw in Strings.load(result.arrays, "flaws")]
                if problems[row]:
                    is_whole = isinstance(result, str) or not len(result.arrays["offsets"])
                    problems[row][0] = diagnosed(job, objects[row], cls.name, problems[row][0], is_whole)
                if problems[row] and not job.skips:
                    job.damaged(problems[row][0])
        for problem in (problem for row in sorted(problems) for problem in problems[row]):
            job.damaged(problem)
        return scans

    @classmethod
    def index_of(cls, job: Indexing, objects: ObjectTable, scans: dict[int, Scan]) -> Index:
        rows = sorted(scans)
        return Index(
            objects.take(ints(rows)),
            ints([len(scans[row].arrays["offsets"]) for row in rows]),
            ScannedFormat.joined([scans[row].arrays for row in rows]),
            identity=cls.identity(job.options),
            inflated=ints([scans[row].inflated_bytes for row in rows]),
        )

    def damage(self, index: int, problem: str) -> DatasetError:
        span, inflated = self.spans(ints([index])), self.manifest.arrays.get("inflated")
        row = int(span.rows[0])
        where = place_of(self.manifest.objects.urls[row], -1 if inflated is None else int(inflated[row]))
        return DatasetError(f"{where}, the record at byte {span.offsets[0]} {problem}")


def place_of(url: str, inflated_bytes: int) -> str:
    """Return the start of a message about an offset in an object."""
    return f"in {url}" if inflated_bytes < 0 else f"in {url}, once inflated"
