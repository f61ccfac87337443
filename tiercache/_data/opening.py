"""Opening a dataset: find its objects, and index them once for the node."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tiercache._base.arrayfile import ArrayFile, sealed_memfd
from tiercache._base.urls import is_url
from tiercache._client import shelved
from tiercache._client.cache import Cache
from tiercache._data import manifest, saving
from tiercache._data.arguments import one_of
from tiercache._data.base import Dataset
from tiercache._data.finding import Found, find
from tiercache._data.formats import registry
from tiercache._data.formats.base import Format, Indexing
from tiercache._data.mixing import Mix
from tiercache._data.selection import Selection
from tiercache._data.stored import Recipe, Stored
from tiercache.errors import ConfigError, DatasetError

log = logging.getLogger("tiercache")

_Url = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """What the user asked for. With a cache's overrides and a digest, it is all that a pickle holds."""

    urls: tuple[str, ...]
    format: str
    on_error: str
    options: dict[str, Any]
    thorough: bool = False

    @classmethod
    def of(cls, url: object, format: str, on_error: str, options: dict[str, Any]) -> "Request":
        urls: list[Any] = list(url) if isinstance(url, Iterable) and not isinstance(url, str | bytes) else [url]
        if not urls or not all(isinstance(item, str | os.PathLike) for item in urls):
            raise ConfigError(
                f"cannot open {url!r}: pass a URL like s3://bucket/prefix/, a list of them, or a manifest"
            )
        options = {name: value for name, value in options.items() if value is not None}
        if format != "auto":
            registry.named(format)
        names = [os.fspath(item) for item in urls]
        if len(names) == 1 and not is_url(names[0]):
            names = [os.path.abspath(os.path.expanduser(names[0]))]
        return cls(tuple(names), format, one_of(on_error, "on_error", ("raise", "skip")), options)


def dataset(
    url: _Url | Iterable[_Url],
    format: str = "auto",
    on_error: Literal["raise", "skip"] = "raise",
    *,
    cache: Cache | None = None,
    **options: Any,
) -> Dataset:
    """Open a prefix, an object, a glob, a brace pattern, a list of those, or a saved manifest.

    The dataset keeps to the versions that it finds now. docs/datasets.md has the formats and their options.
    """
    return open_dataset(cache or Cache({}), Request.of(url, format, on_error, options))


def locate(cache: Cache, request: Request) -> Found | ArrayFile:
    """The objects that the URLs mean, or the manifest that they name."""
    if not is_url(request.urls[0]) and len(request.urls) == 1:
        return saving.read_local_manifest(request.urls[0])
    found = find(cache, request.urls)
    is_one_object = len(found.named) == 1 and found.named == {*request.urls}
    if is_one_object and not request.urls[0].lower().endswith(registry.DATA_EXTENSIONS):
        return saving.read_stored_manifest(cache, found.objects[0]) or found
    return found


def open_dataset(cache: Cache, request: Request, found: Found | ArrayFile | None = None) -> Dataset:
    found = found or locate(cache, request)
    if isinstance(found, ArrayFile):
        manifest.check_version(found, request.urls[0])
        _check_agreement(found, request)
        name, saved = f"saved {found.digest}", found
        file = shelved.once(cache._connector, name, lambda: saved)
    else:
        name, file = _indexed(cache, request, found)
    data = _from_file(cache, file, (_reopen, (cache, request, name)))
    if skipped := data.skipped:
        log.warning("tiercache: left %d damaged parts out (see .skipped), first: %s", len(skipped), skipped[0])
    return data


def _check_agreement(file: ArrayFile, request: Request) -> None:
    if file.meta["kind"] != "objects":
        return
    kind, saved = registry.named(file.meta["format"]), file.meta["options"]
    if request.format not in ("auto", kind.name):
        raise ConfigError(f"the manifest {request.urls[0]} is of {kind.name}, not {request.format}: leave format out")
    if request.options:
        needed = {name: value for name, value in saved.items() if name != "fields"}
        asked = registry.checked_options(kind, needed | request.options)
        for name in request.options.keys() - {"samples_per_shard"}:
            if asked[name] != saved.get(name, file.meta.get(name)):
                raise ConfigError(f"the manifest {request.urls[0]} was made with another {name}: index the data again")


def format_of(request: Request, found: Found) -> type[Format]:
    kind = registry.detect(found, request.options) if request.format == "auto" else registry.named(request.format)
    registry.checked_options(kind, request.options)
    return kind


def _indexed(cache: Cache, request: Request, found: Found) -> tuple[str, ArrayFile]:
    connector = cache._connector
    kind = format_of(request, found)
    options = registry.checked_options(kind, request.options)
    job = Indexing(connector, found, options, request.on_error == "skip", request.thorough)
    job.side_files = kind.side_files(job)

    def build() -> ArrayFile:
        index = replace(kind.index(job), skipped=job.skipped)
        if not len(index.objects) or (index.counts is not None and not index.counts.any()):
            reason = f"all were left out, first: {job.skipped[0]}" if job.skipped else "check the prefix and the format"
            raise DatasetError(f"{found.description} has no {kind.name} samples: {reason}")
        return index.to_file(kind.name, options, found.root)

    where = shelved.endpoints(connector, found.objects), found.objects.digests, job.side_files
    how = kind.name, options, job.skips, job.thorough, found.root, found.folders, sorted(found.named)
    name = f"manifest {manifest.VERSION} {manifest.digest(*where, *how)}"
    return name, shelved.once(connector, name, build)


def _from_file(cache: Cache, file: ArrayFile, recipe: Recipe) -> Dataset:
    if file.meta["kind"] == "objects":
        return Stored(cache, file, recipe)
    parts = [
        _from_file(cache, ArrayFile(sealed_memfd([file.arrays[f"part{number}"].data]), "inside another"), recipe)
        for number in range(file.meta["parts"])
    ]
    if file.meta["kind"] == "selection":
        return Selection(parts[0], file.arrays["indices"])
    return Mix(parts, file.arrays["draws"].tolist())


def stored_parts(data: Dataset) -> Iterator[Stored]:
    if isinstance(data, Stored):
        yield data
    for part in data._parts():
        yield from stored_parts(part)


def _reopen(cache: Cache, request: Request, name: str, fingerprint: str) -> Dataset:
    """Unpickle: from the node's shelf, or on another node by opening the same URLs."""
    if file := shelved.look(cache._connector, name):
        whole = _from_file(cache, file, (_reopen, (cache, request, name)))
    else:
        whole = open_dataset(cache, request)
    for part in stored_parts(whole):
        if part._fingerprint == fingerprint:
            return part
    raise DatasetError(
        f"{request.urls[0]} has changed since this dataset was pickled: save a manifest with data.save(url), "
        "and open that on every node"
    )
