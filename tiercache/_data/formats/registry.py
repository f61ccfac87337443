"""The formats by name, and telling which one some objects are in."""

import difflib
from typing import Any

from tiercache._data.finding import Found, without_query
from tiercache._data.formats.base import Format
from tiercache._data.formats.files import IMAGE_EXTENSIONS, Files, ImageFolder, is_classed_image
from tiercache._data.formats.tokens import TOKEN_EXTENSIONS, Tokens
from tiercache._data.formats.webdataset import SHARD_EXTENSIONS, WebDataset
from tiercache.errors import ConfigError

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Files, ImageFolder, WebDataset, Tokens)}
DATA_EXTENSIONS = (*IMAGE_EXTENSIONS, *SHARD_EXTENSIONS, ".npy")

_SIDE_FILES = (".json", ".txt", ".csv", ".md", ".yaml", ".yml", ".idx", ".log", "license", "licence", "notice")
_CONTAINERS = (
    ".parquet",
    ".arrow",
    ".jsonl",
    ".tfrecord",
    ".tfrecords",
    ".mds",
    ".h5",
    ".hdf5",
    ".zip",
    ".mdb",
)


def named(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in FORMATS:
        close = difflib.get_close_matches(str(name), FORMATS, 1)
        hint = f"did you mean {close[0]!r}? The formats are" if close else "use one of"
        raise ConfigError(f"there is no format {name!r}: {hint} auto, {', '.join(FORMATS)}")
    return FORMATS[name]


def checked_options(kind: type[Format], options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in kind.option_names:
            known = f"its options are {', '.join(kind.option_names)}" if kind.option_names else "it takes none"
            raise ConfigError(f"the {kind.name} format has no option {name!r}: {known}")
    return kind.checked_options(options)


def detect(found: Found, options: dict[str, Any]) -> type[Format]:
    """The format, where only one makes sense."""
    for kind in FORMATS.values():
        if options.keys() & set(kind.option_names):
            return kind
    kinds = set()
    for url in found.where().urls:
        key = without_query(url)[len(found.root) :].lower()
        if key.endswith(SHARD_EXTENSIONS):
            kinds.add("webdataset")
        elif is_classed_image(key):
            kinds.add("imagefolder")
        elif key.endswith(TOKEN_EXTENSIONS):
            kinds.add("tokens")
        elif key.endswith(_CONTAINERS):
            kinds.add("containers")
        elif not key.endswith(_SIDE_FILES):
            kinds.add("files")
    if kinds == {"webdataset", "containers"}:  # img2dataset leaves a Parquet file beside each shard
        return WebDataset
    if len(kinds) > 1 or kinds & {"tokens", "containers"}:
        raise ConfigError(
            f"cannot tell the format of {found.description}: pass format= as one of {', '.join(FORMATS)} "
            "(tokens also needs seq_len)"
        )
    return FORMATS[kinds.pop()] if kinds else Files
