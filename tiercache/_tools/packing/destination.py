"""The folder that shards are written to. Every write is whole or absent, so a listing tells what is done."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tiercache._base.arrayfile import sealed_memfd
from tiercache._base.objects import ObjectInfo
from tiercache._base.stores import store_of
from tiercache._base.urls import as_url
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects, local_path
from tiercache.errors import ConfigError

RECORD, MANIFEST, SIZES, CLASSES = "pack.json", "manifest.tiercache", "sizes.json", "classes.json"

_VERSION = 1
_PARTIAL_FILES = f".{'[0-9a-f]' * 16}.tiercache"


def _one_spelling(folder: str) -> str:
    if path := local_path(folder.replace("file://localhost/", "file:///", 1)):
        return os.path.join(os.path.realpath(path), "")
    scheme, _, rest = folder.partition("://")
    return f"{next(iter(store_of(folder).schemes), scheme)}://{rest}"


class Destination:
    """The folder that receives the shards. Its `cache` must not reuse earlier listings."""

    def __init__(self, cache: Cache, url: str, source: FoundObjects) -> None:
        self._cache, self.url = cache, as_url(url).removesuffix("/") + "/"
        if _one_spelling(self.url).startswith(tuple(map(_one_spelling, source.folders or [source.root]))):
            raise ConfigError(f"{url} is inside the source, {source.description}: choose a destination outside it")
        self.objects: dict[str, ObjectInfo] = {}
        self.look()

    def look(self) -> None:
        """List the folder again, and keep the objects that are directly in it as `objects`, by name."""
        named = ((info.url[len(self.url) :], info) for info in self._cache.list(self.url))
        self.objects = {name: info for name, info in named if "/" not in name}

    def claim(self, record: dict[str, Any]) -> None:
        """Note what is being packed here. Refuse a folder with output that was made in any other way."""
        record = {"version": _VERSION, **record}
        earlier = self._record()
        outputs = [name for name in self.objects if name.endswith(".tar") or name in (MANIFEST, SIZES, CLASSES)]
        remedy = "choose another destination, or empty this one"
        if earlier is None and (outputs or RECORD in self.objects):
            raise ConfigError(f"{self.url} has {(outputs or [RECORD])[0]}, which is not from tiercache pack: {remedy}")
        if earlier and outputs and earlier != record:
            raise ConfigError(f"{self.url} was packed {_difference(earlier, record)}: {remedy}")
        if path := local_path(self.url):
            for partial in Path(path).glob(_PARTIAL_FILES):  # what a killed daemon was writing
                with contextlib.suppress(OSError):
                    partial.unlink()
        self.update_json(RECORD, record)

    def _record(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self._cache.read(self.url + RECORD)) if RECORD in self.objects else None
        except ValueError:
            return None
        return record if isinstance(record, dict) and {"version", "fingerprint"} <= record.keys() else None

    def has(self, name: str, size_bytes: int) -> bool:
        return name in self.objects and self.objects[name].size == size_bytes

    def write(self, name: str, parts: Iterable[bytes]) -> None:
        fd = sealed_memfd(parts)
        try:
            self._cache.client.write(self.url + name, fd)
        finally:
            os.close(fd)

    def update(self, name: str, data: bytes) -> None:
        """Write a small file, unless it is there already."""
        if not self.has(name, len(data)) or self._cache.read(self.url + name) != data:
            self.write(name, [data])

    def update_json(self, name: str, value: object) -> None:
        self.update(name, f"{json.dumps(value, indent=2)}\n".encode())


def _difference(earlier: dict[str, Any], record: dict[str, Any]) -> str:
    for name, value in record.items():
        if earlier.get(name) != value and name != "fingerprint":
            return f"with {name} {json.dumps(earlier.get(name))}, not {json.dumps(value)}"
    return "from a source that has changed since"
