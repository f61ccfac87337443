"""Opening a dataset, with any files that its rows name, and opening it again from a pickle."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile
from tiercache._client.cache import Cache, for_dataset
from tiercache._client.client import job_name
from tiercache._client.finding import FoundObjects
from tiercache._datasets import splits
from tiercache._datasets.attached import Attached
from tiercache._datasets.attaching import Attaching
from tiercache._datasets.base import UNPICKLERS, Dataset
from tiercache._datasets.clips import TableClips, clips_manifest
from tiercache._datasets.in_memory import InMemory, is_table
from tiercache._datasets.indexing import indexed
from tiercache._datasets.locating import locate
from tiercache._datasets.request import CLIP_OPTIONS, OpenRequest
from tiercache._datasets.restoring import dataset_of, reopener_of
from tiercache._datasets.saved_options import check_split, narrowed
from tiercache._datasets.stored import stored_parts
from tiercache._datasets.text.counted import Counted
from tiercache._datasets.text.held import Held
from tiercache._datasets.text.packed import Sequences
from tiercache._formats import detection, folder_metadata, manifest, registry
from tiercache._formats.base import warn_left_out
from tiercache._formats.templates import Template
from tiercache.errors import ConfigError, DatasetError, NotFoundError, ObjectChangedError

log = logging.getLogger("tiercache")

_Url = str | os.PathLike[str]


def dataset(
    url: _Url | Iterable[_Url] | Any,
    format: str = "auto",
    on_error: Literal["raise", "skip"] = "raise",
    *,
    files: Mapping[str, str] | None = None,
    split: str | None = None,
    job: str | None = None,
    cache: Cache | None = None,
    **options: Any,
) -> Dataset:
    """Open the data at `url` as a `Dataset`, which keeps to the versions of the objects that it finds now.

    Args:
        url: A URL or path of a prefix, an object, a glob, a brace pattern or a saved manifest; or a list of them.
            Or a table in memory with the Arrow stream interface, such as a data frame or a query's result.
        format: One of the names in docs/formats.md, such as "imagefolder". "auto" goes by the objects' names.
        on_error: "skip" leaves out damaged objects and samples, and lists them in `Dataset.skipped`.
        files: For each field to add, a template of its file, such as `{"image": "images/{id}.jpg"}`. It takes the
            sample's columns, or `{stem}`, and is relative to the table's folder, or a whole URL.
        split: The split to open where the data has several, such as "train"; or "all".
        job: The job that is charged for opening it, and by default for its loaders. None is its first loader's job.
        cache: The `Cache` to read through, for other settings than the environment's.
        options: The format's own options, such as `fields`, `columns`, `classes` or `seq_len`. A manifest of
            sequences takes the `tokenizer` and the `field` that made it.
    """
    cache, options = for_dataset(cache or Cache({}), job_name(job)), options | {"split": split, "files": files}
    if is_table(url):
        return open_dataset(cache, OpenRequest.of_table(cache, url, format, on_error, options))
    return open_dataset(cache, OpenRequest.of(url, format, on_error, options))


@signatures.hiding()
def open_dataset(cache: Cache, request: OpenRequest, found: FoundObjects | ArrayFile | None = None) -> Dataset:
    with cache.client.opening():
        data = _opened(cache, request, request.table if request.table is not None else found or locate(cache, request))
    if request.encoding and not any(isinstance(part, Counted | Held | Sequences) for part in data.walk()):
        raise ConfigError(
            f"{request.urls[0]} has no counted tokens: pass {min(request.encoding)} to tiercache.sequences"
        )
    if skipped := data.skipped:
        log.warning("tiercache: left %d parts out (see .skipped), first: %s", len(skipped), skipped[0])
    return data


def _opened(cache: Cache, request: OpenRequest, found: FoundObjects | ArrayFile | InMemory) -> Dataset:
    if (for_rows := request.for_rows()) and _names_videos(cache, for_rows, found):
        rows = _opened(cache, for_rows, found)
        options = {name: value for name, value in request.options.items() if name in CLIP_OPTIONS}
        name, file = clips_manifest(rows, options, request.on_error == "skip")
        return TableClips(cache, file, reopener_of(cache, name, request), rows)
    if isinstance(found, InMemory):
        return _with_files(found, request, request.files)
    data = _described(cache, request, found) or _open(cache, request, found)
    return _with_files(data, request, request.files, found)


def _names_videos(cache: Cache, request: OpenRequest, found: FoundObjects | ArrayFile | InMemory) -> bool:
    """Say whether what was found is a table of videos, and not the videos themselves or a manifest of clips."""
    if isinstance(found, InMemory):
        return True
    if isinstance(found, ArrayFile):
        is_video = found.meta.get("format") == "video"
        return not is_video and "video" in (*request.files, *found.meta.get("fields", ()))
    if not request.files:
        return _metadata_tables(cache, request, found) is not None
    return "video" in request.files or not len(found.where(lambda key: registry.is_named_like("video", key)))


def has_files(cache: Cache, request: OpenRequest, found: FoundObjects) -> bool:
    """Say whether the samples have files attached, which only opening the dataset tells."""
    return bool(request.files) or _metadata_tables(cache, request.for_rows() or request, found) is not None


def _with_files(
    data: Dataset, request: OpenRequest, files: dict[str, str], found: object = None, key_field: str | None = None
) -> Dataset:
    """Attach the files that the data does not have yet, as a manifest may."""
    attached = [part.manifest.meta["templates"].items() for part in data.walk() if isinstance(part, Attached)]
    templates = [Template(*pair) for pair in files.items() if not any(pair in pairs for pairs in attached)]
    if not templates:
        return data
    listings = found.listings if isinstance(found, FoundObjects) else {}
    name, file = Attaching(data, templates, request.on_error == "skip", listings, key_field).manifest()
    return Attached(data.cache, file, reopener_of(data.cache, name, request), data)


def _metadata_tables(cache: Cache, request: OpenRequest, found: FoundObjects) -> tuple[FoundObjects, str] | None:
    is_open_to_them = request.format == "auto" and detection.by_options(request.options) in (None, "csv")
    return folder_metadata.tables_of(cache, found) if is_open_to_them and "seq_len" not in request.options else None


def _described(cache: Cache, request: OpenRequest, found: FoundObjects | ArrayFile) -> Dataset | None:
    """Open loose files as the rows of the Hugging Face metadata files among them, if there are such."""
    if isinstance(found, ArrayFile) or not (described := _metadata_tables(cache, request, found)):
        return None
    tables, format = described
    if not request.split:
        splits.refuse_merging(found, "auto", ())
    rows = _open(cache, replace(request, format=format, may_scan=True), tables)
    first = rows.load_field(folder_metadata.COLUMN, np.arange(1), rows.read_now).get(folder_metadata.COLUMN, [])
    columns = [*rows.field_names(), *[folder_metadata.COLUMN] * len(first)]
    if not (files := folder_metadata.templates_of(columns, next(iter(first), None))):
        return None
    if not (files := {field: text for field, text in files.items() if field not in request.files}):
        return rows
    data = _with_files(rows, request, files, found, key_field=next(iter(files)))
    assert isinstance(data, Attached)
    used = data.manifest.objects.digests[:, 0]
    others = found.where(lambda key: not (registry.is_companion(key) or registry.is_metadata(key)))
    others = others.take(~np.isin(others.digests[:, 0], np.append(used, tables.objects.digests[:, 0])))
    if not request.files:
        warn_left_out(others, f"are in no row of metadata.{format}", 'format="files" has them')
    if found.objects.find(tables.objects.urls[0]):
        return data
    return data.select(np.isin(used, found.objects.digests[:, 0])[data.file_rows[next(iter(files))]])  # the split's


def _open(cache: Cache, request: OpenRequest, found: FoundObjects | ArrayFile) -> Dataset:
    if isinstance(found, ArrayFile):
        manifest.check_version(found, request.urls[0])
        if "part" in found.meta:
            raise DatasetError(
                f"{request.urls[0]} is one of {found.meta['part'][1]} parts: join them with `tiercache index --merge`"
            )
        found = narrowed(cache, found, request)
        name, saved = f"saved {found.digest}", found
        file = cache.client.get_or_make_metadata(name, lambda: saved)
    else:
        name, file = indexed(cache, request, found)
    data = dataset_of(cache, file, name, request)
    if isinstance(found, ArrayFile):
        check_split(data, request)
    unpickles = any(part.manifest.meta["options"].get("allow_pickle") for part in stored_parts(data))
    if unpickles and request.options.get("allow_pickle") is not True:  # a file must not consent for its reader
        raise ConfigError(
            f"the manifest {request.urls[0]} was made with allow_pickle, and pickles can run any code: "
            "pass allow_pickle=True if you trust the data"
        )
    return data


def _reopen(cache: Cache, asked: dict[str, Any], name: str, reopened: dict[str, Dataset], fingerprint: str) -> Dataset:
    """Unpickle: from the node's metadata store, or on another node by opening the same URLs."""
    request = replace(OpenRequest(**asked), urls=tuple(map(signatures.from_pickle, asked["urls"])))

    def candidates() -> Iterator[Dataset]:
        if file := cache.client.get_metadata(name):
            yield dataset_of(cache, file, name, request)
        earlier = None
        with (
            contextlib.suppress(DatasetError, NotFoundError, ObjectChangedError),
            cache.client.opening(is_repeat=True),
        ):
            earlier = open_dataset(cache, request)
        if earlier is not None:
            yield earlier
        yield open_dataset(cache, request)  # the node's listing may be older than the pickle

    wholes = candidates()
    while fingerprint not in reopened and (whole := next(wholes, None)) is not None:
        reopened |= {part.fingerprint: part for part in reversed(list(whole.walk()))}
    if fingerprint in reopened:
        return reopened[fingerprint]
    raise DatasetError(
        f"{request.urls[0]} has changed since this dataset was pickled: save a manifest with data.save(url), "
        "and open that on every node"
    )


UNPICKLERS["stored"] = _reopen
