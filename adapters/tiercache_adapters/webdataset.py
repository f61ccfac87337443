"""tiercache for WebDataset: its own streaming pipeline, with shards read through the cache and no index."""

import functools
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tiercache import Cache, ConfigError, NotFoundError
from tiercache._base.extras import require
from tiercache._base.units import MIB
from tiercache._base.urls import as_url
from tiercache._client.finding import find
from tiercache._formats import registry

if TYPE_CHECKING:
    import webdataset
else:
    webdataset = require("webdataset", "webdataset")

__all__ = ["WebDataset", "tarfile_to_samples"]

_BUFFER_BYTES = 16 * MIB  # tarfile reads 10 KiB at a time, and each refill waits about a millisecond for the daemon

Handler = Callable[[Exception], bool]


@dataclass
class _Opener:
    """The stage that turns shards' URLs into streams. It carries its cache, so spawned workers need no set-up."""

    cache: Cache
    handler: Handler

    def __call__(self, shards: Iterable[str | dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for shard in shards:
            source = {"url": shard} if isinstance(shard, str) else shard
            try:
                file = self.cache.open(source["url"]).detach()
            except Exception as error:
                if self.handler(error):
                    continue
                return
            with io.BufferedReader(file, _BUFFER_BYTES) as stream:
                yield source | {"stream": stream}


def _shards_under(prefix: str, cache: Cache) -> list[str]:
    """List the tar shards, also those whose compression WebDataset may not know, so that none is lost silently."""
    found = find(cache, [as_url(prefix)])
    urls = list(found.where(lambda key: registry.by_name(key) == "webdataset").urls)
    if not urls:
        raise NotFoundError(f"there are no tar shards at {prefix}: check the prefix, or name the shards")
    return urls


class WebDataset(webdataset.WebDataset):  # type: ignore[misc]
    """A `webdataset.WebDataset` that reads its shards through `cache`, or by default through the node's cache.

    `urls` may also be a prefix that ends in a slash. Other `arguments` and `options` are WebDataset's own.
    """

    def __init__(self, urls: Any, *arguments: Any, cache: Cache | None = None, **options: Any) -> None:
        if options.get("cache_dir") is not None:
            raise ConfigError("tiercache takes the place of WebDataset's cache_dir: leave it out, or set TIERCACHE_DIR")
        cache = cache or Cache({})
        is_prefix = isinstance(urls, str) and urls.endswith("/")
        super().__init__(_shards_under(urls, cache) if is_prefix else urls, *arguments, **options)
        openers = webdataset.cache.StreamingOpen, webdataset.cache.FileCache
        (place,) = (place for place, stage in enumerate(self.pipeline) if isinstance(stage, openers))
        self.pipeline[place] = _Opener(cache, self.pipeline[place].handler)


def _samples(shards: Iterable[Any], opener: _Opener, **options: Any) -> Any:
    files = webdataset.tariterators.tar_file_expander(opener(shards), handler=opener.handler, **options)
    return webdataset.tariterators.group_by_keys(files, handler=opener.handler)


def tarfile_to_samples(
    handler: Handler = webdataset.reraise_exception, *, cache: Cache | None = None, **options: Any
) -> Callable[[Iterable[Any]], Iterator[dict[str, Any]]]:
    """Return a `DataPipeline` stage that reads shards through `cache`, or by default through the node's cache.

    It replaces `webdataset.tarfile_to_samples`, and takes its `handler` and its `options`, such as `select_files`.
    """
    return functools.partial(_samples, opener=_Opener(cache or Cache({}), handler), **options)
