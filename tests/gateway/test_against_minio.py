"""The gateway answers as the MinIO server behind it does."""

import itertools
import random
from email.utils import formatdate
from urllib.parse import quote

import pytest

from tests.gateway.helpers import Endpoint, gateway_of, listed

pytestmark = pytest.mark.slow

KEYS = ["a b", "a+b", "a%20b", "a&<b>", "d/1", "d/2", "d/e/3", "d-x", "empty/", "k=v/é?#*", "z"]
HEADERS = ("ETag", "Last-Modified", "Content-Length", "Content-Range", "Accept-Ranges")


def seen(reply):
    return (
        (reply.status, reply.code)
        if reply.status >= 300
        else (reply.status, reply.body, *map(reply.headers.get, HEADERS))
    )


def test_objects_ranges_conditions_and_errors(minio, node):
    etag = minio.put("o/one", random.randbytes(1000))["ETag"]
    for key in KEYS:
        minio.put(f"o/{key}", b"" if key.endswith("/") else key.encode())
    real = Endpoint(minio.environment)
    now = real.ask("/data/o/one").headers["Last-Modified"]
    past, future = formatdate(10**9, usegmt=True), formatdate(4 * 10**9, usegmt=True)
    cases = [{"Range": f"bytes={span}"} for span in ("0-0", "5-", "-7", "-5000", "990-2000", "1000-", "-0", "0-1,5-6")]
    cases += [{name: tag} for name in ("If-Match", "If-None-Match") for tag in (etag, etag[1:-1], '"other"', "*")]
    cases += [{name: at} for name in ("If-Modified-Since", "If-Unmodified-Since") for at in (past, now, future, "x")]
    cases += [{}, {"If-Match": etag, "If-Unmodified-Since": past}, {"If-Match": '"other"', "Range": "bytes=0-1"}]
    targets = ["/data/o/none", "/absent/key", "/absent", "/data/o/d", *(f"/data/o/{quote(key)}" for key in KEYS)]
    requests = [("/data/o/one", headers) for headers in cases] + [(target, {}) for target in targets]
    with gateway_of(node) as gateway:
        answers = [
            (target, method, headers, *(seen(end.ask(target, method, headers)) for end in (gateway, real)))
            for (target, headers), method in itertools.product(requests, ("GET", "HEAD"))
        ]
        assert [row for row in answers if row[3] != row[4]] == []
        for keys in ((gateway.keys[0], "wrong"), ("unknown", "wrong")):
            theirs = (real.keys[0] if keys[0] != "unknown" else "unknown", "wrong")
            assert seen(gateway.ask("/data/o/one", keys=keys)) == seen(real.ask("/data/o/one", keys=theirs))
        assert seen(gateway.send("/data/o/one")) == seen(real.send("/data/o/one"))
        assert gateway.ask("/data", "HEAD").status == real.ask("/data", "HEAD").status == 200
        for query in ("max-keys=-1", "max-keys=x", "encoding-type=hex"):
            assert seen(gateway.ask(f"/data?{query}")) == seen(real.ask(f"/data?{query}"))


@pytest.mark.parametrize(("operation", "start"), [("list_objects", "Marker"), ("list_objects_v2", "StartAfter")])
def test_listings(minio, node, tmp_path, operation, start):
    for key in KEYS:
        minio.put(f"l/{key}", b"" if key.endswith("/") else key.encode())
    with gateway_of(node) as gateway:
        ours = gateway.sdk()
        for prefix, delimiter, size, after in itertools.product(
            ("l/", "l/d", "l/q"), ("", "/"), (2, 1000), ("", "l/d-x")
        ):
            if not after or after.startswith(prefix):
                arguments = {"Bucket": "data", "Prefix": prefix, "Delimiter": delimiter, "MaxKeys": size, start: after}
                assert listed(ours, operation, **arguments) == listed(minio.client, operation, **arguments), arguments


def test_times_outlast_a_listing_that_another_client_made(minio, node):
    minio.put("t/one", b"1")
    client = node.connect().client
    client.listing("s3://data/t/")
    (row,) = minio.client.list_objects_v2(Bucket="data", Prefix="t/")["Contents"]
    assert client.stat_with_times(["s3://data/t/one"])[0][1] == row["LastModified"].timestamp()
