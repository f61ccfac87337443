"""What replies mean, as far as all HTTP stores agree."""

import contextlib
import re
import time
from collections.abc import Sequence
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz

import msgspec

from tiercache._base.objects import ObjectInfo
from tiercache._origins.base import ServerError, ThrottledError, TransientError, changed
from tiercache._origins.connection import Exchange
from tiercache.errors import AccessError, DatasetError, NotFoundError, StoreError

# These may come with a 400 or a 403. They are those that botocore retries, and the reasons that Google gives.
_THROTTLING_CODES = re.compile(
    r"Throttl|SlowDown|TooManyRequests|ProvisionedThroughputExceeded|PriorRequestNotComplete"
    r"|(Request|Bandwidth|[rR]ate)LimitExceeded|LimitExceededException"
)
_FAULT_CODES = {"RequestTimeout", "RequestTimeoutException", "InternalError"}


class RangeCheck(msgspec.Struct, array_like=True, tag=True):
    """A range of one version, as an exchange's `accept`. It is plain data, so that a fetch worker can apply it.

    Each store's subclass first refuses the replies that are of another version.
    """

    info: ObjectInfo
    offset: int
    length: int

    def __call__(self, reply: Exchange) -> int | None:
        """Return where the range starts in a reply's body, or None if the reply is not the object."""
        info, offset, length = self.info, self.offset, self.length
        if reply.status == 206:
            span, _, size = reply.header(b"content-range").partition("/")
            if size.isdecimal() and int(size) != info.size:
                raise changed(info.url)
            if span != f"bytes {offset}-{offset + length - 1}":
                raise TransientError(f"asked for bytes {offset}-{offset + length - 1}, got {span!r}")
            declared, skip_bytes = length, 0
        elif reply.status == 200:  # the server ignored the range
            declared, skip_bytes = info.size, offset
        else:
            return None
        if int(reply.headers.get(b"content-length", declared)) != declared:
            raise TransientError(f"expected {declared} bytes, got {reply.header(b'content-length')}")
        return skip_bytes


def byte_range(offset: int, into: Sequence[memoryview]) -> tuple[str, int]:
    """Return the value of a Range header, and its length."""
    length = sum(map(len, into))
    return f"bytes={offset}-{offset + length - 1}", length


def object_size(reply: Exchange) -> int | None:
    """Return the whole object's size, if the reply gives it."""
    whole = reply.status == 200
    size = reply.header(b"content-length") if whole else reply.header(b"content-range").rpartition("/")[2]
    return int(size) if size.isdecimal() and reply.status in (200, 206, 416) else None


def first_byte() -> Exchange:
    """Return an exchange that takes one byte of an object at most, however much the server sends."""

    def accept(reply: Exchange) -> int | None:
        return 0 if reply.status in (200, 206) and object_size(reply) != 0 else None

    return Exchange([memoryview(bytearray(1))], accept)


def header_version(info: ObjectInfo) -> str:
    """Return a version that is safe in a header. It may come from a manifest, which anyone can have written."""
    if not info.version.isprintable():
        raise DatasetError(f"the version of {info.url} is damaged: index the data again")
    return info.version


def bare_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def transcoded(url: str) -> StoreError:
    return StoreError(
        f"{url} did not arrive in the encoding that it is stored in: set its Cache-Control to no-transform"
    )


def refuse_transcoded(reply: Exchange, url: str) -> None:
    """Raise if Google's front end has decompressed the object on the way, since offsets would then be wrong."""
    stored = reply.headers.get(b"x-goog-stored-content-encoding")
    if stored and reply.status < 300 and stored != reply.headers.get(b"content-encoding", b"identity"):
        raise transcoded(url)


def http_time(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if fields := parsedate_tz(text):
            return mktime_tz(fields)
    return None


def iso_time(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return None


def last_modified(reply: Exchange) -> float | None:
    return http_time(reply.header(b"last-modified"))


def retry_after_seconds(reply: Exchange) -> float:
    """Return how long a reply asks us to wait, or 0. A date is taken by the server's own clock where it gives that."""
    text = reply.header(b"retry-after")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    if until := http_time(text):
        return max(0.0, until - (http_time(reply.header(b"date")) or time.time()))
    # The Hugging Face Hub says only this: no requests remain, and its window ends in so many seconds.
    window = re.search(r";\s*r=0\s*;\s*t=([0-9]+)", reply.header(b"ratelimit"))
    return float(window[1]) if window else 0.0


def failure(
    reply: Exchange, host: str, url: str, listing: bool, code: str, denied: str, detail: str = ""
) -> StoreError:
    """Return the error for a reply. `code` and `detail` are the store's own words; `denied` is the remedy for a 403."""
    status = reply.status
    answer = f"{status} {code}".strip()
    is_fault = status == 408 or (status >= 500 and status not in (501, 505)) or code in _FAULT_CODES
    wait_seconds = retry_after_seconds(reply)
    if status in (429, 503) or _THROTTLING_CODES.search(code) or (is_fault and wait_seconds):
        return ThrottledError(f"{host} answered {answer}", wait_seconds)
    if is_fault:
        return ServerError(f"{host} answered {answer}")
    if status in (412, 416):
        return changed(url)
    if code in ("NoSuchBucket", "ContainerNotFound") or (status == 404 and listing):
        return NotFoundError(f"the bucket of {url} does not exist at {host}: check its name and the endpoint")
    if status == 404:
        return NotFoundError(f"{url} does not exist at {host}: check the bucket and the key")
    if status in (401, 403) or code == "PublicAccessNotPermitted":
        return AccessError(f"access to {url} was denied ({answer}): {denied}")
    if status == 407:
        return AccessError(f"the proxy for {url} wants a login: put user:password@ in the proxy's URL")
    return StoreError(f"{host} answered {answer} for {url}: {detail or 'check the URL and the endpoint'}")
