"""Both versions of ListObjects."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import quote_plus

from tiercache._base.objects import PageQuery
from tiercache._gateway.buckets import Bucket, etag_of, storage_class_of
from tiercache._gateway.documents import S3Error, document, elements, groups, timestamp
from tiercache._gateway.reading import Entries, Reads

_PAGE_KEYS = 1000


def _invalid(name: str, value: str) -> S3Error:
    return S3Error(400, "InvalidArgument", f"The {name} provided is incorrect.", ArgumentName=name, ArgumentValue=value)


def _token_in(text: str) -> str:
    try:
        return base64.b64decode(text, b"-_", validate=True).decode()
    except ValueError:
        raise _invalid("continuation-token", text) from None


async def _page(reads: Reads, bucket: Bucket, asked: PageQuery) -> Entries:
    """Return the first page that has an entry, since clients go on from a page's last entry or stop at an empty one."""
    while True:
        objects, folders, token = await reads.browse(asked)
        objects = [entry for entry in objects if entry[0].url != bucket.prefix]  # its folder marker would have no key
        folders = [url for url in folders if url > asked.after]
        if objects or folders or token is None or token == asked.token:
            return objects, folders, token
        asked = asked._replace(token=token)


async def list_objects(reads: Reads, bucket: Bucket, query: Mapping[str, str]) -> bytes:
    """Return the document with one page of a listing."""
    for name, pattern in (("max-keys", "[0-9]{1,10}"), ("encoding-type", "url"), ("list-type", "[12]")):
        if name in query and not re.fullmatch(pattern, query[name]):
            raise _invalid(name, query[name])
    is_second, max_keys = query.get("list-type") == "2", int(query.get("max-keys", _PAGE_KEYS))
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    after = query.get("start-after" if is_second else "marker", "")
    given = query.get("continuation-token") if is_second else None
    limit = max(1, min(max_keys, _PAGE_KEYS))
    asked = PageQuery(bucket.url_of(prefix), delimiter, after and bucket.prefix + after, _token_in(given or ""), limit)
    objects, folders, token = await _page(reads, bucket, asked)
    if not max_keys:
        objects, folders, token = [], [], None

    def shown(text: str) -> str:
        return quote_plus(text, "/") if "encoding-type" in query else text

    head: dict[str, object] = {"Name": bucket.name, "Prefix": shown(prefix)}
    if is_second:
        head |= {
            "StartAfter": shown(after) or None,
            "ContinuationToken": given,
            "NextContinuationToken": token and base64.urlsafe_b64encode(token.encode()).decode(),
            "KeyCount": len(objects) + len(folders),
        }
    else:
        last = max([*(info.url for info, _ in objects[-1:]), *folders[-1:]], default="")
        head |= {"Marker": shown(after), "NextMarker": token and shown(bucket.key_of(last))}
    head |= {
        "MaxKeys": max_keys,
        "Delimiter": shown(delimiter) or None,
        "EncodingType": query.get("encoding-type"),
        "IsTruncated": "true" if token else "false",
    }
    contents = (
        {
            "Key": shown(bucket.key_of(info.url)),
            "LastModified": timestamp(modified_at),
            "ETag": etag_of(info),
            "Size": info.size,
            "StorageClass": storage_class_of(info),
        }
        for info, modified_at in objects
    )
    prefixes = ({"Prefix": shown(bucket.key_of(url))} for url in folders)
    return document(
        "ListBucketResult", elements(head) + groups("Contents", contents) + groups("CommonPrefixes", prefixes)
    )
