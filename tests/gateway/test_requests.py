"""What the gateway asks of the store, what it refuses, and other stores as buckets."""

import contextlib
import http.client
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from botocore.exceptions import ClientError

import tiercache
from tests.gateway.helpers import gateway_of, listed
from tests.helpers import until
from tests.origins import fakes, servers
from tiercache._client.arena import Arena
from tiercache._gateway import batching
from tiercache._gateway.buckets import Buckets
from tiercache._gateway.documents import S3Error
from tiercache._gateway.read_ahead import ForwardReader
from tiercache._gateway.signatures import Verifier

MIB = 1 << 20


def test_listed_objects_cost_one_get_each_and_then_nothing(gateway, store, prefix):
    objects = {f"{prefix}{key}": random.randbytes(3000) for key in ("a//b", "a/../c", "d e+%", "é", *"01234567")}
    store.put_many(objects)
    sdk = gateway.sdk()
    for expected in ({"get": 12, "head": 0, "list": 1, "bytes": 36000}, dict.fromkeys(store.totals(), 0)):
        store.clear_log()
        keys = [row[0] for row in listed(sdk, "list_objects_v2", Bucket="data", Prefix=prefix[10:])[0][0]]
        with ThreadPoolExecutor(12) as pool:
            bodies = pool.map(lambda key: sdk.get_object(Bucket="data", Key=key)["Body"].read(), keys)
        assert {f"s3://data/{key}": body for key, body in zip(keys, bodies, strict=True)} == objects
        assert store.totals() | {"bytes": sum(r.sent_bytes for r in store.log() if r.operation == "get")} == expected


def test_the_top_of_a_huge_bucket_takes_one_request(gateway, store):
    store.invent("gateway-huge", 1_000_000)
    assert gateway.ask("/gateway-huge?list-type=2&max-keys=1").body.count(b"<Key>") == 1
    assert store.totals()["list"] == 1


def test_only_sequential_readers_get_read_ahead(gateway, store, prefix):
    store.put(f"{prefix}big", data := random.randbytes(24 * MIB))

    def read(start, end):
        reply = gateway.ask(f"/{prefix[5:]}big", headers={"Range": f"bytes={start}-{end - 1}"})
        assert reply.body == data[start:end]

    read(16 * MIB, 21 * MIB)
    assert store.totals()["bytes"] == 5 * MIB
    for number in range(3):
        read(number * MIB, (number + 1) * MIB)
    until(lambda: store.totals()["bytes"] == 12 * MIB)
    read(3 * MIB, 24 * MIB)
    assert store.totals()["bytes"] == 24 * MIB
    read(7, 24 * MIB - 7)
    assert store.totals()["bytes"] == 24 * MIB


@pytest.mark.slow
def test_bytes_that_were_looked_up_and_then_evicted_are_read_again(make_node, store, prefix, monkeypatch):
    data = random.randbytes(30 * MIB + 5)
    store.put(f"{prefix}big", data)
    node = make_node(ram_limit="256MiB", disk_limit="2GiB")
    node.connect().read(f"{prefix}big")
    client = node.connect().client
    (info,) = client.stat([f"{prefix}big"])
    with contextlib.closing(ForwardReader(client.stream(), info)) as reader:
        got = bytearray(data[:3])
        for _ in range(2):
            got += reader.read(len(got), len(data), len(data))
        assert (counted := node.stats()["served_bytes"]) == {"ram": len(data) - 3, "disk": 0, "origin": len(data)}
        assert len(got) < len(data)
        monkeypatch.setattr(Arena, "generations_at", lambda arena, addresses: addresses * 0)  # as after an eviction
        store.clear_log()
        while len(got) < len(data):
            got += reader.read(len(got), len(data), len(data))
    assert got == data
    assert (node.stats()["served_bytes"], store.log()) == (counted, [])


def test_versions_are_never_mixed(node, store, prefix):
    target, url = f"/{prefix[5:]}one", f"{prefix}one"
    store.put(url, b"old")
    with gateway_of(node) as gateway:
        etag = gateway.ask(target, "HEAD").headers["ETag"]
        store.put(url, b"newer")
        assert gateway.ask(target).body == b"newer"
        assert gateway.ask(target, headers={"If-Match": etag}).code == "PreconditionFailed"
        assert gateway.ask(target, headers={"If-Range": etag, "Range": "bytes=1-"}).body == b"newer"
    store.put(url, b"later")
    with gateway_of(node) as gateway:
        assert gateway.ask(target).body == b"later"
        store.put(url, bytes(9 * MIB))
    with gateway_of(node) as gateway:
        gateway.ask(target, headers={"Range": f"bytes=0-{8 * MIB - 1}"})
        store.put(url, b"\1" * 9 * MIB)
        with pytest.raises(http.client.IncompleteRead) as cut:
            gateway.ask(target)
        assert cut.value.partial == bytes(8 * MIB)


def test_writes_and_other_operations_say_why(gateway, store, prefix):
    store.put(f"{prefix}one", b"1")
    store.put(f"{prefix}cold", b"1", "GLACIER")
    sdk, where = gateway.sdk(), {"Bucket": "data", "Key": f"{prefix[10:]}one"}
    for call, text in (
        (lambda: sdk.put_object(Body=bytes(MIB), **where), "AccessDenied.*read-only"),
        (lambda: sdk.delete_object(**where), "AccessDenied.*read-only"),
        (lambda: sdk.create_multipart_upload(**where), "AccessDenied.*read-only"),
        (lambda: sdk.get_object(VersionId="3", **where), "NotImplemented.*versionId"),
        (lambda: sdk.get_object(Bucket="data", Key=f"{prefix[10:]}cold"), "InvalidObjectState"),
        (lambda: sdk.get_object(ResponseContentType="a\r\nb: c", **where), "InvalidArgument"),
    ):
        with pytest.raises(ClientError, match=text):
            call()
    assert sdk.get_object(**where)["Body"].read() == b"1"
    assert {row.operation for row in store.log()} == {"get", "head"}


def test_a_signature_covers_the_request_and_expires(gateway, store, prefix):
    store.put_many({f"{prefix}one": b"1", f"{prefix}two": b"2"})
    one, two = (f"/{prefix[5:]}{name}" for name in ("one", "two"))
    headers = gateway.signed(one, headers={"Range": "bytes=0-"})
    url = gateway.sdk().generate_presigned_url("get_object", {"Bucket": "data", "Key": one[6:]}, 60)
    presigned = url.removeprefix(gateway.url)
    for target, sent in (
        (two, headers),
        (f"{one}?x=1", headers),
        (one, headers | {"Range": "bytes=1-"}),
        (presigned.replace(one, two), {}),
        (presigned.replace("Expires=60", "Expires=61"), {}),
    ):
        assert gateway.send(target, headers=sent).code == "SignatureDoesNotMatch"
    assert gateway.send(one).code == "AccessDenied"
    assert store.log() == []
    assert gateway.send(one, headers=headers).body == gateway.send(presigned).body == b"1"
    lower = {name.lower(): [value] for name, value in (headers | {"Host": gateway.url[7:]}).items()}
    with pytest.raises(S3Error, match="15 minutes"):
        Verifier(*gateway.keys).check("GET", one, [], lambda name: lower.get(name, []), time.time() + 1000)
    url = gateway.sdk().generate_presigned_url("get_object", {"Bucket": "data", "Key": one[6:]}, 0)
    assert b"expired" in gateway.send(url.removeprefix(gateway.url)).body


@pytest.mark.parametrize("operation", ["list_objects", "list_objects_v2"])
def test_a_folder_as_a_bucket(node, tmp_path, operation):
    for key in ("outside", "in/a b", "in/d/1", "in/d/2", "in/d-x", "in/z"):
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_text(key)
        os.utime(tmp_path / key, (0, 10**9))
    (tmp_path / "in/empty").mkdir()
    with gateway_of(node, f"files={tmp_path}/in") as gateway:
        sdk = gateway.sdk()
        pages = listed(sdk, operation, Bucket="files", Delimiter="/", MaxKeys=2)
        names = [([row[0] for row in rows], folders) for rows, folders in pages]
        assert names == [(["a b", "d-x"], []), ([], ["d/", "empty/"]), (["z"], [])]
        reply = sdk.get_object(Bucket="files", Key="a b")
        assert (reply["Body"].read(), reply["LastModified"].timestamp()) == (b"in/a b", 10**9)
        assert pages[0][0][0] == ("a b", 6, reply["ETag"], reply["LastModified"])
        assert [row["Name"] for row in sdk.list_buckets()["Buckets"]] == ["files"]
        assert gateway.ask("/files/../outside").code == gateway.ask("/files?prefix=..%2F").code == "AccessDenied"
        assert gateway.ask("/files/none").code == "NoSuchKey"


def test_a_prefix_of_gcs_as_a_bucket(node, monkeypatch):
    with fakes.Server(bucket := fakes.Gcs()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        bucket.put("train/a", b"inside")
        bucket.put("train_v2/a", b"beside")
        with gateway_of(node, "train=gs://data/train") as gateway:
            assert [row[0] for row in listed(gateway.sdk(), "list_objects_v2", Bucket="train")[0][0]] == ["a"]
            assert gateway.ask("/train/a", headers={"Range": "bytes=-4"}).body == b"side"


@pytest.mark.slow
def test_a_prefix_of_azure_as_a_bucket(node, tmp_path, monkeypatch):
    with servers.azurite(tmp_path) as place:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", place.environment["AZURE_STORAGE_CONNECTION_STRING"])
        for key in ("v2/a b+c", "v2/d/1", "v2/d/2", "v2_old/a"):
            place.put(key, key.encode())
        place.put("v2/d", b"", metadata={"hdi_isfolder": "true"})
        with gateway_of(node, "text=az://data/v2", "none=az://absent/") as gateway:
            sdk = gateway.sdk()
            ((rows, folders),) = listed(sdk, "list_objects_v2", Bucket="text", Delimiter="/")
            reply = sdk.get_object(Bucket="text", Key="a b+c", Range="bytes=3-", IfMatch=rows[0][2])
            written_at = place.client.get_blob_client("data", "v2/a b+c").get_blob_properties().last_modified
            assert (rows, folders) == ([("a b+c", 8, reply["ETag"], written_at)], ["d/"])
            assert (reply["Body"].read(), reply["LastModified"]) == (b"a b+c", written_at)
            assert (gateway.ask("/text/d").code, gateway.ask("/none").code) == ("NoSuchKey", "NoSuchBucket")


@pytest.mark.parametrize("operation", ["list_objects", "list_objects_v2"])
def test_the_folder_marker_of_a_named_prefix_is_no_key(node, store, prefix, operation):
    store.put_many({prefix: b"", f"{prefix}a": b"1"})
    with gateway_of(node, f"part={prefix}") as gateway:
        page = getattr(gateway.sdk(), operation)(Bucket="part", MaxKeys=1)
    assert ([row["Key"] for row in page["Contents"]], page["IsTruncated"]) == (["a"], False)


@pytest.mark.parametrize("named", ["gs://b", "a/b=gs://b", "a=typo", "a=./typo", "a=gs://b a=gs://c", "a=http://h/?s"])
def test_bad_bucket_flags_are_refused(named):
    with pytest.raises(tiercache.ConfigError):
        Buckets(named.split())


def test_no_item_of_a_batch_fails_or_stalls_another(monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE_SECONDS", 0.01)
    released = threading.Event()

    def work(items):
        if "stalled" in items:
            released.wait(60)
        return [item if item == "stalled" else 6 // item for item in items]

    async def run():
        batcher = batching.Batcher(work)
        good, bad = batcher.call(2), batcher.call(0)
        assert await good == 3
        with pytest.raises(ZeroDivisionError):
            await bad
        good, stalled = batcher.call(3), batcher.call("stalled")
        assert (await good, stalled.done()) == (2, False)
        released.set()
        assert await stalled == "stalled"

    uvloop.run(run())
