"""Manifests as files, on a local disk or in the store."""

import codecs
import functools
import os
from collections.abc import Callable
from pathlib import Path

from tiercache._base import signatures
from tiercache._base.arrayfile import MAGIC, ArrayContents, ArrayFile, written
from tiercache._base.directories import write_atomically
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ranges
from tiercache._base.units import KIB, MIB
from tiercache._base.urls import is_url, without_query
from tiercache._client.cache import Cache
from tiercache._client.finding import local_path
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._formats.manifest import parts_of
from tiercache.errors import ConfigError, DatasetError

_HEAD_BYTES = 4 * KIB
_COPY_BYTES = 32 * MIB
# Parts of a manifest's JSON header, which tell what the file was when its first bytes are damaged.
_MARKS = (b'{"arrays": {"', b'"urls.starts": ["<i8", [', b'"part0": ["|u1", [')


def _refuse_secrets(file: ArrayFile) -> None:
    for part in parts_of(file) if "parts" in file.meta else ():
        _refuse_secrets(part)
    if "digests" in file.arrays and (signed := signatures.first_signed(ObjectTable.load(file.arrays))):
        raise ConfigError(
            f"cannot save a manifest of {signed}, since a signature is a secret, and expires: "
            "use the store's own URLs, like s3://, or put the host's login in ~/.netrc"
        )


def write_manifest(cache: Cache, file: ArrayFile, url: str) -> None:
    """Save a manifest atomically, so readers see the old file or the new one, also when every rank saves at once."""
    _refuse_secrets(file)
    if is_url(url) and not local_path(url):
        cache.client.write(url, file.fd)
        cache.client.put_metadata(f"saved {file.digest}", file)
        _note_seen(cache, url, file)
        return
    try:
        write_atomically(Path(local_path(url) or url).expanduser(), [file.data])
    except OSError as error:
        raise ConfigError(f"cannot write the manifest {url}: {error.strerror}") from None


def _is_manifest(head: bytes) -> bool:
    """Say whether these bytes start a manifest, even a damaged one, which must not pass for a data file."""
    if head and MAGIC.startswith(head[: len(MAGIC)]):
        return True
    is_json = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")) and b"\0" not in head
    return not is_json and any(mark in head for mark in _MARKS)


def _copy(size_bytes: int, read: Callable[[int, int], bytes], name: str) -> ArrayFile:
    """Copy a manifest in parts, which `read` gives for a length and an offset."""
    offsets = range(0, size_bytes, _COPY_BYTES)
    contents = ArrayContents(size_bytes, lambda: ((at, read(min(_COPY_BYTES, size_bytes - at), at)) for at in offsets))
    return ArrayFile(written(contents), name)


def read_local_manifest(path: str, is_expected: bool, has_no_format: bool) -> ArrayFile | None:
    """The file as a manifest. Something else gives None, or an error where a manifest `is_expected`.

    It is a copy, so that nothing done to the file later can reach a running job.
    """
    try:
        with open(path, "rb") as source:
            head = source.read(_HEAD_BYTES)
            if _is_manifest(head):
                return _copy(os.fstat(source.fileno()).st_size, functools.partial(os.pread, source.fileno()), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    is_blank = not head.strip(b"\0") and not Path(path).suffix  # as a crash may leave a file
    _refuse_if(is_expected or (is_blank and has_no_format), path)
    return None


def read_stored_manifest(cache: Cache, info: ObjectInfo, is_expected: bool) -> ArrayFile | None:
    """The object as a manifest. Something else gives None, or an error where a manifest `is_expected`."""

    def read(length: int, offset: int = 0) -> bytes:
        wanted, sink = Wanted([info], Ranges.of([0], [offset], [min(length, info.size)])), Slices()
        cache.client.read(wanted, sink, indexing=True)
        return sink.result()[0]

    if _is_manifest(read(_HEAD_BYTES)):
        _note_seen(cache, info.url, file := _copy(info.size, read, info.url))
        return file
    _refuse_if(is_expected, info.url)
    return None


def _note_seen(cache: Cache, url: str, file: ArrayFile) -> None:
    note = {"url": without_query(url), "copy": file.digest}
    cache.client.put_metadata(f"manifest at {without_query(url)}", ArrayFile.build(note, {}))


def last_seen_manifest(cache: Cache, url: str) -> ArrayFile | None:
    """Return the manifest that this node last opened or saved at a URL, if it still has it. No request is made."""
    note = cache.client.get_metadata(f"manifest at {without_query(url)}")
    return note and cache.client.get_metadata(f"saved {note.meta['copy']}")


def _refuse_if(is_expected: bool, name: str) -> None:
    if is_expected:
        raise DatasetError(
            f"{name} is not a manifest, or is damaged: run `tiercache index` again. If it is data, give its format"
        )
