"""Small servers of our own on loopback, for the behaviour that emulators lack."""

import contextlib
import gzip
import hashlib
import itertools
import json
import select
import socket
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.ports import own_port


class Seen(NamedTuple):
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        request = Seen(self.command, self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.server.log.append(request)
        status, headers, body = self.server.answer(request)
        chunked = "Transfer-Encoding" in headers
        self.send_response(status)
        for name, value in (headers if chunked else headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "CONNECT" and status == 200:
            self._relay()
        elif self.command != "HEAD":
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if chunked else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_CONNECT = _serve

    def _relay(self):
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            while True:
                source = select.select([far, self.connection], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (self.connection if source is far else far).sendall(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`answer(request)` returns a status, headers and a body. A 200 to CONNECT opens a tunnel, to loopback only."""

    request_queue_size = 128

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", own_port()), _Handler)
        self.answer, self.log = answer, []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, *arguments):
        with contextlib.suppress(OSError):  # clients hang up on purpose
            super().finish_request(*arguments)


def ranged(wanted, data, headers):
    if not wanted:
        return 200, headers, data
    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
    if not (part := data[first : last + 1]):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return 206, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part


class Site:
    """Static files. `etag` is "strong", "weak" or None."""

    def __init__(self, etag="strong", dates=True, ranges=True, head=True, conditions=True):
        self.etag, self.dates, self.ranges, self.head, self.conditions = etag, dates, ranges, head, conditions
        self._files, self._clock = {}, itertools.count(1_700_000_000)

    def put(self, key, data):
        self._files[f"/{key}"] = data, formatdate(next(self._clock), usegmt=True)

    def __call__(self, request):
        if request.method == "HEAD" and not self.head:
            return 405, {}, b""
        if request.path not in self._files:
            return 404, {}, b"not here"
        data, date = self._files[request.path]
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        headers = {"ETag": etag if self.etag == "strong" else f"W/{etag}"} if self.etag else {}
        headers |= {"Last-Modified": date} if self.dates else {}
        matches = request.headers["If-Match"] in (None, etag if self.etag == "strong" else None)
        if self.conditions and not (matches and request.headers["If-Unmodified-Since"] in (None, date)):
            return 412, {}, b""
        return ranged(self.ranges and request.headers["Range"], data, headers)


class Gcs:
    """The bucket `data`, with generations, pages and transcoding, and a token endpoint at /token."""

    def __init__(self):
        self.page_size, self.requester_pays, self.needs_token, self.always_inflates = 3, False, False, False
        self.tokens, self.revoked = [], set()
        self.location_type = "region"  # or None to refuse to tell
        self._objects, self._generations = {}, itertools.count(1_700_000_000_000_000)

    def put(self, key, data, encoding="identity", storage_class="STANDARD"):
        generation = str(next(self._generations))
        item = {"name": key, "size": str(len(data)), "generation": generation, "storageClass": storage_class}
        self._objects[key] = item, data, encoding

    def __call__(self, request):
        status, headers, body = self._answer(request, request.query)
        if isinstance(body, str):
            body = {"error": {"code": status, "message": body}}
        return status, headers, body if isinstance(body, bytes) else json.dumps(body).encode()

    def _answer(self, request, query):
        if request.path == "/token":
            self.tokens.append(f"token-{len(self.tokens)}")
            return 200, {}, {"access_token": self.tokens[-1], "expires_in": 3600}
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.needs_token and token not in set(self.tokens) - self.revoked:
            return 401, {}, "Invalid Credentials"
        if self.requester_pays and "userProject" not in query:
            return 400, {}, "Bucket is a requester pays bucket but no user project provided."
        if request.path == "/storage/v1/b/data" or (request.path.endswith("/storageLayout") and not self.location_type):
            return 403, {}, "Permission denied on resource (or it may not exist)."  # as for an Object Viewer
        if request.path == "/storage/v1/b/data/storageLayout":
            return 200, {}, {"locationType": self.location_type}
        api, found, name = urlsplit(request.target).path.partition("/storage/v1/b/data/o")
        if not found:
            return 404, {}, "The specified bucket does not exist."
        if api == "/upload":
            self.put(query["name"], request.body)
            return 200, {}, self._objects[query["name"]][0]
        if not name:
            return 200, {}, self._page(query)
        if "/" in name[1:] or unquote(name[1:]) not in self._objects:
            return 404, {}, "No such object"
        item, data, encoding = self._objects[unquote(name[1:])]
        if api != "/download":
            return 200, {}, item
        if query["ifGenerationMatch"] != item["generation"]:
            return 412, {}, "At least one of the pre-conditions you specified did not hold."
        headers = {"x-goog-generation": item["generation"], "x-goog-stored-content-encoding": encoding}
        if encoding == "gzip":
            if self.always_inflates or "gzip" not in request.headers.get("Accept-Encoding", ""):
                return 200, headers | {"Transfer-Encoding": "chunked"}, gzip.decompress(data)
            headers["Content-Encoding"] = "gzip"
        return ranged(request.headers["Range"], data, headers)

    def _page(self, query):
        if "pageToken" not in query:
            return {"nextPageToken": "0"}  # a page may be empty
        prefix, first, start = query.get("prefix", ""), query.get("startOffset", ""), int(query["pageToken"])
        names = sorted(name for name in self._objects if name.startswith(prefix) and name >= first)
        end = start + self.page_size
        page = {"items": [self._objects[name][0] for name in names[start:end]]}
        return page | ({"nextPageToken": str(end)} if end < len(names) else {})
