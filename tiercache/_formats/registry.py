"""The registry of formats: what must be known of each before its module is imported, such as its files' names.

A format's module may need an extra, so it is imported only when it is first used.
"""

import difflib
import pkgutil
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


class Option(NamedTuple):
    """A keyword of `tiercache.dataset`, and a flag of the commands. One that a single format takes implies it."""

    name: str
    kind: type
    """What the flag takes: `int`, `float`, `str`, `bool`, a `list` of names, a `dict` of name=value pairs, or
    `object` for a number or text."""
    help: str
    example: str = ""
    is_required: bool = False
    decides_samples: bool = True
    """Whether a manifest that was made with another value is refused."""
    joins_urls: bool = False
    """Whether it tells `warm` that several URLs are one dataset."""
    implies: str | None = None
    """The format that it implies, although several take it."""


class Entry(NamedTuple):
    """One format. The patterns for names are matched in lower case."""

    location: str
    """Its `Format`, as `module:Class` in this package."""
    extension: str = _NEVER
    """A file with this extension is surely in this format."""
    numbered: str = _NEVER
    """So is a file whose whole name matches this."""
    also: str = _NEVER
    """Where the format is known, keys that contain this are taken too."""
    never: str = _NEVER
    """Where the format is known, keys that contain this are left out."""
    last: str = _NEVER
    """Keys that contain this are taken if no others are."""
    magic: bytes = b"(?!)"
    """A pattern for a file's first bytes, so that opening it in another format names this one. See `magics`."""
    options: tuple[Option, ...] = ()
    extra: str | None = None
    """The extra that it needs, which `tiercache doctor` looks for."""
    chooses_by_name: bool = True
    """Whether it reads the files that `objects_of` gives, so that any others deserve a warning."""
    is_sharded: bool = True
    """Whether a file holds many samples."""
    joins_urls: bool = False
    """Whether `warm` takes several URLs in this format for one dataset."""
    warms_side_files: bool = False
    """Whether `warm` fetches its side files even where no format was named."""


CLASSES = Option("classes", list, "class folders by label", "cat,dog", implies="imagefolder")
_COLUMNS = Option("columns", list, "only these", "text,label", joins_urls=True)
_ALLOW_PICKLE = Option("allow_pickle", bool, "accept pickled fields, which can run any code", decides_samples=False)
_SAMPLES_PER_SHARD = Option("samples_per_shard", int, "the count in every shard but the last", decides_samples=False)
_DTYPE = Option("dtype", str, "their NumPy type", "uint16", implies="tokens")
_EOS = Option("eos", object, "the token that ends each document")
_STRIDE = Option("stride", object, "values or frames from one sample to the next, or random", implies="tokens")
_SEQ_LEN = Option("seq_len", int, "values in a sample", is_required=True, joins_urls=True)

FORMATS = {
    "files": Entry("files:Files", chooses_by_name=False, is_sharded=False),
    "imagefolder": Entry(
        "files:ImageFolderFormat", options=(CLASSES,), chooses_by_name=False, is_sharded=False, joins_urls=True
    ),
    "webdataset": Entry(
        "webdataset.format:WebDatasetFormat",
        rf"tgz|tar(?:{_COMPRESSED})?",
        magic=rb".{257}ustar(?:\x0000|  \0)",
        options=(
            Option("fields", dict, "the extensions of each field", "image=jpg;png,label=cls"),
            _SAMPLES_PER_SHARD,
        ),
        warms_side_files=True,
    ),
    "tokens": Entry(
        "tokens.format:Tokens",
        "bin|npy",
        options=(
            _DTYPE,
            _SEQ_LEN,
            _STRIDE,
            Option("header_bytes", int, "bytes to pass over in each raw file"),
            _EOS,
        ),
        chooses_by_name=False,
    ),
    "documents": Entry("tokens.documents:TokenDocuments", options=(_DTYPE,), chooses_by_name=False, joins_urls=True),
    "tfrecord": Entry(
        "tfrecord:TFRecord",
        rf"(?:tfr|tfrec|(?:tf)?records?)(?:-\d+-of-\d+)?(?:{_COMPRESSED}|\.zlib)?",
        numbered=rf"[^.]*-\d+-of-\d+(?:{_COMPRESSED}|\.zlib)?",
        also=r"(?:^|/)part-(?:[mr]-)?\d{5}[^./]*(?:\.gz)?$",
        extra="tfrecord",
        warms_side_files=True,
    ),
    "parquet": Entry(
        "parquet.format:Parquet",
        r"(?:parquet|parq|pq)(?:\.(?:gz|gzip|snappy|zst|zstd|br|lz4))?",  # pandas' manual names the pages' codec so
        also=r"(?:^|/)(?:\d{6}_\d|\d{8}_\d{6}_\d|part-\d{5})[^./]*(?:\.c\d{3})?$",  # Hive, Athena and Spark
        never=_HIDDEN,
        magic=rb"PAR1\x15",
        options=(_COLUMNS,),
        extra="parquet",
    ),
    "arrow": Entry(
        "arrow.format:Arrow",
        "arrows?|feather|ipc",
        never=r"(?:^|/)cache-[0-9a-f]{16}[^/]*\.arrow$",  # the results of Hugging Face's `map` and `filter`
        magic=rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0\0\0\x0a\0",
        options=(_COLUMNS,),
        extra="parquet",
    ),
    "jsonl": Entry(
        "jsonl.format:JsonLines",
        # Spark, Beam and Hugging Face call JSON Lines `.json` too, but notes are not numbered or compressed.
        rf"(?:jsonl|ndjson|jsonlines)(?:{_COMPRESSED})?|json{_COMPRESSED}",
        numbered=r"(?:part-\d{5}.*|.*\d-of-\d+)\.json",
        never=_NOTES,
        last=r"\.json$",
        options=(_COLUMNS, _SAMPLES_PER_SHARD),
        warms_side_files=True,
    ),
    "json": Entry("jsonl.arrays:JsonArrays", also=rf"\.json(?:{_COMPRESSED})?$", never=_NOTES, options=(_COLUMNS,)),
    # A table of labels lies beside all kinds of data, so its extension does not make a folder `csv`.
    "csv": Entry(
        "csv.format:Csv",
        also=rf"\.[ct]sv(?:{_COMPRESSED})?$",
        options=(
            _COLUMNS,
            Option("text_columns", list, "columns that stay text", "id,zip"),
            Option("names", list, "the columns of a file with no header", "id,label"),
            Option("header_line", int, "the header's line, counting from 1"),
            Option("delimiter", str, "what parts the cells", ";"),
            Option("quote", str, "what encloses cells", "none"),
            Option("decimal", str, "the decimal mark", ","),
            Option("encoding", str, "of text that is not UTF-8", "cp1252"),
        ),
    ),
    "text": Entry(
        "jsonl.format:TextLines",
        f"te?xt{_COMPRESSED}",
        r"part-\d{5}.*\.txt",
        also=r"\.te?xt$",
        never=_NOTES,
        options=(_SAMPLES_PER_SHARD,),
        warms_side_files=True,
    ),
    "mds": Entry(
        "chunks.mds:Mds", r"mds(?:\.\w+)?", options=(_COLUMNS, _ALLOW_PICKLE), extra="mds", chooses_by_name=False
    ),
    "litdata": Entry(
        "chunks.litdata:LitData",
        options=(_COLUMNS, _ALLOW_PICKLE, _SEQ_LEN, _EOS),
        extra="litdata",
        chooses_by_name=False,
    ),
    "hdf5": Entry("hdf5.format:Hdf5", "h5|hdf5|hdf", magic=rb"\x89HDF\r\n\x1a\n", options=(_COLUMNS,), extra="hdf5"),
    "zip": Entry("zip:Zip", "zip", magic=rb"PK\x03\x04[\x0a-\x3f][\0\x03]..[\0\x08\x0c\x0e]\0"),
    "lmdb": Entry("lmdb.format:Lmdb", "l?mdb", never=r"(?:^|/)lock\.mdb$", magic=rb"\0{10}\x08\0.{4}\xde\xc0\xef\xbe"),
    # Only its name or its options choose it, since `files` gives a folder's videos whole.
    "video": Entry(
        "video.format:VideoFormat",
        also=r"\.(?:mp4|m4v|mov|qt|3gp|mkv|webm|avi|mpe?g|m?ts|m2ts|flv|ogv|wmv|ivf)$",
        options=(
            Option("frames", int, "frames in a clip"),
            Option("step", int, "frames from one of a clip's frames to the next"),
            Option("fps", float, "a clip's frames a second, in place of step"),
            _STRIDE,
            CLASSES,
        ),
        extra="video",
        is_sharded=False,
        joins_urls=True,
    ),
}
NAMES = tuple(FORMATS)
OPTIONS = {option.name: option for entry in FORMATS.values() for option in entry.options}
_EXTENSIONS = re.compile(rf"\.(?:{'|'.join(f'(?P<{name}>{entry.extension})' for name, entry in FORMATS.items())})$")
_NUMBERED = re.compile("|".join(f"(?P<{name}>{entry.numbered})" for name, entry in FORMATS.items()))
_COMPANION_ENDINGS = (
    *(".json", ".txt", ".csv", ".md", ".yaml", ".yml", ".log", ".py", ".md5", ".sha256"),
    *(".idx", ".index", ".tfindex"),
    *("license", "licence", "notice", "db-lock", "/lock.mdb", "/_metadata", "/_common_metadata", "/metadata.jsonl"),
)
_METADATA = re.compile(rf"{_HIDDEN}|{_NOTES}|(?:^|/)metadata\.(?:jsonl|csv)$")
_COMPANION_FOLDERS = re.compile(r"/(?:_delta_log|_spark_metadata|\.cache/huggingface)/")


def named(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in FORMATS:
        close = difflib.get_close_matches(str(name), NAMES, 1)
        hint = f"did you mean {close[0]!r}? The formats are" if close else "use one of"
        raise ConfigError(f"there is no format {name!r}: {hint} auto, {', '.join(NAMES)}")
    kind: type[Format] = pkgutil.resolve_name(f"{__package__}.{FORMATS[name].location}")
    return kind


def taking(option: Option) -> list[str]:
    """Return the names of the formats that take an option."""
    return [name for name, entry in FORMATS.items() if option in entry.options]


def is_table(name: str) -> bool:
    """Say whether a format's samples are rows with columns."""
    return _COLUMNS in FORMATS[name].options


def is_named_like(name: str, key: str) -> bool:
    """Say whether a format takes a file with this key, once the format is known."""
    return by_name(key) == name or re.search(FORMATS[name].also, key, re.I) is not None


def checked_options(kind: type[Format], options: dict[str, Any]) -> dict[str, Any]:
    names = [option.name for option in FORMATS[kind.name].options]
    for name in options:
        if name not in names:
            known = f"its options are {', '.join(names)}" if names else "it takes none"
            raise ConfigError(f"the {kind.name} format has no option {name!r}: {known}")
    return kind.checked_options(options)


def by_name(key: str) -> str | None:
    """Return the format that a key's name shows it to be in, if any."""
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
    """Return the objects that the user named and those named like this format's, or else any that could be in it."""
    entry = FORMATS[name]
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
    """Warn of the objects that are left out for their names, since they may be data all the same."""
    if not (entry := FORMATS[name]).chooses_by_name:
        return
    is_left = ~np.isin(found.objects.digests[:, 0], objects_of(found, name).digests[:, 0]) & (found.objects.sizes > 0)
    left = replace(found, objects=found.objects.take(is_left))

    def is_stray(key: str) -> bool:
        could_be_data = re.search(entry.last, key, re.I) and not re.search(rf"{entry.never}|_stats\.json$", key, re.I)
        return bool(could_be_data or not (is_companion(key) or by_name(key))) and not re.search(_HIDDEN, key)

    advice = "If they are data, pass a list of all the objects"
    warn_left_out(left.where(is_stray), f"are not named like {name} files", advice)
