"""From the URLs given to `evict` or `ls` to what they select."""

import contextlib
import os
import re
from collections.abc import Sequence

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import tables_in
from tiercache._base.stores import spellings
from tiercache._base.strings import Strings
from tiercache._base.urls import without_query
from tiercache._client import braces, finding
from tiercache._client.cache import Cache
from tiercache._datasets import saving, splits
from tiercache._datasets.locating import locate
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._formats import manifest
from tiercache.errors import ConfigError

_ANY_AGE_SECONDS = 10**9
_MAX_SERIES = 64
# The number of a shard, but not a number that ends a split's name, as in `val2017`.
_SHARD_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+")


def _manifest_at(cache: Cache, url: str) -> ArrayFile | None:
    """A manifest in the store is fetched only if this node has no copy of it, since nothing else says what it names."""
    if (path := finding.local_path(url)) is not None:
        is_expected = path.endswith(".tiercache") and finding.pattern_start(url) is None and not os.path.isdir(path)
        return saving.read_local_manifest(path, is_expected, False) if is_expected or os.path.isfile(path) else None
    file = saving.last_seen_manifest(cache, url)
    if file is None and without_query(url).endswith(".tiercache") and finding.pattern_start(url) is None:
        return saving.read_stored_manifest(cache, cache.client.stat([url])[0], is_expected=True)
    return file


def selection(urls: Strings, globs: Sequence[tuple[str, str]]) -> ArrayFile:
    """Return the file that `_engine.selection.UrlSelection` reads."""
    return ArrayFile.build({"globs": globs}, urls.store("urls"))


def selected(cache: Cache, urls: Sequence[str]) -> ArrayFile:
    """Each URL selects itself, that folder, its matches as a pattern, and its objects as a manifest."""
    literals, globs, named = dict.fromkeys(urls), [], []
    for url in dict.fromkeys(urls):
        literals |= dict.fromkeys([] if url.endswith("/") else [f"{url}.bin", f"{url}.idx"])  # as Megatron names data
        for expanded in braces.expansions(spellings(url)[0]) if finding.pattern_start(url) is not None else ():
            literals[expanded] = None
            if (start := finding.pattern_start(expanded)) is not None:
                globs.append((expanded[:start], finding.glob(expanded).pattern))
        if (len(urls) == 1 or url.endswith(".tiercache")) and (file := _manifest_at(cache, url)):
            manifest.check_version(file, url)
            named += [table.urls for table in tables_in(file.arrays)]
    return selection(Strings.join([Strings.of(literals), *named]), globs)


def _located(cache: Cache, request: OpenRequest) -> finding.FoundObjects | ArrayFile:
    """Locate a split in the cache's listing, however old that is. The store is asked only if that fails."""
    with contextlib.suppress(ConfigError), Cache(cache.overrides | {"metadata_ttl": _ANY_AGE_SECONDS}) as offline:
        return locate(offline, request)
    return locate(cache, request)


def _series(urls: Strings) -> list[tuple[str, str]]:
    """Return patterns for the files whose names differ from these only in their numbers, unless there are many."""
    patterns = set()
    for url in urls:
        folder, _, name = spellings(without_query(url))[0].rpartition("/")
        patterns.add((folder + "/", re.escape(folder + "/") + r"\d+".join(map(re.escape, _SHARD_NUMBER.split(name)))))
        if len(patterns) > _MAX_SERIES:
            return []
    return sorted(patterns)


def selected_split(cache: Cache, request: OpenRequest) -> ArrayFile:
    """Like `selected`, but only the request's split, with its folders' or its series' objects that are not listed."""
    if request.split and request.split.lower() != splits.ALL:
        if not isinstance(found := _located(cache, request), finding.FoundObjects):
            open_dataset(cache, request, found)  # which checks that the manifest is of that split
        elif found.split:
            named = tuple(url.removesuffix("/") + "/" for url in request.urls)
            folders = [folder for folder in found.folders if folder.startswith(named) and folder not in named]
            return selection(Strings.join([Strings.of(folders), found.objects.urls]), _series(found.objects.urls))
    return selected(cache, request.urls)
