import datetime
import gzip
import json
import os
import time

import pytest

import tiercache
from tests.origins.fakes import Site
from tests.origins.servers import AZURE_KEY
from tiercache._origins.azure_account import find_account

TEXT = "AZURE_STORAGE_CONNECTION_STRING"
FULL = "abfss://data@mine.dfs.core.windows.net"
MINE = "https://mine.blob.core.windows.net"


@pytest.fixture
def place(use, folder):
    place = use("azurite")
    place.put(f"{folder}a", b"data")
    return place


@pytest.mark.parametrize(
    ("root", "variables", "endpoint", "has_key"),
    [
        ("az://data", {"ACCOUNT_NAME": "mine", "ACCOUNT_KEY": AZURE_KEY}, MINE, True),
        ("abfs://data", {"ACCOUNT": "mine", "KEY": AZURE_KEY}, MINE, True),
        (FULL, {"ACCOUNT_KEY": AZURE_KEY}, MINE, True),
        (FULL, {"ACCOUNT_NAME": "other", "ACCOUNT_KEY": AZURE_KEY}, MINE, False),
        (FULL, {"CONNECTION_STRING": "BlobEndpoint=https://example.invalid;SharedAccessSignature=sig=x"}, MINE, False),
        (
            "az://data",
            {"CONNECTION_STRING": "AccountName=a;EndpointSuffix=x.invalid"},
            "https://a.blob.x.invalid",
            False,
        ),
        (
            "az://data",
            {"CONNECTION_STRING": "UseDevelopmentStorage=true"},
            "http://127.0.0.1:10000/devstoreaccount1",
            True,
        ),
    ],
)
def test_the_account_is_found(root, variables, endpoint, has_key):
    account = find_account(root, {f"AZURE_STORAGE_{name}": value for name, value in variables.items()})
    assert (account.endpoint, bool(account.key), account.sas) == (endpoint, has_key, {})


@pytest.mark.parametrize(
    ("root", "text", "words"),
    [
        ("az://data", "", "AZURE_STORAGE_ACCOUNT_NAME"),
        ("az://data", "hush", "Name=value"),
        ("az://data", "AccountName=a;AccountKey=hush!", "base64"),
        ("abfs://data@mine.dfs.example.invalid", "", "not on Azure"),
    ],
)
def test_bad_settings_are_named_but_not_quoted(root, text, words):
    with pytest.raises(tiercache.ConfigError, match=words) as caught:
        find_account(root, {TEXT: text})
    assert "hush" not in str(caught.value)


@pytest.mark.slow
def test_a_sas_token_allows_what_it_says(place, direct, folder, monkeypatch):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    sas = generate_container_sas("tester", "data", AZURE_KEY, permission="rl", expiry=expiry)
    monkeypatch.setenv(TEXT, f"BlobEndpoint={place.client.url};SharedAccessSignature=?{sas}")
    assert direct.read(direct.list(f"az://data/{folder}")[0]) == b"data"
    with pytest.raises(tiercache.AccessError, match="SAS token") as caught:
        direct.write(f"az://data/{folder}b", b"no")
    assert "sig=" not in str(caught.value)


def test_a_wrong_key_and_a_missing_container(place, direct, folder, monkeypatch):
    assert direct.read(f"abfss://data@tester.dfs.core.windows.net/{folder}a") == b"data"
    with pytest.raises(tiercache.NotFoundError, match="the bucket of az://absent/a"):
        direct.stat("az://absent/a")
    monkeypatch.setenv(TEXT, place.environment[TEXT].replace(AZURE_KEY, "d3Jvbmc="))
    with pytest.raises(tiercache.AccessError, match=f"{folder}a was denied"):
        direct.stat(f"az://data/{folder}a")


def test_folders_gzip_and_tiers(place, direct, folder):
    from azure.storage.blob import ContentSettings

    place.put(f"{folder}dir", b"", metadata={"hdi_isfolder": "true"})
    place.put(f"{folder}z", stored := gzip.compress(b"text " * 999), content_settings=ContentSettings(None, "gzip"))
    place.client.get_blob_client("data", f"{folder}a").set_standard_blob_tier("Archive")
    archived, zipped = direct.list(f"az://data/{folder}")
    assert direct.read(zipped, 3) == stored[3:]
    assert archived.storage_class == "ARCHIVE"
    with pytest.raises(tiercache.StoreError, match="rehydrate"):
        direct.read(archived)
    with pytest.raises(tiercache.NotFoundError, match="is a folder"):
        direct.stat(f"az://data/{folder}dir")


@pytest.mark.usefixtures("node")
def test_an_empty_directory_is_a_class(place, folder):
    for name in "abc":
        place.put(f"{folder}tree/{name}", b"", metadata={"hdi_isfolder": "true"})
    for name in "ac":
        place.put(f"{folder}tree/{name}/1.jpg", b"x")
    data = tiercache.dataset(f"az://data/{folder}tree/")
    assert (data.classes, data[1]["label"]) == (["a", "b", "c"], 2)


def test_pages_and_encoded_names(serve, direct, monkeypatch):
    blob = (
        '<Blob><Name Encoded="true">a%EF%BF%BF</Name><Properties><Content-Length>1</Content-Length></Properties></Blob>'
    )

    def answer(request):
        inside = f"<Blobs>{blob}</Blobs>" if request.query.get("marker") == "2!a=" else "<NextMarker>2!a=</NextMarker>"
        return 200, {}, f"\ufeff<EnumerationResults>{inside}</EnumerationResults>".encode()

    monkeypatch.setenv(TEXT, f"BlobEndpoint={serve(answer).url}")
    assert [info.key for info in direct.list("az://data/")] == ["a\uffff"]


def test_azure_identity_runs_with_the_clients_path(serve, authority, node, tmp_path, monkeypatch):
    server = serve(site := Site(), authority.server())
    site.put("data/a", b"data")
    token = {"accessToken": "from-the-cli", "expires_on": int(time.time()) + 3600}
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
    (tmp_path / "az").chmod(0o700)
    node.connect()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
    monkeypatch.setenv(TEXT, f"BlobEndpoint={server.url}")
    assert node.connect().read("az://data/a") == b"data"
    assert {request.headers["Authorization"] for request in server.log} == {"Bearer from-the-cli"}


def test_azure_mls_managed_identity_is_the_clients(serve, authority, node, monkeypatch):
    server = serve(site := Site(), authority.server())
    site.put("data/a", b"data")
    token = {"access_token": "from-azure-ml", "expires_on": int(time.time()) + 3600, "token_type": "Bearer"}
    issuer = serve(lambda request: (200, {"Content-Type": "application/json"}, json.dumps(token).encode()))
    node.connect()
    for name, value in {
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": issuer.url,  # so that a fault here asks no real metadata server
        "MSI_ENDPOINT": f"{issuer.url}/msi",
        "MSI_SECRET": "hush",
        "DEFAULT_IDENTITY_CLIENT_ID": "the-compute",
        "SSL_CERT_FILE": authority.bundle,
        TEXT: f"BlobEndpoint={server.url}",
    }.items():
        monkeypatch.setenv(name, value)
    assert node.connect().read("az://data/a") == b"data"
    assert {request.headers["Authorization"] for request in server.log} == {"Bearer from-azure-ml"}
    (asked,) = issuer.log
    assert (asked.path, asked.headers["secret"], asked.query["clientid"]) == ("/msi", "hush", "the-compute")
