"""Checking a saved manifest against the format, the options and the split that it is opened with."""

from dataclasses import replace

from tiercache._base.arrayfile import ArrayFile
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets import splits
from tiercache._datasets.attached import Attached
from tiercache._datasets.base import Dataset
from tiercache._datasets.indexing import with_samples
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import stored_parts
from tiercache._formats import manifest, registry
from tiercache._formats.base import Indexing
from tiercache.errors import ConfigError


def narrowed(cache: Cache, file: ArrayFile, request: OpenRequest) -> ArrayFile:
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


def check_split(data: Dataset, request: OpenRequest) -> None:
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
