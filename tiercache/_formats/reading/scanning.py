"""Indexing objects that have no index, by reading them through the cache. A node scans each version once."""

import contextlib
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.progress import progress
from tiercache._base.ranges import Ranges, ints
from tiercache._base.rules import SCAN_AHEAD_BYTES
from tiercache._base.units import MIB, format_size, format_usd
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._client.sinks import Flat
from tiercache._client.stream import Expected
from tiercache._client.wanted import Table, Wanted
from tiercache._formats.manifest import digest
from tiercache._formats.reading import compression
from tiercache._formats.reading.inflating import inflated, payloads

log = logging.getLogger("tiercache")

_PIECE_BYTES = 8 * MIB
_AHEAD_PIECES = 512
_HEAD_BYTES = 512  # a tar's header, which is the most that `Method.is_packed` needs

ReadAt = Callable[[int, int], bytes]
"""Gives the bytes at an offset and length inside an object. Offsets may only rise, but for a second look at 0."""


class ScanError(Exception):
    """The object is damaged. The message says where, and calls the object "it"."""


class Method(ABC):
    """How one format is scanned. Results are kept under `name`, which must change whenever they would."""

    name: str
    remedy = "Pay this once with `tiercache index`"

    @abstractmethod
    def scan(self, read: ReadAt, size: int) -> Arrays:
        """The index of one object. It raises `ScanError` where the object is of no use."""

    @abstractmethod
    def count(self, head: bytes) -> tuple[int, int]:
        """Return how many samples begin in the first bytes of an object, and the bytes that they take."""

    def count_by_headers(self, read: ReadAt, size: int, least_bytes: int, least_samples: int) -> tuple[int, int] | None:
        """Count as `count` does, but skip the samples' contents. None means that the format cannot."""
        return None

    def is_packed(self, head: bytes) -> bool:
        """Whether an object with these first bytes must be inflated, whatever its name."""
        return compression.by_magic(head) is not None

    def inflate(self, url: str, data: bytes) -> bytes:
        return inflated(url, data)


class Scan(NamedTuple):
    """One object's index. Offsets count inflated bytes, and `inflated_bytes` is -1 if it is not compressed."""

    arrays: Arrays
    inflated_bytes: int


class _Pieces:
    """Reads objects from start to end, one after another, with the daemon fetching ahead."""

    def __init__(self, client: Client, table: Table, objects: Ranges) -> None:
        self._table, self._pieces = table, objects.cut(_PIECE_BYTES)
        self._ends = self._pieces.lengths.cumsum()
        self.stream = client.stream(indexing=True)
        self.stream.begin(is_scan=True)
        self._buffer = memoryview(bytearray(int(self._pieces.lengths.max(initial=0))))
        self._step, self._planned = -1, 0
        self._row, self._start, self._end = -1, 0, 0

    def read(self, row: int, offset: int, length: int) -> bytes:
        while self._row != row or offset >= self._end:
            self._advance(row)
        data = bytes(self._buffer[offset - self._start : min(offset + length, self._end) - self._start])
        if len(data) == length:
            return data
        parts = [data]
        while self._end < offset + length:
            self._advance(row)
            parts.append(bytes(self._buffer[: min(offset + length, self._end) - self._start]))
        return b"".join(parts)

    def _advance(self, row: int) -> None:
        step = self._step + 1
        while self._pieces.rows[step] != row:  # the rest of an object that was given up
            step += 1
        horizon = min(int(self._ends.searchsorted(self._ends[step] + SCAN_AHEAD_BYTES, "right")), step + _AHEAD_PIECES)
        for later in range(max(step, self._planned), horizon):
            self.stream.expect(Expected(Wanted(self._table, self._pieces[later : later + 1]), 0, later))
        self._step, self._planned, piece = step, max(self._planned, horizon), self._pieces[step : step + 1]
        self.stream.read(Wanted(self._table, piece), Flat(self._buffer), step=step)
        self.stream.passed(0, step)
        self._row, self._start, self._end = row, int(piece.offsets[0]), int(piece.ends[0])


class Scanning:
    """Scans objects, and saves each result in the metadata store at once, so that an interrupted scan resumes."""

    def __init__(self, client: Client, table: Table, method: Method) -> None:
        self._client, self._table, self._objects, self._method = client, table, table.objects, method
        self._endpoints: str | None = None

    def _name(self, row: int) -> str:
        self._endpoints = self._endpoints or self._client.endpoints(self._objects)
        return f"{self._method.name} {digest(self._endpoints, self._objects.digests[row])}"

    def _saved(self, row: int) -> Scan | str | None:
        if (file := self._client.get_metadata(self._name(row))) is None:
            return None
        # Copies, since thousands of mapped files would use up the process's descriptors.
        arrays = {name: array.copy() for name, array in file.arrays.items()}
        return file.meta.get("problem") or Scan(arrays, file.meta["inflated_bytes"])

    def _save(self, row: int, result: Scan | str) -> None:
        meta = {"url": without_query(self._objects.urls[row])}  # by which `evict` finds it
        if isinstance(result, str):
            file = ArrayFile.build(meta | {"problem": signatures.hidden(result)}, {})
        else:
            file = ArrayFile.build(meta | {"inflated_bytes": result.inflated_bytes}, result.arrays)
        self._client.put_metadata(self._name(row), file)

    def has_scanned(self, row: int) -> bool:
        return self._client.get_metadata(self._name(row)) is not None

    def results(self, rows: Sequence[int], announces: bool = False) -> Generator[tuple[int, Scan | str]]:
        """Each object's row with its index, or with what is wrong with it, in any order. Close it when done."""
        plain, packed = list[int](), list[int]()
        for row in rows:
            if (saved := self._saved(row)) is not None:
                yield row, saved
            else:
                (packed if compression.by_extension(without_query(self._objects.urls[row])) else plain).append(row)
        if not (plain or packed):
            return
        unknown = self._whole(plain + packed)
        if announces:
            self._announce(unknown)
        with progress("indexing", unknown.total_bytes, "B", delay_seconds=1.0 if announces else 10.0) as bar:
            for scan, chosen in ((self._plain, plain), (self._packed, packed)):
                if not chosen:
                    continue
                with contextlib.closing(scan(chosen)) as results:
                    for row, result in results:
                        self._save(row, result)
                        yield row, result
                        bar.update(int(self._objects.sizes[row]))

    def _whole(self, rows: list[int]) -> Ranges:
        return self._objects.whole(ints(rows)).nonempty()

    def _plain(self, rows: list[int]) -> Generator[tuple[int, Scan | str]]:
        pieces = _Pieces(self._client, self._table, self._whole(rows))
        with contextlib.closing(pieces.stream):
            for row in rows:
                read, size = functools.partial(pieces.read, row), int(self._objects.sizes[row])
                if size and self._method.is_packed(read(0, min(size, _HEAD_BYTES))):
                    yield from self._packed([row])
                    continue
                result = self._scan(row, read, size, is_inflated=False)
                if size and isinstance(result, Scan):
                    read(size - 1, 1)  # or the fetches under way for a long last record would be wasted
                yield row, result

    def _packed(self, rows: list[int]) -> Generator[tuple[int, Scan | str]]:
        unpacked = payloads(self._client, self._table, rows, self._method.inflate)
        with contextlib.closing(unpacked):
            for row, payload in unpacked:
                if isinstance(payload, str):
                    yield row, payload
                else:
                    yield row, self._scan(row, reader_of(payload), len(payload), is_inflated=True)

    def _scan(self, row: int, read: ReadAt, size: int, is_inflated: bool) -> Scan | str:
        try:
            return Scan(self._method.scan(read, size), size if is_inflated else -1)
        except ScanError as error:
            return f"cannot read the shard {self._objects.urls[row]}{', once inflated' * is_inflated}: {error}"

    def _announce(self, objects: Ranges) -> None:
        forecast = self._client.forecast([(self._table, objects)])
        if objects.total_bytes > forecast.capacity_bytes:
            log.warning(
                "tiercache: indexing %s reads %s in about %d requests (%s). The cache holds %s, so the first epoch "
                "fetches the rest again. %s",
                *(self._table.dataset, format_size(forecast.absent_bytes), forecast.requests),
                *(format_usd(forecast.cost_usd), format_size(forecast.capacity_bytes), self._method.remedy),
            )


def reader_of(data: bytes) -> ReadAt:
    return lambda offset, length: data[offset : offset + length]
