"""What S3's replies mean: objects, listings and errors."""

import re
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from tiercache._base.objects import dated
from tiercache._origins.base import Page, changed
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import RangeCheck, bare_etag, failure, iso_time, transcoded
from tiercache.errors import AccessError, StoreError

STALE_KEYS = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch", "TokenRefreshRequired"}
_ADVICE = {
    "InvalidObjectState": "it is archived: restore it first",
    "RequestTimeTooSkewed": "this machine's clock is over 15 minutes off: set it right",
    **dict.fromkeys(STALE_KEYS, "the credentials are wrong or have expired: renew them"),
}


def error_field(reply: Exchange, name: str) -> str:
    match = re.search(f"<{name}>([^<]*)<".encode(), reply.body)
    return match[1].decode(errors="replace") if match else ""


def region_of(reply: Exchange) -> str:
    """The bucket's region, if the reply names it."""
    return reply.header(b"x-amz-bucket-region") or error_field(reply, "Region")


def s3_failure(reply: Exchange, host: str, url: str, is_listing: bool, denied: str) -> StoreError:
    """The error for a reply. `denied` is the remedy for a 403 that has no better one."""
    code = error_field(reply, "Code")
    denied = _ADVICE.get(code, denied)
    if code in STALE_KEYS:
        return AccessError(f"access to {url} was denied ({reply.status} {code}): {denied}")
    detail = error_field(reply, "Message") or "check the URL, the endpoint, the region and the credentials"
    return failure(reply, host, url, is_listing, code, denied, detail)


class S3RangeCheck(RangeCheck):
    def __call__(self, reply: Exchange) -> int | None:
        info = self.info
        etag = reply.header(b"etag")
        if reply.status < 300 and etag and info.version and bare_etag(etag) != info.version:
            raise changed(info.url)  # the store ignored If-Match
        if reply.status == 200 and b"content-length" not in reply.headers and not etag.startswith('"'):
            raise transcoded(info.url)  # R2 and Google inflate gzip objects, with a weak ETag and no length
        return RangeCheck.__call__(self, reply)


def parse_page(body: bytes, root: str, default_class: str) -> Page:
    """Parse a page of ListObjectsV2. Raise ValueError or ElementTree.ParseError for any other body."""
    page = ElementTree.fromstring(body)
    space, _, name = page.tag.rpartition("}")
    space += "}" if space else ""
    if name != "ListBucketResult":
        raise ValueError(f"its root is <{name}>")
    decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str
    key, size, etag, kind, time = (space + name for name in ("Key", "Size", "ETag", "StorageClass", "LastModified"))
    objects = [
        dated(
            f"{root}/{decode(entry.findtext(key, ''))}",
            int(entry.findtext(size, "")),
            bare_etag(entry.findtext(etag, "")),
            entry.findtext(kind) or default_class,
            iso_time(entry.findtext(time, "")),
        )
        for entry in page.iterfind(f"{space}Contents")
    ]
    token = page.findtext(f"{space}NextContinuationToken") or None
    truncated = page.findtext(f"{space}IsTruncated", "").lower() == "true"
    if truncated and not token:
        raise ValueError("it is cut short and has no continuation token")
    folders = [f"{root}/{decode(name.text or '')}" for name in page.iterfind(f"{space}CommonPrefixes/{space}Prefix")]
    return Page(objects, token if truncated else None, folders)
