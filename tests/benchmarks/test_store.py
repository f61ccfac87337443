"""The stand-in stores, as boto3 sees them."""

import hashlib
import random
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ReadTimeoutError

from benchmarks.store import Store
from tests.helpers import until
from tiercache._cli.demo.store import EmbeddedStore

DATA = random.Random(0).randbytes(100_000)
ODD_KEYS = ["a#b", "a?b=c", "100%", "%2F", "a+b c", "[x]*", "a//b", "/a", "a/../b", "./c", "é/日本/🙂", "<&>"]


@pytest.fixture(autouse=True)
def _no_metadata_server(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def running():
    with Store() as store:
        yield store


@pytest.fixture
def store(running):
    running.reset()
    running.put("s3://bucket/key", DATA)
    return running


@pytest.fixture
def s3(store):
    return connect(store)


def connect(store, **options):
    config = Config(retries={"total_max_attempts": 1}, proxies={}, **options)
    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    return boto3.client("s3", "us-east-1", endpoint_url=store.endpoint, config=config, **keys)


def read(s3, key="key", **options):
    return s3.get_object(Bucket="bucket", Key=key, **options)["Body"].read()


def outcome(s3, key="key", **options):
    try:
        read(s3, key, **options)
    except ClientError as error:
        return error.response["Error"]["Code"]
    return "OK"


def pages(s3, bucket, **options):
    found = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, **options)
    return [
        [entry["Key"] for entry in page.get("Contents", [])]
        + [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        for page in found
    ]


def test_ranges(s3):
    assert read(s3, Range="bytes=10-19") == DATA[10:20]
    assert read(s3, Range="bytes=99990-200000") == read(s3, Range="bytes=-10") == DATA[-10:]
    assert read(s3, Range="bytes=5-") == DATA[5:]
    assert read(s3, Range="bytes=9-3") == read(s3, Range="bytes=0-1,4-5") == DATA
    assert outcome(s3, Range="bytes=100000-") == outcome(s3, Range="bytes=-0") == "InvalidRange"
    assert s3.get_object(Bucket="bucket", Key="key", Range="bytes=1-2")["ContentRange"] == "bytes 1-2/100000"


def test_versions(store, s3):
    etag = s3.head_object(Bucket="bucket", Key="key")["ETag"]
    assert etag == f'"{hashlib.md5(DATA).hexdigest()}"'
    assert read(s3, IfMatch=etag) == DATA
    store.put("s3://bucket/key", b"new")
    assert outcome(s3, IfMatch=etag) == "PreconditionFailed"
    store.put("s3://bucket/key", b"new", storage_class="GLACIER")
    assert outcome(s3) == "InvalidObjectState"
    store.delete("s3://bucket/key")
    assert outcome(s3) == "NoSuchKey"


def test_paging(store, s3):
    store.put_many({f"s3://pages/{key}": b"" for key in ["e", "a", "b/1", "b/2", "c/1", "d"]})
    assert pages(s3, "pages", MaxKeys=4) == [["a", "b/1", "b/2", "c/1"], ["d", "e"]]
    store.configure(page_size=2)
    assert pages(s3, "pages", Delimiter="/") == [["a", "b/"], ["d", "c/"], ["e"]]
    assert pages(s3, "pages", Prefix="b/") == [["b/1", "b/2"]]
    store.configure(empty_pages=True)
    assert pages(s3, "pages", StartAfter="b/2") == [[], ["c/1", "d"], [], ["e"]]
    with pytest.raises(ClientError, match="NoSuchBucket"):
        pages(s3, "absent")


@pytest.mark.parametrize("kind", [Store, EmbeddedStore])
def test_keys_are_literal(kind):
    with kind(latency_seconds=0.001) as store:
        s3 = connect(store)
        s3.create_bucket(Bucket="bucket")
        for key in ODD_KEYS:
            s3.put_object(Bucket="bucket", Key=key, Body=key.encode())
        assert [read(s3, key).decode() for key in ODD_KEYS] == ODD_KEYS
        assert pages(s3, "bucket", MaxKeys=1) == [[key] for key in sorted(ODD_KEYS)]
        s3.delete_object(Bucket="bucket", Key="a+b c")
        assert pages(s3, "bucket", Prefix="a+") == [[]]


def test_embedded_store_serves_what_it_is_given():
    with EmbeddedStore() as store:
        store.put("bucket", "key", DATA)
        s3 = connect(store)
        assert s3.head_object(Bucket="bucket", Key="key")["ContentLength"] == len(DATA)
        assert read(s3, Range="bytes=7-9") == DATA[7:10]


@pytest.mark.parametrize("bytes_per_second", [0, 200e6])
def test_bodies_larger_than_a_socket_holds(store, s3, tmp_path, bytes_per_second):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/large").write_bytes(DATA * 200)
    store.mount("s3://bucket/mounted/", tmp_path)
    store.put("s3://bucket/large", DATA * 200)
    store.configure(bytes_per_second=bytes_per_second)
    assert read(s3, "mounted/folder/large") == read(s3, "large") == DATA * 200
    assert store.totals()["bytes"] == 400 * len(DATA)


def test_many_keys_share_a_sparse_file(store, s3, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(5 << 30)
        file.write(b"end")
    store.mount_files({f"s3://bucket/sparse/{number}": tmp_path / "sparse" for number in range(100)})
    assert read(s3, "sparse/99", Range=f"bytes={(5 << 30) - 1}-") == b"\0end"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"error_share": 1}, "SlowDown"),
        ({"denied": ["s3://bucket/k"]}, "AccessDenied"),
        ({"denied": ["s3://bucket/other"]}, "OK"),
        ({"allowed_keys": ["another"]}, "InvalidAccessKeyId"),
        ({"allowed_keys": ["testing"]}, "OK"),
    ],
)
def test_refusals(store, s3, fault, code):
    store.configure(**fault)
    assert outcome(s3) == code


def test_requester_pays(store, s3):
    store.configure(requester_pays=True)
    assert (outcome(s3), outcome(s3, RequestPayer="requester")) == ("AccessDenied", "OK")


def test_the_wrong_region_is_told_the_right_one(store, s3):
    store.configure(region="eu-west-1")
    assert read(s3) == DATA
    assert [request.status for request in store.log()] == [400, 200]


@pytest.mark.parametrize(("fault", "logged"), [({"cut_share": 1}, (200, 50_000)), ({"down": True}, (0, 0))])
def test_broken_connections(store, s3, fault, logged):
    store.configure(**fault)
    with pytest.raises(BotoCoreError):
        read(s3)
    assert [(request.status, request.sent_bytes) for request in store.log()] == [logged]
    store.reset()
    assert read(s3) == DATA


def test_a_stall_outlasts_the_client(store):
    store.configure(stall_share=1, stall_seconds=600)
    with pytest.raises(ReadTimeoutError):
        read(connect(store, read_timeout=0.1))
    until(store.log)  # or a slow store would log it in the next test


def test_ignoring_ranges(store, s3):
    store.configure(ignore_range=True)
    assert read(s3, Range="bytes=1-2") == DATA


def test_faults_follow_the_seed(store, s3):
    def run(seed):
        store.configure(error_share=0.5, seed=seed)
        return [outcome(s3) for _ in range(12)]

    assert run(1) == run(1) != run(2)


def test_log(store, s3):
    read(s3, Range="bytes=10-19")
    s3.head_object(Bucket="bucket", Key="key")
    pages(s3, "bucket", Prefix="k")
    s3.put_object(Bucket="bucket", Key="new", Body=b"abc")
    assert [request[:6] for request in store.log()] == [
        ("get", "s3://bucket/key", 10, 10, 206, 10),
        ("head", "s3://bucket/key", 0, 0, 200, 0),
        ("list", "s3://bucket/k", 0, 0, 200, 0),
        ("put", "s3://bucket/new", 0, 3, 200, 0),
    ]
    assert all(r.access_key == "testing" and "Boto3" in r.user_agent for r in store.log())
    assert store.totals() == {"get": 1, "head": 1, "list": 1, "bytes": 10}
    store.clear_log()
    assert (store.log(), store.totals()["get"]) == ([], 0)


def test_the_store_ends_with_its_parent():
    program = "from benchmarks.store import Store\nwith Store() as s: print(s.endpoint, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2], **pipes) as parent:
        port = urlsplit(parent.stdout.readline().strip()).port
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(b"HEAD /bucket HTTP/1.1\r\n\r\n")
            assert connection.recv(4096).startswith(b"HTTP/1.1 404")
            parent.kill()
            assert connection.recv(1) == b""
