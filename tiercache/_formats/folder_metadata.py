"""Hugging Face's `metadata.csv`, `metadata.jsonl` and `metadata.parquet`, which describe the files beside them."""

from collections.abc import Sequence
from dataclasses import replace

from tiercache._base.objects import ObjectTable
from tiercache._base.units import KIB
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._formats import registry
from tiercache._formats.base import Indexing
from tiercache._formats.files import IMAGE_EXTENSIONS, OTHER_IMAGE_EXTENSIONS
from tiercache.errors import ConfigError

COLUMN = "file_name"

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ENDINGS = tuple("/" + name for name in _NAMES)
_SEARCHED_BYTES = 64 * KIB
_EXTENSIONS = {
    "image": (*IMAGE_EXTENSIONS, *OTHER_IMAGE_EXTENSIONS),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au", ".sph", ".wma"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    "pdf": (".pdf",),
}


def _is_shard(key: str) -> bool:
    name = registry.by_name(key)
    return name not in (None, "tokens") and registry.FORMATS[name].is_sharded and not key.endswith(_NAMES)


def tables_of(cache: Cache, found: FoundObjects) -> tuple[FoundObjects, str] | None:
    """Return the metadata files that name the found files, and their format. None means that there are no such."""
    infos = [found.objects[row] for row, url in enumerate(found.objects.urls) if url.endswith(_ENDINGS)]
    if found.split and not infos:  # one table above the splits' folders may describe them all
        infos = [info for top in found.listings for name in _NAMES if (info := found.neighbour(top + name))]
    if not infos or len(found.where(_is_shard)):
        return None
    first, *others = sorted({info.url.rpartition(".")[2] for info in infos})
    offset = max(0, infos[0].size - _SEARCHED_BYTES) if infos[0].url.endswith(".parquet") else 0
    (part,) = Indexing(cache, found, {}, skips=False).read([(infos[0], offset, _SEARCHED_BYTES)])
    if COLUMN.encode() not in part.replace(b"\0", b""):  # the zeros of UTF-16
        return None
    if others:
        raise ConfigError(
            f"{found.description} has both metadata.{first} and metadata.{others[0]}: name the one that you want"
        )
    urls = {info.url for info in infos}
    root = min([found.root, *(url[: url.rfind("/") + 1] for url in urls)], key=len)
    return replace(found, objects=ObjectTable.of(infos), root=root, named=urls, sweeps=[], trees=[]), first


def templates_of(columns: Sequence[str], file_name: object) -> dict[str, str]:
    """Return the `files=` that a metadata file means. `file_name` is its first, whose kind names the main field."""
    name = str(file_name).lower()
    main = next((field for field, endings in _EXTENSIONS.items() if name.endswith(endings)), "data")
    others = {column.removesuffix("_" + COLUMN): column for column in columns if column.endswith("_" + COLUMN)}
    return {
        field: f"{{{column}}}" for field, column in (({main: COLUMN} if COLUMN in columns else {}) | others).items()
    }
