"""Choosing the format of some objects, and indexing them once for the node."""

from dataclasses import replace

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.version import __version__
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets import splits
from tiercache._datasets.request import OpenRequest
from tiercache._formats import detection, manifest, registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.manifest import Index
from tiercache._formats.tokens import documents
from tiercache.errors import DatasetError


def format_of(cache: Cache, request: OpenRequest, found: FoundObjects) -> type[Format]:
    """The format to read the objects in. Whatever reads them as one dataset asks here, so merged splits are refused."""
    if not request.split:
        splits.refuse_merging(found, request.likely_format, request.classes)
    name = request.format
    if name in ("auto", "tokens") and request.options.keys() <= {"dtype"} and documents.are_indexed(cache, found):
        name = "documents"
    kind = registry.named(detection.detect(cache, found, request.options) if name == "auto" else name)
    registry.checked_options(kind, request.options)
    return kind


def indexing_job(cache: Cache, request: OpenRequest, found: FoundObjects, kind: type[Format]) -> Indexing:
    options = registry.checked_options(kind, request.options)
    may_scan = request.may_scan or (bool(request.files) and registry.is_table(kind.name))  # or no file is known
    job = Indexing(cache, found, options, request.on_error == "skip", request.thorough, may_scan)
    with cache.client.opening():
        job.side_files = kind.side_files(job)
    return job


def with_samples(index: Index, description: str, format: str) -> Index:
    if not len(index.objects) or (index.counts is not None and not index.counts.any()):
        reason = f"all were left out, first: {index.skipped[0]}" if index.skipped else "check the prefix and the format"
        raise DatasetError(f"{description} has no {format} samples: {reason}")
    return index


def indexed(cache: Cache, request: OpenRequest, found: FoundObjects) -> tuple[str, ArrayFile]:
    kind = format_of(cache, request, found)
    job = indexing_job(cache, request, found, kind)

    def build() -> ArrayFile:
        registry.warn_of_strays(found, kind.name)
        index = with_samples(replace(kind.index(job), skipped=job.skipped), found.description, kind.name)
        return index.to_file(kind.name, job.options, found.root)

    where = cache.client.endpoints(found.objects), found.objects.digests, job.side_files
    how: tuple[object, ...] = (
        kind.name,
        job.options,
        job.skips,
        job.thorough,
        found.root,
        found.folders,
        sorted(found.named),
    )
    how += found.trees, found.empty_folders
    name = f"manifest {__version__} {manifest.digest(*where, *how)}"
    if signatures.first_signed(found.objects):  # the metadata store is on the disk
        return name, build()
    return name, cache.client.get_or_make_metadata(name, build)
