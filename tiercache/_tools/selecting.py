"""From the URLs given to `evict` or `ls` to what they select, without listing anything."""

import os
from collections.abc import Sequence

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.strings import Strings
from tiercache._client import braces, finding
from tiercache._client.cache import Cache
from tiercache._datasets import saving
from tiercache._engine.inventory import tables_in
from tiercache._formats import manifest


def _manifest_at(cache: Cache, url: str) -> ArrayFile | None:
    """A manifest in the store is fetched only if this node has no copy of it, since nothing else says what it names."""
    if (path := finding.local_path(url)) is not None:
        is_expected = path.endswith(".tiercache") and finding.pattern_start(url) is None and not os.path.isdir(path)
        return saving.read_local_manifest(path, is_expected, False) if is_expected or os.path.isfile(path) else None
    file = saving.last_seen_manifest(cache, url)
    if file is None and finding.without_query(url).endswith(".tiercache") and finding.pattern_start(url) is None:
        return saving.read_stored_manifest(cache, cache.client.stat([url])[0], is_expected=True)
    return file


def selection(urls: Strings, globs: Sequence[tuple[str, str]]) -> ArrayFile:
    """Return the file that `_engine.selection.Selection` reads."""
    return ArrayFile.build({"globs": globs}, urls.store("urls"))


def selected(cache: Cache, urls: Sequence[str]) -> ArrayFile:
    """Each URL selects itself, that folder, its matches as a pattern, and its objects as a manifest."""
    literals, globs, named = dict.fromkeys(urls), [], []
    for url in dict.fromkeys(urls):
        literals |= dict.fromkeys([] if url.endswith("/") else [f"{url}.bin", f"{url}.idx"])  # as Megatron names data
        for expanded in braces.expansions(url) if finding.pattern_start(url) is not None else ():
            literals[expanded] = None
            if (start := finding.pattern_start(expanded)) is not None:
                globs.append((expanded[:start], finding.glob(expanded).pattern))
        if (len(urls) == 1 or url.endswith(".tiercache")) and (file := _manifest_at(cache, url)):
            manifest.check_version(file, url)
            named += [table.urls for table in tables_in(file.arrays)]
    return selection(Strings.join([Strings.of(literals), *named]), globs)
