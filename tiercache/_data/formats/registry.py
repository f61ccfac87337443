"""The formats by name, and the names of their files. A format's module is imported when it is first used."""

import difflib
import importlib
import re
from typing import Any, NamedTuple

from tiercache._base.objects import ObjectTable
from tiercache._data.finding import Found
from tiercache._data.formats.base import Format
from tiercache._data.formats.files import is_classed_image
from tiercache.errors import ConfigError

_COMPRESSED = r"\.(?:gz|gzip|zst|zstd|bz2|xz)"


class _Entry(NamedTuple):
    """`ending` matches the end of a lower-case file name that is surely in this format."""

    module: str
    class_name: str
    ending: str = "(?!)"


_ENTRIES = {
    "files": _Entry("files", "Files"),
    "imagefolder": _Entry("files", "ImageFolder"),
    "webdataset": _Entry("webdataset", "WebDataset", rf"\.(?:tgz|tar(?:{_COMPRESSED})?)"),
    "tokens": _Entry("tokens", "Tokens", r"\.(?:bin|npy)"),
    "tfrecord": _Entry(
        "tfrecord",
        "TFRecord",
        rf"(?:\.(?:tfr|tfrec|tfrecords?)(?:-\d+-of-\d+)?|(?:\.records?|^[^.]*)-\d+-of-\d+)(?:{_COMPRESSED}|\.zlib)?",
    ),
    "parquet": _Entry("parquet", "Parquet", r"\.(?:parquet|parq|pq)"),
    "arrow": _Entry("arrow", "Arrow", r"\.(?:arrows?|feather|ipc)"),
    "jsonl": _Entry(
        "jsonl",
        "JsonLines",
        # Spark, Beam and Hugging Face call JSON Lines `.json` too, but notes are not numbered or compressed.
        rf"\.(?:jsonl|ndjson|jsonlines)(?:{_COMPRESSED})?|(?:^part-\d{{5}}.*|\d-of-\d+)\.json|\.json{_COMPRESSED}",
    ),
    "text": _Entry("jsonl", "Text", rf"\.te?xt{_COMPRESSED}|^part-\d{{5}}.*\.txt"),
    "mds": _Entry("mds", "Mds", r"\.mds(?:\.\w+)?"),
    "litdata": _Entry("litdata", "LitData"),
    "hdf5": _Entry("hdf5", "Hdf5", r"\.(?:h5|hdf5|hdf)"),
    "zip": _Entry("zip", "Zip", r"\.zip"),
    "lmdb": _Entry("lmdb", "Lmdb", r"\.l?mdb"),
}
NAMES = tuple(_ENTRIES)
_ENDINGS = re.compile("|".join(f"(?P<{name}>{entry.ending})$" for name, entry in _ENTRIES.items()))
_COMPANION_ENDINGS = (
    *(".json", ".txt", ".csv", ".md", ".yaml", ".yml", ".idx", ".index", ".log", ".py", ".md5", ".sha256"),
    *("license", "licence", "notice", "db-lock", "/lock.mdb", "/_metadata", "/_common_metadata", "/metadata.jsonl"),
)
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
    match = _ENDINGS.search(key.rpartition("/")[2].lower())
    return match.lastgroup if match else None


def is_companion(key: str) -> bool:
    """Whether it is named like the notes and metadata that lie beside data."""
    path = "/" + key.lower()
    return path.endswith(_COMPANION_ENDINGS) or _COMPANION_FOLDERS.search(path) is not None


def objects_of(found: Found, name: str) -> ObjectTable:
    """The objects that are named like this format's, and those that the user named."""
    return found.where(lambda key: found.root + key in found.named or by_name(found.bare(key)) == name)
