import gzip
import json
import time
import uuid

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import tiercache
from tests.origins.direct import spent
from tests.origins.fakes import Gcs


@pytest.fixture
def server(serve, monkeypatch):
    server = serve(Gcs())
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url.removeprefix("http://"))
    server.answer.put("a", b"data")
    return server


@pytest.fixture
def guarded(server, monkeypatch):
    """The fake as the real service, which wants a token."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{server.url}/storage/v1/")
    server.answer.needs_token = True
    return server


def test_a_service_accounts_token_is_kept_until_it_is_refused(guarded, node, tmp_path, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "job@example.invalid", "project_id": "payer"}
    account |= {"private_key": key.decode(), "token_uri": f"{guarded.url}/token"}
    (tmp_path / "key.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    bucket, cache = guarded.answer, node.connect(metadata_ttl=0, requester_pays=True)
    assert [cache.read("gs://data/a") for _ in range(3)] == [b"data"] * 3
    assert len(bucket.tokens) == 1
    assert guarded.log[-1].query["userProject"] == "payer"
    time.sleep(1.1)  # a token that is refused at once is not fetched again
    bucket.revoked.update(bucket.tokens)
    assert cache.read("gs://data/a") == b"data"
    assert len(bucket.tokens) == 2


def test_no_credentials_and_no_signing(guarded, direct, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(tiercache.AccessError, match=r"no Google credentials for gs://data/a.*absent\.json.*gcloud"):
        direct.stat("gs://data/a")
    monkeypatch.setenv("TIERCACHE_NO_SIGN_REQUEST", "1")
    with pytest.raises(tiercache.AccessError, match=r"gs://data/a was denied.*Invalid Credentials"):
        direct.stat("gs://data/a")
    guarded.answer.needs_token = False
    assert direct.read("gs://data/a") == b"data"


def test_gzip_objects_give_their_stored_bytes_or_an_error(server, direct):
    server.answer.put("z", stored := gzip.compress(b"text " * 1000), encoding="gzip")
    assert direct.read("gs://data/z", 5) == stored[5:]
    server.answer.always_inflates = True
    with pytest.raises(tiercache.StoreError, match="no-transform"):
        direct.read("gs://data/z")


def test_requester_pays(server, direct, monkeypatch):
    server.answer.requester_pays = True
    with pytest.raises(tiercache.AccessError, match="TIERCACHE_REQUESTER_PAYS"):
        direct.stat("gs://data/a")
    monkeypatch.setenv("TIERCACHE_REQUESTER_PAYS", "1")
    with pytest.raises(tiercache.ConfigError, match="GOOGLE_CLOUD_PROJECT"):
        direct.stat("gs://data/a")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine")
    assert direct.read(direct.list("gs://data/")[0]) == b"data"


@pytest.mark.parametrize(("storage_class", "usd"), [("MULTI_REGIONAL", 0.0004), ("COLDLINE", 0.01)])
def test_reads_are_priced_by_storage_class(server, direct, storage_class, usd):
    server.answer.put("c", b"x", storage_class=storage_class)
    direct.read("gs://data/c")
    assert direct.meter.tally.cost_usd == pytest.approx((0.0004 + usd) / 1000, rel=1e-3)


@pytest.mark.parametrize(
    ("location_type", "storage_class", "usd_a_gib"),
    [
        ("multi-region", "STANDARD", 0.02),
        ("multi-region", "NEARLINE", 0.03),
        (None, "MULTI_REGIONAL", 0.02),
        ("dual-region", "MULTI_REGIONAL", 0),
        ("region", "STANDARD", 0),
    ],
)
def test_reads_of_a_multi_region_bucket_pay_for_transfer(server, node, location_type, storage_class, usd_a_gib):
    server.answer.location_type = location_type
    server.answer.put("c", bytes(1 << 20), storage_class=storage_class)
    cache = node.connect(metadata_ttl=0, job=(job := uuid.uuid4().hex))
    cache.read("gs://data/c")
    usage = spent(node, job)
    assert usage.cost_usd == pytest.approx(usd_a_gib / 1024, abs=2e-6)
    assert usage.requests == len(server.log)
    cache.read("gs://data/c")
    assert sum(request.path.endswith("/storageLayout") for request in server.log) == 1


def test_a_rate_limit_that_comes_as_a_403_is_retried(server, node):
    bucket, refusal = server.answer, {"error": {"errors": [{"reason": "userRateLimitExceeded"}], "code": 403}}
    server.answer = lambda request: bucket(request) if len(server.log) > 3 else (403, {}, json.dumps(refusal).encode())
    assert node.connect().read("gs://data/a") == b"data"


def test_a_large_prefix_is_listed_in_parallel(server, node):
    keys = [f"many/{number:04d}" for number in range(0, 6000, 10)]
    for key in keys:
        server.answer.put(key, b"x")
    server.answer.page_size = 10
    assert [info.key for info in node.connect().list("gs://data/many/")] == keys
    assert any("startOffset" in request.query for request in server.log)


def test_bad_buckets_are_named(server, direct):
    with pytest.raises(tiercache.NotFoundError, match="the bucket of gs://absent/"):
        direct.list("gs://absent/")
    with pytest.raises(tiercache.ConfigError, match="gs://bucket/key"):
        direct.list("gs:///a")
