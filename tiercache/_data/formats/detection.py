"""Telling which format some objects are in, for `format="auto"`."""

import re
from collections.abc import Iterable
from typing import Any

from tiercache._base.objects import ObjectInfo
from tiercache._client.cache import Cache
from tiercache._data.finding import Found, without_query
from tiercache._data.formats import registry
from tiercache._data.formats.base import Indexing
from tiercache._data.formats.files import is_classed_image
from tiercache.errors import ConfigError

_BY_OPTIONS = ("webdataset", "tokens")
_INDEX = "index.json"
_INDEX_HEAD_BYTES = 4096
_INDEX_LIST = re.compile(rb'"(?:(?P<mds>shards)|(?P<litdata>chunks))"\s*:\s*\[')


def is_named_like_data(url: str) -> bool:
    """Such an object is not looked into to see whether it is a manifest."""
    name = "/" + without_query(url).rpartition("/")[2]
    return name == "/" + _INDEX or (registry.by_name(name) is not None and not name.lower().endswith(".bin"))


def is_only_indexes(found: Found) -> bool:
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


def _by_index(cache: Cache, found: Found, index: ObjectInfo) -> set[str]:
    """MDS and LitData give their indexes the same name."""
    head = Indexing(cache, found, {}, skips=False).read([(index, 0, _INDEX_HEAD_BYTES)])[0]
    match = _INDEX_LIST.search(head)
    return {match.lastgroup} if match and match.lastgroup else set()


def detect(cache: Cache, found: Found, options: dict[str, Any]) -> str:
    """The name of the format, where only one makes sense."""
    for name in _BY_OPTIONS:
        if (options.keys() - {"seq_len"}) & set(registry.named(name).option_names):
            return name
    if is_only_indexes(found):
        names = _by_index(cache, found, found.objects[0])
    else:
        names = _by_names(without_query(url)[len(found.root) :] for url in found.where().urls)
    if "seq_len" in options and names != {"litdata"}:  # whose chunks may hold tokens too
        return "tokens"
    if len(names) > 1 or "tokens" in names:
        raise ConfigError(
            f"cannot tell the format of {found.description}: pass format= as one of {', '.join(registry.NAMES)} "
            f"(its objects look like {' and '.join(sorted(names))}; tokens also needs seq_len)"
        )
    return names.pop() if names else "files"
