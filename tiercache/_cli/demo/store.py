"""A small S3 server for the demo: path-style, on loopback, and blind to signatures."""

import asyncio
import functools
import hashlib
import re
import socket
import threading
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple, Self, cast
from urllib.parse import parse_qsl, quote_plus, unquote
from weakref import WeakSet
from xml.sax.saxutils import escape

import httptools
import uvloop

_RANGE = re.compile(rb"bytes=(\d{0,20})-(\d{0,20})")
_TOKEN = re.compile(r"(\d{1,9})-((?:[0-9a-f]{2})*)")  # a page's number, and its first key in hex
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
_XML_TYPE = "Content-Type: application/xml\r\n"


class DemoObject(NamedTuple):
    content: bytes | str  # a str is a file's path, for connections that know how to send one
    size: int
    etag: str
    storage_class: str = "STANDARD"

    @classmethod
    def of(cls, data: bytes, storage_class: str = "STANDARD") -> Self:
        return cls(data, len(data), hashlib.md5(data, usedforsecurity=False).hexdigest(), storage_class)


class Call(NamedTuple):
    operation: str  # "list", or the method in lower case
    bucket: str
    key: str
    query: dict[str, str]
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes


@dataclass(slots=True)
class Reply:
    """An answer whose body is `length` bytes of `content`, from `offset`."""

    status: int
    headers: str = ""
    content: bytes | str = b""
    offset: int = 0
    length: int = 0

    def head(self) -> bytes:
        return f"{_STATUS_LINES[self.status]}{self.headers}Content-Length: {self.length}\r\n\r\n".encode()


def failure(status: int, code: str, message: str, headers: str = "", fields: str = "") -> Reply:
    body = f"{_XML}<Error><Code>{code}</Code><Message>{message}</Message>{fields}</Error>".encode()
    return Reply(status, headers + _XML_TYPE, body, 0, len(body))


class Bucket:
    """Objects by key. Keys are sorted when first listed, so that loading many stays linear."""

    def __init__(self) -> None:
        self.objects: dict[str, DemoObject] = {}
        self._keys: list[str] = []
        self._sorted = True

    def put(self, key: str, stored: DemoObject) -> None:
        if key not in self.objects:
            self._keys.append(key)
            self._sorted = False
        self.objects[key] = stored

    def delete(self, key: str) -> None:
        if self.objects.pop(key, None):
            del self._keys[bisect_left(self._ordered(), key)]

    def _ordered(self) -> list[str]:
        if not self._sorted:
            self._keys.sort()  # code points sort as their UTF-8 bytes do, which is S3's order
            self._sorted = True
        return self._keys

    def page(self, prefix: str, delimiter: str, start: str, limit: int) -> tuple[list[str], list[str], str]:
        """Return keys and common prefixes from `start` on, and the next page's first key ("" if there is none)."""
        keys = self._ordered()
        found: list[str] = []
        folders: list[str] = []
        at = bisect_left(keys, max(prefix, start))
        while at < len(keys) and (key := keys[at]).startswith(prefix):
            if len(found) + len(folders) >= limit:
                return found, folders, key
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                folders.append(key[: cut + len(delimiter)])
                at = bisect_right(keys, folders[-1], at, key=lambda other: other[: len(folders[-1])])
            else:
                found.append(key)
                at += 1
        return found, folders, ""


class Service:
    """What S3 would answer. Does no I/O, and belongs to one thread."""

    def __init__(self) -> None:
        self.buckets: dict[str, Bucket] = {}
        self.clients: WeakSet[asyncio.Transport] = WeakSet()

    def bucket(self, name: str) -> Bucket:
        """Return the named bucket, made if need be."""
        return self.buckets.get(name) or self.buckets.setdefault(name, Bucket())

    def page_size(self, page_number: int) -> int:
        return 1000

    def page(self, bucket: Bucket, call: Call, first: str, limit: int) -> tuple[list[str], list[str], str]:
        """As `Bucket.page`, from the key `first` that a continuation token holds, or else from where `call` says."""
        query = call.query
        start = first or query.get("start-after", "") + "\0"
        return bucket.page(query.get("prefix", ""), query.get("delimiter", ""), start, limit)

    def answer(self, call: Call) -> Reply:
        if call.operation == "put" and call.bucket and not call.key:
            self.bucket(call.bucket)
            return Reply(200)
        bucket = self.buckets.get(call.bucket)
        if bucket is None:
            return failure(404, "NoSuchBucket", "The specified bucket does not exist")
        if call.operation in ("get", "head"):
            return self._read(bucket, call) if call.key else Reply(200)
        if call.operation == "list" and call.query.get("list-type") == "2":
            return self._list(bucket, call)
        if call.operation == "put" and not call.query and b"x-amz-copy-source" not in call.headers:
            stored = DemoObject.of(call.body, call.headers.get(b"x-amz-storage-class", b"STANDARD").decode())
            bucket.put(call.key, stored)
            return Reply(200, f'ETag: "{stored.etag}"\r\n')
        if call.operation == "delete" and call.key:
            bucket.delete(call.key)
            return Reply(204)
        return failure(501, "NotImplemented", "This store does not implement that request")

    def _read(self, bucket: Bucket, call: Call) -> Reply:
        if call.key not in bucket.objects:
            return failure(404, "NoSuchKey", "The specified key does not exist.")
        content, size, etag, storage_class = bucket.objects[call.key]
        if call.headers.get(b"if-match", b"*").strip(b'"') not in (b"*", etag.encode()):
            return failure(412, "PreconditionFailed", "The object does not match If-Match")
        headers = f'ETag: "{etag}"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
        if storage_class != "STANDARD":
            if call.operation == "get" and storage_class in ("GLACIER", "DEEP_ARCHIVE"):
                return failure(403, "InvalidObjectState", "The object is archived")
            headers += f"x-amz-storage-class: {storage_class}\r\n"
        match = _RANGE.fullmatch(call.headers.get(b"range", b""))
        first, last = match.groups() if match else (b"", b"")
        if not (first or last) or (first and last and int(first) > int(last)):
            return Reply(200, headers, content, 0, size)  # as S3 does, ignore a malformed range
        start = int(first) if first else max(size - int(last), 0)
        end = min(int(last) + 1, size) if first and last else size
        if start >= size:
            headers = f"Content-Range: bytes */{size}\r\n"
            return failure(416, "InvalidRange", "The requested range is not satisfiable", headers)
        headers += f"Content-Range: bytes {start}-{end - 1}/{size}\r\n"
        return Reply(206, headers, content, start, end - start)

    def _list(self, bucket: Bucket, call: Call) -> Reply:
        query = call.query
        prefix, max_keys = query.get("prefix", ""), query.get("max-keys", "1000")
        token = _TOKEN.fullmatch(query.get("continuation-token", "0-"))
        if not token or not max_keys.isdecimal():
            return failure(400, "InvalidArgument", "The continuation token or max-keys is not valid")
        limit = min(int(max_keys), self.page_size(int(token[1])))
        keys, folders, following = self.page(bucket, call, bytes.fromhex(token[2]).decode(errors="replace"), limit)
        encoded = query.get("encoding-type") == "url"
        text = functools.partial(quote_plus, safe="/") if encoded else escape
        parts = [
            f'{_XML}<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<Name>{escape(call.bucket)}</Name><Prefix>{text(prefix)}</Prefix><MaxKeys>{max_keys}</MaxKeys>"
            f"<KeyCount>{len(keys) + len(folders)}</KeyCount>"
            f"<IsTruncated>{'true' if following else 'false'}</IsTruncated>",
            "<EncodingType>url</EncodingType>" if encoded else "",
        ]
        if following:
            next_token = f"{int(token[1]) + 1}-{following.encode().hex()}"
            parts.append(f"<NextContinuationToken>{next_token}</NextContinuationToken>")
        for key in keys:
            _, size, etag, storage_class = bucket.objects[key]
            parts.append(
                f"<Contents><Key>{text(key)}</Key><LastModified>2024-01-01T00:00:00.000Z</LastModified>"
                f'<ETag>"{etag}"</ETag><Size>{size}</Size><StorageClass>{storage_class}</StorageClass>'
                "</Contents>"
            )
        parts += (f"<CommonPrefixes><Prefix>{text(name)}</Prefix></CommonPrefixes>" for name in folders)
        body = "".join([*parts, "</ListBucketResult>"]).encode()
        return Reply(200, _XML_TYPE, body, 0, len(body))


class StoreConnection(asyncio.Protocol):
    """Parses one client's requests and hands each to `respond`. Malformed HTTP ends the connection."""

    def __init__(self, service: Service, latency_seconds: float = 0) -> None:
        self._service, self._latency_seconds = service, latency_seconds
        self._parser = httptools.HttpRequestParser(self)
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.loop = asyncio.get_running_loop()
        self._service.clients.add(self.transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise  # the fault is ours, so let the loop report it
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if b"expect" in self._headers:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        # Split by hand, since URL parsers tidy away the `//` and `..` that keys may hold.
        path, _, query = self._target.decode(errors="replace").partition("?")
        bucket, _, key = path[1:].partition("/")
        method = self._parser.get_method().decode().lower()
        operation = "list" if method == "get" and not key else method
        fields = dict(parse_qsl(query, keep_blank_values=True)) if query else {}
        call = Call(operation, bucket, unquote(key), fields, self._headers, b"".join(self._body))
        self.respond(call, self._parser.should_keep_alive())

    def respond(self, call: Call, keep_alive: bool) -> None:
        reply = self._service.answer(call)
        self.loop.call_later(self._latency_seconds, self._write, reply, call.operation != "head", keep_alive)

    def _write(self, reply: Reply, with_body: bool, keep_alive: bool) -> None:
        if self.transport.is_closing():
            return
        assert isinstance(reply.content, bytes)
        body = memoryview(reply.content)[reply.offset : reply.offset + reply.length]
        self.transport.writelines([reply.head(), body if with_body else b""])
        if not keep_alive:
            self.transport.close()


class EmbeddedStore:
    """A store on a background thread, which answers at `endpoint` for the length of a `with` block."""

    endpoint: str

    def __init__(self, latency_seconds: float = 0) -> None:
        self._service, self._latency_seconds = Service(), latency_seconds

    def __enter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop, self._stop = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._serve(listener)], name="store", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    def put(self, bucket: str, key: str, data: bytes) -> None:
        """Stores an object, making its bucket. Any request sent afterwards sees it."""
        stored, done = DemoObject.of(data), threading.Event()
        self._loop.call_soon_threadsafe(lambda: self._service.bucket(bucket).put(key, stored))
        self._loop.call_soon_threadsafe(done.set)
        done.wait()

    async def _serve(self, listener: socket.socket) -> None:
        connect = functools.partial(StoreConnection, self._service, self._latency_seconds)
        server = await self._loop.create_server(connect, sock=listener, backlog=4096)
        await self._stop.wait()
        server.close()
        for transport in list(self._service.clients):
            transport.abort()
        await asyncio.sleep(0)  # they finish closing on the loop's next turn
