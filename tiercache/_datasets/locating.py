"""Finding what a request's URLs mean: some objects, or a saved manifest."""

import os

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects, find, is_named_like_a_manifest, local_path
from tiercache._datasets import saving, splits
from tiercache._datasets.request import OpenRequest
from tiercache._formats import detection
from tiercache.errors import ConfigError, NotFoundError, StoreError


@signatures.hiding()
def locate(cache: Cache, request: OpenRequest, missing: list[StoreError] | None = None) -> FoundObjects | ArrayFile:
    """The objects that the URLs mean, or the manifest that they name. `missing` is as `find` has it."""
    with cache.client.opening():
        found = _locate_all(cache, request, missing)
        if request.split and isinstance(found, FoundObjects):
            return splits.chosen(found, request.likely_format, request.split, request.classes)
        return found


def _locate_all(cache: Cache, request: OpenRequest, missing: list[StoreError] | None) -> FoundObjects | ArrayFile:
    url = request.urls[0]
    if len(request.urls) > 1:
        if manifests := [url for url in request.urls if url.endswith(".tiercache")]:
            raise ConfigError(f"{manifests[0]} is a manifest: open each by itself, and join them with tiercache.mix")
        return find(cache, request.urls, missing)
    path, is_data = local_path(url), detection.is_named_like_data(url)
    is_expected = request.names_no_format and is_named_like_a_manifest(url)
    if path and os.path.isfile(path):
        return saving.read_local_manifest(path, is_expected, request.names_no_format) or find(cache, [url])
    if path and not (os.path.exists(path) or os.path.exists(path + ".idx")) and not {*"*?[{"} & {*path}:
        raise NotFoundError(f"there is no data or manifest at {path}: check the path, or write a URL like s3://bucket/")
    found = find(cache, [url], missing, lists_first=bool(request.files) and is_data)
    if found.named != {url} or is_data:
        return found
    return saving.read_stored_manifest(cache, found.objects[0], is_expected) or found
