"""Directory buckets: sessions, listings, addresses and prices."""

import calendar
import time
import uuid

import botocore.session
import pytest
from botocore.auth import S3ExpressAuth, S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import tiercache
from tests.origins.direct import spent
from tiercache._origins.sigv4 import Signer


@pytest.fixture
def bucket(store):
    bucket = f"s3://{uuid.uuid4().hex[:12]}--usw2-az1--x-s3"
    store.put(f"{bucket}/a", b"data")
    return bucket


def operations(store):
    return [(request.operation, request.status) for request in store.log()]


def test_botocore_reads_the_test_stores_directory_buckets(store, bucket):
    client = botocore.session.Session().create_client("s3")
    assert client.get_object(Bucket=bucket.removeprefix("s3://"), Key="a")["Body"].read() == b"data"
    assert operations(store) == [("session", 200), ("get", 200)]


@pytest.mark.parametrize("is_session", [True, False])
def test_signatures_equal_botocores(is_session):
    keys = Credentials("id", "secret", "to/ken")
    request = AWSRequest("GET", "https://host/?session")
    if is_session:
        S3ExpressAuth(keys, "s3express", "us-west-2", identity_cache=None).add_auth(request)
    else:
        S3SigV4Auth(keys, "s3express", "us-west-2").add_auth(request)
    now = calendar.timegm(time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
    signer = Signer("id", "secret", "to/ken", "us-west-2", "s3express", is_session)
    lines = signer.headers("GET", "host", "/", "session=", False, now)
    assert f"Authorization: {request.headers['Authorization']}\r\n" in lines


def test_a_dataset_is_listed_read_and_priced_with_one_session(node, store, bucket):
    files = {f"{bucket}/d/train-{number:03d}": bytes([number]) * 10_000 for number in range(120)}
    store.put_many(files | {f"{bucket}/d/val-0": b"other"})
    store.configure(page_size=10)
    cache = node.connect(job=bucket)
    assert [info.url for info in cache.list(f"{bucket}/d/train-")] == list(files)
    assert cache.read_many([(url, 0, None) for url in files]) == list(files.values())
    log, usage = store.log(), spent(node, bucket)
    assert [request.operation for request in log if not request.access_key.startswith("session-")] == ["session"]
    assert usage.requests == len(log)
    requests_usd = (13 * 0.00113 + (len(log) - 13) * 0.00003) / 1000
    assert usage.cost_usd == pytest.approx(requests_usd + 1_200_000 * 0.0006 / 2**30)


def test_a_session_is_renewed_before_it_expires(store, direct, bucket, monkeypatch):
    direct.stat(f"{bucket}/a")
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now + 270)
        direct.write(f"{bucket}/b", b"new")
    assert operations(store) == [("session", 200), ("head", 200), ("session", 200), ("put", 200)]


def test_a_refused_session_is_replaced(store, direct, bucket):
    info = direct.stat(f"{bucket}/a")
    store.reset()  # it forgets its sessions
    assert direct.read(info) == b"data"
    assert operations(store) == [("get", 403), ("session", 200), ("get", 206)]


def test_a_refusal_to_make_a_session_names_the_permission(store, direct, bucket):
    store.configure(denied=[bucket])
    with pytest.raises(tiercache.AccessError, match="s3express:CreateSession"):
        direct.stat(f"{bucket}/a")


@pytest.mark.skipif(
    "s3_disable_express_session_auth" not in botocore.session.Session.SESSION_VARIABLES,
    reason="this botocore has no such setting",
)
def test_sessions_can_be_turned_off_as_in_botocore(store, direct, bucket, monkeypatch):
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")
    assert direct.read(f"{bucket}/a") == b"data"
    assert operations(store) == [("head", 200), ("get", 206)]


def test_the_bucket_names_its_zonal_endpoint_whatever_the_region(store, direct, monkeypatch):
    """Opening an origin sends nothing."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    origin = direct.origin("s3://data--apne1-az4--x-s3")
    assert origin._transport.host == "data--apne1-az4--x-s3.s3express-apne1-az4.ap-northeast-1.amazonaws.com"
    assert origin.price_profile == "s3"
