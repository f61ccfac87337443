"""The formats by name, and the names of their files. A format's module is imported when it is first used."""

import difflib
import importlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._client.finding import FoundObjects
from tiercache._formats.base import Format, warn_left_out
from tiercache._formats.files import is_classed_image
from tiercache.errors import ConfigError

_COMPRESSED = r"\.(?:gz|gzip|zst|zstd|bz2|xz)"
_NEVER = "(?!)"
# As in Spark: `_metadata`, `_delta_log/` and `.hoodie/` are not data, but `_col=1/` is a partition.
_HIDDEN = r"(?:^|/)(?:\.[^/]*|_[^/=]*)(?:/|$)"
_NOTES = r"(?:^|/)(?:(?:licen[cs]e|notice)\.txt|(?:dataset_infos?|dataset_dict|state|index|sizes|metadata)\.json)$"


class _Entry(NamedTuple):
    """The patterns are of lower-case names.

    A file is surely in this format if it has the `extension`, or all of its name is `numbered` so. Where the format
    is known, keys that have a match of `also` are taken too, and those that have one of `never` are not. `last` is
    for where that leaves nothing.
    """

    module: str
    class_name: str
    extension: str = _NEVER
    numbered: str = _NEVER
    also: str = _NEVER
    never: str = _NEVER
    last: str = _NEVER


_ENTRIES = {
    "files": _Entry("files", "Files"),
    "imagefolder": _Entry("files", "ImageFolderFormat"),
    "webdataset": _Entry("webdataset.format", "WebDatasetFormat", rf"tgz|tar(?:{_COMPRESSED})?"),
    "tokens": _Entry("tokens.format", "Tokens", "bin|npy"),
    "tfrecord": _Entry(
        "tfrecord",
        "TFRecord",
        rf"(?:tfr|tfrec|(?:tf)?records?)(?:-\d+-of-\d+)?(?:{_COMPRESSED}|\.zlib)?",
        numbered=rf"[^.]*-\d+-of-\d+(?:{_COMPRESSED}|\.zlib)?",
        also=r"(?:^|/)part-(?:[mr]-)?\d{5}[^./]*(?:\.gz)?$",
    ),
    "parquet": _Entry(
        "parquet.format",
        "Parquet",
        r"(?:parquet|parq|pq)(?:\.(?:gz|gzip|snappy|zst|zstd|br|lz4))?",  # pandas' manual names the pages' codec so
        also=r"(?:^|/)(?:\d{6}_\d|\d{8}_\d{6}_\d|part-\d{5})[^./]*(?:\.c\d{3})?$",  # Hive, Athena and Spark
        never=_HIDDEN,
    ),
    # Hugging Face's `map` and `filter` leave their results beside the data.
    "arrow": _Entry("arrow.format", "Arrow", "arrows?|feather|ipc", never=r"(?:^|/)cache-[0-9a-f]{16}[^/]*\.arrow$"),
    "jsonl": _Entry(
        "jsonl.format",
        "JsonLines",
        # Spark, Beam and Hugging Face call JSON Lines `.json` too, but notes are not numbered or compressed.
        rf"(?:jsonl|ndjson|jsonlines)(?:{_COMPRESSED})?|json{_COMPRESSED}",
        numbered=r"(?:part-\d{5}.*|.*\d-of-\d+)\.json",
        never=_NOTES,
        last=r"\.json$",
    ),
    "text": _Entry(
        "jsonl.format", "TextLines", f"te?xt{_COMPRESSED}", r"part-\d{5}.*\.txt", also=r"\.te?xt$", never=_NOTES
    ),
    "mds": _Entry("chunks.mds", "Mds", r"mds(?:\.\w+)?"),
    "litdata": _Entry("chunks.litdata", "LitData"),
    "hdf5": _Entry("hdf5.format", "Hdf5", "h5|hdf5|hdf"),
    "zip": _Entry("zip", "Zip", "zip"),
    "lmdb": _Entry("lmdb.format", "Lmdb", "l?mdb", never=r"(?:^|/)lock\.mdb$"),
}
NAMES = tuple(_ENTRIES)
_CHOSEN_BY_NAME = set(NAMES) - {"files", "imagefolder", "tokens", "mds", "litdata"}
_EXTENSIONS = re.compile(rf"\.(?:{'|'.join(f'(?P<{name}>{entry.extension})' for name, entry in _ENTRIES.items())})$")
_NUMBERED = re.compile("|".join(f"(?P<{name}>{entry.numbered})" for name, entry in _ENTRIES.items()))
_COMPANION_ENDINGS = (
    *(".json", ".txt", ".csv", ".md", ".yaml", ".yml", ".log", ".py", ".md5", ".sha256"),
    *(".idx", ".index", ".tfindex"),
    *("license", "licence", "notice", "db-lock", "/lock.mdb", "/_metadata", "/_common_metadata", "/metadata.jsonl"),
)
_METADATA = re.compile(rf"{_HIDDEN}|{_NOTES}|(?:^|/)metadata\.(?:jsonl|csv)$")
_COMPANION_FOLDERS = re.compile(r"/(?:_delta_log|_spark_metadata|\.cache/huggingface)/")


def named(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in _ENTRIES:
        close = difflib.get_close_matches(str(name), NAMES, 1)
        hint = f"did you mean {close[0]!r}? The formats are" if close else "use one of"
        raise ConfigError(f"there is no format {name!r}: {hint} auto, {', '.join(NAMES)}")
    entry = _ENTRIES[name]
    kind: type[Format] = getattr(importlib.import_module(f"{__package__}.{entry.module}"), entry.class_name)
    return kind


def checked_options(kind: type[Format], options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in kind.option_names:
            known = f"its options are {', '.join(kind.option_names)}" if kind.option_names else "it takes none"
            raise ConfigError(f"the {kind.name} format has no option {name!r}: {known}")
    return kind.checked_options(options)


def by_name(key: str) -> str | None:
    """The format that a key's ending says, if any."""
    if is_classed_image(key):
        return "imagefolder"
    name = key.rpartition("/")[2].lower()
    match = _EXTENSIONS.search(name) or (("-of-" in name or name.startswith("part-")) and _NUMBERED.fullmatch(name))
    return match.lastgroup if match else None


def is_companion(key: str) -> bool:
    """Whether it is named like the notes and metadata that lie beside data."""
    path = "/" + key.lower()
    return path.endswith(_COMPANION_ENDINGS) or _COMPANION_FOLDERS.search(path) is not None


def is_metadata(key: str) -> bool:
    """Whether it is hidden, or named like a file that describes a dataset, so that it is data in no format."""
    return _METADATA.search(key.lower()) is not None


def objects_of(found: FoundObjects, name: str) -> ObjectTable:
    """Those that the user named, and those that are named like this format's, or else that could be."""
    entry = _ENTRIES[name]
    also, never, last = (re.compile(pattern, re.I).search for pattern in (entry.also, entry.never, entry.last))

    def passing(test: Callable[[str], object]) -> ObjectTable:
        return found.where(lambda key: found.root + key in found.named or (not never(key) and test(key)))

    tests: list[Callable[[str], object]] = [
        lambda key: by_name(key) == name or also(key),
        last,
        lambda key: not is_companion(key) and by_name(key) in (None, "tokens"),
        lambda _: name == "text",
    ]
    for objects in map(passing, tests):
        if len(objects) > len(found.named) or len(objects) == len(found.objects):
            break
    return objects


def warn_of_strays(found: FoundObjects, name: str) -> None:
    """Objects that no format would take by their names may be data all the same."""
    if name not in _CHOSEN_BY_NAME:
        return
    is_left = ~np.isin(found.objects.digests[:, 0], objects_of(found, name).digests[:, 0]) & (found.objects.sizes > 0)
    left = replace(found, objects=found.objects.take(is_left))
    entry = _ENTRIES[name]

    def is_stray(key: str) -> bool:
        could_be_data = re.search(entry.last, key, re.I) and not re.search(entry.never, key, re.I)
        return bool(could_be_data or not (is_companion(key) or by_name(key))) and not re.search(_HIDDEN, key)

    advice = "If they are data, pass a list of all the objects"
    warn_left_out(left.where(is_stray), f"are not named like {name} files", advice)
