"""The status, the headers and the range with which S3 answers GetObject and HeadObject. No I/O."""

import functools
import re
from collections.abc import Mapping
from email.utils import formatdate
from typing import NamedTuple

from aiohttp import web

from tiercache._base.objects import ObjectInfo
from tiercache._gateway.buckets import etag_of, storage_class_of
from tiercache._gateway.documents import S3Error

_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})")
_OVERRIDES = {
    f"response-{name.lower()}": name
    for name in (
        *("Cache-Control", "Content-Disposition", "Content-Encoding"),
        *("Content-Language", "Content-Type", "Expires"),
    )
}


class Answer(NamedTuple):
    """An answer whose body is the object's bytes from `start` up to `end`."""

    status: int
    headers: dict[str, str]
    start: int
    end: int


@functools.lru_cache(4096)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)


def _matches(tags: str, etag: str) -> bool:
    return any(tag.strip().removeprefix("W/").strip('"') in ("*", etag[1:-1]) for tag in tags.split(","))


def _is_wanted(request: web.BaseRequest, etag: str, second: int) -> bool:
    """Say whether the client lacks this version, or raise if it insists on another. An ETag overrules a date."""
    if (tags := request.headers.get("If-Match")) is not None:
        failed = None if _matches(tags, etag) else "If-Match"
    else:
        failed = "If-Unmodified-Since" if (at := request.if_unmodified_since) and second > at.timestamp() else None
    if failed:
        message = "At least one of the pre-conditions you specified did not hold"
        raise S3Error(412, "PreconditionFailed", message, Condition=failed)
    if (tags := request.headers.get("If-None-Match")) is not None:
        return not _matches(tags, etag)
    return not ((at := request.if_modified_since) and second <= at.timestamp())


def _range(text: str, size: int) -> tuple[int, int] | None:
    """Return a range's start and end, or None for a header that S3 ignores, such as one with several ranges."""
    first, last = match.groups() if (match := _RANGE.fullmatch(text)) else ("", "")
    if not (first or last) or (first and last and int(first) > int(last)) or (not (first or size) and int(last)):
        return None
    start = int(first) if first else max(0, size - int(last))
    if start >= size:
        message = "The requested range is not satisfiable"
        error = S3Error(416, "InvalidRange", message, RangeRequested=text, ActualObjectSize=size)
        error.headers["Content-Range"] = f"bytes */{size}"
        raise error
    return start, min(size, int(last) + 1) if first and last else size


def answer(request: web.BaseRequest, query: Mapping[str, str], info: ObjectInfo, modified_at: float) -> Answer:
    etag, date = etag_of(info), _http_date(int(modified_at))
    headers = {"ETag": etag, "Last-Modified": date}
    if not _is_wanted(request, etag, int(modified_at)):
        return Answer(304, headers, 0, 0)
    headers |= {"Accept-Ranges": "bytes", "Content-Type": "binary/octet-stream"}
    if (storage_class := storage_class_of(info)) != "STANDARD":
        headers["x-amz-storage-class"] = storage_class
    for name in query.keys() & _OVERRIDES:
        if not query[name].isprintable():
            raise S3Error(400, "InvalidArgument", "A header cannot have a control character.", ArgumentName=name)
        headers[_OVERRIDES[name]] = query[name]
    wanted = request.headers.get("Range", "") if request.headers.get("If-Range", etag) in (etag, date) else ""
    if "partNumber" in query:
        if query["partNumber"] != "1" or ("-" in etag and not etag.endswith('-1"')):
            raise S3Error(501, "NotImplemented", "The tiercache gateway does not know an upload's parts: use a Range.")
        wanted = "bytes=0-" if info.size else ""
    span = _range(wanted, info.size)
    start, end = span or (0, info.size)
    headers["Content-Length"] = str(end - start)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{info.size}"
    return Answer(206 if span else 200, headers, start, end)
