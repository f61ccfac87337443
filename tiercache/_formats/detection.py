"""Telling which format some objects are in, for `format="auto"`."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import webencodings

from tiercache._base.clutter import is_clutter
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.units import MIB
from tiercache._base.urls import without_query
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects, folders_in
from tiercache._formats import registry, split_names
from tiercache._formats.base import Indexing
from tiercache._formats.files import empty_classes, is_classed_image, trees_of
from tiercache._formats.parquet import lakehouse
from tiercache._formats.reading import compression
from tiercache.errors import ConfigError

_INDEX = "index.json"
_INDEX_HEAD_BYTES = 4096
_JSON_HEAD_BYTES = MIB
_SURELY_CLASSES = 32
_COCO_ROWS = re.compile(r'"(?:images|annotations)"\s*:\s*\[\s*\{')
_INDEX_LIST = re.compile(rb'"(?:(?P<mds>shards)|(?P<litdata>chunks))"\s*:\s*\[')


def is_named_like_data(url: str) -> bool:
    """Say whether an object's name shows that it is data, so that it need not be checked for being a manifest."""
    name = "/" + without_query(url).rpartition("/")[2]
    if name == "/" + _INDEX or registry.is_named_like("csv", name):
        return True
    return registry.by_name(name) is not None and not name.lower().endswith(".bin")


def is_only_indexes(found: FoundObjects) -> bool:
    """Whether the objects are not data, but say where some is."""
    return all(without_query(url).endswith("/" + _INDEX) for url in found.objects.urls)


def _by_names(keys: Iterable[str]) -> set[str]:
    names, companions = set(), set()
    for key in keys:
        if "imagefolder" in names and is_classed_image(key):  # there may be millions, and they say nothing new
            continue
        name, base = registry.by_name(key), key.rpartition("/")[2]
        if base == _INDEX:
            companions.add(_INDEX)
        elif name == "tokens" and base.startswith("chunk-"):
            names.add("litdata")
        elif not registry.is_companion(key):
            names.add(name or "files")
        elif name in ("jsonl", "text"):
            companions.add(name)
    if "litdata" in names and _INDEX not in companions:
        return names - {"litdata"} | {"tokens"}
    if names == {"webdataset", "parquet"}:  # img2dataset leaves a Parquet file beside each shard
        return {"webdataset"}
    return names or companions - {_INDEX}


def _by_index(cache: Cache, found: FoundObjects, index: ObjectInfo) -> set[str]:
    """Tell MDS from LitData by the contents of `index.json`, which both have."""
    head = Indexing(cache, found, {}, skips=False).read([(index, 0, _INDEX_HEAD_BYTES)])[0]
    match = _INDEX_LIST.search(head)
    return {match.lastgroup} if match and match.lastgroup else set()


def _json_format(cache: Cache, found: FoundObjects, objects: ObjectTable) -> str | None:
    """Return the format of `.json` files, or None if each is one sample. One file alone is never a sample."""
    first, count = None, 0
    for row, url in enumerate(objects.urls):
        key = without_query(url)[len(found.root) :]
        if url not in found.named and registry.is_metadata(key):
            continue
        if not registry.is_named_like("json", key):
            return None
        first, count = first or objects[row], count + 1
    if first is None:
        return None
    head = Indexing(cache, found, {}, skips=False).read([(first, 0, _JSON_HEAD_BYTES)])[0]
    with contextlib.suppress(compression.CompressionError):
        head = compression.inflate_start(head, _JSON_HEAD_BYTES)[0] if compression.by_magic(head) else head
    text = webencodings.decode(head, "utf-8")[0].strip()
    if text.startswith("[") and (count == 1 or text[1:].lstrip().startswith("{")):
        return "json"
    line, _, rest = text.partition("\n")
    if count == 1 and not rest.lstrip().startswith("{") and _COCO_ROWS.search(text):
        return "json"  # whose reader says how to make a table of it
    with contextlib.suppress(ValueError, RecursionError):
        if count == 1 or (rest.lstrip().startswith("{") and isinstance(json.loads(line), dict)):
            return "jsonl"
    return None


def _are_csv(found: FoundObjects, objects: ObjectTable) -> bool:
    """Say whether there is nothing but CSV and TSV files, and notes about them."""
    keys = (key for key in keys_of(found, objects) if not key.lower().endswith((".md", ".yaml", ".yml")))
    kinds = (is_csv for key in keys if (is_csv := registry.is_named_like("csv", key)) or not registry.is_metadata(key))
    return next(kinds, False) and all(kinds)


def refuse_invented_labels(found: FoundObjects) -> None:
    """Raise unless the folders of these images could be classes."""
    folders: set[str] = set()
    trees = trees_of(found, found.objects)
    for tree in trees:
        with_images = (
            name
            for name, rows in folders_in(found.objects, tree)
            if any(is_classed_image(key) and not is_clutter(key) for key in map(found.key, rows))
        )
        folders.update(itertools.islice(with_images, _SURELY_CLASSES))
    names = sorted(folders)
    contents = list(filter(split_names.names_contents, names))
    if len(names) == 1 and (contents or not any(empty_classes(found, tree, names) for tree in trees)):
        cause = f"all of its images are in one folder, {names[0]}/"
    elif len(contents) > 1 and (
        contents == names or (any(map(split_names.names_pictures, contents)) and 2 * len(contents) >= len(names))
    ):
        cause = f"its folders {', '.join(f'{name}/' for name in contents)} are not named like classes"
    elif split_names.are_inputs_and_targets(names):
        cause = f"its folders {', '.join(f'{name}/' for name in names)} are named like images and their masks"
    else:
        return
    splits = [split.name for split in map(split_names.of_folder, names) if split.kind]
    raise ConfigError(
        f'cannot tell the labels of {found.description}, since {cause}: pass format="files" for images with no labels, '
        + (f'split="{splits[-1]}" for one split, ' if splits else "")
        + 'or format="imagefolder" if these folders are the classes. If the classes lie deeper, name their folder'
    )


def keys_of(found: FoundObjects, objects: ObjectTable) -> Iterator[str]:
    """The objects' keys, which are relative to the folder of their split where all splits were asked for."""
    if not found.trees:
        return (without_query(url)[len(found.root) :] for url in objects.urls)
    skip, trees = found.trees[0].rstrip("/").rfind("/") + 1, tuple(found.trees)
    return (without_query(url)[skip:].partition("/")[2] for url in objects.urls if url.startswith(trees))


def by_options(options: dict[str, Any]) -> str | None:
    """Return the format that alone takes one of these options."""
    takers = (
        [option.implies] if option.implies else registry.taking(option)
        for name, option in registry.OPTIONS.items()
        if name in options
    )
    return next((names[0] for names in takers if len(names) == 1), None)


def detect(cache: Cache, found: FoundObjects, options: dict[str, Any]) -> str:
    """The name of the format, where only one makes sense."""
    if name := by_options(options):
        return name
    if "seq_len" not in options and lakehouse.is_table(found):  # whose reader refuses the kinds that it cannot read
        return "parquet"
    if is_only_indexes(found):
        names = _by_index(cache, found, found.objects[0])
    else:
        names = _by_names(keys_of(found, objects := found.where()))
        if "seq_len" not in options and _are_csv(found, objects):
            return "csv"
        is_json = not names or (names == {"jsonl"} and len(objects) == 1)
        if "seq_len" not in options and is_json and (name := _json_format(cache, found, objects)):
            return name
    if "samples_per_shard" in options and (names <= {"files", "tokens"} or "webdataset" in names):
        is_text = not names and any(key.lower().endswith(".txt") for key in keys_of(found, found.where()))
        return "text" if is_text else "webdataset"
    if "seq_len" in options and names != {"litdata"}:  # whose chunks may hold tokens too
        return "tokens"
    if len(names) > 1 or "tokens" in names:
        raise ConfigError(
            f"cannot tell the format of {found.description}: pass format= as one of {', '.join(registry.NAMES)} "
            f"(its objects look like {' and '.join(sorted(names))}; tokens also needs seq_len)"
        )
    if names == {"imagefolder"}:
        refuse_invented_labels(found)
    return names.pop() if names else "files"
