"""Whose credentials a member's misses are read with. The daemon's user cannot read any member's files."""

import base64
import json
import ssl
import time

import pytest
import trustme

from tests.origins.fakes import Gcs, Site
from tests.origins.hub import Hub


@pytest.mark.slow
def test_a_member_without_a_store_reads_the_daemons_and_writes_nothing(machine, store, prefix):
    store.put(prefix + "a", b"data")
    assert machine.alice.read(prefix + "a") == "data"
    assert {request.access_key for request in store.log() if request.url.startswith(prefix)} == {"daemons"}
    saving = f"tiercache.dataset({prefix!r}, format='files').save({prefix + 'm.tiercache'!r})"
    assert "only to read" in machine.alice.do(saving)
    assert "put" not in {request.operation for request in store.log()}


def test_variables_that_choose_no_credentials_leave_a_member_with_the_daemons(machine, store, prefix):
    store.put(prefix + "a", b"data")
    unrelated = {"AWS_OFI_NCCL_VERSION": "1.9", "AWS_REGION": "eu-west-1", "AWS_PROFILE": "", "GOOGLE_API_KEY": "x"}
    assert machine.alice.read(prefix + "a", **unrelated) == "data"
    assert {request.access_key for request in store.log() if request.url.startswith(prefix)} == {"daemons"}


def test_the_daemons_keys_go_to_no_endpoint_or_account_that_a_member_chose(machine, store, prefix, serve):
    store.put(prefix + "a", b"data")
    assert "no AWS credentials" in machine.alice.read(prefix + "a", AWS_ENDPOINT_URL=store.endpoint)
    assert not store.log()
    server = serve(site := Site())
    site.put("data/a", b"blob")
    account = f"AccountName=mine;BlobEndpoint={server.url}"
    assert machine.alice.read("az://data/a", AZURE_STORAGE_CONNECTION_STRING=account) == "blob"
    assert {request.headers["Authorization"] for request in server.log} == {None}


@pytest.mark.slow
def test_a_members_own_helper_renews_its_keys_on_an_open_connection(machine, store, prefix):
    store.put_many({f"{prefix}{number}": b"data" for number in range(1200)})
    helper = """#!/bin/sh
echo >> "$HOME/runs"
runs=$(wc -l < "$HOME/runs")
expiry=$(date -u -d "+$((runs == 1 ? 2 : 3600)) seconds" +%FT%TZ)
printf '{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "s", "Expiration": "%s"}' "$(id -u)-$runs" "$expiry"
"""
    bob = machine.bob
    config = f"[default]\nendpoint_url={store.endpoint}\ncredential_process={bob.write('helper', helper, 0o700)}\n"
    assert bob.do("cache = tiercache.connect()", AWS_CONFIG_FILE=bob.write("config", config)) is None
    keys = set()
    for number in range(1200):
        assert bob.do(f"result = cache.read('{prefix}{number}').decode()") == "data"
        keys = {request.access_key for request in store.log()}
        if keys - {f"{bob.uid}-1"}:
            break
        time.sleep(0.05)
    assert keys - {f"{bob.uid}-1"}
    assert all(key.startswith(f"{bob.uid}-") for key in keys)


def test_a_members_google_token_comes_from_its_own_file(machine, serve):
    serialization = pytest.importorskip("cryptography.hazmat.primitives.serialization")
    rsa = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.rsa")
    server = serve(bucket := Gcs())
    bucket.put("a", b"data")
    bucket.needs_token = True
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "job@example.invalid", "project_id": "payer"}
    account |= {"private_key": key.decode(), "token_uri": f"{server.url}/token"}
    variables = {"CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": server.url}
    variables["GOOGLE_APPLICATION_CREDENTIALS"] = machine.alice.write("key.json", json.dumps(account))
    assert machine.alice.read("gs://data/a", **variables) == "data"
    assert len(bucket.tokens) == 1


def test_a_members_azure_login_and_ca_bundle_are_read_by_the_member(machine, serve):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server, alice = serve(site := Site(), context), machine.alice
    site.put("data/a", b"data")
    token = {"accessToken": "alices", "expires_on": int(time.time()) + 3600}
    alice.write("az", f"#!/bin/sh\necho '{json.dumps(token)}'\n", 0o700)
    variables = {
        "PATH": f"{alice.home}:/usr/bin:/bin",
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
        "AZURE_STORAGE_CONNECTION_STRING": f"BlobEndpoint={server.url}",
        "SSL_CERT_FILE": alice.write("ca.pem", authority.cert_pem.bytes().decode()),
    }
    assert alice.read("az://data/a", **variables) == "data"
    assert {request.headers["Authorization"] for request in server.log} == {"Bearer alices"}


def test_a_member_gets_its_own_web_login_and_never_the_daemons(machine, serve):
    server = serve(site := Site())
    site.put("a", b"data")
    site.put("b", b"data")
    owners = machine.owner.write(".netrc", "machine 127.0.0.1 login owner password secret")
    assert machine.alice.read(f"{server.url}/a", NETRC=owners) == "data"
    assert {request.headers["Authorization"] for request in server.log} == {None}
    alices = machine.alice.write("netrc", "machine 127.0.0.1 login alice password hers")
    assert machine.alice.read(f"{server.url}/b", NETRC=alices) == "data"
    assert server.log[-1].headers["Authorization"] == f"Basic {base64.b64encode(b'alice:hers').decode()}"


def test_the_daemon_opens_no_file_for_a_member(machine):
    owners, alices = machine.owner.write("private", "the owner's"), machine.alice.write("private", "hers")
    for scheme in ("file", "local"):
        assert f"opens no {scheme}:// URL for you" in machine.alice.read(f"{scheme}://{owners}")
    assert machine.alice.do(f"result = tiercache.connect(in_process=True).read({alices!r}).decode()") == "hers"


def test_a_member_reads_the_hub_with_its_own_token_and_never_the_daemons(machine):
    alice, url = machine.alice, "hf://acme/net/"
    with Hub() as hub:
        hub.commit("models/acme/net", dict.fromkeys("abc", b"data"))
        hub.tokens["models/acme/net"] = "alices"
        owners = machine.owner.write("token", "owners")
        assert "HF_TOKEN" in alice.read(url + "a", HF_ENDPOINT=hub.url, HF_TOKEN_PATH=owners)
        assert {request.headers["Authorization"] for request in hub.server.log} == {None}
        assert alice.read(url + "a", HF_ENDPOINT=hub.url, HF_TOKEN="alices") == "data"
        assert alice.read(url + "b", HF_ENDPOINT=hub.url, HF_TOKEN_PATH=alice.write("token", "alices")) == "data"
        assert alice.read(url + "c", HF_ENDPOINT=hub.url, FSSPEC_HF_TOKEN="alices") == "data"
        assert "only reads hf:// repositories" in alice.read("hf://buckets/acme/net/a", HF_ENDPOINT=hub.url)
