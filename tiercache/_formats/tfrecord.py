"""TensorFlow's records: a length and its checksum, then a payload and its checksum."""

import io
import logging
import struct
import warnings
from collections.abc import Callable

import numpy as np
import webencodings

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns
from tiercache._base.extras import require
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, starts_of
from tiercache._base.units import GIB
from tiercache._base.urls import without_query
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._formats.base import Indexing
from tiercache._formats.common.scanned import MAX_RECORD_BYTES, SampleRanges, ScannedFormat
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index
from tiercache._formats.reading import compression
from tiercache._formats.reading.scanning import Method, ReadAt, Scan, ScanError

log = logging.getLogger("tiercache")

_crc32c: Callable[[bytes], int] = require("google_crc32c", "tfrecord").value

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_FRAMING_BYTES = _HEADER.size + _CHECKSUM_BYTES
_EXTENSIONS = ("tfr", "tfrec", "tfrecord", "tfrecords", "record", "records")
_MAX_IDX_BYTES = GIB


def _checksum(data: bytes) -> int:
    crc = _crc32c(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _record_bytes(head: bytes) -> int | None:
    """The size of the record that starts so, framing included, or None where its header is not sound."""
    if len(head) < _HEADER.size:
        return None
    length, stated = _HEADER.unpack_from(head)
    return length + _FRAMING_BYTES if _checksum(head[:8]) == stated else None


def _is_sound(payload: bytes, checksum: bytes) -> bool:
    return _checksum(payload) == int.from_bytes(checksum, "little")


def _is_zlib(head: bytes) -> bool:
    return len(head) > 1 and head[0] == 0x78 and int.from_bytes(head[:2], "big") % 31 == 0


class _Method(Method):
    def __init__(self, checks_payloads: bool) -> None:
        self._checks_payloads = checks_payloads
        self.name = f"tfrecord 1 {'payloads' if checks_payloads else 'lengths'}"

    def is_packed(self, head: bytes) -> bool:
        """Say whether a file is compressed. A sound header rules that out, since a length can look like any magic."""
        return _record_bytes(head) is None and (super().is_packed(head) or _is_zlib(head))

    def inflate(self, url: str, data: bytes) -> bytes:
        if _record_bytes(data):
            return data
        return compression.inflate(data, "zlib") if _is_zlib(data) else super().inflate(url, data)

    def scan(self, read: ReadAt, size: int) -> Arrays:
        locations, at = SampleRanges(), 0
        while at < size:
            length = _record_bytes(read(at, min(_HEADER.size, size - at)))
            if length is None and size - at >= _HEADER.size:
                hint = "" if at else ", so it may not be a TFRecord file"
                raise ScanError(f"the length of the record at byte {at} fails its checksum{hint}")
            if length is None or at + length > size:
                raise ScanError(f"it is cut short at byte {size}, in the record at byte {at}")
            if length > MAX_RECORD_BYTES:
                raise ScanError(f"the record at byte {at} is over 2 GiB")
            rest = read(at + _HEADER.size, length - _HEADER.size) if self._checks_payloads else None
            if rest is None or _is_sound(rest[:-_CHECKSUM_BYTES], rest[-_CHECKSUM_BYTES:]):
                locations.offsets.append(at)
                locations.lengths.append(length)
            else:
                locations.flaw(f"the record at byte {at} fails its checksum")
            at += length
        return locations.store()

    def count(self, head: bytes) -> tuple[int, int]:
        count = at = 0
        while length := _record_bytes(head[at : at + _HEADER.size]):
            count, at = count + 1, at + length
        return count, at


def _idx_urls(url: str) -> list[str]:
    stem, _, extension = url.rpartition(".")
    if compression.by_extension(url) or without_query(url) != url:
        return []
    return [url + ".idx", *([stem + ".idx"] if extension.lower() in _EXTENSIONS else [])]


def _stated_lengths(raw: bytes) -> Ints | None:
    """The records' sizes in an `.idx` file, or None unless it lays records end to end from byte 0."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of an empty file
            text, _ = webencodings.decode(raw, "utf-8", "strict")
            table = np.loadtxt(io.StringIO(text, newline=None), np.int64, ndmin=2)
    except ValueError:
        return None
    if not table.size or table.shape[1] != 2:
        return None
    offsets, lengths = table.T
    is_in_range = lengths.min() >= _FRAMING_BYTES and lengths.max() <= MAX_RECORD_BYTES
    return lengths if is_in_range and np.array_equal(offsets, starts_of(lengths)[:-1]) else None


class TFRecord(ScannedFormat):
    name = "tfrecord"
    method = _Method(checks_payloads=False)

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        candidates = list(map(_idx_urls, cls.objects_of(job.found).urls))
        found = job.beside([urls[0] for urls in candidates if urls], search=True)
        known = {info.url for info in found}
        return found + job.beside([urls[1] for urls in candidates if urls[1:] and urls[0] not in known], search=True)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = cls.objects_of(job.found)
        stated = cls._from_idx_files(job, objects.rows())
        # What is skipped must be known before samples can be numbered, and only the payloads' checksums tell.
        scans = {} if job.skips else {row: scan for row, scan in stated.items() if scan}
        unknown = [row for row in range(len(objects)) if row not in scans and stated.get(row, True)]
        return cls.index_of(job, objects, scans | cls.scanned(job, objects, _Method(job.skips), unknown))

    @staticmethod
    def _from_idx_files(job: Indexing, objects: list[ObjectInfo]) -> dict[int, Scan | None]:
        """The index of each object that has a usable `.idx` file, or None where that shows it to be damaged."""
        side = {info.url: info for info in job.side_files if info.size <= _MAX_IDX_BYTES}
        beside = {
            row: side[url] for row, info in enumerate(objects) for url in _idx_urls(info.url)[::-1] if url in side
        }
        scans, unusable = dict[int, Scan | None](), []
        texts = job.read_in_turns([(idx, 0, idx.size) for idx in beside.values()])
        for (row, idx), lengths in zip(beside.items(), map(_stated_lengths, texts), strict=True):
            info = objects[row]
            if lengths is None or lengths.sum() < info.size:
                unusable += [idx.url] if info.size else []
            elif lengths.sum() > info.size:
                scans[row] = None
                job.damaged(f"{info.url} ends at byte {info.size}, but {idx.url} promises {lengths.sum()}")
            else:
                scans[row] = Scan({"offsets": starts_of(lengths)[:-1], "lengths": lengths.astype(np.uint32)}, -1)
        if unusable:
            log.warning(
                "tiercache: %d .idx files do not describe their shards, which are scanned instead; first: %s",
                *(len(unusable), unusable[0]),
            )
        return scans

    def load(self, indices: Ints, read: Read) -> Columns:
        spans = self.spans(indices)
        # Cut apart as they are read, so that a payload is copied once.
        lengths = np.tile([_HEADER.size, 0, _CHECKSUM_BYTES], len(spans))
        lengths[1::3] = spans.lengths - _FRAMING_BYTES
        read(Wanted(self.manifest.table, spans), sink := Slices((starts_of(lengths)[:-1], lengths)))
        parts = sink.result()
        payloads = parts[1::3]
        for index, head, payload, checksum in zip(indices.tolist(), parts[::3], payloads, parts[2::3], strict=True):
            if _record_bytes(head) != len(payload) + _FRAMING_BYTES:
                raise self.damage(index, "has a damaged length, or is not where its .idx file says: mend either")
            if not _is_sound(payload, checksum):
                raise self.damage(index, 'fails its checksum. Mend it, or open the dataset with on_error="skip"')
        return {"data": payloads}
