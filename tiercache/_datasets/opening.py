"""Opening a dataset: find its objects, and index them once for the node."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tiercache._base import signatures
from tiercache._base.arguments import one_of
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.urls import as_url
from tiercache._base.version import __version__
from tiercache._client.cache import Cache, for_dataset
from tiercache._client.client import job_name
from tiercache._client.finding import FoundObjects, find, is_named_like_a_manifest, local_path
from tiercache._datasets import saving, splits
from tiercache._datasets.attached import Attached
from tiercache._datasets.attaching import Attaching
from tiercache._datasets.base import UNPICKLERS, Dataset, Selection
from tiercache._datasets.clips import TableClips, clips_manifest
from tiercache._datasets.in_memory import InMemory, is_table
from tiercache._datasets.mixing import Mix
from tiercache._datasets.stored import Reopener, Stored
from tiercache._datasets.text.counted import Counted
from tiercache._datasets.text.encoder import Encoder
from tiercache._datasets.text.held import Held
from tiercache._datasets.text.packed import Sequences
from tiercache._formats import detection, folder_metadata, manifest, registry
from tiercache._formats.base import Format, Indexing, warn_left_out
from tiercache._formats.common import tabular
from tiercache._formats.files import ImageFolderFormat
from tiercache._formats.manifest import Index
from tiercache._formats.templates import Template, checked_templates
from tiercache._formats.tokens import documents
from tiercache.errors import ConfigError, DatasetError, NotFoundError, ObjectChangedError, StoreError

log = logging.getLogger("tiercache")

_Url = str | os.PathLike[str]
_CLIP_OPTIONS = ("frames", "step", "fps", "stride")


def _asks_for_clips(options: dict[str, Any]) -> bool:
    return bool(options.keys() & {"frames", "step", "fps"}) or str(options.get("stride")) == "random"


@dataclass(frozen=True)
class OpenRequest:
    """What the user asked for. With a cache's overrides and a digest, it is all that a pickle holds."""

    urls: tuple[str, ...]
    format: str
    on_error: str
    options: dict[str, Any]
    thorough: bool = False
    may_scan: bool = True
    split: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)
    """The `tokenizer` and the `field` for a manifest of counted documents."""
    table: InMemory | None = None
    """A table in memory, in the place of URLs."""

    @classmethod
    def of_table(
        cls, cache: Cache, table: object, format: str, on_error: str, options: dict[str, Any]
    ) -> "OpenRequest":
        request = cls.of("table", format, on_error, options)
        rows = request.for_rows() or request
        if others := [*rows.options.keys() - {"columns"}, *["split"] * bool(request.split)]:
            raise ConfigError(f"a table in memory has no option {others[0]!r}: its options are columns and files")
        if rows.format not in ("auto", "arrow"):
            raise ConfigError(f"a table in memory cannot have format={format!r}: leave format out")
        columns = tabular.checked_columns(rows.options).get("columns")
        return replace(request, urls=("the table in memory",), table=InMemory.of(cache, table, columns))

    @classmethod
    def of(cls, url: object, format: str, on_error: str, options: dict[str, Any]) -> "OpenRequest":
        if isinstance(url, Mapping):
            raise ConfigError("cannot open a dict: pass URLs, or make a table of its columns with pyarrow.table(...)")
        urls: list[Any] = list(url) if isinstance(url, Iterable) and not isinstance(url, str | bytes) else [url]
        if not urls or not all(isinstance(item, str | os.PathLike) and item != "" for item in urls):
            raise ConfigError(
                f"cannot open {url!r}: pass a URL like s3://bucket/prefix/, a path, a list of them, a manifest, "
                "or a table that has the Arrow stream interface"
            )
        options = {name: value for name, value in options.items() if value is not None}
        encoding: dict[str, Any] = {name: options.pop(name) for name in ("tokenizer", "field") if name in options}
        split, files = options.pop("split", None), checked_templates(options.pop("files", {}))
        if split is not None and not (isinstance(split, str) and split):
            raise ConfigError(f'split cannot be {split!r}: pass one name, such as "train", or "all"')
        if format != "auto":
            registry.named(format)
        elif _asks_for_clips(options):
            format = "video"
        names = tuple(as_url(os.fsdecode(item)) for item in urls)
        return cls(
            names,
            format,
            one_of(on_error, "on_error", ("raise", "skip")),
            options,
            encoding=encoding,
            split=split,
            files=files,
        )

    def for_rows(self) -> "OpenRequest | None":
        """Return the request without what makes clips, or None if it asks for none."""
        if self.format != "video" and not _asks_for_clips(self.options):
            return None
        options = {name: value for name, value in self.options.items() if name not in _CLIP_OPTIONS}
        return replace(self, format="auto" if self.format == "video" else self.format, options=options)

    @property
    def names_no_format(self) -> bool:
        return self.format == "auto" and not self.options

    @property
    def classes(self) -> list[str]:
        given = {name: value for name, value in self.options.items() if name == "classes"}
        return list(ImageFolderFormat.checked_options(given).get("classes", []))

    @property
    def likely_format(self) -> str:
        """The format, as far as it is known before the objects are."""
        return detection.by_options(self.options) or "auto" if self.format == "auto" else self.format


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
def locate(cache: Cache, request: OpenRequest, missing: list[StoreError] | None = None) -> FoundObjects | ArrayFile:
    """The objects that the URLs mean, or the manifest that they name. `missing` is as `find` has it."""
    with cache.client.opening():
        found = _locate_all(cache, request, missing)
        if request.split and isinstance(found, FoundObjects):
            return splits.chosen(found, request.likely_format, request.split, request.classes)
        return found


def _locate_all(cache: Cache, request: OpenRequest, missing: list[StoreError] | None) -> FoundObjects | ArrayFile:
    url = request.urls[0]
    if len(request.urls) > 1:
        if manifests := [url for url in request.urls if url.endswith(".tiercache")]:
            raise ConfigError(f"{manifests[0]} is a manifest: open each by itself, and join them with tiercache.mix")
        return find(cache, request.urls, missing)
    path, is_data = local_path(url), detection.is_named_like_data(url)
    is_expected = request.names_no_format and is_named_like_a_manifest(url)
    if path and os.path.isfile(path):
        return saving.read_local_manifest(path, is_expected, request.names_no_format) or find(cache, [url])
    if path and not (os.path.exists(path) or os.path.exists(path + ".idx")) and not {*"*?[{"} & {*path}:
        raise NotFoundError(f"there is no data or manifest at {path}: check the path, or write a URL like s3://bucket/")
    found = find(cache, [url], missing, lists_first=bool(request.files) and is_data)
    if found.named != {url} or is_data:
        return found
    return saving.read_stored_manifest(cache, found.objects[0], is_expected) or found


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
        options = {name: value for name, value in request.options.items() if name in _CLIP_OPTIONS}
        name, file = clips_manifest(rows, options, request.on_error == "skip")
        return TableClips(cache, file, _reopener(cache, name, request), rows)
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
    return Attached(data.cache, file, _reopener(data.cache, name, request), data)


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
        found = _narrowed(cache, found, request)
        name, saved = f"saved {found.digest}", found
        file = cache.client.get_or_make_metadata(name, lambda: saved)
    else:
        name, file = _indexed(cache, request, found)
    data = dataset_of(cache, file, name, request)
    if isinstance(found, ArrayFile):
        _check_split(data, request)
    unpickles = any(part.manifest.meta["options"].get("allow_pickle") for part in stored_parts(data))
    if unpickles and request.options.get("allow_pickle") is not True:  # a file must not consent for its reader
        raise ConfigError(
            f"the manifest {request.urls[0]} was made with allow_pickle, and pickles can run any code: "
            "pass allow_pickle=True if you trust the data"
        )
    return data


def _narrowed(cache: Cache, file: ArrayFile, request: OpenRequest) -> ArrayFile:
    """Return a saved manifest as the request's format and options have it, or raise if it cannot serve them."""
    if file.meta["kind"] in ("counted", "held", "sequences"):
        for name in request.options.keys() & {"seq_len", "eos"}:
            if request.options[name] != file.meta.get(name):
                raise ConfigError(
                    f"the manifest {request.urls[0]} has {name}={file.meta.get(name)}: for another, open it as it is, "
                    "and pass it to tiercache.sequences"
                )
    if file.meta["kind"] not in ("objects", "clips"):
        return file
    kind, options = registry.named(file.meta["format"]), file.meta["options"]
    if request.format not in ("auto", kind.name):
        raise ConfigError(f"the manifest {request.urls[0]} is of {kind.name}, not {request.format}: leave format out")
    if not request.options:
        return file
    required = {
        name: options[name] for name, option in registry.OPTIONS.items() if option.is_required and name in options
    }
    asked, saved = registry.checked_options(kind, required | request.options), manifest.Manifest(file)
    found = FoundObjects(request.urls[0], saved.objects, saved.root, [], set(), {})
    job = Indexing(cache, found, options | asked, request.on_error == "skip", skipped=list(saved.meta["skipped"]))
    if index := kind.narrowed(saved, job):
        index = with_samples(replace(index, skipped=job.skipped), found.description, kind.name)
        return index.to_file(kind.name, job.options, saved.root)
    for name in request.options:
        if registry.OPTIONS[name].decides_samples and asked.get(name) != options.get(name, file.meta.get(name)):
            raise ConfigError(f"the manifest {request.urls[0]} was made with another {name}: index the data again")
    return file


def _check_split(data: Dataset, request: OpenRequest) -> None:
    """A manifest has exactly the samples that were saved, so `split` can only confirm what they are."""
    if not request.split:
        return
    for saved in (part.manifest for part in stored_parts(data) if not isinstance(part, Attached)):
        found = FoundObjects(f"the manifest {request.urls[0]}", saved.objects, saved.root, [], set(), {})
        if len(splits.chosen(found, saved.meta["format"], request.split).objects) < len(saved.objects):
            raise ConfigError(
                f"the manifest {request.urls[0]} has more than the split {request.split}: "
                f"index the data again with --split {request.split}"
            )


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


def _indexed(cache: Cache, request: OpenRequest, found: FoundObjects) -> tuple[str, ArrayFile]:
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


def _from_file(cache: Cache, file: ArrayFile, reopener: Reopener, given: Encoder | None) -> Dataset:
    if file.meta["kind"] == "objects":
        return Stored(cache, file, reopener)
    if file.meta["kind"] == "table":
        return InMemory(cache, file)
    if file.meta["kind"] == "held":
        return Held(cache, file).with_encoder(given)
    parts = [_from_file(cache, part, reopener, given) for part in manifest.parts_of(file)]
    if file.meta["kind"] == "counted":
        return Counted(parts[0], file, None, reopener).with_encoder(given)
    if file.meta["kind"] == "sequences":
        return Sequences(parts[0], file.meta["seq_len"], file.meta["eos"], file.meta["whole"], file, reopener)
    if file.meta["kind"] == "attached":
        return Attached(cache, file, reopener, parts[0])
    if file.meta["kind"] == "clips":
        return TableClips(cache, file, reopener, parts[0])
    if file.meta["kind"] == "selection":
        return Selection(parts[0], file.arrays["indices"])
    return Mix.from_file(file, parts)


def stored_parts(data: Dataset) -> Iterator[Stored]:
    return (part for part in data.stored_parts() if isinstance(part, Stored))


class _Reopened(dict[str, Dataset]):
    """The parts of one manifest by fingerprint. A pickle has it once and empty, so the manifest is opened only once."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def _reopener(cache: Cache, name: str, request: OpenRequest) -> Reopener:
    reopened = _Reopened()

    def reopener() -> tuple[Any, ...]:
        return cache, vars(request) | {"urls": tuple(map(signatures.for_pickle, request.urls))}, name, reopened

    return reopener


def dataset_of(cache: Cache, file: ArrayFile, name: str, request: OpenRequest) -> Dataset:
    """Return a manifest's dataset. Its pickle looks for `name` in the node's metadata, and else repeats `request`."""
    asked = request.encoding
    given = Encoder.of(asked.get("tokenizer"), asked.get("field"), cache) if asked else None
    return _from_file(cache, file, _reopener(cache, name, replace(request, encoding={})), given)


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
