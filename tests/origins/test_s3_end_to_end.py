"""A real daemon against S3 servers that others wrote."""

import gzip
import json

import numpy as np
import pytest

import tiercache
from tests.samples import image_of, payload, tar_of
from tiercache import decoders


@pytest.fixture(params=["moto", "minio"])
def place(request, node, use):
    return use(request.param)


def test_each_format_loads_twice_and_saves(place, node, folder):
    from tiercache_adapters.torch import Loader

    for number in range(6):
        place.put(f"{folder}images/class{number % 2}/{number}.jpg", image_of(number))
    for shard in range(2):
        place.put(f"{folder}shards/{shard}.tar", tar_of((f"{shard}{n}.bin", payload(n, 700)) for n in range(3)))
    place.put(f"{folder}tokens/0.bin", np.arange(48, dtype=np.uint16).tobytes())
    prefix = f"{place.root}/{folder}"
    files, tars = node.dataset(f"{prefix}images", "files"), node.dataset(f"{prefix}shards", "webdataset")
    tokens = node.dataset(f"{prefix}tokens", "tokens", dtype="uint16", seq_len=8)
    images = node.dataset(f"{prefix}images", "imagefolder")
    assert files[1]["data"] == image_of(2)
    assert tars[4]["bin"] == payload(1, 700)
    assert tokens[5]["tokens"].tolist() == list(range(40, 48))
    assert (images[3]["image"], images[3]["label"]) == (image_of(1), 1)
    for data in (files, tars, tokens, images):
        loader = Loader(data, 4, shuffle=True, decode={"image": decoders.Image(16)} if data is images else {})
        for _ in range(2):
            assert sorted(index for batch in loader for index in batch["__index__"].tolist()) == list(range(6))
        loader.close()
    tars.save(f"{prefix}saved manifest")
    assert node.dataset(f"{prefix}saved manifest")[4] == tars[4]


def test_a_gzip_encoded_object_gives_its_stored_bytes(place, node, folder):
    stored = gzip.compress(b"text " * 5000)
    place.put(f"{folder}a.txt", stored, ContentEncoding="gzip", ContentType="text/plain")
    assert node.connect().read(f"s3://data/{folder}a.txt") == stored


def test_missing_things_are_named(place, node):
    with pytest.raises(tiercache.NotFoundError, match="the bucket of s3://absent/"):
        node.connect().list("s3://absent/")
    with pytest.raises(tiercache.NotFoundError, match="s3://data/absent does not exist"):
        node.connect().read("s3://data/absent")


def test_minio_refuses_a_wrong_secret(node, use, folder, monkeypatch):
    use("minio").put(f"{folder}a", b"data")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong secret")
    with pytest.raises(tiercache.AccessError, match=r"SignatureDoesNotMatch.*renew them"):
        node.connect().list(f"s3://data/{folder}")
    with pytest.raises(tiercache.AccessError, match=f"{folder}a was denied.*credentials are right") as caught:
        node.connect().read(f"s3://data/{folder}a")
    assert "a wrong secret" not in str(caught.value)


def test_minio_serves_unsigned_requests_only_where_public(node, use):
    client = use("minio").client
    client.create_bucket(Bucket="public")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::public/*"}
    client.put_bucket_policy(Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    client.put_object(Bucket="public", Key="a", Body=b"open")
    cache = node.connect(no_sign_request=True)
    assert cache.read("s3://public/a") == b"open"
    with pytest.raises(tiercache.AccessError, match="drop --no-sign-request"):
        cache.read("s3://data/private")


def test_one_key_at_two_endpoints_and_in_two_buckets(node, store, use, folder):
    store.put_many({f"s3://data/{folder}a": b"one", f"s3://other/{folder}a": b"two"})
    first = node.connect()
    use("moto").put(f"{folder}a", b"six")
    assert first.read_many([(f"s3://{bucket}/{folder}a", 0, None) for bucket in ("data", "other")]) == [b"one", b"two"]
    assert node.connect().read(f"s3://data/{folder}a") == b"six"
