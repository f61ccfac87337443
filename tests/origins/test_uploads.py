"""Bodies far larger than a socket's buffers."""

import hashlib
import os
from http.server import BaseHTTPRequestHandler

import pytest

from tests.samples import payload
from tiercache import AccessError
from tiercache._base.arrayfile import sealed_memfd
from tiercache._origins.body import FileBody

DATA = payload("upload", 20_000_001)


@pytest.fixture
def body():
    fd = sealed_memfd([DATA])
    body = FileBody(fd)
    os.close(fd)
    return body


@pytest.mark.parametrize("secure", [False, True])
def test_a_file_arrives_whole(store, serve, authority, direct, monkeypatch, body, secure):
    server = serve(lambda request: (200, {}, b""), authority.server() if secure else None)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
    direct.write("s3://data/a", body)
    direct.write("s3://data/b", b"next")
    assert [request.body for request in server.log] == [DATA, b"next"]
    assert server.log[0].headers["x-amz-content-sha256"] == hashlib.sha256(DATA).hexdigest()


class Refusing(BaseHTTPRequestHandler):
    """Answers before it has read the body, as S3 does, and then waits for the client to hang up."""

    def do_PUT(self):
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 25\r\n\r\n<Code>AccessDenied</Code>")
        while self.rfile.read(1 << 16):
            pass


def test_a_refusal_may_come_before_the_body_has_left(store, serve, direct, monkeypatch, body):
    server = serve(None)
    server.RequestHandlerClass = Refusing
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    for _ in range(2):  # the second would hang on the first one's connection
        with pytest.raises(AccessError, match="s3://data/a"):
            direct.write("s3://data/a", body)
