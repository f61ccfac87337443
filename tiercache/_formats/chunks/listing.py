"""Finding a dataset's `index.json` files, and the shards that they list."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from tiercache._base.objects import ObjectInfo
from tiercache._base.units import GIB
from tiercache._base.urls import without_query
from tiercache._formats.base import Indexing, warn_left_out
from tiercache._formats.chunks.items import Schema
from tiercache.errors import AccessError, DatasetError

_INDEX = "index.json"
_MAX_INDEX_BYTES = GIB
_SHARD_KEYS = {"mds": b'"raw_data"', "litdata": b'"chunk_size"'}
_SHARD = re.compile(r"\.mds(?:\.\w+)?$|(?:^|/)chunk-[^/]*\.bin$")


@dataclass(frozen=True)
class Listed:
    """What an index says of a shard.

    `stored_bytes` are the sizes that it may have, if any are stated, and `plain_bytes` is its size once inflated.
    `packing` is empty where its items can be read as they lie, and otherwise tells the format how to unpack them.
    Unless it `has_items`, its values are not encoded as the schema says, and it may have `other_columns` too.
    `instead` is another form in which it may be stored.
    """

    name: str
    items: int
    schema: Schema
    stored_bytes: tuple[int, ...]
    plain_bytes: int
    packing: str = ""
    tokens: int = 0
    has_items: bool = True
    other_columns: tuple[str, ...] = ()
    instead: "Listed | None" = None


Parse = Callable[[bytes, str], list[Listed]]
"""The shards of an index, given its text and URL. A damaged one raises `ValueError` or `msgspec.DecodeError`."""


def _folder(url: str) -> str:
    return url[: without_query(url).rfind("/") + 1]


def _is_index(url: str) -> bool:
    return without_query(url).endswith("/" + _INDEX)


def _outermost(job: Indexing) -> list[ObjectInfo]:
    """The found indexes, less those below another: merging leaves the merged ones in place."""
    indexes = job.found.where(lambda key: _is_index("/" + key)).rows()
    folders = {_folder(info.url) for info in indexes}

    def is_inner(url: str) -> bool:
        folder = _folder(url)
        return any(folder[: at + 1] in folders for at, char in enumerate(folder[:-1]) if char == "/")

    return [info for info in indexes if info.url in job.found.named or not is_inner(info.url)]


def _shards_in(job: Indexing, indexes: Sequence[ObjectInfo], parse: Parse, format: str) -> list[tuple[str, Listed]]:
    """Each listed shard, with its index's folder."""
    for info in indexes:
        if info.size > _MAX_INDEX_BYTES:
            raise DatasetError(f"{info.url} has {info.size} bytes, over the limit of 1 GiB: split the dataset")
    shards = []
    for info, text in zip(indexes, job.read([(info, 0, info.size) for info in indexes]), strict=True):
        try:
            shards += [(_folder(info.url), shard) for shard in parse(text.removeprefix(codecs.BOM_UTF8), info.url)]
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            other = "litdata" if format == "mds" else "mds"
            if _SHARD_KEYS[other] in text and _SHARD_KEYS[format] not in text:
                raise DatasetError(f'{info.url} is not an index of {format} shards: pass format="{other}"') from None
            job.damaged(
                f"{info.url} is damaged before byte {info.size}, or is not an index of {format} shards: {error}"
            )
    return shards


def side_files(job: Indexing, parse: Parse, format: str) -> list[ObjectInfo]:
    """Return the indexes of the shards that the user named, or the shards of the indexes that the user named."""
    indexes = _outermost(job)
    if not indexes:
        folders = sorted({_folder(url) for url in job.found.where().urls})
        return job.beside([folder + _INDEX for folder in folders], search=True)
    found: list[ObjectInfo] = []
    for info in indexes:
        if info.url.startswith(tuple(job.found.folders)):
            continue
        try:
            found += job.client.listing(_folder(info.url)).rows()
        except AccessError:  # some stores have no listings, and some users may not list
            found += job.beside([at + shard.name for at, shard in _shards_in(job, [info], parse, format)], search=True)
    return found


def shards(job: Indexing, parse: Parse, format: str) -> list[tuple[ObjectInfo, Listed]]:
    """The shards in their indexes' order, which is the order of the format's own library."""
    found, indexes = job.found, _outermost(job)
    is_partial = not indexes
    indexes = indexes or job.side_files
    if not indexes:
        raise DatasetError(f"{found.description} has no {_INDEX}, which lists {format} shards: check the prefix")
    stored = {info.url: info for info in [*job.side_files, *found.objects.rows()]}
    present, listed = [], set[str]()
    for folder, shard in _shards_in(job, indexes, parse, format):
        listed |= {folder + form.name for form in (shard, shard.instead) if form}
        if folder + shard.name not in stored and shard.instead and folder + shard.instead.name in stored:
            shard = shard.instead
        if (info := stored.get(folder + shard.name)) is None:
            if not is_partial:
                job.damaged(f"{folder}{shard.name} is missing, though {folder}{_INDEX} lists it")
        elif shard.stored_bytes and info.size not in shard.stored_bytes:
            job.damaged(f"{info.url} ends at byte {info.size}, but its {_INDEX} says {shard.stored_bytes[0]}")
        else:
            present.append((info, shard))
    strays = found.where(lambda key: _SHARD.search(key) and found.root + key not in listed)
    warn_left_out(strays, f"are shards that no {_INDEX} lists", "If they are data, write or merge their index")
    return present
