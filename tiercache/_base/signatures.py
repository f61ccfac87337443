"""Keeping the secrets in signed HTTP URLs off the disk, and out of logs and pickles.

A URL is signed if its query has a parameter named like a secret. All of that query is then hidden.
"""

import contextlib
import logging
import multiprocessing.context
import re
from collections.abc import Iterator

import xxhash

from tiercache._base.objects import ObjectTable
from tiercache.errors import AccessError, TiercacheError

_MARK = "?<signature>"
_SIGNED = re.compile(
    r"(https?://[^?\n]*?)\?(?:[^\s&]*&)*?"
    r"(?:[\w.-]*(?:signature|token|secret|credential|password|api[_-]?key)|sig|auth|hmac|jwt)=(?:\S*[^\s:,.])?",
    re.IGNORECASE,
)

_pickled: dict[str, str] = {}
"""The signed URLs that this process has left out of pickles, by what stands in for them."""


def hidden(text: str) -> str:
    """Return a URL or a message with each signed query replaced by a placeholder."""
    return _SIGNED.sub(rf"\1{_MARK}", text) if "?" in text else text


def unsigned(url: str) -> str:
    return hidden(url).removesuffix(_MARK)


def first_signed(objects: ObjectTable) -> str | None:
    """Return the first signed URL among the objects, with its signature hidden, or None."""
    for scheme in ("http://", "https://"):
        for url in map(objects.urls.__getitem__, objects.under(scheme)):
            if hidden(url) != url:
                return hidden(url)
    return None


@contextlib.contextmanager
def hiding() -> Iterator[None]:
    """Remove signatures from the message of any `TiercacheError` that the block raises."""
    try:
        yield
    except TiercacheError as error:
        error.args = tuple(hidden(part) if isinstance(part, str) else part for part in error.args)
        raise


def for_pickle(url: str) -> str:
    """Return a placeholder for a signed URL, unless the pickle goes to a process that multiprocessing is starting."""
    if multiprocessing.context.get_spawning_popen() is not None or (stand_in := hidden(url)) == url:
        return url
    stand_in += f" {xxhash.xxh3_128_hexdigest(url.encode(errors='surrogateescape'))}"
    _pickled[stand_in] = url
    return stand_in


def from_pickle(url: str) -> str:
    if _MARK in url and url not in _pickled:
        raise AccessError(
            f"a pickle does not hold the signature of {url.partition(_MARK)[0]}: open the dataset in this process, "
            "or use the store's own URLs, like s3://"
        )
    return _pickled.get(url, url)


def _hide_in(record: logging.LogRecord) -> bool:
    if (message := hidden(record.getMessage())) != record.getMessage():
        record.msg, record.args = message, ()
    return True


logging.getLogger("tiercache").addFilter(_hide_in)
