"""Manifests as files, on a local disk or in the store."""

import os
import secrets
from pathlib import Path

from tiercache._base.arrayfile import MAGIC, ArrayFile, sealed_memfd
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ranges
from tiercache._base.urls import is_url
from tiercache._client.cache import Cache
from tiercache._client.channel import Wanted
from tiercache._client.sinks import Slices
from tiercache._daemon import protocol
from tiercache.errors import ConfigError, NotFoundError


def write_manifest(cache: Cache, file: ArrayFile, url: str) -> None:
    """Readers see the old file or the new one, also when every rank saves at once."""
    if is_url(url):
        cache._connector.run(lambda channel: channel.call(protocol.Write(url), protocol.Done, file.fd))
        return
    path = Path(url).expanduser()
    partial = path.parent / f".{secrets.token_hex(8)}.tiercache"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as target:
                target.write(file.data)
                target.flush()
                os.fsync(target.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write the manifest {url}: {error.strerror}") from None


def read_local_manifest(path: str) -> ArrayFile:
    """A copy in memory, so that nothing done to the file later can reach a running job."""
    try:
        with open(os.path.expanduser(path), "rb") as source:
            head = source.read(len(MAGIC))
            return ArrayFile(sealed_memfd([head, source.read()] if head == MAGIC else [head]), path)
    except FileNotFoundError:
        raise NotFoundError(f"there is no manifest at {path}, and it is not a URL like s3://bucket/prefix/") from None
    except OSError as error:
        raise ConfigError(
            f"cannot read {path} ({error.strerror}): name a manifest, or a URL like s3://bucket/prefix/"
        ) from None


def read_stored_manifest(cache: Cache, info: ObjectInfo) -> ArrayFile | None:
    """The object as a manifest, or None if it is something else."""

    def read(length: int) -> bytes:
        wanted, sink = Wanted([info], Ranges.of([0], [0], [min(length, info.size)])), Slices()
        cache._connector.run(lambda channel: channel.read(wanted, sink, indexing=True))
        return sink.result()[0]

    return ArrayFile(sealed_memfd([read(info.size)]), info.url) if read(len(MAGIC)) == MAGIC else None
