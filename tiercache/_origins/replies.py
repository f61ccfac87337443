"""What replies mean, as far as all HTTP stores agree."""

from collections.abc import Sequence

import msgspec

from tiercache._base.objects import ObjectInfo
from tiercache._origins.base import TransientError, changed
from tiercache._origins.connection import Exchange
from tiercache.errors import AccessError, DatasetError, NotFoundError, StoreError


class Wanted(msgspec.Struct, array_like=True, tag=True):
    """A range of one version, as an exchange's `accept`. It is plain data, so that a fetch worker can apply it.

    Each store's subclass first refuses the replies that are of another version.
    """

    info: ObjectInfo
    offset: int
    length: int

    def __call__(self, reply: Exchange) -> int | None:
        """Where the range starts in a reply's body, or None if the reply is not the object."""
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
    """The value of a Range header, and its length."""
    length = sum(map(len, into))
    return f"bytes={offset}-{offset + length - 1}", length


def header_version(info: ObjectInfo) -> str:
    """The version, for use in a request. It may have come from a manifest, which anyone can have written."""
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
    """Google's front ends can inflate an object on the way, and then no offset means anything."""
    stored = reply.headers.get(b"x-goog-stored-content-encoding")
    if stored and reply.status < 300 and stored != reply.headers.get(b"content-encoding", b"identity"):
        raise transcoded(url)


def failure(status: int, host: str, url: str, listing: bool, code: str, denied: str, detail: str = "") -> StoreError:
    """The error for a status. `code` and `detail` are the store's own words; `denied` is the remedy for a 403."""
    answer = f"{status} {code}".strip()
    if status in (408, 429) or (status >= 500 and status not in (501, 505)):
        return TransientError(f"{host} answered {answer}")
    if status in (412, 416):
        return changed(url)
    if code in ("NoSuchBucket", "ContainerNotFound") or (status == 404 and listing):
        return NotFoundError(f"the bucket of {url} does not exist at {host}: check its name and the endpoint")
    if status == 404:
        return NotFoundError(f"{url} does not exist at {host}: check the bucket and the key")
    if status in (401, 403):
        return AccessError(f"access to {url} was denied ({answer}): {denied}")
    if status == 407:
        return AccessError(f"the proxy for {url} wants a login: put user:password@ in the proxy's URL")
    return StoreError(f"{host} answered {answer} for {url}: {detail or 'check the URL and the endpoint'}")
