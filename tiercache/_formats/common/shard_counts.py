"""Sample counts that are known without reading the shards."""

import json
from typing import Any

from tiercache._base.arguments import whole_number
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.units import MIB
from tiercache._formats.base import Indexing
from tiercache._formats.reading.compression import without_extension
from tiercache.errors import DatasetError

_MAX_FILE_BYTES = 64 * MIB


def _sizes_url(shard: str) -> str:
    return shard[: shard.rfind("/") + 1] + "sizes.json"


def _stats_url(shard: str) -> str:
    return without_extension(shard).rpartition(".")[0] + "_stats.json"


def checked_option(options: dict[str, Any]) -> dict[str, Any]:
    """Return `samples_per_shard` alone, if it is among the options."""
    return {name: whole_number(value, name, 1) for name, value in options.items() if name == "samples_per_shard"}


def miscounted(url: str, found: int, stated: int, source: str) -> DatasetError:
    return DatasetError(
        f"{url} has {found} samples, but {source} says {stated}: correct the count, "
        "or save the true ones with `tiercache index`"
    )


def check(job: Indexing, url: str, found: int, stated: int | None, source: str) -> None:
    """Raise unless a shard has its stated count. The last shard may have fewer than `samples_per_shard`."""
    expected = stated or min(found, job.options.get("samples_per_shard", found))
    if found != expected:
        raise miscounted(url, found, expected, source)


def count_files(job: Indexing, shards: ObjectTable) -> list[ObjectInfo]:
    """The `sizes.json` of each folder, and img2dataset's `_stats.json` beside each shard of the other folders."""
    sizes = job.beside(list(dict.fromkeys(map(_sizes_url, shards.urls))), search=len(shards) > 1)
    known = {info.url for info in sizes}
    stats = dict.fromkeys(_stats_url(shard) for shard in shards.urls if _sizes_url(shard) not in known)
    return sizes + job.beside(list(stats), search=len(stats) > 1)


def _parsed(url: str, raw: bytes) -> dict[str, Any]:
    try:
        content = json.loads(raw)  # which knows UTF-16 and byte order marks
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{url} is not valid JSON ({error}): mend or remove it") from None
    return content if isinstance(content, dict) else {}


def stated_counts(job: Indexing, shards: ObjectTable) -> tuple[list[int | None], str]:
    """Each shard's count where it is stated, and what states them."""
    if "samples_per_shard" in job.options:
        # The last shard takes what was left over, so only reading it tells.
        return [job.options["samples_per_shard"]] * (len(shards) - 1) + [None], "samples_per_shard"
    texts = job.heads([info for info in job.side_files if info.url.endswith(".json")], _MAX_FILE_BYTES)
    files = {url: _parsed(url, raw) for url, raw in texts.items()}
    counts: list[int | None] = []
    sources = set()
    for shard in shards.urls:
        has_sizes = _sizes_url(shard) in files
        url, name = (_sizes_url(shard), shard.rpartition("/")[2]) if has_sizes else (_stats_url(shard), "successes")
        count = files.get(url, {}).get(name)
        if (isinstance(count, str) and count.isdecimal()) or (isinstance(count, float) and count.is_integer()):
            count = int(count)
        if count is not None and (type(count) is not int or not 0 <= count < 1 << 40):
            raise DatasetError(f"{url} gives {count!r} for {name}, which is not a count of samples: mend or remove it")
        counts.append(count or None)  # a shard said to be empty would never be read, and so never checked
        if count:
            sources.add("sizes.json" if has_sizes else "its _stats.json")
    return counts, " or ".join(sorted(sources))
