"""Signing, credentials, regions and endpoints."""

import calendar
import itertools
import subprocess
import sys
import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import tiercache
from tests.origins.fakes import ranged
from tiercache._base.objects import ObjectInfo
from tiercache._origins.body import sha256_of
from tiercache._origins.sigv4 import Signer

HELPER = """
echo >> "$0.runs"
expiry=$(date -u -d "+3 seconds" +%Y-%m-%dT%H:%M:%S.%6NZ)
echo "{\\"Version\\": 1, \\"AccessKeyId\\": \\"key$(wc -l < "$0.runs")\\", \\"SecretAccessKey\\": \\"secret\\","
echo "\\"SessionToken\\": \\"token\\", \\"Expiration\\": \\"$expiry\\"}"
"""
READER = """
import os, sys, tiercache
cache = tiercache.connect(metadata_ttl=0)
while not os.path.exists(sys.argv[2]):
    assert cache.read(sys.argv[1]) == b"data"
"""


@pytest.fixture
def url(store, prefix):
    store.put(f"{prefix}a", b"data")
    return f"{prefix}a"


@pytest.fixture
def files(node, tmp_path, monkeypatch):
    """The only source of credentials is `config` or `credentials` in this folder."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path


def profile(name, key):
    return f"[{name}]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"


def keys_seen(store):
    return {request.access_key for request in store.log()}


@pytest.mark.parametrize(
    ("method", "path", "query", "body"),
    [
        ("GET", "/b/a%20b/%C3%A9//../%2B~", "", b""),
        ("GET", "/", "list-type=2&prefix=&start-after=a%2Fb", b""),
        ("PUT", "/b/k", "", b"body"),
    ],
)
def test_signatures_equal_botocores(method, path, query, body):
    for token, pays in itertools.product((None, "to/ken+="), (False, True)):
        headers = {"x-amz-request-payer": "requester"} if pays else {}
        request = AWSRequest(method, f"http://127.0.0.1:9000{path}?{query}", headers, body)
        S3SigV4Auth(Credentials("id", "se/cret", token), "s3", "eu-west-1").add_auth(request)
        now = calendar.timegm(time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
        signer = Signer("id", "se/cret", token, "eu-west-1", "s3")
        signer.headers("GET", "host", "/", "", False, now - 86400)  # yesterday's key must not be kept
        lines = signer.headers(method, "127.0.0.1:9000", path, query, pays, now, sha256_of(body))
        assert f"Authorization: {request.headers['Authorization']}\r\n" in lines


def test_each_client_gets_its_profile(files, node, store, url):
    (files / "credentials").write_text(profile("default", "plain") + profile("work", "working"))
    for name, key in (("work", "working"), (None, "plain")):
        store.clear_log()
        assert node.connect(profile=name, metadata_ttl=0).read(url) == b"data"
        assert keys_seen(store) == {key}
    with pytest.raises(tiercache.ConfigError, match=r"profile \(typo\) could not be found"):
        node.connect(profile="typo").read(url)


@pytest.mark.slow
def test_processes_share_one_refresh_for_each_expiry(files, node, store, url):
    (files / "helper").write_text(HELPER)
    (files / "config").write_text(f"[default]\ncredential_process = sh {files}/helper\n")
    store.configure(latency_seconds=0.02)
    started = time.monotonic()
    readers = [subprocess.Popen([sys.executable, "-c", READER, url, files / "stop"]) for _ in range(2)]
    try:
        while len(keys_seen(store)) < 3 and all(reader.poll() is None for reader in readers):
            assert time.monotonic() < started + 120
            time.sleep(0.1)
    finally:
        (files / "stop").touch()
        statuses = [reader.wait() for reader in readers]
    assert statuses == [0, 0]
    runs = len((files / "helper.runs").read_text())
    assert 3 <= runs <= 1 + (time.monotonic() - started) / 2.25  # each lasts 3 s, and is renewed in its last quarter


def test_a_rotated_file_is_picked_up(files, node, store, url):
    cache = node.connect(metadata_ttl=0)
    for key in ("old", "newer"):
        (files / "credentials").write_text(profile("default", key))
        store.configure(allowed_keys=[key])
        assert cache.read(url) == b"data"
    store.configure(allowed_keys=None)  # now no refusal gives the change away
    (files / "credentials").write_text(profile("default", "the-newest"))
    deadline = time.monotonic() + 60
    while "the-newest" not in keys_seen(store):
        assert cache.read(url) == b"data"
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_no_credentials_names_the_remedies_until_there_are_some(files, node, store, url):
    with pytest.raises(tiercache.AccessError, match=f"no AWS credentials for {url}.*AWS_PROFILE.*--no-sign-request"):
        node.connect().read(url)
    assert store.log() == []
    (files / "credentials").write_text(profile("default", "late"))
    assert node.connect().read(url) == b"data"


def test_a_failing_credential_process_is_quoted(files, direct, url):
    (files / "config").write_text("[default]\ncredential_process = sh -c 'echo log in again >&2; exit 1'\n")
    with pytest.raises(tiercache.AccessError, match="log in again"):
        direct.stat(url)


def test_a_bucket_in_another_region_costs_one_redirect(node, store):
    store.put_many({"s3://elsewhere/a": b"a", "s3://elsewhere/b": b"b"})
    store.configure(region="eu-west-1")
    assert [node.connect().read(f"s3://elsewhere/{key}") for key in "ab"] == [b"a", b"b"]
    assert sum(request.status >= 300 for request in store.log()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("first", ["list", "get", "put"])
def test_any_first_request_finds_the_region(store, direct, prefix, first):
    store.put(url := f"s3://{prefix.split('/')[3]}/a", b"data")
    store.configure(region="eu-west-1")
    if first == "list":
        assert [info.url for info in direct.list(url)] == [url]
    elif first == "get":
        assert direct.read(ObjectInfo(url, 4, "")) == b"data"
    else:
        direct.write(url, b"new")
    assert [(request.operation, request.status // 100) for request in store.log()] == [(first, 4), (first, 2)]


@pytest.mark.slow
def test_a_get_finds_the_region_where_no_head_tells_it(store, serve, direct, monkeypatch):
    def answer(request):
        if "/eu-west-1/" in request.headers.get("Authorization", ""):
            return ranged(request.headers["Range"], b"data", {"ETag": '"v"'})
        return 400, {}, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"

    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(answer).url)
    assert direct.stat("s3://data/a") == ObjectInfo("s3://data/a", 4, "v")


@pytest.mark.slow
@pytest.mark.parametrize(("default", "used"), [("us-east-1", "eu-west-1"), ("auto", "auto")])
def test_aws_region_is_honoured(store, direct, url, monkeypatch, default, used):
    monkeypatch.setenv("AWS_DEFAULT_REGION", default)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    store.configure(region=used)
    assert direct.read(url) == b"data"
    assert [request.status for request in store.log()] == [200, 206]


def test_requester_pays(node, store, url):
    store.configure(requester_pays=True)
    with pytest.raises(tiercache.AccessError, match="TIERCACHE_REQUESTER_PAYS"):
        node.connect().read(url)
    assert node.connect(requester_pays=True).read(url) == b"data"
    with pytest.raises(tiercache.ConfigError, match="unsigned request cannot pay"):
        node.connect(requester_pays=True, no_sign_request=True).read(url)


def test_an_unreachable_endpoint_is_named(node, nowhere):
    with pytest.raises(tiercache.StoreError, match=f"cannot connect to {nowhere}.*Check the endpoint"):
        node.connect(endpoint_url=f"http://{nowhere}", retry_seconds=0.2).read("s3://data/a")


@pytest.mark.parametrize(
    ("bad", "words"), [("s3:///a", "needs a bucket"), ("s3://a--az1--x-s3/a", "directory"), ("s3://a b/c", "a b")]
)
def test_bad_buckets_are_refused(node, bad, words):
    with pytest.raises(tiercache.ConfigError, match=words):
        node.connect().read(bad)


def test_further_buckets_need_no_helper(store, direct, url, monkeypatch):
    store.put("s3://second-bucket/a", b"two")
    assert direct.read(url) == b"data"
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    assert direct.read("s3://second-bucket/a") == b"two"


@pytest.mark.slow
def test_only_s3_itself_shares_cache_keys_and_prices(store, direct, monkeypatch):
    """Opening an origin sends nothing."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    origin = direct.origin("s3://data")
    assert (origin.endpoint, origin.price_profile) == ("aws", "s3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", own := "https://s3-gateway-1.us-east-1.elb.amazonaws.com")
    origin = direct.origin("s3://data")
    assert (origin.endpoint, origin.price_profile) == (own, None)


def test_an_object_inflated_on_the_way_is_refused(store, serve, direct, monkeypatch):
    server = serve(lambda request: (200, {"ETag": 'W/"v"', "Transfer-Encoding": "chunked"}, b"inflated" * 9))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    with pytest.raises(tiercache.StoreError, match="no-transform"):
        direct.read(ObjectInfo("s3://data/a", 20, "v"))


def test_a_manifest_cannot_add_headers(direct, store, url):
    with pytest.raises(tiercache.DatasetError, match="damaged"):
        direct.read(direct.stat(url)._replace(version='x"\r\nExtra: 1'))
