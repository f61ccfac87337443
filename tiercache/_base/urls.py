"""Object URLs. Keys are literal: nothing here unquotes or normalises one."""

import os
import re

from tiercache.errors import ConfigError

_URL = re.compile(r"([a-z][a-z0-9+.-]*://[^/]*)/?(.*)", re.DOTALL)


def split_url(url: str) -> tuple[str, str]:
    """Split a URL into its root, such as `s3://bucket`, and its key."""
    match = _URL.fullmatch(url)
    if match is None:
        raise ConfigError(f"{url!r} is not an object URL: write it like s3://bucket/key")
    return match[1], match[2]


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_query(url: str) -> str:
    """Return an HTTP URL without its query, which may be a signature. In other stores, `?` is part of the key."""
    return url.partition("?")[0] if is_web(url) else url


def as_url(text: str) -> str:
    """Return a URL unchanged, and a path as a `file://` URL. A slash at the end is kept."""
    if is_url(text):
        return text
    path = os.path.abspath(os.path.expanduser(text))
    return f"file://{path}{'/' if text.endswith('/') and path != '/' else ''}"


def shared_start(first: str, last: str) -> str:
    differences = (at for at, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1])
    return first[: next(differences, len(last))]


def common_folder(first: str, last: str) -> str:
    """Return the longest prefix of both URLs that ends in a slash."""
    return folder_of(shared_start(first, last))


def dataset_name(first: str, last: str) -> str:
    """Return the name by which eviction knows a dataset: the common prefix of its first and last URL.

    It tells `train-*.tar` from `val-*.tar` in one folder, but not two ranges of numbered shards.
    """
    shared = shared_start(first, last).partition("?")[0]
    return max(shared if first == last else shared.rstrip("0123456789"), split_url(first)[0] + "/", key=len)


def folder_of(name: str) -> str:
    """Return the folder of a dataset's name, under which the ledger and the dashboard show that dataset."""
    return name[: name.rfind("/") + 1]
