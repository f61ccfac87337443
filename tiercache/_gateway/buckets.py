"""Which URL a bucket's key stands for, and how its objects are described. No I/O."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from tiercache._base.objects import ObjectInfo
from tiercache._base.urls import is_web, split_url, without_query
from tiercache._client.wanted import checked_url
from tiercache._gateway.documents import S3Error
from tiercache.errors import ConfigError

_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)
_S3 = ("s3://", "s3a://")
_LONGEST_KEY_BYTES = 1024


class Bucket(NamedTuple):
    name: str
    prefix: str
    """The URL that its keys are appended to, which ends in a slash."""

    def url_of(self, key: str) -> str:
        if len(key.encode()) > _LONGEST_KEY_BYTES:
            raise S3Error(400, "KeyTooLongError", "Your key is too long.")
        is_whole = not (split_url(self.prefix)[1] or self.prefix.startswith("file://"))
        if not is_whole and ".." in re.split(r"[/\\]", key):  # a filesystem or a server would follow it upwards
            raise S3Error(403, "AccessDenied", f"A key with a .. segment could lead out of the bucket {self.name}.")
        return self.prefix + (quote(key) if is_web(self.prefix) else key)

    def key_of(self, url: str) -> str:
        return url[len(self.prefix) :]


class Buckets:
    """The buckets that were named, as `NAME=URL`. Any other name is that of a bucket in S3."""

    def __init__(self, named: Iterable[str] = ()) -> None:
        self.named: dict[str, Bucket] = {}
        for text in named:
            name, _, place = text.partition("=")
            if not (_NAME.fullmatch(name) and place):
                raise ConfigError(f"--bucket cannot be {text!r}: write it like photos=gs://bucket/prefix/")
            if name in self.named:
                raise ConfigError(f"--bucket names {name} twice: give each URL a name of its own")
            if (url := checked_url(place)) != without_query(url):
                raise ConfigError(f"the URL of --bucket {name} has a query, which no key can follow: remove it")
            if url.startswith("file://") and not os.path.isdir(url.removeprefix("file://")):
                raise ConfigError(f"--bucket {name} names {place}, which is not a folder: check the path")
            self.named[name] = Bucket(name, url if url.endswith("/") else f"{url}/")

    def find(self, name: str) -> Bucket:
        if not _NAME.fullmatch(name):
            raise S3Error(400, "InvalidBucketName", "The specified bucket is not valid.", BucketName=name)
        return self.named.get(name) or Bucket(name, f"s3://{name}/")


def etag_of(info: ObjectInfo) -> str:
    """Return S3's own ETag. Another store's version is shown as a multipart one, which no client takes for an MD5."""
    if info.url.startswith(_S3) and info.version:
        return f'"{info.version}"'
    return f'"{xxhash.xxh3_128_hexdigest(f"{info.size} {info.version}".encode())}-1"'


def storage_class_of(info: ObjectInfo) -> str:
    """Return a class that S3's clients know."""
    return info.storage_class if info.url.startswith(_S3) else "STANDARD"
