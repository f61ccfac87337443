"""The members of zip archives. `zipfile` reads the directory; a member is then one range, checked as it is read."""

import bz2
import io
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tiercache._base.clutter import is_clutter
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.strings import Strings
from tiercache._base.units import GIB
from tiercache._base.urls import without_query
from tiercache._formats import registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.diagnosis import diagnosed
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index
from tiercache._formats.reading import compression
from tiercache.errors import DatasetError, TiercacheError

_MAX_DIRECTORY_BYTES = 2 * GIB
_ARCHIVES_AT_ONCE = 4
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# A local header's name and extra field, and the descriptor that may follow the data.
_MAX_FRAMING_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF + 24
_ZIP64_END_BYTES = 76
_MAX_END_BYTES = _ZIP64_END_BYTES + 22 + 0x10000
_ENCRYPTED, _UTF8 = 1 << 0, 1 << 11
# Each stops at about `most` bytes. Zip's LZMA has four bytes before its five of settings, and no size.
_INFLATERS: dict[int, Callable[[bytes, int], bytes]] = {
    zipfile.ZIP_DEFLATED: lambda data, most: zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most + 1),
    zipfile.ZIP_BZIP2: lambda data, most: bz2.BZ2Decompressor().decompress(data, most + 1),
    zipfile.ZIP_LZMA: lambda data, most: lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(
        data[4:9] + b"\xff" * 8 + data[9:], most
    ),
}


class _Member(NamedTuple):
    """A row of the manifest's `members`. The range starts with the local header, whose length only it knows."""

    offset: int
    length: int
    method: int
    stored_bytes: int
    plain_bytes: int
    crc: int
    name_crc: int


class _Directory(NamedTuple):
    names: Strings
    members: Ints
    problems: list[str]


class _File(io.RawIOBase):
    """An object, for `zipfile`. That takes any `OSError` for damage, so the store's own errors are kept."""

    def __init__(self, job: Indexing, info: ObjectInfo) -> None:
        self._job, self._info, self._position = job, info, 0
        self.failure: TiercacheError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._info.size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:
            raise zipfile.BadZipFile("its directory is over 2 GiB")
        try:
            (data,) = self._job.read([(self._info, self._position, self._info.size if size < 0 else size)], exact=True)
        except TiercacheError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


def _check_count(file: _File, size: int, archive: zipfile.ZipFile) -> None:
    """Check the stated number of entries, since `zipfile` misses a damaged entry that swallows the next ones."""
    file.seek(max(archive.start_dir, size - _MAX_END_BYTES))
    tail = file.read()
    at = tail.rfind(b"PK\5\6")
    stated, count = int.from_bytes(tail[at + 10 : at + 12], "little"), len(archive.infolist())
    if at >= _ZIP64_END_BYTES and tail.startswith(b"PK\6\6", at - _ZIP64_END_BYTES):
        stated = struct.unpack_from("<32xQ", tail, at - _ZIP64_END_BYTES)[0]
    if stated not in (count, count & 0xFFFF, min(count, 0xFFFF)):  # writers without Zip64 let the count overflow
        raise zipfile.BadZipFile(f"it has {count} entries from byte {archive.start_dir}, but promises {stated}")


def _refusal(entry: zipfile.ZipInfo, end: int) -> str | None:
    if entry.flag_bits & _ENCRYPTED:
        return "is encrypted. To read it, pack it without a password"
    if entry.compress_type not in (zipfile.ZIP_STORED, *_INFLATERS):
        return f"has compression method {entry.compress_type} rather than deflate, bzip2 or LZMA. To read it, repack it"
    if entry.file_size > compression.MAX_INFLATED_BYTES:
        return "is over 8 GiB. To read it, split it"
    try:
        compression.check_size(entry.compress_size, entry.file_size)
    except compression.LimitError as error:
        return f"is too large: {error}"
    if not 0 <= entry.header_offset <= end - _LOCAL_HEADER.size - entry.compress_size:
        return "overlaps another, or lies outside the archive"
    return None


def _is_sample(entry: zipfile.ZipInfo) -> bool:
    is_folder = entry.filename.endswith(("/", "\\"))
    return not (is_folder or stat.S_ISLNK(entry.external_attr >> 16) or is_clutter(entry.filename))


def _directory(job: Indexing, info: ObjectInfo) -> _Directory | str:
    file = _File(job, info)
    try:
        with zipfile.ZipFile(file) as archive:
            _check_count(file, info.size, archive)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
        if file.failure:
            raise file.failure from None
        return f"{info.url} has no sound zip directory before its end at byte {info.size}, so it may be cut: {error}"
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    ends = [min(entry.header_offset, archive.start_dir) for entry in entries[1:]] + [archive.start_dir]
    names, members, problems = [], [], []
    for entry, end in zip(entries, ends, strict=False):
        if not _is_sample(entry):
            continue
        if refusal := _refusal(entry, end):
            problems.append(f"in {info.url}, the member {entry.filename} at byte {entry.header_offset} {refusal}")
            continue
        length = min(end - entry.header_offset, entry.compress_size + _MAX_FRAMING_BYTES)
        name_crc = zlib.crc32(entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8 else "cp437"))
        sizes = entry.compress_size, entry.file_size
        names.append(entry.filename)
        members.append(_Member(entry.header_offset, length, entry.compress_type, *sizes, entry.CRC, name_crc))
    return _Directory(Strings.of(names), ints(members).reshape(-1, len(_Member._fields)), problems)


def _content(member: _Member, raw: bytes) -> bytes:
    """Check and inflate a member, or raise `ValueError` with what is wrong."""
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(raw)
    start = _LOCAL_HEADER.size + name_bytes
    if magic != b"PK\3\4" or zlib.crc32(raw[_LOCAL_HEADER.size : start]) != member.name_crc:
        raise ValueError("has a header that disagrees with the directory")
    data = raw[start + extra_bytes : start + extra_bytes + member.stored_bytes]
    if member.method != zipfile.ZIP_STORED:
        try:
            data = _INFLATERS[member.method](data, member.plain_bytes)
        except (zlib.error, OSError, lzma.LZMAError) as error:
            raise ValueError(f"cannot be inflated ({error})") from None
    if len(data) != member.plain_bytes or zlib.crc32(data) != member.crc:
        raise ValueError("fails its checksum")
    return data


class Zip(Format):
    name = "zip"
    loads_what_it_locates = True

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = registry.objects_of(job.found, cls.name)
        directories: dict[int, _Directory] = {}
        pool = ThreadPoolExecutor(_ARCHIVES_AT_ONCE, "tiercache-index")
        try:
            for row, directory in enumerate(pool.map(lambda info: _directory(job, info), objects.rows())):
                if isinstance(directory, str):
                    job.damaged(diagnosed(job, objects[row], cls.name, directory))
                    continue
                for problem in directory.problems:
                    job.damaged(problem)
                directories[row] = directory
        finally:
            pool.shutdown(cancel_futures=True)
        if not directories:
            return Index(objects.take(ints([])))
        names, members, _ = zip(*directories.values(), strict=True)
        arrays = {"members": np.concatenate(members), **Strings.join(names).store("keys")}
        return Index(objects.take(ints(list(directories))), ints(list(map(len, names))), arrays)

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        return Ranges.of(self.manifest.place(indices)[0], *self.manifest.arrays["members"][indices, :2].T)

    def load(self, indices: Ints, read: Read) -> Columns:
        keys, contents = self.keys(indices), list[bytes]()
        members = map(_Member._make, self.manifest.arrays["members"][indices].tolist())
        for index, key, member, raw in zip(indices, keys, members, self.records(indices, read), strict=True):
            try:
                contents.append(_content(member, raw))
            except (ValueError, MemoryError) as error:
                url = self.manifest.objects.urls[int(self.manifest.place(index)[0])]
                if isinstance(error, MemoryError):
                    raise compression.out_of_memory(f"the member {key} of {without_query(url)}") from None
                raise DatasetError(
                    f"in {url}, the member {key} at byte {member.offset} {error}: mend the archive"
                ) from None
        return {"__key__": keys, "data": contents}
