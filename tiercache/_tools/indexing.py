"""Scanning shards on several machines: each makes a part, and the parts are merged."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets.indexing import format_of, indexing_job, with_samples
from tiercache._datasets.request import OpenRequest
from tiercache._formats import manifest, registry
from tiercache._formats.common.scanned import ShardedFormat
from tiercache._formats.manifest import Index
from tiercache.errors import ConfigError, DatasetError


def index_part(cache: Cache, request: OpenRequest, found: FoundObjects, number: int, count: int) -> ArrayFile:
    if not issubclass(kind := format_of(cache, request, found), ShardedFormat):
        raise ConfigError(f"only shards that need a scan are indexed in parts, and not {kind.name}: leave --part out")
    shards = kind.objects_of(found)
    if count > len(shards):
        raise ConfigError(f"{len(shards)} shards cannot make {count} parts: use fewer")
    rows = np.arange(number * len(shards) // count, (number + 1) * len(shards) // count)
    job = indexing_job(cache, request, replace(found, objects=shards.take(rows)), kind)
    part = [number, count, manifest.digest(kind.name, shards.portable_digests(), job.options, count)]
    index = kind.index(job)
    index = replace(index, meta=index.meta | {"part": part}, skipped=job.skipped)
    return index.to_file(kind.name, job.options, found.root)


def in_order(named: Sequence[tuple[str, ArrayFile]]) -> list[ArrayFile]:
    """Return the parts by number, or raise unless they are all the parts of one manifest."""
    for name, file in named:
        manifest.check_version(file, name)
        if "part" not in file.meta:
            raise DatasetError(f"{name} is not a part of a manifest: make parts with `tiercache index --part`")
        if file.meta["part"][1:] != named[0][1].meta["part"][1:]:
            raise DatasetError(f"{name} and {named[0][0]} are parts of different data or options: index them again")
    by_number = {file.meta["part"][0]: file for _, file in named}
    meta = named[0][1].meta
    if missing := [str(number) for number in range(meta["part"][1]) if number not in by_number]:
        raise DatasetError(f"of the {meta['part'][1]} parts, {', '.join(missing)} are missing: name them all")
    return [by_number[number] for number in sorted(by_number)]


def merged(named: Sequence[tuple[str, ArrayFile]]) -> ArrayFile:
    """The manifest that one machine would have made."""
    parts = in_order(named)
    meta = parts[0].meta
    kind = registry.named(meta["format"])
    assert issubclass(kind, ShardedFormat)
    inflated = [part.arrays.get("inflated", np.full_like(part.arrays["sizes"], -1)) for part in parts]
    index = Index(
        ObjectTable.join([ObjectTable.load(part.arrays) for part in parts]),
        np.concatenate([np.diff(part.arrays["starts"]) for part in parts]),
        kind.joined([part.arrays for part in parts]),
        {"from_idx": True} if any("from_idx" in part.meta for part in parts) else {},
        identity=kind.identity(meta["options"]),
        inflated=np.concatenate(inflated),
        skipped=[problem for part in parts for problem in part.meta["skipped"]],
    )
    return with_samples(index, meta["root"], kind.name).to_file(kind.name, meta["options"], meta["root"])
