"""Sample counts that are known without reading the shards."""

import json
from typing import Any

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.text import decode_text
from tiercache._base.units import MIB
from tiercache._data.formats.base import Indexing
from tiercache.errors import DatasetError

_MAX_FILE_BYTES = 64 * MIB


def _sizes_url(shard: str) -> str:
    return shard[: shard.rfind("/") + 1] + "sizes.json"


def _stats_url(shard: str) -> str:
    return shard.rpartition(".")[0] + "_stats.json"


def count_files(job: Indexing, shards: ObjectTable) -> list[ObjectInfo]:
    """A `sizes.json` in every folder, or else an img2dataset `_stats.json` beside every shard, or nothing."""
    for url_of, search in ((_sizes_url, len(shards) > 1), (_stats_url, False)):
        urls = list(dict.fromkeys(map(url_of, shards.urls)))
        if len(files := job.beside(urls, search)) == len(urls):
            return files
    return []


def _parsed(info: ObjectInfo, raw: bytes) -> dict[str, Any]:
    try:
        content = json.loads(decode_text(raw, info.url))
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{info.url} is not valid JSON ({error}): mend or remove it") from None
    return content if isinstance(content, dict) else {}


def stated_counts(job: Indexing, shards: ObjectTable) -> tuple[list[int | None], str]:
    """Each shard's count where it is stated, and what states them."""
    if "samples_per_shard" in job.options:
        # The last shard takes what was left over, so only reading it tells.
        return [job.options["samples_per_shard"]] * (len(shards) - 1) + [None], "samples_per_shard"
    raws = job.heads(job.side_files, _MAX_FILE_BYTES)
    files = {info.url: _parsed(info, raw) for info, raw in zip(job.side_files, raws, strict=True)}
    has_sizes = any(url.endswith("/sizes.json") for url in files)
    counts: list[int | None] = []
    for shard in shards.urls:
        url, name = (_sizes_url(shard), shard.rpartition("/")[2]) if has_sizes else (_stats_url(shard), "successes")
        count = files.get(url, {}).get(name)
        if count is not None and (type(count) is not int or not 0 <= count < 1 << 40):
            raise DatasetError(f"{url} gives {count!r} for {name}, which is not a count of samples: mend or remove it")
        counts.append(count or None)  # a shard said to be empty would never be read, and so never checked
    return counts, "sizes.json" if has_sizes else "its _stats.json"
